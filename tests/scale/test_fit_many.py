"""`fit_many` against closed forms, and against `fit` on each dataset."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.scipy.stats import nbinom, norm
from numpy.testing import assert_allclose, assert_array_equal
from scale_models import assert_answer, logit, logit_answer, logit_data, normal, normal_answer
from scipy.stats import chi2, poisson

import mlejax as mle

# Only a batch of more than 64 datasets goes to the compiled solver.
FEW, MANY = 9, 100
both_solvers = pytest.mark.parametrize("count", [FEW, MANY])


def stacked(count):
    return np.random.default_rng(0).normal(np.arange(count)[:, None] / 20, 2, (count, 30))


def ragged(count, most=16):
    rng = np.random.default_rng(0)
    return [rng.normal(i / 20, 2, rng.integers(6, most + 1)) for i in range(count)]


def assert_each(fits, answers):
    for fit, answer in zip(fits, answers, strict=True):
        assert_answer(fit, *answer)


@both_solvers
def test_stacked_arrays(count):
    y = stacked(count)
    fits = normal.fit_many(y=y)
    assert_each(fits, map(normal_answer, y))
    assert_array_equal(fits.keys, np.arange(count))
    assert_array_equal(fits.nobs, 30)
    assert fits.cov.shape == (count, 2, 2)
    assert_allclose(fits.cov @ fits.information, np.tile(np.eye(2), (count, 1, 1)), atol=1e-6)


@both_solvers
def test_lists_of_unequal_length(count):
    y = ragged(count)
    fits = normal.fit_many(y=y)
    assert_each(fits, map(normal_answer, y))
    assert_array_equal(fits.nobs, list(map(len, y)))


def test_long_table_in_any_order_with_one_huge_group():
    y = [*ragged(MANY), np.random.default_rng(1).normal(size=70_000)]
    keys = [f"part {i:03}" for i in range(len(y))]
    table = pd.DataFrame({"part": np.repeat(keys, list(map(len, y))), "y": np.concatenate(y)})
    fits = normal.fit_many(table.sample(frac=1, random_state=0), by="part")
    assert list(fits.keys) == keys
    assert_each(fits, map(normal_answer, y))


def test_long_polars_table_with_a_formula():
    polars = pytest.importorskip("polars")
    X, y = logit_data((FEW, 60), 3)
    columns = {"g": np.arange(FEW).repeat(60), "a": X[..., 1], "b": X[..., 2], "y": y}
    table = polars.DataFrame({name: column.ravel() for name, column in columns.items()})
    fits = logit.fit_many(table, by="g", X="~ a + b")
    assert fits.names[1:] == ("beta[a]", "beta[b]")
    assert_each(fits, map(logit_answer, X, y))


@both_solvers
def test_shared_design_and_shared_formula(count):
    X, y = logit_data((count, 60), 3)
    answers = [logit_answer(X[0], own) for own in y]
    assert_each(logit.fit_many(X=mle.shared(X[0]), y=y), answers)
    samples = pd.DataFrame({"a": X[0, :, 1], "b": X[0, :, 2]})
    assert_each(logit.fit_many(samples, X=mle.shared("~ a + b"), y=y), answers)


@both_solvers
def test_fix_per_dataset(count):
    y = ragged(count)
    mu = np.linspace(-1, 1, count)
    expected = [np.sqrt(np.mean((own - m) ** 2)) for own, m in zip(y, mu, strict=True)]
    fits = normal.fit_many(y=y, fix={"mu": mu})
    assert_array_equal(fits.params["mu"], mu)
    assert_array_equal(fits.se["mu"], 0)
    assert_allclose(fits.params["sigma"], expected, rtol=1e-5)
    assert_array_equal(fits.nparams, 1)
    first = normal.fit_many(y=y, fix={"mu": lambda y: y[0]})
    assert_allclose(first.params["mu"], [own[0] for own in y])


@both_solvers
def test_each_dataset_climbs_from_its_own_start(count):
    @mle.model(root=1.0)
    def squared(root, y):
        return norm.logpdf(y, root**2)

    y, signs = 9 + stacked(count), np.resize([1.0, -1.0, -1.0], count)
    fits = squared.fit_many(y=y, start={"root": 2 * signs})
    assert_allclose(fits.params["root"], signs * np.sqrt(y.mean(1)), rtol=1e-6)
    again = squared.fit_many(y=y, start=fits)
    assert_allclose(again.params["root"], fits.params["root"], rtol=1e-6)
    assert again.iterations.max() <= 2  # a step aside and back tests the curvature
    chosen = squared.fit_many(y=y, start={"root": lambda y: np.sign(y[0] - y[1])})
    assert_array_equal(np.sign(chosen.params["root"]), np.sign(y[:, 0] - y[:, 1]))


@both_solvers
@pytest.mark.parametrize("make", [stacked, ragged])
def test_frequency_weights(count, make):
    y = make(count)
    weights = [np.resize([2, 0, 1, 3, i % 4], len(own)) for i, own in enumerate(y)]
    fits = normal.fit_many(y=y, freq_weights=weights if make is ragged else np.array(weights))
    assert_each(fits, map(normal_answer, y, weights))
    assert_array_equal(fits.nobs, list(map(sum, weights)))


@both_solvers
def test_robust_errors_with_ragged_sampling_weights(count):
    X, y = logit_data((count, 64), 2)
    weights = np.random.default_rng(1).uniform(1, 3, y.shape)
    X, y, weights = ([own[: 50 + i % 15] for i, own in enumerate(a)] for a in (X, y, weights))
    fits = logit.fit_many(X=X, y=y, sampling_weights=weights)
    assert_each(fits, map(logit_answer, X, y, weights, [True] * count))


@both_solvers
@pytest.mark.parametrize("make", [stacked, ragged])
def test_missing_rows_are_dropped(count, make):
    y = make(count)
    for i in range(0, count, 2):
        y[i][[0, i % 5]] = np.nan
    fits = normal.fit_many(y=y, missing="drop")
    complete = [own[~np.isnan(own)] for own in y]
    assert_each(fits, map(normal_answer, complete))
    assert_array_equal(fits.nobs, list(map(len, complete)))


@both_solvers
def test_bad_datasets_get_a_status_and_disturb_no_other(count):
    X, y = map(list, logit_data((count, 64), 2))
    X[1], y[1] = X[1][:0], y[1][:0]
    X[3][7, 1] = np.nan
    y[4] = 1.0 * (X[4][:, 1] > 0)
    X[6][:, 1] = 2
    expected = {1: "bad_data", 3: "bad_data", 4: "diverging", 6: "unidentified"}
    with pytest.warns(mle.FitWarning, match=f"4 of {count}") as caught:
        fits = logit.fit_many(X=X, y=y)
    assert len(caught) == 1
    assert list(fits.status) == [expected.get(i, "ok") for i in range(count)]
    for i in set(range(count)) - set(expected):
        assert_answer(fits[i], *logit_answer(X[i], y[i]))
    assert "no rows" in fits[1].problems[0].message
    assert "row 7" in fits[3].problems[0].message
    assert np.isnan(fits.params["beta"][[1, 3]]).all()
    assert np.isnan(fits.se["beta"][list(expected)]).all()
    assert list(fits.to_frame()["status"]) == list(fits.status)
    assert "2 bad_data" in str(fits.summary())


@both_solvers
def test_diagnoses_are_those_of_single_fits(count):
    @mle.model(mu=0.0, spread=mle.bounded(0, np.inf, 1.0))
    def overdispersed(mu, spread, y):
        return norm.logpdf(y, mu, jnp.sqrt(4 + spread))

    y = stacked(count)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mle.FitWarning)
        fits = overdispersed.fit_many(y=y)
        singles = [overdispersed.fit(y=own, starts=1) for own in y[:FEW]]
    assert list(fits.status) == list(np.where(y.var(1) > 4, "ok", "boundary"))
    assert_allclose(fits.params["spread"], np.maximum(y.var(1) - 4, 0), atol=1e-5)
    for one, single in zip(fits, singles, strict=False):
        assert [(p.kind, p.params) for p in one.problems] == [
            (p.kind, p.params) for p in single.problems
        ]
        assert_allclose(one.to_frame(), single.to_frame(), rtol=1e-4, atol=1e-5)
        assert_allclose(one.aic, single.aic)


def test_likelihood_ratio_across_batches():
    y = stacked(MANY)
    test = mle.lr_test(normal.fit_many(y=y, fix={"mu": 0.0}), normal.fit_many(y=y))
    statistic = 30 * np.log((y**2).mean(1) / y.var(1))
    assert_allclose(test.statistic, statistic, atol=1e-8)
    assert_allclose(test.pvalue, chi2.sf(statistic, 1), rtol=1e-5)


@pytest.mark.parametrize("solver", ["bhhh", "lbfgs", optax.adam(0.1)], ids=lambda s: str(s)[:5])
def test_other_solvers(solver):
    y = ragged(FEW)
    assert_each(
        normal.fit_many(y=y, solver=solver, devices=jax.devices()[0]), map(normal_answer, y)
    )


def test_fifty_parameters():
    X, y = logit_data((66, 400), 50)
    fits = logit.fit_many(X=X, y=y)
    assert fits.converged.all()
    for i in (0, 31, 65):
        assert_answer(fits[i], *logit_answer(X[i], y[i]))


def test_several_starts_raise_no_numpy_warning_in_the_worker_threads():
    y = [np.ones(6), *ragged(3)]
    with pytest.warns(mle.FitWarning, match="1 unbounded"):
        fits = normal.fit_many(y=y, starts=3)
    assert_each(list(fits)[1:], map(normal_answer, y[1:]))


def test_a_result_does_not_depend_on_its_neighbours():
    """Slow fits are set aside and resumed, at a moment that depends on the others."""
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(0, 3, (3000, 1)), rng.lognormal(0, 1.5, (3000, 1)), (3000, 31))
    order = rng.permutation(len(y))
    fits, shuffled = normal.fit_many(y=y), normal.fit_many(y=y[order])
    assert np.ptp(fits.iterations) > 5
    assert_allclose(fits.params["sigma"], y.std(1), rtol=1e-6)
    assert_allclose(fits.se["mu"], y.std(1) / np.sqrt(31), rtol=1e-5)
    assert_array_equal(shuffled.iterations, fits.iterations[order])
    assert_allclose(shuffled.cov, fits.cov[order], rtol=1e-10, atol=1e-20)


def test_a_dispersion_that_runs_into_rounding_is_on_its_bound():
    """SciPy's form of the density loses all its digits as the dispersion nears zero."""

    @mle.model(mean=mle.positive(10.0), alpha=mle.positive())
    def counts(mean, alpha, y):
        return nbinom.logpmf(y, 1 / alpha, 1 / (1 + alpha * mean))

    rng = np.random.default_rng(0)
    y = 1.0 * rng.poisson(rng.uniform(5, 500, (4000, 1)), (4000, 24))
    excess = y.var(1) / y.mean(1) - 1  # the sign of the score at the Poisson fit
    y, excess = y[abs(excess) > 0.01], excess[abs(excess) > 0.01]
    with pytest.warns(mle.FitWarning):
        fits = counts.fit_many(y=y)
    assert_array_equal(fits.status, np.where(excess > 0, "ok", "boundary"))
    limit = poisson.logpmf(y, y.mean(1, keepdims=True)).sum(1)
    assert_allclose(fits.loglik[excess < 0], limit[excess < 0], atol=1e-3, rtol=0)


def test_a_shared_table_that_is_read_where_the_parameter_says():
    @mle.model(rate=mle.positive(0.5))
    def waits(rate, logs, t):
        at = jnp.clip(rate * t * 8, 0, 63).astype(int)
        return jnp.log(rate) - rate * t + logs[at] - jnp.log(1.0 + at)

    t = np.random.default_rng(0).exponential(2, (MANY, 23))
    fits = waits.fit_many(t=t, logs=mle.shared(np.log1p(np.arange(64.0))))  # which cancels
    assert_allclose(fits.params["rate"], 1 / t.mean(1), rtol=1e-6)
    assert_allclose(fits.se["rate"], 1 / t.mean(1) / np.sqrt(23), rtol=1e-5)


def test_separated_datasets_count_the_rank_of_their_design():
    rng = np.random.default_rng(0)
    X = [np.c_[np.ones(n), rng.integers(1, 4, (n, 2))] for n in rng.integers(1, 8, MANY)]
    y = [1.0 * (rng.random(len(own)) < 0.4) for own in X]
    with pytest.warns(mle.FitWarning):
        fits = logit.fit_many(X=X, y=y)
    assert (fits.status == "diverging").sum() > 50
    assert_array_equal(fits.nparams, list(map(np.linalg.matrix_rank, X)))


def test_a_level_maximum_exactly_on_a_bound_is_not_regular():
    spread = mle.model(tau=mle.positive())(lambda tau, y: norm.logpdf(y, 0, jnp.sqrt(1 + tau**2)))
    y = np.random.default_rng(0).normal(0, 0.9, (300, 5))
    with pytest.warns(mle.FitWarning):
        fits = spread.fit_many(y=y)
    assert_array_equal(fits.converged, (y**2).mean(1) > 1)
