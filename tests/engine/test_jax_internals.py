"""Each thing that mlejax assumes about JAX beyond its documentation. Almost nothing is compiled."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.ode import odeint
from jax.scipy import special

from mlejax.compile.derivatives import Kind, Parts, traced_derivatives
from mlejax.compile.xla import Compiled
from mlejax.errors import InputError
from mlejax.trace import jax_internals as internals
from mlejax.trace.program import flatten

X, INDEX, SCALAR = np.ones(3), np.arange(3), jax.ShapeDtypeStruct((), np.float64)


@jax.custom_jvp
def with_jvp(x):
    return 2 * x


@jax.custom_vjp
def with_vjp(x):
    return 2 * x


with_jvp.defjvps(lambda tangent, *_: 2 * tangent)
with_vjp.defvjp(lambda x: (with_vjp(x), None), lambda _, slope: (2 * slope,))


def by_while(x):
    return lax.while_loop(lambda total: total < 10, lambda total: total + jnp.sin(x), 0.0)


def equations(function, *arguments):
    return internals.opened(jax.make_jaxpr(function)(*arguments))[0].eqns


def program(function, *arguments):
    return flatten(jax.make_jaxpr(function)(*arguments))[0]


def test_a_jaxpr_opens_into_its_equations_and_captured_arrays():
    plain, captured = internals.opened(jax.make_jaxpr(lambda x: x * X)(1.0))

    assert len(plain.constvars) == len(captured) == 1
    assert np.array_equal(captured[0], X)
    assert internals.opened(plain)[0].eqns == plain.eqns


def test_a_variable_has_a_shape_and_a_dtype():
    found = internals.type_of(equations(lax.sin, X)[0].outvars[0])

    assert (found.shape, found.dtype) == ((3,), np.float64)


def test_a_jit_is_a_plain_call_of_its_function():
    (eqn,) = equations(jax.jit(lambda x: lax.sin(x)), X)

    assert internals.is_plain_call(eqn)
    assert internals.primitive_names(internals.called_jaxpr(eqn.params)) == {"sin"}


@pytest.mark.parametrize("function", [with_jvp, with_vjp])
def test_a_custom_rule_holds_its_function(function):
    (eqn,) = equations(function, X)

    assert eqn.primitive.name in internals.CUSTOM_RULES
    assert eqn.params["num_consts"] == 0
    assert internals.function_name(eqn.params["call_jaxpr"]) == function.__name__


@pytest.mark.parametrize(
    "function",
    [
        by_while,
        lambda x: lax.scan(lambda c, _: (jnp.sin(c), None), x, length=4)[0],
        lambda x: lax.cond(x > 0, jnp.sin, jnp.cos, x),
    ],
)
def test_control_flow_holds_bodies_that_can_be_traced_again(function):
    eqn = equations(function, 1.0)[-1]
    bodies = internals.bodies(eqn.params)

    assert eqn.primitive.name in internals.CONTROL_FLOW
    assert any("sin" in internals.primitive_names(body) for body in bodies)
    assert all(body.in_avals for body in bodies)
    assert eqn.params.get("length") == (4 if eqn.primitive.name == "scan" else None)


@pytest.mark.parametrize("function", [with_jvp, with_vjp, by_while, jax.checkpoint(jnp.sin)])
def test_binding_an_equation_repeats_it(function):
    again = jax.make_jaxpr(program(function, 1.0))(1.0)

    assert internals.primitive_names(again) >= {equations(function, 1.0)[-1].primitive.name}


def test_callbacks_are_known_by_name():
    def calls_out(x):
        jax.debug.callback(print, x)
        return jax.pure_callback(np.sin, SCALAR, x) + io_callback(np.sin, SCALAR, x)

    assert internals.primitive_names(jax.make_jaxpr(calls_out)(1.0)) >= set(internals.CALLBACKS)


def test_a_users_function_is_known_by_its_name_and_file():
    body = internals.called_jaxpr(equations(with_jvp, X)[0].params)

    assert internals.function_source(body).startswith(f"with_jvp at {__file__}:")
    assert internals.calls_user_code(body) and not internals.is_library(body)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        # From 0.12 it has another name, and is accurate enough to need no substitute.
        (special.log_ndtr, "log_ndtr" if internals.BEFORE_0_12 else "_log_ndtr"),
        (lambda x: jnp.logaddexp(x, x), "logaddexp"),
        (jax.nn.relu, "relu"),
    ],
)
def test_jaxs_own_rules_are_known_by_name(function, name):
    (op,) = program(function, X).ops
    body = internals.called_jaxpr(op.params)

    assert (op.name, internals.function_name(body)) == ("custom_jvp_call", name)
    assert internals.is_library(body) and not internals.calls_user_code(body)


def test_betaln_is_a_call_that_stays_in_one_piece_from_0_12():
    names = [op.name for op in program(special.betaln, X, X).ops]

    assert "jit" not in names if internals.BEFORE_0_12 else names == ["jit"]


ADD = jnp.frompyfunc(lambda a, b: a + b, 2, 1, identity=0)
HANDED_USER_CODE = {
    "ufunc": lambda x: ADD(x, x),
    "accumulate": ADD.accumulate,
    "reduce": ADD.reduce,
    "outer": lambda x: ADD.outer(x, x),
    "at": lambda x: ADD.at(x, INDEX, x, inplace=False),
    "reduceat": lambda x: ADD.reduceat(x, INDEX),
    "piecewise": lambda x: jnp.piecewise(x, [x > 0], [lambda v: v + 1, 0.0]),
    "odeint": lambda x: odeint(lambda y, t: -y, x, jnp.arange(2.0)),
}


@pytest.mark.parametrize("name", HANDED_USER_CODE)
def test_a_function_of_jaxs_that_is_handed_user_code_is_recognised(name):
    """Only an outermost call is remembered under the user's function, so it must be the one."""
    called = [
        internals.called_jaxpr(eqn.params)
        for eqn in equations(HANDED_USER_CODE[name], X)
        if internals.is_plain_call(eqn) or eqn.primitive.name in internals.CUSTOM_RULES
    ]

    assert any(map(internals.calls_user_code, called))


def test_the_functions_handed_to_custom_root_cannot_change_unseen():
    def root(x):
        return lax.custom_root(lambda y: 2 * y - x, x, lambda f, y: y, lambda g, y: y)

    op = program(root, X).ops[-1]

    assert op.name in internals.CUSTOM_RULES
    assert internals.calls_user_code(internals.called_jaxpr(op.params))


def test_an_equation_knows_the_users_line():
    (eqn,), line = equations(lambda x: lax.sin(x), X), inspect.currentframe().f_lineno

    assert internals.user_line(eqn) == f" (test_jax_internals.py, line {line})"


@pytest.mark.parametrize("lookup", [lambda x, i: x[i], jnp.take, lambda x, i: x.at[i].add(1.0)])
def test_negative_indices_are_wrapped_before_a_lookup(lookup):
    found = program(lookup, X, INDEX)

    (wrap,) = (
        op for op in found.ops if internals.wraps_negatives(op, found.producers, found.literals)
    )
    assert wrap.inputs[1] == found.inputs[1]


@pytest.mark.parametrize(
    ("lookup", "is_handled"),
    [
        (lambda x, i: x[i], False),
        (jnp.take, False),
        (lambda x, i: jnp.take(i, i), False),
        (lambda x, i: jnp.take(x, i, mode="clip"), True),
        (lambda x, i: jnp.take(x, i, fill_value=0.0), True),
    ],
)
def test_a_lookup_shows_whether_the_user_chose_what_is_out_of_range(lookup, is_handled):
    (gather,) = (op for op in program(lookup, X, INDEX).ops if op.name == "gather")

    assert internals.handles_out_of_range(gather.params) == is_handled


def test_a_fresh_context_traces_a_jitted_function_again():
    traces = []
    inner = jax.jit(lambda x: traces.append(1) or x)
    for _ in range(2):
        with internals.fresh_traces():
            jax.make_jaxpr(lambda x: inner(x))(1.0)

    assert len(traces) == 2


def test_the_settings_can_be_read():
    device = jax.local_devices(backend="cpu")[0]

    assert internals.is_x64_enabled()
    with jax.enable_x64(False):
        assert not internals.is_x64_enabled()
    for chosen in (device, "cpu"):
        with jax.default_device(chosen):
            assert internals.chosen_device() == device


def test_the_version_is_read_rightly():
    major, minor = map(int, jax.__version__.split(".")[:2])

    assert ((major, minor) < (0, 12)) == internals.BEFORE_0_12


def test_a_missing_attribute_names_its_tracer():
    with pytest.raises(AttributeError) as caught:
        jax.make_jaxpr(lambda x: x.values)(X)

    assert isinstance(caught.value.obj, jax.core.Tracer)


def test_an_unknown_compiler_option_is_refused_when_compiling():
    assert Compiled(lambda x: 2 * x, (("xla_no_such_option", 1),))(1.0) == 2.0


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda a: special.gammainc(a, 1.0), "mlejax.stats"),
        (lambda a: special.betainc(a, 1.0, 0.3), "mlejax.stats"),
        (lambda x: with_vjp(by_while(x)), "cannot be combined"),
        (lambda x: jax.pure_callback(np.sin, SCALAR, x), "give it a rule"),
    ],
)
def test_what_cannot_be_differentiated_fails_while_tracing(function, advice):
    def summand(x):
        return Parts(function(x[0])[None], None, jnp.zeros(()))

    with pytest.raises(InputError, match=advice):
        traced_derivatives(summand, Kind.HESSIAN, 1, (np.ones(1), np.eye(1)))


def test_a_failed_allocation_can_be_told_from_other_errors():
    with pytest.raises(jax.errors.JaxRuntimeError) as failure, jax.default_device("cpu"):
        jnp.ones(2**50).block_until_ready()

    assert internals.is_out_of_memory(failure.value)
    assert not internals.is_out_of_memory(jax.errors.JaxRuntimeError("something else"))
