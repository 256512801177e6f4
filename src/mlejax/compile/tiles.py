"""Summing a row's unrolled derivatives over tiles of rows and lanes.

Each part of the program runs as seldom as it can: what needs no parameter once, what needs no
row once for each point, and only the rest for each tile.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mlejax.arrays import Array
from mlejax.compile.designs import summed
from mlejax.compile.row_terms import pairs
from mlejax.compile.unrolling import on_columns
from mlejax.compile.xla import stored, with_shared_work_stored
from mlejax.trace.program import Program

_CPU_VALUES = 64  # rows times lanes in a tile
_GPU_TILES, _GPU_OPERATIONS = 8, 1000  # the most in one launch, since each tile is compiled anew
_tile = partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
Count = jax.Array | np.integer | int


class Tiling(NamedTuple):
    rows: int  # in one tile
    lanes: int
    room: int  # for rows, in all the tiles
    on_cpu: bool

    @classmethod
    def for_host(cls, rows: int, lanes: int) -> "Tiling":
        """A tile divides the `rows` if it can, so that none need be added."""
        most = min(max(1, _CPU_VALUES // lanes), rows)
        tile = next((tile for tile in range(most, most // 3, -1) if rows % tile == 0), most)
        return cls(tile, lanes, -(-rows // tile) * tile, True)

    @classmethod
    def for_device(cls, rows: int, lanes: int, operations: int) -> "Tiling":
        """A few tiles, which are added up in one launch before their rows are.

        A GPU fuses elementwise code, but not a sum over rows with the work that leads to it.
        """
        most = int(np.clip(_GPU_OPERATIONS // max(1, operations), 1, min(rows, _GPU_TILES)))
        tiles = min(range(most, most // 2, -1), key=lambda count: -rows % count)
        return cls(-(-rows // tiles), lanes, rows + -rows % tiles, False)

    def cut(self, array: ArrayLike, rows: int) -> jax.Array:
        """`array` as tiles of so many `rows`. LLVM vectorises only a long innermost loop."""
        lanes = self.lanes if self.on_cpu else (1, *np.shape(array))[-1]
        shape = (self.rows * lanes,) if self.on_cpu else (self.rows, lanes)
        return jnp.broadcast_to(array, (rows, lanes)).reshape(-1, *shape)


class Elements(NamedTuple):
    """The inputs of the unrolled programs, which broadcast to (rows, lanes)."""

    tables: list[Array]  # that have no rows
    columns: list[Array]
    flags: jax.Array | float  # to add to the value
    rows: Count  # the most that any lane uses


def summed_derivatives(
    row: Program, scalars: Program, size: int, data: Elements, tiling: Tiling
) -> Callable[[jax.Array], jax.Array]:
    """A function from x to rows for the value, the gradient and the flat Hessian."""
    fixed, per_point, body = _stages(row, size, len(data.tables))
    body = with_shared_work_stored(body) if tiling.on_cpu else body
    once = on_columns(fixed, *data.tables, *data.columns)
    prepared = [tiling.cut(array, tiling.room) for array in (data.flags, *once)]

    def at(x: jax.Array) -> jax.Array:
        given = [*jnp.split(x, size), *data.tables]
        constants = [  # a large table is only looked up in, and stays as it is
            array
            if per_point.shape(slot) or not jnp.ndim(array)
            else tiling.cut(array, tiling.rows)[0]
            for slot, array in zip(per_point.outputs, on_columns(per_point, *given), strict=True)
        ]

        def on_tile(i: jax.Array | int) -> list[jax.Array]:
            flags, *rows = (_tile(array, i) for array in prepared)
            value, *rest = on_columns(body, *constants, *rows)
            shape = flags.shape if tiling.on_cpu else (tiling.rows, tiling.lanes)
            return [jnp.broadcast_to(own, shape) for own in (value + flags, *rest)]

        if tiling.on_cpu:
            tiles = (data.rows + tiling.rows - 1) // tiling.rows
            sums = on_tile(0) if tiling.rows == tiling.room else summed(on_tile, 0, tiles)
        else:
            each = map(on_tile, range(tiling.room // tiling.rows))
            added = reduce(partial(jax.tree.map, jnp.add), each)
            sums = _joint_sum(jax.lax.optimization_barrier(added))
        total = reduce(jnp.add, jnp.unstack(_table(sums, size, tiling.lanes), axis=1))
        if any(scalars.literals.get(slot, 1) for slot in scalars.outputs):
            extras = [jnp.broadcast_to(r, (1, tiling.lanes)) for r in on_columns(scalars, *given)]
            total += _table(extras, size, tiling.lanes)[:, 0]
        return stored(total) if tiling.on_cpu else total

    return at


def _table(entries: Sequence[jax.Array], size: int, lanes: int) -> jax.Array:
    """The value, the slopes and the `pairs` stacked, with both triangles, as (all, rows, lanes)."""
    place = dict(zip(pairs(size), entries[1 + size :], strict=True))
    square = (place[min(i, j), max(i, j)] for i in range(size) for j in range(size))
    return jnp.stack([*entries[: 1 + size], *square]).reshape(1 + size + size**2, -1, lanes)


def _stages(row: Program, size: int, tables: int) -> tuple[Program, Program, Program]:
    """What needs no parameter, what needs no row, and the rest, which takes both results."""
    by_row = row.downstream(row.inputs[size + tables :])
    inner = row.downstream(row.inputs[:size]) & by_row
    read = [slot for op in row.ops if op.outputs[0] in inner for slot in op.inputs] + [*row.outputs]
    needed = [s for s in dict.fromkeys(read) if s not in inner and s not in row.literals]
    fixed, per_step = [s for s in needed if s in by_row], [s for s in needed if s not in by_row]
    once = row.section(row.inputs[size:], fixed)
    per_point = row.section(row.inputs[: size + tables], per_step)
    return once, per_point, row.section([*per_step, *fixed], row.outputs)


def _joint_sum(arrays: list[jax.Array]) -> list[jax.Array]:
    """Not as one `reduce` of many operands, which can ask for more shared memory than a GPU has."""
    return list(jnp.stack(arrays).sum(1))
