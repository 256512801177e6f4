"""Collecting the results for many datasets as they come from the two solvers."""

from collections.abc import Callable

import numpy as np

from mlejax.diagnose.search import Rival
from mlejax.diagnose.verdict import Cause, Verdict, blank_verdict
from mlejax.fitting.batches.buckets import as_index
from mlejax.fitting.batches.compiled import Chunk, derivatives_in, table_of
from mlejax.objective.interface import Point
from mlejax.parameters.layout import Layout
from mlejax.solve.lockstep import Lane, Status
from mlejax.solve.problem import put
from mlejax.solve.quadratic import diagonal, transposed


class Tally:
    """Estimates and errors are filled in at once. Matrices wait on the device until asked for.

    Threads record different datasets, so they need no lock.
    """

    def __init__(
        self, layout: Layout, count: int, is_unusable: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self.layout, self._is_unusable = layout, is_unusable
        size = layout.box.shape[1]
        self._brief = np.zeros((3 + 2 * size, count))
        self.stage, self.iterations, self.value = self._brief[:3]
        self.x, self.variances = self._brief[3 : 3 + size].T, self._brief[3 + size :].T
        self.causes = np.zeros((count, layout.limits.shape[1]), np.int8)
        self.redundant = np.zeros(count, int)
        self.rivals: dict[int, list[Rival]] = {}
        self._chunks: list[Chunk] = []
        self._verdicts: list[tuple[np.ndarray, Verdict]] = []

    def record_chunk(self, chunk: Chunk) -> None:
        self._brief[:, as_index(chunk.datasets)] = chunk.brief
        self._chunks.append(chunk)

    def record(
        self, datasets: np.ndarray, verdict: Verdict, rivals: list[Rival] | None = None
    ) -> None:
        self.iterations[datasets], self.value[datasets] = verdict.iterations, verdict.point.value
        self.x[datasets] = verdict.point.x
        self.variances[datasets] = diagonal(verdict.covariance)
        self.causes[datasets], self.redundant[datasets] = verdict.causes, verdict.redundant
        self._verdicts.append((datasets, verdict))
        if rivals:
            self.rivals[int(datasets[0])] = rivals

    def reject(self, datasets: np.ndarray) -> None:
        self._brief[:, datasets] = np.nan
        self.stage[datasets], self.iterations[datasets] = Status.GIVEN_UP, 0
        self.causes[datasets] = Cause.BAD_DATA

    def without_bad_data(self, datasets: np.ndarray) -> np.ndarray:
        is_bad = self._is_unusable(datasets) if len(datasets) else np.zeros(0, bool)
        self.reject(datasets[is_bad])
        return datasets[~is_bad]

    def verdict(self) -> Verdict:
        """All results with their matrices. The careful solver's replace the compiled one's."""
        count, size = self.x.shape
        gradient, information = np.full((count, size), np.nan), np.full((count, size, size), np.nan)
        covariance = information.copy()
        for chunk in self._chunks:
            lane = Lane.of(table_of(chunk))
            is_final = (lane.status == Status.CERTIFIED) & (self.causes[chunk.datasets, 0] == 0)
            i, found = chunk.datasets[is_final], derivatives_in(chunk)[is_final]
            information[i] = -found[:, 1 + size :].reshape(-1, size, size)
            turn = np.einsum("nij,jn->ni", information[i], (lane.x - lane.trial)[:, is_final])
            gradient[i] = found[:, 1 : 1 + size] - turn
            covariance[i] = _inverse(information[i], lane.variances.T[is_final])
        point = Point(self.x.copy(), self.value.copy(), gradient, information)
        verdict = blank_verdict(self.layout, point, covariance)
        for datasets, own in self._verdicts:
            put(verdict, datasets, own)
        return verdict._replace(iterations=self.iterations.astype(int), causes=self.causes)


def _inverse(information: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The covariances of certified maxima. Coordinates without variance are held."""
    units = np.sqrt(variances[:, None] * variances[:, :, None])
    scaled = np.where(units > 0, information * units, np.eye(variances.shape[1]))
    inverse = np.linalg.inv(scaled)
    return (inverse + transposed(inverse)) / 2 * units
