"""Cholesky factors of many small matrices, and of one large one.

A matrix that is not positive definite gives NaN. `damping` adds that multiple of the
diagonal's magnitude to it first.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

from mlejax.data.grouping import lookup

_LEAST_PIVOT = 1e-13  # as a share of its diagonal element
Damping = jax.Array | None


class Small(NamedTuple):
    """Lower factors L, unrolled: LAPACK is slow on tiny matrices. Entries are vectors."""

    rows: list[list[jax.Array]]

    def forward(self, b: jax.Array) -> jax.Array:
        """``inv(L) @ b``."""
        x: list[jax.Array] = []
        for i, row in enumerate(self.rows):
            x.append(_less(b[i], row, x) / row[i])
        return jnp.stack(x)

    def backward(self, b: jax.Array) -> jax.Array:
        """``inv(L.T) @ b``."""
        x: list[jax.Array] = []
        for i in reversed(range(len(self.rows))):
            column = [row[i] for row in self.rows[i + 1 :]]
            x.insert(0, _less(b[i], column, x) / self.rows[i][i])
        return jnp.stack(x)

    def solve(self, b: jax.Array) -> jax.Array:
        return self.backward(self.forward(b))

    def half_log_det(self) -> jax.Array:
        return jnp.log(jnp.stack([row[-1] for row in self.rows])).sum(0)

    def variances(self) -> jax.Array:
        """The diagonals of the matrices' inverses."""
        return jnp.stack([(self.forward(unit) ** 2).sum(0) for unit in jnp.eye(len(self.rows))])

    def at(self, index: np.ndarray) -> "Small":
        return Small([[lookup(entry, index) for entry in row] for row in self.rows])


def small(matrices: jax.Array, damping: Damping = None) -> Small:
    """The factors of `matrices`, which have shape (size, size, many)."""
    rows: list[list[jax.Array]] = []
    for i in range(len(matrices)):
        row: list[jax.Array] = []
        for j in range(i):
            row.append(_less(matrices[i, j], row, rows[j]) / rows[j][j])
        own = matrices[i, i]
        own = own if damping is None else own + damping * jnp.abs(own)
        rows.append([*row, jnp.sqrt(_less(own, row, row))])
    return Small(rows)


def _less(value: jax.Array, left: list[jax.Array], right: list[jax.Array]) -> jax.Array:
    for a, b in zip(left, right, strict=False):
        value = value - a * b
    return value


class Large(NamedTuple):
    """A `matrix`, through the factor of a `base` that equals it but may lack its derivatives.

    Differentiating a large factorisation is slow to compile and to run. The methods that are
    differentiated expand around the base instead, and are exact to second order.
    """

    matrix: jax.Array
    base: jax.Array
    lower: jax.Array

    def solve(self, b: jax.Array) -> jax.Array:
        return cho_solve((self.lower, True), b)

    def inverse(self) -> jax.Array:
        return self.solve(jnp.eye(len(self.lower)))

    def half_log_det(self) -> jax.Array:
        change = self.inverse() @ (self.matrix - self.base)
        own = jnp.log(diagonal(self.lower)).sum()
        return own + diagonal(change).sum() / 2 - (change * change.T).sum() / 4

    def last_distance(self, offset: jax.Array) -> jax.Array:
        """The least ``v' matrix v`` among the vectors that end in `offset`."""
        inverse, last = self.inverse(), self.lower[-len(offset) :, -len(offset) :]
        extension = inverse[:, -len(offset) :] @ last @ last.T  # to the best v for the base
        v = extension @ offset
        step = inverse @ ((self.matrix - self.base) @ v)
        v = v - step + extension @ step[-len(offset) :]
        return v @ self.matrix @ v


def diagonal(matrix: jax.Array) -> jax.Array:
    return jax.lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def damped(matrix: jax.Array, damping: Damping) -> jax.Array:
    return matrix if damping is None else matrix + damping * jnp.eye(len(matrix)) * jnp.abs(matrix)


def large(matrix: jax.Array, same: Large | None = None) -> Large:
    """The factor of `matrix`, which is borrowed if the `same` matrix was factorised before."""
    if same is not None:
        return same._replace(matrix=matrix)
    lower = jnp.linalg.cholesky(matrix)
    # Rounding can leave a singular matrix with a tiny pivot, whose logarithm means nothing.
    is_regular = (diagonal(lower) ** 2 > _LEAST_PIVOT * diagonal(matrix)).all()
    return Large(matrix, matrix, jnp.where(is_regular, lower, jnp.nan))
