"""One trust-region step: choosing it, and judging what came of it."""

from typing import NamedTuple

import numpy as np

from mlejax.evaluate.objective import Point
from mlejax.solve.charts import LONGEST_CURVED_STEP, Chart, chart, moved
from mlejax.solve.problem import EPSILON, Problems, put, take
from mlejax.solve.quadratic import Quadratic, diagonal

BLURRED = 1e-2  # a `resolution` at which float64 can no longer locate the maximum
_CORRECTIONS = 3


class Trial(NamedTuple):
    point: Point
    step: np.ndarray  # along the chart
    is_accepted: np.ndarray
    is_newton: np.ndarray  # the full step to the top of a concave model
    falls_short: np.ndarray  # a full step that gained clearly more than predicted
    is_faint: np.ndarray  # the change in value may be all rounding
    radius: np.ndarray  # for the next step


def resolution(point: Point, free: np.ndarray) -> np.ndarray:
    """The decrement that comes from merely rounding each coordinate to float64."""
    return (free * (EPSILON * point.x) ** 2 * np.abs(diagonal(point.information))).sum(1)


def faint_gain(point: Point) -> np.ndarray:
    """A gain so small that cancellation inside the function could account for it."""
    return 1e-3 + 1e-8 * np.minimum(np.abs(point.value), 1e8)


def try_step(
    problems: Problems, here: Point, model: Quadratic, path: Chart, radius: np.ndarray
) -> Trial:
    u = _within(model, radius)
    longest = np.abs(model.step(u) * path.is_curved).max(1, keepdims=True)
    u = u / np.maximum(longest / LONGEST_CURVED_STEP, 1.0)
    length, predicted, decrement = np.linalg.norm(u, axis=1), model.gain(u), model.decrement
    is_full = predicted > 0.4999 * decrement
    is_newton = model.is_concave & is_full
    point = problems.at(moved(here.x, path, model.step(u)))
    slopes = _slopes(problems, point, model, path)
    noise = 20 * EPSILON * np.abs(here.value)
    noise += 2 * np.sqrt(np.minimum(resolution(here, ~problems.held), 1e-3))
    is_faint = predicted < np.maximum(faint_gain(here), 10 * noise)

    # A straight step leaves a curved valley. The slope that it meets shows the way back.
    stiffness = np.abs(model.curvatures) + (100 * predicted / length**2)[:, None]
    is_corrected = np.zeros(len(u), bool)
    k, bent = np.flatnonzero((predicted > 100 * noise) & (point.value > -np.inf)), u.copy()
    for _ in range(_CORRECTIONS):
        correction = (slopes - model.slopes + model.curvatures * u) / stiffness
        loss = predicted - (point.value - here.value)
        is_worth = (loss > 0.25 * predicted) & ((correction * slopes).sum(1) > 0.2 * loss)
        k = k[(is_worth & (np.linalg.norm(correction, axis=1) < 0.5 * length))[k]]
        if not k.size:
            break
        bent += correction
        other = problems[k].at(moved(here.x[k], take(path, k), take(model, k).step(bent[k])))
        is_better = other.value > point.value[k]
        k = k[is_better]
        put(point, k, take(other, is_better))
        slopes, is_corrected[k] = _slopes(problems, point, model, path), True

    gain = point.value - here.value
    # A faint gain is believed only if the slopes at both ends bear it out.
    expected = np.where(is_corrected, predicted, ((model.slopes + slopes) * u).sum(1) / 2)
    agrees = np.abs(gain - expected) < np.where(is_corrected, 0.8, 0.35) * predicted + noise
    is_credible = agrees & (expected > 0.05 * predicted) & (expected < 2.5 * predicted)
    is_credible &= (predicted > noise) | is_newton
    contracts = model._replace(slopes=slopes).decrement < 0.02 * decrement + 3 * noise**2
    is_credible |= is_newton & contracts & (np.abs(gain) < faint_gain(here) + 5 * noise)
    is_accepted = np.where(is_faint, is_credible, gain > 1e-3 * predicted)
    is_accepted &= (point.x != here.x).any(1)

    ratio = np.where(predicted < 10 * noise, 1.0, gain / predicted)
    kept = np.maximum(np.where(np.isinf(radius), length, radius), (ratio > 0.75) * 3 * length)
    cut = np.where(is_accepted, 0.5, np.where(gain > -100 * predicted, 0.3, 0.1)) * length
    return Trial(
        point,
        model.step(u),
        is_accepted,
        is_newton,
        falls_short=is_full & (gain > 1.15 * predicted),
        is_faint=is_faint & (np.abs(gain) < faint_gain(here)) | ~(predicted > 1e-30),
        radius=np.where(is_accepted & (ratio > 0.25), kept, cut),
    )


def _slopes(problems: Problems, point: Point, model: Quadratic, path: Chart) -> np.ndarray:
    """The slopes at `point` along the directions of a `model` that was made elsewhere."""
    rate = chart(point.x, problems.lower, problems.upper, path.is_curved).rate
    return ((point.gradient * rate)[:, None] @ model.directions)[:, 0]


def _within(model: Quadratic, radius: np.ndarray) -> np.ndarray:
    """The best step no longer than about `radius`."""
    # Negative curvature counts as positive, which steers clear of spikes, until the slope runs out.
    is_saddle = (model.is_saddle & (model.decrement < 1e-2))[:, None]
    least = model.curvatures.min(1, keepdims=True)
    curvatures = np.where(is_saddle, model.curvatures - least, np.abs(model.curvatures))
    slopes, radius = model.slopes, radius[:, None]
    # Start where no single direction overshoots; Newton's method then rises to the root.
    shift = np.maximum(np.abs(slopes) / radius - curvatures, 1e-100).max(1, keepdims=True)
    for _ in range(20):
        u = slopes / (curvatures + shift)
        length = np.linalg.norm(u, axis=1, keepdims=True)
        too_long = length > 1.05 * radius
        if not too_long.any():
            break
        slope = ((u / length) ** 2 / (curvatures + shift)).sum(1, keepdims=True)
        shift = shift + np.where(too_long, (length / radius - 1) / slope, 0.0)
    # At a saddle the slope says nothing: spend what is left on the rising direction.
    spare = np.where(is_saddle & (length < 0.9 * radius), np.sqrt(np.abs(radius**2 - length**2)), 0)
    rising = np.arange(u.shape[1]) == model.curvatures.argmin(1)[:, None]
    return u + np.where(rising, np.copysign(spare, u), 0.0)
