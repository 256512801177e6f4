"""Laplace's approximation over nested or crossed effects, and coefficients with a flat prior.

The Hessian is ``[[A, B], [B', D]]``. A belongs to the largest factor and is block diagonal, so
it is eliminated group by group. What remains, ``D - B' inv(A) B``, is factorised densely.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.data.grouping import Grouping, lookup, summed
from mlejax.latent.factors import Damping, Large, Small, damped, diagonal, large, small
from mlejax.latent.modes import Expansion, expanded, slopes

Blocks = tuple[jax.Array, jax.Array, jax.Array]  # A, the cells of B, and D

MOST_DENSE = 4000  # coordinates outside the largest factor
_PRODUCT_ADVANTAGE = 4  # how much larger than the list of pairs a dense B may be


@dataclass(frozen=True, eq=False)
class Structure:
    """Which coordinates each term depends on.

    They are the `size` effects of each group in `first`, then the `dense` others, of which
    the last `flat` are coefficients.
    """

    first: Grouping
    size: int
    index: np.ndarray  # (other effects and coefficients of a term, terms): among the dense
    dense: int
    flat: int

    @property
    def coordinates(self) -> int:
        return self.size * self.first.count + self.dense

    def split(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        flat = u.ravel()
        return flat[: -self.dense].reshape(self.size, -1), flat[-self.dense :]

    @cached_property
    def cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The group and dense coordinate of B's nonzero cells, and the cells of each term."""
        found, own = np.unique(self.first.codes * self.dense + self.index, return_inverse=True)
        return found // self.dense, found % self.dense, own.reshape(self.index.shape)

    @cached_property
    def _pairs(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Every pair of cells in the same group, or None if B is better stored densely."""
        groups = self.cells[0]
        counts = np.bincount(groups)
        partners = counts[groups]
        if self.first.count * self.dense <= _PRODUCT_ADVANTAGE * partners.sum():
            return None
        left = np.repeat(np.arange(len(groups)), partners)
        within = np.arange(len(left)) - (np.cumsum(partners) - partners)[left]
        return left, (np.cumsum(counts) - counts)[groups[left]] + within

    def gram(self, values: jax.Array) -> jax.Array:
        """``W' W``, where W has `values` in the cells of B."""
        groups, columns, _ = self.cells
        if self._pairs is None:
            matrix = summed(values, groups * self.dense + columns, self.first.count * self.dense)
            matrix = matrix.reshape(-1, self.dense)
            return matrix.T @ matrix
        left, right = self._pairs
        products = (lookup(values, left) * lookup(values, right)).sum(0)
        return self.square(products, columns[left], columns[right])

    def square(self, values: jax.Array, rows: np.ndarray, columns: np.ndarray) -> jax.Array:
        """The dense matrix that has the sums of `values` at `rows` and `columns`."""
        return summed(values, rows * self.dense + columns, self.dense**2).reshape(self.dense, -1)


def structure(factors: Sequence[tuple[Grouping, int]], flat: int) -> Structure:
    """For `factors` with their numbers of effects, the first of which is eliminated."""
    (first, size), *others = factors
    index, dense = [], 0
    for grouping, effects in others:
        for _ in range(effects):
            index.append(dense + grouping.codes)
            dense += grouping.count
    index += [np.full(len(first.codes), dense + i) for i in range(flat)]
    return Structure(first, size, np.stack(index), dense + flat, flat)


class Eliminated(NamedTuple):
    """The Cholesky factor of the whole Hessian, in its three parts."""

    structure: Structure
    first: Small
    coupling: jax.Array  # inv(first) @ B, by cell
    rest: Large

    def solve(self, b: jax.Array) -> jax.Array:
        groups, columns, _ = self.structure.cells
        head, tail = self.structure.split(b)
        head = self.first.forward(head)
        passed = summed((self.coupling * lookup(head, groups)).sum(0), columns, len(tail))
        tail = self.rest.solve(tail - passed)
        returned = summed(self.coupling * lookup(tail, columns), groups, head.shape[1])
        return _joined(self.first.backward(head - returned), tail)

    def half_log_det(self) -> jax.Array:
        return self.first.half_log_det().sum() + self.rest.half_log_det()

    def last_distance(self, offset: jax.Array) -> jax.Array:
        return self.rest.last_distance(offset)

    def variances(self) -> jax.Array:
        """The diagonal of the Hessian's inverse."""
        groups = self.structure.cells[0]
        inverse = self.rest.inverse()
        pulls = self.first.at(groups).backward(self.coupling)  # inv(A) @ B
        # This gradient is pulls @ inverse, at the cells only.
        product = jax.grad(lambda v: (self.structure.gram(v) * inverse).sum() / 2)(pulls)
        inherited = summed(pulls * product, groups, self.structure.first.count)
        return _joined(self.first.variances() + inherited, diagonal(inverse))


def _joined(head: jax.Array, tail: jax.Array) -> jax.Array:
    return jnp.concatenate([head.ravel(), tail])[:, None]


@dataclass(frozen=True, eq=False)
class Crossed:
    """The whole log-likelihood plus the log density of all effects: a batch of one."""

    structure: Structure
    terms: Callable[[jax.Array, jax.Array], jax.Array]  # of the coefficients and the effects

    def gradient(self, u: jax.Array) -> jax.Array:
        return self._gathered(slopes(*self._shifted(u))) - self._precision() * u

    def expansion(self, u: jax.Array) -> Expansion[Blocks]:
        first, size, index = self.structure.first, self.structure.size, self.structure.index
        groups, _, own = self.structure.cells
        value, gradient, curvature = expanded(*self._shifted(u))
        precision = self._precision()
        blocks = (
            first.total(curvature[:size, :size]) + jnp.eye(size)[..., None],
            summed(curvature[:size, size:], own, len(groups)),
            self.structure.square(curvature[size:, size:], index[:, None], index[None])
            + jnp.eye(self.structure.dense) * precision[-self.structure.dense :],
        )
        total = value.sum() - (precision * u * u).sum(0) / 2
        return Expansion(total, self._gathered(gradient) - precision * u, blocks)

    def factor(
        self, curvature: Blocks, damping: Damping = None, same: Eliminated | None = None
    ) -> Eliminated:
        own, shared, rest = curvature
        first = small(own, damping)
        coupling = first.at(self.structure.cells[0]).forward(shared)
        remainder = damped(rest, damping) - self.structure.gram(coupling)
        earlier = same.rest if same else None
        return Eliminated(self.structure, first, coupling, large(remainder, earlier))

    def _precision(self) -> jax.Array:
        count = self.structure.coordinates
        return (jnp.arange(count) < count - self.structure.flat).astype(float)[:, None]

    def _gathered(self, by_term: jax.Array) -> jax.Array:
        first, size, index = self.structure.first, self.structure.size, self.structure.index
        tail = summed(by_term[size:], index, self.structure.dense)
        return _joined(first.total(by_term[:size]), tail)

    def _shifted(self, u: jax.Array) -> tuple[Callable[[jax.Array], jax.Array], int]:
        index, flat = self.structure.index, self.structure.flat
        head, tail = self.structure.split(u)
        others = lookup(tail, index[: len(index) - flat])
        effects = jnp.concatenate([self.structure.first.spread(head), others])
        count, coefficients = len(effects), tail[len(tail) - flat :]

        def terms(shift: jax.Array) -> jax.Array:
            return self.terms(coefficients + shift[count:], effects + shift[:count, None])

        return terms, count + flat
