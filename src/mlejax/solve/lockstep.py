"""Newton's method compiled for many small problems at once, with lanes on the last axis.

It takes damped steps along the same charts as `newton`, and certifies only the plainest
maxima: well conditioned, inside the bounds, and reached by a Newton step over which the
standard errors hardly changed. Everything else is left to the solver and diagnosis on the host.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial, reduce
from types import ModuleType
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array, ArrayT
from mlejax.compile.unrolling import in_lanes
from mlejax.compile.xla import storer
from mlejax.objective.lanes import Derivatives
from mlejax.solve import tolerances as tols
from mlejax.solve.certificate import generic_direction
from mlejax.solve.charts import Chart, chart, moved
from mlejax.trace.program import Apply

_MOST_UNROLLED = 8  # parameters; the code grows with their cube
_GPU_ROUNDS = 3  # between counts of the running lanes, for each of which a GPU waits for the host


class Status(IntEnum):
    RUNNING = 0
    CERTIFIED = 1
    LEVELLING = 2  # near something other than a plain maximum, such as a bound or infinity
    GIVEN_UP = 3


class Rules(NamedTuple):
    """The arrays are columns, with one entry for each coordinate."""

    bounds: tuple[np.ndarray, np.ndarray] | None  # lower and upper, unless no coordinate has any
    held: Array  # or with a column for each lane
    tol: np.float64
    max_iter: np.float64

    @classmethod
    def of(cls, box: np.ndarray, held: np.ndarray, tol: float, max_iter: int) -> "Rules":
        bounds = (box[0, :, None], box[1, :, None]) if np.isfinite(box).any() else None
        return cls(bounds, held[:, None], np.float64(tol), np.float64(max_iter))


class Lane(NamedTuple, Generic[ArrayT]):
    """One problem's state. A *table* has these in its rows, as floats, and lanes in its columns."""

    status: ArrayT
    iterations: ArrayT
    value: ArrayT
    x: ArrayT
    variances: ArrayT
    # The rest matters only while the problem is running.
    trial: ArrayT  # where the derivatives are taken next; in a lane that has stopped, last
    step: ArrayT  # from `x` to `trial`, along the chart
    rounds: ArrayT
    distance: ArrayT  # from `x` to the maximum, in standard errors
    is_newton: ArrayT  # whether `step` is a whole Newton step
    is_close: ArrayT  # whether the chart at `x` is straight

    @classmethod
    def of(cls, table: ArrayT) -> "Lane[ArrayT]":
        size = (len(table) - 7) // 4
        vectors = (table[3 + i * size : 3 + (i + 1) * size] for i in range(4))
        return cls(table[0], table[1], table[2], *vectors, *(table[i] for i in range(-4, 0)))


TracedLane = Lane[jax.Array]
_Carry = tuple[jax.Array | bool, TracedLane, jax.Array]  # first round?, lanes, derivatives


def starting_table(x: ArrayT, status: Status = Status.RUNNING, xp: ModuleType = np) -> ArrayT:
    """The table of problems that start at the columns of `x`."""
    one, none = xp.ones((1, x.shape[1])), xp.zeros(x.shape)
    lane = Lane(status * one, -one, -np.inf * one, x, none, x, none, *[0 * one] * 4)
    return xp.concatenate(lane)


def lockstep(
    derivatives: Derivatives,
    table: jax.Array,
    rules: Rules,
    stragglers: jax.Array | int,
    platform: str,
) -> tuple[TracedLane, jax.Array]:
    """The lanes when at most `stragglers` are running, and the derivatives at their trials."""
    size, count = Lane.of(table).x.shape
    is_unrolled = platform == "gpu" and size <= _MOST_UNROLLED
    advance = _unrolled_advance if is_unrolled else partial(_advance, platform=platform)

    def goes_on(carry: _Carry) -> jax.Array:
        is_first, lane, _ = carry
        return is_first | ((lane.status == Status.RUNNING).sum() > stragglers)

    def one_round(carry: _Carry) -> _Carry:
        found = derivatives(jnp.asarray(carry[1].trial))
        return False, advance(rules, carry[1], found), found

    def some_rounds(carry: _Carry) -> _Carry:
        return jax.lax.fori_loop(0, _GPU_ROUNDS, lambda _, own: one_round(own), carry)

    rows: Any = list(table) if is_unrolled else table
    first: _Carry = True, Lane.of(rows), jnp.zeros((1 + size + size**2, count))
    _, lane, found = jax.lax.while_loop(
        goes_on, some_rounds if platform == "gpu" else one_round, first
    )
    return Lane._make(map(jnp.asarray, lane)), found


def _unrolled_advance(rules: Rules, lane: TracedLane, found: jax.Array) -> TracedLane:
    """`_advance` with an array for each row of the table, which a GPU fuses into one launch."""

    def on_rows(rules: Rules, *rows: Sequence[jax.Array]) -> Sequence[jax.Array]:
        table, found = map(jnp.stack, rows)
        return _advance(rules, Lane.of(table), found, "gpu")

    given = rules, jax.tree.leaves(lane), list(found)
    results: Any = in_lanes(on_rows, *given)
    return Lane.of(results)


class _Model(NamedTuple):
    """The damped quadratic model at a trial."""

    path: Chart[jax.Array]
    newton: jax.Array
    distance: jax.Array
    longest: jax.Array  # of the Newton steps in the curved coordinates
    variances: jax.Array
    is_concave: jax.Array
    is_plain: jax.Array  # for each coordinate: well conditioned and resolved, and far from a bound


def _advance(rules: Rules, lane: TracedLane, found: jax.Array, platform: str) -> TracedLane:
    """The lanes after the derivatives at their trials have been `found`."""
    stored = storer(platform)
    x, value, is_running = lane.trial, found[0], lane.status == Status.RUNNING
    is_short = jnp.abs(x - lane.x) <= tols.SHORT_STEP * _margin(_chart(rules, x, True))
    is_close = stored((lane.is_newton > 0) & _fold(jnp.logical_and, is_short))
    model = _model(rules, platform, x, _chart(rules, x, is_close), found)
    noise = tols.LANE_NOISE + tols.ROUNDING * jnp.abs(value)
    is_higher = jnp.isfinite(value + model.distance) & (value > lane.value - noise)
    is_accepted = stored(is_running & is_higher)
    is_stuck = (lane.value == -np.inf) | _fold(jnp.logical_and, x == lane.x)
    status = _next_status(rules, lane, model, is_close)
    status = jnp.where(is_accepted, status, jnp.where(is_stuck, Status.GIVEN_UP, Status.RUNNING))
    is_late = (status == Status.RUNNING) & (lane.rounds >= rules.max_iter)
    status = stored(jnp.where(is_running, jnp.where(is_late, Status.GIVEN_UP, status), lane.status))
    step, is_newton = _step(model)

    def kept(new: jax.Array, old: jax.Array | float) -> jax.Array:
        return jnp.where(is_accepted, new, old)

    base, step = kept(x, lane.x), stored(kept(step, 0.3 * lane.step))
    is_close = kept(is_close, lane.is_close)
    trial = (
        moved(base, _chart(rules, base, is_close > 0), step, jnp) if rules.bounds else base + step
    )
    is_done = status == Status.CERTIFIED  # its last, negligible step is taken without an evaluation
    return Lane(
        status=status,
        iterations=lane.iterations + is_accepted,
        value=kept(value + jnp.where(is_done, model.distance**2 / 2, 0.0), lane.value),
        x=kept(jnp.where(is_done, x + model.newton, x), lane.x),
        variances=kept(model.variances, lane.variances),
        trial=jnp.where(status == Status.RUNNING, trial, x),
        step=step,
        rounds=lane.rounds + 1,
        distance=kept(model.distance, lane.distance),
        is_newton=kept(is_newton, 0.0),
        is_close=is_close,
    )


def _chart(rules: Rules, x: jax.Array, is_close: jax.Array | bool) -> Chart[jax.Array]:
    if rules.bounds is None:
        return Chart._make([np.inf, np.inf, False, 1.0, 0.0])  # scalars, which XLA folds away
    lower, upper = map(jnp.asarray, rules.bounds)  # traced by now
    return chart(x, lower, upper, jnp.logical_not(is_close), jnp)


def _margin(path: Chart[jax.Array]) -> jax.Array:
    return jnp.minimum(path.below, path.above)


def _model(
    rules: Rules, platform: str, x: jax.Array, path: Chart[jax.Array], found: jax.Array
) -> _Model:
    size, free, stored = len(x), ~rules.held, storer(platform)
    gradient, hessian = found[1 : 1 + size], found[1 + size :].reshape(size, size, -1)
    rate = stored(jnp.where(free, path.rate, jnp.zeros_like(x)))
    slope = jnp.where(free, gradient * rate, 0.0)
    bent = stored(slope * path.bend)
    own = stored(jnp.where(free, jnp.abs(lane_diagonal(hessian) * rate**2 + bent), 1.0))
    total_gain = stored(_fold(jnp.add, jnp.where(own > 0, slope**2 / own, 0.0)))
    damping = jnp.where(path.is_curved, tols.DAMPING * total_gain, 0.0)
    matrix = jnp.where(free & free[:, None], -hessian * rate * rate[:, None], 0.0)
    extra = stored(jnp.where(free, damping - bent, 1.0))
    matrix += jnp.where(np.eye(size, dtype=bool)[..., None], extra, 0.0)
    inverse, newton, is_concave = _sweep(matrix, slope, own + damping, platform)
    is_plain = own * inverse < tols.LANE_INFLATION
    is_plain &= jnp.abs(newton) < tols.INSIDE * _margin(path)
    is_plain &= (tols.EPSILON * x) ** 2 * own < tols.LANE_BLUR
    distance = jnp.sqrt(jnp.abs(_fold(jnp.add, slope * newton)))
    longest = _fold(jnp.maximum, jnp.where(path.is_curved, jnp.abs(newton), 0.0))
    variances = stored(inverse * rate**2)
    return _Model(path, newton, distance, longest, variances, is_concave, stored(is_plain | ~free))


def _next_status(rules: Rules, lane: TracedLane, model: _Model, is_close: jax.Array) -> jax.Array:
    """The status after an accepted step."""
    changes = jnp.where(rules.held, 0.0, jnp.abs(model.variances / lane.variances - 1))
    change, is_plain = _fold(jnp.maximum, changes), _fold(jnp.logical_and, model.is_plain)
    is_informative = (lane.is_newton > 0) & (lane.distance > tols.LANE_LEAST_STEP)
    is_certified = is_close & model.is_concave & is_informative & (change < tols.LANE_STEADY)
    is_certified &= model.distance**2 < 100 * rules.tol
    is_certified &= change * model.distance < 2 * tols.LANE_ERROR * lane.distance
    is_widening = is_informative & (change > tols.LANE_WIDENING) & (lane.distance < tols.LANE_NEAR)
    has_stepped = lane.iterations >= 0  # a start gets one step
    is_running_off = (model.longest > tols.LANE_RUNNING_OFF) & has_stepped
    is_levelling = is_widening | ((model.distance < tols.LANE_NEAR / 2) & is_running_off)
    is_levelling |= (model.distance < tols.LANE_NEAR) & ~model.is_concave
    otherwise = jnp.where(is_levelling, Status.LEVELLING, Status.RUNNING)
    if_certified = jnp.where(is_plain, Status.CERTIFIED, Status.LEVELLING)
    return jnp.where(is_certified, if_certified, otherwise)


def _step(model: _Model) -> tuple[jax.Array, jax.Array]:
    """The next step, and whether it is a whole Newton step."""
    # A start that is already the maximum is displaced, so that the step back can test the errors.
    needs_probe, path = model.distance < tols.LANE_LEAST_STEP, model.path
    errors = jnp.sqrt(jnp.abs(model.variances)) / path.rate
    probe = tols.PROBE * generic_direction(len(errors))[:, None] * errors
    # Without concavity a step's length means little, and a long one may land on a plateau.
    limit = jnp.where(model.is_concave, tols.LONGEST_CURVED_STEP, 1.0)
    share = limit / jnp.maximum(model.longest, limit)
    step = jnp.where(needs_probe, probe, share * model.newton)
    return step, model.is_concave & (share == 1) & ~needs_probe


def _fold(combine: Callable[..., jax.Array], array: jax.Array) -> jax.Array:
    """Combine the coordinates elementwise, which XLA vectorises as it does not a reduction."""
    return reduce(combine, jnp.unstack(array))


def lane_diagonal(matrices: jax.Array) -> jax.Array:
    flat = matrices.reshape(-1, matrices.shape[-1])
    return jax.lax.slice_in_dim(flat, 0, len(flat), len(matrices) + 1)


def _sweep(
    matrix: jax.Array, vector: jax.Array, sizes: jax.Array, platform: str
) -> tuple[jax.Array, ...]:
    """The inverse's diagonal, ``inverse @ vector``, and whether all pivots were positive.

    A pivot that is not is replaced, which bends the step uphill. Gauss-Jordan sweeps need no
    LAPACK call, which is slow on tiny matrices.
    """
    size, stored = len(matrix), storer(platform)

    def sweep(j: jax.Array | int, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        dynamic = partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
        index: Apply = jax.lax.index_in_dim if isinstance(j, int) else dynamic
        at = partial(index, index=j, keepdims=False)
        (table, vector, failures), is_own = carry, (np.arange(size) == j)[:, None]
        pivot = at(at(table))
        is_positive = pivot > tols.LANE_PIVOT * at(sizes)
        inverse = 1 / jnp.where(is_positive, pivot, jnp.maximum(-pivot, at(sizes)))
        row = stored(jnp.where(is_own, -1.0, at(table)))
        return (
            jnp.where(is_own | is_own[:, None], 0.0, table) - row[:, None] * (row * inverse),
            jnp.where(is_own, 0.0, vector) - row * stored(at(vector) * inverse),
            failures + ~is_positive,
        )

    carry: tuple[jax.Array, ...] = matrix, vector, jnp.zeros(vector.shape[1])
    if platform == "cpu" or size > 12:
        carry = jax.lax.fori_loop(0, size, sweep, carry)
    else:
        carry = reduce(lambda own, j: sweep(j, own), range(size), carry)
    table, vector, failures = carry
    return -lane_diagonal(table), vector, failures == 0
