"""One dataset: ways to give data, stored types, missing values and weights."""

import subprocess
import sys
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlejax.data.column import widened
from mlejax.data.reader import Reader
from mlejax.data.records import Request
from mlejax.data.single import bind
from mlejax.data.table import shared
from mlejax.data.validity import require_finite
from mlejax.errors import InputError

TABLE = {"y": [1.0, 2.0, 4.0, 8.0], "âge (y)": [3, 1, 2, 5], "g": ["b", "a", "c", "a"]}
LIBRARIES = [dict, pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, pa.record_batch]
NAN = np.nan


def bound(data=None, /, missing="raise", freq_weights=None, sampling_weights=None, **keywords):
    arguments = dict.fromkeys(keywords, True)
    return bind(Reader(data), Request(arguments, keywords, missing, freq_weights, sampling_weights))


def received(values, **options):
    return bound({"x": values}, x="x", **options).arguments["x"]


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_table_library_gives_the_same_data(library):
    keywords = {"Z": ["y", "âge (y)"], "X": "~ g + np.log(y) + I(`âge (y)`**2)"}
    wanted = {"y": True, "g": True, "Z": True, "X": True, "optional": False}
    dataset = bind(Reader(library(TABLE)), Request(wanted, keywords))

    assert list(dataset.arguments) == ["y", "g", "Z", "X"]
    assert_array_equal(dataset.arguments["g"], [1, 0, 2, 0])
    assert dataset.levels == {"g": ("a", "b", "c")}
    assert_array_equal(dataset.arguments["Z"].T, [TABLE["y"], TABLE["âge (y)"]])
    assert dataset.columns["Z"] == ("y", "âge (y)")
    assert dataset.columns["X"][:4] == ("Intercept", "g[T.b]", "g[T.c]", "np.log(y)")
    design = [[1] * 4, [1, 0, 0, 0], [0, 0, 1, 0], np.log(2) * np.arange(4), [9, 1, 4, 25]]
    assert_allclose(dataset.arguments["X"].T, design)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u4", "u8", "?"])
def test_numeric_arrays_are_not_copied(dtype, tmp_path):
    array = np.memmap(tmp_path / "x", dtype, "w+", shape=(6, 4))[::2, ::-1]
    assert np.shares_memory(bound(x=array).arguments["x"], array)


def test_a_float_block_is_not_copied_and_other_selections_are_right():
    block = np.arange(20.0).reshape(5, 4)
    frame = pd.DataFrame(block, columns=list("abcd"), copy=False)
    assert np.shares_memory(bound(X=frame).arguments["X"], block)
    for names in "abcd", "ac", "abd", "db", "c":
        assert_array_equal(bound(frame, X=list(names)).arguments["X"], frame[list(names)])


def test_structured_arrays_are_tables():
    table = np.array([(1, 2.5), (3, 4.5)], [("a", ">i2"), ("b", "f4")])
    assert_array_equal(bound(table, X=["b", "a"]).arguments["X"], [[2.5, 1], [4.5, 3]])


def test_pytrees_numbers_and_device_arrays_keep_their_form():
    on_device = jnp.arange(3.0)
    dataset = bound(t={"a": (on_device, [1, 2]), "b": None}, n=3, s=0.5, k=shared([[1, 2]]))
    tree = dataset.arguments
    assert tree["t"]["a"][0] is on_device and tree["t"]["b"] is None
    assert_array_equal(tree["t"]["a"][1], [1, 2])
    assert type(tree["n"]) is np.int64 and tree["s"].shape == () and tree["k"].shape == (1, 2)
    assert dataset.shared == {"k"}


def test_traced_arrays_can_be_bound():
    total = jax.jit(lambda a, b: bound({"a": a, "b": b}, X=["a", "b"]).arguments["X"].sum())
    assert total(jnp.ones(3), jnp.arange(3)) == 6


def test_a_lone_argument_takes_the_whole_data():
    whole = bind(Reader(pd.DataFrame(TABLE)), Request({"data": True}, {}))
    assert set(whole.arguments["data"]) == set(TABLE) and whole.whole == "data"
    pair = bind(Reader((np.ones(2), np.zeros((2, 3)))), Request({"sample": True}, {}))
    assert pair.arguments["sample"][1].shape == (2, 3)
    with pytest.raises(InputError, match="Did you mean 'Income'"):
        bind(Reader({"Income": [1.0]}), Request({"income": True}, {}))
    with pytest.raises(InputError, match="unclear which argument"):
        bind(Reader(np.ones(2)), Request({"x": True, "y": True}, {}))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([1, 2], ">i4"), [1, 2]),
        (np.array([1, 2], ">u8"), [1, 2]),
        (np.array([1.5, 2], np.longdouble), [1.5, 2.0]),
        (np.array([1, 2.5], object), [1.0, 2.5]),
        (np.ma.array([1, 9, 2], mask=[0, 1, 0]), [1, 2]),
        (np.ma.array(["b", "z", "a"], mask=[0, 1, 0]), [1, 0]),
        ([True, None, False], [True, False]),
        (["b", " ", "a", None, ""], [1, 0]),
        (pd.Series([2**60 + 1, None], dtype="Int64"), [2**60 + 1]),
        (pd.Series([1, None], dtype="int8[pyarrow]"), [1]),
        (pd.Series([None, 0.5], dtype="Float32"), [0.5]),
        (pd.array([True, None], dtype="boolean"), [True]),
        (pd.Series([Decimal("0.1"), None]), [0.1]),
        (pd.Series([1, pd.NA, 2], dtype=object), [1, 2]),
        (pd.Categorical(["lo", None, "hi"], ["lo", "mid", "hi"]), [0, 2]),
        (pd.Categorical([30, 10, 20]), [2, 0, 1]),
        (pd.Categorical(["2", "1"]), [1, 0]),
        (pl.Series([Decimal("0.1"), None]), [0.1]),
        (pl.Series([7, None], dtype=pl.UInt8), [7]),
        (pl.Series([True, None]), [True]),
        (pl.Series(["lo", None, "hi"], dtype=pl.Enum(["lo", "hi"])), [0, 1]),
        (pl.Series(["z", "y", None], dtype=pl.Categorical), [1, 0]),
        (pl.Series([[1.0, 2.0], [3.0, 4.0]]), [[1.0, 2.0], [3.0, 4.0]]),
        (pa.array([Decimal("1.15"), None]), [1.15]),
        (pa.chunked_array([[1, None], [2]]), [1, 2]),
        (pa.array(pd.Categorical(["lo", None, "hi"], ["lo", "hi"])), [0, 1]),
    ],
)
def test_stored_types_give_the_clean_values(values, expected):
    array, expected = received(values, missing="drop"), np.array(expected)
    assert array.dtype.isnative and widened(array.dtype) == expected.dtype
    assert_array_equal(array, expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.array([2**63], np.uint64), "too large"),
        ([2**70], "too large"),
        (np.array([1j]), "complex"),
        ([object()], "Cannot use the object"),
        ([1.5, "oops", 2], "'oops' in row 1"),
        (["a", "b", "a "], "spaces or case: 'a' in row 0 and 'a ' in row 2"),
        (pd.Categorical(["Yes", "yes"]), "spaces or case"),
        ([], "empty"),
    ],
)
def test_unusable_values_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        received(values)


@pytest.mark.parametrize("odd", ["1,5", "12 ", ".", "1 234", "5%", "$3", "NA"])
@pytest.mark.parametrize("dtype", [object, "str", "category"])
@pytest.mark.parametrize("use", [["x"], "~ x", "~ np.log(x)"])
def test_numbers_read_as_text_never_become_labels(odd, dtype, use):
    table = pd.DataFrame({"x": pd.Series(["1", "2", odd, "4"], dtype=dtype)})
    with pytest.raises(InputError) as error:
        bound(table, X=use)
    assert "column 'x'" in str(error.value) and f"{odd!r} in row 2" in str(error.value)


def test_c_declares_that_digits_are_labels():
    dataset = bound({"x": ["1", "2", "3+"], "k": [1, 2, 1]}, X="~ C(x) + C(k)")
    assert dataset.columns["X"] == ("Intercept", "C(x)[T.2]", "C(x)[T.3+]", "C(k)[T.2]")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"X": "~ gg"}, "no column 'gg'. Did you mean 'g'.*'âge"),
        ({"X": ["y", "g"]}, "use a formula"),
        ({"X": ["y", "y"]}, "duplicate"),
        ({"X": "y ~ g"}, 'y="y", X="~ g"'),
        ({"X": "~ y +* ("}, "Cannot read the formula"),
        ({"X": "~ nothing(y)"}, "Cannot evaluate"),
        ({"X": "~ C(g, levels=['a', 'b'])"}, "not levels.*'c'"),
        ({"X": pd.Series(range(4), index=[3, 2, 1, 0]), "y": "y"}, "indexes .* disagree"),
        ({"y": "y", "freq_weights": pd.Series(1, index=list("wxyz"))}, "indexes .* disagree"),
        ({"X": {"a": shared(np.ones(2))}}, "whole argument"),
    ],
)
def test_faulty_keywords_name_the_cause(keywords, message):
    with pytest.raises(InputError, match=message):
        bound(pd.DataFrame(TABLE), **keywords)


def test_faulty_tables_name_the_cause():
    with pytest.raises(InputError, match="empty"):
        bound(pd.DataFrame(TABLE).iloc[:0], X="~ g")
    with pytest.raises(InputError, match="duplicate column names: 'a'"):
        bound(pd.DataFrame([[1, 2]], columns=["a", "a"]), y="a")
    with pytest.raises(InputError, match="no table was given"):
        bound(X=["a", "b"])


def test_formulas_take_awkward_names_and_narrow_integers():
    table = {"a.b": np.array([100, 120], np.int8), "scale": [1.0, 2.0], "in": [3.0, 4.0]}
    matrix = bound(table, X="~ 0 + I(`a.b`**3) + scale + `in`").arguments["X"]
    assert_array_equal(matrix, [[1e6, 1, 3], [1728000, 2, 4]])
    assert_array_equal(bound(table, y="scale", X="~ 1").arguments["X"], [[1], [1]])


def test_dropping_is_joint_and_leaves_no_empty_dummy():
    g = pd.Categorical(["a", "b", "c", "c", None], ["unused", "a", "b", "c"])
    table = pd.DataFrame({"y": [1, NAN, np.inf, 4, 5], "x": [1.0, 9, 2, 3, 9], "g": g, "z": NAN})
    dataset = bound(table, y="y", X="~ g + center(x)", k=shared([NAN]), missing="drop")
    assert_array_equal(dataset.kept, [0, 2, 3])
    assert_array_equal(dataset.arguments["X"], [[1, 0, -1], [1, 1, 0], [1, 1, 1]])
    with pytest.raises(InputError, match=r"1 infinite value \(row 2,"):
        require_finite(dataset)


def test_unequal_rows_matter_only_when_there_are_rows_to_drop():
    assert bound(a=[1.0, 2.0], b=[1.0], missing="drop").kept is None
    with pytest.raises(InputError, match="cannot line up"):
        bound(a=[1.0, NAN], b=[1.0], missing="drop")
    with pytest.raises(InputError, match="Every row"):
        bound(a=[NAN], missing="drop")


def test_kept_gaps_are_nan_in_just_the_columns_they_reach():
    table = {"x": [1.0, NAN, 7.0, 3.0], "g": ["a", "b", None, "a"]}
    matrix = bound(table, X="~ center(x) + g", missing="keep").arguments["X"]
    assert_array_equal(
        matrix, [[1, -1, 0], [1, NAN, 1], [1, 5, NAN], [1, 1, 0]]
    )  # complete rows have mean 2


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("z", r"Column 'z' of argument 'X' has 2 missing values \(rows 0, 2,"),
        (["x", "z"], r"Column 'z' of argument 'X' has 2 missing values \(rows 0, 2,"),
        ("~ g", r"column 'g' has 1 missing value \(row 1,"),
        ("~ np.log(x)", r"'np.log\(x\)' of argument 'X' has 1 NaN value \(row 1,"),
        (jnp.array([[1, 1], [NAN, 1]]), r"Argument 'X' has 1 missing value \(row 1,"),
        ({"a": np.r_[np.zeros(2**20), np.inf]}, r"X\['a'\] has 1 infinite value \(row 1048576,"),
        (NAN, "Argument 'X' has 1 missing"),
    ],
)
def test_nonfinite_values_are_named(use, message):
    table = pl.DataFrame({"x": [1.0, -1.0, 2.0], "z": [None, 1, None], "g": ["a", None, "b"]})
    with pytest.raises(InputError, match=message):
        require_finite(bound(table, X=use))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"sampling_weights": [1, -1]}, r"negative \(row 1"),
        ({"sampling_weights": [None, 1]}, r"missing \(row 0"),
        ({"sampling_weights": [1, np.inf]}, "infinite"),
        ({"sampling_weights": [[1], [1]]}, "one value per row"),
        ({"freq_weights": [1, 0.5]}, "use sampling_weights"),
        ({"freq_weights": [0, 0]}, "All weights are zero"),
        ({"freq_weights": [1, 1], "sampling_weights": [1, 1]}, "not both"),
    ],
)
def test_faulty_weights_are_refused(weights, message):
    with pytest.raises(InputError, match=message):
        bound(y=[1.0, 2.0], **weights)


def test_a_missing_weight_drops_its_row():
    dataset = bound({"y": [1, 2, 3], "w": [2, None, 0]}, y="y", freq_weights="w", missing="drop")
    assert_array_equal(dataset.weights, np.array([2.0, 0.0]), strict=True)
    assert dataset.weight_kind == "frequency" and list(dataset.arguments["y"]) == [1, 3]


def test_new_data_goes_through_the_fitted_formulas_and_codes():
    fitted = bound(TABLE, X="~ g + center(y)", group="g")
    request = Request({"X": True, "group": True}, {})
    new = bind(Reader({"y": [4.0], "g": ["c"]}), request, fitted)
    assert_array_equal(new.arguments["X"], [[1, 0, 1, 0.25]])
    assert_array_equal(new.arguments["group"], [2])
    for name in request.arguments:
        with pytest.raises(InputError, match="'d'"):
            bind(Reader({"y": [4.0], "g": ["d"]}), Request({name: True}, {}), fitted)


def test_plain_arrays_import_no_table_library():
    code = (
        "import sys, numpy, mlejax;"
        "model = mlejax.model(m=0.0)(lambda m, x, y: -((y - m * x) ** 2));"
        "model.fit({'y': [1.0, 2.0]}, x=numpy.ones(2));"
        "print({'pandas', 'polars', 'pyarrow', 'formulaic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
