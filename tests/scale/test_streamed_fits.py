"""A streamed fit is the fit on all of the rows, however the source cuts them up."""

from itertools import count, pairwise

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scale_models import assert_answer, logit, logit_answer, logit_data, normal, normal_answer

import mlejax as mle
from mlejax.data import streamed

ROWS = 20_000
FORMULA = "~ a + b"


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    """Make a small stream span several chunks and overflow the sample kept in memory."""
    monkeypatch.setattr(streamed, "_MOST_ROWS", 4096)
    monkeypatch.setattr(streamed, "_SAMPLE_BYTES", 2**18)


@pytest.fixture(scope="module")
def table():
    X, y = logit_data(ROWS, 3)
    rng = np.random.default_rng(1)
    columns = {"a": X[:, 1], "b": X[:, 2], "y": y, "w": rng.integers(0, 4, ROWS)}
    return pd.DataFrame(columns).sort_values("y", ignore_index=True)


def design(table):
    return np.c_[np.ones(len(table)), table[["a", "b"]]], table["y"].to_numpy()


def pieces(table, edges=(7000, 7001, 15_000)):
    return mle.stream(lambda: (table[i:j] for i, j in pairwise([0, *edges, len(table)])))


def parquet(table, folder):
    pytest.importorskip("pyarrow")
    for number, first in enumerate(range(0, len(table), 8000)):
        table[first : first + 8000].to_parquet(folder / f"part-{number}.parquet")
    return folder


def test_parquet_with_a_level_that_appears_late(table, tmp_path):
    late = (np.arange(ROWS) >= 9000) & (np.arange(ROWS) % 3 == 0)
    table = table.assign(kind=np.where(late, "rare", "common"))
    fit = logit.fit(mle.stream(parquet(table, tmp_path)), X="~ a + b + kind")
    X, y = design(table)
    order = [fit.names.index(f"beta[{n}]") for n in ("Intercept", "a", "b", "kind[T.rare]")]
    beta, se, loglik = logit_answer(np.c_[X, late], y)
    assert_answer(fit, beta[np.argsort(order)], se[np.argsort(order)], loglik)
    assert fit.nobs == ROWS


@pytest.mark.parametrize("edges", [(), (1, 1, 4), (3, 8192), range(1000, ROWS, 1000)], ids=str)
def test_any_chunking_gives_the_same_fit(table, edges):
    fit = logit.fit(pieces(table.assign(one=1.0), edges), X=["one", "a", "b"])
    assert_answer(fit, *logit_answer(*design(table)))
    assert fit.nobs == ROWS


def test_stored_types_may_change_between_chunks(table):
    y = table["a"].to_numpy()
    parts = [y[:9000].astype(np.float32), y[9000:]]
    fit = normal.fit(mle.stream(lambda: ({"y": part} for part in parts)))
    assert_answer(fit, *normal_answer(np.concatenate(parts)))


def test_weights_and_robust_errors(table):
    weights = table["w"].to_numpy()
    repeated = logit.fit(pieces(table), X=FORMULA, freq_weights="w")
    assert_answer(repeated, *logit_answer(*design(table), weights))
    assert repeated.nobs == weights.sum()
    sampled = logit.fit(pieces(table), X=FORMULA, sampling_weights="w")
    assert_answer(sampled, *logit_answer(*design(table), weights, robust=True))


def test_missing_values_are_named_or_dropped(table):
    table = table.copy()
    table.loc[[7000, 16_001], "a"] = np.nan
    with pytest.raises(mle.InputError, match=r"'a'.*row 7,?000"):
        logit.fit(pieces(table), X=FORMULA)
    fit = logit.fit(pieces(table), X=FORMULA, missing="drop")
    assert_answer(fit, *logit_answer(*design(table.dropna())))
    assert fit.nobs == ROWS - 2


def test_a_late_stray_index_is_named_by_its_row_in_the_stream(table):
    @mle.model(effect=np.zeros(4))
    def means(effect, w, a, scale):
        return norm.logpdf(a, effect[w], scale[w])

    scale = mle.shared(np.arange(1.0, 5.0))
    fit = means.fit(pieces(table), scale=scale)
    groups = table.groupby("w")["a"]
    assert_answer(fit, groups.mean().to_numpy(), scale.value / np.sqrt(groups.size().to_numpy()))
    table = table.copy()
    table.loc[5, "a"], table.loc[17_777, "w"] = np.nan, 4
    with pytest.raises(mle.InputError, match=r"out of range.*row 17,?777"):
        means.fit(pieces(table), scale=scale, missing="drop")


def test_constraint_term_counts_once_and_mask_is_supplied(table):
    @mle.model(mu=0.0)
    def constrained(mu, a, mask):
        return jnp.where(mask, norm.logpdf(a, mu), 0.0), norm.logpdf(mu, 1.0, 0.01)

    precision = ROWS + 1e4
    fit = constrained.fit(pieces(table))
    assert_answer(fit, (table["a"].sum() + 1e4) / precision, precision**-0.5)


MIXING = {
    "mean": lambda mu, a, b: norm.logpdf(a - a.mean(), mu),
    "length": lambda mu, a, b: norm.logpdf(a, mu) / len(a),
    "lag": lambda mu, a, b: norm.logpdf(a, mu * jnp.roll(a, 1)),
    "total of another column": lambda mu, a, b: (norm.logpdf(a, mu), -mu * b.sum() ** 2),
    "greatest of another column": lambda mu, a, b: norm.logpdf(a, mu + b.max()),
    "greatest": lambda mu, a, b: norm.logpdf(a, mu + a.max()),
}


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("declared", [False, True])
def test_functions_that_mix_rows_are_refused(table, name, declared):
    with pytest.raises(mle.InputError, match="stream"):
        mle.model(mu=0.0)(MIXING[name]).fit(pieces(table, (2,)), independent_rows=declared)


def test_rows_declared_independent_are_traced_a_fixed_number_of_times(table):
    traces = count()

    @mle.model(mu=0.0, sigma=mle.positive())
    def reversed_twice(mu, sigma, a):
        next(traces)
        return norm.logpdf(a[::-1], mu, sigma)[::-1]

    source = pieces(table, np.arange(1, 20) ** 3)
    fit = reversed_twice.fit(source, independent_rows=True, freq_weights="w", starts=1)
    assert_answer(fit, *normal_answer(table["a"].to_numpy(), table["w"].to_numpy()))
    assert fit.path.name == "general"
    assert next(traces) < 15


def test_truncated_file_and_changed_schema_are_named(table, tmp_path):
    last = parquet(table, tmp_path) / "part-2.parquet"
    table[:100].drop(columns="b").to_parquet(last)
    with pytest.raises(mle.InputError, match=r"(?s)part-2.*schema"):
        logit.fit(mle.stream(tmp_path), X=FORMULA)
    last.write_bytes(last.read_bytes()[:-100])
    with pytest.raises(mle.InputError, match=r"part-2.*truncated"):
        logit.fit(mle.stream(tmp_path), X=FORMULA)


def test_source_that_differs_between_passes_is_refused(table):
    passes = count()
    source = mle.stream(lambda: [table.assign(a=table["a"] + 1e-9 * next(passes))])
    with pytest.raises(mle.InputError, match="differs between passes"):
        logit.fit(source, X=FORMULA)


def test_separation_is_found_in_a_stream(table):
    table = table.assign(c=np.arange(ROWS) >= ROWS - 5)
    with pytest.warns(mle.FitWarning):
        fit = logit.fit(pieces(table), X="~ a + b + I(1.0 * c)")
    assert [problem.kind for problem in fit.problems] == ["diverging"]
    assert_allclose(fit.params["beta"][:3], logit_answer(*design(table[:-5]))[0], atol=1e-6)


def test_a_number_may_be_given_beside_a_stream(table):
    known = mle.model(mu=0.0)(lambda mu, a, sigma: norm.logpdf(a, mu, sigma))
    assert_answer(known.fit(pieces(table), sigma=2.0), table["a"].mean(), 2 / np.sqrt(ROWS))


def test_a_source_may_give_every_table_in_one_buffer():
    y, buffer = np.random.default_rng(0).normal(np.linspace(0, 1, 1000)), np.empty(100)

    def tables():
        for part in np.split(y, 10):
            buffer[:] = part
            yield {"y": buffer}

    assert_answer(normal.fit(mle.stream(tables)), *normal_answer(y))
