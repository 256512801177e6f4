import jax
import jax.extend
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from mlejax import stats
from mlejax.stats.loops import ELEMENTWISE


def test_gamma_matches_scipy_up_to_the_largest_shape():
    rng = np.random.default_rng(0)
    a = np.append(10 ** rng.uniform(-3, 7, 500), 1e7)
    x = scipy.special.gammaincinv(a, rng.uniform(0.001, 0.999, a.size)) + 1e-100
    assert_allclose(stats.gammainc(a, x), scipy.special.gammainc(a, x), rtol=1e-10)
    assert_allclose(stats.gammaincc(a, x), scipy.special.gammaincc(a, x), rtol=1e-10)


@pytest.mark.parametrize(("largest", "rtol"), [(3, 1e-10), (5, 1e-8), (7, 1e-6)])
def test_beta_matches_scipy_up_to_the_largest_shape(largest, rtol):
    rng = np.random.default_rng(0)
    a, b = 10 ** rng.uniform(-2, largest, (2, 500))
    x = np.clip(rng.beta(a, b), 1e-100, 1 - 1e-12)
    assert_allclose(stats.betainc(a, b, x), scipy.special.betainc(a, b, x), rtol=rtol)
    assert_allclose(stats.betaincc(a, b, x), scipy.special.betaincc(a, b, x), rtol=rtol)


def test_bad_arguments_and_shapes_past_the_limit_give_nan_in_their_own_element():
    found = stats.gammainc(np.array([2e7, -1, 1, np.nan, 1]), np.array([2e7, 1, -1, 1, 1]))
    assert_allclose(found, [np.nan] * 4 + [1 - np.exp(-1)])
    found = stats.betainc(
        np.array([2e7, 0, 1, 1]), np.array([2e7, 1, 1, 1]), np.r_[0.5, 0.5, 2, 0.3]
    )
    assert_allclose(found, [np.nan] * 3 + [0.3])


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_second_derivative_in_one_mode_alone(mode):
    found = jax.jit(mode(mode(lambda a: stats.gammainc(a, 3.5))))(2.0)
    expected = mp.diff(lambda a: mp.gammainc(a, 0, 3.5, regularized=True), 2, 2)
    assert_allclose(found, float(expected), rtol=1e-11)


def test_fourth_derivative():
    def derivative(f):
        return lambda a: jax.jvp(f, (a,), (1.0,))[1]

    def function(a):
        return stats.log_gammaincc(a, 2 * a)

    for _ in range(4):
        function = derivative(function)
    expected = mp.diff(lambda a: mp.log(mp.gammainc(a, 2 * a, regularized=True)), 2.25, 4)
    assert_allclose(jax.jit(function)(2.25), float(expected), rtol=1e-9)


def loops_in(jaxpr):
    """The registered functions called in `jaxpr`, outside which there must be no loop."""
    for eqn in jaxpr.eqns:
        assert eqn.primitive.name not in ("while", "scan", "cond")
        for body in jax.extend.core.jaxprs_in_params(eqn.params):
            if body.debug_info.func_name in ELEMENTWISE:
                assert len({var.aval.shape for var in (*eqn.invars, *eqn.outvars)}) == 1
                yield body.debug_info.func_name
            else:
                yield from loops_in(body)


def test_loops_lie_inside_registered_elementwise_functions():
    def total(a):
        x = jnp.linspace(0.1, 0.9, 5)
        return jnp.sum(stats.gamma.logsf(x, a) + stats.t.logsf(x, a))

    for order, function in enumerate([total, jax.grad(total)]):
        names = {f"{family}_fraction_order{order}_elementwise" for family in ("gamma", "beta")}
        assert set(loops_in(jax.make_jaxpr(function)(2.0).jaxpr)) == names
