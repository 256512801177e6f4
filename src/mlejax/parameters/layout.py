"""Where each parameter sits in the flat vectors that the later stages work on.

There are two such vectors. The *natural* one holds the values that the function sees,
one for each label. The *working* one holds the coordinates that solvers move; the two
differ only for a simplex, an ordered vector, and covariance and correlation matrices.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.parameters.declarations import Coefficients, Declaration, for_columns, numbers, real
from mlejax.parameters.transforms import Interval, Transform
from mlejax.parameters.trees import by_label, map_parameters

_COMPLEX_STEP = 1e-100


@dataclass(frozen=True, eq=False)
class Leaf:
    label: str
    start: np.ndarray
    transform: Transform
    columns: tuple[str, ...] | None  # names along the first axis
    elements: slice  # of the natural vector
    coordinates: slice  # of the working vector

    def names(self) -> list[str]:
        axes: list[Any] = [map(str, range(size)) for size in self.start.shape]
        if self.columns is not None:
            axes[0] = self.columns
        return [f"{self.label}[{','.join(at)}]" for at in product(*axes)] if axes else [self.label]


@dataclass(frozen=True, eq=False)
class Layout:
    declared: dict[str, Any]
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
        return np.concatenate(
            [leaf.elements.start + leaf.transform.value_of_coordinate() for leaf in leaves]
        )

    @cached_property
    def is_plain(self) -> bool:
        """Whether the working and natural vectors are the same."""
        return all(isinstance(leaf.transform, Interval) for leaf in self.leaves.values())

    def arguments(self, x: jax.Array) -> dict[str, Any]:
        """The function's parameters at the working vector `x`, for tracing."""

        def value(label: str, _: Any) -> jax.Array:
            leaf = self.leaves[label]
            own = jax.lax.slice(x, (leaf.coordinates.start,), (leaf.coordinates.stop,))
            return jax.lax.reshape(leaf.transform.natural(own, jnp), leaf.start.shape)

        return map_parameters(value, self.declared)

    def nested(self, flat: np.ndarray, axis: int = -1) -> dict[str, Any]:
        """`flat` with its natural `axis` unfolded into the declared names and shapes."""
        axis %= flat.ndim

        def value(label: str, _: Any) -> Any:
            leaf = self.leaves[label]
            own = flat[(slice(None),) * axis + (leaf.elements,)]
            return own.reshape(flat.shape[:axis] + leaf.start.shape + flat.shape[axis + 1 :])[()]

        return map_parameters(value, self.declared)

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
    declared: dict[str, Any], data: Mapping[str, Any], columns: Mapping[str, tuple[str, ...]]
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
