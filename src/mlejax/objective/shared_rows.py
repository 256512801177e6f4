"""Lanes that differ only in their weights, as the bootstrap's do.

All lanes then have the same designs, so each sum over the rows is one matrix product for all
of them: the rows' curvatures in every lane, times the products of the designs' columns.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp

from mlejax.compile.cache import Style, restyled
from mlejax.compile.chain import chain_rule
from mlejax.compile.derivatives import Kind
from mlejax.compile.kernels import widen
from mlejax.compile.row_derivatives import MOST_SCALARS, pairs
from mlejax.compile.row_terms import channel_derivatives
from mlejax.compile.unrolling import LARGEST_UNROLLED, TooLarge, on_columns
from mlejax.objective.channel_sums import Pass
from mlejax.objective.lanes import Derivatives, LaneForm, Lanes, with_lanes_last
from mlejax.trace.channels import find_channels

_MOST_PRODUCTS = 2**23  # values in the products of the designs' columns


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
