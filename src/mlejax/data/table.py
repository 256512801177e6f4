"""Named columns, whichever library holds them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
from narwhals import dependencies as installed

from mlejax.errors import InputError, listing, suggestion


@dataclass(frozen=True)
class Table:
    names: Mapping[str, Any]  # as text -> as the library has it
    fetch: Callable[[Any], Any]
    length: int | None = None  # a mapping has none

    def __getitem__(self, name: str) -> Any:
        if name not in self.names:
            raise InputError(self.lacks(name))
        return self.fetch(self.names[name])

    def lacks(self, name: str) -> str:
        return (
            f"The data has no column {name!r}.{suggestion(name, self.names)} "
            f"Its columns are: {listing([repr(known) for known in self.names], 30) or 'none'}."
        )


def as_table(data: Any) -> Table | None:
    """`data` as a table, or None if it is not one."""
    if isinstance(data, Mapping):
        return Table({str(name): name for name in data}, data.__getitem__)
    if isinstance(data, np.ndarray):
        return _frame(data.dtype.names, data.__getitem__, len(data)) if data.dtype.names else None
    if data is None or isinstance(data, list | tuple | str | int | float):
        return None
    if installed.is_pandas_dataframe(data):
        return _frame(data.columns, data.__getitem__, len(data))
    arrow = installed.get_pyarrow()
    if arrow is not None and isinstance(data, arrow.Table | arrow.RecordBatch):
        return _frame(data.schema.names, data.column, len(data))
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        return as_table(frame.collect().to_native())
    if isinstance(frame, nw.DataFrame):
        return _frame(frame.columns, lambda name: frame[name].to_native(), len(frame))
    return None


def _frame(names: Any, fetch: Callable[[Any], Any], length: int) -> Table:
    require_distinct([str(name) for name in names], "The table")
    return Table({str(name): name for name in names}, fetch, length)


def require_distinct(names: list[str], holder: str) -> None:
    if repeated := [repr(name) for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{holder} has duplicate column names: {listing(repeated)}. Rename or remove copies."
        )
