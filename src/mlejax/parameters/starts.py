"""Applying `start=` and `fix=` to the declarations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlejax.errors import InputError, listing, suggestion
from mlejax.parameters.declarations import Coefficients, Declaration, numbers
from mlejax.parameters.layout import Layout, Leaf
from mlejax.parameters.transforms import Interval, Simplex
from mlejax.parameters.trees import by_label, map_parameters


@dataclass(frozen=True)
class Start:
    x: np.ndarray  # (1 or datasets, coordinates)
    held: np.ndarray  # (coordinates,): never moved
    fixed: np.ndarray  # (natural values,): reported with zero variance


def settings(option: str, given: Any, call: Callable[[str, Any], Any]) -> dict[str, Any]:
    """The value of `start=` or `fix=` by label, with functions of the data applied."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(
            f"`{option}` takes a dict by parameter name, such as {option}={{'sigma': 2.0}}, not "
            f"{type(given).__name__}. A data argument of that name must come from the table."
        )
    return by_label(map_parameters(lambda at, v: call(at, v) if callable(v) else v, given))


def redeclare(declared: dict[str, Any], start: dict[str, Any]) -> tuple[dict, dict[str, Any]]:
    """`declared` with the new declarations in `start` swapped in, and the rest of `start`."""
    values = dict(start)

    def swap(label: str, old: Any) -> Any:
        is_new = isinstance(values.get(label), Declaration | Coefficients)
        return values.pop(label) if is_new else old

    return map_parameters(swap, declared), values


def starting_point(
    layout: Layout, start: dict[str, Any], fix: dict[str, Any], datasets: int | None = None
) -> Start:
    """The checked start. With `datasets`, a value may have a leading axis of that length."""
    values = np.concatenate([leaf.start.ravel() for leaf in layout.leaves.values()])[None]
    given, fixed = np.zeros((2, values.shape[1]), bool)
    for option, chosen, marks in (("start", start, given), ("fix", fix, fixed)):
        # Whole parameters first, so that an element's own setting wins.
        for label in sorted(chosen, key=lambda label: label not in layout.leaves):
            where, shape = _locate(layout, label, option)
            new = _shaped(chosen[label], f"The {option} value of {label!r}", shape, datasets)
            if len(new) > len(values):
                values = np.repeat(values, len(new), axis=0)
            values[:, where], marks[where] = new, True
    parts, held = [], []
    for leaf in layout.leaves.values():
        own = _completed(leaf, values[:, leaf.elements], (given | fixed)[leaf.elements])
        parts.append(_coordinates(leaf, own, fixed[leaf.elements]))
        held.append(_held(leaf, fixed[leaf.elements]))
    return Start(np.concatenate(parts, axis=1), np.concatenate(held), fixed)


def _locate(layout: Layout, label: str, option: str) -> tuple[slice, tuple[int, ...]]:
    if label in layout.leaves:
        return layout.leaves[label].elements, layout.leaves[label].start.shape
    tidy = label.replace(", ", ",")
    for leaf in layout.leaves.values():
        if not label.startswith(leaf.label + "["):
            continue
        places = [",".join(map(str, at)) for at in np.ndindex(leaf.start.shape)]
        for names in (leaf.names(), [f"{leaf.label}[{place}]" for place in places]):
            for spelling in {label, tidy}.intersection(names):
                at = leaf.elements.start + names.index(spelling)
                return slice(at, at + 1), ()
    raise InputError(
        f"`{option}` names {label!r}, which is not a parameter."
        f"{suggestion(label, [*layout.leaves, *layout.names[:1000]])} "
        f"The parameters are {listing(layout.names, 20)}."
    )


def _shaped(value: Any, what: str, shape: tuple[int, ...], datasets: int | None) -> np.ndarray:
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
    homes = leaf.transform.value_of_coordinate()
    if fixed.all() or not fixed.any() or isinstance(leaf.transform, Interval):
        return fixed[homes]
    if leaf.start.ndim == 2:
        fixed = fixed | fixed.reshape(leaf.start.shape).T.ravel()
    held = fixed[homes]
    generic = np.random.default_rng(0).uniform(0.2, 0.8, (2, homes.size))
    generic[1, held] = generic[0, held]
    first, second = leaf.transform.natural(generic, np)
    if not np.allclose(first[fixed], second[fixed]):
        raise InputError(
            f"{listing(np.array(leaf.names())[fixed])} cannot be fixed alone, because the elements "
            f"of {leaf.label!r} are tied together. Fix all of it or its first elements, or "
            "declare the elements as separate parameters."
        )
    return held
