"""Comparing data that is stored as float32 in that precision, as NumPy and JAX do.

The data is widened for the arithmetic. A stored 0.1 then exceeds the 0.1 in ``y <= 0.1``.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from mlejax.trace.capture import Capture
from mlejax.trace.program import Builder, Op
from mlejax.trace.row_rules import ELEMENTWISE

COMPARISONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))
REARRANGING = frozenset(
    """broadcast_in_dim concatenate convert_element_type copy dynamic_slice gather reshape rev
    slice split squeeze stack stop_gradient transpose unstack""".split()  # noqa: SIM905
)


def with_narrow_comparisons(captured: Capture) -> Capture:
    """Whatever narrow data is compared with is first rounded alike, unless it is estimated."""
    program, literals = captured.program, captured.program.literals
    narrow = {
        slot: jnp.finfo(array.dtype)
        for slot, array in zip(program.inputs[1:], captured.arrays, strict=True)
        if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 8
    }
    if not narrow:
        return captured
    builder = Builder.extending(program)
    builder.ops.clear()
    for op in program.ops:
        stored = [narrow[slot] for slot in op.inputs if slot in narrow]
        is_own = op.name in ELEMENTWISE and all(s in narrow or s in literals for s in op.inputs)
        if op.name in COMPARISONS and stored and program.moving.isdisjoint(op.inputs):
            first = program.producers.get(op.inputs[0])
            if first and first.name == "sub" and literals.get(op.inputs[1]) == 0:
                op = op._replace(inputs=first.inputs)  # ``y - 0.1 > 0`` is ``y > 0.1``
            bits = {"exponent_bits": stored[0].nexp, "mantissa_bits": stored[0].nmant}
            rounding = partial(Op, "reduce_precision", jax.lax.reduce_precision, bits)
            if all(program.types[slot].dtype == jnp.float64 for slot in op.inputs):
                inputs = (builder.add(rounding((s,), ()), [program.types[s]])[0] for s in op.inputs)
                op = op._replace(inputs=tuple(inputs))
        elif stored and (is_own or (op.name in REARRANGING and op.inputs[0] in narrow)):
            narrow |= dict.fromkeys(op.outputs, stored[0])
        builder.ops.append(op)
    return replace(captured, program=builder.program(program.inputs, program.outputs))
