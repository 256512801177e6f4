"""Where each parameter sits in the flat vectors that the later stages work on.

There are two such vectors. The *natural* one holds the values that the function sees,
one for each label. The *working* one holds the coordinates that solvers move; the two
differ only for a simplex, an ordered vector, and covariance and correlation matrices.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import PyTree
from mlejax.errors import InputError, listing, suggestion
from mlejax.parameters.declarations import Coefficients, Declaration, for_columns, numbers, real
from mlejax.parameters.transforms import Interval, Transform
from mlejax.parameters.trees import by_label, is_part, map_parameters

_COMPLEX_STEP = 1e-100
Labels = str | Sequence[str] | None


def listed(labels: str | Sequence[str]) -> list[str]:
    return [labels] if isinstance(labels, str) else list(labels)


@dataclass(frozen=True, eq=False)
class Leaf:
    label: str
    start: np.ndarray
    transform: Transform
    columns: tuple[str, ...] | None  # names along the first axis
    elements: slice  # of the natural vector
    coordinates: slice  # of the working vector

    @property
    def positions(self) -> np.ndarray:
        return np.arange(self.elements.start, self.elements.stop).reshape(self.start.shape)

    def names(self) -> list[str]:
        axes: list[Iterable[str]] = [map(str, range(size)) for size in self.start.shape]
        if self.columns is not None:
            axes[0] = self.columns
        return [f"{self.label}[{','.join(at)}]" for at in product(*axes)] if axes else [self.label]


@dataclass(frozen=True, eq=False)
class Layout:
    declared: dict[str, PyTree]
    leaves: dict[str, Leaf]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for leaf in self.leaves.values() for name in leaf.names())

    @cached_property
    def box(self) -> np.ndarray:
        """Lower and upper limits of the working coordinates, as two rows."""
        return np.concatenate([leaf.transform.box() for leaf in self.leaves.values()], axis=1)

    @cached_property
    def limits(self) -> np.ndarray:
        """Lower and upper limits of the natural values, as two rows."""
        return np.concatenate([leaf.transform.limits() for leaf in self.leaves.values()], axis=1)

    @cached_property
    def value_of_coordinate(self) -> np.ndarray:
        """For each working coordinate, the natural value that it chiefly sets."""
        leaves = self.leaves.values()
        parts = [leaf.elements.start + leaf.transform.value_of_coordinate() for leaf in leaves]
        return np.concatenate(parts)

    @cached_property
    def own_coordinates(self) -> np.ndarray:
        """For each natural value, the coordinate that equals it, or -1."""
        found = np.full(self.limits.shape[1], -1)
        for leaf in self.leaves.values():
            if isinstance(leaf.transform, Interval):
                found[leaf.elements] = np.arange(leaf.coordinates.start, leaf.coordinates.stop)
        return found

    @cached_property
    def is_plain(self) -> bool:
        """Whether the working and natural vectors are the same."""
        return all(isinstance(leaf.transform, Interval) for leaf in self.leaves.values())

    def select(self, label: str, who: str = "") -> np.ndarray:
        """The positions of the natural values that `label` names, shaped as they are declared.

        It names a parameter, a part of a nested one, or an element by its column or position.
        `who` is the option that gave the label, for the message if there is no such value.
        """
        if (leaf := self.leaves.get(label)) is not None:
            return leaf.positions
        if parts := [leaf for name, leaf in self.leaves.items() if is_part(name, str(label))]:
            return np.concatenate([leaf.positions.ravel() for leaf in parts])
        for spelling in label, str(label).replace(", ", ","):
            if spelling in self._elements:
                return np.array(self._elements[spelling])
        opening = f"`{who}` names {label!r}, which" if who else repr(label)
        raise InputError(
            f"{opening} is not a parameter."
            f"{suggestion(str(label), [*self.leaves, *self.names[:1000]])} "
            f"The parameters are {listing(self.names, 20)}."
        )

    def elements(self, labels: Labels, who: str = "") -> np.ndarray:
        """The flat positions of all that `labels` name, in their order. None names everything."""
        if labels is None:
            return np.arange(self.limits.shape[1])
        found = (self.select(label, who).ravel() for label in listed(labels))
        return np.concatenate([np.zeros(0, int), *found])

    @cached_property
    def _elements(self) -> dict[str, int]:
        unnamed = (replace(leaf, columns=None) for leaf in self.leaves.values())
        by_position = (name for leaf in unnamed for name in leaf.names())
        return {name: i for names in (by_position, self.names) for i, name in enumerate(names)}

    def arguments(self, x: jax.Array) -> dict[str, PyTree]:
        """The function's parameters at the working vector `x`, for tracing."""

        def value(label: str, _: object) -> jax.Array:
            leaf = self.leaves[label]
            own = jax.lax.slice(x, (leaf.coordinates.start,), (leaf.coordinates.stop,))
            return jax.lax.reshape(leaf.transform.natural(own, jnp), leaf.start.shape)

        return map_parameters(value, self.declared)

    def nested(self, flat: np.ndarray, axis: int = -1) -> dict[str, PyTree]:
        """`flat` with its natural `axis` unfolded into the declared names and shapes."""
        axis %= flat.ndim

        def value(label: str, _: object) -> PyTree:
            leaf = self.leaves[label]
            own = flat[(slice(None),) * axis + (leaf.elements,)]
            return own.reshape(flat.shape[:axis] + leaf.start.shape + flat.shape[axis + 1 :])[()]

        return map_parameters(value, self.declared)

    def picked(self, limits: np.ndarray, labels: Labels) -> dict[str, PyTree]:
        """`limits`, with the natural values on its last axis but one, by parameter or label."""
        by_name = self.nested(limits, axis=-2)
        if labels is None:
            return by_name
        keys = listed(labels)
        return {k: by_name[k] if k in by_name else limits[..., self.select(k), :] for k in keys}

    def natural(self, x: np.ndarray) -> np.ndarray:
        if self.is_plain:
            return x
        leaves = self.leaves.values()
        parts = [leaf.transform.natural(x[..., leaf.coordinates], np) for leaf in leaves]
        return np.concatenate(parts, axis=-1)

    def jacobian(self, x: np.ndarray) -> np.ndarray:
        """Derivatives of the natural values (rows) in the working coordinates (columns)."""
        stepped = x[..., None, :] + 1j * _COMPLEX_STEP * np.eye(x.shape[-1])
        return np.swapaxes(self.natural(stepped).imag, -1, -2) / _COMPLEX_STEP

    def natural_covariance(self, x: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        if self.is_plain:
            return covariance
        jacobian = self.jacobian(x)
        return jacobian @ covariance @ np.swapaxes(jacobian, -1, -2)


def lay_out(
    declared: dict[str, PyTree], data: Mapping[str, PyTree], columns: Mapping[str, tuple[str, ...]]
) -> Layout:
    """The layout of `declared`, with coefficients sized and labelled by one dataset."""
    leaves = {}
    element = coordinate = 0
    for label, given in by_label(declared).items():
        labels = None
        if isinstance(given, Coefficients):
            labels = columns.get(given.argument)
            given = for_columns(given, label, data)
        elif not isinstance(given, Declaration):
            given = real(numbers(given, f"The declaration of {label!r}"))
        elements = slice(element, element + math.prod(given.start.shape))
        coordinates = slice(coordinate, coordinate + given.transform.value_of_coordinate().size)
        leaves[label] = Leaf(label, given.start, given.transform, labels, elements, coordinates)
        element, coordinate = elements.stop, coordinates.stop
    return Layout(declared, leaves)
