"""Streams: the chunks of a pass add up to the whole table, and faulty sources are named."""

import itertools
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from numpy.testing import assert_array_equal

from mlejax.data.records import Request
from mlejax.data.sources import stream
from mlejax.data.streamed import bind_stream
from mlejax.data.table import shared
from mlejax.errors import InputError

TABLE = pd.DataFrame({"x": np.arange(9.0), "g": list("ccccbbaac"), "k": [3] * 6 + [1, 2, 2]})
PARTS = [TABLE[:3], TABLE[3:6], TABLE[6:]]


def bound(source, /, missing="raise", freq_weights=None, **keywords):
    request = Request(dict.fromkeys(keywords, True), keywords, missing, freq_weights)
    return bind_stream(stream(source), request)


def joined(data, name):
    return np.concatenate([chunk.arguments[name] for chunk, _ in data.chunks()])


@pytest.fixture
def folder(tmp_path):
    for number, part in enumerate(PARTS):
        part.to_parquet(tmp_path / f"{number}.parquet")
    (tmp_path / "_SUCCESS").touch()
    return tmp_path


@pytest.mark.parametrize(
    "source",
    [
        lambda folder: folder,
        lambda folder: str(folder / "*.parquet"),
        lambda folder: sorted(folder.glob("*.parquet")),
        pyarrow.dataset.dataset,
        lambda _: pyarrow.dataset.dataset(pa.table(TABLE)),
        lambda _: lambda: iter([TABLE[:0], *PARTS]),
        lambda _: lambda: map(pl.from_pandas, PARTS),
        lambda _: lambda: map(pa.record_batch, PARTS),
        lambda _: lambda: (part.to_dict("list") for part in PARTS),
    ],
)
def test_levels_and_codes_hold_over_the_whole_stream(folder, source):
    data = bound(source(folder), X="~ g + C(k) + C(x > 7) + x", g="g", table=shared([1, 2]))
    x, g, k = TABLE.x, TABLE.g, TABLE.k
    expected = np.column_stack([np.ones(9), g == "b", g == "c", k == 2, k == 3, x > 7, x])
    assert_array_equal(joined(data, "X"), expected)
    assert_array_equal(joined(data, "g"), [2, 2, 2, 2, 1, 1, 0, 0, 2])
    assert data.example.levels["g"] == ("a", "b", "c") and data.example.shared == {"table"}


def test_arrow_datasets_keep_their_partitions_and_filters(tmp_path):
    TABLE.to_parquet(tmp_path, partition_cols=["g"])
    dataset = pyarrow.dataset.dataset(tmp_path, partitioning="hive")
    data = bound(dataset, x="x", g="g")
    assert_array_equal(joined(data, "x"), [6, 7, 4, 5, 0, 1, 2, 3, 8])
    assert_array_equal(joined(data, "g"), [0, 0, 1, 1, 2, 2, 2, 2, 2])
    filtered = dataset.filter(pyarrow.dataset.field("x") > 6)
    assert_array_equal(joined(bound(filtered, x="x"), "x"), [7, 8])


def test_numeric_streams_need_no_first_pass_and_stop_with_their_consumer():
    read = []

    def endless():
        for number in itertools.count():
            read.append(number)
            yield {"x": np.ones(2)}

    chunks = bound(endless, X="~ np.log(x)").chunks()
    assert [next(chunks)[0].offset, next(chunks)[0].offset] == [0, 2]
    chunks.close()
    assert max(read) <= 3
    assert not any(thread.name.startswith("mlejax-stream") for thread in threading.enumerate())


def test_oversized_tables_are_split():
    data = bound(lambda: [{"x": np.arange(600_000)}], x="x")
    assert [chunk.offset for chunk, _ in data.chunks()] == [0, 250_000, 500_000]
    assert_array_equal(joined(data, "x"), np.arange(600_000))


def test_missing_values_are_numbered_in_the_stream_or_dropped():
    def source():
        yield {"n": [1, 2], "g": ["a", "b"]}
        yield {"n": [np.nan, 4.0], "g": ["z", "a"]}
        yield {"n": [5], "g": [None]}

    with pytest.raises(InputError, match=r"table 1 .* 1 missing value \(row 2,"):
        list(bound(source, n="n").chunks())
    data = bound(source, n="n", X="~ g", missing="drop")
    assert_array_equal(joined(data, "X"), [[1, 0], [1, 1], [1, 0]])
    kept = joined(bound(source, X="~ g", missing="keep"), "X")
    assert_array_equal(kept[:, 2], [0, 0, 1, 0, np.nan])
    assert_array_equal(
        joined(bound(source, n="n", missing="drop"), "n"), np.array([1, 2, 4, 5]), strict=True
    )


def test_weights_are_checked_over_the_stream():
    def weighted(*parts):
        return bound(lambda: ({"w": w} for w in parts), x="w", freq_weights="w").surveyed()

    assert [chunk.weights.sum() for chunk, _ in weighted([0], [2]).chunks()] == [0, 2]
    with pytest.raises(InputError, match="All weights are zero"):
        weighted([0], [0])
    with pytest.raises(InputError, match=r"negative \(row 1"):
        weighted([1], [-1])


@pytest.mark.parametrize("term", ["center(x)", "poly(x, 2)", "lag(x)", "I(x - x.mean())"])
def test_transforms_that_see_other_rows_are_refused(term):
    with pytest.raises(InputError, match=r"calls \S*(center|poly|lag|mean)"):
        bound(lambda: PARTS, X=f"~ {term}")


@pytest.mark.parametrize("opened", [str, pyarrow.dataset.dataset])
def test_faulty_files_are_named(folder, opened):
    last = folder / "2.parquet"
    intact = last.read_bytes()
    for damaged in intact[:-20], intact[:4] + bytes(60) + intact[64:]:
        last.write_bytes(damaged)
        with pytest.raises(InputError, match=r"Cannot read .*2\.parquet"):
            list(bound(opened(folder), x="x").chunks())
    PARTS[2].drop(columns="x").to_parquet(last)
    with pytest.raises(InputError, match=r"2\.parquet.* no column 'x'"):
        list(bound(opened(folder), x="x", missing="drop").chunks())


@pytest.mark.parametrize("later", [{"z": [1]}, {"x": ["a"]}, {"x": [[1, 2]]}])
def test_a_changed_schema_is_named(later):
    with pytest.raises(InputError, match=r"table 1 .* schema changed"):
        list(bound(lambda: [{"x": [1]}, later], x="x").chunks())


def test_numbers_read_as_text_are_located_in_the_stream():
    with pytest.raises(InputError, match="'1,5' in row 3"):
        bound(lambda: [{"x": ["1", "1"]}, {"x": ["1", "1,5"]}], X="~ x")


@pytest.mark.parametrize(
    "changed",
    [
        TABLE[:8],
        TABLE.assign(x=-TABLE.x),
        TABLE.assign(k=TABLE.k[::-1].to_numpy()),
        TABLE.assign(g="a"),
    ],
)
def test_passes_may_differ_in_order_and_chunking_only(changed):
    parts = list(PARTS)
    data = bound(lambda: iter(parts), x="x", k="k", g="g")
    parts[:] = [TABLE[::-1]]
    assert_array_equal(joined(data, "x"), TABLE.x[::-1])
    parts[:] = [changed]
    with pytest.raises(InputError, match="differs between passes"):
        list(data.chunks())


def test_unusable_sources_are_refused(tmp_path):
    once = iter(PARTS)
    for source, message in [
        (once, "one-shot"),
        (lambda: once, "one-shot"),
        (lambda: [], "empty"),
        (lambda: [TABLE[:0]], "empty"),
        (tmp_path, "no Parquet file"),
        (lambda: TABLE, "must yield tables"),
        (lambda: [np.ones(3)], "must give tables"),
    ]:
        with pytest.raises(InputError, match=message):
            bound(source, x="x")
    with pytest.raises(InputError, match=r"mle\.shared"):
        bound(lambda: PARTS, x="x", y=np.ones(9))


def test_the_sources_own_exception_reaches_the_consumer():
    def failing():
        yield PARTS[0]
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        list(bound(failing, x="x").chunks())
