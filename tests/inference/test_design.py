"""Intervals, tests and resamples honour the fit's clusters, strata, fixes and bounds."""

import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.formula.api as smf
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle

Z = scipy.stats.norm.ppf(0.975)
RNG = np.random.default_rng(0)
FIRM = np.repeat(range(50), 20)
FIRMS = pd.DataFrame(RNG.normal(size=(50, 3))[FIRM], columns=["x", "z", "shock"])
FIRMS = FIRMS.assign(firm=FIRM, w=RNG.normal(size=1000))
FIRMS["y"] = 0.3 * FIRMS["x"] + FIRMS["shock"] + RNG.normal(size=1000)
DESIGNS = [mle.cluster("firm"), mle.survey(psu="firm"), mle.hac(30)]


@mle.model(mu=0.0, sigma=mle.positive())
def normal(mu, sigma, y):
    return norm.logpdf(y, mu, sigma)


@mle.model(beta=mle.coefficients("X"), sigma=mle.positive())
def regression(beta, sigma, X, y):
    return norm.logpdf(y, X @ beta, sigma)


@mle.model(beta=mle.coefficients("X"))
def squares(beta, X, y):
    """Exactly quadratic, so a test that allows for the design must equal Wald's."""
    return -((y - X @ beta) ** 2) / 2


@pytest.mark.parametrize("cov", DESIGNS)
def test_profiles_and_ratios_of_a_quadratic_equal_the_sandwich(cov):
    fit = squares.fit(FIRMS, X="~ x + z", cov=cov)
    restricted, total = fit.refit(fix={"beta[x]": 0}), fit.derive(lambda beta: beta[1] + beta[2])
    wald = fit.wald_test(lambda beta: beta[1]).pvalue

    assert_allclose(fit.confint(method="profile")["beta"], fit.confint()["beta"], rtol=1e-5)
    assert_allclose(total.confint(method="profile"), total.confint(), rtol=1e-4)
    corner = fit.profile("beta[x]", "beta[z]", grid=[[0.0], [0.0]])
    assert corner.deviance.item() == pytest.approx(fit.wald_test(lambda beta: beta[1:]).statistic)
    for pair in (
        (restricted, fit),
        (fit.refit(X="~ z"), fit),
        pickle.loads(pickle.dumps((restricted, fit))),
    ):
        assert mle.lr_test(*pair).pvalue == pytest.approx(wald)


def test_a_ratio_that_cannot_be_adjusted_is_refused():
    fit = squares.fit(FIRMS, X="~ x + z", cov=mle.cluster("firm"))
    summed = fit.refit(X="~ I(x + z)")
    for pair in (summed, fit), (fit.refit(X="~ x"), fit.refit(cov="observed")):
        with pytest.raises(mle.InputError, match="must too"):
            mle.lr_test(*pair)


def test_the_adjusted_ratio_holds_its_level():
    rng, count = np.random.default_rng(1), 1000
    y = rng.normal(size=(count, 200)).repeat(3, 1) + rng.normal(size=(count, 600))
    X = np.column_stack([np.ones(600), rng.normal(size=200).repeat(3), rng.normal(size=600)])
    fits = regression.fit_many(
        y=y, X=mle.shared(X), cov=mle.cluster(mle.shared(np.arange(600) // 3))
    )
    test = mle.lr_test(fits.refit(fix={"beta[1]": 0, "beta[2]": 0}), fits)
    assert (test.pvalue < 0.05).mean() == pytest.approx(0.05, abs=0.02)


def test_vuongs_test_takes_its_variance_from_the_clusters():
    fits = [regression.fit(FIRMS, X=f"~ {name}", cov=mle.cluster("firm")) for name in "xz"]
    residuals = [smf.ols(f"y ~ {name}", FIRMS).fit().resid.to_numpy() for name in "xz"]
    first, second = (scipy.stats.norm.logpdf(r, 0, r.std()) for r in residuals)
    totals = np.bincount(FIRM, first - second)
    expected = totals.sum() / (50**0.5 * totals.std(ddof=1))
    assert mle.vuong_test(*fits).statistic == pytest.approx(expected, rel=1e-5)
    with pytest.raises(mle.InputError, match="different orders"):
        mle.vuong_test(fits[0], regression.fit(FIRMS[::-1], X="~ z"))


@pytest.mark.parametrize("firms", [2, 40])
def test_dummies_for_the_clusters_have_no_clustered_errors(firms):
    table = FIRMS[firms > FIRM]
    with pytest.warns(mle.FitWarning, match="do not vary between clusters"):
        fit = regression.fit(table, X="~ C(firm)", cov=mle.cluster("firm"))
    assert np.isnan(fit.se["beta"]).all() and not fit.converged
    assert fit.problems[0].kind == "rank_deficient"
    assert fit.refit(cov="observed").converged and not fit.refit(cov="robust").problems


def test_a_slope_beside_those_dummies_keeps_its_error():
    options = {"groups": FIRM, "use_correction": False}
    peer = smf.ols("y ~ C(firm) + w", FIRMS).fit(cov_type="cluster", cov_kwds=options)
    with pytest.warns(mle.FitWarning, match="other errors hold"):
        fit = regression.fit(FIRMS, X="~ C(firm) + w", cov=mle.cluster("firm", factor="none"))
    assert np.isnan(fit.se["beta"][:-1]).all()
    assert fit.se["beta"][-1] == pytest.approx(peer.bse["w"])


def test_a_dummy_for_one_row_has_no_robust_error():
    X = np.column_stack([np.ones(30), np.arange(30) == 4])
    with pytest.warns(mle.FitWarning, match="rank_deficient"):
        fits = squares.fit_many(y=RNG.normal(size=(3, 30)), X=mle.shared(X), cov="robust")
    assert (np.isnan(fits.se["beta"]) == [False, True]).all()


def test_fewer_clusters_than_parameters_is_a_problem():
    with pytest.warns(mle.FitWarning, match="only 2 of the 5 directions"):
        regression.fit(FIRMS.assign(g=FIRM % 3), X="~ x + z + w", cov=mle.cluster("g"))


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_sandwich_far_from_the_models_own_errors_is_no_problem(unit):
    fit = squares.fit(FIRMS.assign(y=unit * FIRMS["y"]), X="~ x", cov=mle.cluster("firm"))
    assert_allclose(
        fit.se["beta"],
        unit * squares.fit(FIRMS, X="~ x", cov=mle.cluster("firm")).se["beta"],
        rtol=1e-6,
    )


@pytest.mark.parametrize("design", [{"population": "size"}, {"psu": "pair"}])
def test_the_bootstrap_resamples_within_strata(design):
    y = 5 * RNG.normal(size=(20, 1)) + RNG.normal(size=(20, 6))
    table = {
        "region": np.repeat(range(20), 6),
        "y": y.ravel(),
        "size": np.full(120, 12),
        "pair": np.arange(120) // 2,
    }
    fit = normal.fit(table, cov=mle.survey(strata="region", **design))
    assert fit.bootstrap(2000).se["mu"] == pytest.approx(fit.se["mu"], rel=0.05)


@pytest.mark.parametrize("absent", [[2, 6], [9, 10, 11]])
def test_units_without_data_stay_in_the_design(absent):
    village, w = np.repeat(range(12), 5), RNG.uniform(1, 4, 60)
    y, seen = RNG.normal(size=12)[village] + RNG.normal(size=60), ~np.isin(village, absent)
    table = {"region": village // 4, "village": village, "w": w, "y": np.where(seen, y, np.nan)}
    fit = normal.fit(
        table, sampling_weights="w", cov=mle.survey(strata="region", psu="village"), missing="drop"
    )
    totals = np.bincount(village, seen * w * (y - np.average(y, weights=seen * w))).reshape(3, 4)
    assert fit.se["mu"] == pytest.approx(
        np.sqrt(4 * totals.var(1, ddof=1).sum()) / (seen * w).sum()
    )


@pytest.mark.parametrize(
    ("first", "second", "free"),
    [
        ({"beta[w]": 0}, {"beta[z]": 0}, "x"),
        ({"beta[w]": 0, "beta[z]": 0}, {"beta[z]": None}, "x + z"),
        ({"beta[w]": 0, "beta[z]": 0}, {"beta[2]": None}, "x + z"),
        ({"beta": np.zeros(4)}, {"beta[Intercept]": None, "beta[x]": None}, "x"),
        ({"beta[w]": 0}, {"beta": None}, "x + z + w"),
        ({"beta[w]": 0}, None, "x + z + w"),
    ],
)
def test_a_refit_adds_to_what_was_fixed(first, second, free):
    fit, peer = (
        regression.fit(FIRMS, X="~ x + z + w", fix=first).refit(fix=second),
        smf.ols(f"y ~ {free}", FIRMS).fit(),
    )
    assert (fit.nparams, fit.loglik) == (len(peer.params) + 1, pytest.approx(peer.llf))


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ({"X": "~ z"}, {"X": "~ x + w"}),
        (
            {"X": "~ x + z + w", "fix": {"beta[x]": 0, "beta[z]": 0}},
            {"X": "~ x + z + w", "fix": {"beta[w]": 0}},
        ),
        (
            {"X": "~ x + w", "fix": {"beta[x]": 0, "beta[w]": 1}},
            {"X": "~ x + w", "fix": {"beta[w]": 0}},
        ),
        ({"X": "~ 1"}, {"X": "~ x + z", "fix": {"sigma": 1.4}}),
    ],
)
def test_fits_that_are_not_nested_are_refused(small, large):
    with pytest.raises(mle.InputError, match="not nested"):
        mle.lr_test(regression.fit(FIRMS, **small), regression.fit(FIRMS, **large))


def test_nesting_is_judged_by_the_columns_and_not_their_names():
    small, large = (regression.fit(FIRMS, X=X) for X in ("~ I(x + w)", "~ poly(x, 2) + w"))
    assert mle.lr_test(small, large).df == 2


@pytest.mark.parametrize(
    "terms",
    [
        lambda a, b, s, x, y: norm.logpdf(y, a + b * x, s),
        lambda a, b, s, x, y: norm.logpdf(y, a + b * jnp.tanh(x / s), s),
        lambda a, b, s, x, y: mle.stats.gamma.logpdf(y, s, scale=jnp.exp(a + b * x) / s),
    ],
)
def test_only_fits_of_the_same_outcome_get_weights(terms):
    model, x = mle.model(a=1.0, b=0.1, s=mle.positive())(terms), RNG.uniform(1, 2, 200)
    y = RNG.normal(5 + x, 0.5)
    fit = model.fit(x=x, y=y)
    assert np.isnan(mle.compare(fit, model.fit(x=x, y=np.log(y))).weights).all()
    assert mle.compare(fit, model.fit(x=np.log(x), y=y)).weights.sum() == pytest.approx(1)


@pytest.mark.parametrize("cov", ["opg", "observed"])
def test_a_score_that_is_always_zero_is_refused(cov):
    @mle.model(mu=0.0, spread=mle.positive(), u=mle.random("firm"))
    def infection(mu, spread, u, y):
        return y * (mu + spread * u) - jax.nn.softplus(mu + spread * u)

    fit = infection.fit(FIRMS.assign(y=FIRMS["y"] > 0), fix={"spread": 0}, quadrature=1)
    with pytest.raises(mle.InputError, match="score of spread is zero"):
        fit.score_test(cov=cov)


def test_a_score_that_is_zero_by_luck_is_not():
    assert normal.fit(y=[-1.0, 1.0], fix={"mu": 0}).score_test().pvalue == pytest.approx(1)


def test_bounded_parameters_have_intervals_on_the_log_or_logit_scale():
    y = RNG.normal(size=10)
    fit = normal.fit(y=y)
    assert_allclose(fit.confint()["sigma"], y.std() * np.exp(np.array([-Z, Z]) / 20**0.5))
    assert np.isnan(fit.to_frame().loc["sigma", ["z", "pvalue"]]).all()
    share = mle.model(p=mle.bounded(0, 1))(lambda p, y: y * jnp.log(p) + (1 - y) * jnp.log1p(-p))
    margin = Z * np.sqrt(1 / 2 + 1 / 8)
    expected = scipy.stats.logistic.cdf(np.log(2 / 8) + np.array([-margin, margin]))
    assert_allclose(share.fit(y=np.arange(10) < 2).confint()["p"], expected, rtol=1e-6)


def test_a_batch_counts_its_fits_on_a_bound():
    y = RNG.normal(2.0, 10.0, (400, 4))
    with pytest.warns(mle.FitWarning, match="boundary"):
        fits = mle.model(signal=mle.positive())(
            lambda signal, y: norm.logpdf(y, signal, 10.0)
        ).fit_many(y=y)
    _, count, on_bound, mean, *_ = fits.summary().rows[0]
    assert (count, int(on_bound)) == ("400", (y.mean(1) < 0).sum())
    assert float(mean) == pytest.approx(y.mean(1).clip(0).mean(), rel=1e-4)
    assert fits.plot_estimates("signal").patches[0].get_data().values.sum() == 400


def test_a_mixed_model_can_be_bootstrapped_from_a_simulator():
    model = mle.model(mu=0.0, u=mle.random("firm"))(lambda mu, u, y: norm.logpdf(y, mu + u))
    draws = model.fit(FIRMS).bootstrap(
        300, simulate=lambda rng, mu: {"y": rng.normal(mu + rng.normal(size=50)[FIRM])}
    )
    assert draws.se["mu"] == pytest.approx((1.05 / 50) ** 0.5, rel=0.12)


def test_hac_has_no_factor_for_stata():
    with pytest.raises(mle.InputError, match="`factor` must be"):
        mle.hac(2, factor="stata")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_saving_over_a_file_keeps_its_permissions(mode, tmp_path):
    (path := tmp_path / "fit.npz").touch()
    path.chmod(mode)
    normal.fit(FIRMS).save(path)
    assert path.stat().st_mode & 0o777 == mode


def test_a_group_with_tiny_noise_keeps_its_robust_error():
    group = np.arange(200) % 2
    table = pd.DataFrame(
        {"g": group, "y": np.random.default_rng(0).normal(3, 1, 200) * 1e-4**group}
    )
    fit = regression.fit(table, X="~ 0 + C(g)", cov="robust")
    assert_allclose(fit.se["beta"], smf.ols("y ~ 0 + C(g)", table).fit(cov_type="HC0").bse)


def test_other_covariates_are_not_nested_in_vectors_or_in_loaded_fits():
    table = dict(zip("xyz", np.random.default_rng(0).normal(size=(3, 80)), strict=True))
    table["y"] += table["x"]
    line = mle.model(a=0.0, b=0.0)(lambda a, b, x, y: norm.logpdf(y, a + b * x))
    assert mle.lr_test(line.fit(table, x="z", fix={"b": 0}), line.fit(table)).df == 1
    with pytest.raises(mle.InputError, match="different covariates"):
        mle.lr_test(line.fit(table, x="z", fix={"a": 0}), line.fit(table))

    def loaded(formula):
        return pickle.loads(pickle.dumps(regression.fit(table, X=formula)))

    assert mle.lr_test(loaded("~ x"), loaded("~ poly(x, 2)")).df == 1
    with pytest.raises(mle.InputError, match=r"nothing like 'beta\[z\]'"):
        mle.lr_test(loaded("~ z"), loaded("~ poly(x, 2)"))


def test_a_simulator_gets_new_random_effects_for_its_rows():
    @mle.model(mu=0.0, sd=mle.positive(), u=mle.random("g"))
    def groups(mu, sd, u, y):
        return norm.logpdf(y, mu + sd * u)

    rng, g = np.random.default_rng(0), np.arange(200) % 40
    fit = groups.fit(g=g, y=2 * rng.normal(size=40)[g] + rng.normal(size=200))
    draws = fit.bootstrap(300, simulate=lambda rng, mu, sd, u: {"y": rng.normal(mu + sd * u)})
    assert draws.se["mu"] == pytest.approx(fit.se["mu"], rel=0.15)


def test_a_warning_points_at_the_users_line():
    with pytest.warns(mle.FitWarning) as caught:
        fit = regression.fit(FIRMS, X="~ x + I(2 * x) + I(z > 0)")
        fit.refit(fix={"sigma": 1.0})
        fit.margins(lambda beta, X: X @ beta, columns="z")
    assert [own.filename for own in caught] == [__file__] * 3
