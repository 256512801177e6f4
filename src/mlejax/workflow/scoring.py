"""Passes over the rows' scores: for data in memory, for a stream, and for datasets in lanes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from mlejax.data import Dataset, StreamedData
from mlejax.data.column import Column
from mlejax.errors import InputError
from mlejax.fitting.cov_options import Cluster
from mlejax.infer.score_variance import Passes, Pieces, crossed, crossings, dense_codes, with_codes
from mlejax.objective.interface import Objective
from mlejax.objective.scores import Scores, unpacked
from mlejax.solve.problem import Batch
from mlejax.workflow.clusters import require_present

_LANE_VALUES = 2**22  # in the scores of the datasets that are evaluated at once


def in_memory(problems: Batch, x: np.ndarray, cluster: Cluster | None) -> Iterator[Passes]:
    codes = crossed(cluster.groups) if cluster else []
    yield lambda: with_codes(next(problems.objective.scores(x, problems.datasets))(), codes)


def across_processes(*_: Any) -> Iterator[Passes]:
    raise InputError(
        "Clusters, `hac` and `influence` need all rows in one process. With rows spread over "
        'several, use cov="robust".'
    )


def on_stream(
    stream: StreamedData,
    objective_of: Callable[[Dataset], Objective],
    problems: Batch,
    x: np.ndarray,
    cluster: Cluster | None,
) -> Iterator[Passes]:
    names = list(cluster.groups) if cluster else []
    # Labels are numbered as they first appear, and keep their numbers on later passes.
    known: dict[tuple[int, ...], dict[Any, int]] = {some: {} for some in crossings(len(names))}

    def pieces() -> Pieces:
        for chunk, columns in stream.chunks_with(names):
            codes = _numbered(columns, known)
            yield from with_codes(next(objective_of(chunk).scores(x, problems.datasets))(), codes)

    yield pieces


def _numbered(
    columns: Sequence[Column], known: dict[tuple[int, ...], dict[Any, int]]
) -> list[np.ndarray]:
    for column in columns:
        require_present(column)
    found, local = [], crossed([dense_codes(column.values) for column in columns])
    for (some, numbers), codes in zip(known.items(), local, strict=True):
        examples = np.zeros(codes.max() + 1, int)
        examples[codes] = np.arange(len(codes))
        labels = zip(*(_labels(columns[i], examples) for i in some), strict=True)
        found.append(np.array([numbers.setdefault(key, len(numbers)) for key in labels])[codes])
    return found


def _labels(column: Column, rows: np.ndarray) -> list[Any]:
    values = column.values[rows].tolist()
    return [column.levels[code] for code in values] if column.levels else values


def in_lanes(
    lengths: np.ndarray | None, problems: Batch, x: np.ndarray, cluster: Cluster | None
) -> Iterator[Passes]:
    """`lengths` has the datasets' numbers of rows, if they differ."""
    objective, size = problems.objective, x.shape[1]
    step = max(1, _LANE_VALUES // (objective.rows * (1 + size)))
    for first in range(0, len(x), step):
        part = slice(first, first + step)
        datasets = problems.datasets[part]
        found = objective.sums("scores", x[part], datasets, None, objective.absorbs_zeros)
        for i, packed in zip(datasets, found, strict=True):
            codes = crossed([dense_codes(g[i]) for g in cluster.groups]) if cluster else []
            rows = slice(None if lengths is None else lengths[i])
            yield partial(_one_piece, unpacked(packed, size, rows), codes)


def _one_piece(scores: Scores, codes: Sequence[np.ndarray]) -> Pieces:
    return with_codes(iter([scores]), codes)
