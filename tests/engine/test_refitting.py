"""Compiled code is reused, and never after something that it depends on has changed."""

import gc
import weakref
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.scipy.stats import norm

import mlejax as mle
from mlejax.compile import tracing
from mlejax.compile.cache import Style, kernel

Y = np.random.default_rng(0).normal(3, 1, 40)
GLOBAL = {"factor": 1.0}
ARRAY = np.ones(2)


def scaled(m):
    return m * GLOBAL["factor"]


def scan_body(m, _):
    return scaled(m), None


def loop_body(_, m):
    return scaled(m)


def velocity(_, t, m):
    return scaled(m)


def residual(m, root):
    return root - scaled(m)


def newton_step(function, guess):
    return guess - function(guess)


def linear_solve(function, value):
    return value / function(1.0)


with_rule = jax.custom_jvp(scaled)
with_rule.defjvp(lambda primals, tangents: (scaled(*primals), scaled(*tangents)))

SCALINGS = {
    "global": scaled,
    "array": lambda m: (m * ARRAY).sum() / 2,
    "jit": jax.jit(scaled),
    "jit of an array": jax.jit(lambda m: (m * ARRAY).sum() / 2),
    "checkpoint": jax.checkpoint(scaled),
    "scan": lambda m: jax.lax.scan(scan_body, m, length=1)[0],
    "fori_loop": lambda m: jax.lax.fori_loop(0, 1, loop_body, m),
    "piecewise": lambda m: jnp.piecewise(m, [m == m], [scaled]),
    "root": lambda m: jax.lax.custom_root(partial(residual, m), 0.0, newton_step, linear_solve),
    "rule": with_rule,
    "odeint": lambda m: odeint(velocity, 0.0, jnp.array([0.0, 1.0]), m)[1],
}


@pytest.mark.parametrize("name", SCALINGS)
def test_a_changed_global_is_seen(name):
    model = mle.model(m=1.0)(lambda m, y: norm.logpdf(y, SCALINGS[name](m)))
    for factor in (1.0, 4.0):
        GLOBAL["factor"] = ARRAY[:] = factor
        fit = model.fit(y=Y)
        assert fit.params["m"] == pytest.approx(Y.mean() / factor)
        assert fit.se["m"] == pytest.approx(40**-0.5 / factor)


def test_a_derivative_rule_that_was_wrong_can_be_corrected():
    same = jax.custom_jvp(lambda m: m)
    same.defjvp(lambda primals, tangents: (primals[0], scaled(*tangents)))
    model = mle.model(m=1.0)(lambda m, y: norm.logpdf(y, same(m)))
    GLOBAL["factor"] = -1.0
    with pytest.warns(mle.FitWarning):
        assert not model.fit(y=Y, starts=1).converged
    GLOBAL["factor"] = 1.0
    assert model.fit(y=Y).se["m"] == pytest.approx(40**-0.5)


@pytest.fixture
def compilations():
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    ("mean", "rows"),
    [
        (lambda m, y: 1.01 * m, 55),
        (lambda m, y: m + 0.1 * jnp.roll(y, 1), 40),
        (lambda m, y: 1.02 * SCALINGS["scan"](m), 55),
        (lambda m, y: 1.03 * with_rule(m), 55),
    ],
)
def test_new_data_compiles_nothing(mean, rows, compilations):
    model = mle.model(m=0.0, s=mle.positive())(lambda m, s, y: norm.logpdf(y, mean(m, y), s))
    model.fit(y=Y)
    assert compilations
    compilations.clear()
    model.fit(y=np.random.default_rng(1).normal(size=rows), start={"m": 2.0})
    assert not compilations


FACTOR = 1.0
settings = ModuleType("settings")


class Holder:
    def scaled(self, m):
        return m * FACTOR


def with_default(m, factors=ARRAY):
    return m * factors[0]


def with_attribute(m):
    return m * with_attribute.factor


def recursive(m, depth=2):
    return recursive(m, depth - 1) if depth else m * FACTOR


def imported(m):
    import os

    return m * float(os.environ["MLEJAX_TEST_FACTOR"])


HOLDER, LIST, LONG = Holder(), [1.0], np.ones(100_000)
PARTIAL, UFUNC = partial(with_default, factors=LIST), np.frompyfunc(scaled, 1, 1)
HIDING_PLACES = {
    "number": lambda m, y: norm.logpdf(y, m * FACTOR),
    "dict": lambda m, y: norm.logpdf(y, m * GLOBAL["factor"]),
    "list": lambda m, y: norm.logpdf(y, m * sum(item for item in LIST)),
    "array's mean": lambda m, y: norm.logpdf(y, m * ARRAY.mean()),
    "long array": lambda m, y: norm.logpdf(y, m * LONG[-1]),
    "helper": lambda m, y: norm.logpdf(y, scaled(m)),
    "partial": lambda m, y: norm.logpdf(y, PARTIAL(m)),
    "default": lambda m, y: norm.logpdf(y, with_default(m)),
    "recursion": lambda m, y: norm.logpdf(y, recursive(m)),
    "scan": lambda m, y: norm.logpdf(y, jax.lax.scan(scan_body, m, length=1)[0]),
    "module": lambda m, y: norm.logpdf(y, m * settings.factor),
    "method": lambda m, y: norm.logpdf(y, HOLDER.scaled(m)),
    "function's attribute": lambda m, y: norm.logpdf(y, with_attribute(m)),
    "import": lambda m, y: norm.logpdf(y, imported(m)),
    "globals()": lambda m, y: norm.logpdf(y, m * globals()["FACTOR"]),
    "__globals__": lambda m, y: norm.logpdf(y, m * recursive.__globals__["FACTOR"]),
    "NumPy's generator": lambda m, y: norm.logpdf(y, m * np.random.get_state()[1][0]),
    "ufunc": lambda m, y: norm.logpdf(y, m * UFUNC(1.0)),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_kept_trace_is_never_stale(place, monkeypatch):
    model = mle.model(m=1.0)(HIDING_PLACES[place])
    for factor in (1.0, 4.0, 1.0):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        monkeypatch.setenv("MLEJAX_TEST_FACTOR", str(factor))
        np.random.seed(int(factor))
        GLOBAL["factor"] = ARRAY[:] = LONG[-1] = LIST[0] = factor
        settings.factor = with_attribute.factor = factor
        assert model.fit(y=Y).params["m"] == pytest.approx(Y.mean() / factor)


def test_a_rebound_closure_and_penalty_are_seen():
    factor = precision = 1.0
    model = mle.model(m=1.0)(lambda m, y: norm.logpdf(y, m * factor))
    for factor, precision in ((1.0, 0.0), (2.0, 0.0), (2.0, 30.0)):
        fit = model.fit(y=Y, penalty=lambda m: -precision * m**2 / 2)  # noqa: B023
        assert fit.params["m"] == pytest.approx(factor * Y.sum() / (40 * factor**2 + precision))


def test_a_plain_function_is_traced_once_and_its_data_is_not_kept(monkeypatch):
    traces, capture = [], tracing.capture
    monkeypatch.setattr(tracing, "capture", lambda *given: traces.append(1) or capture(*given))
    model = mle.model(m=0.0)(lambda m, y: mle.stats.norm.logpdf(y, jnp.sinh(m), np.sqrt(np.pi)))
    for seed in range(3):
        y = np.random.default_rng(seed).normal(size=40)
        assert model.fit(y=y).params["m"] == pytest.approx(np.arcsinh(y.mean()))
    assert len(traces) == 1
    alive = weakref.ref(y)
    del y
    gc.collect()
    assert alive() is None


def test_a_first_fit_of_a_regression_compiles_once(compilations):
    X = np.column_stack([np.ones(40), np.arange(40.0) / 40])
    model = mle.model(beta=mle.coefficients("X"), sigma=mle.positive())(
        lambda beta, sigma, X, y: norm.logpdf(y, 1.07 * (X @ beta), sigma)
    )
    assert "beta[1]" in str(model.fit(X=X, y=Y))
    assert len(compilations) == 1


def test_a_kernel_does_without_an_option_that_is_refused():
    style = Style(options=(("xla_no_such_option", 1),))
    double = kernel(None, lambda: jax.make_jaxpr(lambda x: 2 * x)(1.0), style)
    assert double(4.0)[0] == 8


@pytest.mark.parametrize("place", ["dict", "method", "array"])
def test_an_old_fit_never_mixes_in_a_changed_function(place, monkeypatch):
    terms = HIDING_PLACES.get(place) or (lambda m, y: norm.logpdf(y, (m * (0 + ARRAY)).mean()))
    GLOBAL["factor"] = ARRAY[:] = 1.0
    model = mle.model(m=1.0)(terms)
    fit, fits = model.fit(y=Y), model.fit_many(y=[Y, Y[:25], Y[:9]])
    later = [
        lambda: fit.refit(fix={"m": 3.0}),
        lambda: fit.bootstrap(5, simulate=lambda rng, m: {"y": rng.normal(m, 1, 40)}),
        lambda: fits.refit(fix={"m": 3.0}),
        lambda: fits[1].confint(method="profile"),
    ]
    for use in later:
        use()
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    GLOBAL["factor"] = ARRAY[:] = 2.0
    for use in later:
        with pytest.raises(mle.InputError, match="no longer computes"):
            use()
    limits = Y.mean() + np.array([-1.959964, 1.959964]) / 40**0.5
    assert fit.confint(method="profile")["m"] == pytest.approx(limits)


def test_an_old_mixed_fit_refuses_a_changed_function():
    GLOBAL["factor"] = 1.0
    model = mle.model(m=1.0, u=mle.random(by="g"))(lambda m, u, y: norm.logpdf(y, scaled(m) + u))
    fit = model.fit({"y": Y, "g": np.arange(40) // 4}, quadrature=1)
    assert fit.refit(starts=1).params["m"] == pytest.approx(Y.mean())
    GLOBAL["factor"] = 2.0
    with pytest.raises(mle.InputError, match="no longer computes"):
        fit.refit(starts=1)
