"""Binding one dataset: gather the inputs, drop rows, then build codes and design matrices."""

from dataclasses import replace

import jax
import numpy as np

from mlejax.arrays import PyTree
from mlejax.data.column import Column, Content, Levels
from mlejax.data.formula import design, require_formulas_for_new_rows
from mlejax.data.gather import Inputs, gather
from mlejax.data.labels import refuse_misread, require_numbers, require_one_spelling
from mlejax.data.reader import Reader
from mlejax.data.records import BYSTANDER, Dataset, Ragged, Request
from mlejax.data.validity import ALL_ZERO, require_weights
from mlejax.errors import InputError, listing

ALL_DROPPED = 'Every row has a missing value, so missing="drop" leaves nothing to fit.'
FILL_OR_DROP = 'Fill it in, or pass missing="drop" to leave those rows out.'


def bind(reader: Reader, request: Request, fitted: Dataset | None = None) -> Dataset:
    """The function's data, from the positional data and the request's keywords.

    With `fitted`, this is new data: arguments not given by keyword come from the same columns,
    formulas and codes as they did there.
    """
    if fitted is not None:
        request = replace(request, keywords={**fitted.recipes, **request.keywords})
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
    if fitted is not None:
        known = {name: own for name, own in fitted.formulas.items() if name in dataset.formulas}
        require_formulas_for_new_rows(known)
    require_weights(dataset)
    if dataset.weights is not None and not dataset.weights.any():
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
    complete = inputs.map(lambda c: c.take(kept) if c.values.ndim else c)
    return replace(complete, kept=kept, length=len(gaps[0]))


def cannot_line_up(counts: list[str]) -> InputError:
    return InputError(
        f'missing="drop" cannot line up data with different numbers of rows: {listing(counts)}. '
        "Mark lookup tables with mle.shared, or remove the missing values yourself."
    )


def encode(inputs: Inputs, fitted: Dataset | None = None) -> Dataset:
    """Turn labels into codes and formulas into matrices, as in `fitted` if that is given."""
    columns: dict[str, tuple[str, ...]] = {}
    levels: dict[str, Levels] = {}
    contents: dict[str, tuple[str, Content]] = {}
    formulas, arguments = {}, {}

    def row_number(row: int) -> int:
        return inputs.offset + (row if inputs.kept is None else int(inputs.kept[row]))

    def leaf(path: jax.tree_util.KeyPath, column: Column) -> PyTree:
        key = name + jax.tree_util.keystr(path) if path else name
        if fitted is not None and key in fitted.levels:
            column = _with_known_levels(column, fitted.levels[key])
        elif fitted is not None and name in fitted.recipes:
            column = require_numbers(column, "The fit had numbers there.")
        elif not column.is_numeric:
            require_one_spelling(column, int if name in inputs.shared else row_number)
            if column.kind in (Content.TEXT, Content.DATE):
                column = column.recoded(column.used_levels())
        if not column.is_numeric:
            levels[key], contents[key] = column.levels, (column.name, column.kind)
        if column.labels is not None:
            if fitted is not None and key in fitted.columns and name not in inputs.formulas:
                column = _in_fitted_order(column, fitted.columns[key])
            columns[key] = column.labels or ()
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
                    if variable not in formula.declared:
                        refuse_misread(column, numbering)
                    require_one_spelling(column, numbering)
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
        contents if fitted is None else contents | fitted.contents,
        inputs.length,
    )


def _in_fitted_order(matrix: Column, fitted: tuple[str, ...]) -> Column:
    """Columns are matched by name. Other names may stand in for fitted ones, in their places."""
    labels = matrix.labels or ()
    if all(label not in fitted or fitted.index(label) == j for j, label in enumerate(labels)):
        return matrix
    if not set(labels) >= set(fitted):
        raise InputError(
            f"The columns of {matrix.name} are {listing(labels)}, but the fit had "
            f"{listing(fitted)}. Give the same columns."
        )
    order = [labels.index(label) for label in fitted]
    return replace(matrix, values=matrix.filled()[..., order], nulls=None, labels=fitted)


def _stored(column: Column) -> PyTree:
    values = column.filled()
    if column.offsets is not None:
        return Ragged(np.asarray(values), column.offsets)
    is_count = type(values) is np.ndarray and not values.ndim and values.dtype.kind in "bi"
    return values[()] if is_count else values


def _with_known_levels(column: Column, levels: Levels) -> Column:
    if column.is_numeric:  # the labels themselves, if a categorical's labels are numbers
        gaps = column.reshape((-1,)).missing_rows().reshape(column.values.shape)
        distinct, codes = np.unique(np.asarray(column.values), return_inverse=True)
        column = replace(column, values=codes, nulls=gaps, levels=tuple(distinct.tolist()))
    if unknown := set(column.used_levels()).difference(levels):
        raise InputError(
            f"There are new labels in {column.name}: {listing(sorted(map(repr, unknown)))}. "
            f"The known ones are {listing([repr(level) for level in levels])}."
        )
    return replace(column.recoded(levels), kind=Content.CATEGORICAL)
