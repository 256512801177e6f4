"""Each row's gradient, some rows at a time, so that memory does not grow with the data."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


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
