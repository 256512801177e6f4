"""Binding a stream: the same columns, codes and types for every chunk of every pass."""

import zlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from mlejax.data.column import Column, concatenate, widened
from mlejax.data.convert import to_column
from mlejax.data.finite import require_finite
from mlejax.data.formula import is_rowwise, level_witnesses
from mlejax.data.gather import Inputs, Reader, gather
from mlejax.data.records import Dataset, Request, Shared
from mlejax.data.single import drop_missing, encode
from mlejax.data.sources import Stream
from mlejax.data.table import as_table
from mlejax.data.weights import ALL_ZERO, require_weights
from mlejax.errors import InputError, listing

CHUNK_ROWS = 250_000
CHUNK_BYTES = 32 * 2**20
_READ_AHEAD = 2
_MIXER = np.uint64(0x9E3779B97F4A7C15)

Columns = dict[str, Column]


@dataclass(frozen=True)
class _Passes:
    """Reads the needed columns, and holds each complete pass against the first."""

    stream: Stream
    names: list[str]
    request: Request
    fingerprints: list[tuple[int, int]] = field(default_factory=list)

    def read(self, rows: int) -> Generator[tuple[str, Columns, Inputs]]:
        """Each chunk that has rows left: its origin, its columns, and the inputs made of them."""
        offset = checksum = 0
        is_number: dict[str, bool] = {}
        for origin, table in self.stream.tables(self.names, rows):
            with _located(origin):
                whole = _columns(table, self.names, is_number)
            length = len(whole[self.names[0]].values)
            for start in range(0, length, rows):
                chunk = {name: c.take(slice(start, start + rows)) for name, c in whole.items()}
                checksum = (checksum + _checksum(chunk)) % 2**64
                with _located(origin):
                    inputs = replace(gather(Reader(chunk), self.request), offset=offset + start)
                inputs = drop_missing(inputs) if self.request.missing == "drop" else inputs
                if inputs.kept is None or len(inputs.kept):
                    yield origin, chunk, inputs
            offset += length
        self.fingerprints.append((offset, checksum))
        if self.fingerprints[0] != (offset, checksum):
            before = self.fingerprints[0][0]
            change = f"{before:,} rows, then {offset:,}" if before != offset else "other values"
            raise InputError(
                f"The stream differs between passes: it gave {change}. Every pass must give the "
                "same rows: seed any sampling, return a fresh iterator, and leave files unchanged."
            )


@dataclass(frozen=True)
class StreamedData:
    """A stream bound to a function's arguments."""

    first: Dataset  # its levels, columns and types hold for every chunk
    _passes: _Passes
    _rows: int

    def chunks(self) -> Iterator[Dataset]:
        """One pass over the data, prepared a little ahead on a background thread."""
        return _read_ahead(self._checked(self._passes, lambda chunk, _: chunk))

    def chunks_with(self, names: list[str]) -> Iterator[tuple[Dataset, list[Column]]]:
        """One pass in which each chunk comes with its rows of some other columns."""

        def joined(chunk: Dataset, columns: Columns) -> tuple[Dataset, list[Column]]:
            rows = slice(None) if chunk.kept is None else chunk.kept
            return chunk, [columns[name].take(rows) for name in names]

        own = self._passes
        for name in names:
            Reader(own.stream.outline()).named(name)
        wider = _Passes(own.stream, list(dict.fromkeys([*own.names, *names])), own.request)
        return _read_ahead(self._checked(own if wider.names == own.names else wider, joined))

    def _checked(self, passes: _Passes, use: Callable[[Dataset, Columns], Any]) -> Generator[Any]:
        has_weight = self.first.weights is None
        for origin, columns, inputs in passes.read(self._rows):
            with _located(origin):
                chunk = _like(_encode(inputs, self.first), self.first, passes.request)
            has_weight = has_weight or bool(np.any(chunk.weights))
            yield use(chunk, columns)
        if not has_weight:
            raise InputError(ALL_ZERO)


def bind_stream(stream: Stream, request: Request) -> StreamedData:
    """Fix the columns, levels and types. Only labels and C(...) make this read a whole pass."""
    reader = Reader(outline := stream.outline())
    _require_table(outline)
    _require_streamable(gather(reader, request), request, reader)
    passes = _Passes(stream, list(reader.used), request)
    fitted = _fit(passes, _chunk_rows(len(passes.names)))
    own = jax.tree.leaves(fitted.unshared)
    rows = _chunk_rows(max(len(passes.names), sum(a[0].size for a in own if a.ndim)))
    with closing(passes.read(rows)) as chunks:
        for origin, _, inputs in chunks:
            with _located(origin):
                return StreamedData(_like(_encode(inputs, fitted), fitted, request), passes, rows)
    raise InputError("The stream differs between passes: it gave rows, and then none.")


def _chunk_rows(width: int) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_BYTES // (8 * width)))


def _require_table(table: Any) -> None:
    if as_table(table) is None:
        raise InputError(f"A stream must give tables or dicts, not a {type(table).__name__}.")


def _require_streamable(inputs: Inputs, request: Request, reader: Reader) -> None:
    weights = {"freq_weights": request.freq_weights, "sampling_weights": request.sampling_weights}
    for name, value in {**request.keywords, **weights}.items():
        has_rows = any(c.values.ndim for c in jax.tree.leaves(inputs.arguments.get(name)))
        if name in weights and not isinstance(value, str | None):
            raise InputError(f"With a stream, {name} must be the name of one of its columns.")
        if has_rows and isinstance(value, Shared) == (name in inputs.recipes):
            raise InputError(
                f"With a stream, {name!r} must either come from its columns, or be an array that "
                "has no rows of its own and is marked with mle.shared."
            )
    if not reader.used:
        raise InputError("The function uses no column of the stream.")
    for formula in inputs.formulas.values():
        if mixing := sorted(call for call in formula.calls if not is_rowwise(call)):
            raise InputError(
                f"The formula {formula.text!r} calls {listing(mixing)}, which may depend on other "
                "rows, and a stream shows only a chunk at a time. Write it with fixed numbers, "
                "such as I((x - 50) / 10), or store it as a column."
            )


def _fit(passes: _Passes, rows: int) -> Dataset:
    """The encoding of a few rows which between them show every level in the stream."""
    sample: Columns = {}
    positions = np.empty(0, np.int64)
    with closing(passes.read(rows)) as chunks:
        for origin, chunk, inputs in chunks:
            with _located(origin):
                chosen = _witnesses(inputs)
                chosen = chosen if inputs.kept is None else inputs.kept[chosen]
                parts = {name: [column.take(chosen)] for name, column in chunk.items()}
                sample = {
                    n: concatenate([*([sample[n]] if sample else []), *parts[n]]) for n in parts
                }
            chosen_again = _witnesses(gather(Reader(sample), passes.request))
            sample = {name: column.take(chosen_again) for name, column in sample.items()}
            positions = np.r_[positions, inputs.offset + chosen][chosen_again]
            witnesses = replace(gather(Reader(sample), passes.request), kept=positions)
            if len(positions) >= rows:  # numbers read as text must not fill the memory first
                encode(witnesses)
            if not any(f.declared for f in inputs.formulas.values()) and all(
                column.kind == "number" and not column.missing_rows().all()
                for column in sample.values()
            ):
                break
    if not sample:
        complete = "complete " if passes.request.missing == "drop" else ""
        raise InputError(f"The stream is empty: it has no {complete}rows.")
    return encode(witnesses)


def _witnesses(inputs: Inputs) -> np.ndarray:
    """Rows that show each level of each column, a value of each, and a null if there is one."""
    rows = []
    for column in inputs.columns():
        if column.values.ndim:
            gaps = column.missing_rows()
            rows.append(np.array([gaps.argmin(), gaps.argmax()]))
            if column.kind != "number":
                present = np.flatnonzero(~gaps)
                firsts = np.unique(column.values[present], return_index=True)[1]
                rows.append(present[firsts // (column.values.size // len(gaps))])
    for name, formula in inputs.formulas.items():
        rows += level_witnesses(formula, inputs.arguments[name])
    return np.unique(np.concatenate(rows))


def _columns(data: Any, names: list[str], is_number: dict[str, bool]) -> Columns:
    """The needed columns of one table, checked against what `is_number` has seen before."""
    _require_table(data)
    table: Any = as_table(data)
    if absent := [name for name in names if name not in table.names]:
        raise InputError(f"The schema changed. {table.lacks(absent[0])}")
    columns = {name: to_column(table[name], f"column {name!r}") for name in names}
    for name, column in columns.items():
        columns[name] = column = replace(column, values=np.asarray(column.values))
        if not column.values.ndim or len(column.values) != len(columns[names[0]].values):
            raise InputError(f"The columns {names[0]!r} and {name!r} must have the same rows.")
        number = column.kind == "number"
        if is_number.get(name) == number or column.missing_rows().all():
            continue
        if is_number.setdefault(name, number) != number:
            raise InputError(f"The schema changed: {column.name} holds both numbers and text.")
    return columns


def _encode(inputs: Inputs, fitted: Dataset) -> Dataset:
    chunk = encode(inputs, fitted)
    if chunk.weights is not None:
        require_weights(chunk.weights, chunk.weight_kind, chunk.kept, chunk.offset)
    return chunk


def _like(chunk: Dataset, model: Dataset, request: Request) -> Dataset:
    """`chunk`, checked, in the types of `model`: readers guess int or float chunk by chunk."""
    if request.missing != "keep":
        require_finite(chunk)

    def conform(path: Any, array: Any, usual: Any) -> Any:
        dtype = widened(usual.dtype)
        if array.shape[1:] == usual.shape[1:]:
            if widened(array.dtype) == dtype:
                return array
            with np.errstate(invalid="ignore"):
                if np.array_equal(converted := array.astype(dtype), array):
                    return converted
        raise InputError(
            f"The schema changed: {jax.tree_util.keystr(path)[1:-1]} was {dtype} with rows of "
            f"shape {usual.shape[1:]}, and is now {array.dtype} with rows of shape "
            f"{array.shape[1:]}. Store it in one type: float, if it has fractions or gaps."
        )

    return replace(
        chunk, arguments=jax.tree.map_with_path(conform, chunk.arguments, model.arguments)
    )


def _checksum(columns: Columns) -> int:
    """A sum of row hashes, which neither the order of rows nor their chunking can change."""
    hashes = np.zeros(len(next(iter(columns.values())).values), np.uint64)
    for column in columns.values():
        if column.kind != "number":
            marks = np.array([zlib.crc32(str(level).encode()) for level in column.levels] or [0])
            column = replace(column, values=marks[column.values])
        values = column.filled().astype(np.float64, copy=False).reshape(len(hashes), -1)
        for bits in values.view(np.uint64).T:
            hashes += bits
            hashes ^= hashes >> np.uint64(32)  # small integers have only their high bits set
            hashes *= _MIXER
    return int((hashes ^ hashes >> np.uint64(29)).sum())


@contextmanager
def _located(origin: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In {origin}: {error}") from None


def _read_ahead(items: Generator[Any]) -> Iterator[Any]:
    """Run `items` on one background thread, at most `_READ_AHEAD` steps ahead of the consumer."""
    with ThreadPoolExecutor(1, "mlejax-stream") as thread:
        pending = [thread.submit(next, items, None) for _ in range(_READ_AHEAD)]
        try:
            while (item := pending.pop(0).result()) is not None:
                pending.append(thread.submit(next, items, None))
                yield item
        finally:
            for step in pending:
                step.cancel()
            thread.submit(items.close)
