"""Do the errors mean what they say? Pulls and coverage for a peak on a flat background."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import mlejax as mle

TOYS, EVENTS = 500, 600
LOW, HIGH = 0.0, 10.0
TRUTH = {"fraction": 0.4, "mass": 5.2, "width": 0.5}


@mle.model(fraction=mle.bounded(0, 1), mass=5.0, width=mle.positive())
def peak(fraction, mass, width, x):
    # The window is wide enough to hold the whole peak.
    return jnp.log(fraction * norm.pdf(x, mass, width) + (1 - fraction) / (HIGH - LOW))


rng = np.random.default_rng(0)
shape = (TOYS, EVENTS)
is_signal = rng.random(shape) < TRUTH["fraction"]
signal = rng.normal(TRUTH["mass"], TRUTH["width"], shape)
fits = peak.fit_many(x=np.where(is_signal, signal, rng.uniform(LOW, HIGH, shape)))

intervals = fits.confint(level=0.95)
pulls, coverage = {}, {}
for name, truth in TRUTH.items():
    lower, upper = intervals[name].T
    pulls[name] = (fits.params[name] - truth) / fits.se[name]
    coverage[name] = np.mean((lower < truth) & (truth < upper))
    print(
        f"{name:>8}: pull mean {pulls[name].mean():+.2f}, pull width {pulls[name].std():.2f}, "
        f"95% intervals cover {coverage[name]:.1%}"
    )
