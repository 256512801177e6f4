"""Models, simulated data and independent answers for the tests of large and batched fits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy.special import expit

import mlejax as mle


@mle.model(beta=mle.coefficients("X"))
def logit(beta, X, y):
    eta = X @ beta
    return y * eta - jax.nn.softplus(eta)


@mle.model(beta=mle.coefficients("X"))
def poisson(beta, X, y):
    eta = X @ beta
    return y * eta - jnp.exp(eta) - gammaln(y + 1.0)


@mle.model(mu=0.0, sigma=mle.positive())
def normal(mu, sigma, y):
    return norm.logpdf(y, mu, sigma)


@mle.model(rate=mle.positive())
def exponential(rate, t):
    return jnp.log(rate) - rate * t


def logit_data(shape, columns, seed=0):
    """A design with an intercept and outcomes of 0.0 and 1.0; `shape` is that of the outcomes."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(*np.atleast_1d(shape), columns))
    X[..., 0] = 1
    beta = np.linspace(-1, 1, columns) / np.sqrt(columns)
    return X, (rng.random(shape) < expit(X @ beta)).astype(float)


def logit_answer(X, y, weights=1.0, robust=False):
    """Estimates, errors and the log-likelihood, by the textbook iteration."""
    X, beta = np.asarray(X, float), np.zeros(X.shape[1])
    for _ in range(50):
        p = expit(X @ beta)
        cov = np.linalg.inv((X.T * (weights * p * (1 - p))) @ X)
        step = cov @ (X.T @ (weights * (y - p)))
        beta = beta + step
        if np.abs(step).max() < 1e-10:
            break
    if robust:
        cov = cov @ (X.T * (weights * (y - p)) ** 2) @ X @ cov
    loglik = np.sum(weights * (y * (X @ beta) - np.logaddexp(0, X @ beta)))
    return beta, np.sqrt(np.diag(cov)), loglik


def normal_answer(y, weights=None):
    count = len(y) if weights is None else weights.sum()
    mu = np.average(y, weights=weights)
    sigma = np.sqrt(np.average((y - mu) ** 2, weights=weights))
    loglik = -count * (np.log(2 * np.pi * sigma**2) + 1) / 2
    return np.array([mu, sigma]), sigma / np.sqrt([count, 2 * count]), loglik


def assert_answer(fit, estimates, errors, loglik=None):
    """Estimates within 1e-4 of a standard error, and errors to five digits."""
    table = fit.to_frame()
    assert fit.converged
    assert_allclose((table["estimate"] - estimates) / errors, 0, atol=1e-4)
    assert_allclose(table["se"], errors, rtol=1e-5)
    if loglik is not None:
        assert_allclose(fit.loglik, loglik, rtol=1e-10)
