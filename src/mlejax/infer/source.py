"""What a fit keeps of its likelihood and data, for the inference that follows it."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mlejax.data import Dataset, Request
from mlejax.diagnose.verdict import Context
from mlejax.errors import InputError
from mlejax.infer.sandwiches import Cluster
from mlejax.solve.problem import Problems
from mlejax.trace.likelihood import Likelihood

_SPOT_CHECKS = 512  # rows of each array


@dataclass(frozen=True, eq=False)
class Given:
    """The data as the user gave it, for reading other columns and for encoding new rows."""

    data: Any
    request: Request
    dataset: Dataset  # what `request` made of `data`


@dataclass(frozen=True, eq=False)
class Source:
    """One dataset's likelihood.

    A caller that fits a derived dataset, such as one row for each group, swaps in its own
    `refit`, `given` and `coded`. Everything else is about the derived rows.
    """

    problems: Problems  # one problem; its objective includes any penalty
    context: Context
    likelihood: Likelihood  # without the penalty
    dataset: Dataset  # of a stream, the first chunk
    cov: Any  # the kind of covariance, with any clusters as codes
    fingerprint: int
    refit: Callable[..., Any]  # from changed keywords of `fit` to the new fit
    restart: Callable[[np.ndarray], Any]  # from a working vector to the fit that starts there
    require_rows: Callable[[str, bool], None]  # refuses a use of rows, or of independent ones
    reweighted: Callable[..., Any]  # the estimates under many sets of weights
    chunks: Callable[[], Iterator[Dataset]] | None = None  # one pass over a stream
    given: Given | None = None
    coded: Callable[[Cluster], Cluster] | None = None  # from column names to codes for the rows


def fingerprint(*trees: Any) -> int:
    """A checksum of evenly spaced rows: cheap, and changed by nearly any edit of a column."""
    total = 0
    for array in jax.tree.leaves(trees):
        if isinstance(array, np.ndarray) and array.size:
            rows = np.atleast_1d(array)
            count = max(1, min(_SPOT_CHECKS, 64 * _SPOT_CHECKS // rows[0].size))
            total = zlib.crc32(rows[:: max(1, len(rows) // count)].tobytes(), total)
    return total


def usable(source: Source | None, use: str) -> Source:
    """`source`, if it is there and its data is still what was fitted."""
    if source is None:
        raise InputError(
            f"{use} needs the model and its data, which a fit loaded from disk does not hold. "
            "Fit again with `start=` set to the loaded fit, which takes few steps."
        )
    if fingerprint(source.likelihood.arrays, source.dataset.weights) != source.fingerprint:
        raise data_changed(use)
    return source


def data_changed(use: str) -> InputError:
    return InputError(
        f"{use} reads the fitted data again, but it has been changed in place since the fit, "
        "which keeps no copy. Fit again, or change a copy of the data."
    )
