"""Mixed models and REML against lme4, glmmTMB and nlme."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import binom, norm
from numpy.testing import assert_allclose

import mlejax as mle


def load(shared, name):
    folder = shared / "reference" / name
    expected = json.loads((folder / "case.json").read_text())["expected"]
    return pd.read_csv(folder / "data.csv"), expected


def assert_matches(fit, expected):
    assert fit.converged and not fit.problems
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-6)
    for name, estimate in expected["estimates"].items():
        assert_allclose(fit.params[name], estimate, rtol=1e-5, err_msg=name)
        assert_allclose(fit.se[name], expected["std_errors"][name], rtol=1e-5, err_msg=name)


def assert_matches_ml(fit, expected):
    assert_matches(fit, expected)
    assert (fit.nobs, fit.nparams) == (expected["n_obs"], expected["n_params"])
    assert fit.bic == pytest.approx(expected["bic"], abs=1e-5)
    assert_allclose(fit.cov, expected["vcov"], rtol=1e-4, atol=1e-6)


def assert_matches_reml(fit, expected, name):
    assert_matches(fit, expected)
    assert_allclose(fit.params[name], expected["beta"], rtol=1e-6)
    assert_allclose(fit.se[name], expected["beta_std_errors"], rtol=1e-5)


@mle.model(beta=mle.coefficients("X"), sd_herd=mle.positive(), u=mle.random(by="herd"))
def cattle(beta, sd_herd, u, X, cases, size):
    return binom.logpmf(cases, size, jax.nn.sigmoid(X @ beta + sd_herd * u))


PERIODS = "~ period2 + period3 + period4"


def test_binomial_model_by_laplace(shared):
    data, expected = load(shared, "cattle_binomial_glmm")

    fit = cattle.fit(data, X=PERIODS, quadrature=1)

    assert_matches_ml(fit, expected)
    modes = fit.params["sd_herd"] * fit.random_effects["u"].mode
    assert_allclose(modes, expected["random_effect_modes"]["herd"], atol=1e-6)
    limits = fit.confint(method="profile", params=["sd_herd", "beta[period2]"])
    assert_allclose(limits["sd_herd"], expected["profile_ci_95"]["sd_herd"], rtol=1e-5)
    assert_allclose(limits["beta[period2]"], expected["profile_ci_95"]["beta[1]"], rtol=1e-5)


@pytest.mark.parametrize("points", [25, None])
def test_binomial_model_by_quadrature(shared, points):
    data, expected = load(shared, "cattle_binomial_glmm")

    assert_matches(cattle.fit(data, X=PERIODS, quadrature=points), expected["quadrature_25"])


def subject_effects(sd, rho, u):
    return sd * jnp.stack([u[:, 0], rho * u[:, 0] + jnp.sqrt(1 - rho**2) * u[:, 1]], axis=1)


@mle.model(
    beta=mle.coefficients("X"),
    sd=mle.positive([1.0, 1.0]),
    rho=mle.bounded(-1, 1),
    sigma=mle.positive(),
    u=mle.random(by="subject", size=2),
)
def sleep(beta, sd, rho, sigma, u, X, reaction):
    return norm.logpdf(reaction, (X * (beta + subject_effects(sd, rho, u))).sum(1), sigma)


def test_random_slopes_by_ml(shared):
    data, expected = load(shared, "sleep_random_slopes")

    fit = sleep.fit(data, X="~ days")

    assert_matches_ml(fit, expected)
    assert fit.quadrature == 1  # which is exact here
    modes = subject_effects(fit.params["sd"], fit.params["rho"], fit.random_effects["u"].mode)
    assert_allclose(modes, expected["random_effect_modes"]["subject"], atol=1e-4)


def test_random_slopes_by_reml(shared):
    data, expected = load(shared, "sleep_random_slopes")

    assert_matches_reml(sleep.fit(data, X="~ days", reml="beta"), expected["reml"], "beta")


@mle.model(
    mu=0.0,
    sd_plate=mle.positive(),
    sd_sample=mle.positive(),
    sigma=mle.positive(),
    v=mle.random(by="sample"),
    u=mle.random(by="plate"),
)
def penicillin(mu, sd_plate, sd_sample, sigma, u, v, diameter):
    return norm.logpdf(diameter, mu + sd_plate * u + sd_sample * v, sigma)


def test_crossed_effects_by_ml(shared):
    data, expected = load(shared, "penicillin_crossed_effects")

    fit = penicillin.fit(data)

    assert_matches_ml(fit, expected)
    for name, factor in ("u", "plate"), ("v", "sample"):
        modes = fit.params[f"sd_{factor}"] * fit.random_effects[name].mode
        assert_allclose(modes, expected["random_effect_modes"][factor], atol=1e-6)


def test_crossed_effects_by_reml(shared):
    data, expected = load(shared, "penicillin_crossed_effects")

    assert_matches_reml(penicillin.fit(data, reml=["mu"]), expected["reml"], "mu")


@mle.model(beta=mle.coefficients("X"), sigma2=mle.positive())
def regression(beta, sigma2, X, y):
    return norm.logpdf(y, X @ beta, jnp.sqrt(sigma2))


@pytest.mark.parametrize(
    ("name", "y", "X"),
    [("iq_normal", "iq", "~ 1"), ("iq_performance_regression", "performance", "~ iq_centred")],
)
def test_reml_without_random_effects(shared, name, y, X):
    data, expected = load(shared, name)
    expected = expected["reml"]

    fit = regression.fit(data, y=y, X=X, reml="beta")

    assert fit.converged and fit.nobs == 5
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-7)
    assert fit.aic == pytest.approx(expected["aic"], abs=1e-6)
    assert_allclose(fit.params["sigma2"], expected["sigma2"], rtol=1e-6)
    assert_allclose(fit.params["beta"], np.atleast_1d(expected["coefficients"]), rtol=1e-6)
    assert_allclose(fit.se["beta"], np.atleast_1d(expected["std_errors"]), rtol=1e-6)
