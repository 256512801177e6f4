"""Ordinary models whose compiled kernels have constant operands or cured derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle


def test_euler_steps_in_a_fori_loop():
    @mle.model(rate=0.8, sigma=mle.positive(0.1))
    def growth(rate, sigma, t, y):
        def step(_, x):
            return x + t / 20 * rate * x * (1 - x)

        return norm.logpdf(y, jax.lax.fori_loop(0, 20, step, jnp.full_like(t, 0.1)), sigma)

    t = np.linspace(0, 5, 200)
    y = np.random.default_rng(0).normal(1 / (1 + 9 * np.exp(-t)), 0.02)

    def residuals(rate):
        x = 0.1
        for _ in range(20):
            x = x + t / 20 * rate * x * (1 - x)
        return y - x

    expected = scipy.optimize.least_squares(residuals, 1.0, xtol=1e-12).x[0]
    assert_allclose(growth.fit(t=t, y=y).params["rate"], expected, rtol=1e-6)


def test_a_scan_that_carries_a_counter():
    @mle.model(rho=0.8, sigma=mle.positive())
    def autoregression(rho, sigma, y):
        def step(carry, value):
            i, mean = carry
            return (i + 1, rho * value), jnp.where(i > 0, mean, 0.0)

        return norm.logpdf(y, jax.lax.scan(step, (0, 0.0), y)[1], sigma)

    y = np.convolve(np.random.default_rng(0).normal(size=200), [1, 0.6, 0.3], "same")
    expected = y[1:] @ y[:-1] / (y[:-1] @ y[:-1])
    assert_allclose(autoregression.fit(y=y).params["rho"], expected, rtol=1e-6)
    assert_allclose(autoregression.fit_many(y=[y] * 70).params["rho"], expected, rtol=1e-6)


def test_a_negative_binomial_on_calendar_year():
    @mle.model(beta=mle.coefficients("X"), dispersion=mle.positive())
    def counts(beta, dispersion, X, y):
        return mle.stats.negative_binomial.logpmf(y, jnp.exp(X @ beta), dispersion)

    rng = np.random.default_rng(0)
    year = np.repeat(np.arange(2001, 2021), 4)
    y = rng.poisson(rng.gamma(3, np.exp(1 + 0.05 * (year - 2010)) / 3))
    peer = sm.NegativeBinomial(y, sm.add_constant(year - 2010)).fit(disp=0, gtol=1e-9, maxiter=200)
    found = counts.fit({"year": year, "y": y}, X="~ year").params
    assert_allclose([found["beta"][1], found["dispersion"]], peer.params[1:], rtol=1e-4)
