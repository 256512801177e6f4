"""Regularised incomplete gamma and beta functions, differentiable in every argument."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import digamma, gammaln
from jax.typing import ArrayLike

from mlejax.stats.distribution import Tails, floats, from_one_tail, on_support
from mlejax.stats.elementary import HALF_LOG_2PI, STIRLING_FROM, Pair, log_beta, stirling_remainder
from mlejax.stats.loops import beta_fraction, gamma_fraction

MAX_SHAPE = 1e7


@jax.custom_jvp
def _log_poisson_term(a: Array, x: Array) -> Array:
    """log(x^a e^-x / Gamma(a + 1)), without the cancellation at large a near x."""
    stirling = a * jnp.log1p((x - a) / a) - (x - a) - 0.5 * jnp.log(a)
    stirling -= HALF_LOG_2PI + stirling_remainder(1 / a)
    peak = (a > STIRLING_FROM) & (abs(x - a) < a / 2)
    return jnp.where(peak, stirling, a * jnp.log(x) - x - gammaln(a + 1))


@_log_poisson_term.defjvp
def _log_poisson_term_rule(primals: Pair, tangents: Pair) -> Pair:
    (a, x), (da, dx) = primals, tangents
    return _log_poisson_term(a, x), (jnp.log(x) - digamma(a + 1)) * da + (a / x - 1) * dx


@jax.jit
def gamma_tails(a: ArrayLike, x: ArrayLike) -> Tails:
    """The logs of P(a, x) and Q(a, x)."""
    a, x = floats(a, x)
    below, above, valid = x <= 0, x == jnp.inf, (a > 0) & (a <= MAX_SHAPE)
    a, x = jnp.where(valid, a, 1), jnp.where(below | above, 0.5, x)
    upper = x >= a + 1
    fraction = gamma_fraction(a, x, upper)
    factor = jnp.where(upper, jnp.log(a) - jnp.log(fraction), jnp.log1p(x / fraction))
    return on_support(from_one_tail(_log_poisson_term(a, x) + factor, upper), below, above, valid)


def past_beta_centre(a: Array, b: Array, x: Array, y: Array) -> Array:
    """Where the fraction for the upper tail converges faster; y is 1 - x."""
    return x * (b + 1) > y * (a + 1)


@jax.jit
def beta_tails(a: ArrayLike, b: ArrayLike, x: ArrayLike, y: ArrayLike) -> Tails:
    """The logs of I_x(a, b) and its complement; y is 1 - x, as accurately as it is known."""
    a, b, x, y = floats(a, b, x, y)
    below, above = x <= 0, y <= 0
    valid = (a > 0) & (b > 0) & (jnp.minimum(a, b) <= MAX_SHAPE) & (a + b < jnp.inf)
    a, b = jnp.where(valid, a, 1), jnp.where(valid, b, 1)
    x, y = jnp.where(below | above, 0.5, x), jnp.where(below | above, 0.5, y)
    least = jnp.where(x < y, x, y)
    kernel = jnp.where(x < y, a, b) * jnp.log(least) + jnp.where(x < y, b, a) * jnp.log1p(-least)
    upper = past_beta_centre(a, b, x, y)
    tail = kernel - log_beta(a, b) - jnp.log(beta_fraction(a, b, x, y, upper))
    return on_support(from_one_tail(tail, upper), below, above, valid)


def log_gammainc(a: ArrayLike, x: ArrayLike) -> Array:
    """The log of `gammainc`, finite where that underflows."""
    return jnp.where(jnp.less(x, 0), jnp.nan, gamma_tails(a, x)[0])


def log_gammaincc(a: ArrayLike, x: ArrayLike) -> Array:
    """The log of `gammaincc`, finite where that underflows."""
    return jnp.where(jnp.less(x, 0), jnp.nan, gamma_tails(a, x)[1])


def _unit_beta_tails(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Tails:
    x = jnp.where(jnp.less(x, 0) | jnp.greater(x, 1), jnp.nan, x)
    return beta_tails(a, b, x, 1 - x)


def log_betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The log of `betainc`, finite where that underflows."""
    return _unit_beta_tails(a, b, x)[0]


def log_betaincc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The log of `betaincc`, finite where that underflows."""
    return _unit_beta_tails(a, b, x)[1]


def gammainc(a: ArrayLike, x: ArrayLike) -> Array:
    """The regularised lower incomplete gamma function P(a, x), for 0 < a <= 1e7."""
    return jnp.exp(log_gammainc(a, x))


def gammaincc(a: ArrayLike, x: ArrayLike) -> Array:
    """The regularised upper incomplete gamma function Q(a, x), for 0 < a <= 1e7."""
    return jnp.exp(log_gammaincc(a, x))


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The regularised incomplete beta function I_x(a, b), for 0 < min(a, b) <= 1e7."""
    return jnp.exp(log_betainc(a, b, x))


def betaincc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """1 - I_x(a, b), accurate where it is small."""
    return jnp.exp(log_betaincc(a, b, x))
