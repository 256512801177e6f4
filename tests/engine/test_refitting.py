"""Compiled code is reused, and never after something that it depends on has changed."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.scipy.stats import norm

import mlejax as mle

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
