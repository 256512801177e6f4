"""Whether a function has a kink or a step that moves with the parameters."""

from collections.abc import Iterable

import numpy as np

from mlejax.trace.jax_internals import CUSTOM_RULES, bodies, called_jaxpr, function_name, is_library
from mlejax.trace.program import Op, Program, flatten
from mlejax.trace.row_rules import RECASTING

_SWITCHES = frozenset(
    """abs argmax argmin ceil clamp cummax cummin floor ge gt le lt max min reduce_max reduce_min
    rem round sign sort top_k""".split()  # noqa: SIM905
)
_KEEPS_INFINITY = (*RECASTING, "add", "mul", "neg", "reduce_sum", "sub")


def has_switches(program: Program) -> bool:
    """A comparison that only guards the support does not count: inside it, nothing switches."""
    inside = program.section([*program.inputs, *_guards(program)], program.outputs).differentiated()
    return any(_switches(op) for op in inside.ops if not inside.moving.isdisjoint(op.inputs))


def _switches(op: Op) -> bool:
    if op.name in CUSTOM_RULES and is_library(body := called_jaxpr(op.params)):
        # JAX gives smooth functions a rule to hide the branches inside them.
        return function_name(body).startswith("relu")
    inner = (inner for body in bodies(op.params) for inner in flatten(body)[0].ops)
    return op.name in _SWITCHES or any(map(_switches, inner))


def _guards(program: Program) -> set[int]:
    """The conditions that have one outcome wherever the log-likelihood is finite.

    The -inf must reach the result. In one component of a mixture, it makes an ordinary step.
    """
    must_be_finite = set(program.outputs)
    guards: set[int] = set()
    for op in reversed(program.ops):
        if must_be_finite.isdisjoint(op.outputs):
            continue
        if op.name in _KEEPS_INFINITY:
            must_be_finite.update(op.inputs)
        elif op.name == "select_n":
            condition, *branches = op.inputs
            constants = (program.literal_behind(slot, RECASTING) for slot in branches)
            usable = [i for i, value in enumerate(constants) if value is None or np.isfinite(value)]
            if len(usable) == 1:
                must_be_finite.add(branches[usable[0]])
                guards.update(_implied(program, condition, bool(usable[0])))
    return guards


def _implied(program: Program, slot: int, outcome: bool) -> Iterable[int]:
    """The conditions whose outcomes follow from that of `slot`, itself included."""
    yield slot
    op = program.producers.get(slot)
    if op is None or any(program.types[s].dtype != np.bool_ for s in (slot, *op.inputs)):
        return
    joining = ("and", "reduce_and") if outcome else ("or", "reduce_or")
    if op.name in (*RECASTING, "not", *joining):
        for operand in op.inputs:
            yield from _implied(program, operand, outcome != (op.name == "not"))
