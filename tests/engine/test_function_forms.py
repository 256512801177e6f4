"""Whatever a function returns, and whatever JAX code is in it, its derivatives are exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import mlejax as mle

Y = np.random.default_rng(0).normal(3, 1, 40)


def by_scan(m):
    return jax.lax.scan(lambda total, _: (total + m / 2, None), 0.0, length=4)[0]


def by_while(m):
    return jax.lax.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1] + m / 2), (0, 0.0))[1]


by_vjp = jax.custom_vjp(lambda m: 2 * m)
by_vjp.defvjp(lambda m: (by_vjp(m), None), lambda _, slope: (2 * slope,))


def on_host(m):
    return jax.pure_callback(
        lambda m: np.asarray(2 * m), jax.typeof(m), m, vmap_method="sequential"
    )


by_callback = jax.custom_vjp(on_host)
by_callback.defvjp(lambda m: (on_host(m), None), lambda _, slope: (on_host(slope),))


def by_interp(m):
    return jnp.interp(m, jnp.array([-9.0, -1.0, 9.0]), jnp.array([-18.0, -2.0, 18.0]))


@pytest.mark.parametrize("double", [by_scan, by_while, by_vjp, by_callback, by_interp])
def test_any_way_of_doubling_halves_the_estimate_and_error(double):
    fit = mle.model(m=0.5)(lambda m, y: norm.logpdf(y, double(m))).fit(y=Y)
    assert fit.params["m"] == pytest.approx(Y.mean() / 2)
    assert fit.se["m"] == pytest.approx(0.5 / 40**0.5)


@pytest.mark.parametrize(
    ("function", "data", "nobs"),
    [
        (lambda m, y: norm.logpdf(y, m).sum(), {"y": Y}, 40),
        (lambda m, y: -0.5 * (y - m) @ (y - m), {"y": Y}, 40),
        (lambda m, y: m * y.sum() - 20 * m**2, {"y": Y}, np.nan),
        (lambda m, y: norm.logpdf(y, m).sum(keepdims=True), {"y": Y}, np.nan),
        (lambda m, y: len(y) * norm.logpdf(y, m).mean(), {"y": Y}, 40),
        (lambda m, y: -20 * (y.mean() - m) ** 2, {"y": Y}, np.nan),
        (lambda m, y: norm.logpdf(y, m), {"y": Y.reshape(10, 4)}, 40),
        (lambda m, a, b: (norm.logpdf(a, m), norm.logpdf(b, m)), {"a": Y[:9], "b": Y[9:]}, 40),
        (lambda m, y: (norm.logpdf(y, m), norm.logpdf(Y[0], m)), {"y": Y[1:]}, 39),
        (lambda m: norm.logpdf(Y, m), {}, 40),
        (lambda m: -20 * (m - Y.mean()) ** 2, {}, np.nan),
    ],
)
def test_terms_totals_and_tuples_give_the_mean(function, data, nobs):
    fit = mle.model(m=0.0)(function).fit(**data)
    assert fit.params["m"] == pytest.approx(Y.mean())
    assert fit.se["m"] == pytest.approx(40**-0.5)
    assert fit.nobs == pytest.approx(nobs, nan_ok=True)
    assert np.isnan(fit.bic) == np.isnan(nobs)


def test_draws_from_a_captured_random_key():
    key = jax.random.key(0)
    model = mle.model(m=0.0)(lambda m, y: norm.logpdf(y, m + jax.random.normal(key, y.shape)))
    assert model.fit(y=Y).params["m"] == pytest.approx(np.mean(Y - jax.random.normal(key, (40,))))


def test_the_users_arrays_are_not_changed():
    y, start = Y.copy(), np.array([1.0, 2.0])
    model = mle.model(p=mle.positive(start))(lambda p, y: norm.logpdf(y, p[0], p[1]))
    assert model.fit(y=y, start={"p": start}).converged
    assert (y == Y).all() and y.flags.writeable
    assert start.tolist() == [1, 2]
