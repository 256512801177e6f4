"""One array of data on its way in, with what is known of its gaps and labels."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from mlejax.arrays import Array
from mlejax.errors import InputError, listing

Levels = tuple[Hashable, ...]  # a column's labels, in the order of their codes


class Content(StrEnum):
    NUMBER = "number"
    TEXT = "text"
    DATE = "date"
    CATEGORICAL = "categorical"
    ORDERED = "an ordered categorical"


def widened(dtype: DTypeLike) -> np.dtype:
    """The type in which stored values reach the function: float64, int64 or bool."""
    kind = np.dtype(dtype).kind
    return np.dtype(bool if kind == "b" else np.int64 if kind in "iu" else np.float64)


@dataclass(frozen=True)
class Column:
    """Nulls are held in a mask, so that integers are still integers once those rows are gone."""

    name: str  # as messages call it: "column 'age'"
    values: Array  # numbers, or positions in `levels`
    nulls: np.ndarray | None = None
    levels: Levels = ()
    kind: Content = Content.NUMBER
    labels: tuple[str, ...] | None = None  # of a matrix's columns
    offsets: np.ndarray | None = None  # where each dataset starts, if several are joined

    @property
    def is_numeric(self) -> bool:
        return self.kind == Content.NUMBER

    def as_numbers(self) -> "Column":
        """A categorical of numbers as those numbers. Any other column stays as it is."""
        if not are_numbers(self.levels):
            return self
        values = np.array(self.levels)[self.values]
        return replace(self, values=values, levels=(), kind=Content.NUMBER)

    def take(self, rows: np.ndarray | slice | int) -> "Column":
        nulls = None if self.nulls is None else self.nulls[rows]
        return replace(self, values=self.values[rows], nulls=nulls)

    def reshape(self, shape: tuple[int, ...]) -> "Column":
        nulls = None if self.nulls is None else self.nulls.reshape(shape)
        return replace(self, values=self.values.reshape(shape), nulls=nulls)

    def missing_rows(self) -> np.ndarray:
        """Which rows hold a null or a NaN."""
        gaps = self.values != self.values
        if self.nulls is not None:
            gaps |= self.nulls
        return np.asarray(gaps.any(axis=tuple(range(1, gaps.ndim))))

    def filled(self) -> Array:
        """The values, as float64 with NaN if any is null."""
        if self.nulls is None or not self.nulls.any():
            return self.values
        return np.where(self.nulls, np.nan, self.values.astype(np.float64, copy=False))

    def used_levels(self) -> Levels:
        codes = self.values.ravel() if self.nulls is None else self.values[~self.nulls]
        return tuple(self.levels[code] for code in np.flatnonzero(np.bincount(codes)))

    def recoded(self, levels: Levels) -> "Column":
        """The same labels as positions in `levels`, which holds all that are used."""
        if levels == self.levels:
            return self
        position = {level: code for code, level in enumerate(levels)}
        codes = np.array([position.get(level, 0) for level in self.levels] or [0])
        return replace(self, values=codes[self.values], levels=levels)


def are_numbers(levels: Levels) -> bool:
    numbers = [isinstance(level, int | float | np.number) for level in levels]
    return bool(levels) and all(numbers) and not isinstance(levels[0], np.timedelta64)


def merged_levels(parts: Iterable[Levels], kind: Content, name: str) -> Levels:
    """The labels of all `parts`, in an order that keeps that of each where it has one."""
    lists = list(dict.fromkeys(parts))
    labels = dict.fromkeys(label for own in lists for label in own)
    if kind in (Content.CATEGORICAL, Content.ORDERED):
        graph = TopologicalSorter[Hashable](dict.fromkeys(labels, ()))
        for own in lists:
            for before, after in pairwise(own):
                graph.add(after, before)
        order: list[Hashable] = []
        with suppress(CycleError):
            graph.prepare()
            while len(ready := graph.get_ready()) == 1:
                order += ready
                graph.done(*ready)
        if len(order) == len(labels):
            return tuple(order)
    if kind == Content.ORDERED and not are_numbers(tuple(labels)):
        raise InputError(
            f"The categories of {name} are listed as {listing([list(own) for own in lists], 3)}, "
            "which leaves their order open. Give every part the same list of categories."
        )
    return in_order(labels, name)


def in_order(labels: Iterable[Hashable], name: str) -> Levels:
    try:
        return tuple(sorted(labels))  # type: ignore[type-var]
    except TypeError as error:
        raise InputError(f"The labels of {name} are of different types: {error}.") from None


def concatenate(parts: Sequence[Column]) -> Column:
    """The rows of `parts`, one after another. Parts with no value have no say in the type."""
    typed = [p for p in parts if p.values.size and (p.nulls is None or not p.nulls.all())]
    typed = typed or [parts[0]]
    first = typed[0]
    if len({(p.is_numeric, p.values.shape[1:], p.labels) for p in typed}) > 1:
        raise InputError(f"The parts of {first.name} differ in their type or their columns.")
    if any(p.levels != first.levels for p in typed):
        levels = merged_levels([p.levels for p in typed], first.kind, first.name)
        parts = [p.recoded(levels) if p.levels else p for p in parts]
        first = replace(first, levels=levels)
    parts = [p for p in parts if len(p.values)] or [first]
    dtype = np.result_type(*{p.values.dtype for p in typed})
    values = np.concatenate([p.values for p in parts], dtype=dtype, casting="unsafe")
    has_nulls = any(p.nulls is not None for p in parts)
    nulls = np.concatenate([_nulls(p) for p in parts]) if has_nulls else None
    return replace(first, values=values, nulls=nulls)


def side_by_side(name: str, parts: dict[str, Column]) -> Column:
    """A labelled matrix: a view if the columns already lie in one block, otherwise one copy."""
    columns = list(parts.values())
    require_aligned(name, columns)
    arrays = [column.values for column in columns]
    nulls = None
    if any(column.nulls is not None for column in columns):
        nulls = np.stack([_nulls(column) for column in columns], axis=-1)
    if len(on_host := [a for a in arrays if isinstance(a, np.ndarray)]) < len(arrays):
        xp = next(a for a in arrays if not isinstance(a, np.ndarray)).__array_namespace__()
        values = xp.stack([a.astype(widened(a.dtype)) for a in arrays], axis=-1)
    elif (step := _common_step(on_host)) is not None:
        shape, strides = (*arrays[0].shape, len(arrays)), (*on_host[0].strides, step)
        values = as_strided(arrays[0], shape, strides, writeable=False)
    else:
        values = np.moveaxis(np.stack(arrays), 0, -1)
    return Column(name, values, nulls, labels=tuple(parts), offsets=columns[0].offsets)


def require_aligned(name: str, columns: list[Column]) -> None:
    """Refuse columns that cannot be the columns of one matrix."""
    first = columns[0]
    for column in columns:
        same_datasets = np.array_equal(np.asarray(column.offsets), np.asarray(first.offsets))
        if column.values.shape != first.values.shape or not same_datasets or not first.values.ndim:
            raise InputError(
                f"The columns of {name} must have the same rows, but {first.name} has shape "
                f"{first.values.shape} and {column.name} has shape {column.values.shape}."
            )


def _nulls(column: Column) -> np.ndarray:
    return np.zeros(column.values.shape, bool) if column.nulls is None else column.nulls


def _common_step(arrays: list[np.ndarray]) -> int | None:
    """The bytes from each array to the next, if they are evenly spaced views of one buffer."""
    if arrays[0].base is None or len({(id(a.base), a.dtype, a.strides) for a in arrays}) > 1:
        return None
    steps = set(np.diff([array.ctypes.data for array in arrays]).tolist())
    return steps.pop() if len(steps) == 1 and min(steps) > 0 else None
