"""One trust-region step: choosing it, and judging what came of it."""

from typing import NamedTuple

import numpy as np

from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.charts import HostChart, chart, moved
from mlejax.solve.problem import Batch, put, take
from mlejax.solve.quadratic import Quadratic, diagonal

_CORRECTIONS = 3  # of one step
_SECULAR_STEPS = 20  # in the search for the shift that gives a step the radius as its length


class Trial(NamedTuple):
    start: Point
    path: HostChart
    point: Point
    step: np.ndarray  # along the chart
    is_accepted: np.ndarray
    is_newton: np.ndarray  # the full step to the top of a concave model
    falls_short: np.ndarray  # a full step that gained clearly more than predicted
    is_faint: np.ndarray  # the change in value may be all rounding
    is_steeper: np.ndarray  # such a step ended on a greater slope than it began on
    radius: np.ndarray  # for the next step


class _Plan(NamedTuple):
    """A step in the model's coordinates, and what the model expects of it."""

    u: np.ndarray
    length: np.ndarray
    predicted: np.ndarray  # gain
    is_full: np.ndarray  # the radius did not shorten it
    is_newton: np.ndarray
    noise: np.ndarray  # the rounding to expect in a change of value


class _Arrival(NamedTuple):
    point: Point
    is_corrected: np.ndarray


def resolution(point: Point, free: np.ndarray) -> np.ndarray:
    """The decrement that comes from merely rounding each coordinate to float64."""
    return (free * (tols.EPSILON * point.x) ** 2 * np.abs(diagonal(point.information))).sum(1)


def faint_gain(point: Point) -> np.ndarray:
    """A gain so small that cancellation inside the function could account for it."""
    return tols.FAINT_GAIN + tols.FAINT_SHARE * np.minimum(np.abs(point.value), tols.FAINT_UP_TO)


def try_step(
    problems: Batch, here: Point, model: Quadratic, path: HostChart, radius: np.ndarray
) -> Trial:
    plan = _planned(problems, here, model, path, radius)
    arrival = _corrected_step(problems, here, model, path, plan)
    gain, predicted = arrival.point.value - here.value, plan.predicted
    faint = faint_gain(here)
    is_faint = predicted < np.maximum(faint, tols.CLEAR_OF_NOISE * plan.noise)
    is_accepted = gain > tols.ACCEPTED_RATIO * predicted
    is_steeper = np.zeros_like(is_faint)
    if is_faint.any():
        slopes = _slopes(problems, arrival.point, model, path)
        before, after = (model.slopes * plan.u).sum(1), (slopes * plan.u).sum(1)
        is_steeper = is_faint & (np.abs(after) > tols.STEEPER * before)
        is_credible = _is_credible(here, model, plan, arrival, slopes)
        is_accepted = np.where(is_faint, is_credible, is_accepted)
    is_accepted &= (arrival.point.x != here.x).any(1)
    return Trial(
        here,
        path,
        arrival.point,
        model.step(plan.u),
        is_accepted,
        plan.is_newton,
        falls_short=plan.is_full & (gain > tols.SHORT_RATIO * predicted),
        is_faint=(is_faint & (np.abs(gain) < faint)) | ~(predicted > tols.NO_GAIN),
        is_steeper=is_steeper,
        radius=_next_radius(radius, plan, gain, is_accepted),
    )


def _planned(
    problems: Batch, here: Point, model: Quadratic, path: HostChart, radius: np.ndarray
) -> _Plan:
    u = _trust_region_step(model, radius)
    longest = np.abs(model.step(u) * path.is_curved).max(1, keepdims=True)
    u = u / np.maximum(longest / tols.LONGEST_CURVED_STEP, 1.0)
    predicted = model.gain(u)
    is_full = predicted > tols.FULL_GAIN * model.decrement
    noise = tols.ROUNDING * np.abs(here.value)
    noise += 2 * np.sqrt(np.minimum(resolution(here, ~problems.held), tols.MOST_BLUR))
    length = np.sqrt((u**2).sum(1))
    return _Plan(u, length, predicted, is_full, model.is_concave & is_full, noise)


def _corrected_step(
    problems: Batch, here: Point, model: Quadratic, path: HostChart, plan: _Plan
) -> _Arrival:
    """Take the step, with second-order corrections if it overshoots a curved ridge."""
    point = problems.at(moved(here.x, path, model.step(plan.u)))
    is_corrected = np.zeros(len(plan.u), bool)
    if (point.value - here.value >= tols.GOOD_RATIO * plan.predicted).all():
        return _Arrival(point, is_corrected)
    slopes, corrected = _slopes(problems, point, model, path), plan.u.copy()
    stiffness = np.abs(model.curvatures) + (100 * plan.predicted / plan.length**2)[:, None]
    # Near rounding error, keeping the best of several corrections would select the noise.
    is_clear = plan.predicted > tols.CORRECTABLE * plan.noise
    is_clear &= model.decrement > faint_gain(here)
    k = np.flatnonzero(is_clear & (point.value > -np.inf))
    for _ in range(_CORRECTIONS):
        correction = (slopes - model.slopes + model.curvatures * plan.u) / stiffness
        loss = plan.predicted - (point.value - here.value)
        is_worth = loss > (1 - tols.GOOD_RATIO) * plan.predicted
        is_worth &= (correction * slopes).sum(1) > tols.WORTH_CORRECTING * loss
        is_short = np.linalg.norm(correction, axis=1) < 0.5 * plan.length
        if not (k := k[(is_worth & is_short)[k]]).size:
            break
        corrected += correction
        other = problems[k].at(moved(here.x[k], take(path, k), take(model, k).step(corrected[k])))
        is_better = other.value > point.value[k]
        k = k[is_better]
        put(point, k, take(other, is_better))
        slopes, is_corrected[k] = _slopes(problems, point, model, path), True
    return _Arrival(point, is_corrected)


def _is_credible(
    here: Point, model: Quadratic, plan: _Plan, arrival: _Arrival, slopes: np.ndarray
) -> np.ndarray:
    """Accept a gain near rounding error only if the trapezium rule on the slopes confirms it."""
    gain, predicted, noise = arrival.point.value - here.value, plan.predicted, plan.noise
    trapezium = ((model.slopes + slopes) * plan.u).sum(1) / 2
    expected = np.where(arrival.is_corrected, predicted, trapezium)
    slack = np.where(arrival.is_corrected, tols.CORRECTED_SLACK, tols.SLACK) * predicted + noise
    agrees = np.abs(gain - expected) < slack
    agrees &= expected > tols.LEAST_CREDIBLE * predicted
    agrees &= expected < tols.MOST_CREDIBLE * predicted
    agrees &= (predicted > noise) | plan.is_newton
    # Where the value is all noise, accept a Newton step that nearly zeroes the gradient.
    left = model._replace(slopes=slopes).decrement
    contracts = plan.is_newton & (left < tols.CONTRACTION * model.decrement + 3 * noise**2)
    return agrees | (contracts & (np.abs(gain) < faint_gain(here) + 5 * noise))


def _next_radius(
    radius: np.ndarray, plan: _Plan, gain: np.ndarray, is_accepted: np.ndarray
) -> np.ndarray:
    ratio = np.where(plan.predicted < tols.CLEAR_OF_NOISE * plan.noise, 1.0, gain / plan.predicted)
    present = np.where(np.isinf(radius), plan.length, radius)
    kept = np.maximum(present, (ratio > tols.GOOD_RATIO) * 3 * plan.length)
    cut = np.where(is_accepted, 0.5, np.where(gain > -100 * plan.predicted, 0.3, 0.1))
    return np.where(is_accepted & (ratio > tols.POOR_RATIO), kept, cut * plan.length)


def _slopes(problems: Batch, point: Point, model: Quadratic, path: HostChart) -> np.ndarray:
    """The slopes at `point` along the directions of a `model` that was made elsewhere."""
    rate = chart(point.x, problems.lower, problems.upper, path.is_curved).rate
    return ((point.gradient * rate)[:, None] @ model.directions)[:, 0]


def _trust_region_step(model: Quadratic, radius: np.ndarray) -> np.ndarray:
    """The best step no longer than about `radius`, by the method of More and Sorensen."""
    newton = model.newton
    if ((model.curvatures > 0) & ((newton**2).sum(1) < radius**2)[:, None]).all():
        return newton
    # Except near a saddle, curvatures count by magnitude: following negative ones leads to poles.
    is_saddle = (model.is_saddle & (model.decrement < tols.NEAR_SADDLE))[:, None]
    least = model.curvatures.min(1, keepdims=True)
    curvatures = np.where(is_saddle, model.curvatures - least, np.abs(model.curvatures))
    slopes, radius = model.slopes, radius[:, None]
    # Start where no single direction overshoots; Newton's method then rises to the root.
    shift = np.maximum(np.abs(slopes) / radius - curvatures, tols.LEAST_CURVATURE).max(1)[:, None]
    for _ in range(_SECULAR_STEPS):
        u = slopes / (curvatures + shift)
        length = np.linalg.norm(u, axis=1, keepdims=True)
        too_long = length > tols.OVER_RADIUS * radius
        if not too_long.any():
            break
        slope = ((u / length) ** 2 / (curvatures + shift)).sum(1, keepdims=True)
        shift = shift + np.where(too_long, (length / radius - 1) / slope, 0.0)
    # The "hard case": at a saddle, use the rest of the radius along the negative curvature.
    has_room = is_saddle & (length < tols.UNDER_RADIUS * radius)
    spare = np.where(has_room, np.sqrt(np.abs(radius**2 - length**2)), 0)
    rising = np.arange(u.shape[1]) == model.curvatures.argmin(1)[:, None]
    return u + np.where(rising, np.copysign(spare, u), 0.0)
