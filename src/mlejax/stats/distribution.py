"""What all distributions share: the methods of `jax.scipy.stats`, and the edges of a support."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mlejax.stats.elementary import log1mexp

Tails = tuple[Array, Array]  # the logs of the distribution and survival functions


@dataclass(frozen=True)
class Distribution:
    """Every method takes the point, then the parameters named in the signature of `logtails`."""

    logtails: Callable[..., Tails]  # logcdf and logsf, for the price of one

    def logcdf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        """log P(X <= x)."""
        return self.logtails(*args, **kwargs)[0]

    def logsf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        """log P(X > x)."""
        return self.logtails(*args, **kwargs)[1]

    def cdf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        """P(X <= x)."""
        return jnp.exp(self.logcdf(*args, **kwargs))

    def sf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        """P(X > x)."""
        return jnp.exp(self.logsf(*args, **kwargs))


@dataclass(frozen=True)
class Continuous(Distribution):
    logpdf: Callable[..., Array]


@dataclass(frozen=True)
class Discrete(Distribution):
    logpmf: Callable[..., Array]


def floats(*values: ArrayLike) -> list[Array]:
    return [jnp.asarray(value, dtype=float) for value in values]


def from_one_tail(log_tail: Array, is_upper: Array) -> Tails:
    """Both tails, from the one that is known accurately."""
    other = log1mexp(log_tail)
    return jnp.where(is_upper, other, log_tail), jnp.where(is_upper, log_tail, other)


def on_support(tails: Tails, below: Array, above: Array, valid: ArrayLike = True) -> Tails:
    """`tails`, with their constant values outside the support, and NaN unless `valid`."""
    logcdf = jnp.where(below, -jnp.inf, jnp.where(above, 0, tails[0]))
    logsf = jnp.where(below, 0, jnp.where(above, -jnp.inf, tails[1]))
    return jnp.where(valid, logcdf, jnp.nan), jnp.where(valid, logsf, jnp.nan)


def density(log_density: Array, outside: Array, valid: Array) -> Array:
    """`log_density`, with -inf outside the support, and NaN unless `valid`."""
    return jnp.where(valid, jnp.where(outside, -jnp.inf, log_density), jnp.nan)
