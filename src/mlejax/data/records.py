"""What the data stage is asked for, and what it hands to the later stages."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlejax.data.formula import Formula

BYSTANDER = "(earlier) "  # begins the name of an argument that only has a say in dropping rows


@dataclass(frozen=True)
class Shared:
    """Data marked by `shared`."""

    value: Any


def shared(x: Any) -> Shared:
    """Mark data that has no rows of its own, or that all datasets of `fit_many` have in common.

    Shared data reaches the function whole: it is never split, resampled or checked for NaN.
    """
    return x if isinstance(x, Shared) else Shared(x)


@dataclass(frozen=True)
class Request:
    """The data that a function needs, and the options that bear on it."""

    arguments: Mapping[str, bool]  # data argument -> is it required?
    keywords: Mapping[str, Any]
    missing: str = "raise"
    freq_weights: Any = None
    sampling_weights: Any = None

    def with_arguments(self, extra: Mapping[str, Any]) -> "Request":
        """With more arguments, which are given by keyword."""
        arguments = {**self.arguments, **dict.fromkeys(extra, False)}
        return replace(self, arguments=arguments, keywords={**self.keywords, **extra})

    def on_rows_of(self, earlier: "Request | None") -> "Request":
        """Also dropping the rows that data of the `earlier` request, now replaced, had dropped."""
        if earlier is None or {earlier.missing, self.missing} != {"drop"}:
            return self
        replaced = {
            name: earlier.keywords.get(name, name)
            for name, is_required in earlier.arguments.items()
            if (is_required or name in earlier.keywords)
            and self.keywords.get(name) is not earlier.keywords.get(name)
        }
        for name in "freq_weights", "sampling_weights":
            if getattr(earlier, name) is not None and getattr(earlier, name) is not getattr(
                self, name
            ):
                replaced[name] = getattr(earlier, name)
        return self.with_arguments({BYSTANDER + name: value for name, value in replaced.items()})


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

    arguments: dict[str, Any]
    shared: frozenset[str] = frozenset()
    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    levels: dict[str, tuple] = field(default_factory=dict)  # nested ones as "data['g']"
    weights: np.ndarray | None = None
    weight_kind: str | None = None
    kept: np.ndarray | None = None  # positions before dropping, counted from `offset`
    offset: int = 0  # where this chunk starts in its stream
    recipes: dict[str, Any] = field(default_factory=dict)  # column name, names or formula
    formulas: dict[str, Formula] = field(default_factory=dict)
    whole: str | None = None  # the argument that received all of the positional data

    @property
    def unshared(self) -> dict[str, Any]:
        """The arguments that may have rows."""
        return {name: tree for name, tree in self.arguments.items() if name not in self.shared}
