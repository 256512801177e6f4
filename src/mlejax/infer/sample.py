"""Which observations a fit used, so that two fits can be checked for being comparable."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Sample:
    arrays: tuple[Any, ...]  # that hold the observations
    kept: np.ndarray | None  # the rows left after dropping, if any were dropped
    weights: np.ndarray | None
    weight_kind: str | None

    @cached_property
    def checksums(self) -> frozenset[int]:
        """Of the arrays with fewest axes, which include the outcome; designs may differ."""
        fewest = min((array.ndim for array in self.arrays), default=0)
        return frozenset(checksum(array) for array in self.arrays if array.ndim == fewest)

    def difference(self, other: "Sample") -> str:
        """How the observations differ from those of `other`; empty if nothing shows it."""
        both_dropped = self.kept is not None and other.kept is not None
        if both_dropped and not np.array_equal(np.asarray(self.kept), np.asarray(other.kept)):
            return "different rows were dropped"
        if self.checksums and other.checksums and not self.checksums & other.checksums:
            return "their rows hold different data"
        weights = [None if s.weights is None else checksum(s.weights) for s in (self, other)]
        return "their rows have different weights" if weights[0] != weights[1] else ""


def checksum(array: Any) -> int:
    """A number that depends on the values, but not on their order or their stored type."""
    step = max(1, 2**20 * len(array) // max(1, array.size))
    total = 0
    for first in range(0, len(array), step):
        bits = (np.asarray(array[first : first + step], np.float64) + 0.0).view(np.uint64)
        total += int(((bits >> np.uint64(29)) ^ bits).sum(dtype=np.uint64))
    return total % 2**64
