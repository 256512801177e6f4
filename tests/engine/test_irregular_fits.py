"""The same trouble gets the same name however it is written, and no trouble gets none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, uniform
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import mlejax as mle

pytestmark = pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
RNG = np.random.default_rng(0)
X = np.sort(RNG.uniform(-2, 2, 120))
NOISE = RNG.normal(size=120)


def named(fit):
    return {p.kind: set(p.params) for p in fit.problems if p.kind != "multimodal"}


def plain(eta, y):
    p = jax.nn.sigmoid(eta)
    return y * jnp.log(p) + (1 - y) * jnp.log(1 - p)


def clipped(eta, y):
    p = jnp.clip(1 / (1 + jnp.exp(-eta)), 1e-12, 1 - 1e-12)
    return y * jnp.log(p) + (1 - y) * jnp.log(1 - p)


def chosen(eta, y):
    p = jax.nn.sigmoid(eta)
    return jnp.log(jnp.where(y == 1, p, 1 - p))


@pytest.mark.parametrize("bernoulli", [plain, clipped, chosen])
def test_separation_however_the_logit_is_written(bernoulli):
    model = mle.model(a=0.0, b=0.0)(lambda a, b, x, y: bernoulli(a + b * x, y))
    fit = model.fit(x=X, y=1 * (X > 0.3))
    assert named(fit) == {"diverging": {"a", "b"}}, fit.problems
    assert "120 of the observations" in fit.problems[0].message

    dummy = np.arange(120) < 20
    fit = model.fit(x=1.0 * dummy, y=1 * (dummy | (np.arange(120) % 4 == 0)))
    assert named(fit) == {"diverging": {"b"}}, fit.problems
    assert "20 of the observations" in fit.problems[0].message
    assert_allclose([fit.params["a"], fit.se["a"]], [-np.log(3), (100 * 3 / 16) ** -0.5], 1e-5)

    assert model.fit(x=X, y=1 * (X + 0.2 * NOISE > 0)).converged


def test_many_separated_categories():
    successes = np.arange(40) % 5
    model = mle.model(a=np.zeros(40))(lambda a, g, y: y * a[g] - jax.nn.softplus(a[g]))
    fit = model.fit(g=np.arange(160) // 4, y=1 * (np.arange(4) < successes[:, None]).ravel())
    is_pure = successes % 4 == 0
    assert named(fit) == {"diverging": {f"a[{i}]" for i in np.flatnonzero(is_pure)}}
    assert "64 of the observations" in fit.problems[0].message
    mixed = successes[~is_pure]
    assert_allclose(fit.se["a"][~is_pure], np.sqrt(1 / mixed + 1 / (4 - mixed)), rtol=1e-5)


@pytest.mark.parametrize("declared", [0.0, 1.0, mle.positive()])
def test_a_product_is_a_ridge(declared):
    model = mle.model(a=declared, b=declared, s=mle.positive())(
        lambda a, b, s, x, y: norm.logpdf(y, a * b * x, s)
    )
    fit = model.fit(x=X, y=2 * X + NOISE)
    assert named(fit) == {"unidentified": {"a", "b"}}
    assert fit.params["a"] * fit.params["b"] == pytest.approx(2 + X @ NOISE / (X @ X))
    assert fit.se["s"] == pytest.approx(fit.params["s"] / 240**0.5)
    assert fit.nparams == 2


@pytest.mark.parametrize("shift", [0, 50])
def test_uniform_ends_on_the_range_of_the_data(shift):
    model = mle.model(loc=0.0, scale=mle.positive())(
        lambda loc, scale, y: uniform.logpdf(y, loc, scale)
    )
    fit = model.fit(y=X + shift)
    assert named(fit) == {"boundary": {"loc", "scale"}}, fit.problems
    assert_allclose([fit.params["loc"], fit.params["scale"]], [X[0] + shift, np.ptp(X)], 1e-6)


def test_quantile_regression_reaches_the_linear_programme():
    @mle.model(beta=mle.coefficients("X"))
    def quantile(beta, X, y):
        return -(y - X @ beta) * (0.8 - (y < X @ beta))

    design, y = np.c_[np.ones(120), X, X**2], X + NOISE
    fit = quantile.fit(X=design, y=y)
    dual = linprog(-y, A_eq=design.T, b_eq=np.zeros(3), bounds=(-0.2, 0.8))
    assert named(fit) == {"nonsmooth": set(fit.names)}
    assert fit.loglik == pytest.approx(dual.fun, abs=1e-5)


def test_a_threshold_is_found_and_has_no_error():
    model = mle.model(at=0.0, jump=1.0)(lambda at, jump, x, y: norm.logpdf(y, jump * (x > at)))
    y = 6.0 * (X > 0.7) + NOISE
    fit = model.fit(x=X, y=y)
    assert named(fit) == {"nonsmooth": {"at"}}
    assert fit.params["jump"] == pytest.approx(y[X > 0.7].mean())
    assert fit.se["jump"] == pytest.approx((X > 0.7).sum() ** -0.5)


def test_a_broken_stick_reaches_the_best_knot_on_a_grid():
    @mle.model(knot=0.0, slope=0.0, level=0.0)
    def stick(knot, slope, level, x, y):
        return -0.5 * (y - level - slope * jnp.maximum(x - knot, 0)) ** 2

    y = 1 + 3 * np.maximum(X - 0.5, 0) + NOISE
    designs = (np.c_[np.ones(120), np.maximum(X - k, 0)] for k in np.linspace(-1, 1.5, 500))
    least = min(np.linalg.lstsq(design, y)[1][0] for design in designs)
    fit = stick.fit(x=X, y=y)
    assert -least / 2 - 1e-9 <= fit.loglik < -least / 2 + 1e-2
    assert set(named(fit)) <= {"nonsmooth"}
