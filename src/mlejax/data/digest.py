"""Which observations a fit used, so that two fits can be checked for being comparable."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np


class Digest(NamedTuple):
    """Checksums of a sample. They are all that a saved fit keeps of its data."""

    weight_kind: str | None
    data: Sequence[int] = ()  # of the arrays with fewest axes, which include the outcome
    kept: int | None = None
    weights: int | None = None
    reml_design: int | None = None

    @property
    def digest(self) -> "Digest":
        """So that it can stand in for its `Sample`."""
        return self

    def difference(self, other: "Digest") -> str:
        """How the observations differ from those of `other`; empty if nothing shows it."""
        if (self.reml_design is None) != (other.reml_design is None):
            return "one is a REML fit, of the residuals, and the other is not (leave out `reml`)"
        if self.reml_design != other.reml_design:
            return (
                "they are REML fits with different designs, so of different residuals (test "
                "coefficients with `wald_test`, or leave out `reml`)"
            )
        if None not in (self.kept, other.kept) and self.kept != other.kept:
            return "different rows were dropped"
        if self.data and other.data and set(self.data).isdisjoint(other.data):
            return "their rows hold different data"
        # A dataset of a large loaded batch is known to have weights, but not which.
        is_unknown = any(own.weight_kind and own.weights is None for own in (self, other))
        is_excused = is_unknown and self.weight_kind == other.weight_kind
        is_same = self.weights == other.weights or is_excused
        return "" if is_same else "their rows have different weights"


@dataclass(frozen=True, eq=False)
class Sample:
    arrays: tuple[Any, ...]  # that hold the observations
    kept: np.ndarray | None  # the rows left after dropping, if any were dropped
    weights: np.ndarray | None
    weight_kind: str | None
    reml_design: int | None = None  # REML's observations are the residuals from one design

    @cached_property
    def digest(self) -> Digest:
        kept = None if self.kept is None else zlib.crc32(np.asarray(self.kept, "<i8").tobytes())
        whole = digest_of_parts([self.checksums()], self.weight_kind)
        return whole._replace(kept=kept, reml_design=self.reml_design)

    def checksums(self) -> list[int]:
        """Of any weights (else 0), then of each array with fewest axes. Those of parts add up."""
        fewest = min((array.ndim for array in self.arrays), default=0)
        data = [checksum(array) for array in self.arrays if array.ndim == fewest]
        return [0 if self.weights is None else checksum(self.weights), *data]


def digest_of_parts(parts: Sequence[Sequence[int]], weight_kind: str | None) -> Digest:
    """From the `checksums` of each part of a sample, however it was cut."""
    weights, *data = (sum(own) % 2**64 for own in zip(*parts, strict=True))
    return Digest(weight_kind, sorted(set(data)), weights=weights if weight_kind else None)


def checksum(array: Any) -> int:
    """A number that depends on the values, but not on their order or their stored type."""
    step = max(1, 2**20 * len(array) // max(1, array.size))
    total = 0
    for first in range(0, len(array), step):
        bits = (np.asarray(array[first : first + step], np.float64) + 0.0).view(np.uint64)
        total += int(((bits >> np.uint64(29)) ^ bits).sum(dtype=np.uint64))
    return total % 2**64
