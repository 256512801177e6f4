"""Models at module level, where another process can import them, and a check of sameness."""

import jax
import numpy as np
from jax.scipy.stats import norm
from numpy.testing import assert_array_equal

import mlejax as mle


@mle.model(mu=0.0, sigma=mle.positive())
def normal(mu, sigma, y):
    return norm.logpdf(y, mu, sigma)


@mle.model(beta=mle.coefficients("X"), sigma=mle.positive())
def regression(beta, sigma, X, y):
    return norm.logpdf(y, X @ beta, sigma)


AWKWARD = ["US$ per $^", "_größe, a\\b"]  # the first is not even valid mathematics


def sample(seed=0, rows=40):
    return np.random.default_rng(seed).normal(3.0, 2.0, rows)


def table(seed=0):
    a, b, noise = np.random.default_rng(seed).normal(size=(3, 40))
    return {AWKWARD[0]: a, AWKWARD[1]: a + b, "twin": a, "y": 1 + 2 * a + noise}


def fit_normal(model, y):
    return model.fit(y=y)


def assert_same_result(found, expected):
    """Every public figure, to the last bit."""
    assert type(found) is type(expected)
    for member in ("names", "title", "path", "cov_type", "problems"):
        assert getattr(found, member) == getattr(expected, member)
    figures = "cov information gradient loglik penalty nobs nparams aic aicc bic iterations"
    for member in [*figures.split(), "converged"]:
        assert_array_equal(getattr(found, member), getattr(expected, member), strict=True)
    trees = [(result.params, result.se, result.confint(0.9)) for result in (found, expected)]
    for ours, theirs in zip(*map(jax.tree.leaves, trees), strict=True):
        assert_array_equal(ours, theirs, strict=True)
    assert repr(found.history) == repr(expected.history)  # NaN is not equal to itself
    assert str(found) == str(expected)
    assert found._repr_html_() == expected._repr_html_()
