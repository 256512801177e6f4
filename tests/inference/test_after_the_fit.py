"""Tests, derived quantities, penalties, the bootstrap and comparisons, against mathematics."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from common_models import linear, logit, meta_analysis
from jax.scipy import stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats as scipy_stats

import mlejax as mle
from mlejax.infer.bootstrap import resampling_weights

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"age": RNG.integers(20, 70, 200), "job": RNG.choice(list("abc"), 200)})
TABLE["y"] = 0.1 * TABLE.age + (TABLE.job == "b") + RNG.normal(size=200)
WAITS = RNG.exponential(2.0, 60)


@mle.model(mean=mle.positive())
def waiting(mean, t):
    return -jnp.log(mean) - t / mean


@mle.model(mu=0.0)
def location(mu, y):
    return stats.norm.logpdf(y, mu)


@pytest.fixture(scope="module")
def fit():
    return linear.fit(TABLE, X="~ age + I(age**2) + job")


def test_margins_follow_the_formula(fit):
    effects = fit.margins(lambda beta, X: X @ beta)
    weights = np.zeros((3, 6))
    weights[0, 1:3], weights[1, 3], weights[2, 4] = (1, 2 * TABLE.age.mean()), 1, 1
    assert effects.names == ("age", "job: b vs a", "job: c vs a")
    assert_allclose(effects.value, weights[:, :5] @ fit.params["beta"], rtol=1e-8)
    assert_allclose(effects.cov, weights @ fit.cov @ weights.T, rtol=1e-7)
    at_thirty = fit.margins(lambda beta, X: X @ beta, columns="age", at={"age": 30})
    assert_allclose(at_thirty.value, fit.params["beta"][1:3] @ [1, 60], rtol=1e-8)
    assert "job: b vs a" in repr(effects)


def test_margins_of_an_array_are_in_its_columns():
    fit = linear.fit(X=np.column_stack([np.ones(200), TABLE.age]), y=TABLE.y)
    effects = fit.margins(lambda beta, X: X @ beta)
    assert effects.names == ("X[1]",)
    assert_allclose([effects.value[0], effects.se[0]], [fit.params["beta"][1], fit.se["beta"][1]])


def test_derive_takes_fitted_data_new_data_and_keywords(fit):
    fitted = fit.derive(lambda beta, X: X @ beta)
    new = fit.derive(lambda beta, X, times: times * X @ beta, TABLE[["age", "job"]][:1], times=2.0)
    assert_allclose([new.value, new.se], [2 * fitted.value[:1], 2 * fitted.se[:1]])
    assert_allclose(
        fit.derive(lambda beta, age: beta[1] * age).value, fit.params["beta"][1] * TABLE.age
    )
    with pytest.raises(mle.InputError, match="Did you mean 'beta'"):
        fit.derive(lambda betta: betta)


def test_wald_counts_only_independent_restrictions(fit):
    once = fit.wald_test(lambda beta: beta[3:])
    again = fit.wald_test(lambda beta: (beta[3], beta[4], beta[3] - beta[4]))
    assert again.df == once.df == 2
    assert_allclose(again.statistic, once.statistic)
    with pytest.raises(mle.InputError, match="contradict"):
        fit.wald_test(lambda beta: (beta[3], beta[3] - 1))


def test_three_tests_agree_for_many_normal_means():
    y = np.random.default_rng(1).normal(0.2, size=(5, 30))
    full, null = location.fit_many(y=y), location.fit_many(y=y, fix={"mu": 0.0})
    for test in full.wald_test(lambda mu: mu), null.score_test(), mle.lr_test(null, full):
        assert_allclose(test.statistic, 30 * y.mean(1) ** 2, rtol=1e-7)
    assert_allclose(null.score_test(cov="robust").statistic, y.sum(1) ** 2 / (y**2).sum(1))


def test_variance_on_its_bound_is_tested_with_the_mixture():
    full = meta_analysis.fit(effect=np.random.default_rng(1).normal(0, 1.5, 30), se=np.ones(30))
    test = mle.lr_test(full.refit(fix={"v": 0.0}), full)
    assert_allclose(test.pvalue, scipy_stats.chi2.sf(test.statistic, 1) / 2)
    inside = mle.lr_test(full.refit(fix={"v": 0.1}), full)
    assert_allclose(inside.pvalue, scipy_stats.chi2.sf(inside.statistic, 1))


def test_vuong():
    y = WAITS - 1
    differences = scipy_stats.expon.logpdf(WAITS, scale=WAITS.mean()) - scipy_stats.norm.logpdf(
        y, y.mean()
    )
    test = mle.vuong_test(waiting.fit(t=WAITS), location.fit(y=WAITS))
    assert_allclose(test.statistic, differences.mean() / differences.std() * 60**0.5)
    with pytest.raises(mle.InputError, match="same likelihood"):
        mle.vuong_test(waiting.fit(t=WAITS), waiting.fit(t=WAITS))


def test_ridge_penalty_is_in_errors_and_profiles_but_not_in_loglik():
    y, counts = WAITS, np.arange(60) % 3
    fit = location.fit(y=y, freq_weights=counts, penalty=lambda mu: -10 * mu**2)
    mu, error = counts @ y / 80, 80**-0.5
    assert_allclose([fit.params["mu"], fit.se["mu"], fit.penalty], [mu, error, -10 * mu**2])
    assert_allclose(fit.loglik, counts @ scipy_stats.norm.logpdf(y, mu))
    assert_allclose(fit.confint(method="profile")["mu"], fit.confint()["mu"])
    assert_allclose(fit.refit(cov="robust").se["mu"], np.sqrt(counts @ (y - mu) ** 2) / 80)
    weights = resampling_weights(60, counts * 1.0, "frequency", None, 0)(np.arange(8))
    assert_allclose(fit.bootstrap(8).params["mu"], weights @ y / 80)
    with pytest.raises(mle.InputError, match="penalised"):
        mle.lr_test(fit.refit(fix={"mu": 0.0}), fit)


def test_jeffreys_penalty_adds_a_half_to_each_count():
    model = mle.model(a=0.0)(lambda a, y: y * a - jnp.logaddexp(0, a))
    y = np.arange(10) < np.array([[0], [3]])
    fits = model.fit_many(y=y, penalty="jeffreys")
    share = (y.sum(1) + 0.5) / 11
    assert_allclose(fits.params["a"], scipy_stats.logistic.ppf(share), rtol=1e-6)
    assert_allclose(fits.penalty, np.log(10 * share * (1 - share)) / 2, rtol=1e-6)


def test_bootstrap_draws_are_weighted_means_and_bca_matches_scipy():
    fit = waiting.fit(t=WAITS)
    found = fit.bootstrap(400, seed=3)
    means = resampling_weights(60, None, None, None, 3)(np.arange(400)) @ WAITS / 60
    assert_allclose(found.params["mean"], means, rtol=1e-7)
    assert_allclose(found.confint()["mean"], np.quantile(means, [0.025, 0.975]), rtol=1e-7)
    earlier = type("Result", (), {"bootstrap_distribution": means})
    theirs = scipy_stats.bootstrap((WAITS,), np.mean, n_resamples=0, bootstrap_result=earlier)
    assert_allclose(found.confint(method="bca")["mean"], theirs.confidence_interval, rtol=1e-6)
    assert_array_equal(found.values, fit.bootstrap(400, seed=3).values)
    assert "Bootstrap of rows" in repr(found)


def test_penalised_regression_draws_are_the_weighted_fits():
    fit = linear.fit(TABLE, X="~ age + job", penalty=lambda beta, sigma: -beta @ beta - sigma)
    found, weights = fit.bootstrap(64), resampling_weights(200, None, None, None, 0)(np.arange(64))
    assert not found.failed
    for i in 0, 63:
        expected = fit.refit(freq_weights=weights[i]).to_frame().estimate
        assert_allclose(found.values[i], expected, rtol=1e-6)


def test_cluster_bootstrap_draws_whole_clusters():
    groups = np.arange(60) // 30
    fit = waiting.fit(t=WAITS, cov=mle.cluster(groups))
    possible = [WAITS[:30].mean(), WAITS.mean(), WAITS[30:].mean()]
    assert_allclose(np.unique(fit.bootstrap(400).values.round(6)), np.sort(possible), atol=1e-6)


def test_simulated_bootstrap_has_the_models_own_error():
    fit = waiting.fit(t=WAITS)
    found = fit.bootstrap(400, simulate=lambda rng, mean, t: {"t": rng.exponential(mean, len(t))})
    assert_allclose(found.se["mean"], fit.se["mean"], rtol=0.12)


def test_failed_draws_are_counted():
    y = np.arange(12) < 2
    with pytest.warns(mle.FitWarning, match="diverging"):
        found = logit.fit(X=np.ones((12, 1)), y=y).bootstrap(40)
    is_separated = resampling_weights(12, None, None, None, 0)(np.arange(40)) @ y == 0
    assert found.failed == is_separated.sum() > 0
    assert_array_equal(np.isnan(found.values[:, 0]), is_separated)


def test_dependent_rows_are_not_resampled():
    model = mle.model(a=0.0)(lambda a, y: stats.norm.logpdf(y, a * jnp.cumsum(y)))
    with pytest.raises(mle.InputError, match="independent"):
        model.fit(y=WAITS).bootstrap(10)
    with pytest.raises(mle.InputError, match="depend on each other"):
        waiting.fit(t=WAITS, cov=mle.hac(2)).bootstrap(10)


def test_influence_on_a_mean():
    fit, changes = location.fit(y=WAITS), (WAITS - WAITS.mean()) / 60
    assert_allclose(fit.influence().params["mu"], changes)
    assert_allclose(fit.influence().distance, 60 * changes**2)
    assert_allclose(fit.influence(np.arange(60) // 20).values[:, 0], changes.reshape(3, 20).sum(1))


def test_comparison(fit):
    small = fit.refit(X="~ age + job")
    table = mle.compare(small, fit, names=["<b>&", r"50%_\x"])
    assert_allclose(table.weights[0], 1 / (1 + np.exp((small.aic - fit.aic) / 2)))
    assert_allclose(table.to_frame().loc["se_sigma"], [small.se["sigma"], fit.se["sigma"]])
    assert "&lt;b&gt;&amp;" in table.to_html()
    assert r"50\%\_\textbackslash{}x" in table.to_latex()
    apart = mle.compare(fit, linear.fit(TABLE[:100], X="~ age + job"))
    assert np.isnan(apart.weights).all()
    assert "cannot be compared" in repr(apart)
