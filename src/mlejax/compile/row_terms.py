"""One row's term, and its derivatives in the channels."""

import math
from collections.abc import Callable, Collection, Container, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Shape
from mlejax.compile.derivatives import Kind, Parts, traced_derivatives
from mlejax.compile.unrolling import LARGEST_UNROLLED, TooLarge, elements, unrolled
from mlejax.trace.channels import Channels, find_channels
from mlejax.trace.program import Apply, Arrays, Op, Program, flatten
from mlejax.trace.rows import RowForm

MOST_SCALARS = 12
_MOST_OPERATIONS = 2500
_SIGNS = {"mul": 1, "div": -1}  # of the second operand's log
RowTerm = Callable[[Arrays, Arrays], jax.Array]  # (row_inputs, one row of data)


def pairs(size: int) -> list[tuple[int, int]]:
    """The order in which the entries of a symmetric matrix are listed."""
    return [(i, j) for i in range(size) for j in range(i, size)]


def scalar_derivatives(
    function: Callable[..., jax.Array], size: int, others: Sequence[object], kind: Kind
) -> Program:
    """``function(vector, *others)``, then its slopes and, for a Hessian, its `pairs`.

    The program's inputs are the elements of the vector and of `others`.
    """

    def summand(vector: jax.Array, *rest: object) -> Parts:
        return Parts(function(vector, *rest), None, jnp.zeros(()))

    eye = np.eye(size)
    closed = traced_derivatives(summand, kind, 1, (eye[0], eye, *others))
    program, captured = flatten(closed, keep_rules=False)
    if any(np.size(array) > MOST_SCALARS**2 for array in captured):
        raise TooLarge
    constants = dict(zip(program.inputs[::-1], map(np.asarray, captured[::-1]), strict=False))
    program = unrolled(program, {program.inputs[1]: eye, **constants})
    wanted = list(program.outputs[: 1 + size])
    if kind == Kind.HESSIAN:
        wanted += [program.outputs[1 + size + i * size + j] for i, j in pairs(size)]
    program = program.section(program.inputs, wanted)
    if len(program.ops) > _MOST_OPERATIONS:
        raise TooLarge
    return program


def prepared_row(row: Program, moving: Collection[int], by_row: Container[int]) -> Program:
    """`row` in a form whose unrolled derivatives are cheap."""
    reached = row.downstream(moving)

    def factors(slot: int) -> tuple[tuple[int, ...], int]:
        """Split ``data * parameter`` or ``data / parameter``, so that log(data) is taken once."""
        op = row.producers.get(slot)
        if op and op.name in _SIGNS and all((s in reached) != (s in by_row) for s in op.inputs):
            return op.inputs, _SIGNS[op.name]
        return (slot,), 0

    def edited(op: Op) -> Op:
        is_power = op.name == "pow" and op.inputs[1] in reached
        is_power = is_power and row.types[op.inputs[1]].dtype.kind == "f"
        if op.name != "log" and not is_power:
            return op
        parts, sign = factors(op.inputs[0])
        apply = _power if is_power else _log
        return op._replace(apply=apply, params={"sign": sign}, inputs=(*op.inputs[1:], *parts))

    return with_selects(row.edited(edited), moving)


def _log(*factors: jax.Array, sign: int) -> jax.Array:
    if not sign:
        return jnp.log(factors[0])
    (a, b), (log_a, log_b) = factors, (jnp.log(jnp.abs(factor)) for factor in factors)
    return log_a + sign * log_b + jnp.where(jnp.sign(a) * jnp.sign(b) < 0, jnp.nan, 0.0)


def _power(exponent: jax.Array, *factors: jax.Array, sign: int) -> jax.Array:
    return jnp.exp(exponent * _log(*factors, sign=sign))


def with_selects(program: Program, moving: Collection[int]) -> Program:
    """Look up in small tables of parameters by comparing, so that no derivative scatters."""
    reached = program.downstream(moving)

    def edited(op: Op) -> Op:
        is_moving_lookup = op.name in ("gather", "own_row_lookup") and op.inputs[0] in reached
        if not is_moving_lookup or program.size(op.inputs[0]) > LARGEST_UNROLLED:
            return op
        return op._replace(apply=partial(_selected, op.apply))

    return program.edited(edited)


def positions(lookup: Apply, shape: Shape, index: jax.Array) -> jax.Array:
    """The flat positions, as floats, that `lookup` reads in a table of this `shape`."""
    return lookup(np.arange(float(math.prod(shape))).reshape(shape), index)


def _selected(lookup: Apply, table: jax.Array, index: jax.Array, **params: object) -> jax.Array:
    at = positions(partial(lookup, **params), table.shape, index)
    found = jnp.full(at.shape, np.nan if table.dtype.kind == "f" else 0, table.dtype)
    for position, entry in enumerate(jnp.unstack(table.ravel())):
        found = jnp.where(at == position, entry, found)
    return found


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
