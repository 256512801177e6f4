"""What a fit keeps of its likelihood and data, for the inference that follows it."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from mlejax.data import Dataset, Ragged, Request
from mlejax.data.column import Column
from mlejax.data.gather import Reader
from mlejax.diagnose.verdict import Context
from mlejax.errors import InputError
from mlejax.fitting.cov_options import Cluster
from mlejax.infer.covariance import Rows
from mlejax.solve.problem import Batch
from mlejax.trace.likelihood import Likelihood

_SPOT_ROWS, _SPOT_VALUES = 512, 2**13  # the most of each array that a checksum reads


@dataclass(frozen=True, eq=False)
class Given:
    """The data as the user gave it, for reading other columns and for encoding new rows."""

    data: Any
    request: Request
    dataset: Dataset  # what `request` made of `data`
    read: Callable[[str], Column] | None = None  # for one of many datasets, which has no `data`

    def column(self, name: str) -> Column:
        """The fitted rows of a column of the table."""
        whole = self.read(name) if self.read else Reader(self.data).column(name, name)
        return whole if self.dataset.kept is None else whole.take(self.dataset.kept)


@dataclass(frozen=True, eq=False, kw_only=True)
class Origin:
    """What the results of one dataset and of many both keep."""

    parts: tuple[Batch, ...]  # that hold all the datasets; the objectives include any penalty
    context: Context
    rows: Rows
    cov: Any  # the kind of covariance, with any clusters as codes
    is_intact: Callable[[], bool]  # is the data still what was fitted?
    require_same_function: Callable[[], None]  # for whatever will trace it again
    refit: Callable[..., Any]  # from changed keywords to the new result
    require_rows: Callable[[str], None]  # refuses this use unless rows hold the whole likelihood
    given: Given
    coded: Callable[[Cluster], Cluster] | None = None  # from column names to codes for the rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Source(Origin):
    """One dataset's likelihood.

    A caller that fits a derived dataset, such as one row for each group, swaps in its own
    `refit`, `given` and `coded`. Everything else is about the derived rows.
    """

    likelihood: Likelihood
    dataset: Dataset  # of a stream, the first chunk
    is_streamed: bool
    restart: Callable[[np.ndarray, Any], Any]  # from a working vector and `cov` to a new fit
    reweighted: Callable[..., Any]  # see `workflow.resampling` for these two
    simulated: Callable[..., Any]

    @property
    def problems(self) -> Batch:
        return self.parts[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Sources(Origin):
    """The likelihoods of many datasets."""

    one: Callable[[int, Any], Source]  # from a position and this record's `cov`


Kept = TypeVar("Kept", bound=Origin)


def watch(*trees: Any) -> Callable[[], bool]:
    """A check that the arrays in `trees` have not been changed since this call."""
    leaves = (leaf.values if isinstance(leaf, Ragged) else leaf for leaf in jax.tree.leaves(trees))
    arrays = [np.atleast_1d(a) for a in leaves if isinstance(a, np.ndarray) and a.size]
    before = _fingerprint(arrays)
    return lambda: _fingerprint(arrays) == before


def _fingerprint(arrays: list[np.ndarray]) -> int:
    """A checksum of evenly spaced rows: cheap, and changed by nearly any edit of a column."""
    total = 0
    for array in arrays:
        count = max(1, min(_SPOT_ROWS, _SPOT_VALUES // array[0].size))
        total = zlib.crc32(array[:: max(1, len(array) // count)].tobytes(), total)
    return total


def usable(source: Kept | None, use: str) -> Kept:
    """`source`, if it is there and its data is still what was fitted."""
    if source is None:
        raise without_source(use)
    if not source.is_intact():
        raise InputError(
            f"{use} reads the fitted data again, but it has been changed in place since the fit, "
            "which keeps no copy. Fit again, or change a copy of the data."
        )
    return source


def without_source(use: str) -> InputError:
    return InputError(
        f"{use} needs the model and its data, which a loaded or unpickled fit does not hold. "
        "Fit again with `start=` set to the loaded fit, which takes few steps."
    )
