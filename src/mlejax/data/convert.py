"""From arrays, lists and the series of table libraries to `Column`."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from numbers import Integral, Real
from typing import TYPE_CHECKING

import jax
import narwhals as nw
import numpy as np
from narwhals import dependencies as installed

from mlejax.arrays import Array, PyTree
from mlejax.data.column import Column, Content, in_order
from mlejax.errors import InputError, reading

if TYPE_CHECKING:
    import pandas
    import pyarrow

_NUMBERS = (Real, Decimal, np.bool_)
_DATES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_WIDEST = {"b": bool, "i": np.int64, "u": np.uint64, "f": np.float64}


def to_column(value: object, name: str) -> Column:
    """`value` as numbers or coded labels. Numeric arrays are neither copied nor read."""
    if isinstance(value, Column):
        return value
    with reading(name):
        return _converted(value, name)


def _converted(value: PyTree, name: str) -> Column:
    if isinstance(value, np.ndarray | jax.Array):
        return _from_array(value, name)
    if isinstance(value, list | tuple | range):
        return _from_list(value, name)
    if isinstance(value, (*_NUMBERS, *_DATES)):
        return _from_array(np.asarray(value), name)
    if installed.is_pandas_series(value) or installed.is_pandas_index(value):
        return _from_pandas(value, name)
    library = type(value).__module__.partition(".")[0]
    if library == "pandas" and hasattr(value, "isna"):
        return _from_pandas(installed.get_pandas().Series(value), name)
    if library == "pyarrow" and hasattr(value, "null_count"):
        return _from_arrow(value, name)
    if installed.is_into_series(value):
        return _from_series(nw.from_native(value, series_only=True), name)
    if hasattr(value, "__array__"):
        return _from_array(np.asarray(value), name)
    raise _unsupported(value, name)


def _unsupported(value: object, name: str) -> InputError:
    return InputError(
        f"Cannot use the {type(value).__name__} in {name} as data. Give real numbers, booleans or "
        "labels, in a dense array, a list or a table column."
    )


def _from_array(array: Array, name: str) -> Column:
    if isinstance(array, np.ndarray) and type(array) is not np.ndarray:
        if np.ma.is_masked(array):
            rows, nulls = np.ma.getdata(array).ravel(), np.ma.getmaskarray(array)
            present = _from_array(rows[~nulls.ravel()], name)
            return _spread(present, np.where(nulls, -1, np.cumsum(~nulls).reshape(nulls.shape) - 1))
        array = np.asarray(array)
    dtype = array.dtype
    if dtype.kind == "c":
        raise InputError(f"The values of {name} are complex. Give real and imaginary parts apart.")
    if dtype.kind in "mM":
        dates, codes = np.unique(array, return_inverse=True)
        return _from_distinct(list(dates), codes.reshape(array.shape), name)
    if dtype.kind in "OUST":
        return _from_objects(array.ravel().tolist(), name).reshape(array.shape)
    if dtype.kind == "V" and not jax.numpy.issubdtype(dtype, np.floating):
        raise _unsupported(dtype, name)
    if dtype.kind == "u" and dtype.itemsize == 8:
        if not isinstance(array, jax.core.Tracer) and array.size and int(array.max()) >= 2**63:
            raise _too_large(name)
        array = array.view(np.int64) if dtype.isnative else array.astype(np.int64)
    elif dtype.itemsize > 8:
        with np.errstate(over="ignore"):  # what overflows is reported as infinite
            array = array.astype(np.float64)
    elif not dtype.isnative:
        array = array.astype(dtype.newbyteorder("="))
    return Column(name, array)


def _too_large(name: str) -> InputError:
    return InputError(f"An integer in {name} is too large for int64. Convert it to float.")


def _from_list(items: Sequence[object], name: str) -> Column:
    try:
        array = np.asarray(items)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length.") from None
    # NumPy would turn a mix of numbers and text into text.
    return _from_array(np.array(items, object) if array.dtype.kind in "US" else array, name)


def _from_pandas(series: "pandas.Series", name: str) -> Column:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return _from_array(series.to_numpy(), name)
    if dtype.name == "category":
        codes = series.array.codes.astype(np.int64)
        return _from_distinct(dtype.categories.tolist(), codes, name, _categorical(dtype.ordered))
    if dtype.kind in _WIDEST:
        values = series.to_numpy(_WIDEST[dtype.kind], na_value=_WIDEST[dtype.kind](0))
        return replace(_from_array(values, name), nulls=np.asarray(series.isna()))
    if len(series) and isinstance(series.array[0], list | np.ndarray):
        return _from_list(series.tolist(), name)
    codes, distinct = series.factorize()
    return _from_distinct(distinct.tolist(), codes, name)


def _from_arrow(array: "pyarrow.Array", name: str) -> Column:
    arrow = installed.get_pyarrow()
    chunks = arrow.chunked_array([array]) if isinstance(array, arrow.Array) else array
    if not arrow.types.is_dictionary(chunks.type):
        return _from_series(nw.from_native(chunks, series_only=True), name)
    array = chunks.unify_dictionaries().combine_chunks()
    codes = array.indices.cast("int64").fill_null(-1).to_numpy()
    labels, kind = array.dictionary.to_pylist(), _categorical(array.type.ordered)
    return _from_distinct(labels, codes, name, kind)


def _from_series(series: nw.Series, name: str) -> Column:
    dtype = series.dtype
    if dtype == nw.Decimal:  # by way of text, which rounds correctly
        series = series.cast(nw.String).cast(nw.Float64)
    if dtype in (nw.Int128, nw.UInt128):
        return _from_objects(series.to_list(), name)
    if dtype.is_numeric() or dtype == nw.Boolean:
        if not series.null_count() or series.dtype.is_float():
            return _from_array(series.to_numpy(), name)
        values = series.fill_null(False if dtype == nw.Boolean else 0).to_numpy()
        return replace(_from_array(values, name), nulls=series.is_null().to_numpy())
    if dtype not in (nw.String, nw.Categorical, nw.Enum) or series.null_count() == len(series):
        return _from_list(series.to_list(), name)
    text = series.cast(nw.String)
    distinct = list(dtype.categories if isinstance(dtype, nw.Enum) else text.unique().drop_nulls())
    if dtype == nw.Categorical:  # Polars keeps no order of its own for these
        distinct.sort()
    codes = text.replace_strict(distinct, list(range(len(distinct))), return_dtype=nw.Int64)
    kind = None if dtype == nw.String else _categorical(dtype == nw.Enum)
    return _from_distinct(distinct, codes.fill_null(-1).to_numpy(), name, kind)


def _categorical(is_ordered: bool) -> Content:
    return Content.ORDERED if is_ordered else Content.CATEGORICAL


def _from_objects(items: list, name: str) -> Column:
    seen: dict[object, int] = {}
    try:
        codes = np.fromiter((seen.setdefault(item, len(seen)) for item in items), np.int64)
    except TypeError:
        raise _unsupported(next(x for x in items if x.__hash__ is None), name) from None
    return _from_distinct(list(seen), codes, name)


def _from_distinct(items: list, codes: Array, name: str, kind: Content | None = None) -> Column:
    """The column whose rows are ``items[codes]``, where -1 is a null."""
    items = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]
    order = [i for i, item in enumerate(items) if not _is_missing(item)]
    is_text = [isinstance(items[i], str) for i in order]
    if any(is_text) and not all(is_text):
        text, other = order[is_text.index(True)], order[is_text.index(False)]
        raise InputError(
            f"There is text, such as {items[text]!r} in row {np.argmax(codes == text)}, among "
            f"other values, such as {items[other]!r}, in {name}. Convert it to numbers, with NaN "
            "for missing values, or all to text if these are labels."
        )
    if kind is None:
        kind = _content_of([items[i] for i in order], name)
        if kind != Content.NUMBER:
            place = {items[i]: i for i in order}
            order = [place[label] for label in in_order(place, name)]
    present = tuple(items[i] for i in order)
    if kind == Content.NUMBER:
        distinct = Column(name, _numbers(present, name))
    else:
        distinct = Column(name, np.arange(len(present)), levels=present, kind=kind)
    position = np.full(len(items) + 1, -1)
    position[order] = np.arange(len(order))
    return _spread(distinct, position[codes])


def _content_of(items: list, name: str) -> Content:
    def is_date(item: object) -> bool:
        return isinstance(item, _DATES) or type(item).__name__ == "Period"

    if all(isinstance(item, _NUMBERS) and not is_date(item) for item in items):
        return Content.NUMBER
    if isinstance(items[0], str):
        return Content.TEXT
    if all(map(is_date, items)):
        return Content.DATE
    raise _unsupported(next((x for x in items if not isinstance(x, _NUMBERS)), items[0]), name)


def _spread(column: Column, rows: np.ndarray) -> Column:
    """``column[rows]``, where -1 is a null."""
    values = np.append(column.values, np.zeros(1, column.values.dtype))[rows]
    nulls = rows < 0 if column.nulls is None else np.append(column.missing_rows(), True)[rows]
    return replace(column, values=np.asarray(values), nulls=nulls)


def _numbers(items: tuple, name: str) -> np.ndarray:
    if not items or not all(isinstance(item, Integral | np.bool_) for item in items):
        return np.array(items, np.float64)
    if max(abs(int(item)) for item in items) >= 2**63:
        raise _too_large(name)
    return np.array(items, bool if all(isinstance(x, bool | np.bool_) for x in items) else np.int64)


def _is_missing(item: object) -> bool:
    if isinstance(item, str):
        return not item.strip()
    return item is None or type(item).__name__ == "NAType" or bool(item != item)
