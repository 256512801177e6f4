"""From the parameters to the channels' coefficients, and derivatives back again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.compile.derivatives import in_working_mode
from mlejax.compile.kernels import widen
from mlejax.compile.unrolling import REARRANGEMENTS
from mlejax.trace.channels import Channel, Channels
from mlejax.trace.program import Op
from mlejax.trace.rows import RowForm

_LINEAR = frozenset([*REARRANGEMENTS, "add", "cumsum", "neg", "sub"]) - {"stop_gradient"}


class Affine(NamedTuple):
    """Coefficients that are ``offset + jacobian @ x``, so that the chain rule needs no kernel."""

    offset: np.ndarray | float
    jacobian: np.ndarray | None  # None for the identity
    fixed_inputs: list[Any]


def unless_identity(jacobian: np.ndarray) -> np.ndarray | None:
    return None if np.array_equal(jacobian, np.eye(jacobian.shape[1])) else jacobian


def affine(
    form: RowForm, channels: Channels, tables: Sequence[Any], at_zero: Callable[[], list[Any]]
) -> Affine | None:
    """The chain rule as constants, if it is linear. `at_zero` gives `chain_rule` at x = 0.

    Usually the coefficients are only picked out of x, and then nothing is compiled for them.
    """
    before_rows = form.before_rows
    moving = before_rows.downstream(before_rows.inputs[:1])

    def is_linear(op: Op) -> bool:
        count = sum(slot in moving for slot in op.inputs)
        return not count or op.name in _LINEAR or (op.name == "dot_general" and count == 1)

    if len(before_rows.outputs) > form.row_inputs or not all(map(is_linear, before_rows.ops)):
        return None
    if not all(
        op.name in REARRANGEMENTS and moving.issuperset(op.inputs) for op in before_rows.ops
    ):
        offset, jacobian, _, _, _, *fixed = at_zero()
        return Affine(offset, unless_identity(jacobian), fixed)
    ops = tuple(op._replace(apply=REARRANGEMENTS[op.name]) for op in before_rows.ops)
    each = np.arange(before_rows.types[before_rows.inputs[0]].shape[0])
    places, fixed = _linked(
        form, channels, replace(before_rows, ops=ops)(each, *map(widen, tables)), np
    )
    return Affine(
        0.0, None if np.array_equal(places, each) else 1.0 * (places[:, None] == each), fixed
    )


def chain_rule(
    form: RowForm,
    channels: Channels,
    x: jax.Array,
    slopes: jax.Array,
    share: Any,
    tables: Sequence[Any],
) -> list[Any]:
    """c and its Jacobian; then the scalars' value, and two derivatives of them plus g'c."""

    def before_rows(x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, list[Any]]]:
        results = form.before_rows(x, *map(widen, tables))
        coefficients, fixed = _linked(form, channels, results, jnp)
        return coefficients, (share * sum(results[form.row_inputs :], jnp.zeros(())), fixed)

    def combined(x: jax.Array) -> jax.Array:
        coefficients, (scalar, _) = before_rows(x)
        return slopes @ coefficients + scalar

    def derivatives(mode: str) -> list[Any]:
        inner, outer = (
            {"r": jax.jacrev, "f": jax.jacfwd}[mode[0]],
            {"r": jax.jacrev, "f": jax.jacfwd}[mode[1]],
        )
        return [
            outer(lambda x: before_rows(x)[0])(x),
            inner(combined)(x),
            outer(inner(combined))(x),
        ]

    jacobian, gradient, hessian = in_working_mode(
        derivatives, ("rf", "ff", "rr"), partial(jax.make_jaxpr(combined), x)
    )
    coefficients, (scalar, fixed) = before_rows(x)
    return [coefficients, jacobian, scalar, gradient, hessian, *fixed]


def _linked(
    form: RowForm, channels: Channels, results: Sequence[Any], xp: Any
) -> tuple[Any, list[Any]]:
    """The coefficients and the fixed row inputs among the `results` of `before_rows`."""
    row_inputs = dict(zip(form.row.inputs[: form.row_inputs], results, strict=False))

    def coefficients(source: Channel) -> Any:
        link = row_inputs[source.link]
        if source.lookup:
            return xp.tile(link.ravel(), math.prod(channels.row.types[source.slot].shape))
        return (link if source.design is None else xp.moveaxis(link, source.axis, -1)).ravel()

    fixed = [row_inputs[slot] for slot in channels.fixed if slot in row_inputs]
    return xp.concatenate(list(map(coefficients, channels.sources))), fixed
