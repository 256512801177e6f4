"""Inference on the reference cases, against the figures of R packages."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from common_models import logit, meta_analysis
from fit_checks import may_be_multimodal
from jax.scipy import special, stats
from numpy.testing import assert_allclose

import mlejax as mle


def assert_intervals(fit, expected):
    found = fit.confint(method="profile", params=list(expected))
    for label, limits in expected.items():
        limits = [np.inf if limit is None else limit for limit in limits]
        assert_allclose(found[label], limits, rtol=1e-5, err_msg=label)


def assert_test(test, expected):
    assert test.df == expected["df"]
    assert_allclose(
        [test.statistic, test.pvalue], [expected["statistic"], expected["p_value"]], rtol=1e-6
    )


@may_be_multimodal
@pytest.mark.parametrize(
    "name",
    [
        "affairs_tobit",
        "geyser_normal_mixture",
        "grades_logit",
        "iq_normal",
        "iq_performance_regression",
        "lung_cancer_weibull_aft",
        "normal_mean_known_sd",
        "normal_small_sample",
        "right_turns_poisson",
        "school_absence_negative_binomial",
        "sea_level_gev",
        "serving_size_gamma",
        "serving_size_weibull",
        "wine_ordered_logit",
    ],
)
def test_profile_intervals(fitted, name):
    fit, expected = fitted(name)
    assert_intervals(fit, expected["profile_ci_95"])


@pytest.mark.parametrize(
    "name", ["grades_logit", "exchange_rate_garch", "housing_ordered_logit_frequency_weights"]
)
def test_refit_gives_sandwich_and_outer_product_errors(fitted, name):
    fit, expected = fitted(name)
    for cov, key in ("robust", "std_errors_hc0"), ("opg", "std_errors_opg"):
        for parameter, errors in expected.get(key, {}).items():
            assert_allclose(fit.refit(cov=cov).se[parameter], errors, rtol=1e-5)


@pytest.mark.parametrize("groups", ["id", "year", "id_and_year"])
def test_clustered_errors(fitted, groups):
    fit, expected = fitted("union_probit_clustered")
    for factor, key in ("stata", "adjusted"), ("none", "unadjusted"):
        clustered = fit.refit(cov=mle.cluster(*groups.split("_and_"), factor=factor))
        assert_allclose(
            clustered.se["beta"], expected["std_errors_cluster"][key][groups], rtol=1e-6
        )


@pytest.mark.parametrize("lags", [1, 4, 12])
def test_newey_west_errors(fitted, lags):
    fit, expected = fitted("driver_deaths_poisson_hac")
    errors = expected["std_errors_newey_west"][f"lag_{lags}"]
    assert_allclose(fit.refit(cov=mle.hac(lags)).se["beta"], errors, rtol=1e-6)


def test_survey_errors(case):
    table, expected = case("schools_survey_logit")
    fit = logit.fit(table, y="met_target", X="~ ell + meals + mobility", sampling_weights="weight")
    assert_allclose(fit.se["beta"], expected["std_errors_hc0"]["beta"], rtol=1e-6)
    design = fit.refit(cov=mle.robust("survey"))
    assert_allclose(design.se["beta"], expected["std_errors_design"]["weights_only"], rtol=1e-6)
    designs = {
        "weights_only": mle.survey(),
        "stratified": mle.survey(strata="stratum"),
        "stratified_with_fpc": mle.survey(strata="stratum", population="stratum_size"),
    }
    for name, errors in expected["std_errors_design"].items():
        assert_allclose(fit.refit(cov=designs[name]).se["beta"], errors, rtol=1e-6)
    with pytest.raises(mle.InputError, match="sampling weights"):
        fit.confint(method="profile")


@pytest.mark.parametrize("kind", ["derivative", "change_from_0_to_1"])
def test_average_marginal_effects(fitted, kind):
    fit, expected = fitted("union_probit_clustered")
    effects = expected["average_marginal_effects"][kind]
    slopes = effects["terms"] if kind == "derivative" else None
    kinds = {
        "observed": "observed",
        "hc0": "robust",
        "cluster_id": mle.cluster("id", factor="none"),
    }
    for key, cov in kinds.items():
        found = fit.refit(cov=cov).margins(
            lambda beta, X: special.ndtr(X @ beta), columns=effects["terms"], slopes=slopes
        )
        assert list(found.names) == effects["terms"]
        assert_allclose(found.value, effects["estimate"], rtol=1e-6)
        assert_allclose(found.se, effects["std_error"][key], rtol=1e-6)


def test_return_level(fitted):
    fit, expected = fitted("sea_level_gev")
    level = fit.derive(lambda mu, sigma, xi: mu + sigma / xi * ((-jnp.log(0.99)) ** -xi - 1))
    expected = expected["return_level_100"]
    assert_allclose(
        [level.value, level.se], [expected["estimate"], expected["std_error"]], rtol=1e-6
    )
    assert_allclose(level.confint(), expected["wald_ci_95"], rtol=1e-6)
    assert_allclose(level.confint(method="profile"), expected["profile_ci_95"], rtol=1e-6)


def test_prediction_goes_through_the_fitted_formula(fitted):
    fit, expected = fitted("lung_cancer_weibull_aft")
    patient = pd.DataFrame({"age": [60], "female": [1], "ecog": [1]})
    median = fit.derive(lambda beta, sigma, X: jnp.exp(X @ beta) * jnp.log(2) ** sigma, patient)
    expected = expected["median_time_age_60_female_ecog_1"]
    assert_allclose(
        [median.value, median.se], [[expected["estimate"]], [expected["std_error"]]], rtol=1e-6
    )


def test_three_tests(fitted):
    full, expected = fitted("birth_weight_three_tests")
    null = full.refit(fix={"beta[black]": 0.0, "beta[other]": 0.0})
    assert_test(mle.lr_test(null, full), expected["lr_test"])
    assert_test(full.wald_test(lambda beta: beta[5:]), expected["wald_test"])
    assert_test(
        full.refit(cov="robust").wald_test(lambda beta: beta[5:]), expected["wald_test_hc0"]
    )
    assert_test(
        full.wald_test(lambda beta: beta[5] - beta[6]), expected["wald_test_black_equals_other"]
    )
    assert_test(null.score_test(), expected["score_test"])
    assert_test(null.score_test(cov="opg"), expected["score_test_opg"])


def test_firth_logit(case):
    table, expected = case("endometrial_firth_logit")
    fit = logit.fit(
        table, y="high_grade", X="~ neovascular + pulsatility + height", penalty="jeffreys"
    )
    assert fit.converged
    assert_allclose(fit.params["beta"], expected["estimates"]["beta"], rtol=1e-6)
    assert_allclose(fit.se["beta"], expected["std_errors"]["beta"], rtol=1e-6)
    assert_allclose(fit.loglik, expected["unpenalised_loglik"], rtol=1e-8)
    assert_allclose(fit.loglik + fit.penalty, expected["loglik"], rtol=1e-8)
    assert_intervals(fit, expected["profile_ci_95"])


def test_interval_of_a_perfect_predictor_is_open_ended(case):
    table, expected = case("perfect_prediction_logit")
    with pytest.warns(mle.FitWarning):
        fit = logit.fit(table, X="~ x", freq_weights="freq")
    assert_intervals(fit, {"beta[x]": expected["profile_ci_95"]["slope"]})


@mle.model(m=0.0, b=mle.positive())
def laplace(m, b, y):
    return -jnp.log(2 * b) - jnp.abs(y - m) / b


@mle.model(m=mle.positive(), k=mle.positive())
def overdispersed(m, k, y):
    return stats.nbinom.logpmf(y, k, k / (k + m))


@pytest.mark.parametrize(
    ("model", "file", "label", "limits"),
    [
        (meta_analysis, "studies.csv", "v", [0.0, 0.0152307]),
        (overdispersed, "counts.csv", "k", [20.6569, np.inf]),
        (laplace, "laplace.csv", "m", [2.002657, 2.962367]),
    ],
)
def test_intervals_on_a_bound_at_infinity_and_at_a_kink(shared, model, file, label, limits):
    with pytest.warns(mle.FitWarning):
        fit = model.fit(pd.read_csv(shared / "hard-cases" / file))
    found = fit.confint(method="profile")
    assert_allclose(found.pop(label), limits, rtol=1e-5)
    for name, (lower, upper) in found.items():
        assert -np.inf < lower < fit.params[name] < upper < np.inf
