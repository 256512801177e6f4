"""How parameters nest, and the keys of groups, as JSON and back."""

import datetime
from collections import namedtuple
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import jax
import numpy as np

from mlejax.arrays import PyTree
from mlejax.parameters.layout import Layout
from mlejax.parameters.trees import map_parameters
from mlejax.report.archive import Json


@dataclass(frozen=True)
class _Place:
    label: str


@jax.tree_util.register_pytree_node_class
class Fields(dict[str, PyTree]):
    """A module's parameters in a loaded fit, which cannot hold the module's class."""

    def __getattr__(self, name: str) -> PyTree:
        if name not in self:
            raise AttributeError(f"There is no parameter {name!r} among {list(self)}.")
        return self[name]

    def tree_flatten(self) -> tuple[list[PyTree], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: list[PyTree]) -> "Fields":
        return cls(zip(names, values, strict=True))


@dataclass(frozen=True, eq=False)
class SavedLayout(Layout):
    """The layout of a loaded fit, in which each value is its own coordinate."""

    saved_names: tuple[str, ...]
    nesting: Json

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.saved_names

    @cached_property
    def _by_label(self) -> Layout:
        return Layout(dict.fromkeys(self.leaves, 0.0), self.leaves)

    def nested(self, flat: np.ndarray, axis: int = -1) -> dict[str, PyTree]:
        return filled(self.nesting, self._by_label.nested(flat, axis))

    def arguments(self, x: jax.Array) -> dict[str, PyTree]:
        return filled(self.nesting, self._by_label.arguments(x))


def nesting_of(layout: Layout) -> Json:
    """The containers around the parameters, with each parameter's label in its place."""
    if isinstance(layout, SavedLayout):
        return layout.nesting
    return _described(map_parameters(lambda label, _: _Place(label), layout.declared))


def _described(tree: PyTree) -> Json:
    if isinstance(tree, _Place):
        return tree.label
    if isinstance(tree, Mapping):
        return _container("dict", tree)
    if isinstance(tree, tuple) and hasattr(tree, "_asdict"):
        return _container("namedtuple", tree._asdict())
    if isinstance(tree, list | tuple):
        return _container("list" if isinstance(tree, list) else "tuple", dict(enumerate(tree)))
    if tree is None or jax.tree_util.all_leaves([tree]):
        return None  # a module's static leaf, such as an activation function
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    named = {jax.tree_util.keystr(path, simple=True): child for path, child in children}
    return _container("module", named)


def _container(kind: str, children: Mapping[Json, PyTree]) -> Json:
    return {"type": kind, "items": [[key_to_json(k), _described(v)] for k, v in children.items()]}


_CONTAINERS: dict[str, Callable[[dict[Json, PyTree]], PyTree]] = {
    "dict": dict,
    "module": Fields,
    "list": lambda items: list(items.values()),
    "tuple": lambda items: tuple(items.values()),
    "namedtuple": lambda items: namedtuple("Parameters", items)(**items),
}


def filled(nesting: Json, values: Mapping[str, PyTree]) -> PyTree:
    """The containers that `nesting` describes, holding the `values` of their labels."""
    if nesting is None or isinstance(nesting, str):
        return None if nesting is None else values[nesting]
    items = {key_from_json(key): filled(child, values) for key, child in nesting["items"]}
    return _CONTAINERS[nesting["type"]](items)


# For each type that JSON lacks: its class, and the ways there and back. A datetime is also
# a date, so it comes first.
_KEY_TYPES: dict[str, tuple[type, Callable[..., Json], Callable[[Json], object]]] = {
    "float": (float, repr, float),
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "time": (datetime.time, str, datetime.time.fromisoformat),
    "microseconds": (
        datetime.timedelta,
        lambda span: span // datetime.timedelta.resolution,
        lambda count: count * datetime.timedelta.resolution,
    ),
    "decimal": (Decimal, str, Decimal),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}


def key_to_json(key: object) -> Json:
    """A key of a group or of a dict. One of a type that is not known here becomes its text."""
    key = key.item() if isinstance(key, np.generic) else key
    if key is None or isinstance(key, str | int):
        return key
    if isinstance(key, tuple):
        return [key_to_json(part) for part in key]
    for name, (kind, to_json, _) in _KEY_TYPES.items():
        if isinstance(key, kind):
            return {name: to_json(key)}
    return str(key)


def key_from_json(stored: Json) -> Json:
    if isinstance(stored, list):
        return tuple(map(key_from_json, stored))
    if isinstance(stored, dict):
        ((name, value),) = stored.items()
        return _KEY_TYPES[name][2](value)
    return stored
