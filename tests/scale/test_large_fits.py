"""Fits with enough rows to be steered by a subsample must give the plain answer."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scale_models import (
    assert_answer,
    logit,
    logit_answer,
    logit_data,
    normal,
    normal_answer,
    poisson,
)

import mlejax as mle

ROWS, COLUMNS = 300_001, 16


@pytest.fixture(scope="module")
def data():
    return logit_data(ROWS, COLUMNS)


@pytest.fixture(scope="module")
def answer(data):
    return logit_answer(*data)


def test_large_logit_is_steered_and_exact(data, answer, capsys):
    fit = logit.fit(X=data[0], y=data[1], verbose=True)
    assert_answer(fit, *answer)
    assert fit.path.name == "predictors"
    assert fit.nobs == ROWS
    log = capsys.readouterr().out
    assert "(gradient)" in log
    assert log.count("(newton)") <= 2


def test_coefficient_fixed_at_zero_drops_its_column(data):
    fit = logit.fit(X=data[0], y=data[1], fix={"beta[15]": 0.0})
    beta, se, _ = logit_answer(data[0][:, :-1], data[1])
    assert_allclose(fit.params["beta"], [*beta, 0], atol=1e-7)
    assert_allclose(fit.se["beta"], [*se, 0], rtol=1e-5)


def test_rows_sorted_by_outcome(data, answer):
    X, y = data
    order = np.lexsort((X[:, 1], y))
    assert_answer(logit.fit(X=X[order], y=y[order]), *answer)


def test_column_that_is_nonzero_in_a_handful_of_rows(data):
    X, y = data[0].copy(), data[1]
    X[:, -1] = 0
    X[[*np.flatnonzero(y)[1000:1004], *np.flatnonzero(y == 0)[-3:]], -1] = 1
    assert_answer(logit.fit(X=X, y=y), *logit_answer(X, y))


def test_separation_in_a_rare_category(data):
    X, y = data[0].copy(), data[1]
    X[:, -1] = 0
    X[np.flatnonzero(y)[5000:5006], -1] = 1
    with pytest.warns(mle.FitWarning):
        fit = logit.fit(X=X, y=y)
    assert [(p.kind, p.params) for p in fit.problems] == [("diverging", ("beta[15]",))]
    others = X[:, -1] == 0
    beta, se, _ = logit_answer(X[others, :-1], y[others])
    assert_allclose(fit.params["beta"][:-1], beta, atol=1e-6)
    assert_allclose(fit.se["beta"], [*se, np.nan], rtol=1e-5)


def test_frequency_weights(data):
    weights = np.random.default_rng(1).integers(0, 4, ROWS)
    fit = logit.fit(X=data[0], y=data[1], freq_weights=weights)
    assert_answer(fit, *logit_answer(*data, weights))
    assert fit.nobs == weights.sum()


def test_sampling_weights_and_robust_errors(data):
    X, y = data
    weights = np.random.default_rng(1).lognormal(size=ROWS)
    assert_answer(logit.fit(X=X, y=y, sampling_weights=weights), *logit_answer(X, y, weights, True))
    assert_answer(logit.fit(X=X, y=y, cov="robust"), *logit_answer(X, y, robust=True))


@pytest.mark.parametrize("storage", ["fortran", "strided", "pandas", "memmap", "device"])
def test_storage_does_not_change_the_answer(storage, data, answer, tmp_path):
    X, y = data
    if storage == "memmap":
        np.save(tmp_path / "X.npy", X)
    stored = {
        "fortran": lambda: np.asfortranarray(X),
        "strided": lambda: np.repeat(X, 2, axis=1)[:, ::2],
        "pandas": lambda: pd.DataFrame(X).add_prefix("x"),
        "memmap": lambda: np.load(tmp_path / "X.npy", mmap_mode="r"),
        "device": lambda: jnp.asarray(X),
    }[storage]()
    assert_answer(logit.fit(X=stored, y=y), *answer)


def test_narrow_types_are_computed_in_float64(data):
    X, y = data[0].astype(np.float32), data[1]
    assert_answer(logit.fit(X=X, y=y.astype(np.int8)), *logit_answer(X, y))


@pytest.mark.parametrize(("column", "row"), [("x3", 212_345), ("y", ROWS - 1)])
def test_hidden_nan_is_named_by_column_and_row(data, column, row):
    table = pd.DataFrame(data[0]).add_prefix("x").assign(y=data[1])
    table.loc[row, column] = np.nan
    with pytest.raises(mle.InputError, match=rf"(?s){column}.*({row}|{row:,})"):
        logit.fit(table, X=list(table.columns[:-1]))


def test_nan_that_the_function_would_swallow_is_refused():
    @mle.model(p=mle.bounded(0, 1))
    def positive_share(p, y):
        return jnp.where(y > 0, jnp.log(p), jnp.log1p(-p))

    y = np.random.default_rng(0).normal(size=1_200_000)
    y[777_777] = np.nan
    with pytest.raises(mle.InputError, match=r"777,?777"):
        positive_share.fit(y=y)


def test_scalars_alone():
    y = np.random.default_rng(0).normal(50, 3, 1_000_003)
    fit = normal.fit(y=y)
    assert_answer(fit, *normal_answer(y))
    assert fit.path.name == "scalars"


def least_squares(X, y):
    """The estimates and errors of a normal regression: the coefficients, then sigma."""
    inverse = np.linalg.inv(X.T @ X)
    beta = inverse @ (X.T @ y)
    sigma = np.sqrt(np.mean((y - X @ beta) ** 2))
    return np.r_[beta, sigma], sigma * np.sqrt(np.r_[np.diag(inverse), 0.5 / len(y)])


def test_slices_of_one_vector_and_a_group_lookup(data):
    @mle.model(theta=np.r_[np.zeros(12), 1.0])
    def grouped(theta, X, group, y):
        return norm.logpdf(y, X @ theta[:7] + theta[7:12][group], theta[12])

    rng = np.random.default_rng(2)
    X, group = data[0][:, 1:8], np.sort(rng.choice(5, ROWS, p=[0.5, 0.3, 0.1, 0.09997, 3e-5]))
    y = X.sum(1) + group + rng.normal(0, 2, ROWS)
    fit = grouped.fit(X=X, group=group, y=y)
    assert_answer(fit, *least_squares(np.c_[X, np.eye(5)[group]], y))
    assert fit.path.name == "predictors"


def test_two_predictors_and_a_scalar(data):
    @mle.model(a=mle.coefficients("X"), b=mle.coefficients("Z"), sigma=mle.positive())
    def two_part(a, b, sigma, X, Z, bought, amount):
        eta = X @ a
        spent = jnp.where(bought > 0, norm.logpdf(amount, Z @ b, sigma), 0.0)
        return bought * eta - jax.nn.softplus(eta) + spent

    X, bought = data
    Z = X[:, :3].copy()
    amount = bought * np.random.default_rng(3).normal(Z @ [5.0, 1.0, -1.0], 2)
    fit = two_part.fit(X=X, Z=Z, bought=bought, amount=amount)
    parts = logit_answer(X, bought), least_squares(Z[bought > 0], amount[bought > 0])
    assert_answer(fit, *map(np.concatenate, zip(*parts, strict=False)))
    assert fit.path.name == "predictors"


def test_path_names_the_operation_and_line_that_mix_rows():
    @mle.model(mu=0.0)
    def running(mu, y):
        return norm.logpdf(y, jnp.cumsum(mu + 0 * y) / len(y))

    line = inspect.currentframe().f_lineno - 2
    path = running.fit(y=np.random.default_rng(0).normal(size=20_000)).path
    assert path.name == "general"
    assert "cumsum" in path.reason
    assert "test_large_fits.py" in path.reason
    assert str(line) in path.reason


def test_progress_bar_appears_only_when_wanted(data, capsys):
    logit.fit(X=data[0], y=data[1])
    assert capsys.readouterr().err == ""
    logit.fit(X=data[0], y=data[1], progress=True)
    assert "logit" in capsys.readouterr().err


@pytest.mark.parametrize("value", [150, 300, 450])
def test_a_row_of_high_leverage_that_the_sample_misses(value):
    X, _ = logit_data(400_000, 12)
    y = 1.0 * np.random.default_rng(1).poisson(np.exp(X[:, 1:6].sum(1) / 10 - 1))
    X[123_457, -1] = value

    fit = poisson.fit(X=X, y=y)

    rate = np.exp(X @ fit.params["beta"])
    cov = np.linalg.inv((X.T * rate) @ X)
    assert_answer(fit, fit.params["beta"] + cov @ ((y - rate) @ X), np.sqrt(np.diag(cov)))
