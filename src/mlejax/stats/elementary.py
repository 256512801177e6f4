"""Logarithmic formulas and the normal tail, with derivatives free of cancellation and of NaN.

A branch that is not taken is still differentiated, so each is given a harmless argument.
The derivative rules are there to keep Hessians small, and so quick to compile.

Before JAX 0.12, those of its own `log_ndtr` lose digits below -20 and are noise below -1e4,
which is where a probit or tobit in large units starts.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

Pair = tuple[Array, Array]

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
STIRLING_FROM = 15.0
_STIRLING = (0, 1 / 12, 0, -1 / 360, 0, 1 / 1260, 0, -1 / 1680, 0, 1 / 1188, 0, -691 / 360360)
_LOG1P_RATIO = tuple((-1) ** n / (n + 1) for n in range(14))
_FAR = -18.0
_EXCESS_SERIES = (1.0, -2.0, 10.0, -74.0, 706.0, -8162.0, 110410.0, -1708394.0)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """Lowest power first."""
    total = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


@polynomial.defjvp
def _polynomial_rule(coefficients: tuple[float, ...], x: tuple[Array], dx: tuple[Array]) -> Pair:
    slopes = tuple(power * coefficient for power, coefficient in enumerate(coefficients))[1:]
    return polynomial(coefficients, *x), polynomial(slopes, *x) * dx[0]


def xlogy(x: Array, y: Array) -> Array:
    """x log(y), with zero derivatives at y = 0."""
    at_zero = jnp.where(x == 0, 0, jnp.where(x > 0, -jnp.inf, jnp.inf))
    return jnp.where(y == 0, at_zero, x * jnp.log(jnp.where(y == 0, 1, y)))


def xlog1my(x: Array, y: Array) -> Array:
    """x log(1 - y), with zero derivatives at y = 1."""
    at_one = xlogy(x, jnp.zeros(()))
    return jnp.where(y == 1, at_one, x * jnp.log1p(-jnp.where(y == 1, 0, y)))


@jax.custom_jvp
def log1mexp(x: Array) -> Array:
    """log(1 - exp(x)), and -inf for x >= 0."""
    value = jnp.where(x > -math.log(2), jnp.log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(x)))
    return jnp.where(x >= 0, -jnp.inf, value)


@log1mexp.defjvp
def _log1mexp_rule(x: tuple[Array], dx: tuple[Array]) -> Pair:
    value = log1mexp(*x)
    return value, -jnp.exp(jnp.where(x[0] >= 0, -jnp.inf, x[0] - value)) * dx[0]


def log1p_over(c: Array, x: Array) -> Array:
    """log(1 + c x) / c, smooth through c = 0."""
    small = abs(c * x) < 0.03
    series = x * polynomial(_LOG1P_RATIO, jnp.where(small, c * x, 0))
    return jnp.where(small, series, jnp.log1p(c * x) / jnp.where(small, 1, c))


def stirling_remainder(inverse: Array) -> Array:
    """What Stirling's formula leaves out of log Gamma(1 / inverse)."""
    return polynomial(_STIRLING, inverse)


def log_rising(k: Array, step: Array) -> Array:
    """log(1 (1 + step) ... (1 + (k - 1) step)) for real k >= 0, smooth down to step = 0."""
    small = step < 1 / STIRLING_FROM
    fine, coarse = jnp.where(small, step, 0), jnp.where(small, 1, step)
    stirling = log1p_over(fine, k) - k + (k - 0.5) * jnp.log1p(k * fine)
    stirling += stirling_remainder(fine / (1 + k * fine)) - stirling_remainder(fine)
    direct = gammaln(k + 1 / coarse) - gammaln(1 / coarse) + k * jnp.log(coarse)
    return jnp.where(small, stirling, direct)


def log_beta(a: Array, b: Array) -> Array:
    """log B(a, b), accurate however much larger one argument is than the other."""
    low, high = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    return gammaln(low) - low * jnp.log(high) - log_rising(low, 1 / high)


@jax.custom_jvp
def logaddexp(a: Array, b: Array) -> Array:
    """log(exp(a) + exp(b)). Its derivatives share its one exponential, and need no log."""
    gap = a - b
    return jnp.where(jnp.isnan(gap), a + b, jnp.maximum(a, b) + jnp.log1p(jnp.exp(-abs(gap))))


@jax.custom_jvp
def _shares(gap: Array) -> Pair:
    """The logistic function of `gap` and of its negative."""
    lesser = jnp.exp(-abs(gap))
    greater = 1 / (1 + lesser)
    lesser *= greater
    return jnp.where(gap > 0, greater, lesser), jnp.where(gap > 0, lesser, greater)


@logaddexp.defjvp
def _logaddexp_rule(operands: Pair, tangents: Pair) -> Pair:
    first, second = _shares(operands[0] - operands[1])
    return logaddexp(*operands), first * tangents[0] + second * tangents[1]


@_shares.defjvp
def _shares_rule(gap: tuple[Array], tangent: tuple[Array]) -> tuple[Pair, Pair]:
    first, second = _shares(*gap)
    change = first * second * tangent[0]
    return (first, second), (change, -change)


@jax.custom_jvp
def log_ndtr(x: Array) -> Array:
    # Far out, the distribution function is the density over `_hazard`.
    beyond, is_far = _beyond(x), x < _FAR
    argument = jnp.where(is_far, _far_excess(x) - x, jnp.where(x > 0, 1 - beyond, beyond))
    log = jnp.log(argument)
    near = jnp.where(x > 0, log - (argument - 1 + beyond), log)  # log1p, with one log for all
    return jnp.where(is_far, -0.5 * x * x - HALF_LOG_2PI - log, near)


@jax.custom_jvp
def _hazard(x: Array) -> Array:
    """The density over the distribution function."""
    near = jnp.exp(-0.5 * x * x - HALF_LOG_2PI) / jnp.where(x > 0, 1 - _beyond(x), _beyond(x))
    return jnp.where(x < _FAR, _far_excess(x) - x, near)


def _beyond(x: Array) -> Array:
    return 0.5 * lax.erfc(jnp.abs(x) * math.sqrt(0.5))


def _far_excess(x: Array) -> Array:
    """``_hazard(x) + x`` for x below `_FAR`, where that sum would cancel."""
    inverse = -1 / jnp.where(x < _FAR, x, _FAR)
    return polynomial(_EXCESS_SERIES, inverse * inverse) * inverse


def _hazard_slope(tangent: Array, hazard: Array, x: Array) -> Array:
    excess = jnp.where(x < _FAR, _far_excess(x), jnp.where(x > 40, 0.0, x + hazard))
    return -hazard * excess * tangent


log_ndtr.defjvps(lambda tangent, _, x: _hazard(x) * tangent)
_hazard.defjvps(_hazard_slope)
