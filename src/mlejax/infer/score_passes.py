"""Passes over the rows' scores, each row with its clusters, however the data is held."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import numpy as np

from mlejax.data.batch import ManyDatasets
from mlejax.data.column import Column
from mlejax.data.grouping import dense_codes, require_group_labels
from mlejax.data.interface import FILL_IN
from mlejax.data.labels import find_twins, two_spellings
from mlejax.data.streamed import StreamedData
from mlejax.errors import InputError
from mlejax.fitting.cov_options import Cluster
from mlejax.fitting.task import Task
from mlejax.infer.score_variance import Passes, Pieces, crossed, crossings, with_codes
from mlejax.objective.choose import in_memory
from mlejax.objective.scores import ScorePass
from mlejax.solve.problem import Batch

Numbers = dict[tuple[Hashable, ...], int]  # of the combinations of labels that have been met


def score_passes(
    task: Task, batch: Batch, x: np.ndarray, cluster: Cluster | None
) -> Iterator[Passes]:
    """For each problem in `batch`, at its point."""
    data, groups = task.data, cluster.groups if cluster else ()
    if task.spans_processes:
        raise InputError(
            "Clusters, `hac` and `influence` need all rows in one process. With rows spread over "
            'several, use cov="robust".'
        )
    if isinstance(data, StreamedData):
        # Labels are numbered as they first appear, and keep their numbers on later passes.
        known = {some: Numbers() for some in crossings(len(groups))}
        yield partial(_on_stream, task, data, x, groups, known)
        return
    for i, scores in zip(batch.datasets, batch.objective.scores(x, batch.datasets), strict=True):
        own = groups
        if isinstance(data, ManyDatasets):
            own = tuple(data.beside_terms(dense_codes(codes[i]), i) for codes in groups)
        yield partial(_pieces, scores, crossed(own))


def _pieces(scores: ScorePass, codes: Sequence[np.ndarray]) -> Pieces:
    return with_codes(scores(), codes)


def _on_stream(
    task: Task,
    stream: StreamedData,
    x: np.ndarray,
    names: Sequence[str],
    known: dict[tuple[int, ...], Numbers],
) -> Pieces:
    """Labels are read beside their rows, since each pass may have an order of its own."""
    for chunk, columns in stream.chunks(names):
        for column in columns:
            require_group_labels(column, "cluster", FILL_IN, chunk.locate(np.arange(chunk.rows)))
        objective, _ = in_memory(task.tracer(chunk), chunk, task.devices, False)
        yield from _pieces(next(objective.scores(x, np.zeros(1, int))), _numbered(columns, known))
    for way, name in enumerate(names):
        if twins := find_twins([label for (label,) in known[way,]]):
            raise InputError(two_spellings(f"column {name!r}", *map(ascii, twins)))


def _numbered(columns: Sequence[Column], known: dict[tuple[int, ...], Numbers]) -> list[np.ndarray]:
    found, local = [], crossed([dense_codes(np.asarray(column.values)) for column in columns])
    for (some, numbers), codes in zip(known.items(), local, strict=True):
        examples = np.zeros(codes.max() + 1, int)
        examples[codes] = np.arange(len(codes))
        labels = zip(*(_labels(columns[i], examples) for i in some), strict=True)
        found.append(np.array([numbers.setdefault(key, len(numbers)) for key in labels])[codes])
    return found


def _labels(column: Column, rows: np.ndarray) -> list[Hashable]:
    values = column.values[rows].tolist()
    return [column.levels[code] for code in values] if column.levels else values
