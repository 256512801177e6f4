"""Spreading values from groups to their members, and summing them back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True, eq=False)
class Grouping:
    """Which of `count` groups each member is in. Both directions take time linear in members."""

    codes: np.ndarray
    count: int

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=self.count)

    @cached_property
    def order(self) -> np.ndarray:
        """The members, group after group."""
        return np.argsort(self.codes, kind="stable")

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each group begins in `order`."""
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def _is_interleaved(self) -> bool:
        """Whether the members run through all the groups in turn, so that no lookup is needed."""
        if len(self.codes) % self.count:
            return False
        return bool((self.codes.reshape(-1, self.count) == np.arange(self.count)).all())

    def interleaving(self) -> np.ndarray | None:
        """The order of the members that is fastest, if the groups are equally large."""
        if self.sizes.min() < self.sizes.max():
            return None
        return self.order.reshape(self.count, -1).T.ravel()

    def common(self, values: np.ndarray) -> np.ndarray | None:
        """Each group's value, or None if its members disagree."""
        found = values[self.order[self.starts]]
        return found if (found[self.codes] == values).all() else None

    def spread(self, values: jax.Array) -> jax.Array:
        if self._is_interleaved:
            return jnp.tile(values, len(self.codes) // self.count)
        return lookup(values, self.codes)

    def total(self, values: jax.Array) -> jax.Array:
        if self._is_interleaved:
            return values.reshape(*values.shape[:-1], -1, self.count).sum(-2)
        return summed(values, self.codes, self.count)


def lookup(values: Any, index: Any) -> jax.Array:
    """``values[..., index]``. The mode tells the index check that these are in range."""
    return jnp.take(values, index, axis=-1, mode="clip")


def summed(values: jax.Array, index: np.ndarray, count: int) -> jax.Array:
    """The sums of `values` by `index`, which is shaped like their last axes."""
    totals = jnp.zeros((*values.shape[: values.ndim - index.ndim], count))
    return totals.at[..., index].add(values, mode="clip")
