"""Named columns, whichever library holds them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

import jax
import narwhals as nw
import numpy as np
from narwhals import dependencies as installed

from mlejax.arrays import PyTree
from mlejax.errors import InputError, listing, reading, suggestion


@dataclass(frozen=True)
class Shared:
    """Data marked by `shared`."""

    value: PyTree


def shared(x: PyTree) -> Shared:
    """Mark data that has no rows of its own, or that all datasets of `fit_many` have in common.

    Shared data reaches the function whole: it is never split, resampled or checked for NaN.
    """
    return x if isinstance(x, Shared) else Shared(x)


def unmarked(value: PyTree) -> PyTree:
    return value.value if isinstance(value, Shared) else value


@dataclass(frozen=True)
class Table:
    names: Mapping[str, Hashable]  # as text -> as the library has it
    fetch: Callable[..., PyTree]
    length: int | None = None  # a mapping has none
    repeated: frozenset[str] = frozenset()  # names that several columns have

    def __getitem__(self, name: str) -> PyTree:
        if name not in self.names:
            raise InputError(self.lacks(name))
        if name in self.repeated:
            require_distinct([name, name], "The table")
        return self.fetch(self.names[name])

    def lacks(self, name: str) -> str:
        return (
            f"The data has no column {name!r}.{suggestion(name, self.names)} "
            f"Its columns are: {listing([repr(known) for known in self.names], 30) or 'none'}."
        )


def as_table(data: PyTree) -> Table | None:
    """`data` as a table, or None if it is not one. A lazy frame needs a `snapshot` first."""
    if isinstance(data, Mapping):
        return _table(data, data.__getitem__, None)
    if isinstance(data, np.ndarray):
        return _table(data.dtype.names, data.__getitem__, len(data)) if data.dtype.names else None
    if data is None or isinstance(data, list | tuple | str | int | float):
        return None
    if installed.is_pandas_dataframe(data):
        return _table(data.columns, data.__getitem__, len(data))
    arrow = installed.get_pyarrow()
    if arrow is not None and isinstance(data, arrow.Table | arrow.RecordBatch):
        return _table(data.schema.names, data.column, len(data))
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return _table(frame.columns, lambda name: frame[name].to_native(), len(frame))
    return None


def _table(names: Iterable[Hashable], fetch: Callable[..., PyTree], length: int | None) -> Table:
    names = list(names)
    by_text = {str(name): name for name in names}
    repeated = _repeated(map(str, names)) if len(by_text) < len(names) else []
    return Table(by_text, fetch, length, frozenset(repeated))


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def require_distinct(names: Iterable[str], holder: str) -> None:
    if repeated := [repr(name) for name in _repeated(names)]:
        raise InputError(
            f"{holder} has duplicate column names: {listing(repeated)}. Rename or remove copies."
        )


def snapshot(value: PyTree) -> PyTree:
    """`value` in new containers, which a later sort or assignment in the old ones leaves alone.

    No array is copied. A lazy frame is collected, since each collection may order rows anew.
    """
    if value is None or isinstance(value, np.ndarray | jax.Array | str | int | float):
        return value
    if isinstance(value, Shared):
        return Shared(snapshot(value.value))
    if type(value) is dict:
        return {name: snapshot(part) for name, part in value.items()}
    if type(value) is list:
        is_plain = not value or np.isscalar(value[0]) or isinstance(value[0], np.ndarray)
        return value.copy() if is_plain else list(map(snapshot, value))
    if installed.is_pandas_dataframe(value) or installed.is_pandas_series(value):
        return value.copy(deep=False)
    if installed.is_polars_dataframe(value) or installed.is_polars_series(value):
        return value.clone()
    if isinstance(frame := nw.from_native(value, pass_through=True), nw.LazyFrame):
        with reading("the lazy frame"):
            return frame.collect().to_native()
    return value


def is_same_column(old: PyTree, new: PyTree) -> bool:
    """Whether a column that was taken from a `snapshot` is still that of the table."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, Shared):
        return is_same_column(old.value, new.value)
    is_plain = isinstance(getattr(old, "dtype", None), np.dtype)
    if is_plain and np.asarray(old).__array_interface__ == np.asarray(new).__array_interface__:
        return True  # the same memory
    if isinstance(old, np.ndarray | list):
        return bool(len(old)) and np.isscalar(old[0]) and np.array_equal(old, new)
    return hasattr(old, "equals") and bool(old.equals(new))
