"""Twenty waiting times are too few for standard errors: the likelihood is far from a parabola.

To save the figure instead of showing it: python likelihood_plots.py likelihood.png
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.stats import gamma

import mlejax as mle


@mle.model(shape=mle.positive(), scale=mle.positive())
def waiting(shape, scale, hours):
    return gamma.logpdf(hours, shape, scale=scale)


fit = waiting.fit(hours=np.random.default_rng(0).gamma(3.0, 2.0, size=20))

figure, (left, right) = plt.subplots(1, 2, figsize=(8.4, 3.4), layout="constrained")
fit.plot_profile("scale", ax=left)
fit.plot_contour("shape", "scale", ax=right)

if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=100)
else:
    plt.show()
