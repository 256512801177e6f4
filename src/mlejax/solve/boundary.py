"""Finishing lanes in compiled code, those whose maximum is plainly on a bound included.

A lane that levels off towards a bound is put on it, and solved again in its other coordinates.
That counts only if they are then certified and the slope clearly presses against the bound.
Otherwise the lane is left as it was, for the diagnosis on the host.
"""

import jax
import jax.numpy as jnp

from mlejax.objective.lanes import Derivatives
from mlejax.solve import tolerances as tols
from mlejax.solve.charts import within_reach
from mlejax.solve.lockstep import Lane, Rules, Status, lane_diagonal, lockstep, starting_table

_ROUNDS_ON_BOUND = 9
_Solved = tuple[jax.Array, jax.Array]  # a table, and the derivatives at its trials


def finished(derivatives: Derivatives, table: jax.Array, rules: Rules) -> _Solved:
    """The table once no lane is running."""
    if rules.bounds is None:
        lane, found = lockstep(derivatives, table, rules, 0, "gpu")
        return jnp.vstack(lane), found
    size, count = Lane.of(table).x.shape
    lower, upper = map(jnp.asarray, rules.bounds)

    def slopes(found: jax.Array) -> tuple[jax.Array, jax.Array]:
        """And the curvatures."""
        return found[1 : 1 + size], -lane_diagonal(found[1 + size :].reshape(size, size, count))

    def attempt(carry: _Solved, _: None) -> tuple[_Solved, None]:
        """The first has no derivatives to go by, and so only lets the lanes run to their end."""
        table, found = carry
        before = Lane.of(table)
        bound, pinned = within_reach(before.x, *slopes(found), lower, upper, jnp)
        pinned &= ~rules.held & (before.status == Status.LEVELLING)
        again = Lane.of(starting_table(jnp.where(pinned, bound, before.x), xp=jnp))._replace(
            iterations=before.iterations,
            rounds=jnp.maximum(before.rounds, rules.max_iter - _ROUNDS_ON_BOUND),
        )
        is_tried, held = pinned.any(0), rules.held | pinned
        start = jnp.where(is_tried, jnp.vstack(again), table)
        lane, found = lockstep(derivatives, start, rules._replace(held=held), 0, "gpu")
        slope, curvature = slopes(found)
        outward = jnp.where(bound == lower, -slope, slope)
        scale = jnp.sqrt(jnp.abs(curvature))
        is_pressed = outward > tols.LANE_PRESSED * jnp.where(scale > tols.LEAST_SCALE, scale, 1.0)
        gain = lane.value - before.value
        is_plain = (lane.status == Status.CERTIFIED) | held.all(0)
        is_plain &= (is_pressed | ~pinned).all(0) & jnp.isfinite(found).all(0)
        is_plain &= (gain > -tols.ROUNDING * jnp.abs(lane.value)) & (gain < 1)
        lane = lane._replace(status=jnp.where(is_tried, Status.CERTIFIED, lane.status))
        return (jnp.where(is_tried & ~is_plain, table, jnp.vstack(lane)), found), None

    (table, found), _ = jax.lax.scan(
        attempt, (table, jnp.zeros((1 + size + size**2, count))), length=2
    )
    return table, found
