"""What the data stage is asked for, and what it hands to the later stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

import jax
import numpy as np

from mlejax.arrays import Array, PyTree
from mlejax.data.column import Content, Levels
from mlejax.data.formula import Formula

BYSTANDER = "(beside) "  # begins the name of an argument that only has a say in dropping rows


class WeightKind(StrEnum):
    FREQUENCY = "frequency"
    SAMPLING = "sampling"


@dataclass(frozen=True)
class Request:
    """The data that a function needs, and the options that bear on it."""

    arguments: Mapping[str, bool]  # data argument -> is it required?
    keywords: Mapping[str, PyTree]
    missing: str = "raise"
    freq_weights: PyTree = None
    sampling_weights: PyTree = None

    @property
    def weights(self) -> PyTree:
        return self.sampling_weights if self.freq_weights is None else self.freq_weights

    def with_bystanders(self, values: Mapping[str, PyTree]) -> "Request":
        """Also dropping the rows in which any of `values` is missing."""
        extra = {BYSTANDER + name: value for name, value in values.items()}
        arguments = {**self.arguments, **dict.fromkeys(extra, False)}
        return replace(self, arguments=arguments, keywords={**self.keywords, **extra})

    def on_rows_of(self, earlier: "Request") -> "Request":
        """Also dropping the rows that data of the `earlier` request, now replaced, had dropped."""
        if {earlier.missing, self.missing} != {"drop"}:
            return self
        replaced = {
            name: earlier.keywords.get(name, name)
            for name, is_required in earlier.arguments.items()
            if (is_required or name in earlier.keywords)
            and self.keywords.get(name) is not earlier.keywords.get(name)
        }
        for name in "freq_weights", "sampling_weights":
            old = getattr(earlier, name)
            if old is not None and old is not getattr(self, name):
                replaced[name] = old
        return self.with_bystanders(replaced)


@dataclass(frozen=True)
class Ragged:
    """Datasets of unequal length: dataset `i` is ``values[offsets[i] : offsets[i + 1]]``."""

    values: np.ndarray
    offsets: np.ndarray

    def __getitem__(self, i: int) -> np.ndarray:
        return self.values[self.offsets[i] : self.offsets[i + 1]]


@dataclass(frozen=True)
class Dataset:
    """A function's data as pytrees of arrays, still in their stored types (see `widened`)."""

    arguments: dict[str, PyTree]
    shared: frozenset[str] = frozenset()
    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    levels: dict[str, Levels] = field(default_factory=dict)  # nested ones as "data['g']"
    weights: np.ndarray | None = None
    weight_kind: WeightKind | None = None
    kept: np.ndarray | None = None  # positions before dropping, counted from `offset`
    offset: int = 0  # where this chunk starts in its stream
    recipes: dict[str, str | list[str]] = field(default_factory=dict)  # names or a formula
    formulas: dict[str, Formula] = field(default_factory=dict)
    whole: str | None = None  # the argument that received all of the positional data
    # For each of `levels`: what messages call that column, and what it was stored as.
    contents: dict[str, tuple[str, Content]] = field(default_factory=dict)
    length: int = 0  # the number of rows before dropping, if any were dropped

    @property
    def unshared(self) -> dict[str, PyTree]:
        """The arguments that may have rows."""
        return {name: tree for name, tree in self.arguments.items() if name not in self.shared}

    @property
    def rows(self) -> int:
        leaves = jax.tree.leaves(self.unshared)
        return max((leaf.shape[0] for leaf in leaves if leaf.shape), default=0)

    @property
    def with_rows(self) -> dict[str, Array]:
        """The arrays that hold the observations, by their labels."""
        rows = (self.rows,)
        return {name: a for name, a in labelled(self.unshared).items() if a.shape[:1] == rows}

    def map_rows(self, change: Callable[[Array], PyTree]) -> "Dataset":
        """With `change` applied to each array `with_rows`. The weights stay as they are."""
        rows = (self.rows,)
        own = jax.tree.map(lambda a: change(a) if a.shape[:1] == rows else a, self.unshared)
        return replace(self, arguments=self.arguments | own)

    def take(self, rows: np.ndarray) -> "Dataset":
        return self.map_rows(lambda array: array[rows])

    def resized(self, rows: int) -> "Dataset":
        """The shapes that the data would have with this many rows."""
        return self.map_rows(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype))

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """Positions among the terms, as positions in the data before any rows were dropped."""
        return self.offset + (rows if self.kept is None else self.kept[rows % len(self.kept)])

    @property
    def mean_count(self) -> float:
        """How many observations a row stands for, on average."""
        if self.weights is None:
            return 1.0
        is_frequency = self.weight_kind == WeightKind.FREQUENCY
        return float(np.mean(self.weights if is_frequency else self.weights > 0))


def labelled(arguments: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """The leaves of `arguments` by labels such as ``"y"`` and ``"data['g']"``."""
    return {
        name + jax.tree_util.keystr(path): leaf
        for name, tree in arguments.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
