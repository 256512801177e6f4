"""Does IQ predict job performance? A normal regression and its likelihood-ratio test.

The five people are from the slides "Maximum Likelihood Estimation" of the course EPSY 905,
Fundamentals of Multivariate Modeling.
"""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import mlejax as mle


@mle.model(beta=mle.coefficients("X"), variance=mle.positive())
def regression(beta, variance, X, performance):
    return norm.logpdf(performance, X @ beta, jnp.sqrt(variance))


staff = {
    "iq": np.array([112, 113, 115, 118, 114]),
    "performance": np.array([10, 12, 14, 16, 12]),
}
full = regression.fit(staff, X="~ center(iq)")
null = regression.fit(staff, X="~ 1")
test = mle.lr_test(null, full)

print(full)
print(f"LR chi2({test.df}) = {test.statistic:.2f}, p = {test.pvalue:.2g}")
