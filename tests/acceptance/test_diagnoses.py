"""Each way of having no regular answer, in a second model family and on simulated data."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
from common_models import logit, poisson, probit
from fit_checks import (
    assert_diagnosis,
    assert_estimates,
    assert_refused,
    assert_solved,
    assert_unbounded,
    assert_wrong_sign,
    fit_with_warning,
)
from jax.scipy import stats
from numpy.testing import assert_allclose
from pytest import approx

import mlejax as mle

ROWS = 120


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def table(rng):
    x, z, u = rng.normal(size=(3, ROWS))
    visits = rng.poisson(np.exp(0.7 + 0.4 * x - 0.3 * z))
    success = (0.3 + x - 0.5 * z + rng.logistic(size=ROWS) > 0).astype(int)
    return pd.DataFrame({"x": x, "z": z, "u": u, "visits": visits, "success": success})


def peer_fit(family, table, response, columns):
    design = sm.add_constant(table[columns].to_numpy())
    return family(table[response].to_numpy(), design).fit(disp=False)


def assert_leading_coefficients(fit, peer, count):
    """The first `count` coefficients, and the log-likelihood, are those of `peer`."""
    distance = (fit.params["beta"][:count] - peer.params[:count]) / peer.bse[:count]
    assert_allclose(distance, 0, atol=1e-4)
    assert_allclose(fit.se["beta"][:count], peer.bse[:count], rtol=1e-5)
    assert fit.loglik == approx(peer.llf, abs=1e-6)


def test_separated_probit_diverges(table):
    table["above"] = (table.x > 1).astype(int)

    fit = fit_with_warning(probit, table, y="above", X="~ x")

    assert_diagnosis(fit, "diverging", "beta[Intercept]", "beta[x]")
    intercept, slope = fit.params["beta"]
    assert slope > 0
    assert table.x[table.above == 0].max() < -intercept / slope < table.x[table.above == 1].min()


def test_poisson_group_without_events_diverges_alone(table):
    table["closed"] = (table.index < 8).astype(int)
    table["visits"] *= 1 - table.closed

    fit = fit_with_warning(poisson, table, y="visits", X="~ x + closed")

    assert_diagnosis(fit, "diverging", "beta[closed]")
    assert fit.params["beta"][2] < 0
    assert_leading_coefficients(fit, peer_fit(sm.Poisson, table[8:], "visits", ["x"]), 2)


def test_student_t_on_light_tails_goes_to_the_normal(rng):
    @mle.model(m=0.0, s=mle.positive(), df=mle.positive(5.0))
    def student(m, s, df, y):
        return stats.t.logpdf(y, df, m, s)

    y = rng.uniform(1, 5, ROWS)

    fit = fit_with_warning(student, y=y)

    assert_diagnosis(fit, "diverging", "df")
    sd = y.std()
    assert_estimates(fit, m=(y.mean(), sd / np.sqrt(ROWS)), s=(sd, sd / np.sqrt(2 * ROWS)))


def test_column_that_is_a_sum_of_others_is_unidentified(table):
    table["total"] = table.z + table.u

    fit = fit_with_warning(poisson, table, y="visits", X="~ x + z + u + total")

    assert_diagnosis(fit, "unidentified", "beta[z]", "beta[u]", "beta[total]")
    assert_leading_coefficients(fit, peer_fit(sm.Poisson, table, "visits", ["x", "z", "u"]), 2)
    assert fit.nparams == 4


def test_factors_of_a_product_are_unidentified(table):
    @mle.model(level=0.0, gain=1.0, slope=1.0)
    def product(level, gain, slope, x, visits):
        return stats.poisson.logpmf(visits, jnp.exp(level + gain * slope * x))

    peer = peer_fit(sm.Poisson, table, "visits", ["x"])

    fit = fit_with_warning(product, table)

    assert_diagnosis(fit, "unidentified", "gain", "slope")
    assert_estimates(fit, level=(peer.params[0], peer.bse[0]))
    identified = fit.params["gain"] * fit.params["slope"]
    assert identified == approx(peer.params[1], abs=1e-4 * peer.bse[1])


def test_zero_inflation_without_excess_zeros_is_on_its_bound(rng):
    @mle.model(inflation=mle.bounded(0, 1), rate=mle.positive())
    def zero_inflated(inflation, rate, y):
        return jnp.log(inflation * (y == 0) + (1 - inflation) * stats.poisson.pmf(y, rate))

    y = rng.binomial(4, 0.5, ROWS)
    assert np.mean(y == 0) < np.exp(-y.mean())  # so the slope at the bound points outward

    fit = fit_with_warning(zero_inflated, y=y)

    assert_diagnosis(fit, "boundary", "inflation")
    assert fit.params["inflation"] == approx(0, abs=1e-8)
    assert_estimates(fit, rate=(y.mean(), np.sqrt(y.mean() / ROWS)))
    assert fit.loglik == approx(scipy.stats.poisson.logpmf(y, y.mean()).sum(), abs=1e-6)


def test_pareto_minimum_is_on_the_edge_of_the_support(rng):
    @mle.model(minimum=mle.positive(), alpha=mle.positive())
    def pareto(minimum, alpha, y):
        return stats.pareto.logpdf(y, alpha, scale=minimum)

    y = 3 * (1 + rng.pareto(2.5, ROWS))
    alpha = 1 / np.log(y / y.min()).mean()

    fit = fit_with_warning(pareto, y=y)

    assert_diagnosis(fit, "boundary", "minimum")
    assert fit.params["minimum"] == approx(y.min(), rel=1e-6)
    assert_estimates(fit, alpha=(alpha, alpha / np.sqrt(ROWS)))


def test_identical_readings_make_the_normal_likelihood_unbounded():
    @mle.model(mu=0.0, sigma=mle.positive())
    def normal(mu, sigma, y):
        return stats.norm.logpdf(y, mu, sigma)

    assert_unbounded(fit_with_warning(normal, y=np.full(6, 2.5)), "sigma")


def test_quantile_regression_is_not_smooth_in_its_coefficients(rng, table):
    quantile = 0.7

    @mle.model(beta=mle.coefficients("X"), scale=mle.positive())
    def asymmetric_laplace(beta, scale, X, y):
        residual = (y - X @ beta) / scale
        return jnp.log(quantile * (1 - quantile) / scale) - residual * (quantile - (residual < 0))

    table["y"] = 1 + 2 * table.x + rng.normal(size=ROWS)
    # The same fit as a linear programme, in the coefficients and the residuals of each sign.
    programme = scipy.optimize.linprog(
        np.repeat([0, quantile, 1 - quantile], [2, ROWS, ROWS]),
        A_eq=np.column_stack([np.ones(ROWS), table.x, np.eye(ROWS), -np.eye(ROWS)]),
        b_eq=table.y,
        bounds=[(None, None)] * 2 + [(0, None)] * (2 * ROWS),
    )
    scale = programme.fun / ROWS

    fit = fit_with_warning(asymmetric_laplace, table, X="~ x")

    assert_diagnosis(fit, "nonsmooth", "beta[Intercept]", "beta[x]")
    assert_allclose(fit.params["beta"], programme.x[:2], atol=1e-4)
    assert_estimates(fit, scale=(scale, scale / np.sqrt(ROWS)))


def test_higher_of_two_correlation_maxima_is_returned(rng):
    @mle.model(rho=mle.bounded(-1, 1, start=-0.7))
    def standard_bivariate(rho, x, y):
        return stats.norm.logpdf(x) + stats.norm.logpdf(y, rho * x, jnp.sqrt(1 - rho**2))

    # Data less spread than the model's unit variances give the cubic score three real roots.
    x, y = rng.multivariate_normal([0, 0], [[0.2, 0.05], [0.05, 0.2]], ROWS).T
    cross, squares = np.mean(x * y), np.mean(x**2 + y**2)
    lower, _, higher = np.sort(np.roots([-1, cross, 1 - squares, cross]))

    searched = fit_with_warning(standard_bivariate, x=x, y=y)
    local = standard_bivariate.fit(x=x, y=y, starts=1)

    assert [problem.kind for problem in searched.problems] == ["multimodal"]
    assert searched.converged and local.converged
    assert searched.loglik > local.loglik
    assert searched.params["rho"] == approx(higher, abs=1e-4 * searched.se["rho"])
    assert local.params["rho"] == approx(lower, abs=1e-4 * local.se["rho"])


def test_counts_in_a_column_are_refused(table):
    X, y = sm.add_constant(table.x.to_numpy()), table[["visits"]].to_numpy()

    assert_refused([f"({ROWS}, {ROWS})", "y"], poisson.fit, X=X, y=y)


def test_cross_entropy_is_recognised_as_the_wrong_sign(table):
    @mle.model(beta=mle.coefficients("X"))
    def cross_entropy(beta, X, success):
        return -logit(beta=beta, X=X, y=success)

    assert_wrong_sign(fit_with_warning(cross_entropy, table, X="~ x + z"))


def test_total_divided_by_the_row_count_is_refused_as_a_mean(table):
    @mle.model(beta=mle.coefficients("X"))
    def average(beta, X, success):
        return jnp.sum(logit(beta=beta, X=X, y=success)) / len(success)

    assert_refused(["mean"], average.fit, table, X="~ x + z")


def test_missing_value_behind_a_formula_is_refused_or_dropped(table):
    table.loc[[13, 57, 101], "z"] = np.nan
    peer = peer_fit(sm.Logit, table.dropna(), "success", ["x", "z"])

    assert_refused(["z", 13, 57, 101], logit.fit, table, y="success", X="~ x + z")
    fit = logit.fit(table, y="success", X="~ x + z", missing="drop")

    assert fit.nobs == ROWS - 3
    assert_solved(fit, peer.llf, beta=(peer.params, peer.bse))


def test_likelihood_ratio_test_refuses_equally_many_but_different_rows(table):
    table.loc[[13, 57], "z"] = np.nan
    table.loc[[20, 90], "u"] = np.nan
    restricted = logit.fit(table, y="success", X="~ u", missing="drop")
    full = logit.fit(table, y="success", X="~ x + z", missing="drop")

    assert restricted.nobs == full.nobs
    assert_refused(["rows"], mle.lr_test, restricted, full)
