"""From the parameters to the channels' coefficients, and derivatives back again."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.evaluate.derivatives import in_working_mode
from mlejax.evaluate.unrolling import REARRANGEMENTS
from mlejax.evaluate.whole import widen
from mlejax.trace.channels import Channels, Source
from mlejax.trace.rows import RowForm


def selection(
    form: RowForm, channels: Channels, tables: Sequence[Any]
) -> tuple[np.ndarray, list[Any]] | None:
    """Each coefficient's place among the parameters, and the fixed links, if nothing is computed.

    That is the usual case, and then the chain rule needs no kernel.
    """
    prelude = form.prelude
    moving = prelude.downstream(prelude.inputs[:1])
    only_picks = all(
        op.name in REARRANGEMENTS and moving.issuperset(op.inputs) for op in prelude.ops
    )
    if not only_picks or len(prelude.outputs) > form.links:
        return None
    ops = tuple(op._replace(apply=REARRANGEMENTS[op.name]) for op in prelude.ops)
    places = np.arange(prelude.types[prelude.inputs[0]].shape[0])
    return _linked(form, channels, replace(prelude, ops=ops)(places, *map(widen, tables)), np)


def chain_rule(
    form: RowForm,
    channels: Channels,
    x: jax.Array,
    slopes: jax.Array,
    share: Any,
    tables: Sequence[Any],
) -> list[Any]:
    """c and its Jacobian; then the scalars' value, and two derivatives of them plus g'c."""

    def prelude(x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, list[Any]]]:
        results = form.prelude(x, *map(widen, tables))
        coefficients, fixed = _linked(form, channels, results, jnp)
        return coefficients, (share * sum(results[form.links :], jnp.zeros(())), fixed)

    def combined(x: jax.Array) -> jax.Array:
        coefficients, (scalar, _) = prelude(x)
        return slopes @ coefficients + scalar

    def derivatives(mode: str) -> list[Any]:
        inner, outer = (
            {"r": jax.jacrev, "f": jax.jacfwd}[mode[0]],
            {"r": jax.jacrev, "f": jax.jacfwd}[mode[1]],
        )
        return [outer(lambda x: prelude(x)[0])(x), inner(combined)(x), outer(inner(combined))(x)]

    jacobian, gradient, hessian = in_working_mode(derivatives, ("rf", "ff", "rr"))
    coefficients, (scalar, fixed) = prelude(x)
    return [coefficients, jacobian, scalar, gradient, hessian, *fixed]


def _linked(
    form: RowForm, channels: Channels, results: Sequence[Any], xp: Any
) -> tuple[Any, list[Any]]:
    """The coefficients and the fixed links among the `results` of the prelude."""
    links = dict(zip(form.row.inputs[: form.links], results, strict=False))

    def coefficients(source: Source) -> Any:
        link = links[source.link]
        if source.lookup:
            return xp.tile(link.ravel(), math.prod(channels.row.types[source.slot].shape))
        return (link if source.design is None else xp.moveaxis(link, source.axis, -1)).ravel()

    fixed = [links[slot] for slot in channels.fixed if slot in links]
    return xp.concatenate(list(map(coefficients, channels.sources))), fixed
