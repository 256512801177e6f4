"""The one interface through which solvers, diagnosis and inference see a likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mlejax.compile.derivatives import Basis, Kind

_SCORE_VALUES = 2**22  # in the scores of the datasets that are evaluated at once


class Scores(NamedTuple):
    """The unweighted scores of consecutive rows, left as slopes times designs.

    Side by side the products are the scores in the channels' coefficients, and `jacobian`
    takes those to the working coordinates.
    """

    weights: np.ndarray
    factors: Sequence[tuple[np.ndarray | float, np.ndarray]]
    jacobian: np.ndarray | None = None

    def dense(self) -> np.ndarray:
        """(rows, coordinates)."""
        return self._chained([np.reshape(slope, (-1, 1)) * own for slope, own in self.factors])

    def totals(self, codes: np.ndarray, count: int) -> np.ndarray:
        """The weighted sum for each code in 0..count-1. Rows with other codes are left out."""
        from scipy.sparse import csc_array

        inside = (codes >= 0) & (codes < count)
        starts = np.arange(len(codes) + 1) if inside.all() else np.r_[0, np.cumsum(inside)]
        where, shape = codes[inside], (count, len(codes))
        parts = [
            csc_array(((self.weights * slope)[inside], where, starts), shape) @ design
            for slope, design in self.factors
        ]
        return self._chained(parts)

    def _chained(self, parts: list[np.ndarray]) -> np.ndarray:
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        return joined if self.jacobian is None else joined @ self.jacobian


ScorePass = Callable[[], Iterator[Scores]]  # goes through one dataset's rows, in order


def unpacked(packed: ArrayLike, size: int, rows: slice = slice(None)) -> Scores:
    """The result of a kernel of `Kind.SCORES`."""
    table = np.asarray(packed).reshape(-1, 1 + size)[rows]
    return Scores(table[:, 0], [(1.0, table[:, 1:])])


class Point(NamedTuple):
    """The log-likelihood at a batch of working vectors. Every field has the batch axis first."""

    x: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    information: np.ndarray  # minus the Hessian, or what was asked for in its place


class Objective(ABC):
    """A log-likelihood on one or more datasets, evaluated at many points at once."""

    cost: float  # rough count of operations in one Hessian; it sets the searches' budgets
    rows: int  # in the largest dataset, or 1 if there are none
    method = "newton"  # the name, in the iteration log, of steps taken on its Hessian
    can_refine = True  # whether `evaluate` gains digits from a basis
    is_on_device = False  # whether its rows are read by a device other than the host
    spans_processes = False  # if so, all processes must evaluate it together, at the same points
    absorbs_zeros = False  # set once NaN derivatives have been removed by letting 0 * inf be 0

    @abstractmethod
    def sums(
        self, kind: Kind, x: np.ndarray, datasets: np.ndarray, basis: Basis, absorb_zeros: bool
    ) -> np.ndarray:
        """For each point: the value, the gradient, the flat matrix of `kind`, and maybe more."""

    @abstractmethod
    def term_blocks(self, x: np.ndarray, dataset: int = 0) -> Iterator[np.ndarray]:
        """Each row's unweighted log-likelihood at one point, some rows at a time."""

    def scores(self, x: np.ndarray, datasets: np.ndarray) -> Iterator[ScorePass]:
        """For each point, the gradient of each row's term in its dataset."""
        size = x.shape[1]
        step = max(1, _SCORE_VALUES // (self.rows * (1 + size)))
        for first in range(0, len(x), step):
            part = slice(first, first + step)
            found = self.sums(Kind.SCORES, x[part], datasets[part], None, self.absorbs_zeros)
            for dataset, packed in zip(datasets[part], found, strict=True):
                yield partial(iter, [unpacked(packed, size, slice(self.rows_in(dataset)))])

    def rows_in(self, dataset: int) -> int:
        """The rows that are not padding."""
        return self.rows

    def sample(self, count: int, rng: np.random.Generator) -> "Objective | None":
        """The objective of about `count` random rows, if rows are independent."""
        return None

    def evaluate(
        self, x: np.ndarray, datasets: np.ndarray, kind: Kind = Kind.HESSIAN, basis: Basis = None
    ) -> Point:
        """Evaluate point ``x[i]`` on dataset ``datasets[i]``. A Hessian comes back negated.

        With a `basis` T both derivatives are taken along T's columns, which keeps the digits
        that forming T'HT afterwards loses.
        """
        count, size = x.shape
        side = 0 if kind in (Kind.GRADIENT, Kind.SLOPE) else size
        width = 1 + size + side * side
        sums = self.sums(kind, x, datasets, basis, self.absorbs_zeros)[:, :width]
        has_nan = not self.absorbs_zeros and np.isnan(sums).any()
        # Take the sums again wherever only the derivatives are NaN.
        if has_nan and (at := np.flatnonzero(np.isfinite(sums[:, 0]) & np.isnan(sums).any(1))).size:
            along = None if basis is None else basis[at]
            sums[at] = self.sums(kind, x[at], datasets[at], along, True)[:, :width]
            self.absorbs_zeros = at.size == count and bool(np.isfinite(sums).all())
        matrix = sums[:, 1 + size :].reshape(count, side, side)
        matrix = (matrix + matrix.swapaxes(1, 2)) * (-0.5 if kind == Kind.HESSIAN else 0.5)
        return Point(x, sums[:, 0], sums[:, 1 : 1 + size], matrix)


class OuterProduct(Objective):
    """`objective` with the outer product of the scores for a Hessian, as BHHH uses it."""

    method = "bhhh"
    can_refine = False

    def __init__(self, objective: Objective) -> None:
        self.objective, self.cost = objective, objective.cost

    def sums(
        self, kind: Kind, x: np.ndarray, datasets: np.ndarray, basis: Basis, absorb_zeros: bool
    ) -> np.ndarray:
        sums = self.objective.sums(Kind.OUTER, x, datasets, None, absorb_zeros)
        sums[:, 1 + x.shape[1] :] *= -1
        return sums

    def term_blocks(self, x: np.ndarray, dataset: int = 0) -> Iterator[np.ndarray]:
        return self.objective.term_blocks(x, dataset)


def rows_where(test: Callable[..., np.ndarray], *terms: Iterator[np.ndarray]) -> np.ndarray:
    """The rows at which `test` holds for the blocks of `terms`."""
    found, first = [np.zeros(0, int)], 0
    for blocks in zip(*terms, strict=True):
        found.append(first + np.flatnonzero(test(*blocks)))
        first += len(blocks[0])
    return np.concatenate(found)
