"""The records that give a distribution the methods of `jax.scipy.stats`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mlejax.stats.elementary import Tails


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
