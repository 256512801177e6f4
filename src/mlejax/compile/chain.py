"""From the parameters to the channels' coefficients, and derivatives back again."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.compile.derivatives import in_working_mode
from mlejax.compile.kernels import widen
from mlejax.compile.unrolling import REARRANGEMENTS
from mlejax.trace.channels import Channel, Channels
from mlejax.trace.program import Arrays, Op

_LINEAR = frozenset([*REARRANGEMENTS, "add", "cumsum", "neg", "sub"]) - {"stop_gradient"}
Jacobian = np.ndarray | None  # None for the identity


class Affine(NamedTuple):
    """Coefficients that are ``offset + jacobian @ x``, so that the chain rule needs no kernel."""

    offset: np.ndarray | float
    jacobian: Jacobian
    fixed_inputs: Arrays


def unless_identity(jacobian: np.ndarray) -> Jacobian:
    return None if np.array_equal(jacobian, np.eye(jacobian.shape[1])) else jacobian


def affine(
    channels: Channels, tables: Arrays, at_zero: Callable[[], list[np.ndarray]]
) -> Affine | None:
    """The chain rule as constants, if it is linear. `at_zero` gives `chain_rule` at x = 0.

    Usually the coefficients are only picked out of x, and then nothing is compiled for them.
    """
    form = channels.form
    before_rows, moving = form.before_rows, form.before_rows.moving

    def is_linear(op: Op) -> bool:
        count = sum(slot in moving for slot in op.inputs)
        return not count or op.name in _LINEAR or (op.name == "dot_general" and count == 1)

    if len(before_rows.outputs) > form.row_inputs or not all(map(is_linear, before_rows.ops)):
        return None
    if not all(op.name in REARRANGEMENTS and moving >= set(op.inputs) for op in before_rows.ops):
        offset, jacobian, _, _, _, *inputs = at_zero()
        return Affine(offset, unless_identity(jacobian), inputs)
    on_host = before_rows.edited(lambda op: op._replace(apply=REARRANGEMENTS[op.name]))
    each = np.arange(before_rows.size(before_rows.inputs[0]))
    places, fixed = _split_row_inputs(channels, on_host(each, *map(widen, tables)), np)
    is_identity = np.array_equal(places, each)  # found without forming a large matrix
    return Affine(0.0, None if is_identity else 1.0 * np.equal.outer(places, each), fixed)


def chain_rule(
    channels: Channels, x: jax.Array, slopes: jax.Array, share: jax.Array | float, tables: Arrays
) -> list[jax.Array]:
    """The coefficients c, their Jacobian, and the scalar terms s.

    Then the gradient and Hessian of ``s + slopes @ c``, and the row inputs that have no parameter.
    """

    def before_rows(x: jax.Array) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
        results = channels.form.before_rows(x, *map(widen, tables))
        coefficients, fixed = _split_row_inputs(channels, results, jnp)
        scalar = share * sum(results[channels.form.row_inputs :], jnp.zeros(()))
        return coefficients, scalar, fixed

    def combined(x: jax.Array) -> jax.Array:
        coefficients, scalar, _ = before_rows(x)
        return slopes @ coefficients + scalar

    def derivatives(mode: str) -> list[jax.Array]:
        inner, outer = (jax.jacrev if letter == "r" else jax.jacfwd for letter in mode)
        jacobian = outer(lambda x: before_rows(x)[0])(x)
        return [jacobian, inner(combined)(x), outer(inner(combined))(x)]

    plain = partial(jax.make_jaxpr(combined), x)
    jacobian, gradient, hessian = in_working_mode(derivatives, ("rf", "ff", "rr"), plain)
    coefficients, scalar, fixed = before_rows(x)
    return [coefficients, jacobian, scalar, gradient, hessian, *fixed]


def _split_row_inputs(
    channels: Channels, results: Sequence[jax.Array], xp: ModuleType
) -> tuple[jax.Array, list[jax.Array]]:
    """The coefficients and the fixed row inputs among the `results` of `before_rows`."""
    form = channels.form
    row_inputs = dict(zip(form.row.inputs[: form.row_inputs], results, strict=False))

    def coefficients(channel: Channel) -> jax.Array:
        own = row_inputs[channel.row_input]
        if channel.lookup:
            return xp.tile(own.ravel(), channels.row.size(channel.slot))
        return (own if channel.design is None else xp.moveaxis(own, channel.axis, -1)).ravel()

    fixed = [row_inputs[slot] for slot in channels.fixed if slot in row_inputs]
    return xp.concatenate(list(map(coefficients, channels.sources))), fixed
