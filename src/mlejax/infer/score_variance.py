"""The variance of the total score, allowing for rows that depend on each other."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mlejax.data.batch import ManyDatasets
from mlejax.data.column import Column
from mlejax.data.grouping import dense_codes, intersected, require_group_labels, wrong_length
from mlejax.data.interface import FILL_IN
from mlejax.data.labels import find_twins, two_spellings
from mlejax.data.streamed import StreamedData
from mlejax.errors import InputError
from mlejax.fitting.cov_options import Cluster
from mlejax.fitting.task import Task
from mlejax.objective.choose import in_memory
from mlejax.objective.interface import ScorePass, Scores
from mlejax.solve.problem import Batch

_MOST_TOTALS = 2**23  # values held at once; more clusters than fit take further passes

# One pass over the rows: their scores, and their codes in each of the `crossings`.
Pieces = Iterator[tuple[Scores, Sequence[np.ndarray]]]
Passes = Callable[[], Pieces]
Numbers = dict[tuple[Hashable, ...], int]  # of the combinations of labels that have been met


class Clustered(NamedTuple):
    """Each field has one entry for each of the `crossings`."""

    products: np.ndarray  # the sum over clusters of the outer product of their total scores
    counts: np.ndarray  # of the clusters that have any weight


def crossings(ways: int) -> list[tuple[int, ...]]:
    """Each grouping alone, then their intersections, which the covariance subtracts or adds."""
    return [some for size in range(ways) for some in combinations(range(ways), size + 1)]


def crossed(groups: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The rows' codes in each of the `crossings` of `groups`."""
    found: dict[tuple[int, ...], np.ndarray] = {}
    for some in crossings(len(groups)):
        last = groups[some[-1]]
        found[some] = intersected(found[some[:-1]], last) if some[1:] else last
    return list(found.values())


def with_codes(blocks: Iterator[Scores], codes: Sequence[np.ndarray]) -> Pieces:
    """Each of `blocks` with its stretch of `codes`."""
    first = 0
    for scores in blocks:
        rows = slice(first, first := first + len(scores.weights))
        if all(len(own) >= first for own in codes):
            yield scores, [own[rows] for own in codes]
    if faulty := [len(own) for own in codes if len(own) != first]:
        raise wrong_length(faulty[0], first)


def clustered(passes: Passes, ways: int, size: int) -> Clustered:
    count = len(crossings(ways))
    found = Clustered(np.zeros((count, size, size)), np.zeros(count, int))
    step, first, highest = max(1, _MOST_TOTALS // size), 0, 0
    while first <= highest:
        totals, weights = [np.zeros((0, size))] * count, [np.zeros(0)] * count
        for scores, all_codes in passes():
            for i, codes in enumerate(all_codes):
                highest = max(highest, top := int(codes.max()))
                low, high = max(int(codes.min()), first), min(top + 1, first + step)
                if low < high:
                    own = codes - low
                    places = own.clip(-1, high - low) + 1
                    weight = np.bincount(places, scores.weights, high - low + 1)
                    totals[i] = _added(totals[i], low - first, scores.totals(own, high - low))
                    weights[i] = _added(weights[i], low - first, weight[1 : high - low + 1])
        found.products[:] += [own.T @ own for own in totals]
        found.counts[:] += [np.count_nonzero(own) for own in weights]
        first += step
    return found


def cluster_totals(pieces: Pieces, size: int, count: int = 0) -> np.ndarray:
    """The total score of each cluster of the first grouping, which has at least `count`."""
    totals = np.zeros((count, size))
    for scores, (codes, *_) in pieces:
        low = int(codes.min())
        totals = _added(totals, low, scores.totals(codes - low, int(codes.max()) + 1 - low))
    return totals


def stratified(totals: np.ndarray, strata: np.ndarray, population: np.ndarray | None) -> np.ndarray:
    """The variance of the sum of the units' `totals`, from their spread within each stratum."""
    sums = np.zeros((strata.max() + 1, totals.shape[1]))
    np.add.at(sums, strata, totals)
    sampled = np.bincount(strata)[strata]
    centred = totals - sums[strata] / sampled[:, None]
    unsampled = 1.0 if population is None else 1 - sampled / population
    return centred.T * (unsampled * sampled / np.maximum(sampled - 1, 1)) @ centred


def _added(totals: np.ndarray, first: int, more: np.ndarray) -> np.ndarray:
    """`totals` with `more` added from row `first`, lengthened if need be."""
    if (lacking := first + len(more) - len(totals)) > 0:
        totals = np.concatenate([totals, np.zeros((lacking, *more.shape[1:]))])
    totals[first : first + len(more)] += more
    return totals


def bartlett(pieces: Pieces, lags: int, size: int) -> np.ndarray:
    """The Newey-West sum, as the outer products of the scores' sums over windows of lags + 1."""
    total, recent = np.zeros((size, size)), np.zeros((lags + 1, size))

    def add(rows: np.ndarray) -> np.ndarray:
        joined = np.concatenate([recent, rows])
        running = np.cumsum(joined, axis=0)
        windows = running[lags + 1 :] - running[: len(rows)]
        total[:] += windows.T @ windows
        return joined[len(rows) :]

    for scores, _ in pieces:
        recent = add(scores.dense() * scores.weights[:, None])
    add(np.zeros((lags, size)))
    return total / (lags + 1)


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
