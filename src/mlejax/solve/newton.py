"""Trust-region Newton with bounds, on the host, for a batch of problems."""

from typing import NamedTuple

import numpy as np

from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.charts import HostChart, chart, moved, within_reach
from mlejax.solve.problem import Batch, Ending, Settings, Solution, put, take
from mlejax.solve.quadratic import Quadratic, diagonal, quadratic
from mlejax.solve.steps import Trial, faint_gain, resolution, try_step

_TRIALS = 60  # of ever shorter steps from one point
_STREAK = 3  # of steps that fall short, after which they are lengthened
_LENGTHENINGS = 30
_PROJECTION_PAUSE = 4  # iterations after a bound was tried in vain


class _State(NamedTuple):
    point: Point
    radius: np.ndarray
    scale: np.ndarray  # of the trust region: the root of the greatest recent curvature
    was_curved: np.ndarray
    sharpest: np.ndarray
    is_close: np.ndarray  # the last step was a short Newton step, so bounds are far off
    decrement: np.ndarray
    streak: np.ndarray  # of Newton steps that gained more than predicted
    is_levelling: np.ndarray  # such steps have shrunk the gains to rounding error
    next_projection: np.ndarray  # iteration from which a bound may be tried again


def pressed(problems: Batch, point: Point) -> np.ndarray:
    """The active set: the coordinates on a bound, with a slope that points out of it."""
    outward = (point.x >= problems.upper).astype(float) - (point.x <= problems.lower)
    slope = outward * point.gradient
    return (slope > 0) | ((slope == 0) & (outward != 0) & (diagonal(point.information) >= 0))


def reachable(tol: float, blur: np.ndarray) -> np.ndarray:
    """`tol`, widened for the `blur`: the decrement that rounding the coordinates leaves."""
    return np.minimum(np.maximum(tols.CLEAR_OF_NOISE * blur, tol), max(tol, tols.MOST_BLUR))


def newton(
    problems: Batch,
    start: Point,
    settings: Settings,
    enough: np.ndarray | None = None,
    known: Point | None = None,
) -> Solution:
    """Climb from `start` until the decrement is negligible or no step helps.

    With `enough`, a problem also stops once it is clear that it cannot reach that value.
    With a `known` maximum, it stops once it is within a standard error of that.
    """
    count, size = start.x.shape
    alive = np.flatnonzero(start.value > -np.inf)
    # These arrays can be shared, because `take` copies each field.
    zeros, none, infinite = np.zeros((count, size)), np.zeros(count, int), np.full(count, np.inf)
    unstarted = Solution(start, np.full(count, Ending.NOT_FINITE), none, infinite, zeros)
    result = take(unstarted, np.arange(count))
    state = _State(
        point=start,
        radius=infinite,
        scale=zeros,
        was_curved=zeros > 0,
        sharpest=zeros,
        is_close=none > 0,
        decrement=infinite,
        streak=none,
        is_levelling=none > 0,
        next_projection=none,
    )
    state, problems = take(state, alive), problems[alive]
    for iteration in range(settings.max_iter + 1):
        if not alive.size:
            break
        previous = state.decrement
        state, free, path, model = _local_model(problems, state)
        point, decrement = state.point, state.decrement
        settings.report(point.x[0], point.value[0], decrement[0], problems.objective.method)
        has_slowed = decrement > tols.QUADRATIC_RATE * previous
        is_polished = (decrement < tols.POLISHED) | has_slowed | (not settings.polish)
        blur = resolution(point, free)
        is_small = decrement < reachable(settings.tol, blur)
        done = is_small & is_polished & ~model.is_saddle
        if (is_at_limit := state.is_levelling & (decrement < tols.AT_LIMIT)).any():
            done |= is_at_limit & _slopes_to_bound(point, path, free)
        if enough is not None:
            ceiling = point.value + 10 * decrement + tols.OUT_OF_REACH
            done |= model.is_concave & (ceiling < enough[alive])
        ending = np.full(len(alive), Ending.EXHAUSTED if iteration == settings.max_iter else -1)
        ending[done] = Ending.STATIONARY
        if known is not None:
            offset = point.x - known.x
            ending[((offset @ known.information[0]) * offset).sum(1) < 1] = Ending.KNOWN
        # A peak narrower than the spacing of float64 cannot be followed any further.
        ending[blur > tols.UNRESOLVED * (1 + np.abs(point.value))] = Ending.STALLED
        ending[point.value > tols.RUNAWAY] = Ending.RUNAWAY
        if (ending < 0).any():
            stalled = _advance(problems, state, path, model, np.flatnonzero(ending < 0), iteration)
            ending[stalled] = Ending.STALLED
        if (over := ending >= 0).any():
            ending[is_small & (ending < Ending.RUNAWAY)] = Ending.STATIONARY
            steps = np.full(len(alive), iteration)
            ended = Solution(point, ending, steps, decrement, state.sharpest)
            put(result, alive[over], take(ended, over))
            state, problems, alive = take(state, ~over), problems[~over], alive[~over]
    return result


def _slopes_to_bound(point: Point, path: HostChart, free: np.ndarray) -> np.ndarray:
    """Whether the function rises in a straight line from here to some bound."""
    gap, slope = np.minimum(path.below, path.above), -point.gradient * path.bend
    turn = gap * np.abs(diagonal(point.information))
    return (free & (turn < tols.LINEAR_TO_BOUND * slope)).any(1)


def _local_model(problems: Batch, state: _State) -> tuple[_State, np.ndarray, HostChart, Quadratic]:
    """The state with new scales; the free coordinates; their chart; and the quadratic model."""
    point = state.point
    x, gradient, own = point.x, point.gradient, diagonal(point.information)
    below, above = x - problems.lower, problems.upper - x
    margin = problems.margin(x)
    # Where the slope leads away from a near bound, steps on a log scale would be too short.
    inward_slope = np.where(below < above, gradient, -gradient)
    is_leaving = (inward_slope > 0) & (margin * own < inward_slope / 4)
    path = chart(x, problems.lower, problems.upper, ~is_leaving & ~state.is_close[:, None])
    slope = gradient * path.rate
    curvature = np.abs(own * path.rate**2 - slope * path.bend)
    # A coordinate with slope but no curvature still gets a finite step.
    scale = np.sqrt(np.maximum(curvature, slope**2 / (100 + 4 * np.abs(point.value[:, None]))))
    present = np.maximum(scale, tols.LEAST_SCALE)
    remembered = np.where(state.was_curved == path.is_curved, state.scale, 0.0)
    scale = np.where(scale > 0, remembered.clip(scale, tols.STALEST * scale), remembered)
    is_usable = (scale > tols.LEAST_SCALE) & (scale < np.inf)
    usable = np.where(is_usable, scale, path.rate / np.maximum(np.abs(x), 1.0))
    free = ~problems.held & ~pressed(problems, point)
    # Levenberg damping of the log-scale coordinates, in proportion to the total predicted gain.
    # Else one may run to 0 or infinity for a tiny gain, where the function is mostly rounding.
    damping = tols.DAMPING * path.is_curved * (free * (slope / present) ** 2).sum(1, keepdims=True)
    model = quadratic(problems, point, free, usable, path, damping)
    if (on_bound := free & (margin == 0)).any():
        outward = np.where(below == 0, -1.0, 1.0) * on_bound
        free = free & ~(outward * model.step(model.newton) > 0)
        model = quadratic(problems, point, free, usable, path, damping)
        # Where only curvature leads off the bound, make the rising direction the inward one.
        is_backward = (outward[:, None] @ model.directions)[:, 0] > 0
        flip = np.where(is_backward & (model.slopes == 0), -1.0, 1.0)
        model = model._replace(directions=model.directions * flip[:, None])
    state = state._replace(
        scale=scale,
        was_curved=path.is_curved,
        sharpest=np.maximum(state.sharpest, np.abs(own)),
        decrement=model.decrement,
    )
    return state, free, path, model


def _advance(
    problems: Batch, state: _State, path: HostChart, model: Quadratic, i: np.ndarray, iteration: int
) -> np.ndarray:
    """Give the problems `i` one accepted step, in place. Returns those that found none."""
    stalled: list[np.ndarray] = []
    if (needs_radius := np.isinf(state.radius) & ~model.is_concave).any():
        first_radius = np.sqrt(1 + np.minimum(state.decrement, np.abs(state.point.value)))
        state.radius[needs_radius] = first_radius[needs_radius]
    lost_in_noise = np.zeros(len(state.radius), int)
    for _ in range(_TRIALS):
        own = slice(None) if len(i) == len(lost_in_noise) else i  # which copies nothing
        here, along = take(state.point, i), take(path, own)
        trial = try_step(problems[own], here, take(model, own), along, state.radius[own])
        # Once the gains on the way to a bound or infinity are below rounding error, stop at the
        # first step that is rejected or ends steeper: further out, noise would pass for gains.
        is_levelling = state.is_levelling[own]
        took = trial.is_accepted & ~(is_levelling & trial.is_steeper)
        state.radius[own] = trial.radius
        if took.all():
            _accept(problems, state, i, trial, iteration)
            return np.concatenate([*stalled, i[:0]])
        if took.any():
            _accept(problems, state, i[took], take(trial, took), iteration)
        lost_in_noise[i] += trial.is_faint
        has_stalled = (trial.point.x == here.x).all(1) | (lost_in_noise[i] > 3) | is_levelling
        stalled.append(i[~took & has_stalled])
        i = i[~took & ~has_stalled]
        if not i.size:
            break
    return np.concatenate([*stalled, i])


def _accept(problems: Batch, state: _State, i: np.ndarray, trial: Trial, iteration: int) -> None:
    before, path = trial.start, trial.path
    state.streak[i] = streak = (state.streak[i] + 1) * trial.falls_short
    is_running_off = (streak >= 2) & (np.abs(trial.step * path.is_curved) > tols.RUNNING_OFF).any(1)
    state.is_levelling[i] = trial.is_faint & (state.is_levelling[i] | is_running_off)
    is_long = np.abs(trial.point.x - before.x) > tols.SHORT_STEP * problems.margin(before.x)
    state.is_close[i] = trial.is_newton & ~is_long.any(1)
    put(state.point, i, trial.point)
    if streak.max() >= _STREAK:
        _extrapolate(problems, state, i, trial)
    _try_bounds(problems, state, i, path.bend * trial.step < -tols.RUNNING_OFF, iteration)


def _extrapolate(problems: Batch, state: _State, i: np.ndarray, taken: Trial) -> None:
    """A forward line search where Newton's steps keep falling short, as on an exponential."""
    before, path, step = taken.start, taken.path, taken.step

    def slope_at(point: Point, k: np.ndarray) -> np.ndarray:
        rate = chart(point.x, problems.lower, problems.upper, path.is_curved[k]).rate
        return (point.gradient * rate * step[k]).sum(1)

    k, multiple = np.flatnonzero(state.streak[i] >= _STREAK), np.ones(len(i))
    for _ in range(_LENGTHENINGS):
        if not k.size:
            return
        here = take(state.point, i[k])
        slope = slope_at(here, k)
        # Stop before the gains, decaying at their rate so far, fall below rounding error.
        decay = np.maximum(np.log(slope_at(take(before, k), k) / slope), tols.LEAST_DECAY)
        share = np.minimum(np.log(10 * slope / faint_gain(here)) / decay, 1.0)
        goes_on = share * multiple[k] >= 1
        k, limit = k[goes_on], (here.value + slope * share * multiple[k])[goes_on]
        if not k.size:
            return
        multiple[k] *= 1 + share[goes_on]
        trial = problems[i[k]].at(moved(before.x[k], take(path, k), step[k] * multiple[k, None]))
        gain = trial.value - here.value[goes_on]
        is_better = (gain > 0) & (trial.value < limit + 0.5 * gain) & (slope_at(trial, k) > 0)
        k = k[is_better]
        put(state.point, i[k], take(trial, is_better))


def _try_bounds(
    problems: Batch, state: _State, i: np.ndarray, is_approaching: np.ndarray, iteration: int
) -> None:
    """Project onto a bound that is being approached, which a log scale would never reach."""
    if not is_approaching.any():
        return
    here = take(state.point, i)
    own = diagonal(here.information)
    bound, chosen = within_reach(here.x, here.gradient, own, problems.lower, problems.upper)
    chosen &= is_approaching
    tried = chosen.any(1) & (state.next_projection[i] <= iteration)
    if not tried.any():
        return
    i, chosen, here = i[tried], chosen[tried], take(here, tried)
    trial = problems[i].at(np.where(chosen, bound[tried], here.x))
    gain = trial.value - here.value
    stays = (pressed(problems, trial) | ~chosen).all(1)
    good = stays & (gain > -tols.ROUNDING * np.abs(here.value)) & (gain < 1)
    put(state.point, i[good], take(trial, good))
    state.next_projection[i[~good]] = iteration + _PROJECTION_PAUSE
