"""Noticing that arrays have been changed in place, without keeping a copy of them."""

import zlib
from collections.abc import Iterable

import numpy as np

_WHOLE_VALUES = 2**20  # the most that are read in full, which takes about half a millisecond
_SPOT_ROWS, _SPOT_VALUES = 512, 2**13  # the most that are read of each of the other arrays
_PERIOD = 509  # cells that trade places are missed only if they are a multiple of this apart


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
