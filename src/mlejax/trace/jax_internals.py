"""What mlejax assumes about JAX beyond its documented interface, for JAX 0.10 to 0.12.

tests/engine/test_jax_internals.py has a test for each assumption: start there after an upgrade.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
from jax.extend import core

from mlejax.arrays import Array

Jaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr  # one class from JAX 0.11
Params: TypeAlias = Mapping[str, Any]  # of a primitive; each primitive has its own

BEFORE_0_12 = jax.__version_info__ < (0, 12)
CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call", "call_hi_primitive")
CONTROL_FLOW = ("scan", "while", "cond")
CALLBACKS = ("pure_callback", "io_callback", "debug_callback")
DEVICE_CODE = ("ffi_call", "pallas_call")  # which may exist for one kind of device alone
LIBRARY_FOLDERS = tuple(
    os.path.dirname(path) + os.sep for path in (jax.__file__, os.path.dirname(__file__))
)
_CALLS = ("jit", "pjit", "closed_call", "core_call")
_HIGHER_ORDER = ("_custom_root", "_expanded", "_odeint_wrapper", "_piecewise")
_UFUNC_METHODS = "ufunc_api.py"  # the file of `accumulate` and the rest, for `jnp.frompyfunc` too
_TRACE_CONTEXT = jax.make_user_context(default_value=None)


def opened(jaxpr: Jaxpr) -> tuple[core.Jaxpr, Sequence[Array]]:
    """The plain jaxpr, and the arrays that it captured."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, ())


def type_of(var: core.Var | core.Literal) -> jax.ShapeDtypeStruct:
    return var.aval  # type: ignore[return-value]  # it has a shape and a dtype like this one


def bodies(params: Params) -> list[Jaxpr]:
    """The jaxprs among a primitive's parameters."""
    if "_prim" in params:
        return [called_jaxpr(params)]
    values = (v for own in params.values() for v in (own if isinstance(own, tuple) else (own,)))
    return [value for value in values if isinstance(value, Jaxpr)]


def called_jaxpr(params: Params) -> Jaxpr:
    """The function that a `jit`, another call or one of the `CUSTOM_RULES` runs."""
    if (hidden := params.get("_prim")) is not None:  # how JAX 0.11 wraps `custom_root`

        def _expanded(*operands: Array) -> list[Array]:
            return jax.tree.leaves(hidden.expand(*hidden.in_tree.unflatten(operands)))

        return jax.make_jaxpr(_expanded)(*hidden.in_avals_flat)
    return params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]


def is_plain_call(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` only calls a jaxpr. JAX's `betaln` is kept whole for `substitutes` to find."""
    is_betaln = eqn.params.get("name") == "_betaln" and is_library(called_jaxpr(eqn.params))
    return eqn.primitive.name in _CALLS and not is_betaln


def primitive_names(jaxpr: Jaxpr) -> set[str]:
    """Of every equation in `jaxpr`, at any depth."""
    eqns = opened(jaxpr)[0].eqns
    inner = (primitive_names(body) for eqn in eqns for body in bodies(eqn.params))
    return {eqn.primitive.name for eqn in eqns}.union(*inner)


def bind(primitive: core.Primitive, /, *operands: Array, **params: object) -> Array | list[Array]:
    """Apply `primitive` with the parameters of its equation."""
    return primitive.bind(*operands, **primitive.get_bind_params(params))


def function_source(jaxpr: Jaxpr) -> str:
    """The function that `jaxpr` was traced from, as ``name at file:line``."""
    return opened(jaxpr)[0].debug_info.func_src_info or ""


def function_name(jaxpr: Jaxpr) -> str:
    return function_source(jaxpr).partition(" ")[0]


def is_library(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` was traced from a function of JAX or mlejax, which has no user state."""
    return function_source(jaxpr).partition(" at ")[2].startswith(LIBRARY_FOLDERS)


def calls_user_code(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` is a function of the user's, or one of JAX's that was handed such."""
    is_handed = function_name(jaxpr) in _HIGHER_ORDER or _UFUNC_METHODS in function_source(jaxpr)
    return is_handed or not is_library(jaxpr)


def user_line(eqn: core.JaxprEqn) -> str:
    """The user's line that made `eqn`, as `` (file, line n)``, or else nothing."""
    for frame in getattr(eqn.source_info.traceback, "frames", ()):
        if not frame.file_name.startswith(LIBRARY_FOLDERS):
            return f" ({os.path.basename(frame.file_name)}, line {frame.line_num})"
    return ""


class _Op(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def inputs(self) -> tuple[int, ...]: ...


def wraps_negatives(op: _Op, producers: Mapping[int, _Op], literals: Mapping[int, object]) -> bool:
    """Whether `op` is the ``where(i < 0, i + size, i)`` that JAX puts before a lookup."""
    if op.name != "select_n":
        return False
    test, wrapped = (producers.get(op.inputs[i]) for i in (0, -1))
    if test is None or wrapped is None or (test.name, wrapped.name) != ("lt", "add"):
        return False
    is_sign_test = isinstance(zero := literals.get(test.inputs[1]), np.integer) and zero == 0
    return bool(is_sign_test) and test.inputs[0] == wrapped.inputs[0] == op.inputs[1]


def handles_out_of_range(params: Params) -> bool:
    """Whether the user has said what a lookup should give for an index out of range."""
    fill = params.get("fill_value")
    # Unless told otherwise, `take` fills with NaN or the most negative integer.
    has_fill = fill is not None and fill > np.iinfo(np.int64).min
    return has_fill or params.get("mode") == jax.lax.GatherScatterMode.CLIP


def fresh_traces() -> AbstractContextManager[object]:
    """A context in which JAX traces the bodies of scan, cond and jit again.

    Otherwise it remembers them, along with the globals that they read.
    """
    return _TRACE_CONTEXT(object())


def is_x64_enabled() -> bool:
    return jax.config.jax_enable_x64  # type: ignore[attr-defined]


def chosen_device() -> jax.Device | None:
    """JAX's default device, if the user has set one."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str) else chosen


def is_out_of_memory(error: jax.errors.JaxRuntimeError) -> bool:
    return getattr(error, "error_code_string", None) == "RESOURCE_EXHAUSTED"
