"""Maps from working coordinates, each inside an interval, to constrained values.

Every constraint becomes a box, so one active-set rule finds every kind of boundary.
The maps act on the last axis, in NumPy or JAX (`xp`), and are analytic, so that a
complex step differentiates them.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Protocol, TypeVar

import jax
import numpy as np

Values = TypeVar("Values", np.ndarray, jax.Array)
_SLACK = 1e-6  # how far typed-in values may miss a sum of 1, or symmetry


class Transform(Protocol):
    requirement: str

    def box(self) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper limits of the working coordinates."""

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper limits of the flattened values."""

    def value_of_coordinate(self) -> np.ndarray:
        """For each coordinate, the flattened value that is named when it is at fault."""
        return np.arange(len(self.box()[0]))

    def natural(self, x: Values, xp: ModuleType) -> Values:
        """Flattened values from coordinates."""

    def working(self, values: np.ndarray) -> np.ndarray:
        """Coordinates from flattened values; NaN or outside the box if they are invalid."""


@dataclass(frozen=True, eq=False)
class Interval(Transform):
    lower: np.ndarray
    upper: np.ndarray
    requirement = "lie within its bounds"

    def box(self) -> tuple[np.ndarray, np.ndarray]:
        return self.lower, self.upper

    limits = box

    def natural(self, x: Values, xp: ModuleType) -> Values:
        return x

    def working(self, values: np.ndarray) -> np.ndarray:
        return values


@dataclass(frozen=True)
class Ordered(Transform):
    """The first value, then the gaps."""

    size: int
    requirement = "increase"

    def box(self) -> tuple[np.ndarray, np.ndarray]:
        return np.r_[-np.inf, np.zeros(self.size - 1)], np.full(self.size, np.inf)

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return np.full(self.size, -np.inf), np.full(self.size, np.inf)

    def natural(self, x: Values, xp: ModuleType) -> Values:
        return x @ np.triu(np.ones((self.size, self.size)))

    def working(self, values: np.ndarray) -> np.ndarray:
        return np.diff(values, prepend=0.0)


@dataclass(frozen=True)
class Simplex(Transform):
    """Each value but the last as a share of what the earlier ones leave."""

    size: int
    requirement = "be non-negative and sum to 1"

    def box(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.size - 1), np.ones(self.size - 1)

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.size), np.ones(self.size)

    def natural(self, x: Values, xp: ModuleType) -> Values:
        one = xp.ones((*x.shape[:-1], 1))
        left = xp.concatenate([one, xp.cumprod(1 - x, axis=-1)], axis=-1)
        return left * xp.concatenate([x, one], axis=-1)

    def working(self, values: np.ndarray) -> np.ndarray:
        left = np.cumsum(values[..., ::-1], axis=-1)[..., :0:-1]
        shares = values[..., :-1] / np.where(left > 0, left, 1.0)
        valid = (values >= 0).all(-1) & (np.abs(values.sum(-1) - 1) < _SLACK)
        return np.where(valid[..., None], shares, np.nan)


@dataclass(frozen=True)
class Covariance(Transform):
    """The lower triangle of the Cholesky factor, column by column."""

    size: int
    requirement = "be symmetric and positive definite"

    def box(self) -> tuple[np.ndarray, np.ndarray]:
        columns, rows = np.triu_indices(self.size)
        return np.where(rows == columns, 0.0, -np.inf), np.full(rows.size, np.inf)

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return np.where(np.eye(self.size), 0.0, -np.inf).ravel(), np.full(self.size**2, np.inf)

    def value_of_coordinate(self) -> np.ndarray:
        columns, rows = np.triu_indices(self.size)
        return rows * self.size + columns

    def natural(self, x: Values, xp: ModuleType) -> Values:
        return _gram(_matrix(x, self.value_of_coordinate(), self.size, xp), xp)

    def working(self, values: np.ndarray) -> np.ndarray:
        return _factor(values, self.size).reshape(values.shape)[..., self.value_of_coordinate()]


@dataclass(frozen=True)
class Correlation(Transform):
    """Partial correlations below the diagonal, column by column."""

    size: int
    requirement = "be symmetric and positive definite, with ones on the diagonal"

    def box(self) -> tuple[np.ndarray, np.ndarray]:
        return -np.ones(self.value_of_coordinate().size), np.ones(self.value_of_coordinate().size)

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return -np.ones(self.size**2), np.ones(self.size**2)

    def value_of_coordinate(self) -> np.ndarray:
        columns, rows = np.triu_indices(self.size, 1)
        return rows * self.size + columns

    def natural(self, x: Values, xp: ModuleType) -> Values:
        eye = np.eye(self.size)
        partial = _matrix(x, self.value_of_coordinate(), self.size, xp)
        left = xp.cumprod(xp.sqrt(1 - partial[..., :-1] ** 2), axis=-1)
        left = xp.concatenate([xp.ones_like(partial[..., :1]), left], axis=-1)
        return xp.where(eye.ravel() == 1, 1.0, _gram((partial + eye) * left, xp))

    def working(self, values: np.ndarray) -> np.ndarray:
        factor = _factor(values, self.size)
        left = np.cumsum(factor[..., ::-1] ** 2, axis=-1)[..., ::-1]
        partial = (factor / np.sqrt(np.where(left > 0, left, 1.0))).reshape(values.shape)
        valid = (np.abs(left[..., 0] - 1) < _SLACK).all(-1)
        return np.where(valid[..., None], partial[..., self.value_of_coordinate()], np.nan)


def _matrix(x: Values, positions: np.ndarray, size: int, xp: ModuleType) -> Values:
    """Square matrices with `x` at the flat `positions` and zeros elsewhere."""
    source = np.full(size * size, positions.size)
    source[positions] = np.arange(positions.size)
    padded = xp.concatenate([x, xp.zeros((*x.shape[:-1], 1))], axis=-1)
    return padded[..., source].reshape(*x.shape[:-1], size, size)


def _gram(factor: Values, xp: ModuleType) -> Values:
    return (factor @ xp.swapaxes(factor, -1, -2)).reshape(*factor.shape[:-2], -1)


def _factor(values: np.ndarray, size: int) -> np.ndarray:
    """Cholesky factors of flattened matrices. A singular matrix is allowed: it is a bound."""
    matrix = values.reshape(*values.shape[:-1], size, size)
    factor = np.zeros_like(matrix)
    for j in range(size):
        column = matrix[..., j:, j] - (factor[..., j:, :j] * factor[..., j, None, :j]).sum(-1)
        pivot = np.sqrt(np.maximum(column[..., :1], 0.0))
        factor[..., j:, j] = column / np.where(pivot > 0, pivot, np.inf)
    spread = np.sqrt(np.abs(np.diagonal(matrix, axis1=-2, axis2=-1)))
    slack = _SLACK * spread[..., :, None] * spread[..., None, :]
    valid = (np.abs(factor @ np.swapaxes(factor, -1, -2) - matrix) <= slack).all((-2, -1))
    return np.where(valid[..., None, None], factor, np.nan)
