"""Which group each row is in: for datasets, clusters, strata, units and random effects."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array
from mlejax.data.column import Column
from mlejax.data.labels import require_one_spelling
from mlejax.errors import InputError, row_listing


@dataclass(frozen=True, eq=False)
class Grouping:
    """Which of `count` groups each member is in. Both directions take time linear in members."""

    codes: np.ndarray
    count: int
    columns: Sequence[Column] = ()  # that label the members

    @classmethod
    def of(cls, columns: Sequence[Column]) -> "Grouping":
        """By the combinations of the labels in `columns`, numbered in their order."""
        codes = dense_codes(np.asarray(columns[0].values))
        for column in columns[1:]:
            codes = intersected(codes, dense_codes(np.asarray(column.values)))
        return cls(codes, int(codes.max()) + 1, columns)

    @cached_property
    def keys(self) -> np.ndarray:
        """Each group's label, or its tuple of them if there are several `columns`."""
        members = np.zeros(self.count, int)
        members[self.codes] = np.arange(len(self.codes))
        labels = [
            np.array(c.levels)[c.values[members]] if c.levels else np.asarray(c.values)[members]
            for c in self.columns
        ]
        if len(labels) == 1:
            return labels[0]
        return np.fromiter(zip(*(own.tolist() for own in labels), strict=True), object)

    @cached_property
    def is_sorted(self) -> bool:
        return not (self.codes[1:] < self.codes[:-1]).any()

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=self.count)

    @cached_property
    def order(self) -> np.ndarray:
        """The members, group after group."""
        # With the member in the low bits, NumPy's fastest sort is a stable one.
        bits = len(self.codes).bit_length()
        return np.sort(self.codes << bits | np.arange(len(self.codes))) & (2**bits - 1)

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

    def rows_of(self, groups: np.ndarray, length: int) -> np.ndarray:
        """(groups, length): their members, with the last repeated where there are too few."""
        places = np.minimum(np.arange(length), self.sizes[groups, None] - 1)
        return self.order[self.starts[groups, None] + places]

    def common(self, values: np.ndarray, what: str, why: str) -> np.ndarray:
        """Each group's value. `what` and `why` word the refusal if its members disagree."""
        found = values.take(self.order[self.starts], mode="clip")
        if len(values) != len(self.codes) or not (found[self.codes] == values).all():
            raise InputError(f"{what} must be the same in all the rows of a group, because {why}.")
        return found

    def spread(self, values: jax.Array) -> jax.Array:
        if self._is_interleaved:
            return jnp.tile(values, len(self.codes) // self.count)
        return lookup(values, self.codes)

    def total(self, values: jax.Array) -> jax.Array:
        if self._is_interleaved:
            return values.reshape(*values.shape[:-1], -1, self.count).sum(-2)
        return summed(values, self.codes, self.count)


def dense_codes(labels: np.ndarray) -> np.ndarray:
    """The rank of each label among the distinct ones."""
    if labels.dtype.kind in "iu" and int(labels.max()) - int(labels.min()) < 4 * labels.size:
        shifted = labels.astype(np.int64, copy=False) - int(labels.min())
        is_used = np.bincount(shifted.ravel()) > 0  # much faster than sorting
        return shifted if is_used.all() else (np.cumsum(is_used) - 1)[shifted]
    return np.unique(labels, return_inverse=True)[1].reshape(labels.shape)


def intersected(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """Codes for the pairs of two sets of codes."""
    return dense_codes(major * (minor.max() + 1) + minor)


def require_group_labels(
    column: Column, role: str, advice: str, positions: np.ndarray | None = None
) -> None:
    """`positions` are those of the rows in the data, if some were dropped."""
    if column.values.ndim != 1 or not len(column.values):
        raise InputError(
            f"The {role} needs one label for each row, but {column.name} has shape "
            f"{column.values.shape}."
        )
    if (gaps := np.flatnonzero(column.missing_rows())).size:
        rows = row_listing(gaps if positions is None else positions[gaps])
        raise InputError(f"The {role} is missing in {column.name} ({rows}). {advice}")
    require_one_spelling(column, int if positions is None else positions.item)


def lookup(values: Array, index: Array) -> jax.Array:
    """``values[..., index]``. The mode tells the index check that these are in range."""
    return jnp.take(values, index, axis=-1, mode="clip")


def summed(values: jax.Array, index: np.ndarray, count: int) -> jax.Array:
    """The sums of `values` by `index`, which is shaped like their last axes."""
    totals = jnp.zeros((*values.shape[: values.ndim - index.ndim], count))
    return totals.at[..., index].add(values, mode="clip")


def wrong_length(labels: int, rows: int) -> InputError:
    return InputError(
        f"There are {labels:,} cluster labels, but the function returns terms for {rows:,} rows. "
        "Give one label for each term."
    )
