"""Worked examples and standard models, from naive starts, against the answers of R packages."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from common_models import logit
from fit_checks import (
    assert_diagnosis,
    assert_estimates,
    assert_solved,
    fit_with_warning,
    may_be_multimodal,
)
from numpy.testing import assert_allclose
from reference_cases import CASES

import mlejax as mle

MIXTURES = {"articles_zero_inflated_poisson", "geyser_normal_mixture"}
OBJECTIVES = {
    "bowl": lambda v: -((v[0] - 1) ** 2) - (v[1] - 2) ** 2,
    "shifted_bowl": lambda v: -((v[0] - 3) ** 2) - (v[1] - 5) ** 2,
    "rosenbrock": lambda v: -100 * (v[1] - v[0] ** 2) ** 2 - (1 - v[0]) ** 2,
    "helical_valley": lambda v: (
        -100 * (v[2] - 10 * jnp.arctan2(v[1], v[0]) / (2 * jnp.pi)) ** 2
        - 100 * (jnp.sqrt(v[0] ** 2 + v[1] ** 2) - 1) ** 2
        - v[2] ** 2
    ),
}

every_case = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[may_be_multimodal] if name in MIXTURES else []) for name in CASES],
)


@pytest.fixture
def read_case(shared):
    def read(name):
        folder = shared / "reference" / name
        expected = json.loads((folder / "case.json").read_text())["expected"]
        return pd.read_csv(folder / "data.csv"), expected

    return read


def estimates_and_errors(expected, errors="std_errors"):
    # The reference lays a matrix out as (categories, columns); coefficients are its transpose.
    return {
        name: (np.transpose(estimate), np.transpose(expected[errors][name]))
        for name, estimate in expected["estimates"].items()
    }


def covariance(expected):
    """The reference covariance, with the elements of a matrix in transposed order."""
    order = []
    for estimate in expected["estimates"].values():
        positions = len(order) + np.arange(np.size(estimate)).reshape(np.shape(estimate))
        order.extend(positions.T.ravel())
    return np.array(expected["vcov"], ndmin=2)[np.ix_(order, order)]


@every_case
def test_fit_matches_reference(read_case, name):
    table, expected = read_case(name)
    model, keywords = CASES[name]

    fit = model.fit(table, **keywords)

    assert_solved(fit, expected["loglik"], **estimates_and_errors(expected))
    assert (fit.nobs, fit.nparams) == (expected["n_obs"], expected["n_params"])
    assert (fit.aic, fit.bic) == pytest.approx((expected["aic"], expected["bic"]), abs=2e-6)
    cov = covariance(expected)
    scale = np.sqrt(np.outer(np.diag(cov), np.diag(cov)))
    assert_allclose(fit.cov / scale, cov / scale, rtol=0, atol=2e-5)  # twice the errors' 1e-5

    for kind, errors in [("robust", "std_errors_hc0"), ("opg", "std_errors_opg")]:
        if errors in expected:
            other = model.fit(table, cov=kind, **keywords)
            assert_estimates(other, **estimates_and_errors(expected, errors))


def test_sampling_weights_default_to_the_sandwich(read_case):
    table, expected = read_case("schools_survey_logit")

    fit = logit.fit(table, y="met_target", X="~ ell + meals + mobility", sampling_weights="weight")

    assert_solved(fit, expected["loglik"], **estimates_and_errors(expected, "std_errors_hc0"))
    assert fit.nobs == expected["n_obs"]


@pytest.mark.parametrize(
    ("name", "test", "dropped"),
    [
        ("iq_performance_regression", "lr_test_slope", ["iq_centred"]),
        ("grades_logit", "lr_test_all_slopes", ["gpa", "tuce", "psi"]),
        ("income_education_age_normal", "lr_test_age", ["age"]),
        ("birth_weight_three_tests", "lr_test", ["black", "other"]),
    ],
)
def test_likelihood_ratio_test_matches_reference(read_case, name, test, dropped):
    table, expected = read_case(name)
    model, keywords = CASES[name]
    restricted = model.fit(table, fix={f"beta[{column}]": 0.0 for column in dropped}, **keywords)

    result = mle.lr_test(restricted, model.fit(table, **keywords))

    assert result.df == expected[test]["df"]
    assert result.statistic == pytest.approx(expected[test]["statistic"], abs=1e-6)
    assert result.pvalue == pytest.approx(expected[test]["p_value"], rel=1e-5)


def test_perfect_prediction_keeps_the_intercept_that_stata_reports(read_case):
    table, expected = read_case("perfect_prediction_logit")

    fit = fit_with_warning(logit, table, X="~ x", freq_weights="freq")

    assert_diagnosis(fit, "diverging", "beta[x]")
    error = expected["std_errors"]["intercept"]
    intercept, slope = fit.params["beta"]
    assert intercept == pytest.approx(expected["estimates"]["intercept"], abs=1e-4 * error)
    assert fit.se["beta"][0] == pytest.approx(error, rel=1e-5)
    assert slope > 0
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-6)
    assert (fit.nobs, fit.nparams) == (expected["n_obs"], expected["n_params"])


@pytest.mark.parametrize("name", OBJECTIVES)
def test_optimiser_exercise_without_data(read_case, name):
    starts, expected = read_case("optimiser_test_functions")
    expected = expected["problems"][name]
    start = starts.set_index("problem").loc[name].dropna().to_numpy(float)

    fit = mle.model(v=start)(OBJECTIVES[name]).fit()

    assert_solved(fit, expected["loglik"], **estimates_and_errors(expected))
    information = np.array(expected["observed_information"])
    assert_allclose(fit.information, information, rtol=0, atol=2e-5 * information.max())
    assert np.isnan(fit.nobs) and np.isnan(fit.bic)


def test_a_start_at_the_minimum_is_not_reported_as_a_maximum():
    @mle.model(v=0.0)
    def cap(v):
        return v**2 - 5

    fit = fit_with_warning(cap)

    assert_diagnosis(fit, "unbounded", "v")
