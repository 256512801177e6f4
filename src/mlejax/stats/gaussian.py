"""The log of the normal distribution function, with derivatives that hold in the far tail.

Before JAX 0.12, those of its own `log_ndtr` lose digits below -20 and are noise below -1e4,
which is where a probit or tobit in large units starts.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from mlejax.stats.elementary import HALF_LOG_2PI, polynomial

_FAR = -18.0
_EXCESS_SERIES = (1.0, -2.0, 10.0, -74.0, 706.0, -8162.0, 110410.0, -1708394.0)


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
