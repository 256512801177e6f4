"""A stream as `Data`. One pass surveys it; later ones hand out chunks of one size and type.

Kernels have fixed shapes, so otherwise small chunks would be mostly padding, and each new size
would compile again.
"""

import math
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import numpy as np

from mlejax.arrays import PyTree, aligned_empty, spread_rows
from mlejax.data.checksums import Checksums, Digest
from mlejax.data.column import Column
from mlejax.data.gather import gather
from mlejax.data.interface import Data
from mlejax.data.passes import (
    Passes,
    encoding_of,
    located,
    read_ahead,
    require_streamable,
    require_table,
    rows_per_table,
)
from mlejax.data.reader import Reader
from mlejax.data.records import Dataset, Request
from mlejax.data.single import encode
from mlejax.data.sources import Stream
from mlejax.data.validity import ALL_ZERO, require_finite, require_weights
from mlejax.errors import InputError

_SAMPLE_BYTES = 2**26
_CHUNK_VALUES = 2**22
_MOST_ROWS = 2**18


class Survey(NamedTuple):
    rows: int
    observations: float  # with the weights counted
    has_dropped: bool
    checksums: Checksums
    extremes: dict[str, np.ndarray]  # of each leaf of whole numbers: its least and greatest


@dataclass(frozen=True, eq=False)
class StreamedData(Data):
    """The `example` shows every label, and once `surveyed` is a sample from all of the stream."""

    passes: Passes
    table_rows: int  # that are read at once
    survey: Survey | None = None

    @property
    def totals(self) -> Survey:
        assert self.survey is not None
        return self.survey

    @property
    def has_dropped(self) -> bool:
        return self.totals.has_dropped

    @property
    def part_rows(self) -> int:
        return min(chunk_rows(self.example), self.totals.rows)

    def parts(self) -> Iterator[Dataset]:
        return recut((chunk for chunk, _ in self.chunks()), chunk_rows(self.example))

    def chunks(self, others: Sequence[str] = ()) -> Iterator[tuple[Dataset, list[Column]]]:
        """One pass as the source cuts it, each chunk with its rows of some `others` columns."""
        for name in others:
            self.reader.named(name)
        return read_ahead(self._chunks(others))

    def _chunks(self, others: Sequence[str]) -> Generator[tuple[Dataset, list[Column]]]:
        for origin, columns, inputs in self.passes.read(self.table_rows, others):
            with located(origin):
                chunk = encode(inputs, self.example)
                require_weights(chunk)
                if self.request.missing != "keep":
                    require_finite(chunk)
                chunk = _in_types_of(self.example, chunk)
            rows = slice(None) if chunk.kept is None else chunk.kept
            yield chunk, [columns[name].take(rows) for name in others]

    def surveyed(self) -> Self:
        if self.survey is not None:
            return self
        rng, share, size, kept = np.random.default_rng(0), 1.0, 0, list[Dataset]()
        rows, observations, sums, extremes = 0, 0.0, Checksums(0, {}), dict[str, np.ndarray]()
        for chunk, _ in self.chunks():
            rows, observations = rows + chunk.rows, observations + chunk.rows * chunk.mean_count
            sums = sums.plus(Checksums.of(chunk.with_rows, chunk.weights))
            for label, array in chunk.with_rows.items():
                if array.dtype.kind in "iu":
                    ends = [*extremes.get(label, ()), array.min(), array.max()]
                    extremes[label] = np.array([min(ends), max(ends)])
            kept.append(_thinned(chunk, share, rng))
            if (size := size + sum(a.nbytes for a in kept[-1].with_rows.values())) > _SAMPLE_BYTES:
                kept, share, size = [_thinned(_joined(kept), 0.5, rng)], share / 2, size // 2
        if not observations:
            raise InputError(ALL_ZERO)
        has_dropped = rows < self.passes.fingerprints[0][0]
        survey = Survey(rows, observations, has_dropped, sums, extremes)
        return replace(self, example=_joined(kept), survey=survey)

    def nobs(self, terms: np.ndarray) -> np.ndarray:
        return terms / self.example.rows * self.totals.observations

    def digest(self, outcomes: Collection[str]) -> Digest:
        return self.totals.checksums.digest(self.example.weight_kind, None, outcomes)

    def locate(self, rows: np.ndarray, dataset: int = 0) -> np.ndarray:
        found, first = rows.copy(), 0
        for chunk, _ in self.chunks() if self.has_dropped else ():
            inside = (rows >= first) & (rows < first + chunk.rows)
            found[inside], first = chunk.locate(rows[inside] - first), first + chunk.rows
        return found

    def again(self, values: list[PyTree]) -> Self:
        return self  # every pass is held against the first


def bind_stream(stream: Stream, request: Request) -> StreamedData:
    """Fix the columns and their levels. Only labels and C(...) make this read a whole pass."""
    require_table(outline := stream.outline())
    reader = Reader(outline)
    require_streamable(gather(reader, request), request, reader)
    passes = Passes(stream, list(reader.used), request)
    example = encoding_of(passes, rows_per_table(len(passes.names)))
    width = sum(array[0].size for array in example.with_rows.values())
    rows = rows_per_table(max(len(passes.names), width))
    return StreamedData(reader, request, example, passes, rows)


def _thinned(chunk: Dataset, share: float, rng: np.random.Generator) -> Dataset:
    rows = spread_rows(chunk.rows, max(1, round(share * chunk.rows)), rng)
    weights = None if chunk.weights is None else chunk.weights[rows]
    return replace(chunk.take(rows), weights=weights, kept=chunk.locate(rows), offset=0)


def _joined(parts: list[Dataset]) -> Dataset:
    """In types that hold the values of all `parts`, as a table of them all would have."""

    def join(*arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays) if np.ndim(arrays[0]) else arrays[0]

    own, weights, kept = jax.tree.map(join, *((p.unshared, p.weights, p.kept) for p in parts))
    return replace(parts[0], arguments=parts[0].arguments | own, weights=weights, kept=kept)


def _in_types_of(model: Dataset, chunk: Dataset) -> Dataset:
    """As far as no value changes. Readers guess between integers and floats chunk by chunk."""

    def conform(path: jax.tree_util.KeyPath, array: np.ndarray, usual: np.ndarray) -> np.ndarray:
        if array.shape[1:] != usual.shape[1:]:
            raise InputError(
                f"The schema changed: {jax.tree_util.keystr(path)[1:-1]} had rows of shape "
                f"{usual.shape[1:]}, and now has rows of shape {array.shape[1:]}."
            )
        if array.dtype == usual.dtype:
            return array
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(usual.dtype)
        return converted if np.array_equal(converted, array, equal_nan=True) else array

    own = jax.tree.map_with_path(conform, chunk.unshared, model.unshared)
    return replace(chunk, arguments=chunk.arguments | own)


def chunk_rows(chunk: Dataset) -> int:
    """A power of two, which blocks of rows divide without remainder."""
    width = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(_with_rows(chunk)[0]))
    return 2 ** int(np.log2(np.clip(_CHUNK_VALUES // width, 1, _MOST_ROWS)))


def recut(chunks: Iterable[Dataset], rows: int) -> Iterator[Dataset]:
    """The same rows, `rows` at a time. In each chunk `kept` holds their positions in the stream."""
    filled, room = 0, list[np.ndarray]()
    for chunk in chunks:
        arrays, structure = jax.tree.flatten(_with_rows(chunk))
        first, length = 0, len(arrays[0])
        while first < length:
            room = room or [aligned_empty((rows, *a.shape[1:]), a.dtype) for a in arrays]
            count = min(rows - filled, length - first)
            for target, array in zip(room, arrays, strict=True):
                target[filled : filled + count] = array[first : first + count]
            first, filled = first + count, filled + count
            if filled == rows:
                yield _refilled(chunk, *jax.tree.unflatten(structure, room))
                filled, room = 0, []
    if filled:
        yield _refilled(chunk, *jax.tree.unflatten(structure, [a[:filled] for a in room]))


def _with_rows(chunk: Dataset) -> tuple[dict[str, PyTree], np.ndarray | None, np.ndarray]:
    """The arguments that come from the stream, the weights, and the rows' positions."""
    trees = chunk.unshared.items()
    own = {name: tree for name, tree in trees if any(map(np.ndim, jax.tree.leaves(tree)))}
    kept = np.arange(chunk.rows) if chunk.kept is None else chunk.kept
    return own, chunk.weights, chunk.offset + kept


def _refilled(
    chunk: Dataset, own: dict[str, PyTree], weights: np.ndarray | None, positions: np.ndarray
) -> Dataset:
    arguments = chunk.arguments | own
    return replace(chunk, arguments=arguments, weights=weights, kept=positions, offset=0)
