"""The vectorisable special functions against mpmath, SciPy and JAX's own."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.special
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less

from mlejax.compile import special

EPS = np.finfo(float).eps
SIZES = [0.0, 3e-308, 1e-200, 0.5, 1.0, 2.0, 3.0, 4.0, 2.0**52 + 1, 2.0**53, 1e200, 1e308, np.inf]
EDGES = np.array([*SIZES, *np.negative(SIZES), np.nan])
STOCK = {
    "log": lax.log,
    "log1p": lax.log1p,
    "lgamma": lax.lgamma,
    "digamma": lax.digamma,
    "trigamma": lambda x: lax.polygamma(1.0, x),
    "erf": lax.erf,
    "erfc": lax.erfc,
    "pow": lambda x: lax.pow(x, x),
}


def uniform(low, high):
    return np.random.default_rng(0).uniform(low, high, 150)


def decades(low, high):
    return 10 ** uniform(low, high)


GAMMA_GRID = [decades(-150, 300), decades(-3, 3), uniform(0, 5), uniform(-5, 0), -decades(-150, 2)]
# The last two are the error allowed in units of EPS and the size below which it is absolute.
ACCURACY = [
    ("log", mpmath.log, [decades(-307, 308), uniform(0.5, 2), 1 + decades(-15, 0)], 2, 0),
    ("log1p", mpmath.log1p, [decades(-307, 308), -decades(-20, 0), uniform(-1, 2)], 2, 0),
    ("lgamma", lambda x: mpmath.loggamma(x).real, GAMMA_GRID, 12, 1),
    ("digamma", mpmath.digamma, GAMMA_GRID, 8, 1),
    ("trigamma", lambda x: mpmath.psi(1, x), GAMMA_GRID, 4, 0),
    ("erf", mpmath.erf, [decades(-300, 1), uniform(-6, 6)], 2, 0),
    ("erfc", mpmath.erfc, [decades(-20, 1), uniform(-6, 6), uniform(6, 26.5)], 4, 0),
]


@pytest.mark.parametrize("case", ACCURACY, ids=lambda case: case[0])
def test_values_match_mpmath(case):
    name, exact, grids, ulps, floor = case
    x = np.concatenate(grids)
    with mpmath.workdps(30):
        expected = np.array([float(exact(mpmath.mpf(point))) for point in x])

    error = np.abs(np.asarray(getattr(special, name)(x)) - expected)

    assert_array_less(error / np.maximum(np.abs(expected), floor), ulps * EPS)


@pytest.mark.parametrize("case", ACCURACY, ids=lambda case: case[0])
def test_special_values_match_jax(case):
    name, _, _, ulps, floor = case
    x = np.append(EDGES, [1e-310, -1e-310] * (jax.default_backend() == "cpu"))  # which flushes them
    expected = np.array(STOCK[name](x))
    # JAX before 0.12 gives NaN for these limits.
    if name == "digamma":
        expected = np.where(np.abs(x) < 1e-309, np.copysign(np.inf, -x), expected)
    if name == "trigamma":
        expected = np.where(x > 1e100, scipy.special.polygamma(1, np.maximum(x, 1)), expected)

    absolute = max(ulps * EPS * floor, np.finfo(float).tiny)
    assert_allclose(getattr(special, name)(x), expected, rtol=1e-14, atol=absolute)


def test_lgamma_is_exactly_zero_at_one_and_two():
    assert_array_equal(special.lgamma(np.array([1.0, 2.0])), 0.0)


def test_power_loses_no_more_than_the_size_of_its_logarithm():
    x, y = np.meshgrid(decades(-10, 10), uniform(-25, 25))

    error = np.abs(np.asarray(special.power(x, y)) / x**y - 1)

    assert_array_less(error, 2 * EPS * (1 + np.abs(y * np.log(x))))


def test_power_follows_ieee_on_signs_zeros_and_infinities():
    x, y = np.meshgrid(EDGES, EDGES)
    expected = np.asarray(lax.pow(x, y))

    actual = np.asarray(special.power(x, y))

    assert_allclose(actual, expected, rtol=710 * EPS, atol=np.finfo(float).tiny)
    defined = ~np.isnan(expected)
    assert_array_equal(np.signbit(actual[defined]), np.signbit(expected[defined]))


@pytest.mark.parametrize("y", [2.0, np.float64(-1), 3, np.int32(-3), np.arange(150) % 4])
def test_power_takes_literal_and_integer_exponents(y):
    x = uniform(-3, 3)
    assert_allclose(special.power(x, y), x**y, rtol=1e-14)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_replacements_stand_in_for_their_primitives(platform):
    x = jnp.asarray(uniform(0.1, 0.9))
    for name, replacement in special.replacements(platform).items():
        equation = jax.make_jaxpr(STOCK[name])(x).eqns[-1]
        assert equation.primitive.name == ("polygamma" if name == "trigamma" else name)

        actual = replacement(*[x] * (2 if name == "pow" else 1), **equation.params)

        assert_allclose(actual, STOCK[name](x), rtol=1e-14, atol=1e-14)
