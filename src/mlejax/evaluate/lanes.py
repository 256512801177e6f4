"""One likelihood on many datasets of one shape, which sit side by side in *lanes*."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.evaluate.blocks import poison, row_key, row_parts
from mlejax.evaluate.compiling import Style, remembered, restyled
from mlejax.evaluate.derivatives import Parts, traced_derivatives
from mlejax.evaluate.designs import summed
from mlejax.evaluate.kernels import operations, widest
from mlejax.evaluate.row_derivatives import pairs, prepared_row, scalar_derivatives, with_selects
from mlejax.evaluate.unrolling import TooLarge, elements, on_columns
from mlejax.evaluate.whole import whole_parts, widen
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.program import Program, flatten

_TILE_VALUES = 2048  # rows times lanes in one step of a CPU's loop over the rows
_GPU_TILE = 64

# From x, with lanes last, to the values, gradients and information matrices, with lanes last.
Derivatives = Callable[[jax.Array], tuple[jax.Array, jax.Array, jax.Array]]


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
        form = self.likelihood.rows
        return widest(form.row) * self.rows if form else widest(self.likelihood.terms.program)

    def _poison(self, arrays: Sequence[Any]) -> Any:
        return poison(
            [a for a, own in zip(arrays, self.is_own, strict=True) if own and self.is_checked]
        )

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
        return parts._replace(scalar=parts.scalar + self._poison(lane.arrays))

    def derivatives(self, lanes: Lanes, count: int, cure: bool) -> Derivatives:
        """For use inside a kernel. What involves no parameter is computed here, once."""
        try:
            row, scalars = (
                restyled(program, Style(cure))
                for program in self._unrolled(lanes.weights is not None)
            )
            evaluate = _on_lanes(self, row, scalars, lanes, count)
        except TooLarge:
            return self._by_vmap(lanes, count, cure)
        spoiled = jax.vmap(self._poison, (self.axes.arrays,), axis_size=count)(lanes.arrays)

        def derivatives(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            value, *rest = evaluate(x)
            at = {pair: -entry for pair, entry in zip(pairs(len(x)), rest[len(x) :], strict=True)}
            rows = [at[min(i, j), max(i, j)] for i in range(len(x)) for j in range(len(x))]
            return (
                value + spoiled,
                jnp.stack(rest[: len(x)]),
                jnp.stack(rows).reshape(len(x), len(x), -1),
            )

        return derivatives

    def _by_vmap(self, lanes: Lanes, count: int, cure: bool) -> Derivatives:
        size = self.likelihood.size
        arguments = (np.zeros((count, size)), np.eye(size), lanes)
        closed = traced_derivatives(
            self.parts, "hessian", self.width * count, arguments, (0, None, self.axes)
        )
        program, captured = flatten(closed, keep_rules=False)
        program = restyled(program, Style(cure))

        def derivatives(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            value, gradient, hessian = program(
                x.T, np.eye(size), *jax.tree.leaves(lanes), *captured
            )
            return value, gradient.T, -(hessian.T + hessian.transpose(1, 2, 0)) / 2

        return derivatives

    def _unrolled(self, is_weighted: bool) -> tuple[Program, Program]:
        """The derivatives of one row's term, and of the scalars."""
        likelihood, form = self.likelihood, self.likelihood.rows
        if form is None:
            raise TooLarge
        prelude = with_selects(form.prelude, form.prelude.inputs[:1])
        row = replace(form, row=prepared_row(form.row, form.moving_links, form.row_axes))
        tables = [prelude.types[slot].abstract() for slot in prelude.inputs[1:]]
        values = [form.row.types[slot].abstract() for slot in form.row.inputs[form.links :]]

        def term(x: jax.Array, tables: list[Any], values: list[Any], *weight: Any) -> jax.Array:
            total = row.row_terms(prelude(x, *tables)[: form.links], values).sum()
            return jnp.where(weight[0] != 0, weight[0] * total, 0.0) if weight else total

        def scalars(x: jax.Array, tables: list[Any]) -> jax.Array:
            return sum(prelude(x, *tables)[form.links :], jnp.zeros(()))

        def make() -> tuple[Program, Program]:
            weight = [np.float64(1)] * is_weighted
            first = scalar_derivatives(term, likelihood.size, [tables, values, *weight], "hessian")
            second = scalar_derivatives(scalars, likelihood.size, [tables], "hessian")
            return first, second

        return remembered((self.key, is_weighted), make) if self.key else make()


def _on_lanes(
    lane_form: LaneForm, row: Program, scalars: Program, lanes: Lanes, count: int
) -> Callable[[jax.Array], list[jax.Array]]:
    """Run the unrolled programs on arrays of (rows, lanes), each part as seldom as possible."""
    form, size = lane_form.likelihood.rows, lane_form.likelihood.size
    assert form is not None
    tables, columns = [], []
    for i in form.tables:
        own = lane_form.is_own[i]
        tables += [e[None] if own else e for e in elements(widen(lanes.arrays[i]), own)]
    for i, axis in form.columns:
        array = lanes.arrays[i] if lane_form.is_own[i] else lanes.arrays[i][None]
        columns += elements(widen(jnp.moveaxis(array, (axis + 1, 0), (0, 1))), 2)
    columns += [] if lanes.weights is None else [lanes.weights.T]

    moving, by_row = (
        row.downstream(row.inputs[:size]),
        row.downstream(row.inputs[size + len(tables) :]),
    )
    inner = moving & by_row
    read = [slot for op in row.ops if op.outputs[0] in inner for slot in op.inputs]
    needed = [
        s for s in dict.fromkeys([*read, *row.outputs]) if s not in inner and s not in row.literals
    ]
    fixed, per_step = [s for s in needed if s in by_row], [s for s in needed if s not in by_row]
    prepared = on_columns(row.section(row.inputs[size:], fixed), *tables, *columns)
    outer = row.section(row.inputs[: size + len(tables)], per_step)
    body = row.section([*per_step, *fixed], row.outputs)
    tile = _tile_rows(lane_form, count)

    def evaluate(x: jax.Array) -> list[jax.Array]:
        given = [*jnp.split(x, size), *tables]
        constants = on_columns(outer, *given)

        def results(i: Any) -> list[jax.Array]:
            rows = [jax.lax.dynamic_slice_in_dim(array, i * tile, tile) for array in prepared]
            return [jnp.broadcast_to(r, (tile, count)) for r in on_columns(body, *constants, *rows)]

        sums = _summed(
            results, (lanes.rows + tile - 1) // tile, tile == lane_form.rows, lane_form.platform
        )
        return [
            a + jnp.reshape(b, -1) for a, b in zip(sums, on_columns(scalars, *given), strict=True)
        ]

    return evaluate


def _tile_rows(form: LaneForm, lanes: int) -> int:
    """The greatest divisor of the rows that makes a tile no larger than it should be."""
    most = max(1, _TILE_VALUES // lanes) if form.platform == "cpu" else _GPU_TILE
    return next(rows for rows in range(min(most, form.rows), 0, -1) if form.rows % rows == 0)


def _summed(
    results: Callable[[Any], list[jax.Array]], tiles: Any, is_single: bool, platform: str
) -> list[jax.Array]:
    """The sums over rows. A CPU vectorises only elementwise adds, and a GPU fuses one joint sum."""

    def joint_sum(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return list(
            jax.lax.reduce(list(arrays), [0.0] * len(arrays), partial(jax.tree.map, jnp.add), (0,))
        )

    step = results if platform == "cpu" else lambda i: joint_sum(results(i))
    sums = step(0) if is_single else summed(step, 0, tiles)
    return [total.sum(0) for total in sums] if platform == "cpu" else sums
