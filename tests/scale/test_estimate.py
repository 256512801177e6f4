"""`model.estimate` under JAX's transformations, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scale_models import exponential, logit, logit_answer, logit_data, normal
from scipy.special import expit

import mlejax as mle

SAMPLES = np.random.default_rng(0).normal(3, 2, (5, 20))
Y = SAMPLES[0]


def test_under_jit_and_vmap_a_failure_is_nan_and_spoils_no_other():
    samples = SAMPLES.copy()
    samples[1, 4], samples[3] = np.nan, 2.0
    found = jax.jit(jax.vmap(lambda y: normal.estimate(y=y)))(samples)
    samples[3] = np.nan  # the likelihood of a constant sample is unbounded
    assert_allclose(found["mu"], samples.mean(1), rtol=1e-8)
    assert_allclose(found["sigma"], samples.std(1), rtol=1e-8)


def test_first_and_second_derivatives_in_the_data():
    def sigma(y):
        return normal.estimate({"y": y})["sigma"]

    assert_allclose(jax.jit(jax.grad(sigma))(Y), (Y - Y.mean()) / (20 * Y.std()), atol=1e-8)
    assert_allclose(jax.jit(jax.hessian(sigma))(Y), jax.hessian(jnp.std)(Y), atol=1e-8)


def test_derivative_in_the_weights_is_the_influence_of_each_row():
    X, y = logit_data(80, 2)
    table = pd.DataFrame({"x": X[:, 1], "y": y})

    def beta(weights):
        return logit.estimate(table, X="~ x", freq_weights=weights)["beta"]

    p = expit(X @ logit_answer(X, y)[0])
    influence = np.linalg.solve((X.T * p * (1 - p)) @ X, X.T * (y - p))
    assert_allclose(jax.jit(jax.jacfwd(beta))(np.ones(80)), influence, atol=1e-7)


def test_traced_columns_make_a_matrix_and_separation_is_nan():
    X, y = logit_data(80, 2)

    @jax.jit
    def beta(x, y):
        return logit.estimate({"one": X[:, 0], "x": x, "y": y}, X=["one", "x"])["beta"]

    assert_allclose(beta(X[:, 1], y), logit_answer(X, y)[0], atol=1e-7)
    assert np.isnan(beta(X[:, 1], 1.0 * (X[:, 1] > 0))).all()
    with pytest.raises(mle.InputError, match="traced column"):
        jax.jit(lambda x: logit.estimate({"x": x, "y": y}, X="~ x"))(X[:, 1])


def test_traced_fixed_value_and_start():
    def sigma(mu, y):
        return normal.estimate(y=y, fix={"mu": mu}, start={"sigma": lambda y: y.std()})["sigma"]

    value, slope = jax.jit(jax.value_and_grad(sigma))(1.0, Y)
    expected = np.sqrt(np.mean((Y - 1) ** 2))
    assert_allclose([value, slope], [expected, (1 - Y.mean()) / expected], rtol=1e-8)


def test_traced_element_beside_a_simplex_and_a_stray_index():
    @mle.model(p=mle.simplex(3), mu=np.zeros(3))
    def classes(p, mu, kind, y):
        return jnp.log(p[kind]) + norm.logpdf(y, mu[kind])

    kind = np.arange(20) % 3
    run = jax.jit(lambda kind, first: classes.estimate(kind=kind, y=Y, fix={"mu[0]": first}))
    found = run(kind, 0.5)
    assert_allclose(found["p"], np.bincount(kind) / 20, rtol=1e-7)
    assert_allclose(found["mu"], [0.5, Y[1::3].mean(), Y[2::3].mean()], rtol=1e-7)
    assert np.isnan(run(np.r_[3, kind[1:]], 0.5)["p"]).all()


def test_gradient_in_shared_and_captured_values():
    def mu(scale, shift):
        model = mle.model(mu=0.0)(lambda mu, table, y: norm.logpdf(y, scale * mu + table[1]))
        return model.estimate(y=Y, table=mle.shared(shift))["mu"]

    by_scale, by_shift = jax.jit(jax.grad(mu, (0, 1)))(2.0, np.array([0.0, 1.0]))
    assert_allclose(by_scale, -(Y.mean() - 1) / 4, rtol=1e-8)
    assert_allclose(by_shift, [0, -0.5], atol=1e-8)


def test_data_that_fit_refuses_gives_nan_and_a_nan_gradient():
    @mle.model(mu=0.0)
    def clipped(mu, y):
        return norm.logpdf(jnp.where(y > 0, y, 0.0), mu)

    run = jax.jit(jax.value_and_grad(lambda y, w: clipped.estimate(y=y, freq_weights=w)["mu"]))
    ones = np.ones(20)
    assert_allclose(run(Y, ones)[0], np.maximum(Y, 0).mean(), rtol=1e-8)
    for y, weights in ((np.r_[np.nan, Y[1:]], ones), (Y, np.r_[-1, ones[1:]]), (Y, 0 * ones)):
        value, slope = run(y, weights)
        assert np.isnan(value)
        assert np.isnan(slope[y > 0]).all()


def test_plain_call_from_an_earlier_fit_with_a_positional_array():
    waits = 1e4 * np.abs(Y)
    rate = exponential.estimate(waits, start=exponential.fit(waits[:5]))["rate"]
    assert_allclose(rate, 1 / waits.mean(), rtol=1e-8)
    rate = jax.jit(exponential.estimate)(waits)["rate"]
    assert_allclose(rate, 1 / waits.mean(), rtol=1e-8)
    with pytest.raises(mle.InputError, match="Use `fit`"):
        exponential.estimate(waits, cov="robust")


def test_no_regular_maximum_is_missed_over_many_scales():
    rng = np.random.default_rng(1)
    samples = rng.normal(rng.normal(0, 5, (4000, 1)), rng.lognormal(0, 2, (4000, 1)), (4000, 20))
    found = jax.jit(jax.vmap(lambda y: normal.estimate(y=y)))(samples)
    assert_allclose(found["sigma"], samples.std(1), rtol=1e-6)
