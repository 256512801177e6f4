"""Collecting the results for many datasets as they come from the two solvers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mlejax.declare.layout import Layout
from mlejax.diagnose.search import Rival
from mlejax.diagnose.verdict import Cause, Verdict, blank_verdict
from mlejax.evaluate.objective import Point
from mlejax.solve.batch import Chunk
from mlejax.solve.lockstep import Status
from mlejax.solve.problem import put
from mlejax.solve.quadratic import diagonal
from mlejax.workflow.buckets import as_index


class Tally:
    """Estimates and errors are filled in at once. Matrices wait on the device until asked for.

    Threads record different datasets, so they need no lock.
    """

    def __init__(
        self, layout: Layout, count: int, is_unusable: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self.layout, self._is_unusable = layout, is_unusable
        size = layout.box.shape[1]
        self._brief = np.zeros((count, 3 + 2 * size))
        self.stage, self.iterations, self.value = self._brief[:, :3].T
        self.x, self.errors = self._brief[:, 3 : 3 + size], self._brief[:, 3 + size :]
        self.causes = np.zeros((count, layout.limits.shape[1]), np.int8)
        self.redundant = np.zeros(count, int)
        self.rivals: dict[int, list[Rival]] = {}
        self._chunks: list[tuple[np.ndarray, Any]] = []
        self._verdicts: list[tuple[np.ndarray, Verdict]] = []

    def record_chunk(self, chunk: Chunk) -> None:
        self._brief[as_index(chunk.datasets)] = chunk.brief
        self._chunks.append((chunk.datasets, chunk.details))

    def record(
        self, datasets: np.ndarray, verdict: Verdict, rivals: list[Rival] | None = None
    ) -> None:
        self.iterations[datasets], self.value[datasets] = verdict.iterations, verdict.point.value
        self.x[datasets] = verdict.point.x
        self.errors[datasets] = np.sqrt(diagonal(verdict.covariance))
        self.causes[datasets], self.redundant[datasets] = verdict.causes, verdict.redundant
        self._verdicts.append((datasets, verdict))
        if rivals:
            self.rivals[int(datasets[0])] = rivals

    def reject(self, datasets: np.ndarray) -> None:
        self._brief[datasets] = np.nan
        self.stage[datasets], self.iterations[datasets] = Status.GIVEN_UP, 0
        self.causes[datasets] = Cause.BAD_DATA

    def without_bad_data(self, datasets: np.ndarray) -> np.ndarray:
        is_bad = self._is_unusable(datasets) if len(datasets) else np.zeros(0, bool)
        self.reject(datasets[is_bad])
        return datasets[~is_bad]

    def verdict(self) -> Verdict:
        """All results with their matrices. The careful solver's replace the compiled one's."""
        count, size = self.x.shape
        details = np.full((count, 1 + size + 2 * size**2), np.nan)
        for datasets, chunk in self._chunks:
            details[datasets] = np.asarray(chunk)[: len(datasets)]
        details[self.causes[:, 0] == Cause.BAD_DATA] = np.nan
        hessian, covariance = np.moveaxis(
            details[:, 1 + size :].reshape(count, 2, size, size), 1, 0
        )
        point = Point(
            self.x.copy(),
            self.value.copy(),
            details[:, 1 : 1 + size],
            np.negative(hessian, out=hessian),
        )
        verdict = blank_verdict(self.layout, point, covariance)
        for datasets, own in self._verdicts:
            put(verdict, datasets, own)
        return verdict._replace(iterations=self.iterations.astype(int), causes=self.causes)
