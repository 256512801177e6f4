"""Binding one dataset: gather the inputs, drop rows, then build codes and design matrices."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from mlejax.data.column import Column
from mlejax.data.formula import design
from mlejax.data.gather import Inputs, Reader, gather
from mlejax.data.labels import require_labels
from mlejax.data.records import BYSTANDER, Dataset, Ragged, Request
from mlejax.data.weights import ALL_ZERO, require_weights
from mlejax.errors import InputError, listing

ALL_DROPPED = 'Every row has a missing value, so missing="drop" leaves nothing to fit.'


def bind(data: Any, request: Request, fitted: Dataset | None = None) -> Dataset:
    """The function's data, from positional `data` and the request's keywords.

    With `fitted`, this is new data: arguments not given by keyword come from the same columns,
    formulas and codes as they did there.
    """
    if fitted is not None:
        request = replace(request, keywords={**fitted.recipes, **request.keywords})
    reader = Reader(data)
    reader.require_rows()
    inputs = gather(reader, request)
    if request.missing == "drop":
        inputs = drop_missing(inputs)
    if inputs.kept is not None and not len(inputs.kept):
        raise InputError(ALL_DROPPED)
    arrays = [column for column in inputs.columns() if column.values.ndim]
    if arrays and not any(len(column.values) for column in arrays):
        raise InputError(f"The data is empty: {arrays[0].name} has no rows.")
    dataset = encode(inputs, fitted)
    if dataset.weights is not None:
        require_weights(dataset.weights, dataset.weight_kind, dataset.kept)
        if not dataset.weights.any():
            raise InputError(ALL_ZERO)
    return dataset


def drop_missing(inputs: Inputs) -> Inputs:
    """Without the rows in which any input is missing."""
    columns = [column for column in inputs.columns() if column.values.ndim]
    gaps = [rows for column in columns if (rows := column.missing_rows()).any()]
    if not gaps:
        return inputs
    if len({len(column.values) for column in columns}) > 1:
        raise cannot_line_up([f"{column.name} has {len(column.values):,}" for column in columns])
    kept = np.flatnonzero(~np.any(gaps, axis=0))
    return replace(inputs.map(lambda c: c.take(kept) if c.values.ndim else c), kept=kept)


def cannot_line_up(counts: list[str]) -> InputError:
    return InputError(
        f'missing="drop" cannot line up data with different numbers of rows: {listing(counts)}. '
        "Mark lookup tables with mle.shared, or remove the missing values yourself."
    )


def encode(inputs: Inputs, fitted: Dataset | None = None) -> Dataset:
    """Turn labels into codes and formulas into matrices, as in `fitted` if that is given."""
    columns: dict[str, tuple[str, ...]] = {}
    levels: dict[str, tuple] = {}
    formulas, arguments = {}, {}

    def row_number(row: int) -> int:
        return inputs.offset + (row if inputs.kept is None else int(inputs.kept[row]))

    def leaf(path: Any, column: Column) -> Any:
        key = name + jax.tree_util.keystr(path) if path else name
        if fitted is not None and key in fitted.levels:
            column = _with_known_levels(column, fitted.levels[key])
        elif column.kind != "number":
            require_labels(column, int if name in inputs.shared else row_number)
            if column.kind == "text":
                column = column.recoded(column.used_levels())
        if column.kind != "number":
            levels[key] = column.levels
        if column.labels is not None:
            columns[key] = column.labels
        return _stored(column)

    for name, tree in inputs.arguments.items():
        if name.startswith(BYSTANDER):
            continue
        if (formula := inputs.formulas.get(name)) is not None:
            known = fitted.formulas.get(name) if fitted is not None else None
            if known is not None and known.text == formula.text:
                formula = known
            else:
                for variable, column in tree.items():
                    numbering = int if name in inputs.shared else row_number
                    require_labels(column, numbering, variable in formula.declared)
            tree, formulas[name] = design(formula, tree)
        arguments[name] = jax.tree.map_with_path(leaf, tree)
    return Dataset(
        arguments,
        inputs.shared,
        columns,
        levels,
        None if inputs.weights is None else _stored(inputs.weights),
        inputs.weight_kind,
        inputs.kept,
        inputs.offset,
        inputs.recipes,
        formulas,
        inputs.whole,
    )


def _stored(column: Column) -> Any:
    values = column.filled()
    if column.offsets is not None:
        return Ragged(np.asarray(values), column.offsets)
    is_count = type(values) is np.ndarray and not values.ndim and values.dtype.kind in "bi"
    return values[()] if is_count else values


def _with_known_levels(column: Column, levels: tuple) -> Column:
    if column.kind == "number":  # the labels themselves, if a categorical's labels are numbers
        gaps = column.reshape((-1,)).missing_rows().reshape(column.values.shape)
        distinct, codes = np.unique(np.asarray(column.values), return_inverse=True)
        column = replace(column, values=codes, nulls=gaps, levels=tuple(distinct.tolist()))
    if unknown := set(column.used_levels()).difference(levels):
        raise InputError(
            f"There are new labels in {column.name}: {listing(sorted(map(repr, unknown)))}. "
            f"The known ones are {listing([repr(level) for level in levels])}."
        )
    return replace(column.recoded(levels), kind="categorical")
