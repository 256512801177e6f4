"""Average marginal effects, taken in the columns of the user's table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.data import Request, bind
from mlejax.data.column import Column
from mlejax.data.gather import Reader
from mlejax.errors import InputError, listing, suggestion
from mlejax.infer.quantities import quantity
from mlejax.infer.source import Given
from mlejax.parameters.layout import Layout

_STEP = 1e-5  # of a column's spread; only the design is differenced, never the prediction
Arguments = dict[str, Any]


class Variable(NamedTuple):
    column: Column
    is_category: bool
    changed: Callable[[Column], Arguments]  # the arguments that it enters, if it had these values


def average_effects(
    function: Callable[..., Any],
    layout: Layout,
    x: np.ndarray,
    arguments: Arguments,
    weights: np.ndarray | None,
    variables: Mapping[str, Variable],
    slopes: Sequence[str],
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The effects' labels, values and Jacobian, with one for each output of `function`."""
    labels, found = [], []
    for name, variable in variables.items():
        if variable.column.kind != "number" and name in slopes:
            raise InputError(f"{name!r} holds labels, so it has contrasts but no slope.")
        rows = len(variable.column.values)
        shares = np.full(rows, 1 / rows) if weights is None else weights / weights.sum()
        is_contrast = variable.is_category and name not in slopes
        for label, pair in _contrasts(name, variable) if is_contrast else _slope(name, variable):
            effect = partial(_effect, function, is_contrast, tuple(layout.declared))
            own = quantity(effect, layout, {"(effect)": (arguments, *pair, shares)})
            places = [f" [{','.join(map(str, at))}]" if at else "" for at in np.ndindex(own.shape)]
            labels += [label + place for place in places]
            found.append(own.linearised(x))
    values, jacobians = zip(*found, strict=True)
    return labels, np.concatenate(values, axis=1), np.concatenate(jacobians, axis=1)


def _effect(
    function: Callable[..., Any], is_contrast: bool, parameters: tuple[str, ...], **given: Any
) -> jax.Array:
    arguments, first, second, shares = given["(effect)"]

    def predicted(changes: Arguments) -> jax.Array:
        return function(**{name: given[name] for name in parameters}, **arguments | changes)

    if is_contrast:
        change = predicted(second) - predicted(first)
    else:
        change = jax.jvp(predicted, (first,), (second,))[1]
    if change.shape[:1] != shares.shape:
        raise InputError(
            f"`margins` needs a prediction for each of the {len(shares):,} rows, but the function "
            f"returns shape {change.shape}. Leave the averaging to `margins`."
        )
    return jnp.tensordot(shares, change, 1)


def _contrasts(name: str, variable: Variable) -> Iterator[tuple[str, tuple[Arguments, Arguments]]]:
    """Every row at each level, against every row at the first."""
    column = variable.column
    codes = np.unique(column.values)
    shown = [column.levels[code] for code in codes] if column.levels else codes.tolist()

    def at(code: Any) -> Arguments:
        return variable.changed(replace(column, values=np.full_like(column.values, code)))

    is_dummy, base = not column.levels and shown == [0, 1], at(codes[0])
    for code, level in zip(codes[1:], shown[1:], strict=True):
        yield name if is_dummy else f"{name}: {level} vs {shown[0]}", (base, at(code))


def _slope(name: str, variable: Variable) -> Iterator[tuple[str, tuple[Arguments, Arguments]]]:
    """The arguments, and their derivatives in the variable."""
    values = np.asarray(variable.column.values, float)
    spread = values.std() or 1.0
    # Steps must not cross zero where the formula may take a log.
    step = _STEP * (np.minimum(spread, values) if values.min() > 0 else spread)
    step = np.maximum(step, 1e-9 * np.abs(values))
    here, below, above = (
        variable.changed(replace(variable.column, values=moved))
        for moved in (values, values - step, values + step)
    )
    width = (values + step) - (values - step)
    rates = jax.tree.map(lambda low, high: ((high - low).T / width).T, below, above)
    yield name, (here, rates)


def variables_of(
    given: Given, data: Any, arguments: Arguments, at: Mapping[str, Any]
) -> tuple[Arguments, dict[str, Variable]]:
    """What `arguments` are made of, and the arguments once the columns in `at` are set."""
    fitted = given.dataset
    uses = {name: _columns_read(given, name) for name in arguments if name in fitted.recipes}
    read = given.column if data is None else partial(Reader(data).column, name="the table")
    table = {name: read(name) for names in uses.values() for name in names}
    for name, column in table.items():
        if column.missing_rows().any():
            raise InputError(f"Effects cannot be averaged: {name!r} has missing values.")
    for name, value in at.items():
        table[name] = _constant(chosen(table, [name], "at")[name], value)

    def rebuilt(name: str, column: Column) -> Arguments:
        entered = {argument: True for argument, names in uses.items() if name in names}
        return bind(table | {name: column}, Request(entered, {}, "keep"), fitted).arguments

    for name in at:
        arguments = arguments | rebuilt(name, table[name])
    declared = {name for formula in fitted.formulas.values() for name in formula.declared}
    variables = {
        name: Variable(column, name in declared or _is_category(column), partial(rebuilt, name))
        for name, column in table.items()
        if column.values.ndim == 1 and not (name in at and _is_category(column))
    }
    for name in arguments:
        if name not in fitted.recipes and name not in fitted.shared and name in fitted.arguments:
            variables |= _array_columns(name, arguments[name], fitted.columns.get(name))
    return arguments, variables


def _columns_read(given: Given, argument: str) -> Sequence[str]:
    if argument in given.dataset.formulas:
        return given.dataset.formulas[argument].variables
    recipe = given.dataset.recipes[argument]
    return [recipe] if isinstance(recipe, str) else recipe


def _is_category(column: Column) -> bool:
    is_dummy = np.ptp(column.values * 1) == 1 and np.isin(column.values, (0, 1)).all()
    return column.kind != "number" or bool(is_dummy)


def _constant(column: Column, value: Any) -> Column:
    if column.levels and value not in column.levels:
        raise InputError(f"{value!r} is not a label of {column.name}: {listing(column.levels)}.")
    code = column.levels.index(value) if column.levels else value
    return replace(column, values=np.full(column.values.shape, code))


def _array_columns(name: str, array: Any, labels: Sequence[str] | None) -> dict[str, Variable]:
    """An argument that was given as an array has no table behind it: its columns stand in."""
    if getattr(array, "ndim", 0) not in (1, 2):
        return {}
    matrix = np.asarray(array).reshape(len(array), -1)

    def changed(j: int, column: Column) -> Arguments:
        copy = matrix.astype(np.result_type(matrix, column.values))
        copy[:, j] = column.values
        return {name: copy.reshape(array.shape)}

    names = labels or (
        [f"{name}[{j}]" for j in range(matrix.shape[1])] if array.ndim > 1 else [name]
    )
    columns = (Column(label, matrix[:, j]) for j, label in enumerate(names))
    return {
        column.name: Variable(column, _is_category(column), partial(changed, j))
        for j, column in enumerate(columns)
        if np.ptp(column.values * 1)
    }


def chosen(known: Mapping[str, Any], names: Sequence[str], option: str) -> dict[str, Any]:
    for name in names:
        if name not in known:
            raise InputError(
                f"`{option}` names {name!r}, which does not enter the prediction."
                f"{suggestion(name, known)} Those that do are {listing(list(known))}."
            )
    return {name: known[name] for name in names}
