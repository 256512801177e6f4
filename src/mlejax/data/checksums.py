"""Checksums of data: to notice an edit in place, and to compare the rows of two fits."""

import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mlejax.arrays import Array

_WHOLE_VALUES = 2**20  # the most that are read in full, which takes about half a millisecond
_SPOT_ROWS, _SPOT_VALUES = 512, 2**13  # the most that are read of each of the other arrays
_PERIOD = 509  # cells that trade places are missed only if they are a multiple of this apart


class Digest(NamedTuple):
    """Checksums of a sample. They are all that a saved fit keeps of its data."""

    weight_kind: str | None
    data: Sequence[int] = ()  # of the arrays with fewest axes, which include the outcome
    kept: int | None = None
    weights: int | None = None
    reml_design: int | None = None
    outcomes: Mapping[str, int] | None = None  # those of `data` that are not covariates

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
        if self.outcomes and other.outcomes:
            ours, theirs = self.outcomes, other.outcomes
            changed = [k for k in ours if k in theirs and ours[k] not in theirs.values()]
            if changed or set(ours.values()).isdisjoint(theirs.values()):
                return f"their outcome {(changed or list(ours))[0]!r} holds different data"
        # A dataset of a large loaded batch is known to have weights, but not which.
        is_unknown = any(own.weight_kind and own.weights is None for own in (self, other))
        is_excused = is_unknown and self.weight_kind == other.weight_kind
        is_same = self.weights == other.weights or is_excused
        return "" if is_same else "their rows have different weights"


class Checksums(NamedTuple):
    """Of the weights, and of the arrays with fewest axes by their labels. Those of parts add up."""

    weights: int
    arrays: dict[str, int]

    @classmethod
    def of(cls, arrays: Mapping[str, Array], weights: Array | None) -> "Checksums":
        # An array that several processes hold between them cannot be read by one.
        arrays = {k: a for k, a in arrays.items() if getattr(a, "is_fully_addressable", True)}
        fewest = min((array.ndim for array in arrays.values()), default=0)
        sums = {label: checksum(array) for label, array in arrays.items() if array.ndim == fewest}
        return cls(0 if weights is None else checksum(weights), sums)

    def plus(self, other: "Checksums") -> "Checksums":
        sums = {k: (own + self.arrays.get(k, 0)) % 2**64 for k, own in other.arrays.items()}
        return Checksums((self.weights + other.weights) % 2**64, sums)

    def digest(
        self, weight_kind: str | None, kept: np.ndarray | None, outcomes: Collection[str]
    ) -> Digest:
        return Digest(
            weight_kind,
            sorted(set(self.arrays.values())),
            None if kept is None else zlib.crc32(np.asarray(kept, "<i8").tobytes()),
            self.weights if weight_kind else None,
            outcomes={label: own for label, own in self.arrays.items() if label in outcomes},
        )


def checksum(array: Array) -> int:
    """A number that depends on the values, but not on their order or their stored type."""
    step = max(1, 2**20 * len(array) // max(1, array.size))
    total = 0
    for first in range(0, len(array), step):
        bits = (np.asarray(array[first : first + step], np.float64) + 0.0).view(np.uint64)
        total += int(((bits >> np.uint64(29)) ^ bits).sum(dtype=np.uint64))
    return total % 2**64


class Watch:
    def __init__(self, arrays: Iterable[object]) -> None:
        distinct = {id(a): a for a in arrays if isinstance(a, np.ndarray) and a.size}
        self.arrays = sorted(map(np.atleast_1d, distinct.values()), key=np.size)
        self.size = sum(array.size for array in self.arrays)
        self.fingerprint = self._read()

    @property
    def is_exact(self) -> bool:
        """Whether every value is read. If not, an edit to a few cells can go unseen here."""
        return self.size <= _WHOLE_VALUES

    def is_intact(self) -> bool:
        return self._read() == self.fingerprint

    def _read(self) -> int:
        total, left = 0, _WHOLE_VALUES
        for array in self.arrays:
            if (left := left - array.size) >= 0:
                total = zlib.crc32(_folded(array), total)
            else:
                count = max(1, min(_SPOT_ROWS, _SPOT_VALUES // array[0].size))
                total = zlib.crc32(array[:: max(1, len(array) // count)].tobytes(), total)
        return total


def _folded(array: np.ndarray) -> bytes:
    """The bytes, with long arrays summed in stretches, which is far quicker than a checksum."""
    if array.size < 4 * _PERIOD or array.dtype.kind not in "fiu" or array.itemsize > 8:
        return array.tobytes()
    bits = np.asarray(array).ravel("K").view(f"u{array.itemsize}")
    whole = bits.size - bits.size % _PERIOD
    return bits[:whole].reshape(-1, _PERIOD).sum(0).tobytes() + bits[whole:].tobytes()
