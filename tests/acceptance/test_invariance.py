"""Changing how the data are written down changes the answer only as the mathematics says."""

import numpy as np
import pytest
from common_models import linear, logit, negative_binomial, poisson, tobit, weibull_survival
from fit_checks import assert_solved

ROWS = 150


def censored_lifetimes(rng, eta):
    life = np.exp(eta) * rng.weibull(1.5, ROWS)
    return {"time": np.minimum(life, 3.0), "died": (life < 3.0).astype(int)}


FAMILIES = {
    "linear": (linear, lambda rng, eta: {"y": rng.normal(eta)}),
    "logit": (logit, lambda rng, eta: {"y": (rng.logistic(eta) > 0).astype(int)}),
    "poisson": (poisson, lambda rng, eta: {"y": rng.poisson(np.exp(eta))}),
    "negative_binomial": (
        negative_binomial,
        lambda rng, eta: {"y": rng.negative_binomial(1, 1 / (1 + np.exp(eta)))},
    ),
    "tobit": (tobit, lambda rng, eta: {"y": np.maximum(rng.normal(eta), 0)}),
    "weibull": (weibull_survival, censored_lifetimes),
}

pytestmark = pytest.mark.parametrize("seed", range(3))
every_family = pytest.mark.parametrize("family", FAMILIES)


def simulate(family, seed):
    model, draw_response = FAMILIES[family]
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, 2))])
    return rng, model, {"X": X, **draw_response(rng, X @ rng.uniform(0.2, 0.7, 3))}


def estimates_of(fit):
    return {name: (fit.params[name], fit.se[name]) for name in fit.params}


def take_rows(data, rows):
    return {name: column[rows] for name, column in data.items()}


def assert_follows_design(model, data, change):
    """Under the design ``X @ change`` the coefficients are ``inv(change) @ beta``."""
    original = model.fit(data)
    inverse = np.linalg.inv(change)
    errors = np.sqrt(np.diag(inverse @ original.cov[:3, :3] @ inverse.T))
    expected = estimates_of(original) | {"beta": (inverse @ original.params["beta"], errors)}

    assert_solved(model.fit(data | {"X": data["X"] @ change}), original.loglik, **expected)


@every_family
def test_rescaling_columns_rescales_their_coefficients(family, seed):
    rng, model, data = simulate(family, seed)
    huge, tiny = 10 ** rng.uniform(3, 9), -(10 ** -rng.uniform(3, 9))

    assert_follows_design(model, data, np.diag([1, huge, tiny]))


@every_family
def test_shifting_a_column_moves_only_the_intercept(family, seed):
    rng, model, data = simulate(family, seed)
    change = np.eye(3)
    change[0, 1] = 10 ** rng.uniform(3, 6)

    assert_follows_design(model, data, change)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize("family", ["linear", "tobit"])
def test_rescaling_the_response_rescales_every_parameter(family, seed, unit):
    _, model, data = simulate(family, seed)
    original = model.fit(data)

    fit = model.fit(data | {"y": data["y"] * unit})

    # Only densities change with the unit; a censored row contributes a probability.
    loglik = original.loglik - np.count_nonzero(data["y"]) * np.log(unit)
    expected = {name: unit * np.array(pair) for name, pair in estimates_of(original).items()}
    assert_solved(fit, loglik, **expected)


@every_family
def test_permuting_rows_changes_nothing(family, seed):
    rng, model, data = simulate(family, seed)
    original = model.fit(data)

    fit = model.fit(take_rows(data, rng.permutation(ROWS)))

    assert_solved(fit, original.loglik, **estimates_of(original))


@pytest.mark.parametrize("cov", ["observed", "robust"])
@every_family
def test_frequency_weights_equal_repeated_rows(family, seed, cov):
    rng, model, data = simulate(family, seed)
    counts = rng.permutation(np.arange(ROWS) % 5)  # zeros included
    repeated = model.fit(take_rows(data, np.repeat(np.arange(ROWS), counts)), cov=cov)

    fit = model.fit(data, freq_weights=counts, cov=cov)

    assert_solved(fit, repeated.loglik, **estimates_of(repeated))
    assert fit.nobs == repeated.nobs
    assert fit.bic == pytest.approx(repeated.bic, abs=2e-6)
