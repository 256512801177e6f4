import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.stats
from exact_derivatives import (
    assert_matches,
    beta_tails,
    both_tails,
    check,
    from_mpmath,
    gamma_tails,
)
from numpy.testing import assert_allclose

from mlejax import stats

# Each reference gives the log density, logcdf and logsf.


def gamma(x, a):
    return (a - 1) * mp.log(x) - x - mp.loggamma(a), *gamma_tails(a, x)


def beta(x, a, b):
    return mp.log(x ** (a - 1) * (1 - x) ** (b - 1) / mp.beta(a, b)), *beta_tails(a, b, x)


def t(x, df):
    pdf = (1 + x * x / df) ** (-(df + 1) / 2) / (mp.sqrt(df) * mp.beta(df / 2, 0.5))
    if abs(x) < 1:
        half = x * mp.hyp2f1(0.5, (df + 1) / 2, 1.5, -x * x / df) / mp.beta(df / 2, 0.5)
        return mp.log(pdf), *both_tails(0.5 + half / mp.sqrt(df), False)
    tail = mp.exp(beta_tails(df / 2, mp.mpf(0.5), df / (df + x * x))[0]) / 2
    return mp.log(pdf), *both_tails(tail, x > 0)


def lognorm(x, s):
    z = mp.log(x) / s
    return mp.log(mp.npdf(z) / (x * s)), *both_tails(mp.ncdf(-abs(z)), z > 0)


def fisk(x, c):
    return mp.log(c * x ** (c - 1) / (1 + x**c) ** 2), -mp.log1p(x**-c), -mp.log1p(x**c)


def log1mexp(h):
    return mp.log(-mp.expm1(-h)) if h < 1 else mp.log1p(-mp.exp(-h))


def weibull(x, c):
    return mp.log(c * x ** (c - 1)) - x**c, log1mexp(x**c), -(x**c)


def gev(x, shape):
    h = mp.exp(-mp.log1p(shape * x) / shape)
    return (1 + shape) * mp.log(h) - h, -h, log1mexp(h)


def genpareto(x, c):
    h = mp.log1p(c * x) / c
    return -(1 + c) * h, log1mexp(h), -h


def poisson(k, mu):
    return k * mp.log(mu) - mu - mp.loggamma(k + 1), *gamma_tails(k + 1, mu)[::-1]


def binom(k, n, p):
    masses = [mp.binomial(n, j) * p**j * (1 - p) ** (n - j) for j in range(int(n) + 1)]
    below, above = mp.fsum(masses[: int(k) + 1]), mp.fsum(masses[int(k) + 1 :])
    return mp.log(masses[int(k)]), *both_tails(min(below, above), above < below)


def negative_binomial_logpmf(k, mean, dispersion):
    rising = mp.fsum(mp.log1p(j * dispersion) for j in range(int(k)))
    spread = (k + 1 / dispersion) * mp.log1p(dispersion * mean)
    return rising + k * mp.log(mean) - spread - mp.loggamma(k + 1)


def negative_binomial(k, mean, dispersion):
    masses = [negative_binomial_logpmf(mp.mpf(j), mean, dispersion) for j in range(int(k) + 1)]
    return masses[-1], *both_tails(mp.fsum(map(mp.exp, masses)), False)


# fmt: off
CASES = {
    gamma: [(1, 1), (3, 2), (2.99, 2), (800, 2), (1e8, 3.5), (1e-30, 4), (0.5, 0.01), (1.2, 0.01),
            (20, 16), (5, 300), (1e5, 1e5), (100_700, 1e5), (99_000, 1e5)],
    beta: [(0.5, 1, 3), (0.3, 2, 3), (0.9, 10, 20), (1e-20, 3, 0.5), (1 - 1e-9, 0.5, 40),
           (0.2, 0.01, 0.02), (0.5005, 1e5, 1e5), (0.01, 500, 800), (3e-9, 2, 1e9)],
    t: [(0, 3), (1e-9, 1), (-0.7, 0.3), (1.5, 4), (-2.5, 30), (1e12, 2.5), (-50, 200), (2, 1e4)],
    lognorm: [(1, 1), (0.3, 0.5), (1e-9, 1.02), (1e9, 0.01), (50, 0.3), (50, 0.25)],
    fisk: [(1, 1), (0.4, 3), (1e-30, 20), (1e30, 20), (7, 0.2)],
    weibull: [(1, 1), (0.3, 2), (0.32, 2), (1e-40, 10), (30, 3), (6, 2), (5, 0.1)],
    gev: [(0, 0), (1.5, 0), (-3, 1e-9), (900, 0), (2, 0.0149), (2, -0.0151), (1e9, 0.5),
          (1.9, -0.5)],
    genpareto: [(1.5, 0), (1e-12, 0.3), (3, -1e-9), (900, 0), (1e9, 0.5), (1.9, -0.5)],
    poisson: [(0, 1), (3, 2.5), (2, 900), (200, 0.1), (10_000, 10_050)],
    binom: [(0, 1, 0.5), (3, 10, 0.4), (2, 200, 0.99), (150, 200, 1e-6)],
    negative_binomial: [(0, 2, 0.5), (7, 3, 2), (4, 5, 0.01), (60, 1, 0.2)],
}
# fmt: on
FREE = {poisson: [1], binom: [2], negative_binomial: [1, 2]}


def three_logs(dist):
    log_density = dist.logpmf if hasattr(dist, "logpmf") else dist.logpdf
    return lambda *args: jnp.stack([log_density(*args), *dist.logtails(*args)])


@pytest.mark.parametrize("reference", CASES, ids=lambda f: f.__name__)
def test_values_and_two_derivatives_match_mpmath_and_are_finite_off_the_support(reference):
    logs = three_logs(getattr(stats, reference.__name__))
    points = CASES[reference]
    free = FREE.get(reference, list(range(len(points[0]))))
    edges = [(x, *points[1][1:]) for x in (-np.inf, -1.0, 0.0, 1.0, 1e3, np.inf)]

    def slopes(point):
        slope, value = jax.jacrev(lambda p: (logs(*p),) * 2, has_aux=True)(point)
        return slope, (value, slope)

    everything = jax.jit(jax.vmap(jax.jacfwd(slopes, has_aux=True)))
    hessian, (value, slope) = jax.device_get(everything(np.array(points + edges, float)))

    assert np.isfinite(slope).all() and np.isfinite(hessian).all()
    assert value[len(points)].tolist() == [-np.inf, -np.inf, 0]
    assert value[-1].tolist() == [-np.inf, 0, -np.inf]
    for row, point in enumerate(points):
        expected = from_mpmath(reference, point, free)
        for i in range(3):
            found = value[row, i], slope[row, i], hessian[row, i]
            assert_matches(found, [part[..., i] for part in expected], point, free)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("gamma", {"a": 1}),
        ("beta", {"a": 2, "b": 0.5}),
        ("t", {"df": 4}),
        ("t", {"df": np.inf}),
        ("norm", {}),
        ("logistic", {}),
        ("lognorm", {"s": 0.7}),
        ("fisk", {"c": 2}),
        ("weibull_min", {"c": 1}),
        ("genextreme", {"c": 0.4}),
        ("genextreme", {"c": -0.4}),
        ("genpareto", {"c": -0.4}),
        ("poisson", {"mu": 3}),
        ("binom", {"n": 6, "p": 0.3}),
    ],
)
def test_arguments_and_support_are_those_of_scipy(name, shapes):
    x = np.array([-9, 0, 1, 2, 2.5, 4, 7, 12, np.nan])
    ours, theirs = getattr(stats, name), getattr(scipy.stats, name)
    discrete = hasattr(ours, "logpmf")
    arguments = shapes | ({"loc": 1} if discrete else {"loc": 1, "scale": 2})
    for method in ("logpmf" if discrete else "logpdf", "logcdf", "logsf", "cdf", "sf"):
        expected = getattr(theirs, method)(x, **arguments)
        assert_allclose(getattr(ours, method)(x, **arguments), expected, rtol=1e-10, atol=1e-15)


def test_negative_binomial_is_accurate_down_to_the_poisson_limit():
    dispersions = [0, 1e-14, 1e-8, 1e-4, 0.004, 0.066, 0.067, 3, 1e3]
    points = [(k, mean, d) for k, mean in [(0, 2), (1, 0.1), (7, 3), (90, 50)] for d in dispersions]
    check(stats.negative_binomial.logpmf, negative_binomial_logpmf, points, free=[1, 2])


def test_counts_have_their_true_slope_at_a_mean_of_zero():
    assert jax.grad(stats.poisson.logpmf, 1)(0, 0.0) == -1
    assert jax.grad(stats.binom.logpmf, 2)(0, 5, 0.0) == -5
    assert jax.grad(stats.binom.logpmf, 2)(5, 5, 1.0) == 5
