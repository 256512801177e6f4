"""The likelihoods, as a user would write them. mlejax and the JAX peers share them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

Declaration = tuple[Any, ...]  # the name of a declaration in mlejax, then its arguments
COEFFICIENTS = ("coefficients", "X")
POSITIVE = ("positive", 1.0)
CLASSES = 5
FIXED_EFFECTS = 200
PIXEL_X, PIXEL_Y = np.indices((5, 5), dtype=float).reshape(2, 25)


@dataclass(frozen=True)
class Likelihood:
    terms: Callable[..., Any]
    parameters: dict[str, Declaration]


def declare(**parameters: Declaration) -> Callable[[Callable[..., Any]], Likelihood]:
    return lambda terms: Likelihood(terms, parameters)


@declare(beta=COEFFICIENTS)
def logit(beta, X, y):
    eta = X @ beta
    return y * eta - jnp.logaddexp(0, eta)


@declare(beta=COEFFICIENTS)
def poisson(beta, X, y):
    return stats.poisson.logpmf(y, jnp.exp(X @ beta))


@declare(beta=COEFFICIENTS, alpha=POSITIVE)
def negative_binomial(beta, alpha, X, y):
    mean = jnp.exp(X @ beta)
    return stats.nbinom.logpmf(y, 1 / alpha, 1 / (1 + alpha * mean))


@declare(beta=(*COEFFICIENTS, CLASSES - 1))
def multinomial(beta, X, y):
    utility = jnp.column_stack([jnp.zeros(len(y)), X @ beta])
    return jnp.take_along_axis(jax.nn.log_softmax(utility), y[:, None], axis=1)[:, 0]


@declare(
    share=("bounded", 0.0, 1.0, 0.5),
    mu1=("real", -1.0),
    mu2=("real", 1.0),
    sigma1=POSITIVE,
    sigma2=POSITIVE,
)
def mixture(share, mu1, mu2, sigma1, sigma2, y):
    first, second = stats.norm.pdf(y, mu1, sigma1), stats.norm.pdf(y, mu2, sigma2)
    return jnp.log(share * first + (1 - share) * second)


@declare(beta=COEFFICIENTS, sigma=POSITIVE)
def tobit(beta, sigma, X, y):
    mean = X @ beta
    return jnp.where(y > 0, stats.norm.logpdf(y, mean, sigma), stats.norm.logcdf(-mean / sigma))


@declare(beta=COEFFICIENTS, cuts=("ordered", np.linspace(-1, 1, CLASSES - 1)))
def ordered_logit(beta, cuts, X, y):
    edges = jnp.concatenate([jnp.array([-jnp.inf]), cuts, jnp.array([jnp.inf])])
    eta = X @ beta
    return jnp.log(jax.nn.sigmoid(edges[y + 1] - eta) - jax.nn.sigmoid(edges[y] - eta))


@declare(beta=COEFFICIENTS, effect=("real", np.zeros(FIXED_EFFECTS)))
def poisson_fixed_effects(beta, effect, X, group, y):
    return stats.poisson.logpmf(y, jnp.exp(X @ beta + effect[group]))


@declare(shape=POSITIVE, scale=POSITIVE)
def weibull(shape, scale, time):
    z = time / scale
    return jnp.log(shape / scale) + (shape - 1) * jnp.log(z) - z**shape


@declare(shape=POSITIVE, scale=POSITIVE)
def censored_weibull(shape, scale, time, failed):
    z = time / scale
    return failed * (jnp.log(shape / scale) + (shape - 1) * jnp.log(z)) - z**shape


@declare(
    amplitude=("positive", 400.0),
    x0=("real", 2.0),
    y0=("real", 2.0),
    width=("positive", 1.1),
    background=("positive", 12.0),
)
def spot(amplitude, x0, y0, width, background, counts):
    squared_distance = (PIXEL_X - x0) ** 2 + (PIXEL_Y - y0) ** 2
    mean = amplitude * jnp.exp(-squared_distance / (2 * width**2)) + background
    return stats.poisson.logpmf(counts, mean)


@declare(
    signal=("positive", 300.0),
    background=("positive", 1500.0),
    peak=("real", 0.5),
    width=("positive", 0.05),
    decay=POSITIVE,
)
def signal_and_background(signal, background, peak, width, decay, mass):
    """A narrow normal peak on an exponential, for masses between 0 and 1."""
    falling = jnp.exp(-mass / decay) / (decay * (1 - jnp.exp(-1 / decay)))
    density = signal * stats.norm.pdf(mass, peak, width) + background * falling
    return jnp.log(density), -(signal + background)


@declare(shape=POSITIVE, scale=POSITIVE)
def gamma(shape, scale, y):
    return stats.gamma.logpdf(y, shape, scale=scale)


@declare(bottom=("real", 0.0), top=("real", 1.0), ec50=POSITIVE, hill=POSITIVE, sigma=POSITIVE)
def dose_response(bottom, top, ec50, hill, sigma, dose, y):
    return stats.norm.logpdf(y, bottom + (top - bottom) / (1 + (ec50 / dose) ** hill), sigma)


@declare(omega=("positive", 0.1), alpha=("positive", 0.1), beta=("bounded", 0.0, 1.0, 0.8))
def garch(omega, alpha, beta, returns):
    def step(variance, value):
        return omega + alpha * value**2 + beta * variance, variance

    _, variances = jax.lax.scan(step, jnp.var(returns), returns)
    return stats.norm.logpdf(returns, 0, jnp.sqrt(variances))
