"""Distributions of counts. JAX's own have NaN derivatives at a mean of zero."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import ArrayLike as Like

from mlejax.stats.distribution import Discrete, Tails, density, floats, on_support
from mlejax.stats.elementary import log1p_over, log_rising, xlog1my, xlogy
from mlejax.stats.incomplete import beta_tails, gamma_tails


def _count(k: Array, most: Like = jnp.inf) -> tuple[Array, Array]:
    """k, made harmless where it is not a possible count; and those places."""
    outside = (k < 0) | (k > most) | (k == jnp.inf) | (k > jnp.floor(k))
    return jnp.where(outside, 0, k), outside


def _count_below(k: Array, most: Like = jnp.inf) -> tuple[Array, Array, Array]:
    """floor(k), made harmless where no count is that small and where none is larger."""
    below, above = k < 0, k >= most
    return jnp.where(below | above, 0, jnp.floor(k)), below, above


@jax.jit
def _poisson_logpmf(k: Like, mu: Like, loc: Like = 0) -> Array:
    k, mu, loc = floats(k, mu, loc)
    k, outside = _count(k - loc)
    return density(xlogy(k, mu) - mu - gammaln(k + 1), outside, mu >= 0)


@jax.jit
def _poisson_tails(k: Like, mu: Like, loc: Like = 0) -> Tails:
    k, mu, loc = floats(k, mu, loc)
    k, below, above = _count_below(k - loc)
    logsf, logcdf = gamma_tails(k + 1, mu)
    return on_support((logcdf, logsf), below, above, mu >= 0)


@jax.jit
def _binom_logpmf(k: Like, n: Like, p: Like, loc: Like = 0) -> Array:
    k, n, p, loc = floats(k, n, p, loc)
    k, outside = _count(k - loc, n)
    ways = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
    return density(ways + xlogy(k, p) + xlog1my(n - k, p), outside, (n >= 0) & (p >= 0) & (p <= 1))


@jax.jit
def _binom_tails(k: Like, n: Like, p: Like, loc: Like = 0) -> Tails:
    k, n, p, loc = floats(k, n, p, loc)
    k, below, above = _count_below(k - loc, n)
    logsf, logcdf = beta_tails(k + 1, n - k, p, 1 - p)
    return on_support((logcdf, logsf), below, above, (n >= 0) & (p >= 0) & (p <= 1))


@jax.jit
def _negative_binomial_logpmf(k: Like, mean: Like, dispersion: Like) -> Array:
    k, mean, dispersion = floats(k, mean, dispersion)
    k, outside = _count(k)
    value = log_rising(k, dispersion) - gammaln(k + 1) + xlogy(k, mean)
    value -= k * jnp.log1p(dispersion * mean) + log1p_over(dispersion, mean)
    return density(value, outside, (mean >= 0) & (dispersion >= 0))


@jax.jit
def _negative_binomial_tails(k: Like, mean: Like, dispersion: Like) -> Tails:
    k, mean, dispersion = floats(k, mean, dispersion)
    k, below, above = _count_below(k)
    odds = dispersion * mean
    tails = beta_tails(1 / dispersion, k + 1, 1 / (1 + odds), odds / (1 + odds))
    return on_support(tails, below, above, (mean >= 0) & (dispersion > 0))


poisson = Discrete(_poisson_tails, _poisson_logpmf)
binom = Discrete(_binom_tails, _binom_logpmf)
negative_binomial = Discrete(_negative_binomial_tails, _negative_binomial_logpmf)
