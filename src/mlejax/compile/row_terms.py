"""One row's term, differentiated through its channels."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.compile.row_derivatives import pairs, prepared_row, scalar_derivatives, with_selects
from mlejax.compile.unrolling import TooLarge, elements
from mlejax.trace.channels import Channels, find_channels
from mlejax.trace.program import Arrays, Program
from mlejax.trace.rows import RowForm

RowTerm = Callable[[Arrays, Arrays], jax.Array]  # (row_inputs, one row of data)


def channel_derivatives(channels: Channels, kind: Kind) -> Program:
    count, types = len(channels.sources), channels.row.types
    row = prepared_row(channels.row, channels.row.inputs[:count], ())
    shapes = [types[channel.slot].shape for channel in channels.sources]

    def term(vector: jax.Array, *others: jax.Array) -> jax.Array:
        parts = jnp.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        results = row(*map(jnp.reshape, parts, shapes), *others)
        return sum((result.sum() for result in results), jnp.zeros(()))

    if any(types[channel.row_input].dtype != np.float64 for channel in channels.sources):
        raise TooLarge
    others = [types[slot].abstract() for slot in channels.others]
    return scalar_derivatives(term, channels.count, others, kind)


def cheapest_row_term(form: RowForm, size: int) -> RowTerm:
    """The term in a form whose unrolled Hessian in `size` parameters is short.

    In a regression, each entry is then a product of the curvature and two predictors.
    """
    channels = find_channels(form)
    if 0 < channels.count < size and channels.has_designs:
        with suppress(TooLarge):
            return partial(_by_channels, channels, channel_derivatives(channels, Kind.HESSIAN))
    return replace(form, row=prepared_row(form.row, form.moving_inputs, form.row_axes)).row_term


def _by_channels(
    channels: Channels, derivatives: Program, row_inputs: Arrays, values: Arrays
) -> jax.Array:
    """The term's Taylor series in the channels, which has its value and first two derivatives."""
    form, count = channels.form, channels.count
    wanted = form.row.section(form.row.inputs, channels.row.inputs)
    found = with_selects(wanted, form.moving_inputs)(*row_inputs, *form.shaped(values))
    value, *rest = derivatives(*(e for a in found for e in elements(jax.lax.stop_gradient(a), 0)))
    shifts = [e for a in found[: len(channels.sources)] for e in elements(_shift(a), 0)]
    for slope, shift in zip(rest, shifts, strict=False):
        value += slope * shift
    for (i, j), curvature in zip(pairs(count), rest[count:], strict=True):
        value += shifts[i] * (curvature / 2 if i == j else curvature) * shifts[j]
    return value


@jax.custom_jvp
def _shift(x: jax.Array) -> jax.Array:
    """`x` less its present value: a zero that unrolling folds away, but that moves with `x`."""
    return jnp.zeros_like(x)


_shift.defjvps(lambda tangent, *_: tangent)
