"""Many datasets at once, and which of them cannot be fitted."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from mlejax.data.finite import nonfinite_rows, require_finite
from mlejax.data.formula import Formula
from mlejax.data.records import Dataset, Ragged
from mlejax.data.weights import ALL_ZERO, require_weights
from mlejax.errors import InputError


@dataclass(frozen=True)
class Datasets:
    """Like `Dataset`, but a leaf that is not shared is a stacked array (B, ...) or `Ragged`."""

    keys: np.ndarray
    arguments: dict[str, Any]
    shared: frozenset[str]
    columns: dict[str, tuple[str, ...]]
    levels: dict[str, tuple]
    weights: np.ndarray | Ragged | None
    weight_kind: str | None
    bad: np.ndarray  # no rows, unusable weights, or a null among integers, booleans or labels
    dropped: bool = False
    omitted: np.ndarray | None = None  # (B, n) rows to leave out; they hold copies of valid rows
    kept: Ragged | None = None  # positions within each dataset before dropping
    recipes: dict[str, Any] = field(default_factory=dict)
    formulas: dict[str, Formula] = field(default_factory=dict)
    whole: str | None = None
    # Arguments that had to stay integers for the sake of the other datasets, with NaN for nulls.
    with_nulls: dict[str, Any] = field(default_factory=dict)

    def one(self, i: int) -> Dataset:
        """Dataset `i` alone. Omitted rows are removed, from shared data of that length too."""
        i = range(len(self.keys))[i]
        source = {**self.arguments, **self.with_nulls} if self.bad[i] else self.arguments
        arguments = {
            name: tree if name in self.shared else jax.tree.map(lambda leaf: leaf[i], tree)
            for name, tree in source.items()
        }
        weights = None if self.weights is None else self.weights[i]
        kept = None if self.kept is None else self.kept[i]
        if self.omitted is not None:
            rows = self.omitted.shape[1:]
            arguments, weights = jax.tree.map(
                lambda leaf: leaf[kept] if leaf.shape[:1] == rows else leaf, (arguments, weights)
            )
        return Dataset(
            arguments,
            self.shared,
            self.columns,
            self.levels,
            weights,
            self.weight_kind,
            kept,
            recipes=self.recipes,
            formulas=self.formulas,
            whole=self.whole,
        )


def holders(leaf: Any, positions: np.ndarray) -> np.ndarray:
    """The datasets that hold these positions along the first axis of a leaf's values."""
    offsets = getattr(leaf, "offsets", None)
    return positions if offsets is None else np.searchsorted(offsets, positions, "right") - 1


def unusable(datasets: Datasets) -> np.ndarray:
    """Which datasets hold NaN or infinity in data that is not shared."""
    flagged = np.zeros(len(datasets.keys), bool)
    for name, tree in {**datasets.arguments, **datasets.with_nulls}.items():
        for leaf in jax.tree.leaves(None if name in datasets.shared else tree):
            values = leaf.values if isinstance(leaf, Ragged) else leaf
            flagged[holders(leaf, nonfinite_rows(values))] = True
    return flagged


def why_bad(datasets: Datasets, i: int) -> str:
    """The reason why dataset `i` is flagged by `Datasets.bad` or by `unusable`."""
    dataset = datasets.one(i)
    try:
        if dataset.weights is not None and len(dataset.weights):
            require_weights(dataset.weights, dataset.weight_kind, dataset.kept)
            if not dataset.weights.any():
                return ALL_ZERO
        require_finite(dataset)
    except InputError as error:
        return str(error)
    return f"The dataset has no {'complete ' if datasets.dropped else ''}rows."
