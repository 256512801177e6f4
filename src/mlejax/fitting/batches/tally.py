"""Collecting the results for many datasets as they come from the two solvers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.diagnose.case import blame_bounds
from mlejax.diagnose.search import Rival
from mlejax.diagnose.verdict import Cause, Context, Verdict, blank_verdict
from mlejax.errors import changed_in_place
from mlejax.fitting.batches.compiled import Chunk, Slopes, as_index
from mlejax.objective.interface import Objective, Point
from mlejax.solve import tolerances as tols
from mlejax.solve.lockstep import Status
from mlejax.solve.problem import put
from mlejax.solve.quadratic import diagonal, transposed

_VALUES_AT_ONCE = 2**22  # in the matrices that are worked out again


class _Certified(NamedTuple):
    """Datasets from the compiled solver, with their derivatives or the means to get them."""

    datasets: np.ndarray
    source: Slopes | Objective


class Tally:
    """Estimates and errors are filled in at once, and matrices only when they are asked for.

    Threads record different datasets, so they need no lock.
    """

    def __init__(
        self,
        context: Context,
        held: np.ndarray,
        count: int,
        is_unusable: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self.context, self.held, self._is_unusable = context, held, is_unusable
        size = context.layout.box.shape[1]
        self._figures = np.zeros((1 + 2 * size, count))
        self.value, self.x = self._figures[0], self._figures[1 : 1 + size].T
        self.errors = self._figures[1 + size :].T
        self.stage, self.iterations = np.zeros(count, np.int8), np.zeros(count, np.int32)
        self.causes = np.zeros((count, context.layout.limits.shape[1]), np.int8)
        self.redundant = np.zeros(count, int)
        self.rivals: dict[int, list[Rival]] = {}
        self._certified: list[_Certified] = []
        self._verdicts: list[tuple[np.ndarray, Verdict]] = []

    def record_chunk(self, chunk: Chunk, source: Slopes | Objective) -> None:
        i = as_index(chunk.datasets)
        self.stage[i], self.iterations[i], self.value[i] = (
            chunk.status,
            chunk.iterations,
            chunk.value,
        )
        self.x.T[:, i], self.errors.T[:, i] = chunk.x, chunk.errors
        self._certified.append(_Certified(chunk.datasets, source))

    def name_bounds(self, chunk: Chunk) -> None:
        """Give causes to the certified lanes of `chunk` that are on a bound."""
        lower, upper = self.context.layout.box[..., None]
        on_bound = ((chunk.x <= lower) | (chunk.x >= upper)) & ~self.held[:, None]
        i = chunk.datasets[on_bound.any(0) & (chunk.status == Status.CERTIFIED)]
        self.causes[i] = self._blamed(
            Point._make([self.x[i], *[np.zeros(0)] * 3]), np.zeros(0)
        ).causes

    def _blamed(self, point: Point, covariance: np.ndarray) -> Verdict:
        """The verdict on points that have no fault, unless they are on a bound."""
        verdict = blank_verdict(self.context.layout, point, covariance)
        blame_bounds(verdict, self.held, self.context)
        return verdict

    def record(
        self, datasets: np.ndarray, verdict: Verdict, rivals: list[Rival] | None = None
    ) -> None:
        self.iterations[datasets], self.value[datasets] = verdict.iterations, verdict.point.value
        self.x[datasets] = verdict.point.x
        self.errors[datasets] = np.sqrt(np.abs(diagonal(verdict.covariance)))
        self.causes[datasets], self.redundant[datasets] = verdict.causes, verdict.redundant
        self._verdicts.append((datasets, verdict))
        if rivals:
            self.rivals[int(datasets[0])] = rivals

    def reject(self, datasets: np.ndarray) -> None:
        self._figures[:, datasets] = np.nan
        self.stage[datasets], self.iterations[datasets] = Status.GIVEN_UP, 0
        self.causes[datasets] = Cause.BAD_DATA

    def without_bad_data(self, datasets: np.ndarray) -> np.ndarray:
        is_bad = self._is_unusable(datasets) if len(datasets) else np.zeros(0, bool)
        self.reject(datasets[is_bad])
        return datasets[~is_bad]

    @np.errstate(all="ignore")
    def verdict(self) -> Verdict:
        """All results with their matrices. The careful solver's replace the compiled one's."""
        count, size = self.x.shape
        gradient, information = np.full((count, size), np.nan), np.full((count, size, size), np.nan)
        covariance = information.copy()
        for i, point in self._certified_points():
            gradient[i], information[i] = point.gradient, point.information
            covariance[i] = _inverse(point.information, np.nan_to_num(self.errors[i]))
        point = Point(self.x.copy(), self.value.copy(), gradient, information)
        verdict = self._blamed(point, covariance)
        for datasets, own in self._verdicts:
            put(verdict, datasets, own)
        return verdict._replace(iterations=self.iterations.astype(int), causes=self.causes)

    def _certified_points(self) -> Iterator[tuple[np.ndarray, Point]]:
        is_wanted = self.stage == Status.CERTIFIED
        for datasets, _ in self._verdicts:
            is_wanted[datasets] = False
        step = max(1, _VALUES_AT_ONCE // self.x.shape[1] ** 2)
        for datasets, source in reversed(self._certified):  # a straggler's last record counts
            chosen = np.flatnonzero(is_wanted[datasets])
            is_wanted[datasets] = False
            for own in (chosen[first : first + step] for first in range(0, len(chosen), step)):
                if isinstance(source, Slopes):
                    slopes = Slopes(source.trial[:, own], source.derivatives[:, own])
                    yield datasets[own], self._point(datasets[own], slopes)
                else:
                    yield datasets[own], self._again(datasets[own], source)

    def _point(self, datasets: np.ndarray, slopes: Slopes) -> Point:
        """At the estimates, which are a negligible step from the last trials."""
        x, found = self.x[datasets], slopes.derivatives.T
        size = x.shape[1]
        information = -found[:, 1 + size :].reshape(-1, size, size)
        turn = np.einsum("nij,nj->ni", information, x - slopes.trial.T)
        return Point(x, self.value[datasets], found[:, 1 : 1 + size] - turn, information)

    def _again(self, datasets: np.ndarray, objective: Objective) -> Point:
        """From the data, which must still give each dataset's value and a slope of zero."""
        point = objective.evaluate(self.x[datasets], datasets, Kind.HESSIAN)
        errors, value = self.errors[datasets], self.value[datasets]
        slope = point.gradient[errors > 0] / np.sqrt(diagonal(point.information)[errors > 0])
        slack = np.sqrt(max(self.context.settings.tol, tols.LANE_NOISE))
        is_same = np.allclose(point.value, value, rtol=tols.LANE_SAME_VALUE, atol=slack)
        if not (is_same and (np.abs(slope) < 10 * slack).all()):
            raise changed_in_place("The first use of the covariances of a large batch from a GPU")
        return point


def _inverse(information: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The covariances of certified maxima, with these `errors`. Those without any are held."""
    units = errors[:, None] * errors[:, :, None]
    inverse = np.linalg.inv(np.where(units > 0, information * units, np.eye(errors.shape[1])))
    own = np.sqrt(diagonal(inverse))
    return (inverse + transposed(inverse)) / 2 * units / (own[:, None] * own[:, :, None])
