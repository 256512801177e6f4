"""Where a stream's tables come from: Parquet files, an Arrow dataset, or a function."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from mlejax.arrays import PyTree
from mlejax.data.table import as_table, snapshot
from mlejax.errors import InputError, reading

if TYPE_CHECKING:
    import pyarrow
    from pyarrow.dataset import Dataset, Fragment
    from pyarrow.fs import FileSystem

_BUFFER_BYTES = 2**16  # per column; without a buffer, Arrow reads whole row groups
_NOTES = (".md", ".txt", ".json", ".log", ".yaml", ".yml", ".html", ".crc")  # beside the data

_reading = partial(
    reading,
    advice="It may be truncated or corrupt or not Parquet, or its schema may have changed; write "
    "it again, or leave it out.",
)

Tables = Iterator[tuple[str, PyTree]]  # each with a phrase that says where it is from


@dataclass(frozen=True)
class Stream:
    """Data that is read again on each pass. Made by `stream`."""

    outline: Callable[[], PyTree]  # a table, perhaps empty, that has all the columns
    tables: Callable[[list[str], int], Tables]  # one pass, given columns and rows per table
    may_reuse_memory: bool = False  # for its next table, while we still work on the last


def stream(source: PyTree) -> Stream:
    """Data too large for memory, read a chunk at a time on each pass of the solver.

    `source` is a Parquet file, folder or glob pattern, a list of these, an Arrow dataset, or a
    function that returns a fresh iterator of tables. Every pass must give the same rows.
    """
    if isinstance(source, Stream):
        return source
    if callable(source):
        return Stream(partial(_first_table, source), lambda *_: _function_tables(source), True)
    if type(source).__module__.startswith("pyarrow._dataset") and hasattr(source, "scanner"):
        return Stream(source.schema.empty_table, partial(_dataset_tables, source))
    patterns = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise InputError(
            f"Cannot stream this {type(source).__name__}: a fit reads its data many times, so a "
            "one-shot iterator will not do. Give Parquet paths, an Arrow dataset, or a function "
            "that returns a fresh iterator of tables."
        )
    if not patterns:
        raise InputError("The stream is empty: the list of files has nothing in it.")
    if find_spec("pyarrow") is None:
        raise InputError('Reading Parquet needs pyarrow: pip install "mlejax[parquet]".')
    found = (path for pattern in patterns for path in _files(os.path.expanduser(pattern)))
    paths = list({path.resolve(): path for path in found}.values())  # patterns may overlap
    return Stream(partial(_parquet_outline, paths), partial(_parquet_tables, paths))


def _files(pattern: str) -> list[Path]:
    path = Path(pattern)
    if path.is_dir():  # writers leave markers such as _SUCCESS and .crc files beside the data
        found = [
            file
            for file in path.rglob("*")
            if file.suffix.lower() not in _NOTES
            and not any(part.startswith(("_", ".")) for part in file.relative_to(path).parts)
        ]
    else:
        found = [path] if path.exists() else list(map(Path, glob.glob(pattern, recursive=True)))
    if not (files := sorted(file.absolute() for file in found if file.is_file())):
        raise InputError(f"The stream is empty: there is no Parquet file at {pattern!r}.")
    return files


def _parquet_outline(paths: list[Path]) -> PyTree:
    import pyarrow.parquet

    for path in reversed(paths):  # every footer, so that a truncated file is found at once
        with _reading(str(path)):
            schema = pyarrow.parquet.read_schema(path)
    return schema.empty_table()


def _parquet_tables(
    paths: Sequence[Path | str], columns: list[str], rows: int, system: "FileSystem | None" = None
) -> Tables:
    from pyarrow.parquet import ParquetFile

    options = {"buffer_size": _BUFFER_BYTES, "page_checksum_verification": True}
    for path in map(str, paths):
        with _reading(path), ParquetFile(path, filesystem=system, pre_buffer=False, **options) as f:
            for batch in f.iter_batches(rows, columns=columns, use_threads=False):
                yield path, _as_in_memory(batch)


def _as_in_memory(batch: "pyarrow.RecordBatch") -> "pyarrow.RecordBatch":
    """A Polars `Categorical` has no order of its own, but is stored in that of appearance."""
    for i, own in enumerate(batch.schema):
        if any(key.startswith(b"_PL_CATEGORICAL") for key in own.metadata or ()):
            batch = batch.set_column(i, own.name, batch.column(i).dictionary_decode())
    return batch


def _dataset_tables(dataset: "Dataset", columns: list[str], rows: int) -> Tables:
    import pyarrow.dataset

    # Arrow's scanner runs ahead of a slow reader without limit, and fills an absent column with
    # nulls, so plain Parquet files are read directly.
    fragments = _parquet_fragments(dataset)
    for fragment in fragments:
        keys = pyarrow.dataset.get_partition_keys(fragment.partition_expression)
        stored = [name for name in columns if name not in keys]
        for path, batch in _parquet_tables([fragment.path], stored, rows, fragment.filesystem):
            constants = {name: pyarrow.repeat(key, len(batch)) for name, key in keys.items()}
            yield path, constants | dict(zip(batch.schema.names, batch.columns, strict=True))
    if not fragments:
        options = {"batch_size": rows, "batch_readahead": 0, "fragment_readahead": 0}
        with _reading("the Arrow dataset"):
            for batch, fragment in dataset.scanner(columns=columns, **options).scan_batches():
                yield getattr(fragment, "path", "the Arrow dataset"), batch


def _parquet_fragments(dataset: "Dataset") -> list["Fragment"]:
    """The files of a dataset that consists of whole Parquet files; otherwise nothing."""
    import pyarrow.dataset

    if not isinstance(getattr(dataset, "format", None), pyarrow.dataset.ParquetFileFormat):
        return []
    try:
        fragments = list(dataset.get_fragments())
    except ValueError:  # the dataset has a filter
        return []
    for fragment in fragments:
        with _reading(fragment.path):
            if len(fragment.row_groups) < fragment.metadata.num_row_groups:
                return []
    return fragments


@contextmanager
def _running_source() -> Iterator[None]:
    """A table library's complaint is about the data. Any other error is the function's own."""
    try:
        yield
    except Exception as error:
        library = type(error).__module__.partition(".")[0]
        if library in ("pandas", "polars", "pyarrow") or isinstance(error, UnicodeError):
            with reading("the stream"):
                raise
        raise


def _function_tables(function: Callable[[], PyTree]) -> Tables:
    with _running_source():
        tables = function()
    if not isinstance(tables, Iterable) or as_table(tables) is not None:
        raise InputError(
            f"The stream's function must yield tables, not return a {type(tables).__name__}."
        )
    with _running_source():
        for number, table in enumerate(tables):
            yield f"table {number} of the stream", snapshot(table)


def _first_table(function: Callable[[], PyTree]) -> PyTree:
    with _running_source():
        is_spent = isinstance(tables := function(), Iterator) and tables is function()
    if is_spent:
        raise InputError(
            "The stream's function returns the same one-shot iterator each time. A fit reads its "
            "data many times: open the source inside the function, so each call starts afresh."
        )
    for _, table in _function_tables(function):
        return table
    raise InputError("The stream is empty: its function gives no tables.")
