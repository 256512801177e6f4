import jax
import jax.scipy.stats
import mpmath as mp
import numpy as np
import pytest
import scipy.stats
from exact_derivatives import check
from numpy.testing import assert_allclose

from mlejax import stats

INF = np.inf


def test_censored_gamma_in_both_tails_and_at_infinite_limits():
    def reference(lower, upper, a, scale):
        if lower == upper:
            return (a - 1) * mp.log(lower / scale) - lower / scale - mp.log(mp.gamma(a) * scale)
        return mp.log(mp.gammainc(a, max(lower, 0) / scale, upper / scale, regularized=True))

    limits = [(1, 3), (2, 2), (0, 1), (-INF, 1), (4, INF), (1200, 1201), (1e-9, 2e-9)]
    check(
        lambda lower, upper, a, scale: stats.censored(stats.gamma, lower, upper, a, scale=scale),
        reference,
        [(*pair, 2.5, 1.5) for pair in limits],
        free=[2, 3],
    )


@pytest.mark.parametrize(("norm", "far"), [(jax.scipy.stats.norm, 12), (stats.norm, 1e4)])
def test_censored_normal(norm, far):
    def reference(lower, upper, loc, scale):
        if lower == upper:
            return mp.log(mp.npdf(lower, loc, scale))
        low, high = (lower - loc) / scale, (upper - loc) / scale
        return mp.log(mp.ncdf(-low) - mp.ncdf(-high) if low > 0 else mp.ncdf(high) - mp.ncdf(low))

    limits = [(-1, 2), (1, 1), (-INF, 0), (0, INF), (-INF, INF), (far, far + 1), (-far - 1, -far)]
    points = [(*pair, 0.3, 1.2) for pair in limits]
    check(lambda *args: stats.censored(norm, *args), reference, points, free=[2, 3])


def test_a_limit_on_the_edge_of_a_jax_distribution_leaves_the_gradient_finite():
    def log_mass(scale):
        return stats.censored(jax.scipy.stats.expon, 0.0, 1.0, scale=scale)

    assert_allclose(jax.jit(jax.grad(log_mass))(1.0), -1 / np.expm1(1))


def test_limits_on_counts_are_inclusive():
    lower, upper = np.array([2, 3, 5, 0, 1.5]), np.array([4, 3, INF, INF, 2.5])
    pmf = scipy.stats.poisson.pmf(np.arange(60), 2.5)
    expected = [pmf[2:5].sum(), pmf[3], pmf[5:].sum(), 1, pmf[2]]
    assert_allclose(np.exp(stats.censored(stats.poisson, lower, upper, 2.5)), expected)

    found = stats.truncated(stats.poisson, np.arange(5), 1, INF, 2.5)
    assert_allclose(np.exp(found), np.r_[0, pmf[1:5]] / (1 - pmf[0]))


def test_truncated_normal_matches_scipy():
    x = np.array([39.0, 40.0, 40.5, 42.0])
    for upper in (41, INF):
        expected = scipy.stats.truncnorm.logpdf(x, 40, upper)
        assert_allclose(stats.truncated(stats.norm, x, 40, upper), expected, rtol=1e-11)


def test_reversed_missing_and_impossible_limits():
    lower, upper = np.array([2, np.nan, 1, -3]), np.array([1, 1, np.nan, -2])
    assert_allclose(stats.censored(stats.weibull, lower, upper, 2), [np.nan] * 3 + [-INF])
