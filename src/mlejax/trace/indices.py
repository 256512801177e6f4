"""Lookups by index. JAX clamps an index that is out of range and says nothing."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array, Shape
from mlejax.trace import jax_internals
from mlejax.trace.jax_internals import Params, wraps_negatives
from mlejax.trace.program import Op, Program, Scalar, edit_everywhere
from mlejax.trace.row_rules import RECASTING

_LOOKUPS = ("gather", "dynamic_slice", "own_row_lookup", "scatter-add", "scatter")


class Index(NamedTuple):
    op: Op
    slot: int | None  # where the index comes from, if it is that slot plus `offset`
    offset: float
    size: int  # it must lie in range(size)


def indices(program: Program) -> Iterator[Index]:
    """Every index that does not depend on the parameters."""
    for owner, op in program.all_ops():
        if not _is_lookup(op):
            continue
        for slot, size in _components(owner, op):
            origin, offset = origin_of(owner, slot)
            if owner is not program:
                if origin not in owner.literals or not 0 <= owner.literals[origin] + offset < size:
                    yield Index(op, None, 0, size)
            elif slot not in program.moving:
                is_known = origin in program.inputs or origin in program.literals
                if not _counts_up(program, origin, offset, size):
                    yield Index(op, origin if is_known else None, offset, size)


def index_range(index: Index, values: Mapping[int, Array | Scalar]) -> tuple[float, float] | None:
    """The least and greatest value of `index`, if it is known without running the program."""
    if index.slot is None or isinstance(values[index.slot], jax.core.Tracer):
        return None
    source = values[index.slot]
    return float(source.min()) + index.offset, float(source.max()) + index.offset


def strict(program: Program) -> Program:
    """`program`, changed so that using an index that is out of range spoils the result."""
    data = program.downstream(program.inputs[1:])

    def unwrapped(op: Op) -> Op:
        if wraps_negatives(op, program.producers, program.literals) and op.inputs[1] in data:
            return op._replace(name="copy", apply=jnp.asarray, params={}, inputs=op.inputs[1:2])
        return op

    def spoiling(_: Program, op: Op) -> Op:
        if not _is_lookup(op):
            return op
        return op._replace(apply=partial(_spoiled, op), params={**op.params, "strict": True})

    return edit_everywhere(program.edited(unwrapped), spoiling)


def with_own_row_lookups(program: Program, values: Mapping[int, Array]) -> Program:
    """Rewrite ``table[arange(n), index]``, which looks as if it could reach any row."""

    def numbers_rows(slot: int, count: int) -> bool:
        origin, offset = origin_of(program, slot)
        if program.shape(origin) != (count,) or offset:
            return False
        if isinstance(values.get(origin), np.ndarray):
            return bool((values[origin] == np.arange(count)).all())
        return _counts_up(program, origin, 0, count)

    def rewritten(op: Op) -> Op:
        if op.name != "gather" or op.params["dimension_numbers"].start_index_map != (0, 1):
            return op
        table, out = program.shape(op.inputs[0]), program.shape(op.outputs[0])
        (row, count), (column, _) = _components(program, op)
        if len(table) != 2 or out != (count,) or row == column or not numbers_rows(row, count):
            return op
        inputs = (op.inputs[0], column)
        return op._replace(name="own_row_lookup", apply=_pick, params={}, inputs=inputs)

    return program.edited(rewritten).section(program.inputs, program.outputs)


def _pick(table: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(table, index, axis=1, mode="clip")[:, 0]


def _is_lookup(op: Op) -> bool:
    """A lookup for which the user has not said what an index out of range should give."""
    return op.name in _LOOKUPS and not jax_internals.handles_out_of_range(op.params)


def _sizes(name: str, table: Shape, params: Params) -> list[int]:
    """How many values each component of the index may take."""
    if name == "own_row_lookup":
        return [table[1]]
    if name.startswith("scatter"):
        return [table[axis] for axis in params["dimension_numbers"].scatter_dims_to_operand_dims]
    axes = params["dimension_numbers"].start_index_map if name == "gather" else range(len(table))
    return [table[axis] - params["slice_sizes"][axis] + 1 for axis in axes]


def _components(program: Program, op: Op) -> list[tuple[int, int]]:
    sizes = _sizes(op.name, program.shape(op.inputs[0]), op.params)
    slots = op.inputs[1:] if op.name == "dynamic_slice" else op.inputs[1:2] * len(sizes)
    joined = program.producers.get(op.inputs[1]) if sizes else None
    if joined and joined.name == "concatenate" and len(joined.inputs) == len(sizes) > 1:
        slots = joined.inputs
    return list(zip(slots, sizes, strict=True))


def origin_of(program: Program, slot: int) -> tuple[int, float]:
    offset = 0.0
    while op := program.producers.get(slot):
        if op.name in RECASTING:
            slot = op.inputs[0]
        elif wraps_negatives(op, program.producers, program.literals):
            slot = op.inputs[1]
        elif op.name in ("add", "sub") and op.inputs[1] in program.literals:
            offset += (1 if op.name == "add" else -1) * program.literals[op.inputs[1]]
            slot = op.inputs[0]
        else:
            break
    return slot, offset


def _counts_up(program: Program, slot: int, offset: float, size: int) -> bool:
    op = program.producers.get(slot)
    if op is None or op.name != "iota":
        return False
    return 0 <= offset <= size - program.shape(slot)[op.params["dimension"]]


def _spoiled(
    op: Op, table: jax.Array, *rest: jax.Array, strict: bool, **params: object
) -> jax.Array:
    result = op.apply(table, *rest, **params)
    if not (sizes := _sizes(op.name, table.shape, params)):
        return result
    # One component at a time, because the body of a loop cannot take on an array of sizes.
    parts = rest if op.name == "dynamic_slice" else jnp.unstack(rest[0], axis=-1)
    too_low = jnp.array([part < 0 for part in parts]).any(0)
    too_high = jnp.array([part >= size for part, size in zip(parts, sizes, strict=True)]).any(0)
    outside = too_low | too_high
    if op.name.startswith("scatter"):  # segment_sum documents that negative ids are dropped
        outside = too_high.any()
    elif op.name == "gather":
        outside = jnp.expand_dims(outside, op.params["dimension_numbers"].offset_dims)
    if result.dtype.kind != "f":
        return jnp.where(outside, ~result, result)
    # What `take` has already filled with NaN must change too.
    return jnp.where(outside, jnp.where(jnp.isnan(result), 0.5, jnp.nan), result)
