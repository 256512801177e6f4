"""One likelihood on many datasets of one shape, which sit side by side in *lanes*.

All lanes then have the same designs, so each sum over the rows is one matrix product for all
of them: the rows' curvatures in every lane, times the products of the designs' columns.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array
from mlejax.compile.cache import Style, remembered, restyled
from mlejax.compile.chain import chain_rule
from mlejax.compile.derivatives import Kind, Parts, traced_derivatives
from mlejax.compile.kernels import operations, widen, widest
from mlejax.compile.row_terms import (
    MOST_SCALARS,
    channel_derivatives,
    cheapest_row_term,
    pairs,
    scalar_derivatives,
    with_selects,
)
from mlejax.compile.tiles import Count, Elements, Tiling, summed_derivatives
from mlejax.compile.unrolling import LARGEST_UNROLLED, TooLarge, elements, on_columns
from mlejax.objective.blocks import nan_flags, poison, row_key, row_parts
from mlejax.objective.channel_sums import Pass
from mlejax.objective.whole import whole_parts
from mlejax.trace.channels import find_channels
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.program import Apply, Arrays, Program, flatten
from mlejax.trace.rows import RowForm

_MOST_UNROLLED = 14  # parameters; each entry of the Hessian is a loop to compile
# From points to rows for the value, the gradient and the flat Hessian. Lanes are last.
Derivatives = Callable[[jax.Array], jax.Array]
_MOST_PRODUCTS = 2**23  # values in the products of the designs' columns


def with_lanes_last(function: Callable[[jax.Array], Sequence[jax.Array]]) -> Derivatives:
    """`function` takes points and gives values, gradients and Hessians, with lanes first."""

    def at(x: jax.Array) -> jax.Array:
        value, gradient, hessian = function(x.T)
        flat = (hessian + hessian.swapaxes(1, 2)).reshape(len(value), -1) / 2
        return jnp.concatenate([value[None], gradient.T, flat.T])

    return at


class Lanes(NamedTuple):
    """What a kernel gets. Each array has lanes first, unless all lanes share it."""

    arrays: tuple[Array, ...]
    weights: Array | None  # (lanes, rows), zero for padding; or None
    rows: Count | None  # the most that any lane uses; None will do for `parts`


@dataclass(frozen=True, eq=False)
class LaneForm:
    likelihood: Likelihood
    is_own: tuple[bool, ...]  # for each array: does each dataset have its own?
    is_checked: bool  # for NaN
    rows: int  # that a lane has room for
    platform: str

    @cached_property
    def key(self) -> Hashable:
        likelihood, details = self.likelihood, (self.is_own, self.is_checked, self.platform)
        if likelihood.rows is not None:
            return row_key(likelihood, "lanes", likelihood.rows.tables, *details)
        terms = likelihood.terms
        return None if likelihood.has_own_rules else (terms.program.key, terms.samples, *details)

    @property
    def axes(self) -> Lanes:
        """The lanes' axis in each field, for `jax.vmap`."""
        return Lanes._make([tuple(0 if own else None for own in self.is_own), 0, None])

    def map_own(self, function: Apply, lanes: Lanes) -> Lanes:
        """`lanes` with `function` applied to each array that has them."""
        pairs = zip(lanes.arrays, self.is_own, strict=True)
        arrays = tuple(function(array) if is_own else array for array, is_own in pairs)
        return Lanes(arrays, jax.tree.map(function, lanes.weights), lanes.rows)

    @cached_property
    def cost(self) -> float:
        """Of one dataset's Hessian."""
        form, whole = self.likelihood.rows, self.likelihood.terms.program
        work = operations(form.row) * self.rows if form else operations(whole)
        return max(1, work) * (1 + self.likelihood.size)

    @cached_property
    def width(self) -> int:
        """The size of one dataset's largest array, or of its data if that is larger."""
        if (form := self.likelihood.rows) is None:
            return widest(self.likelihood.terms.program)
        return max(widest(form.row), form.width) * self.rows

    def parts(self, x: jax.Array, lane: Lanes) -> Parts:
        """The summand of a single lane."""
        form, weights = self.likelihood.rows, lane.weights
        if form is None:
            parts = whole_parts(self.likelihood.terms, x, *lane.arrays)
            # With lags there are fewer terms than rows, and they belong to the last ones.
            if weights is not None:
                weights = weights[len(weights) - len(parts.terms) :]
            parts = parts._replace(weights=weights)
        else:
            columns = [widen(jnp.moveaxis(lane.arrays[i], axis, 0)) for i, axis in form.columns]
            parts = row_parts(form, x, [lane.arrays[i] for i in form.tables], columns, weights)
        watched = list(compress(lane.arrays, self.is_own)) if self.is_checked else []
        return parts._replace(scalar=parts.scalar + poison(watched))

    def derivatives(self, lanes: Lanes, count: int, absorb_zeros: bool) -> Derivatives:
        """For use inside a kernel. What involves no parameter is computed here, once."""
        try:
            return self._by_tiles(lanes, count, absorb_zeros)
        except TooLarge:
            return self._by_vmap(lanes, count, absorb_zeros)

    def _by_tiles(self, lanes: Lanes, count: int, absorb_zeros: bool) -> Derivatives:
        if self.platform == "cpu":
            tiling = Tiling.for_host(self.rows, count)
        else:
            work = len(self._unrolled(lanes.weights is not None)[0].ops)
            tiling = Tiling.for_device(self.rows, count, work)
        style = Style(absorb_zeros, self.platform)
        if lanes.weights is None and tiling.room > self.rows:
            lanes = lanes._replace(weights=jnp.ones((count, self.rows)))
        row, scalars = (restyled(p, style) for p in self._unrolled(lanes.weights is not None))
        data = _elements(self, lanes, tiling.room)
        return summed_derivatives(row, scalars, self.likelihood.size, data, tiling)

    def _by_vmap(self, lanes: Lanes, count: int, absorb_zeros: bool) -> Derivatives:
        size, axes = self.likelihood.size, (0, None, self.axes)
        arguments = (np.zeros((count, size)), np.eye(size), lanes)
        closed = traced_derivatives(self.parts, Kind.HESSIAN, self.width * count, arguments, axes)
        program, captured = flatten(closed, keep_rules=False)
        program = restyled(program, Style(absorb_zeros, self.platform))
        others = np.eye(size), *jax.tree.leaves(lanes), *captured
        return with_lanes_last(lambda x: program(x, *others))

    def _unrolled(self, is_weighted: bool) -> tuple[Program, Program]:
        if self.likelihood.rows is None or self.likelihood.size > _MOST_UNROLLED:
            raise TooLarge
        make = partial(_unrolled, self.likelihood.rows, self.likelihood.size, is_weighted)
        return remembered((self.key, is_weighted), make) if self.key else make()


def _unrolled(form: RowForm, size: int, is_weighted: bool) -> tuple[Program, Program]:
    """The derivatives of one row's term, and of the scalars."""
    before_rows = with_selects(form.before_rows, form.before_rows.inputs[:1])
    tables = [before_rows.types[slot].abstract() for slot in before_rows.inputs[1:]]
    values = [form.row.types[slot].abstract() for slot in form.column_slots]
    row_term = cheapest_row_term(form, size)

    def term(x: jax.Array, tables: Arrays, values: Arrays, *weight: jax.Array) -> jax.Array:
        total = row_term(before_rows(x, *tables)[: form.row_inputs], values)
        return jnp.where(weight[0] != 0, weight[0] * total, 0.0) if weight else total

    def scalars(x: jax.Array, tables: Arrays) -> jax.Array:
        return sum(before_rows(x, *tables)[form.row_inputs :], jnp.zeros(()))

    others = [tables, values, *[np.float64(1)] * is_weighted]
    first = scalar_derivatives(term, size, others, Kind.HESSIAN)
    return first, scalar_derivatives(scalars, size, [tables], Kind.HESSIAN)


def _elements(lane_form: LaneForm, lanes: Lanes, room: int) -> Elements:
    """The data for the unrolled programs, with the last row repeated to fill the `room`."""
    form, padding = lane_form.likelihood.rows, ((0, room - lane_form.rows), (0, 0))
    assert form is not None and lanes.rows is not None
    found: dict[int, list[Array]] = {}
    for i in form.tables:
        is_own = lane_form.is_own[i]
        found[i] = [e[None] if is_own else e for e in elements(widen(lanes.arrays[i]), is_own)]
    for i, axis in form.columns:
        array = lanes.arrays[i] if lane_form.is_own[i] else lanes.arrays[i][None]
        own = elements(widen(jnp.moveaxis(array, (axis + 1, 0), (0, 1))), 2)
        found[i] = [jnp.pad(column, padding, "edge") for column in own]
    weights = [] if lanes.weights is None else [jnp.pad(lanes.weights.T, padding)]
    watched = [e for i in found if lane_form.is_own[i] and lane_form.is_checked for e in found[i]]
    tables = [e for i in form.tables for e in found[i]]
    columns = [e for i, _ in form.columns for e in found[i]]
    return Elements(tables, columns + weights, sum(map(nan_flags, watched), 0.0), lanes.rows)


@dataclass(frozen=True, eq=False)
class SharedRowsForm(LaneForm):
    @cached_property
    def key(self) -> Hashable:
        plain = super().key
        return plain and (plain, "shared rows")

    def derivatives(self, lanes: Lanes, count: int, absorb_zeros: bool) -> Derivatives:
        try:
            plan = self._plan(absorb_zeros)
        except TooLarge:
            return super().derivatives(lanes, count, absorb_zeros)
        return _by_products(plan, lanes)

    def _plan(self, absorb_zeros: bool) -> Pass:
        if (form := self.likelihood.rows) is None:
            raise TooLarge
        channels = find_channels(form)
        size = channels.edges[-1]
        # With about a channel for each coefficient, there is nothing for the products to share.
        are_few = 0 < channels.count <= min(MOST_SCALARS, size / 2)
        if not are_few or any(channels.row.size(s) > LARGEST_UNROLLED for s in channels.others):
            raise TooLarge
        style = Style(absorb_zeros, self.platform)
        row = restyled(channel_derivatives(channels, Kind.HESSIAN), style)
        plan = Pass(channels, row, (), Kind.HESSIAN, self.rows)
        if not plan.has_plain_designs or self.rows * size**2 > _MOST_PRODUCTS:
            raise TooLarge
        return plan


def _by_products(plan: Pass, lanes: Lanes) -> Derivatives:
    form, channels, weights = plan.channels.form, plan.channels, lanes.weights
    assert weights is not None
    tables = [lanes.arrays[i] for i in form.tables]
    columns = [widen(jnp.moveaxis(lanes.arrays[i], axis, 0)) for i, axis in form.columns]
    rows, ones, spans = plan.size, jnp.ones(plan.size), channels.spans
    designs = [(ones if i is None else 1.0 * columns[i]).reshape(rows, -1) for i in plan.matrices]
    crossings = pairs(len(designs))
    outer = (designs[i][:, :, None] * designs[j][:, None] for i, j in crossings)
    products = [product.reshape(rows, -1) for product in outer]
    chain = partial(chain_rule, channels, share=1.0, tables=tables)

    def derivatives(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        zeros = jnp.zeros(channels.edges[-1])
        coefficients, jacobian, *_ = jax.vmap(chain, (0, None))(x, zeros)
        inputs = plan.other_inputs(chain(x[0], zeros)[5:], columns)
        values = [coefficients[:, s] @ design.T for s, design in zip(spans, designs, strict=True)]
        results = on_columns(plan.row, *values, *(jnp.reshape(e, (1, -1)) for e in inputs))
        term, *rest = (jnp.where(weights != 0, weights * result, 0.0) for result in results)
        slopes = jnp.concatenate([a @ b for a, b in zip(rest, designs, strict=False)], axis=1)
        blocks = {}
        for (i, j), entry, product in zip(crossings, rest[len(designs) :], products, strict=True):
            own = (entry @ product).reshape(len(weights), designs[i].shape[1], -1)
            blocks[j, i], blocks[i, j] = own.swapaxes(1, 2), own
        each = range(len(designs))
        matrix = jnp.block([[blocks[i, j] for j in each] for i in each])
        scalar, gradient, hessian = jax.vmap(chain)(x, slopes)[2:5]
        hessian += jacobian.swapaxes(1, 2) @ matrix @ jacobian
        return term @ ones + scalar, gradient, hessian

    return with_lanes_last(derivatives)
