"""Applying `start=` and `fix=` to the declarations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import jax
import numpy as np

from mlejax.arrays import PyTree
from mlejax.errors import InputError, listing
from mlejax.parameters.declarations import Coefficients, Declaration, numbers
from mlejax.parameters.layout import Layout, Leaf
from mlejax.parameters.transforms import Interval, Simplex
from mlejax.parameters.trees import by_label, is_part, map_parameters


@dataclass(frozen=True)
class Start:
    x: np.ndarray  # (1 or datasets, coordinates)
    held: np.ndarray  # (coordinates,): never moved
    fixed: np.ndarray  # (natural values,): reported with zero variance
    traced: jax.Array | None = None  # `x`, if JAX is tracing some of the values that were given

    def at(self, x: np.ndarray) -> "Start":
        return replace(self, x=np.array(x, ndmin=2))


def by_labels(option: str, given: PyTree) -> dict[str, PyTree]:
    """The value of `start=` or `fix=` with its nesting flattened. A None is kept."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(
            f"`{option}` takes a dict by parameter name, such as {option}={{'sigma': 2.0}}, not "
            f"{type(given).__name__}. A data argument of that name must come from the table."
        )
    found: dict[str, PyTree] = {}
    for name, value in given.items():
        if isinstance(value, Mapping):
            found |= by_labels(option, {f"{name}.{key}": own for key, own in value.items()})
        else:
            found |= {name: None} if value is None else by_label({name: value})
    return found


def settings(
    option: str, given: PyTree, call: Callable[[str, Callable[..., PyTree]], PyTree]
) -> dict[str, PyTree]:
    """The same, with functions of the data applied."""
    flat = by_labels(option, given)
    return by_labels(option, {at: call(at, v) if callable(v) else v for at, v in flat.items()})


def combined_fixes(earlier: PyTree, later: PyTree) -> dict[str, PyTree]:
    """Both, with the `later` one deciding. In it, None releases what was fixed."""
    found = by_labels("fix", earlier)
    for label, value in by_labels("fix", later).items():
        replaced = [name for name in found if is_part(name, label)]
        found = {name: own for name, own in found.items() if name not in replaced}
        # A release that has done its work goes, since its label may leave with a new formula.
        if value is not None or not replaced or any(is_part(label, name) for name in found):
            found[label] = value
    return found


def redeclare(
    declared: dict[str, PyTree], start: dict[str, PyTree]
) -> tuple[dict, dict[str, PyTree]]:
    """`declared` with the new declarations in `start` swapped in, and the rest of `start`."""
    values = dict(start)

    def swap(label: str, old: PyTree) -> PyTree:
        is_new = isinstance(values.get(label), Declaration | Coefficients)
        return values.pop(label) if is_new else old

    return map_parameters(swap, declared), values


def starting_point(
    layout: Layout, start: dict[str, PyTree], fix: dict[str, PyTree], datasets: int | None = None
) -> Start:
    """The checked start. With `datasets`, a value may have a leading axis of that length."""
    values = np.concatenate([leaf.start.ravel() for leaf in layout.leaves.values()])[None]
    given, fixed = np.zeros((2, values.shape[1]), bool)
    for option, chosen, marks in (("start", start, given), ("fix", fix, fixed)):
        before = values.copy()
        # Whole parameters first, so that an element's own setting wins.
        for label in sorted(chosen, key=lambda label: label not in layout.leaves):
            where, value = layout.select(label, option), chosen[label]
            new = before[:, where.ravel()]
            if value is not None:
                new = _shaped(value, f"The {option} value of {label!r}", where.shape, datasets)
            if len(new) > len(values):
                values = np.repeat(values, len(new), axis=0)
            values[:, where.ravel()], marks[where] = new, value is not None
    parts, held = [], []
    for leaf in layout.leaves.values():
        own = _completed(leaf, values[:, leaf.elements], (given | fixed)[leaf.elements])
        parts.append(_coordinates(leaf, own, fixed[leaf.elements]))
        held.append(_held(leaf, fixed[leaf.elements]))
    return Start(np.concatenate(parts, axis=1), np.concatenate(held), fixed)


def _shaped(value: object, what: str, shape: tuple[int, ...], datasets: int | None) -> np.ndarray:
    array = numbers(value, what)
    if datasets is not None and array.shape == (datasets, *shape):
        return array.reshape(datasets, -1)
    if array.shape in ((), shape):
        return array.reshape(1, -1)
    each = "" if datasets is None else f", or {(datasets, *shape)} for one value a dataset"
    raise InputError(
        f"{what} has shape {array.shape}, but the parameter has shape {shape}. Give that "
        f"shape{each}. To change the shape, start from a new declaration such as mle.real(...)."
    )


def _completed(leaf: Leaf, values: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Where only some elements were set, adjust the others to keep the constraint."""
    if given.all() or not given.any() or isinstance(leaf.transform, Interval):
        return values
    if leaf.start.ndim == 2:
        mirror = np.arange(given.size).reshape(leaf.start.shape).T.ravel()
        return np.where(given, values, values[:, mirror])
    if isinstance(leaf.transform, Simplex):
        left = (1 - values[:, given].sum(1)) / values[:, ~given].sum(1)
        return np.where(given, values, values * left[:, None])
    nearest = np.maximum.accumulate(np.where(given, np.arange(given.size), given.argmax()))
    return np.where(given, values, leaf.start + (values - leaf.start)[:, nearest])


def _coordinates(leaf: Leaf, values: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    lower, upper = leaf.transform.box()
    x = leaf.transform.working(values)
    valid = (lower <= x) & (x <= upper) & np.isfinite(x)
    if valid.all():
        return x
    dataset, at = np.argwhere(~valid)[0]
    name, shown = leaf.label, values[dataset].reshape(leaf.start.shape).tolist()
    rule = leaf.transform.requirement
    if isinstance(leaf.transform, Interval):
        name, shown = leaf.names()[at], values[dataset, at]
        rule = f"be finite and {rule}, {lower[at]:g} to {upper[at]:g}"
    what = "fixed value" if fixed[leaf.transform.value_of_coordinate()[at]] else "start"
    where = f" for dataset {dataset}" if len(values) > 1 else ""
    raise InputError(
        f"The {what} of {name!r}{where} is {shown}, but it must {rule}. "
        "Choose such a value, or change the declaration."
    )


def _held(leaf: Leaf, fixed: np.ndarray) -> np.ndarray:
    """The coordinates to hold so that the `fixed` values, and no others, stay put."""
    values = leaf.transform.value_of_coordinate()
    if fixed.all() or not fixed.any() or isinstance(leaf.transform, Interval):
        return fixed[values]
    if leaf.start.ndim == 2:
        fixed = fixed | fixed.reshape(leaf.start.shape).T.ravel()
    held = fixed[values]
    generic = np.random.default_rng(0).uniform(0.2, 0.8, (2, values.size))
    generic[1, held] = generic[0, held]
    first, second = leaf.transform.natural(generic, np)
    if not np.allclose(first[fixed], second[fixed]):
        raise InputError(
            f"{listing(np.array(leaf.names())[fixed])} cannot be fixed alone, because the elements "
            f"of {leaf.label!r} are tied together. Fix all of it or its first elements, or "
            "declare the elements as separate parameters."
        )
    return held
