"""Edits to a program that has already been differentiated."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array
from mlejax.compile.special import replacements
from mlejax.trace.program import Apply, Op, Program, edit_everywhere


def with_absorbing_zeros(program: Program) -> Program:
    """Make zero times anything zero in the derivatives, leaving the value (output 0) alone.

    The chain rule multiplies the zero of a `where` branch that was not taken by that
    branch's slope, and gets NaN if the slope is not finite.
    """
    plain = program.upstream(program.outputs[:1])

    def absorbing(inner: Program, op: Op) -> Op:
        if op.name not in _ABSORBING or inner.types[op.outputs[0]].dtype != np.float64:
            return op
        is_plain = inner.types is program.types and op.outputs[0] in plain
        return op if is_plain else op._replace(apply=partial(_ABSORBING[op.name], op.apply))

    return edit_everywhere(program, absorbing)


def _times(plain: Apply, a: Array, b: Array, **params: object) -> jax.Array:
    return jnp.where((a == 0) | (b == 0), 0.0, plain(a, b, **params))


def _over(plain: Apply, a: Array, b: Array, **params: object) -> jax.Array:
    return jnp.where(a == 0, 0.0, plain(a, b, **params))


def _product(plain: Apply, a: Array, b: Array, **params: object) -> jax.Array:
    def dot(left: Array, right: Array) -> jax.Array:
        return plain(jnp.asarray(left, float), jnp.asarray(right, float), **params)

    good_a, good_b = jnp.isfinite(a), jnp.isfinite(b)
    meets_nonzero = dot(~good_a, b != 0) + dot(a != 0, ~good_b) > 0
    return jnp.where(meets_nonzero, jnp.nan, dot(jnp.where(good_a, a, 0), jnp.where(good_b, b, 0)))


_ABSORBING = {"mul": _times, "div": _over, "dot_general": _product}


def with_fast_functions(program: Program, platform: str) -> Program:
    """Swap special functions for forms of equal accuracy that the compiler can vectorise."""
    table = replacements(platform)

    def swapped(inner: Program, op: Op) -> Op:
        if not op.outputs or inner.types[op.outputs[0]].dtype != np.float64:
            return op
        name, inputs = op.name, op.inputs
        if name == "log" and (source := inner.producers.get(inputs[0])) and source.name == "exp":
            return op._replace(name="copy", apply=jnp.asarray, params={}, inputs=source.inputs)
        if name == "polygamma" and inner.literal_behind(inputs[0], ["broadcast_in_dim"]) == 1:
            name, inputs = "trigamma", inputs[1:]
        if name not in table or (name == "pow" and inputs[1] in inner.literals):
            return op
        return op._replace(apply=table[name], params={}, inputs=inputs)

    return edit_everywhere(program, swapped)
