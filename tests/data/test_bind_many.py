"""Many datasets: stacked arrays, lists and long tables."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from mlejax.data.datasets import unusable, why_bad
from mlejax.data.many import bind_many
from mlejax.data.reader import Reader
from mlejax.data.records import Ragged, Request
from mlejax.data.table import shared
from mlejax.errors import InputError

NAN = np.nan


def bound(data=None, /, by=None, missing="raise", freq_weights=None, **keywords):
    request = Request(dict.fromkeys(keywords, True), keywords, missing, freq_weights)
    return bind_many(Reader(data, stacked=by is None), by, request)


def each(datasets, name):
    return [datasets.one(i).arguments[name].tolist() for i in range(len(datasets.keys))]


def test_stacked_arrays_pass_through_and_bare_numbers_are_shared():
    y, z = np.ones((3, 4), np.float32), jnp.ones((3, 4))
    datasets = bound(y=y, z=z, dose=[1, 2, 3], n=5, t={"a": y, "b": 2.0}, x=shared(np.ones(4)))
    assert datasets.stacked.arguments["y"] is y and datasets.stacked.arguments["z"] is z
    assert datasets.stacked.shared == {"n", "x"} and each(datasets, "dose") == [1, 2, 3]
    assert datasets.one(-1).arguments["t"]["b"] == 2
    assert list(datasets.keys) == [0, 1, 2] and not datasets.bad.any() and not datasets.dropped


def test_lists_are_ragged_unless_their_lengths_agree():
    datasets = bound(k=[[1, 2], [], np.array([3])], g=[["b", "c"], [], ["a"]])
    assert_array_equal(datasets.stacked.arguments["k"].values, np.array([1, 2, 3]), strict=True)
    assert each(datasets, "g") == [[1, 2], [], [0]]
    assert list(datasets.bad) == [False, True, False] and "no rows" in why_bad(datasets, 1)
    assert bound(X=[np.ones((4, 2))] * 3).stacked.arguments["X"].shape == (3, 4, 2)


@pytest.mark.parametrize("library", [dict, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("keys", [[-5, 0, 7], [0.5, 1.5, 9], [1, 2**40, 2**62], ["01", "02", "x"]])
def test_long_tables_are_grouped_stably(library, keys):
    which = np.random.default_rng(0).integers(3, size=200)
    table = library({"id": np.array(keys)[which], "row": np.arange(200)})
    datasets = bound(table, by="id", row="row")
    assert list(datasets.keys) == keys and isinstance(datasets.stacked.arguments["row"], Ragged)
    assert each(datasets, "row") == [list(np.flatnonzero(which == k)) for k in range(3)]


def test_equal_groups_are_stacked_with_one_formula_for_all():
    table = {"id": [2, 1, 2, 1], "g": ["a", "b", "c", "b"], "w": [1, 2, 3, 4]}
    datasets = bound(table, by="id", X="~ g", one="~ 1", freq_weights="w")
    assert each(datasets, "X") == [[[1, 1, 0], [1, 1, 0]], [[1, 0, 0], [1, 0, 1]]]
    assert datasets.stacked.arguments["one"].shape == (2, 2, 1)
    assert_array_equal(datasets.stacked.weights, [[2, 4], [1, 3]])


def test_grouped_rows_are_not_copied():
    y = np.arange(6.0)
    assert np.shares_memory(bound(by=np.repeat([1, 2], 3), y=y).stacked.arguments["y"], y)


def test_several_keys_sort_by_value():
    site = pd.Categorical(["b", "a", "b", "a"], ["z", "b", "a"])
    table = pd.DataFrame({"site": site, "k": [1, 2, 1, 1], "y": range(4)})
    datasets = bound(table, by=["site", "k"], y="y")
    assert list(datasets.keys) == [("a", 1), ("a", 2), ("b", 1)]
    assert each(datasets, "y") == [[3], [1], [0, 2]]


def test_a_missing_key_is_refused_or_dropped():
    table = {"id": ["b", None, "a"], "y": [1, 2, 3]}
    with pytest.raises(InputError, match=r"missing in column 'id' \(row 1"):
        bound(table, by="id", y="y")
    datasets = bound(table, by="id", y="y", missing="drop")
    assert each(datasets, "y") == [[3], [1]] and datasets.dropped


def test_bad_values_flag_only_their_dataset_and_leave_codes_as_integers():
    table = {"id": [0, 1, 1, 2, 2, 3], "y": [1, 2, np.inf, 4, 5, 6], "g": [*"abab", None, "a"]}
    datasets = bound(table, by="id", y="y", g="g")
    assert list(unusable(datasets)) == [False, True, True, False]
    assert datasets.stacked.arguments["g"].values.dtype == np.int64
    assert "'y' has 1 infinite value (row 1," in why_bad(datasets, 1)
    assert "'g' has 1 missing value (row 1," in why_bad(datasets, 2)


def test_bad_weights_flag_only_their_dataset():
    weights = [[1, 1], [0, 0], [1, -1], [1, 0.5], [NAN, 1]]
    datasets = bound(y=np.ones((5, 2)), freq_weights=weights)
    assert list(datasets.bad) == [False, True, True, True, True]
    for i, word in enumerate(["zero", "negative", "whole", "missing"], 1):
        assert word in why_bad(datasets, i)
    assert bound(y=np.ones((5, 2)), freq_weights=shared([1, 2])).stacked.weights.strides == (0, 8)


def test_dropping_makes_stacked_data_ragged():
    y = np.array([[1, 2, 3], [NAN, 5, np.inf], [NAN] * 3])
    datasets = bound(y=y, x=np.arange(9).reshape(3, 3), dose=[7, 8, 9], missing="drop")
    assert each(datasets, "x") == [[0, 1, 2], [4, 5], []] and each(datasets, "dose") == [7, 8, 9]
    assert datasets.dropped and datasets.omitted is None
    assert "(row 2," in why_bad(datasets, 1) and "no complete rows" in why_bad(datasets, 2)


def test_rows_beside_a_shared_design_are_omitted_in_place():
    samples = pd.DataFrame({"g": ["a", "b", "b"]})
    y = np.array([[1, 2, NAN], [NAN, 5, 6], [NAN] * 3])
    datasets = bound(shared(samples), X="~ g", y=y, missing="drop")
    assert datasets.stacked.shared == {"X"} and datasets.stacked.columns["X"] == (
        "Intercept",
        "g[T.b]",
    )
    assert_array_equal(datasets.omitted, np.isnan(y))
    assert_array_equal(datasets.stacked.arguments["y"][:2], [[1, 2, 2], [5, 5, 6]])
    assert each(datasets, "X") == [[[1, 0], [1, 1]], [[1, 1], [1, 1]], []]
    assert list(datasets.bad) == [False, False, True] and not unusable(datasets).any()


def test_a_shared_frame_has_labels_and_stacked_columns_make_designs():
    assert bound(y=np.ones((2, 1)), X=shared(pd.DataFrame({"a": [1]}))).stacked.columns == {
        "X": ("a",)
    }
    x = np.arange(6.0).reshape(2, 3)
    datasets = bound({"x": x, "z": -x}, X="~ x", Z=["x", "z"])
    assert_array_equal(datasets.stacked.arguments["X"], np.dstack([np.ones((2, 3)), x]))
    assert_array_equal(datasets.stacked.arguments["Z"], np.dstack([x, -x]))


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        (None, {"y": np.ones((3, 4)), "x": np.ones(4)}, "'y' has 3, argument 'x' has 4.*shared"),
        (None, {"y": np.ones((3, 4)), "freq_weights": np.ones(4)}, "Weights need"),
        (None, {"y": np.ones(3), "by": [1, 2]}, "2 rows, but argument 'y' has 3"),
        (None, {"y": np.ones((0, 3))}, "no datasets"),
        (pd.DataFrame({"y": [1.0, 2.0]}), {"y": "y"}, "by="),
        ({"x": [1.0, 2.0]}, {"X": "~ x", "y": np.ones((2, 2))}, r"mle.shared\(table\)"),
    ],
)
def test_layouts_that_do_not_add_up_are_refused(data, keywords, message):
    with pytest.raises(InputError, match=message):
        bound(data, **keywords)
