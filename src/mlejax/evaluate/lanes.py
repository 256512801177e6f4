"""One likelihood on many datasets of one shape, which sit side by side in *lanes*."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.evaluate.blocks import nan_flags, poison, row_key, row_parts
from mlejax.evaluate.compiling import Style, remembered, restyled
from mlejax.evaluate.derivatives import Parts, traced_derivatives
from mlejax.evaluate.designs import summed
from mlejax.evaluate.fusing import stored, with_shared_work_stored
from mlejax.evaluate.kernels import operations, widest
from mlejax.evaluate.row_derivatives import pairs, scalar_derivatives, with_selects
from mlejax.evaluate.row_terms import RowTerm, cheapest_row_term
from mlejax.evaluate.unrolling import (
    TooLarge,
    elements,
    is_elementwise,
    on_columns,
)
from mlejax.evaluate.whole import whole_parts, widen
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.program import Program, flatten

_TILE_VALUES = 64  # rows times lanes in one step of a CPU's loop over the rows
_GPU_TILE = 64
_MOST_UNROLLED = 14  # parameters; each entry of the Hessian is a loop to compile


class Derivatives(NamedTuple):
    """`at` goes from x to rows for the value, the gradient and the flat Hessian. Lanes are last."""

    at: Callable[[jax.Array], jax.Array]
    is_elementwise: bool = False

    @classmethod
    def from_arrays(cls, function: Callable[[jax.Array], Sequence[jax.Array]]) -> "Derivatives":
        """`function` takes points and gives values, gradients and Hessians, with lanes first."""

        def at(x: jax.Array) -> jax.Array:
            value, gradient, hessian = function(x.T)
            flat = (hessian + hessian.swapaxes(1, 2)).reshape(len(value), -1) / 2
            return jnp.concatenate([value[None], gradient.T, flat.T])

        return cls(at)


class Lanes(NamedTuple):
    """What a kernel gets. Each array has lanes first, unless all lanes share it."""

    arrays: tuple[Any, ...]
    weights: Any  # (lanes, rows), zero for padding; or None
    rows: Any  # the most that any lane uses


@dataclass(frozen=True, eq=False)
class LaneForm:
    likelihood: Likelihood
    is_own: tuple[bool, ...]  # for each array: does each dataset have its own?
    is_checked: bool  # for NaN
    rows: int  # that a lane has room for
    platform: str

    @cached_property
    def key(self) -> Any:
        likelihood, details = self.likelihood, (self.is_own, self.is_checked, self.platform)
        if likelihood.rows is not None:
            return row_key(likelihood, "lanes", likelihood.rows.tables, *details)
        return (
            None
            if likelihood.has_own_rules
            else (likelihood.terms.program.key, likelihood.terms.samples, *details)
        )

    @property
    def axes(self) -> Lanes:
        return Lanes(tuple(0 if own else None for own in self.is_own), 0, None)

    def map_own(self, function: Callable[[Any], Any], lanes: Lanes) -> Lanes:
        """`lanes` with `function` applied to each array that has them."""
        pairs = zip(lanes.arrays, self.is_own, strict=True)
        arrays = tuple(function(array) if is_own else array for array, is_own in pairs)
        return Lanes(arrays, jax.tree.map(function, lanes.weights), lanes.rows)

    @cached_property
    def cost(self) -> float:
        """Of one dataset's Hessian."""
        form = self.likelihood.rows
        work = (
            operations(form.row) * self.rows if form else operations(self.likelihood.terms.program)
        )
        return work * (1 + self.likelihood.size)

    @cached_property
    def width(self) -> int:
        """The size of one dataset's largest array, or of its data if that is larger."""
        if (form := self.likelihood.rows) is None:
            return widest(self.likelihood.terms.program)
        data = sum(math.prod(form.row.types[slot].shape) for slot in form.row.inputs[form.links :])
        return max(widest(form.row), data) * self.rows

    def parts(self, x: jax.Array, lane: Lanes) -> Parts:
        """The summand of a single lane."""
        form, weights = self.likelihood.rows, lane.weights
        if form is None:
            parts = whole_parts(self.likelihood.terms, x, *lane.arrays)
            # With lags there are fewer terms than rows, and they belong to the last ones.
            parts = parts._replace(
                weights=None if weights is None else weights[len(weights) - len(parts.terms) :]
            )
        else:
            columns = [widen(jnp.moveaxis(lane.arrays[i], axis, 0)) for i, axis in form.columns]
            parts = row_parts(form, x, [lane.arrays[i] for i in form.tables], columns, weights)
        pairs = zip(lane.arrays, self.is_own, strict=True)
        watched = [array for array, is_own in pairs if is_own and self.is_checked]
        return parts._replace(scalar=parts.scalar + poison(watched))

    def derivatives(self, lanes: Lanes, count: int, cure: bool) -> Derivatives:
        """For use inside a kernel. What involves no parameter is computed here, once."""
        try:
            return _on_lanes(self, lanes, count, Style(cure, self.platform))
        except TooLarge:
            return self._by_vmap(lanes, count, cure)

    def _by_vmap(self, lanes: Lanes, count: int, cure: bool) -> Derivatives:
        size = self.likelihood.size
        arguments = (np.zeros((count, size)), np.eye(size), lanes)
        closed = traced_derivatives(
            self.parts, "hessian", self.width * count, arguments, (0, None, self.axes)
        )
        program, captured = flatten(closed, keep_rules=False)
        program = restyled(program, Style(cure, self.platform))

        others = np.eye(size), *jax.tree.leaves(lanes), *captured
        return Derivatives.from_arrays(lambda x: program(x, *others))

    def unrolled(self, is_weighted: bool) -> tuple[Program, Program]:
        """The derivatives of one row's term, and of the scalars."""
        likelihood, form = self.likelihood, self.likelihood.rows
        if form is None or likelihood.size > _MOST_UNROLLED:
            raise TooLarge
        prelude = with_selects(form.prelude, form.prelude.inputs[:1])
        tables = [prelude.types[slot].abstract() for slot in prelude.inputs[1:]]
        values = [form.row.types[slot].abstract() for slot in form.row.inputs[form.links :]]

        def term(
            row_term: RowTerm, x: jax.Array, tables: list[Any], values: list[Any], *weight: Any
        ) -> jax.Array:
            total = row_term(prelude(x, *tables)[: form.links], values)
            return jnp.where(weight[0] != 0, weight[0] * total, 0.0) if weight else total

        def scalars(x: jax.Array, tables: list[Any]) -> jax.Array:
            return sum(prelude(x, *tables)[form.links :], jnp.zeros(()))

        def make() -> tuple[Program, Program]:
            weight = [np.float64(1)] * is_weighted
            weighted, others = (
                partial(term, cheapest_row_term(form, likelihood.size)),
                [tables, values, *weight],
            )
            first = scalar_derivatives(weighted, likelihood.size, others, "hessian")
            second = scalar_derivatives(scalars, likelihood.size, [tables], "hessian")
            return first, second

        return remembered((self.key, is_weighted), make) if self.key else make()


def _on_lanes(lane_form: LaneForm, lanes: Lanes, count: int, style: Style) -> Derivatives:
    """Run the unrolled programs on tiles of rows and lanes, each part as seldom as possible."""
    size, on_cpu = lane_form.likelihood.size, lane_form.platform == "cpu"
    tile = _tile_rows(lane_form.rows, max(1, _TILE_VALUES // count) if on_cpu else _GPU_TILE)
    room = -(-lane_form.rows // tile) * tile
    if lanes.weights is None and room > lane_form.rows:
        lanes = lanes._replace(weights=jnp.ones((count, lane_form.rows)))
    row, scalars = (restyled(p, style) for p in lane_form.unrolled(lanes.weights is not None))
    tables, columns, flags = _elements(lane_form, lanes, room)
    fixed, per_step, body = _stages(row, size, len(tables))
    body = with_shared_work_stored(body) if on_cpu else body
    # LLVM vectorises only a long innermost loop, so on a CPU a tile is one flat stretch.
    shape, tiles = (tile * count,) if on_cpu else (tile, count), (lanes.rows + tile - 1) // tile
    prepared = [
        jnp.broadcast_to(array, (room, count)).reshape(-1, *shape)
        for array in [flags, *on_columns(fixed, *tables, *columns)]
    ]

    def tiled(array: Any) -> Any:
        return jnp.broadcast_to(array, (tile, count)).reshape(shape) if jnp.ndim(array) else array

    def at(x: jax.Array) -> jax.Array:
        given = [*jnp.split(x, size), *tables]
        constants = list(map(tiled, on_columns(per_step, *given)))

        def on_tile(i: Any) -> list[jax.Array]:
            flags, *rows = _rows_at(prepared, i)
            value, *rest = on_columns(body, *constants, *rows)
            found = [jnp.broadcast_to(result, shape) for result in (value + flags, *rest)]
            # A CPU vectorises only elementwise adds, and a GPU fuses one joint sum.
            return found if on_cpu else _joint_sum(found)

        sums = on_tile(0) if tile == room else summed(on_tile, 0, tiles)
        total = reduce(jnp.add, jnp.unstack(table_of(sums), axis=1))
        if any(scalars.literals.get(slot, 1) for slot in scalars.outputs):
            extras = [jnp.broadcast_to(r, (1, count)) for r in on_columns(scalars, *given)]
            total += table_of(extras)[:, 0]
        return stored(total)

    def table_of(entries: Sequence[jax.Array]) -> jax.Array:
        place = dict(zip(pairs(size), entries[1 + size :], strict=True))
        square = (place[min(i, j), max(i, j)] for i in range(size) for j in range(size))
        return jnp.stack([*entries[: 1 + size], *square]).reshape(1 + size + size**2, -1, count)

    return Derivatives(at, is_elementwise(row) and is_elementwise(scalars))


def _rows_at(arrays: Sequence[jax.Array], i: Any) -> list[jax.Array]:
    index = partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return [index(array, i) for array in arrays]


def _elements(lane_form: LaneForm, lanes: Lanes, room: int) -> tuple[list[Any], list[Any], Any]:
    """The unrolled programs' inputs without rows and with `room` for rows, as (rows, lanes).

    Last come the `nan_flags` of those that are checked.
    """
    form, padding = lane_form.likelihood.rows, ((0, room - lane_form.rows), (0, 0))
    assert form is not None
    found: dict[int, list[Any]] = {}
    for i in form.tables:
        is_own = lane_form.is_own[i]
        found[i] = [e[None] if is_own else e for e in elements(widen(lanes.arrays[i]), is_own)]
    for i, axis in form.columns:
        array = lanes.arrays[i] if lane_form.is_own[i] else lanes.arrays[i][None]
        own = elements(widen(jnp.moveaxis(array, (axis + 1, 0), (0, 1))), 2)
        found[i] = [jnp.pad(column, padding, "edge") for column in own]
    weights = [] if lanes.weights is None else [jnp.pad(lanes.weights.T, padding)]
    watched = [e for i in found if lane_form.is_own[i] and lane_form.is_checked for e in found[i]]
    return (
        [e for i in form.tables for e in found[i]],
        [*(e for i, _ in form.columns for e in found[i]), *weights],
        sum(map(nan_flags, watched), 0.0),
    )


def _stages(row: Program, size: int, tables: int) -> tuple[Program, Program, Program]:
    """What needs no parameter, what needs no row, and the rest, which takes both results."""
    by_row = row.downstream(row.inputs[size + tables :])
    inner = row.downstream(row.inputs[:size]) & by_row
    read = [slot for op in row.ops if op.outputs[0] in inner for slot in op.inputs]
    needed = [
        s for s in dict.fromkeys([*read, *row.outputs]) if s not in inner and s not in row.literals
    ]
    fixed, per_step = [s for s in needed if s in by_row], [s for s in needed if s not in by_row]
    return (
        row.section(row.inputs[size:], fixed),
        row.section(row.inputs[: size + tables], per_step),
        row.section([*per_step, *fixed], row.outputs),
    )


def _tile_rows(rows: int, most: int) -> int:
    """A divisor of `rows` near `most`, if there is one, so that no row need be added."""
    most = min(most, rows)
    return next((tile for tile in range(most, most // 3, -1) if rows % tile == 0), most)


def _joint_sum(arrays: list[jax.Array]) -> list[jax.Array]:
    return list(jax.lax.reduce(arrays, [0.0] * len(arrays), partial(jax.tree.map, jnp.add), (0,)))
