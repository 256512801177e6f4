"""Newton's method compiled for many small problems at once, with lanes on the last axis.

It takes damped steps along the same charts as `newton`, and certifies only the plainest
maxima: well conditioned, inside the bounds, and reached by a Newton step over which the
errors stayed put. It leaves everything else to the solver and the diagnosis on the host.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.evaluate.lanes import Derivatives
from mlejax.solve.certificate import PROBE, generic_direction
from mlejax.solve.charts import DAMPING, LONGEST_CURVED_STEP, SHORT_STEP, chart, moved
from mlejax.solve.problem import EPSILON

_UNROLLED_UP_TO = 12  # parameters
_ERROR_BUDGET = 2e-6  # relative, for the standard errors


class Status(IntEnum):
    RUNNING = 0
    CERTIFIED = 1
    LEVELLING = 2  # the gains are vanishing and the errors growing: a bound or infinity
    GIVEN_UP = 3


class Rules(NamedTuple):
    """Each of the first three is a column with one entry for each coordinate."""

    lower: Any
    upper: Any
    held: Any
    tol: Any
    max_iter: Any
    stragglers: Any  # stop when no more lanes than this are still running


class Lockstep(NamedTuple):
    x: jax.Array
    value: jax.Array
    step: jax.Array
    is_newton: jax.Array  # whether `step` is a whole Newton step
    is_close: jax.Array  # whether the chart is straight
    distance: jax.Array  # from `x` to the maximum, in standard errors
    variances: jax.Array
    status: jax.Array
    iterations: jax.Array
    rounds: jax.Array
    # At the last trial, which for a lane that has stopped is `x`:
    trial_value: jax.Array
    gradient: jax.Array
    information: jax.Array
    swept: jax.Array  # the covariance, with the Newton step as a last column


def lockstep(derivatives: Derivatives, x: jax.Array, rules: Rules) -> Lockstep:
    size, count = x.shape
    zeros, flags, counts = jnp.zeros(count), jnp.zeros(count, bool), jnp.zeros(count, jnp.int32)
    state = Lockstep(
        x, zeros - np.inf, 0 * x, flags, flags, zeros, 0 * x, counts, counts - 1, jnp.int32(0),
        zeros, 0 * x, jnp.zeros((size, size, count)), jnp.zeros((size, size + 1, count)),
    )  # fmt: skip

    def goes_on(state: Lockstep) -> jax.Array:
        running = (state.status == Status.RUNNING).sum()
        return (state.rounds == 0) | (
            (running > rules.stragglers) & (state.rounds <= rules.max_iter)
        )

    return jax.lax.while_loop(goes_on, lambda state: _advance(derivatives, rules, state), state)


def estimates(state: Lockstep) -> jax.Array:
    """Where the lanes ended. A certified one takes its last, negligible step unseen."""
    return state.x + jnp.where(state.status == Status.CERTIFIED, state.swept[:, -1], 0.0)


def _advance(derivatives: Derivatives, rules: Rules, state: Lockstep) -> Lockstep:
    lower, upper, free = rules.lower, rules.upper, ~rules.held
    x = moved(state.x, chart(state.x, lower, upper, ~state.is_close, jnp), state.step, jnp)
    value, gradient, information = derivatives(x)
    is_running = state.status == Status.RUNNING
    margin = jnp.minimum(x - lower, upper - x)
    is_short = _fold(jnp.logical_and, jnp.abs(x - state.x) <= SHORT_STEP * margin)
    is_close = jnp.where(is_running, state.is_newton & is_short, state.is_close)

    path = chart(x, lower, upper, ~is_close, jnp)
    rate = jnp.where(free, path.rate, 0.0)
    slope, eye = gradient * rate, np.eye(len(x))[..., None]
    own = jnp.abs(_diagonal(information) * rate**2 - slope * path.bend)
    damping = DAMPING * path.is_curved * _fold(jnp.add, jnp.where(own > 0, slope**2 / own, 0.0))
    extra = jnp.where(free, damping - slope * path.bend, 1.0)
    swept, is_concave = _sweep(
        information * rate * rate[:, None] + eye * extra, slope, own + damping + rules.held
    )
    newton, variances = swept[:, -1], _diagonal(swept) * rate**2
    distance = jnp.sqrt(jnp.abs(_fold(jnp.add, slope * newton)))

    noise = 1e-7 + 20 * EPSILON * jnp.abs(value)
    is_accepted = is_running & jnp.isfinite(value + distance) & (value > state.value - noise)
    change = _fold(jnp.maximum, jnp.where(free, jnp.abs(variances / state.variances - 1), 0.0))
    is_telling = state.is_newton & (state.distance > 1e-3 * PROBE)
    inflation = own * _diagonal(swept)
    is_plain = (inflation < 1e8) & (jnp.abs(newton) <= 0.1 * margin)
    is_plain &= (EPSILON * x) ** 2 * own < 1e-12
    is_certified = (
        is_close & is_concave & is_telling & _fold(jnp.logical_and, is_plain) & (change < 0.05)
    )
    is_certified &= (distance**2 < 100 * rules.tol) & (
        change * distance < 2 * _ERROR_BUDGET * state.distance
    )
    is_levelling = (distance < 0.05) & (~is_concave | (is_telling & (change > 0.3)))
    is_lost = (state.value == -np.inf) | _fold(jnp.logical_and, x == state.x)
    status = jnp.select(
        [
            ~is_running,
            is_accepted & is_certified,
            is_accepted & is_levelling,
            ~is_accepted & is_lost,
        ],
        [state.status, Status.CERTIFIED, Status.LEVELLING, Status.GIVEN_UP],
        Status.RUNNING,
    ).astype(jnp.int32)

    # A start that is already the maximum steps aside, so that the way back is a test.
    needs_probe = distance < 1e-3 * PROBE
    probe = PROBE * generic_direction(len(x))[:, None] * jnp.sqrt(jnp.abs(variances)) / path.rate
    excess = jnp.maximum(
        _fold(jnp.maximum, jnp.abs(newton * path.is_curved)) / LONGEST_CURVED_STEP, 1.0
    )
    step = jnp.where(is_accepted, jnp.where(needs_probe, probe, newton / excess), 0.3 * state.step)

    def kept(new: Any, old: Any) -> jax.Array:
        return jnp.where(is_accepted, new, old)

    return Lockstep(
        x=kept(x, state.x),
        value=kept(value, state.value),
        step=jnp.where(status == Status.RUNNING, step, 0.0),
        is_newton=is_accepted & is_concave & (excess == 1) & ~needs_probe,
        is_close=kept(is_close, state.is_close),
        distance=kept(distance, state.distance),
        variances=kept(variances, state.variances),
        status=status,
        iterations=state.iterations + is_accepted,
        rounds=state.rounds + 1,
        trial_value=value,
        gradient=gradient,
        information=information,
        swept=swept,
    )


def _fold(combine: Callable[..., jax.Array], array: jax.Array) -> jax.Array:
    """Combine the coordinates elementwise, which XLA fuses as it does not fuse a reduction."""
    return reduce(combine, jnp.unstack(array))


def _diagonal(matrices: jax.Array) -> jax.Array:
    return jnp.stack([matrices[j, j] for j in range(len(matrices))])


def _sweep(matrix: jax.Array, vector: jax.Array, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """``[inverse, inverse @ vector]`` by Gauss-Jordan sweeps, and whether all pivots were positive.

    A pivot that is not is replaced, which bends the step uphill. No LAPACK call is involved:
    those are slow on tiny matrices.
    """
    size = len(matrix)

    def sweep(j: Any, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        table, is_concave = carry
        pivot, row, column = table[j, j], table[j], table[:, j]
        is_positive = pivot > 1e-12 * sizes[j]
        inverse = 1 / jnp.where(is_positive, pivot, jnp.maximum(-pivot, sizes[j]))
        in_row, in_column = (
            (jnp.arange(size) == j)[:, None, None],
            (jnp.arange(size + 1) == j)[:, None],
        )
        scaled = jnp.where(in_column, 1.0, row) * inverse
        others = jnp.where(in_column, 0.0, table) - column[:, None] * scaled
        return jnp.where(in_row, scaled, others), is_concave & is_positive

    carry = jnp.concatenate([matrix, vector[:, None]], axis=1), jnp.ones(matrix.shape[-1], bool)
    if size > _UNROLLED_UP_TO:
        return jax.lax.fori_loop(0, size, sweep, carry)
    for j in range(size):
        carry = sweep(j, carry)
    return carry
