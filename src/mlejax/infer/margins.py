"""Average marginal effects, taken in the columns of the user's table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import PyTree
from mlejax.compile.quantities import quantity
from mlejax.data.column import Column, Content, concatenate
from mlejax.data.interface import OneDataset
from mlejax.data.labels import MOST_SHOWN
from mlejax.data.reader import Reader
from mlejax.data.records import Dataset, Request
from mlejax.data.single import bind
from mlejax.data.streamed import StreamedData
from mlejax.errors import FitWarning, InputError, listing, suggestion, warn
from mlejax.fitting.task import Task
from mlejax.infer.predictions import Prediction

_STEP = 1e-5  # of a column's spread; only the design is differenced, never the prediction
_JUMP = 100.0  # a difference this many times that on the other side has crossed a step
Arguments = dict[str, PyTree]
Value = TypeVar("Value")


class Variable(NamedTuple):
    column: Column  # in the rows that are averaged over
    categories: Column | None  # the distinct values in the fit, if effects are contrasts
    changed: Callable[[Column], Arguments]  # the arguments that it enters, if it had these values


def average_effects(
    task: Task,
    x: np.ndarray,
    predicted: Prediction,
    variables: Mapping[str, Variable],
    slopes: Sequence[str],
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The effects' labels, values and Jacobian, with one for each output of the function."""
    labels, found, layout = [], [], task.layout
    weights = task.data.example.weights if predicted.reader is None else None
    for name, variable in variables.items():
        if not variable.column.is_numeric and name in slopes:
            raise InputError(f"{name!r} holds labels, so it has contrasts but no slope.")
        own_weights = np.ones(len(variable.column.values)) if weights is None else weights
        is_contrast = variable.categories is not None and name not in slopes
        effect = partial(_effect, predicted, is_contrast, _places(predicted, variable.column))
        for label, pair in _contrasts(name, variable) if is_contrast else _slope(name, variable):
            given = predicted.dataset.arguments, *pair, own_weights
            own = quantity(effect, layout, {"(effect)": given})
            places = [f" [{','.join(map(str, at))}]" if at else "" for at in np.ndindex(own.shape)]
            labels += [label + place for place in places]
            found.append(own.linearised(x))
    values, jacobians = zip(*found, strict=True)
    return labels, np.concatenate(values, axis=1), np.concatenate(jacobians, axis=1)


def _places(predicted: Prediction, column: Column) -> np.ndarray | None:
    """Each row's place in its unit, if the rows of a unit are to be changed one at a time.

    That gives the effect of an offer's own price. A column that describes the unit moves whole.
    """
    if (units := predicted.units) is None:
        return None
    if (column.values[units.order[units.starts]][units.codes] == column.values).all():
        return None
    return np.argsort(units.order) - units.starts[units.codes]


def _effect(
    predicted: Prediction, is_contrast: bool, places: np.ndarray | None, **given: PyTree
) -> jax.Array:
    arguments, first, second, weights = given.pop("(effect)")

    def predict(changes: Arguments) -> jax.Array:
        return predicted.function(**given, **arguments | changes)

    def change(first: Arguments, second: Arguments) -> jax.Array:
        if is_contrast:
            return predict(second) - predict(first)
        return jax.jvp(predict, (first,), (second,))[1]

    def own_change(place: jax.Array) -> jax.Array:
        is_own = jnp.asarray(places) == place
        only = partial(jax.tree.map, partial(_where_rows, is_own))
        if is_contrast:
            others = {name: arguments[name] for name in first}
            found = change(only(first, others), only(second, others))
        else:
            found = change(first, only(second, jax.tree.map(jnp.zeros_like, second)))
        return _where_rows(is_own, found, 0 * found)

    found, units = change(first, second), predicted.units
    if found.shape[:1] == weights.shape and places is not None:
        found = jax.lax.map(own_change, np.arange(places.max() + 1)).sum(0)
    elif found.shape[:1] != weights.shape and units and found.shape[:1] == (units.count,):
        weights = weights[units.order[units.starts]]
    if found.shape[:1] != weights.shape:
        raise InputError(
            f"`margins` needs a prediction for each of the {len(weights):,} rows, but the function "
            f"returns shape {found.shape}. Leave the averaging to `margins`."
        )
    return jnp.tensordot(weights / weights.sum(), found, 1)


def _where_rows(chosen: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(chosen, a.T, b.T).T


def _contrasts(name: str, variable: Variable) -> Iterator[tuple[str, tuple[Arguments, Arguments]]]:
    """Every row at each level, against every row at the first."""
    known = variable.categories
    assert known is not None
    codes = known.values.tolist()
    shown = [known.levels[code] for code in codes] if known.levels else codes

    def at(position: int) -> Arguments:
        return variable.changed(known.take(np.full(len(variable.column.values), position)))

    is_dummy, base = not known.levels and shown == [0, 1], at(0)
    for position, level in enumerate(shown[1:], 1):
        yield name if is_dummy else f"{name}: {level} vs {shown[0]}", (base, at(position))


def _slope(name: str, variable: Variable) -> Iterator[tuple[str, tuple[Arguments, Arguments]]]:
    """The arguments, and their derivatives in the variable. At a step, those beside it."""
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

    def rate(low: np.ndarray, middle: np.ndarray, high: np.ndarray) -> np.ndarray:
        change = np.subtract(high, low, dtype=float)
        moves = (slice(None), change.any(0)) if change.ndim > 1 else ...  # most columns do not
        down, up = middle[moves] - low[moves], high[moves] - middle[moves]
        beside = np.where(np.abs(up) > _JUMP * np.abs(down), 2 * down, down + up)
        change[moves] = (np.where(np.abs(down) > _JUMP * np.abs(up), 2 * up, beside).T / width).T
        return change

    rates = jax.tree.map(rate, below, here, above)
    if not any(own.any() for own in jax.tree.leaves(rates)):
        message = (
            f"The formula has no slope in {name!r} at these rows, as where it enters by steps, "
            "so its effect is NaN. Store the step as a column of 0 and 1 to get its contrast."
        )
        warn(FitWarning(message))
        rates = jax.tree.map(lambda own: own * np.nan, rates)
    yield name, (here, rates)


def variables_of(
    task: Task, predicted: Prediction, at: Mapping[str, PyTree]
) -> tuple[Prediction, dict[str, Variable]]:
    """What the arguments are made of, and the prediction once the columns in `at` are set."""
    fitted, arguments, reader = task.data.example, predicted.dataset.arguments, predicted.reader
    uses = {name: _columns_read(fitted, name) for name in arguments if name in fitted.recipes}
    coded = [own for own in uses if own in fitted.formulas or own in fitted.levels]
    labels = {name for own in coded for name in uses[own]}
    declared = {name for formula in fitted.formulas.values() for name in formula.declared}
    known = _fitted_columns(task, [n for names in uses.values() for n in names], declared)
    table = {}
    for name, column in known.items():
        is_cut = any(name in formula.compared for formula in fitted.formulas.values())
        if is_cut and len(np.unique(column.values)) > MOST_SHOWN:  # as in C(age > 65)
            declared.discard(name)
        table[name] = column if reader is None else reader.column(name, name)
        if name not in labels:
            known[name], table[name] = column.as_numbers(), table[name].as_numbers()
        if table[name].missing_rows().any():
            raise InputError(f"Effects cannot be averaged: {name!r} has missing values.")
    for name, value in at.items():
        table[name] = _constant(chosen(known, [name], "at")[name], value, table[name].values.shape)

    def rebuilt(name: str, column: Column) -> Arguments:
        entered = {argument: True for argument, names in uses.items() if name in names}
        return bind(Reader(table | {name: column}), Request(entered, {}, "keep"), fitted).arguments

    for name in at:
        arguments = arguments | rebuilt(name, table[name])
    variables = {
        name: Variable(column, _categories(known[name], name in declared), partial(rebuilt, name))
        for name, column in table.items()
        if column.values.ndim == 1
    }
    variables = {k: own for k, own in variables.items() if k not in at or not own.categories}
    for name in arguments:
        if name not in fitted.recipes and name not in fitted.shared and name in fitted.arguments:
            variables |= _array_columns(name, arguments[name], fitted)
    return predicted._replace(dataset=replace(predicted.dataset, arguments=arguments)), variables


def _columns_read(fitted: Dataset, argument: str) -> Sequence[str]:
    if argument in fitted.formulas:
        return fitted.formulas[argument].variables
    recipe = fitted.recipes[argument]
    return [recipe] if isinstance(recipe, str) else recipe


def _fitted_columns(task: Task, names: list[str], declared: set[str]) -> dict[str, Column]:
    """Of a stream, only enough rows to show each column's categories, or that it has none."""
    if isinstance(task.data, OneDataset):
        return {name: task.data.column(name, name) for name in names}
    assert isinstance(task.data, StreamedData)
    parts: dict[str, list[Column]] = {name: [] for name in names}
    for _, columns in task.data.chunks(list(parts)):
        for name, column in zip(parts, columns, strict=True):
            rows = np.unique(column.values, return_index=True, axis=0)[1]
            is_number = column.is_numeric and name not in declared
            parts[name].append(column.take(rows[:3] if is_number else rows))
    return {name: concatenate(own) for name, own in parts.items()}


def _categories(column: Column, is_declared: bool = False) -> Column | None:
    values = np.asarray(column.values)
    is_dummy = column.is_numeric and np.nanmax(values * 1) - np.nanmin(values * 1) == 1
    if column.is_numeric and not is_declared and not (is_dummy and np.isin(values, (0, 1)).all()):
        return None
    return replace(column, values=np.unique(values[~column.missing_rows()]), nulls=None)


def _constant(column: Column, value: PyTree, shape: tuple[int, ...]) -> Column:
    if column.levels and value not in column.levels:
        raise InputError(f"{value!r} is not a label of {column.name}: {listing(column.levels)}.")
    code = column.levels.index(value) if column.levels else value
    return replace(column, values=np.full(shape, code), nulls=None)


def _array_columns(name: str, array: PyTree, fitted: Dataset) -> dict[str, Variable]:
    """An argument that was given as an array has no table behind it: its columns stand in."""
    if getattr(array, "ndim", 0) not in (1, 2):
        return {}
    matrix, known = (np.asarray(a).reshape(len(a), -1) for a in (array, fitted.arguments[name]))

    def changed(j: int, column: Column) -> Arguments:
        copy = matrix.astype(np.result_type(matrix, column.values))
        copy[:, j] = column.values
        return {name: copy.reshape(array.shape)}

    plain = [f"{name}[{j}]" for j in range(matrix.shape[1])] if array.ndim > 1 else [name]
    levels, (_, kind) = fitted.levels.get(name, ()), fitted.contents.get(name, ("", Content.NUMBER))
    as_column = partial(Column, levels=levels, kind=kind if levels else Content.NUMBER)
    return {
        label: Variable(
            as_column(label, matrix[:, j]),
            _categories(as_column(label, known[:, j])),
            partial(changed, j),
        )
        for j, label in enumerate(fitted.columns.get(name) or plain)
        if np.ptp(known[:, j] * 1)
    }


def chosen(known: Mapping[str, Value], names: Sequence[str], option: str) -> dict[str, Value]:
    for name in names:
        if name not in known:
            raise InputError(
                f"`{option}` names {name!r}, which does not enter the prediction."
                f"{suggestion(name, known)} Those that do are {listing(list(known))}."
            )
    return {name: known[name] for name in names}
