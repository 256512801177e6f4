"""A batch of maximisation problems, and what a solver makes of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, TypeVar

import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.objective.interface import Objective, Point
from mlejax.solve import tolerances as tols

Record = TypeVar("Record", bound=tuple)
Selection = np.ndarray | slice | Sequence[int] | int  # of problems in a batch


def take(batch: Record, index: Selection) -> Record:
    """Some of the problems in a record whose fields all have the batch axis first."""
    return type(batch)(*[take(f, index) if isinstance(f, tuple) else f[index] for f in batch])


def put(batch: Record, index: Selection, part: Record) -> None:
    for field, new in zip(batch, part, strict=True):
        if isinstance(field, tuple):
            put(field, index, new)
        else:
            field[index] = new


@dataclass(frozen=True)
class Batch:
    objective: Objective
    lower: np.ndarray
    upper: np.ndarray
    datasets: np.ndarray  # (problems,)
    held: np.ndarray  # (problems, coordinates): not to be moved

    @classmethod
    def within(
        cls, box: np.ndarray, objective: Objective, held: np.ndarray, datasets: np.ndarray
    ) -> "Batch":
        """One problem for each of `datasets`, all with the same coordinates `held`."""
        held = np.broadcast_to(held, (len(datasets), len(held)))
        return cls(objective, box[0], box[1], datasets, held)

    def __getitem__(self, index: Selection) -> "Batch":
        return Batch(self.objective, self.lower, self.upper, self.datasets[index], self.held[index])

    def holding(self, more: np.ndarray) -> "Batch":
        return replace(self, held=self.held | more)

    def margin(self, x: np.ndarray) -> np.ndarray:
        """Each coordinate's distance to its nearer bound."""
        return np.minimum(x - self.lower, self.upper - x)

    def at(
        self, x: np.ndarray, kind: Kind = Kind.HESSIAN, basis: np.ndarray | None = None
    ) -> Point:
        """The objective at `x`. The value is -inf wherever it or a needed derivative is not finite.

        A value of +inf is kept, as evidence that there is no maximum.
        """
        point = self.objective.evaluate(x, self.datasets, kind, basis)
        gradient, matrix = point.gradient, point.information
        is_finite = np.isfinite(gradient.sum() + matrix.sum())
        if is_finite and np.isfinite(point.value.sum()):
            return point
        if basis is None and self.held.any() and not is_finite:
            gradient = np.where(self.held, 0.0, gradient)
            if matrix.size:
                matrix = np.where(self.held[:, None] | self.held[:, :, None], 0.0, matrix)
        usable = np.isfinite(gradient).all(1) & np.isfinite(matrix).all((1, 2))
        is_kept = (usable & ~np.isnan(point.value)) | (point.value == np.inf)
        value = np.where(is_kept, point.value, -np.inf)
        if not usable.all():
            gradient = np.where(usable[:, None], gradient, 0.0)
            matrix = np.where(usable[:, None, None], matrix, 0.0)
        return Point(x, value, gradient, matrix)

    def values(self, x: np.ndarray) -> np.ndarray:
        """The value alone; -inf outside the bounds."""
        inside = np.all((self.lower <= x) & (x <= self.upper), axis=1)
        values = np.full(len(x), -np.inf)
        if inside.any():
            values[inside] = self[inside].at(x[inside], Kind.GRADIENT).value
        return values


class Step(NamedTuple):
    """One line of the iteration log."""

    iteration: int
    loglik: float
    decrement: float  # squared distance to the maximum, in standard errors; NaN if not known
    method: str
    values: tuple[float, ...] = ()  # in the order of the fit's `names`; none if there are very many


@dataclass(frozen=True)
class Settings:
    tol: float = tols.CONVERGED
    max_iter: int = 500
    polish: bool = True  # go on past `tol` while each step doubles the correct digits
    observe: Callable[[np.ndarray, float, float, str, int | None], None] | None = None

    def report(
        self, x: np.ndarray, value: float, decrement: float, method: str, step: int | None = None
    ) -> None:
        """Log one problem's progress, at `step` of this method or else at its next."""
        if self.observe:
            self.observe(x, float(value), float(decrement), method, step)


class Ending(IntEnum):
    STATIONARY = 0
    STALLED = 1  # no step improves the value
    EXHAUSTED = 2  # out of iterations
    RUNAWAY = 3  # the value is growing without bound
    NOT_FINITE = 4  # at the start
    KNOWN = 5  # heading for a maximum that was found before


class Solution(NamedTuple):
    point: Point
    ending: np.ndarray
    iterations: np.ndarray
    decrement: np.ndarray
    sharpest: np.ndarray  # each coordinate's greatest curvature on the way
