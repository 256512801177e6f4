"""Distributions and special functions whose tails and derivatives a likelihood can rely on.

Names and arguments follow `scipy.stats`. `genextreme` has SciPy's sign of the shape and `gev`
the textbook one, which is the opposite.
"""

from mlejax.stats.continuous import (
    beta,
    fisk,
    gamma,
    genextreme,
    genpareto,
    gev,
    logistic,
    lognorm,
    norm,
    t,
    weibull_min,
)
from mlejax.stats.discrete import binom, negative_binomial, poisson
from mlejax.stats.incomplete import (
    betainc,
    betaincc,
    gammainc,
    gammaincc,
    log_betainc,
    log_betaincc,
    log_gammainc,
    log_gammaincc,
)
from mlejax.stats.intervals import censored, truncated

binomial = binom
loglogistic = fisk
lognormal = lognorm
normal = norm
weibull = weibull_min

__all__ = [
    "beta",
    "betainc",
    "betaincc",
    "binom",
    "binomial",
    "censored",
    "fisk",
    "gamma",
    "gammainc",
    "gammaincc",
    "genextreme",
    "genpareto",
    "gev",
    "log_betainc",
    "log_betaincc",
    "log_gammainc",
    "log_gammaincc",
    "logistic",
    "loglogistic",
    "lognorm",
    "lognormal",
    "negative_binomial",
    "norm",
    "normal",
    "poisson",
    "t",
    "truncated",
    "weibull",
    "weibull_min",
]
