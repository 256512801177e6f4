"""Sandwich covariances on every path, against their formulas for a Poisson regression."""

import numpy as np
import pandas as pd
import pytest
from common_models import linear, poisson
from numpy.testing import assert_allclose

import mlejax as mle
from mlejax.infer import score_variance
from mlejax.objective import predictors


def panel(rows, seed=0):
    rng = np.random.default_rng(seed)
    firm, x = rng.integers(30, size=rows), rng.normal(size=rows)
    y = rng.poisson(np.exp(0.3 * x + rng.normal(size=30)[firm] / 2))
    ids, year = [f"{i:03d}" for i in firm], rng.integers(9, size=rows)
    return pd.DataFrame(
        {"y": y, "x": x, "firm": ids, "year": year, "w": rng.integers(3, size=rows)}
    )


def pieces(fit, table):
    X = np.column_stack([np.ones(len(table)), table.x])
    mean = np.exp(X @ fit.params["beta"])
    return np.linalg.inv((X.T * mean) @ X), X * (table.y.to_numpy() - mean)[:, None]


def two_way(fit, table):
    bread, scores = pieces(fit, table)

    def term(*keys):
        totals = pd.DataFrame(scores).groupby([table[k].to_numpy() for k in keys]).sum().to_numpy()
        return totals.T @ totals * len(totals) / (len(totals) - 1)

    return bread @ (term("firm") + term("year") - term("firm", "year")) @ bread


def newey_west(fit, table, lags):
    bread, s = pieces(fit, table)
    lagged = sum((1 - j / (lags + 1)) * s[j:].T @ s[:-j] for j in range(1, lags + 1))
    return bread @ (s.T @ s + lagged + lagged.T) @ bread


@pytest.mark.parametrize(("rows", "path"), [(1500, "blocks"), (20_000, "predictors")])
def test_clusters_and_hac_in_blocks(rows, path, monkeypatch):
    table = panel(rows)
    monkeypatch.setattr(
        score_variance, "_MOST_TOTALS", 200
    )  # so that the clusters take several passes
    if path == "blocks":
        monkeypatch.setattr(predictors, "MOST_SCALARS", 0)
    fit = poisson.fit(table, X="~ x", cov=mle.cluster("firm", "year"))
    assert fit.path.name == path
    assert "firm (G = 30) and year (G = 9), with factor G/(G-1)" in fit.summary()
    assert_allclose(fit.cov, two_way(fit, table), rtol=1e-6)
    assert_allclose(fit.refit(cov=mle.hac(7)).cov, newey_west(fit, table, 7), rtol=1e-6)


def test_rows_as_clusters_give_the_sandwich_with_a_scale_parameter():
    table = panel(20_000)
    fit = linear.fit(table, X="~ x", cov=mle.robust("stata"))
    assert_allclose(fit.refit(cov=mle.cluster(np.arange(20_000))).cov, fit.cov, rtol=1e-7)


def test_clusters_and_hac_on_a_stream_with_dropped_rows():
    table = panel(1500)
    table.loc[::7, "x"] = np.nan
    source = mle.stream(lambda: (table[i : i + 400] for i in range(0, 1500, 400)))
    fit = poisson.fit(source, X="~ x", missing="drop", cov=mle.cluster("firm", "year"))
    assert_allclose(fit.cov, two_way(fit, table.dropna()), rtol=1e-6)
    assert_allclose(fit.refit(cov=mle.hac(3)).cov, newey_west(fit, table.dropna(), 3), rtol=1e-6)


def test_clusters_and_hac_for_many_datasets_of_unequal_length():
    table = panel(700).assign(site=np.random.default_rng(1).integers(3, size=700))
    table.loc[::7, "x"] = np.nan
    fits = poisson.fit_many(
        table, by="site", X="~ x", missing="drop", cov=mle.cluster("firm", "year")
    )
    in_time = fits.refit(cov=mle.hac(2))
    for site, own in table.dropna().groupby("site"):
        assert_allclose(fits.cov[site], two_way(fits[site], own), rtol=1e-6)
        assert_allclose(in_time.cov[site], newey_west(fits[site], own, 2), rtol=1e-6)
    assert fits[1].influence(cluster=False).values.shape == (fits.nobs[1], 2)


def test_frequency_weights_are_repeated_rows():
    table, cov = panel(600), mle.cluster("firm", factor="statsmodels")
    repeated = poisson.fit(table.loc[table.index.repeat(table.w)], X="~ x", cov=cov)
    assert_allclose(
        poisson.fit(table, X="~ x", freq_weights="w", cov=cov).cov, repeated.cov, rtol=1e-6
    )


def test_factors_match_statsmodels():
    sm = pytest.importorskip("statsmodels.api")
    table = panel(600)
    theirs = sm.Poisson(table.y, sm.add_constant(table.x))
    fit, codes = poisson.fit(table, X="~ x"), table.firm.astype(int)
    for ours, kind, keywords in [
        (mle.cluster("firm", factor="statsmodels"), "cluster", {"groups": codes}),
        (mle.hac(3, factor="statsmodels"), "HAC", {"maxlags": 3}),
        (mle.hac(3, factor="HC1"), "HAC", {"maxlags": 3, "use_correction": True}),
    ]:
        expected = theirs.fit(disp=0, cov_type=kind, cov_kwds=keywords).bse
        assert_allclose(fit.refit(cov=ours).se["beta"], expected, rtol=1e-6)


def test_refit_keeps_the_rows_and_the_covariance():
    table = panel(600).assign(z=lambda t: t.year.where(t.w > 0))
    full = poisson.fit(table, X="~ x + z", missing="drop").refit(cov=mle.cluster("firm"))
    small = full.refit(X="~ x")
    assert small.nobs == (table.w > 0).sum()
    assert small.cov_type == full.cov_type
    assert small.refit(X="~ 1").nobs == small.nobs
    with pytest.raises(mle.InputError, match="same rows"):
        poisson.fit(table, X="~ x", missing="drop").refit(X="~ x + z")


@pytest.mark.parametrize(
    ("cov", "words"),
    [
        (mle.cluster("frim"), "Did you mean 'firm'"),
        (mle.cluster(np.arange(5)), "5 cluster labels"),
        (mle.cluster(np.zeros(600)), "two clusters"),
        (mle.cluster(np.r_[np.nan, np.arange(599)]), "missing"),
        (mle.hac(600), "fewer lags"),
    ],
)
def test_faulty_covariances_are_refused(cov, words):
    with pytest.raises(mle.InputError, match=words):
        poisson.fit(panel(600), X="~ x", cov=cov)


def test_data_changed_in_place_is_noticed():
    table = panel(600)
    X = np.column_stack([np.ones(600), table.x])
    fit = poisson.fit(X=X, y=table.y)
    X[:, 1] *= 2
    with pytest.raises(mle.InputError, match="changed in place"):
        fit.refit(cov="robust")
