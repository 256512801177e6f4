"""Continuous distributions: those built on the incomplete gamma and beta, and extreme values."""

import jax
import jax.numpy as jnp
import jax.scipy.stats
from jax import Array
from jax.typing import ArrayLike as Like

from mlejax.stats.distribution import Continuous, Tails, density, floats, from_one_tail, on_support
from mlejax.stats.elementary import (
    HALF_LOG_2PI,
    log1mexp,
    log1p_over,
    log_beta,
    log_ndtr,
    log_rising,
    polynomial,
    xlog1my,
    xlogy,
)
from mlejax.stats.incomplete import beta_tails, gamma_tails, past_beta_centre
from mlejax.stats.loops import beta_fraction

_NORMAL_DF = 1e30  # from here on, t is the normal distribution to rounding
_LOG_SINH_RATIO = (0.0, 1 / 24, -1 / 2880, 1 / 181440, -1 / 9676800)  # of h / 2, in powers of h^2
_MAX_LOG_HAZARD = 650.0  # leaves room for derivatives before overflow


def standardise(x: Like, loc: Like, scale: Like) -> Array:
    """(x - loc) / scale, with zero derivatives at infinite x, and NaN unless scale > 0."""
    x, loc, scale = floats(x, loc, scale)
    z = jnp.where(jnp.isinf(x), x, (jnp.where(jnp.isinf(x), 0, x) - loc) / scale)
    return jnp.where(scale > 0, z, jnp.nan)


def log_positive(z: Array) -> tuple[Array, Array, Array]:
    """log(z), made harmless where z is not positive and where it is infinite; and those places."""
    below, above = z <= 0, z == jnp.inf
    return jnp.log(jnp.where(below | above, 1, z)), below, above


def _finite(z: Array) -> tuple[Array, Array, Array]:
    return jnp.where(jnp.isinf(z), 0, z), z == -jnp.inf, z == jnp.inf


@jax.jit
def _gamma_tails(x: Like, a: Like, loc: Like = 0, scale: Like = 1) -> Tails:
    return gamma_tails(a, standardise(x, loc, scale))


@jax.jit
def _gamma_logpdf(x: Like, a: Like, loc: Like = 0, scale: Like = 1) -> Array:
    # JAX's own has NaN derivatives at x = loc, and turns a missing x into -inf.
    (a,), z = floats(a), standardise(x, loc, scale)
    outside = (z < 0) | (z == jnp.inf)
    z = jnp.where(outside, 1, z)
    return density(xlogy(a - 1, z) - z - jax.lax.lgamma(a) - jnp.log(scale), outside, a > 0)


@jax.jit
def _beta_tails(x: Like, a: Like, b: Like, loc: Like = 0, scale: Like = 1) -> Tails:
    z = standardise(x, loc, scale)
    return beta_tails(a, b, z, 1 - z)


@jax.jit
def _beta_logpdf(x: Like, a: Like, b: Like, loc: Like = 0, scale: Like = 1) -> Array:
    (a, b), z = floats(a, b), standardise(x, loc, scale)
    outside = (z < 0) | (z > 1)
    z = jnp.where(outside, 0.5, z)
    value = xlogy(a - 1, z) + xlog1my(b - 1, z) - log_beta(a, b) - jnp.log(scale)
    return density(value, outside, (a > 0) & (b > 0))


def _standard_t_logpdf(z: Array, df: Array) -> Array:
    constant = log_rising(jnp.asarray(0.5), 2 / df) - HALF_LOG_2PI
    return constant - (1 + 1 / df) / 2 * log1p_over(1 / df, z * z)


@jax.jit
def _t_logpdf(x: Like, df: Like, loc: Like = 0, scale: Like = 1) -> Array:
    (df,), (z, below, above) = floats(df), _finite(standardise(x, loc, scale))
    return density(_standard_t_logpdf(z, df) - jnp.log(scale), below | above, df > 0)


@jax.jit
def _t_tails(x: Like, df: Like, loc: Like = 0, scale: Like = 1) -> Tails:
    z, below, above = _finite(standardise(x, loc, scale))
    valid = jnp.greater(df, 0)
    df = jnp.where(valid, jnp.minimum(df, _NORMAL_DF), 1.0)
    beta_arguments = df / 2, jnp.asarray(0.5), df / (df + z * z), z * z / (df + z * z)
    central = past_beta_centre(*beta_arguments)
    log_ratio = _standard_t_logpdf(z, df) - jnp.log(2 * beta_fraction(*beta_arguments, central))
    # The mass between 0 and z, or beyond z, is |z| times the ratio: smooth through z = 0.
    size = jnp.where(z > 0, z, -z)
    inner = jnp.log(0.5 - jnp.where(central, size, 0) * jnp.exp(log_ratio))
    outer = jnp.log(jnp.where(central, 1, size)) + log_ratio
    return on_support(from_one_tail(jnp.where(central, inner, outer), z > 0), below, above, valid)


def _standard_normal_tails(z: Array) -> Tails:
    return from_one_tail(log_ndtr(jnp.where(z > 0, -z, z)), z > 0)


@jax.jit
def _norm_tails(x: Like, loc: Like = 0, scale: Like = 1) -> Tails:
    z, below, above = _finite(standardise(x, loc, scale))
    return on_support(_standard_normal_tails(z), below, above)


@jax.jit
def _lognorm_tails(x: Like, s: Like, loc: Like = 0, scale: Like = 1) -> Tails:
    (s,), (log_z, below, above) = floats(s), log_positive(standardise(x, loc, scale))
    return on_support(_standard_normal_tails(log_z / s), below, above, s > 0)


@jax.jit
def _lognorm_logpdf(x: Like, s: Like, loc: Like = 0, scale: Like = 1) -> Array:
    (s,), (log_z, below, above) = floats(s), log_positive(standardise(x, loc, scale))
    value = -0.5 * (log_z / s) ** 2 - log_z - jnp.log(s * scale) - HALF_LOG_2PI
    return density(value, below | above, s > 0)


def _standard_logistic_tails(z: Array) -> Tails:
    size = jnp.where(z > 0, z, -z)
    return from_one_tail(-size - jnp.log1p(jnp.exp(-size)), z > 0)


@jax.jit
def _logistic_tails(x: Like, loc: Like = 0, scale: Like = 1) -> Tails:
    z, below, above = _finite(standardise(x, loc, scale))
    return on_support(_standard_logistic_tails(z), below, above)


@jax.jit
def _fisk_tails(x: Like, c: Like, loc: Like = 0, scale: Like = 1) -> Tails:
    (c,), (log_z, below, above) = floats(c), log_positive(standardise(x, loc, scale))
    return on_support(_standard_logistic_tails(c * log_z), below, above, c > 0)


@jax.jit
def _fisk_logpdf(x: Like, c: Like, loc: Like = 0, scale: Like = 1) -> Array:
    (c,), z = floats(c), standardise(x, loc, scale)
    outside = (z < 0) | (z == jnp.inf)
    z = jnp.where(outside, 1, z)
    value = jnp.log(c / scale) + xlogy(c - 1, z) + 2 * _fisk_tails(z, c)[1]
    return density(value, outside, c > 0)


gamma = Continuous(_gamma_tails, _gamma_logpdf)
beta = Continuous(_beta_tails, _beta_logpdf)
t = Continuous(_t_tails, _t_logpdf)
norm = Continuous(_norm_tails, jax.scipy.stats.norm.logpdf)
lognorm = Continuous(_lognorm_tails, _lognorm_logpdf)
logistic = Continuous(_logistic_tails, jax.scipy.stats.logistic.logpdf)
fisk = Continuous(_fisk_tails, _fisk_logpdf)


def _hazard_tails(log_hazard: Array) -> Tails:
    """The tails for which the survival function is exp(-exp(log_hazard))."""
    overflow = log_hazard > _MAX_LOG_HAZARD
    hazard = jnp.exp(jnp.where(overflow, 0, log_hazard))
    is_small = hazard < 0.1
    small = jnp.where(is_small, hazard, 0)
    series = log_hazard - small / 2 + polynomial(_LOG_SINH_RATIO, small * small)
    logcdf = jnp.where(is_small, series, log1mexp(-jnp.where(is_small, 1, hazard)))
    return jnp.where(overflow, 0, logcdf), jnp.where(overflow, -jnp.inf, -hazard)


@jax.jit
def _weibull_tails(x: Like, c: Like, loc: Like = 0, scale: Like = 1) -> Tails:
    (c,), (log_z, below, above) = floats(c), log_positive(standardise(x, loc, scale))
    return on_support(_hazard_tails(c * log_z), below, above, c > 0)


@jax.jit
def _weibull_logpdf(x: Like, c: Like, loc: Like = 0, scale: Like = 1) -> Array:
    (c,), z = floats(c), standardise(x, loc, scale)
    outside = (z < 0) | (z == jnp.inf)
    z = jnp.where(outside, 1, z)
    return density(jnp.log(c / scale) + xlogy(c - 1, z) + _weibull_tails(z, c)[1], outside, c > 0)


def _without_shape(z: Array, shape: Array) -> tuple[Array, Array]:
    """log(1 + shape z) / shape, made harmless where it is not finite; and those places."""
    outside = jnp.isinf(z) | (shape * z <= -1)
    return log1p_over(shape, jnp.where(outside, 0, z)), outside


@jax.jit
def _gev_tails(x: Like, shape: Like, loc: Like = 0, scale: Like = 1) -> Tails:
    (shape,), z = floats(shape), standardise(x, loc, scale)
    gumbel, outside = _without_shape(z, shape)
    logsf, logcdf = _hazard_tails(-gumbel)
    return on_support((logcdf, logsf), outside & (z < 0), outside & (z > 0))


@jax.jit
def _gev_logpdf(x: Like, shape: Like, loc: Like = 0, scale: Like = 1) -> Array:
    (shape,), z = floats(shape), standardise(x, loc, scale)
    gumbel, outside = _without_shape(z, shape)
    value = _hazard_tails(-gumbel)[1] - (1 + shape) * gumbel - jnp.log(scale)
    return density(value, outside, jnp.isfinite(shape))


def _genextreme_tails(x: Like, c: Like, loc: Like = 0, scale: Like = 1) -> Tails:
    return _gev_tails(x, jnp.negative(c), loc, scale)


def _genextreme_logpdf(x: Like, c: Like, loc: Like = 0, scale: Like = 1) -> Array:
    return _gev_logpdf(x, jnp.negative(c), loc, scale)


@jax.jit
def _genpareto_tails(x: Like, c: Like, loc: Like = 0, scale: Like = 1) -> Tails:
    (c,), z = floats(c), standardise(x, loc, scale)
    hazard, outside = _without_shape(z, c)
    return on_support((log1mexp(-hazard), -hazard), z <= 0, outside, ~jnp.isnan(c))


@jax.jit
def _genpareto_logpdf(x: Like, c: Like, loc: Like = 0, scale: Like = 1) -> Array:
    (c,), z = floats(c), standardise(x, loc, scale)
    hazard, outside = _without_shape(z, c)
    return density(-(1 + c) * hazard - jnp.log(scale), outside | (z < 0), jnp.isfinite(c))


weibull_min = Continuous(_weibull_tails, _weibull_logpdf)
gev = Continuous(_gev_tails, _gev_logpdf)
genextreme = Continuous(_genextreme_tails, _genextreme_logpdf)
genpareto = Continuous(_genpareto_tails, _genpareto_logpdf)
