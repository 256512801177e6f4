"""On generated programs, each fast path gives what JAX gives for the function as written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from jax.scipy.stats import expon, gamma, norm, uniform
from numpy.testing import assert_allclose
from scipy.special import expit

import mlejax as mle
from mlejax.objective.blocks import BlockObjective
from mlejax.objective.choose import row_columns
from mlejax.objective.feeds import HostFeed
from mlejax.objective.lanes import LaneForm, Lanes
from mlejax.objective.predictors import PredictorObjective
from mlejax.objective.whole import WholeObjective
from mlejax.parameters.layout import lay_out
from mlejax.stats.elementary import logaddexp
from mlejax.trace.capture import capture
from mlejax.trace.channels import find_channels
from mlejax.trace.likelihood import analyse

SIZE = 7
PREDICTORS = [
    lambda p, d: d["X"] @ p[:3],
    lambda p, d: (d["X"] * jnp.tanh(p[1:4])).sum(1),
    lambda p, d: p[3:6] @ d["X"].T,
    lambda p, d: (d["X"] ** 2) @ (p[:3] * p[6]),
    lambda p, d: p[3:6][d["g"]],
    lambda p, d: jnp.cumsum(p)[d["g"] + 1] * d["y"],
    lambda p, d: p[6] * d["X"][:, 1] + p[0],
    lambda p, d: special.logsumexp(d["X"] @ p[:6].reshape(3, 2), axis=1),
    lambda p, d: jax.nn.log_softmax(d["X"] * p[4:])[jnp.arange(len(d["g"])), d["g"]],
    lambda p, d: p[2] / len(d["y"]) + 0 * d["y"],
]
COMBINATIONS = [
    lambda a, b: a * b,
    lambda a, b: jnp.logaddexp(a, b),
    lambda a, b: jnp.where(a > b, jnp.sin(a), b**2),
    lambda a, b: special.gammaln(1 + a**2) - jax.nn.softplus(b),
    lambda a, b: norm.logcdf(a - b),
    lambda a, b: (1 + a**2) ** jax.nn.sigmoid(b),
    lambda a, b: jnp.stack([a, b], 1).cumsum(1).prod(1),
]
MIXINGS = [
    lambda v: v - v.mean(),
    jnp.cumsum,
    lambda v: jnp.roll(v, 1),
    lambda v: jnp.concatenate([jnp.zeros(1), v[:-1]]),
    lambda v: v * v[::-1],
    lambda v: v - v[0],
    lambda v: v * jnp.arange(len(v)) / len(v),
    lambda v: v.reshape(2, -1).T.ravel(),
    jnp.sort,
    lambda v: jax.lax.scan(lambda s, x: (s / 2 + x, s), 0.0, v)[1],
]


def generated(rng, mixing):
    first, second, third = (PREDICTORS[i] for i in rng.integers(len(PREDICTORS), size=3))
    inner, outer = (COMBINATIONS[i] for i in rng.integers(len(COMBINATIONS), size=2))
    mixes_data, is_total = rng.random(2) < 0.5

    def function(p, d):
        mean = outer(inner(first(p, d), second(p, d)), third(p, d))
        y = d["y"]
        y, mean = (mixing(y), mean) if mixes_data else (y, mixing(mean))
        terms = norm.logpdf(y, mean + d["y"] / 2, jnp.exp(p[6]))
        return terms.sum() - p @ p if is_total else terms

    return function


def traced(function, data):
    layout = lay_out({"p": np.zeros(SIZE)}, {}, {})
    return analyse(capture(function, layout, {"d": data}, frozenset()))


def objectives(likelihood):
    yield WholeObjective(likelihood, None, jax.devices()[0])
    if likelihood.rows is not None:
        columns = row_columns(likelihood)
        given = HostFeed(columns, None, 128, False), (False,) * len(columns)
        yield BlockObjective(likelihood, *given)
        yield PredictorObjective(likelihood, find_channels(likelihood.rows), *given)


def in_lanes(likelihood, x, count=4):
    """What the compiled solver sees in the last of `count` copies of the dataset."""
    is_own = tuple(i < len(likelihood.labels) for i in range(len(likelihood.arrays)))
    form, one = LaneForm(likelihood, is_own, True, 300, "cpu"), Lanes(likelihood.arrays, None, 300)
    lanes = form.map_own(lambda array: np.stack([array] * count), one)
    at = jax.jit(lambda x, lanes: form.derivatives(lanes, count, False)(x))
    return at(np.stack([x] * count, axis=1), lanes)[:, -1]


def assert_paths_agree(seed, mixing):
    rng = np.random.default_rng(seed)
    data = {"X": rng.normal(size=(300, 3)), "g": rng.integers(3, size=300), "y": rng.random(300)}
    return assert_right_on_every_path(generated(rng, mixing), data, rng.normal(0, 0.4, SIZE))


def assert_right_on_every_path(function, data, x):
    likelihood = traced(function, data)

    def slope(p):
        value, gradient = jax.value_and_grad(lambda p: function(p, data).sum())(p)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jit(jax.jacfwd(slope, has_aux=True))(x)
    for objective in objectives(likelihood):
        point = objective.evaluate(x[None], np.zeros(1, int))
        for found, expected in zip(point[1:], (value, gradient, -hessian), strict=True):
            assert_allclose(found[0], expected, atol=1e-9 * np.abs(expected).max(), rtol=0)
    expected = np.hstack([value, gradient, hessian.ravel()])
    assert_allclose(in_lanes(likelihood, x), expected, atol=1e-9 * np.abs(expected).max(), rtol=0)
    return likelihood


@pytest.mark.parametrize("seed", range(4))
def test_independent_rows_agree_on_every_path(seed):
    assert assert_paths_agree(seed, lambda v: v).rows is not None


@pytest.mark.parametrize("number", range(len(MIXINGS)))
def test_mixed_rows_are_never_split(number):
    for seed in range(4):
        rng = np.random.default_rng([number, seed])
        data = {"X": np.ones((10, 3)), "g": np.ones(10, int), "y": np.ones(10)}
        assert traced(generated(rng, MIXINGS[number]), data).rows is None
    if number < 2:
        assert_paths_agree(100 + number, MIXINGS[number])


def test_a_large_fit_takes_predictors_and_gives_least_squares():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(9000, 3)), rng.normal(size=9000)
    fit = mle.model(b=np.zeros(3))(lambda b, X, y: norm.logpdf(y, X @ b)).fit(X=X, y=y)
    assert "predictors" in str(fit.path)
    assert_allclose(fit.params["b"], np.linalg.lstsq(X, y)[0])
    assert_allclose(fit.information, X.T @ X)


@pytest.mark.parametrize(
    ("function", "has_switches"),
    [
        (lambda p, y: uniform.logpdf(y, p[0], p[1]), False),
        (lambda p, y: expon.logpdf(y, scale=p[0]).sum(), False),
        (lambda p, y: gamma.logpdf(y, p[0], scale=p[1]), False),
        (lambda p, y: jnp.where((y > p[0]) & (p[1] > 0), -y * p[1], jnp.nan), False),
        (lambda p, y: jnp.where((y > p[0]) | (y < p[1]), -y * p[1], -jnp.inf), False),
        (lambda p, y: jnp.where(y > p[0], jnp.where(y > p[0], y, 1) * p[1], -jnp.inf), False),
        (lambda p, y: jnp.logaddexp(uniform.logpdf(y, 0, p[0]), norm.logpdf(y)), True),
        (lambda p, y: jnp.where(y > 0, -jnp.abs(y - p[0]), -jnp.inf), True),
        (lambda p, y: jnp.where(y > p[0], p[1], 0.0), True),
    ],
)
def test_a_guard_of_the_support_is_no_switch(function, has_switches):
    assert traced(lambda p, d: function(p, d), np.ones(5)).has_switches == has_switches


def test_a_scale_is_one_channel_however_it_is_used():
    likelihood = traced(
        lambda p, d: norm.logpdf(d[:, 0], d @ p[:3], jnp.exp(p[3])), np.ones((9, 3))
    )
    assert find_channels(likelihood.rows).count == 2


@pytest.mark.parametrize("gap", [-800.0, -40.0, 0.0, 1e-3, 40.0, 800.0, np.inf])
def test_logaddexp_has_the_logistic_function_for_its_slope(gap):
    share, rest = expit(gap), expit(-gap)
    assert_allclose(logaddexp(0.0, -gap), np.logaddexp(0, -gap), rtol=1e-14)
    assert_allclose(jax.grad(logaddexp, (0, 1))(0.0, -gap), (share, rest), rtol=1e-14)
    assert_allclose(jax.hessian(logaddexp)(0.0, -gap), share * rest, rtol=1e-14)


ON_THE_UNIT_INTERVAL = [
    *(
        getattr(jnp, name)
        for name in [
            "arccos",
            "arcsin",
            "arcsinh",
            "arctan",
            "arctanh",
            "cbrt",
            "ceil",
            "cos",
            "cosh",
        ]
    ),
    *(
        getattr(jnp, name)
        for name in [
            "exp2",
            "expm1",
            "floor",
            "log2",
            "log1p",
            "round",
            "sign",
            "sin",
            "sinh",
            "tan",
            "tanh",
        ]
    ),
    *(
        getattr(special, name)
        for name in ["digamma", "erf", "erfc", "erfinv", "expit", "i0e", "i1e", "ndtr"]
    ),
    jax.lax.rsqrt,
    lambda v: jnp.arccosh(1 + v) + jnp.arctan2(v, 1 - v) + jnp.clip(v, 0.2, 0.8) + v % 0.3,
    lambda v: special.gammainc(2.5, v) + special.betainc(2.0, 3.0, v) + special.polygamma(2, v),
    lambda v: jnp.abs(jnp.exp(1j * v) + 2),
]


@pytest.mark.parametrize("part", range(4))
def test_every_elementwise_function_can_be_compiled_with_the_rows(part):
    data, x = np.random.default_rng(0).uniform(0.1, 0.9, 300), np.full(SIZE, 0.05)

    def function(p, d):
        return sum(f(d + p[0] * d) for f in ON_THE_UNIT_INTERVAL[part::4])

    assert assert_right_on_every_path(function, data, x).rows is not None


def test_coefficients_that_are_linear_in_the_parameters_agree_on_every_path():
    rng = np.random.default_rng(0)
    data = {"X": rng.normal(size=(300, 3)), "g": rng.integers(3, size=300)}

    def function(p, d):
        table = jnp.concatenate([p[3:5] @ np.array([[1.0, 2.0], [0.0, 3.0]]) + 1, -p[5:6]])
        return jnp.sin(d["X"] @ (p[:3] - p[4:]) * table[d["g"]])

    assert_right_on_every_path(function, data, rng.normal(size=SIZE))


def _ignoring_its_rows(m, y):
    return jax.lax.scan(lambda total, _: (total + m / 30, total), 0.0 * m, y)[0]


@pytest.mark.parametrize(
    "terms",
    [
        lambda m, y: mle.stats.t.logpdf(m - y, 4) * 0 + norm.logpdf(y, m),
        lambda m, y: norm.logpdf(y, jnp.where(True, m, jnp.sin(y))),
        lambda m, y: norm.logpdf(y, _ignoring_its_rows(m, y)),
        lambda m, y: norm.logpdf(y, m + jax.lax.scan(lambda c, _: (c, None), 0 * m, y[:0])[0]),
    ],
)
def test_a_kernel_may_have_operands_that_it_never_reads(terms):
    y, model = np.random.default_rng(0).normal(size=(64, 30)), mle.model(m=1.0)(terms)
    assert model.fit(y=y[0]).params["m"] == pytest.approx(y[0].mean())
    assert_allclose(model.fit_many(y=y).params["m"], y.mean(1), atol=1e-7)
