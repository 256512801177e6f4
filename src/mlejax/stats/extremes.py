"""The Weibull, generalised extreme value and generalised Pareto distributions."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike as Like

from mlejax.stats.continuous import log_positive, standardise
from mlejax.stats.distribution import Continuous, Tails, density, floats, on_support
from mlejax.stats.elementary import log1mexp, log1p_over, polynomial, xlogy

_LOG_SINH_RATIO = (0.0, 1 / 24, -1 / 2880, 1 / 181440, -1 / 9676800)  # of h / 2, in powers of h^2
_MAX_LOG_HAZARD = 650.0  # leaves room for derivatives before overflow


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
