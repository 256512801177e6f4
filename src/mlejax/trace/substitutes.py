"""Operations that are swapped, before differentiation, for safer forms of the same thing."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.stats.elementary import log_beta, log_ndtr, logaddexp
from mlejax.stats.loops import ELEMENTWISE
from mlejax.trace.jax_internals import called_jaxpr, function_name, is_library
from mlejax.trace.program import Op, Program

Results = jax.Array | tuple[jax.Array, ...]

_BY_NAME: dict[str, Callable[..., Results]] = {
    "betaln": log_beta,
    "log_ndtr": log_ndtr,
    "logaddexp": logaddexp,
    **ELEMENTWISE,
}


def with_substitutes(program: Program) -> Program:
    moving = program.moving
    logs = {op.outputs[0] for op in program.ops if op.name in ("log", "log1p")} & moving

    def substitute(op: Op) -> Op:
        if op.name == "custom_jvp_call" and is_library(body := called_jaxpr(op.params)):
            name = function_name(body)
            if name in _BY_NAME:
                return op._replace(name="elementwise", apply=_call, params={"function": name})
        if op.name == "jit":  # from JAX 0.12, betaln has 600 operations and no derivative rule
            return op._replace(name="elementwise", apply=_call, params={"function": "betaln"})
        for data, log in (op.inputs, op.inputs[::-1]) if op.name == "mul" else ():
            is_data = data not in moving and data not in program.literals
            if is_data and log in logs and program.shape(op.outputs[0]):
                return op._replace(apply=_times_log, params={"of_log": True}, inputs=(data, log))
        return op

    return program.edited(substitute)


def _call(*operands: jax.Array, function: str) -> Results:
    return _BY_NAME[function](*operands)


def _times_log(data: jax.Array, log: jax.Array, of_log: bool) -> jax.Array:
    """``y * log(p)`` is zero for y = 0 even when p has rounded to 0, as it was just before.

    Otherwise a probability that saturates would look like the edge of the support.
    """
    return data * jnp.where((data == 0) & (log == -np.inf), 0.0, log)
