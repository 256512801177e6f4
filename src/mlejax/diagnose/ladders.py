"""Following the profile likelihood away from a suspect coordinate, a rung at a time."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlejax.diagnose.roughness import rounding_noise
from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.charts import chart, moved
from mlejax.solve.newton import newton
from mlejax.solve.problem import Batch, Settings, Solution, put, take
from mlejax.solve.quadratic import diagonal

_STEPS_PER_RUNG = 40
_MOST_TO_SOLVE = 16  # with more suspects than this, the others just follow linearly

# Distances, in logs for a bounded coordinate and otherwise in multiples of its own size.
_CURVED = np.r_[0.1, 0.7, 2.0, np.arange(4, 62, 2.3)]
_OUTWARD = np.array([0.1, 0.25, 0.5, 1, 3, 10, 100, 1e3, 1e4])
_TO_ZERO = np.r_[0.1, 0.25, 0.5, 0.75, 1 - 0.1 ** np.arange(1, 13), 1.5, 4, 64]
_SHORT = 4  # rungs that are enough in the direction in which the solver was already going


class Ladder(NamedTuple):
    """What happens on one side of one coordinate."""

    falls: np.ndarray
    starts_level: np.ndarray
    is_gradual: np.ndarray  # some rung loses a little, as on the way back from infinity
    rise: np.ndarray  # the gain at `last`, if it is higher
    level: np.ndarray  # the farthest point before a fall
    last: np.ndarray


class _Route(NamedTuple):
    """Where each ladder goes."""

    is_own: np.ndarray  # marks the suspect among the coordinates
    is_held: np.ndarray
    direction: np.ndarray  # along the chart, with the others following to first order
    advances: np.ndarray  # from each rung to the next, padded with NaN
    travel: np.ndarray  # 1 if the solver was going this way, -1 if it came from there, else 0


def climb_ladders(
    problems: Batch,
    solution: Solution,
    covariance: np.ndarray,
    start: np.ndarray,
    suspected: np.ndarray,
    side: float,
    settings: Settings,
) -> Ladder:
    """One ladder for each true entry of `suspected`, in the order of `np.nonzero`.

    `covariance` is that of the other coordinates, given the suspects.
    """
    i = np.nonzero(suspected)[0]
    route = _route(problems, solution, covariance, start, suspected, side)
    base, lines = take(solution.point, i), problems[i].holding(route.is_held)
    may_solve = suspected.sum(1)[i] <= _MOST_TO_SOLVE
    settings = replace(
        settings, max_iter=_STEPS_PER_RUNG, polish=False, observe=None, tol=tols.CONVERGED
    )

    falls, starts_level, is_gradual = np.zeros((3, len(i)), bool)
    ladder = Ladder(falls, starts_level, is_gradual, np.zeros(len(i)), base.x.copy(), base.x.copy())
    k = np.arange(len(i))
    for number, advance in enumerate(route.advances.T):
        if not (k := k[np.isfinite(advance[k])]).size:
            break
        here, top = take(route, k), base.value[k]
        step = here.direction * advance[k, None]
        point = _rung(lines[k], ladder.level[k], step, here.is_own, top, may_solve[k], settings)
        higher, goes_on = _noted(take(ladder, k), lines[k], here, point, top, number == 0)
        put(ladder, k, higher)
        k = k[goes_on]
    return ladder


def _route(
    problems: Batch,
    solution: Solution,
    covariance: np.ndarray,
    start: np.ndarray,
    suspected: np.ndarray,
    side: float,
) -> _Route:
    i, j = np.nonzero(suspected)
    base, rows = take(solution.point, i), np.arange(len(i))
    is_own = np.arange(suspected.shape[1]) == j[:, None]
    path = chart(base.x, problems.lower, problems.upper, True)
    is_curved, own = path.is_curved[rows, j], base.x[rows, j]
    travel = side * np.sign(own - start[i, j])
    is_outward = np.where(is_curved, travel > 0, side * own > 0)
    margins = path.below[rows, j] * path.above[rows, j]
    rungs = side * _rungs(solution, i, j, is_curved, is_outward, travel != 0, margins)
    # On the way back, suspects that run off together must not make up for each other.
    is_held = is_own | (suspected[i] & ~(is_outward | is_curved)[:, None])
    pull = -(covariance[i] @ base.information[rows, :, j, None])[..., 0]
    direction = np.where(is_own, 1.0, pull * path.rate[rows, j, None] / path.rate)
    return _Route(is_own, is_held, direction, np.diff(rungs, prepend=0.0), travel)


def _noted(
    ladder: Ladder, lines: Batch, route: _Route, point: Point, top: np.ndarray, is_first: bool
) -> tuple[Ladder, np.ndarray]:
    """`ladder` with the rung at `point` taken into account, and whether to climb on."""
    loss, noise = top - point.value, np.zeros(len(top))
    if (unclear := (np.abs(loss) > tols.NOISY) & (loss < 10)).any():
        noise[unclear] = rounding_noise(lines[unclear], take(point, unclear), route.is_own[unclear])
    overflows = np.isinf(loss) & (route.travel > 0) & (not is_first)
    falls = (loss > tols.FALL + tols.CLEAR_OF_NOISE * noise) & ~overflows
    rises = -loss > tols.RISE + tols.RISE_OVER_NOISE * noise
    is_level = np.abs(loss) < tols.LEVEL + tols.SAME_VALUE * np.abs(top)
    is_noisy = noise > np.where(route.travel < 0, tols.NOISY_RETURNING, tols.NOISY)
    goes_on = ~(falls | rises | overflows | is_noisy)
    noted = Ladder(
        falls=falls,
        starts_level=ladder.starts_level | (is_level & is_first),
        is_gradual=ladder.is_gradual | (~is_level & ~falls & (loss > 3 * noise) & ~overflows),
        rise=np.where(rises, -loss, 0.0),
        level=np.where(goes_on[:, None], point.x, ladder.level),
        last=point.x,
    )
    return noted, goes_on


def _rungs(
    solution: Solution,
    i: np.ndarray,
    j: np.ndarray,
    is_curved: np.ndarray,
    is_outward: np.ndarray,
    has_moved: np.ndarray,
    margins: np.ndarray,
) -> np.ndarray:
    """Each ladder's distances from the base, padded with NaN."""
    size = np.abs(solution.point.x[i, j])
    own, sharpest = np.abs(diagonal(solution.point.information))[i, j], solution.sharpest[i, j]
    on_bound = ~(margins > 0)
    curvature = np.where(on_bound & (own > tols.VANISHED * sharpest), own, sharpest)
    width = 1 / np.sqrt(np.where(curvature > 0, curvature, 1.0))
    # A coordinate that began on a plateau has a huge width, which says nothing.
    on_plateau = (size > 0) & (width > tols.PLATEAU * np.maximum(size, 1))
    is_far = ~on_bound & ((size > width) | on_plateau)
    rungs = np.full((len(i), len(_CURVED)), np.nan)
    rungs[:, : len(_OUTWARD)] = _OUTWARD
    rungs[is_far & ~is_outward, : len(_TO_ZERO)] = _TO_ZERO
    rungs *= np.where(is_far, size, width)[:, None]
    rungs[is_curved] = _CURVED
    rungs[is_outward & has_moved & (is_far | is_curved), _SHORT:] = np.nan
    return rungs


def _rung(
    lines: Batch,
    x: np.ndarray,
    step: np.ndarray,
    is_own: np.ndarray,
    top: np.ndarray,
    may_solve: np.ndarray,
    settings: Settings,
) -> Point:
    """The profile after `step`, found only as exactly as a comparison with `top` needs."""
    path = chart(x, lines.lower, lines.upper, True)
    target = moved(x, path, step)
    point = lines.at(target)
    if (k := np.flatnonzero(top - point.value > tols.FALL)).size:
        alone = lines[k].at(np.where(is_own[k], target[k], x[k]))
        is_better = alone.value > point.value[k]
        put(point, k[is_better], take(alone, is_better))
    if (k := np.flatnonzero((top - point.value > tols.LEVEL) & may_solve)).size:
        put(point, k, newton(lines[k], take(point, k), settings, enough=top[k]).point)
    return point
