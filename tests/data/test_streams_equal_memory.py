"""A stream gives what the same rows give in memory, or is refused."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle

RNG = np.random.default_rng(0)
CODE = np.repeat([0, 1, 2], 100)
Y = CODE + RNG.normal(size=300)
MEANS = Y.reshape(3, -1).mean(1)
GRADES = ["low", "mid", "high"]


@mle.model(mu=0.0)
def normal(mu, y):
    return norm.logpdf(y, mu)


@mle.model(mean=np.zeros(3))
def by_grade(mean, grade, y):
    return norm.logpdf(y, mean[grade])


@mle.model(beta=mle.coefficients("X"))
def regression(beta, X, y):
    return norm.logpdf(y, X @ beta)


def files_listing(folder, lists, ordered):
    """File k has the rows of grade k, and the categories in `lists[k]`."""
    for k, known in enumerate(lists):
        grade = pd.Categorical([GRADES[k]] * 100, [GRADES[i] for i in known], ordered)
        pd.DataFrame({"grade": grade, "y": Y[k == CODE]}).to_parquet(folder / f"{k}.parquet")
    return mle.stream(folder)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("lists", [([0], [1], [0, 1, 2]), ([0, 1], [1], [1, 2])])
def test_categories_keep_their_order_across_files(lists, ordered, tmp_path):
    data = files_listing(tmp_path, lists, ordered)
    assert_allclose(by_grade.fit(data).params["mean"], MEANS)
    assert_allclose(regression.fit(data, X="~ 0 + grade").params["beta"], MEANS)


@pytest.mark.parametrize("lists", [([0], [1], [2]), ([0, 1], [1, 0], [0, 1, 2])])
def test_an_order_that_the_files_leave_open_is_refused(lists, tmp_path):
    with pytest.raises(mle.InputError, match="categories of column 'grade'"):
        by_grade.fit(files_listing(tmp_path, lists, True))


@pytest.mark.parametrize(
    ("dtype", "order"), [(pl.Categorical, [2, 0, 1]), (pl.Enum(GRADES), [0, 1, 2])]
)
def test_a_polars_file_has_the_codes_of_its_frame(dtype, order, tmp_path):
    frame = pl.DataFrame({"grade": pl.Series(np.array(GRADES)[CODE], dtype=dtype), "y": Y})
    frame.write_parquet(tmp_path / "grades.parquet", row_group_size=70)
    for data in frame, mle.stream(tmp_path):
        assert_allclose(by_grade.fit(data).params["mean"], MEANS[order])


def test_every_file_of_a_folder_counts_once(tmp_path):
    for k, name in enumerate(["a.parquet", "b.parquet.gzip", "c.PARQUET"]):
        pd.DataFrame({"y": Y[k == CODE]}).to_parquet(tmp_path / name)
    (tmp_path / "README.md").write_text("Three parts.")
    for source in (
        tmp_path,
        [tmp_path, tmp_path / "a.parquet"],
        [tmp_path / "[ab].*", tmp_path / "[bc].*"],
    ):
        fit = normal.fit(mle.stream(source))
        assert (fit.nobs, fit.params["mu"]) == (300, pytest.approx(Y.mean()))
    (tmp_path / "d.csv").write_text("y\n1\n")
    with pytest.raises(mle.InputError, match=r"d\.csv"):
        normal.fit(mle.stream(tmp_path))


@pytest.mark.parametrize("first", [np.int8, np.float32, bool])
def test_later_chunks_may_need_a_wider_type(first):
    parts = [{"y": np.ones(100, first)}, {"y": Y[:100]}, {"y": np.full(100, 1000)}]
    expected = np.concatenate([part["y"] for part in parts]).mean()
    assert normal.fit(mle.stream(lambda: parts)).params["mu"] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("term", ["x - x.iloc[0]", "x - x[0]", "x / x.size", "x / (x @ x)"])
def test_a_formula_that_reaches_other_rows_is_refused(term):
    with pytest.raises(mle.InputError, match="may depend on other rows"):
        regression.fit(mle.stream(lambda: [{"x": Y, "y": Y}]), X=f"~ I({term})")


def test_clusters_are_not_read_from_files_that_have_changed(tmp_path):
    table = pd.DataFrame({"y": Y, "firm": np.arange(300) % 30})
    table.to_parquet(tmp_path / "a.parquet")
    fit = normal.fit(mle.stream(tmp_path))
    table.assign(y=2 * Y).to_parquet(tmp_path / "a.parquet")
    for changes in {"cov": mle.cluster("firm")}, {"y": "firm"}:
        with pytest.raises(mle.InputError, match="differs between passes"):
            fit.refit(**changes)


def test_margins_know_the_dummies_and_levels_of_the_whole_stream():
    table = pd.DataFrame({"d": np.arange(300) % 2, "grade": np.array(GRADES)[CODE], "y": Y})
    fits = (
        regression.fit(data, X="~ d + grade")
        for data in (table, mle.stream(lambda: (table[i : i + 100] for i in (0, 100, 200))))
    )
    ours, theirs = (fit.margins(lambda beta, X: (X @ beta) ** 2, table[1:2]) for fit in fits)
    assert ours.names == theirs.names == ("d", "grade: low vs high", "grade: mid vs high")
    assert_allclose(ours.value, theirs.value)
