"""Censoring and truncation, for the distributions here and those of `jax.scipy.stats`."""

from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from mlejax.stats.distribution import Distribution, Tails, floats, on_support
from mlejax.stats.elementary import log1mexp

Parameters = tuple[tuple[ArrayLike, ...], dict[str, ArrayLike]]


class Family(Protocol):
    """A `Distribution`, a module of `jax.scipy.stats`, or anything with the same methods."""

    @property
    def logcdf(self) -> Callable[..., Array]: ...
    @property
    def logsf(self) -> Callable[..., Array]: ...


def censored(
    dist: Family, lower: ArrayLike, upper: ArrayLike, *args: ArrayLike, **kwargs: ArrayLike
) -> Array:
    """log P(lower <= X <= upper), or the log density where the two limits are equal.

    Either limit may be infinite; reversed limits give NaN. `dist` has `logcdf`, `logsf` and
    `logpdf` or `logpmf`, which receive the remaining arguments.

    Examples
    --------
    >>> from mlejax import stats
    >>> print(f"{stats.censored(stats.weibull, 3.0, float('inf'), 2.0):.1f}")  # -(3 ** 2)
    -9.0
    """
    lower, upper = floats(lower, upper)
    exact = lower == upper
    if isinstance(dist, Distribution):  # Safe at any finite point; parameters can stay scalars.
        at_point = _log_density(dist)(jnp.where(jnp.isinf(lower), 0, lower), *args, **kwargs)
        at_point = jnp.where(jnp.isinf(lower), -jnp.inf, at_point)
    else:
        at_point = _where_used(_log_density(dist), exact, lower, (args, kwargs))
    return jnp.where(exact, at_point, _log_mass(dist, lower, upper, (args, kwargs)))


def truncated(
    dist: Family,
    x: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    *args: ArrayLike,
    **kwargs: ArrayLike,
) -> Array:
    """The log density of X given that lower <= X <= upper; -inf for x outside the limits.

    Either limit may be infinite. The other arguments are those of `censored`.
    """
    x, lower, upper = floats(x, lower, upper)
    value = _log_density(dist)(x, *args, **kwargs) - _log_mass(dist, lower, upper, (args, kwargs))
    return jnp.where((lower <= upper) & ((x < lower) | (x > upper)), -jnp.inf, value)


def _log_density(dist: Family) -> Callable[..., Array]:
    return getattr(dist, "logpmf" if hasattr(dist, "logpmf") else "logpdf")


def _where_used(method: Callable[..., Array], used: Array, x: Array, given: Parameters) -> Array:
    """Call `method`, so that NaN derivatives where it is not `used` reach no argument."""

    def guard(value: Array) -> Array:
        is_traced = isinstance(value, jax.core.Tracer)
        return jnp.where(used, value, lax.stop_gradient(value)) if is_traced else value

    x, (args, kwargs) = jax.tree.map(guard, (x, given))
    return guard(method(x, *args, **kwargs))


def _tails(dist: Family, x: Array, given: Parameters) -> Tails:
    args, kwargs = given
    if isinstance(dist, Distribution):
        return dist.logtails(x, *args, **kwargs)

    def tail(method: Callable[..., Array]) -> Array:
        value = method(x, *args, **kwargs)
        return _where_used(method, jnp.isfinite(x) & jnp.isfinite(value) & (value < 0), x, given)

    return on_support((tail(dist.logcdf), tail(dist.logsf)), x == -jnp.inf, x == jnp.inf)


def _log_mass(dist: Family, lower: Array, upper: Array, given: Parameters) -> Array:
    before = jnp.ceil(lower) - 1 if hasattr(dist, "logpmf") else lower
    # Both limits go through one call, which halves the code to compile.
    limits = jnp.stack(jnp.broadcast_arrays(before, upper, *jax.tree.leaves(given))[:2])
    (cdf_before, cdf_upper), (sf_before, sf_upper) = _tails(dist, limits, given)
    # Subtract in the tail where both probabilities are small, and so keep their digits.
    left = cdf_upper < sf_before
    whole, excess = jnp.where(left, cdf_upper, sf_before), jnp.where(left, cdf_before, sf_upper)
    mass = whole + log1mexp(excess - jnp.where(whole == -jnp.inf, 0, whole))
    return jnp.where(lower <= upper, mass, jnp.nan)
