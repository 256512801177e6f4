"""Many datasets at once, and which of them cannot be fitted."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from mlejax.arrays import Array, PyTree
from mlejax.data.records import Dataset, Ragged
from mlejax.data.validity import ALL_ZERO, nonfinite_rows, require_finite, require_weights
from mlejax.errors import InputError


class Groups(NamedTuple):
    """How the rows of a long table form datasets."""

    keys: np.ndarray  # sorted; tuples if there are several key columns
    order: np.ndarray | None  # the rows, group after group; None if they already lie so
    offsets: np.ndarray
    rows: int  # in the table, counting those with no key


@dataclass(frozen=True)
class Datasets:
    keys: np.ndarray
    stacked: Dataset  # the weights, and each leaf that is not shared, are (B, ...) or `Ragged`
    bad: np.ndarray  # no rows, unusable weights, or a null among integers, booleans or labels
    groups: Groups | None = None
    dropped: bool = False
    omitted: np.ndarray | None = None  # (B, n) rows to leave out; they hold copies of valid rows
    kept: Ragged | None = None  # positions within each dataset before dropping
    # Arguments that had to stay integers for the sake of the other datasets, with NaN for nulls.
    with_nulls: dict[str, PyTree] = field(default_factory=dict)

    def one(self, i: int) -> Dataset:
        """Dataset `i` alone. Omitted rows are removed, from shared data of that length too."""
        i, stacked = range(len(self.keys))[i], self.stacked
        source = stacked.arguments | self.with_nulls if self.bad[i] else stacked.arguments
        arguments = {
            name: tree if name in stacked.shared else jax.tree.map(lambda leaf: leaf[i], tree)
            for name, tree in source.items()
        }
        weights = None if stacked.weights is None else stacked.weights[i]
        kept = None if self.kept is None else self.kept[i]
        if self.omitted is not None:
            rows = self.omitted.shape[1:]
            arguments, weights = jax.tree.map(
                lambda leaf: leaf[kept] if leaf.shape[:1] == rows else leaf, (arguments, weights)
            )
        return replace(stacked, arguments=arguments, weights=weights, kept=kept)

    @cached_property
    def lengths(self) -> list[np.ndarray]:
        """For each `Ragged` leaf, every dataset's number of rows."""
        leaves = jax.tree.leaves(self.stacked.arguments)
        return [np.diff(leaf.offsets) for leaf in leaves if isinstance(leaf, Ragged)]


def all_values(leaf: Array | Ragged) -> Array:
    return leaf.values if isinstance(leaf, Ragged) else leaf


def holders(leaf: object, positions: np.ndarray) -> np.ndarray:
    """The datasets that hold these positions along the first axis of a leaf's values."""
    offsets = getattr(leaf, "offsets", None)
    return positions if offsets is None else np.searchsorted(offsets, positions, "right") - 1


def unusable(datasets: Datasets) -> np.ndarray:
    """Which datasets hold NaN or infinity in data that is not shared."""
    flagged = np.zeros(len(datasets.keys), bool)
    for name, tree in (datasets.stacked.arguments | datasets.with_nulls).items():
        for leaf in jax.tree.leaves(None if name in datasets.stacked.shared else tree):
            flagged[holders(leaf, nonfinite_rows(all_values(leaf)))] = True
    return flagged


def why_bad(datasets: Datasets, i: int) -> str:
    """The reason why dataset `i` is flagged by `Datasets.bad` or by `unusable`."""
    dataset = datasets.one(i)
    try:
        require_weights(dataset)
        if dataset.weights is not None and len(dataset.weights) and not dataset.weights.any():
            return ALL_ZERO
        require_finite(dataset)
    except InputError as error:
        return str(error)
    return f"The dataset has no {'complete ' if datasets.dropped else ''}rows."
