"""Profiles against closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
from common_models import logit
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import xlogy
from scipy.stats import chi2

import mlejax as mle

CUT = chi2.ppf(0.95, 1)
Y = np.random.default_rng(0).normal(3, 2, size=(4, 25))


@mle.model(mu=0.0, sigma=mle.positive())
def normal(mu, sigma, y):
    return stats.norm.logpdf(y, mu, sigma)


def mean_limits(y):
    return y.mean() + np.array([-1, 1]) * y.std() * np.sqrt(np.expm1(CUT / len(y)))


def deviance(y, mu, sigma):
    return len(y) * (2 * np.log(sigma / y.std()) + (y.var() + (y.mean() - mu) ** 2) / sigma**2 - 1)


def test_limits_of_many_datasets_skip_the_bad_one():
    y = Y.copy()
    y[2, 0] = np.nan
    with pytest.warns(mle.FitWarning):
        fits = normal.fit_many(y=y)
    expected = [mean_limits(own) for own in y]
    assert_allclose(fits.confint(method="profile")["mu"], expected, rtol=1e-6)
    assert_allclose(
        fits.derive(lambda mu: jnp.exp(mu)).confint(method="profile"), np.exp(expected), rtol=1e-6
    )
    assert_allclose(fits[1].confint(method="profile")["mu"], expected[1], rtol=1e-6)


def test_fixed_parameter_stays_fixed():
    limits = normal.fit(y=Y[0], fix={"sigma": 2.0}).confint(method="profile")
    assert_allclose(limits["sigma"], [2, 2])
    assert_allclose(limits["mu"], Y[0].mean() + np.array([-2, 2]) * np.sqrt(CUT / 25), rtol=1e-7)


def test_curve_slice_and_contour():
    y, fit = Y[0], normal.fit(y=Y[0])
    curve, plain = fit.profile("mu"), fit.profile("mu", grid=[1.0, 2.0], reoptimize=False)
    best = np.hypot(y.std(), y.mean() - curve.grid)
    assert_allclose(curve.deviance, deviance(y, curve.grid, best), atol=1e-7)
    assert_allclose(curve.params["sigma"], best, rtol=1e-4)
    assert_allclose(plain.deviance, deviance(y, plain.grid, y.std()))
    joint = fit.profile("mu", "sigma")
    assert_allclose(joint.deviance, deviance(y, joint.grids[0][:, None], joint.grids[1]), atol=1e-7)
    assert_allclose(deviance(y, *joint.contour().T), chi2.ppf(0.95, 2), rtol=0.02)
    assert len(joint.to_frame()) == 21 * 21


@pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
@pytest.mark.parametrize("counts", [(12, 5, 3), (12, 0, 3), (12, 5, 0)])
def test_shares_of_a_simplex_have_binomial_profiles(counts):
    model = mle.model(p=mle.simplex(3))(lambda p, y: jnp.log(p[y]))
    fit, n = model.fit(y=np.repeat([0, 1, 2], counts)), sum(counts)
    for k, limits in zip(counts, fit.confint(method="profile")["p"], strict=True):

        def excess(p, k=k):
            return 2 * (xlogy(k, k / n / p) + xlogy(n - k, (1 - k / n) / (1 - p))) - CUT

        lower = brentq(excess, 1e-12, k / n) if k else 0.0
        assert_allclose(limits, [lower, brentq(excess, k / n + 1e-12, 1 - 1e-12)], atol=1e-6)


def test_unidentified_parameters_are_unbounded_but_their_sum_is_not():
    model = mle.model(a=0.0, b=0.0)(lambda a, b, y: stats.norm.logpdf(y, a + b))
    with pytest.warns(mle.FitWarning):
        fit = model.fit(y=Y[0])
    assert_allclose(fit.confint(method="profile")["a"], [-np.inf, np.inf])
    expected = Y[0].mean() + np.array([-1, 1]) * np.sqrt(CUT / 25)
    assert_allclose(fit.derive(lambda a, b: a + b).confint(method="profile"), expected, rtol=1e-6)


def test_limit_at_the_edge_of_the_support():
    model = mle.model(t=0.0)(lambda t, y: jnp.where(y >= t, t - y, -jnp.inf))
    y = 5 + np.random.default_rng(0).exponential(size=30)
    with pytest.warns(mle.FitWarning):
        fit = model.fit(y=y)
    assert_allclose(fit.confint(method="profile")["t"], [y.min() - CUT / 60, y.min()], rtol=1e-6)


def test_complete_separation_has_one_sided_limits():
    x = np.array([1.0, 2, 3, 4, 4.5, 6, 7, 8])
    with pytest.warns(mle.FitWarning):
        fit = logit.fit(X=np.column_stack([x**0, x]), y=x > 4.2)
    (_, highest_intercept), (lowest_slope, infinite) = fit.confint(method="profile")["beta"]
    assert infinite == np.inf
    for fix in {"beta[0]": highest_intercept}, {"beta[1]": lowest_slope}:
        assert_allclose(-2 * fit.refit(fix=fix).loglik, CUT, rtol=1e-5)


def test_higher_maximum_is_announced_and_offered():
    model = mle.model(m=-1.5)(lambda m, y: stats.cauchy.logpdf(y, m))
    fit = model.fit(y=np.array([-2.1, -2.0, 2.0, 2.1, 2.2]) * 1.3, start={"m": -2.5}, starts=1)
    assert fit.params["m"] < 0
    with pytest.warns(mle.FitWarning, match="higher maximum"):
        better = fit.profile("m", grid=np.linspace(-4, 4, 17)).better
    assert better.params["m"] > 2
    assert better.loglik > fit.loglik
    with pytest.warns(mle.FitWarning, match="higher maximum") as caught:
        assert np.isnan(fit.confint(method="profile")["m"]).all()
    assert_allclose(caught[0].message.fit.loglik, better.loglik)
