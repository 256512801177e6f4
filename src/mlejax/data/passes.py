"""Passes over a stream: the same columns and codes for every chunk, and the same rows each time."""

import zlib
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import jax
import numpy as np

from mlejax.arrays import PyTree
from mlejax.data.column import Column, Content, Levels, concatenate, merged_levels
from mlejax.data.convert import to_column
from mlejax.data.formula import level_witnesses, mixing_calls
from mlejax.data.gather import Inputs, gather
from mlejax.data.labels import refuse_misread
from mlejax.data.reader import Reader
from mlejax.data.records import Dataset, Request
from mlejax.data.single import drop_missing, encode
from mlejax.data.sources import Stream
from mlejax.data.table import Shared, Table, as_table
from mlejax.errors import InputError, listing

CHUNK_ROWS = 250_000
CHUNK_BYTES = 32 * 2**20
_READ_AHEAD = 2
_MIXER = np.uint64(0x9E3779B97F4A7C15)

Item = TypeVar("Item")
Columns = dict[str, Column]


@dataclass(frozen=True)
class Passes:
    """Reads the needed columns, and holds each complete pass against the first."""

    stream: Stream
    names: list[str]
    request: Request
    fingerprints: list[tuple[int, int]] = field(default_factory=list)

    def read(self, rows: int, others: Sequence[str] = ()) -> Generator[tuple[str, Columns, Inputs]]:
        """Each chunk that has rows left: its origin, its columns, and the inputs made of them.

        The columns include the `others`, which the function does not read.
        """
        offset = checksum = 0
        names = list(dict.fromkeys([*self.names, *others]))
        is_number: dict[str, bool] = {}
        for origin, table in self.stream.tables(names, rows):
            with located(origin):
                whole = _columns(table, names, is_number)
            length = len(whole[self.names[0]].values)
            for start in range(0, length, rows):
                chunk = {name: c.take(slice(start, start + rows)) for name, c in whole.items()}
                if self.stream.may_reuse_memory:
                    chunk = {name: _copied(column) for name, column in chunk.items()}
                own = {name: chunk[name] for name in self.names}
                checksum = (checksum + _checksum(own)) % 2**64
                with located(origin):
                    inputs = replace(gather(Reader(own), self.request), offset=offset + start)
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


def _copied(column: Column) -> Column:
    nulls = None if column.nulls is None else column.nulls.copy()
    return replace(column, values=np.array(column.values), nulls=nulls)


def rows_per_table(width: int) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_BYTES // (8 * width)))


def require_table(data: PyTree) -> Table:
    if (table := as_table(data)) is None:
        raise InputError(f"A stream must give tables or dicts, not a {type(data).__name__}.")
    return table


def require_streamable(inputs: Inputs, request: Request, reader: Reader) -> None:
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
        if mixing := mixing_calls(formula):
            raise InputError(
                f"The formula {formula.text!r} calls {listing(mixing)}, which may depend on other "
                "rows, and a stream shows only a chunk at a time. Write it with fixed numbers, "
                "such as I((x - 50) / 10), or store it as a column."
            )


def encoding_of(passes: Passes, rows: int) -> Dataset:
    """The encoding of a few rows which between them show every level in the stream."""
    sample: Columns = {}
    positions = np.empty(0, np.int64)
    categories: dict[str, tuple[Content, set[Levels]]] = {}  # merged once all are known
    with closing(passes.read(rows)) as chunks:
        for origin, chunk, inputs in chunks:
            with located(origin):
                chosen = _witnesses(inputs)
                chosen = chosen if inputs.kept is None else inputs.kept[chosen]
                for name, column in chunk.items():
                    if column.kind in (Content.CATEGORICAL, Content.ORDERED):
                        categories.setdefault(name, (column.kind, set()))[1].add(column.levels)
                        column = replace(column, kind=Content.TEXT)
                    earlier = [sample[name]] if name in sample else []
                    sample[name] = concatenate([*earlier, column.take(chosen)])
            chosen_again = _witnesses(gather(Reader(sample), passes.request))
            sample = {name: column.take(chosen_again) for name, column in sample.items()}
            positions = np.r_[positions, inputs.offset + chosen][chosen_again]
            if len(positions) >= rows:  # numbers read as text must not fill the memory first
                for column in sample.values():
                    refuse_misread(column, positions.item)
            if not any(f.declared for f in inputs.formulas.values()) and all(
                column.is_numeric and not column.missing_rows().all() for column in sample.values()
            ):
                break
    if not sample:
        complete = "complete " if passes.request.missing == "drop" else ""
        raise InputError(f"The stream is empty: it has no {complete}rows.")
    for name, (kind, lists) in categories.items():
        column = sample[name]
        if set(column.levels) <= set(levels := merged_levels(lists, kind, column.name)):
            sample[name] = replace(column.recoded(levels), kind=kind)
    return encode(replace(gather(Reader(sample), passes.request), kept=positions))


def _witnesses(inputs: Inputs) -> np.ndarray:
    """Rows that show each level of each column, a value of each, and a null if there is one."""
    rows = []
    for column in inputs.columns():
        if column.values.ndim:
            gaps = column.missing_rows()
            rows.append(np.array([gaps.argmin(), gaps.argmax()]))
            if not column.is_numeric:
                present = np.flatnonzero(~gaps)
                firsts = np.unique(column.values[present], return_index=True)[1]
                rows.append(present[firsts // (column.values.size // len(gaps))])
    for name, formula in inputs.formulas.items():
        rows += level_witnesses(formula, inputs.arguments[name])
    return np.unique(np.concatenate(rows))


def _columns(data: PyTree, names: list[str], is_number: dict[str, bool]) -> Columns:
    """The needed columns of one table, checked against what `is_number` has seen before."""
    table = require_table(data)
    if absent := [name for name in names if name not in table.names]:
        raise InputError(f"The schema changed. {table.lacks(absent[0])}")
    columns = {name: to_column(table[name], f"column {name!r}") for name in names}
    for name, column in columns.items():
        columns[name] = column = replace(column, values=np.asarray(column.values))
        if not column.values.ndim or len(column.values) != len(columns[names[0]].values):
            raise InputError(f"The columns {names[0]!r} and {name!r} must have the same rows.")
        number = column.is_numeric
        if is_number.get(name) == number or column.missing_rows().all():
            continue
        if is_number.setdefault(name, number) != number:
            raise InputError(f"The schema changed: {column.name} holds both numbers and text.")
    return columns


def _checksum(columns: Columns) -> int:
    """A sum of row hashes, which neither the order of rows nor their chunking can change."""
    hashes = np.zeros(len(next(iter(columns.values())).values), np.uint64)
    for column in columns.values():
        if not column.is_numeric:
            marks = np.array([zlib.crc32(str(level).encode()) for level in column.levels] or [0])
            column = replace(column, values=marks[column.values])
        values = column.filled().astype(np.float64, copy=False).reshape(len(hashes), -1)
        for bits in values.view(np.uint64).T:
            hashes += bits
            hashes ^= hashes >> np.uint64(32)  # small integers have only their high bits set
            hashes *= _MIXER
    return int((hashes ^ hashes >> np.uint64(29)).sum())


@contextmanager
def located(origin: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In {origin}: {error}") from None


def read_ahead(items: Generator[Item]) -> Iterator[Item]:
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
