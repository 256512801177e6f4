"""Reading a table once, so that all that follows a fit meets the same rows in the same order."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import numpy as np
from narwhals import dependencies as installed

from mlejax.arrays import PyTree
from mlejax.data.column import Column, concatenate, side_by_side
from mlejax.data.convert import to_column
from mlejax.data.labels import require_numbers
from mlejax.data.table import Shared, Table, as_table, is_same_column, snapshot, unmarked
from mlejax.errors import InputError

if TYPE_CHECKING:
    import pandas


class Reader:
    """Converts values and the columns of a snapshot of `data`, and remembers what it has read."""

    def __init__(self, data: PyTree, stacked: bool = False) -> None:
        self.live, self.data = data, snapshot(data)
        self.table = as_table(unmarked(self.data))
        self.stacked = stacked  # arrays have a leading dataset axis, and lists hold datasets
        self.used: dict[str, PyTree] = {}  # the table's columns, as they are stored
        self.converted: dict[tuple[str, bool], Column] = {}
        self.indexes: dict[int, tuple[str, pandas.Index]] = {}  # the first of each length
        self.views: list[np.ndarray] = []  # of memory that the user can still change

    def again(self, values: Iterable[PyTree] = ()) -> "Reader":
        """A reader of the same rows, for `values` that are given after the fit.

        It sees columns that were added since, as long as those that were read are unchanged.
        """
        live, values = as_table(unmarked(self.live)), list(values)
        is_unchanged = False
        if live is not None and self.table is not None and self.used:
            same = [_has_same(live, name, old) for name, old in self.used.items()]
            if not (is_unchanged := all(same)):
                self._refuse_ambiguous(values, live, not any(same))
        later = Reader(self.live if is_unchanged else self.data, self.stacked)
        later.live, later.views = self.live, list(self.views)
        later.used, later.converted = dict(self.used), dict(self.converted)
        later.indexes = dict(self.indexes)
        return later

    def _refuse_ambiguous(self, values: list[PyTree], live: Table, has_moved: bool) -> None:
        """The table has changed. If all that was read of it has, its rows may have moved."""
        assert self.table is not None
        texts = [str(v) for v in values if isinstance(v, str) or self.lists_columns(v)]
        if any(np.ndim(v) for v in values if not _is_tree(v) and not self.lists_columns(v)):
            raise InputError(
                "The table has been sorted or edited since the fit, so it is unclear which fitted "
                "rows a new array describes. Name a column that the table had then, or fit again."
            )
        for name in self.table.names:
            if not any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) for text in texts):
                continue
            # An array that was not read may have been sorted in place, along with the others.
            is_exposed = name not in self.used and isinstance(self.table[name], np.ndarray)
            is_same = _has_same(live, name, self.table[name])
            if (is_same and is_exposed) if has_moved else not is_same:
                raise InputError(
                    f"The column {name!r} has been changed since the fit, or may have moved with "
                    "the others. Call `fit` on the changed table."
                )

    def require_rows(self) -> None:
        if self.table is not None and self.table.length == 0:
            raise InputError("The table is empty: it has no rows.")

    def named(self, name: str) -> PyTree:
        """The table's column as it is stored."""
        if self.table is None:
            raise InputError(
                f"{name!r} names a column, but no table was given. Pass the table as the first "
                "argument, or, if this is data, give it as a NumPy array."
            )
        if name not in self.used:
            self.used[name] = self.table[name]
        return self.used[name]

    def column(self, value: PyTree, name: str, shared: bool = False) -> Column:
        """One array, from a value or a column name."""
        if isinstance(value, str):
            if (value, shared) not in self.converted:
                stored = self.named(value)
                stored = np.asarray(stored) if isinstance(stored, str) else stored
                self.converted[value, shared] = self.column(stored, f"column {value!r}", shared)
            return self.converted[value, shared]
        if isinstance(value, Shared):
            if not shared:
                raise InputError(f"mle.shared must wrap a whole argument, not only {name}.")
            value = value.value
        if type(value) is np.ndarray and value.dtype.names is None:
            return self._column(value, name)
        if self.stacked and not shared and _holds_datasets(value):
            parts = [self.column(part, name, shared=True) for part in value]
            if all(part.values.ndim for part in parts):
                offsets = np.cumsum([0, *(len(part.values) for part in parts)])
                return replace(concatenate(parts), offsets=offsets)
            value = [part.filled() for part in parts]
        if not shared:
            self.note_index(value, name)
        if (table := as_table(value)) is not None:
            return matrix(name, {n: self._column(table[n], f"column {n!r}") for n in table.names})
        return self._column(value, name)

    def _column(self, value: PyTree, name: str) -> Column:
        column = to_column(value, name)
        if isinstance(value, np.ndarray):
            self.views.append(value)
        elif column.is_numeric and getattr(column.values, "base", None) is not None:
            self.views.append(np.asarray(column.values))
        return column

    def argument(self, name: str, shared: bool) -> PyTree:
        """The table's entry `name`, which in a mapping may be a pytree."""
        stored = self.named(name)
        if jax.tree_util.all_leaves([unmarked(stored)]) and not isinstance(stored, str):
            return self.column(name, name, shared)
        return self.tree(unmarked(stored), f"column {name!r}", shared)

    def tree(self, value: PyTree, name: str, shared: bool) -> PyTree:
        """A pytree of arrays, in which a list of numbers or labels counts as an array."""

        def is_array(node: PyTree) -> bool:
            return _is_listed(node) or (self.stacked and not shared and _holds_datasets(node))

        def leaf(path: PyTree, node: PyTree) -> Column:
            where = f"{jax.tree_util.keystr(path)} of {name}" if path else name
            return to_column(node, where) if type(node) is str else self.column(node, where, shared)

        if isinstance(value, np.ndarray):
            return leaf((), value)
        value = dict(value) if isinstance(value, Mapping) else value
        return jax.tree.map_with_path(leaf, value, is_leaf=is_array)

    def refuse_numbered_columns(self, value: PyTree, argument: str) -> None:
        """A number is data, but in a table whose columns have numbers it may be meant as a name."""
        items = value if isinstance(value, list | tuple | range) else [value]
        if self.table is None or not 0 < len(items) <= len(self.table.names):
            return
        known = self.table.names
        if all(isinstance(i, int | np.integer) and known.get(str(i)) == i for i in items):
            names = [str(item) for item in items]
            raise InputError(
                f"{argument}={value!r} could be data, or could name columns of the table. Write "
                f"{argument}={names if items is value else names[0]!r} for the columns, or "
                f"mle.shared({value!r}) for the numbers."
            )

    def lists_columns(self, value: PyTree) -> bool:
        """Whether a list of text names columns. Labels of rows give themselves away by repeats."""
        if installed.is_pandas_index(value) and value.dtype.kind == "O":
            value = list(value)
        if not isinstance(value, list | tuple) or not value:
            return False
        return all(isinstance(item, str) for item in value) and (
            len(set(value)) == len(value)
            or (self.table is not None and set(value) <= set(self.table.names))
        )

    def note_index(self, value: PyTree, name: str) -> None:
        if installed.is_pandas_series(value) or installed.is_pandas_dataframe(value):
            other, index = self.indexes.setdefault(len(value), (name, value.index))
            if not index.equals(value.index):
                raise InputError(
                    f"The pandas indexes of {other} and {name} disagree, so it is unclear which "
                    "rows belong together. Align them with .reindex, or pass .to_numpy() to match "
                    "rows by position."
                )


def matrix(name: str, parts: dict[str, Column]) -> Column:
    if not parts:
        raise InputError(f"The table given as {name} is empty: it has no columns.")
    advice = 'For dummies, use a formula such as "~ C({})".'.format
    return side_by_side(name, {n: require_numbers(c, advice(n)) for n, c in parts.items()})


def _is_listed(node: object) -> bool:
    """Whether `node` is a list of plain values, or a list of equally long such lists."""
    if not isinstance(node, list | tuple) or type(node) not in (list, tuple):
        return False
    if node and type(node) is list and isinstance(node[0], list | tuple):
        return all(_is_listed(row) and len(row) == len(node[0]) for row in node)
    nested = (list, tuple, Mapping, Shared)
    return not any(
        issubclass(kind, nested)
        or (hasattr(kind, "__array__") and not issubclass(kind, np.generic))
        for kind in set(map(type, node))
    )


def _holds_datasets(node: object) -> bool:
    return isinstance(node, list) and not _is_listed(node)


def _is_tree(value: object) -> bool:
    return isinstance(value, Shared | Mapping) or _holds_datasets(value)


def _has_same(table: Table, name: str, old: PyTree) -> bool:
    return name in table.names and is_same_column(old, table[name])
