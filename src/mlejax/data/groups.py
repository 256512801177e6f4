"""Sorting the rows of a long table into groups."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlejax.data.column import Column
from mlejax.data.gather import Reader
from mlejax.data.labels import require_labels
from mlejax.errors import InputError, row_listing


@dataclass(frozen=True)
class Groups:
    keys: np.ndarray  # sorted; tuples if there are several key columns
    order: np.ndarray | None  # the rows, group after group; None if they already lie so
    offsets: np.ndarray
    rows: int  # in the table, counting those with no key


def group_rows(reader: Reader, by: Any, drop: bool) -> Groups:
    """Group by a column, a list of columns or an array. Rows keep their order in each group."""
    columns = [reader.column(key, "`by`") for key in (by if reader.lists_columns(by) else [by])]
    shape = columns[0].values.shape
    for column in columns:
        if len(shape) != 1 or column.values.shape != shape or not shape[0]:
            raise InputError(
                f"Groups need one key per row, but {column.name} has shape {column.values.shape}."
            )
        require_labels(column, declared=True)
        if not drop and (gaps := column.missing_rows()).any():
            raise InputError(
                f"The group is missing in {column.name} ({row_listing(np.flatnonzero(gaps))}). "
                'Fill it in, or pass missing="drop" to leave those rows out.'
            )
    order = None
    if drop and (gaps := np.any([column.missing_rows() for column in columns], axis=0)).any():
        if gaps.all():
            raise InputError(f"The group is missing in every row of {columns[0].name}.")
        order = np.flatnonzero(~gaps)
        columns = [column.take(order) for column in columns]
    columns = [c.recoded(tuple(sorted(c.levels))) for c in columns]
    ranks = _ranks(np.asarray(columns[0].values))
    for column in columns[1:]:
        minor = _ranks(np.asarray(column.values))
        ranks = _ranks(ranks * (minor.max() + 1) + minor)
    sorting = np.arange(len(ranks))
    if (ranks[1:] < ranks[:-1]).any():
        # With the row in the low bits, NumPy's fastest sort is a stable one.
        bits = len(ranks).bit_length()
        packed = np.sort(ranks << bits | sorting)
        ranks, sorting = packed >> bits, packed & (2**bits - 1)
        order = sorting if order is None else order[sorting]
    offsets = np.r_[0, np.flatnonzero(ranks[1:] != ranks[:-1]) + 1, len(ranks)]
    keys = [_labels(column.take(sorting[offsets[:-1]])) for column in columns]
    if len(keys) > 1:
        keys = [np.fromiter(zip(*(key.tolist() for key in keys), strict=True), object)]
    return Groups(keys[0], order, offsets, shape[0])


def _ranks(values: np.ndarray) -> np.ndarray:
    """Integers in [0, 2**31) that sort as `values` do."""
    if values.dtype.kind in "biu" and int(values.max()) - int(values.min()) < 2**31:
        return values.astype(np.int64) - int(values.min())
    return np.unique(values, return_inverse=True)[1]


def _labels(column: Column) -> np.ndarray:
    values = np.asarray(column.values)
    return values if column.kind == "number" else np.array(column.levels)[values]
