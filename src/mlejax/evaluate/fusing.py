"""Making XLA's CPU compiler keep many small steps together, which changes no result.

Left alone, it makes a kernel of every few operations and passes them among its threads. On
arrays that fit in the cache, that costs several times the arithmetic.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from mlejax.trace.program import Op, Program, bodies, flatten
from mlejax.trace.row_rules import ELEMENTWISE

_WORTH_STORING = 10  # operations saved
_MOVES = frozenset(
    """broadcast_in_dim concatenate pad reshape scan slice split squeeze stack transpose
    unstack""".split()  # noqa: SIM905
)
_CHEAP = frozenset(
    """abs add and convert_element_type copy eq ge gt integer_pow is_finite le lt max min mul ne neg
    not or select_n sign square sub""".split()  # noqa: SIM905
)


def in_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """``function(*arguments)``, marked as XLA itself marks a small loop that it compiles whole.

    Only slices, loops and elementwise arithmetic may be inside, on one device. XLA aborts the
    process if such a kernel has an operand that it never reads, so one result depends on them all.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    operands = list(map(jnp.asarray, [*closed.consts, *jax.tree.leaves(arguments)]))
    floats = [i for i, out in enumerate(closed.out_avals) if out.dtype == np.float64 and out.size]
    if not floats or not all(
        a.size and a.dtype in (np.float64, np.int64, np.int32, bool) for a in operands
    ):
        return function(*arguments)
    last, count = floats[-1], len(closed.consts)

    def anchored(*operands: jax.Array) -> list[jax.Array]:
        results = jax.core.eval_jaxpr(closed.jaxpr, operands[:count], *operands[count:])
        corners = (lax.slice(a, [0] * a.ndim, [1] * a.ndim).reshape(()) for a in operands)
        results[last] /= _hidden_one(sum((c.astype(np.int64) for c in corners), np.int64(0)))
        return results

    results = jax.jit(anchored)(*operands)
    results[last] = set_xla_metadata(results[last], xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def with_scans_in_one_kernel(program: Program) -> Program:
    """`program` with each `scan` whose body is plain arithmetic compiled whole."""

    def is_plain(op: Op) -> bool:
        inner = (inner for body in bodies(op) for _, inner in flatten(body, False)[0].all_ops())
        return op.name == "scan" and all(o.name in ELEMENTWISE or o.name in _MOVES for o in inner)

    def whole(apply: Callable[..., Any], *operands: Any, **params: Any) -> Any:
        return in_one_kernel(partial(apply, **params), *operands)

    ops = (
        op._replace(apply=partial(whole, op.apply)) if is_plain(op) else op for op in program.ops
    )
    return replace(program, ops=tuple(ops))


def with_shared_work_stored(program: Program) -> Program:
    """An unrolled `program` that stores what several of its loops would each compute.

    XLA gives each result a loop of its own, and repeats in it all the cheap arithmetic that
    leads there, however long.
    """
    readers = Counter(slot for op in program.ops for slot in set(op.inputs))
    work: dict[int, int] = {}  # on the way to a slot, and to it alone
    for op in program.ops:
        before = sum(work.get(slot, 0) for slot in set(op.inputs) if readers[slot] == 1)
        work[op.outputs[0]] = before + (1 if op.name in _CHEAP else _WORTH_STORING)
    loops = defaultdict(set, {slot: {slot} for slot in program.outputs})
    ops = []
    for op in reversed(program.ops):
        own = set().union(*(loops[slot] for slot in op.outputs))
        repeated = work[op.outputs[0]] * (len(own) - 1)
        if repeated >= _WORTH_STORING and op.name in ELEMENTWISE:
            own, op = {op.outputs[0]}, op._replace(apply=partial(_storing, op.apply))
        ops.append(op)
        for slot in op.inputs:
            loops[slot] |= own
    return replace(program, ops=tuple(reversed(ops)))


def _storing(apply: Callable[..., jax.Array], *operands: Any, **params: Any) -> jax.Array:
    return stored(apply(*operands, **params))


def stored(x: jax.Array) -> jax.Array:
    """`x`, computed once in a loop of its own and not again in each that reads it."""
    if x.dtype == bool:
        return _over_one(x.astype(float)) != 0
    return _over_one(x) if x.dtype == np.float64 else x


@jax.jit
def _over_one(x: jax.Array) -> jax.Array:
    """XLA never repeats a division, and this one costs nothing.

    `optimization_barrier` would do, but before JAX 0.12 it is removed too early.
    """
    return x / _hidden_one(lax.bitcast_convert_type(x, jnp.int64))


def _hidden_one(bits: Any) -> jax.Array:
    """1.0, which to XLA depends on `bits`, and to LLVM after it does not."""
    zero = lax.shift_right_logical(lax.shift_right_logical(bits, np.int64(63)), np.int64(1))
    return lax.bitcast_convert_type(zero | np.float64(1).view(np.int64), jnp.float64)
