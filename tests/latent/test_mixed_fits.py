"""Random effects, REML and units on simulated data, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from pytest import approx
from scipy.stats import multivariate_normal

import mlejax as mle


@mle.model(
    beta=mle.coefficients("X"), sd=mle.positive(), sigma=mle.positive(), u=mle.random(by="g")
)
def intercepts(beta, sd, sigma, u, X, y):
    return norm.logpdf(y, X @ beta + sd * u, sigma)


@mle.model(beta=mle.coefficients("X"), sigma=mle.positive())
def regression(beta, sigma, X, y):
    return norm.logpdf(y, X @ beta, sigma)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.repeat(np.arange(12), np.arange(1, 13)))
    x, z = rng.normal(size=(2, len(codes)))
    y = rng.normal(1 + x + 1.5 * rng.normal(size=12)[codes])
    labels = np.array(list("abcdefghijkl"))[codes]
    return pd.DataFrame({"g": labels, "code": codes, "x": x, "z": z, "y": y, "pair": codes // 2})


@pytest.fixture(scope="module")
def fit(table):
    return intercepts.fit(table, X="~ x")


def design(table):
    return np.c_[np.ones(len(table)), table["x"]]


def group_logliks(table, values):
    residuals, (sd, sigma) = table["y"] - design(table) @ values[:2], values[2:]
    return np.array(
        [
            multivariate_normal.logpdf(own, cov=sd**2 + sigma**2 * np.eye(len(own)))
            for _, own in residuals.groupby(table["g"])
        ]
    )


def flat(fit):
    return np.r_[fit.params["beta"], fit.params["sd"], fit.params["sigma"]]


def test_unequal_unsorted_groups_have_the_closed_form_likelihood_and_modes(table, fit):
    sd, sigma = fit.params["sd"], fit.params["sigma"]
    residuals = (table["y"] - design(table) @ fit.params["beta"]).groupby(table["g"])
    precision = 1 + residuals.size() * sd**2 / sigma**2
    effect = fit.random_effects["u"]

    assert fit.converged and fit.nobs == len(table) and fit.groups == {"u": 12}
    assert fit.loglik == approx(group_logliks(table, flat(fit)).sum(), abs=1e-9)
    assert list(effect.keys) == list("abcdefghijkl")
    assert_allclose(effect.mode, sd * residuals.sum() / sigma**2 / precision, atol=1e-9)
    assert_allclose(effect.se, precision**-0.5, rtol=1e-9)
    assert "Laplace" in fit.summary()


def test_clusters_add_up_the_scores_of_whole_groups(table, fit):
    steps = 1e-5 * np.eye(4)
    scores = [
        group_logliks(table, flat(fit) + h) - group_logliks(table, flat(fit) - h) for h in steps
    ]
    by_pair = np.reshape(scores, (4, 6, 2)).sum(2) / 2e-5

    clustered = fit.refit(cov=mle.cluster("pair"))

    assert_allclose(clustered.cov, 6 / 5 * fit.cov @ by_pair @ by_pair.T @ fit.cov, rtol=1e-5)
    assert_allclose(intercepts.fit(table, X="~ x", cov=mle.cluster("pair")).cov, clustered.cov)
    with pytest.raises(mle.InputError, match="cannot split"):
        fit.refit(cov=mle.cluster(np.arange(len(table)) % 5))


def test_a_standard_deviation_of_zero_is_a_boundary(table):
    # Taking out the groups' means leaves less variation between them than chance would.
    level = table.assign(**{c: table[c] - table.groupby("g")[c].transform("mean") for c in "xy"})

    with pytest.warns(mle.FitWarning):
        fit = intercepts.fit(level, X="~ x")

    peer = sm.OLS(level["y"], design(level)).fit()
    assert [(problem.kind, problem.params) for problem in fit.problems] == [("boundary", ("sd",))]
    assert fit.params["sd"] == 0 and np.isnan(fit.se["sd"])
    assert fit.loglik == approx(peer.llf, abs=1e-9)
    assert_allclose(fit.se["beta"], peer.bse * np.sqrt(peer.df_resid / len(level)), rtol=1e-6)


def test_a_likelihood_ratio_tests_the_random_effect(table, fit):
    test = mle.lr_test(fit.refit(fix={"sd": 0}), fit)

    assert test.df == 1
    assert test.statistic == approx(2 * (fit.loglik - sm.OLS(table["y"], design(table)).fit().llf))


def test_rows_with_a_missing_group_are_dropped_or_refused(table, fit):
    extra = pd.concat([table, table[:2].assign(g=None)], ignore_index=True)

    assert intercepts.fit(extra, X="~ x", missing="drop").loglik == approx(fit.loglik)
    with pytest.raises(mle.InputError, match="missing"):
        intercepts.fit(extra, X="~ x")


def test_frequency_weights_repeat_rows_within_their_group(table):
    counts = 1 + np.arange(len(table)) % 3
    repeated = table.loc[table.index.repeat(counts)]

    fit = intercepts.fit(table, X="~ x", freq_weights=counts, starts=1)

    assert fit.converged and fit.nobs == len(repeated)
    assert fit.loglik == approx(group_logliks(repeated, flat(fit)).sum(), abs=1e-9)


def test_reml_has_the_textbook_form_and_compares_only_like_with_like(table, fit):
    reml = intercepts.fit(table, X="~ x", reml="beta", start=fit, starts=1)

    X, same = design(table), np.equal.outer(*[table["code"].to_numpy()] * 2)
    V = reml.params["sd"] ** 2 * same + reml.params["sigma"] ** 2 * np.eye(len(table))
    cov = np.linalg.inv(X.T @ np.linalg.solve(V, X))
    restriction = np.linalg.slogdet(2 * np.pi * cov)[1] / 2
    assert reml.loglik == approx(group_logliks(table, flat(reml)).sum() + restriction, abs=1e-9)
    assert_allclose(reml.params["beta"], cov @ X.T @ np.linalg.solve(V, table["y"]), rtol=1e-7)
    assert_allclose(reml.cov[:2, :2], cov, rtol=1e-7)
    assert_allclose(reml.refit(cov="observed").cov, reml.cov)
    assert mle.lr_test(reml.refit(fix={"sd": 0}), reml).df == 1
    other = reml.refit(X=X[:, ::-1] * [2, 1], start=None, fix={"sd": 1})
    for pair in (other, reml), (fit.refit(fix={"sd": 1}), reml), (other, fit):
        with pytest.raises(mle.InputError, match="REML"):
            mle.lr_test(*pair)
    with pytest.raises(mle.InputError, match="does not split"):
        reml.bootstrap(5)


def test_weights_clusters_and_the_bootstrap_follow_the_unit(table):
    peer = sm.OLS(table["y"], design(table))
    options = {"groups": table["code"], "use_correction": False}

    fit = regression.fit(table, X="~ x", unit="g", cov="robust")
    weighted = fit.refit(freq_weights=table["pair"] + 1, cov="observed")

    assert (fit.nobs, weighted.nobs) == (12, 42)
    assert_allclose(fit.se["beta"], peer.fit(cov_type="cluster", cov_kwds=options).bse, rtol=1e-7)
    wls = sm.WLS(table["y"], design(table), table["pair"] + 1).fit()
    assert_allclose(weighted.params["beta"], wls.params, rtol=1e-7)
    by_cluster = regression.fit(table, X="~ x").bootstrap(20, cluster="g")
    assert_allclose(fit.bootstrap(20).se["beta"], by_cluster.se["beta"], rtol=1e-5)
    with pytest.raises(mle.InputError, match="same in all the rows"):
        fit.refit(freq_weights=1 + np.arange(len(table)))


def test_a_function_sees_exactly_its_units_rows_in_order():
    @mle.model(drift=0.0)
    def walk(drift, y):
        return norm.logpdf(y[-1] - y[0], drift * len(y))

    g, y = np.array([7, 3, 7, 5, 3, 7, 5, 5, 5]), np.array([1.0, 2, 4, 8, 16, 32, 64, 128, 256])

    fit = walk.fit(y=y, unit=g)

    assert fit.nobs == 3
    assert fit.params["drift"] == approx((2 * 14 + 3 * 31 + 4 * 248) / (4 + 9 + 16))


def test_units_may_mix_their_rows_inside_a_random_effects_group():
    @mle.model(mu=0.0, sd=mle.positive(), u=mle.random(by="person"))
    def changes(mu, sd, u, y):
        return norm.logpdf(y[1] - y[0], mu + sd * u[0])

    rng = np.random.default_rng(0)
    y = rng.normal(size=(10, 3, 2)) + rng.normal(size=(10, 1, 1)) * [0, 3]
    means = np.diff(y).mean((1, 2))

    fit = changes.fit(y=y.ravel(), person=np.arange(60) // 6, unit=np.arange(60) // 2)

    assert fit.nobs == 30
    assert_allclose([*fit.params.values()], [means.mean(), np.sqrt(means.var() - 1 / 3)], rtol=1e-6)


def test_the_default_adds_points_until_more_would_not_matter():
    @mle.model(mu=0.0, sd=mle.positive(), u=mle.random(by="g"))
    def pairs(mu, sd, u, y):
        return y * (mu + sd * u) - jax.nn.softplus(mu + sd * u)

    rng = np.random.default_rng(0)
    g = np.arange(600) // 2
    y = rng.logistic(size=600) < 1 + 3 * rng.normal(size=300)[g]

    fit = pairs.fit(y=y, g=g, starts=1)

    def loglik(values):
        grid = np.linspace(-9, 9, 721)
        eta = values[0] + values[1] * grid
        terms = y.reshape(-1, 2).sum(1)[:, None] * eta - 2 * np.logaddexp(0, eta) - grid**2 / 2
        return np.log(np.exp(terms).sum(1)).sum()

    at = np.array([*fit.params.values()])
    slope = [(loglik(at + h) - loglik(at - h)) / 2e-5 for h in 1e-5 * np.eye(2)]
    assert fit.converged and fit.quadrature > 11
    assert np.abs(fit.cov @ slope / [*fit.se.values()]).max() < 0.01


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quadrature": 0}, "whole number"),
        ({"quadrature": 5, "reml": "beta"}, "only Laplace"),
        ({"reml": "bta"}, "not a parameter"),
        ({"reml": True}, "names of the parameters"),
        ({"reml": "sigma"}, "constrained"),
        ({"reml": "beta", "cov": "robust"}, "does not split"),
        ({"unit": "pair"}, "same in all the rows"),
        ({"g": np.arange(5)}, "one label for each"),
        ({"penalty": "jeffreys"}, "cannot be combined"),
    ],
)
def test_faulty_options_are_refused(table, options, words):
    with pytest.raises(mle.InputError, match=words):
        intercepts.fit(table, X="~ x", **options)


@pytest.mark.parametrize("effect", [jnp.cumsum, lambda u: u[0], lambda u: u - u.mean()])
def test_effects_that_reach_other_rows_are_refused(table, effect):
    @mle.model(sd=mle.positive(), u=mle.random(by="g"))
    def mixing(sd, u, y):
        return norm.logpdf(y, sd * effect(u))

    with pytest.raises(mle.InputError, match="unit="):
        mixing.fit(table)


def test_too_many_crossed_levels_are_refused():
    @mle.model(mu=0.0, u=mle.random(by="a"), v=mle.random(by="b"))
    def crossed(mu, u, v, y):
        return norm.logpdf(y, mu + u + v)

    rows = np.arange(10_000)
    with pytest.raises(mle.InputError, match=r"5,000 values.* limit is 4,000"):
        crossed.fit(y=np.zeros(10_000), a=rows // 2, b=rows % 5001)


def test_reml_points_to_a_collinear_design(table):
    with pytest.raises(mle.InputError, match="collinear"):
        regression.fit(table, X=design(table) @ [[1, 0, 0.3], [0, 1, 0.7]], reml="beta")


def test_batches_and_the_pure_estimator_refuse(table):
    with pytest.raises(mle.InputError, match="random effects"):
        intercepts.fit_many(table, by="pair", X="~ x")
    with pytest.raises(mle.InputError, match="reml"):
        regression.estimate(table, X="~ x", reml="beta")
