"""Generalised least squares with AR(1) errors, by ML and by REML."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy.signal import lfilter

import mlejax as mle


@mle.model(beta=mle.coefficients("X"), rho=mle.bounded(-1, 1), sigma=mle.positive())
def gls(beta, rho, sigma, X, y):
    error = y - X @ beta
    first = norm.logpdf(error[:1], 0, sigma / jnp.sqrt(1 - rho**2))
    return jnp.concatenate([first, norm.logpdf(error[1:], rho * error[:-1], sigma)])


rng = np.random.default_rng(0)
x = rng.normal(size=80)
series = {"x": x, "y": 1 + 2 * x + lfilter([1], [1, -0.6], rng.normal(size=80))}

ml = gls.fit(series, X="~ x")
reml = gls.fit(series, X="~ x", reml="beta")
print(ml, reml, sep="\n\n")
