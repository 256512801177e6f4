"""Scanning the profile likelihood of a suspect coordinate, on a widening grid to one side."""

from typing import NamedTuple

import numpy as np

from mlejax.diagnose.case import Case
from mlejax.diagnose.roughness import rounding_noise
from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.charts import chart, moved
from mlejax.solve.newton import newton
from mlejax.solve.problem import Batch, Settings, put, take
from mlejax.solve.quadratic import diagonal

_SETTINGS = Settings(tols.CONVERGED, max_iter=40, polish=False)  # for each grid point
_MOST_TO_SOLVE = 16  # with more suspects than this, the others just follow linearly

# Distances, in logs for a bounded coordinate and otherwise in multiples of its own size.
_CURVED = np.r_[0.1, 0.7, 2.0, np.arange(4, 62, 2.3)]
_OUTWARD = np.array([0.1, 0.25, 0.5, 1, 3, 10, 100, 1e3, 1e4])
_TO_ZERO = np.r_[0.1, 0.25, 0.5, 0.75, 1 - 0.1 ** np.arange(1, 13), 1.5, 4, 64]
_SHORT = 4  # grid points that are enough in the direction in which the solver was already going


class Scan(NamedTuple):
    """What happens on one side of one coordinate."""

    falls: np.ndarray
    starts_level: np.ndarray
    is_gradual: np.ndarray  # some grid point loses a little, as on the way back from infinity
    rise: np.ndarray  # the gain at `last`, if it is higher
    level: np.ndarray  # the farthest point before a fall
    last: np.ndarray


class _Route(NamedTuple):
    """Where each scan goes."""

    is_own: np.ndarray  # marks the suspect among the coordinates
    is_held: np.ndarray
    direction: np.ndarray  # along the chart, with the others following to first order
    advances: np.ndarray  # from each grid point to the next, padded with NaN
    travel: np.ndarray  # 1 if the solver was going this way, -1 if it came from there, else 0
    may_solve: np.ndarray  # for the others at each grid point


def scan_profiles(case: Case, suspected: np.ndarray, rough: np.ndarray, side: float) -> Scan:
    """A scan for each `suspected` coordinate, in the order of `np.nonzero`, with `rough` held."""
    i, route = np.nonzero(suspected)[0], _route(case, suspected, side)
    base, lines = take(case.point, i), case.problems[i].holding(rough[i] | route.is_held)

    falls, starts_level, is_gradual = np.zeros((3, len(i)), bool)
    scan = Scan(falls, starts_level, is_gradual, np.zeros(len(i)), base.x.copy(), base.x.copy())
    k = np.arange(len(i))
    for number, advance in enumerate(route.advances.T):
        if not (k := k[np.isfinite(advance[k])]).size:
            break
        here, top = take(route, k), base.value[k]
        point = _profile_after(lines[k], here, scan.level[k], advance[k], top)
        higher, goes_on = _updated(take(scan, k), lines[k], here, point, top, number == 0)
        put(scan, k, higher)
        k = k[goes_on]
    return scan


def _route(case: Case, suspected: np.ndarray, side: float) -> _Route:
    i, j = np.nonzero(suspected)
    base, rows = take(case.point, i), np.arange(len(i))
    is_own = np.arange(suspected.shape[1]) == j[:, None]
    path = chart(base.x, case.problems.lower, case.problems.upper, True)
    is_curved, own = path.is_curved[rows, j], base.x[rows, j]
    travel = side * np.sign(own - case.start[i, j])
    is_outward = np.where(is_curved, travel > 0, side * own > 0)
    grids = side * _grids(case, i, j, is_outward, travel != 0)
    # On the way back, suspects that run off together must not make up for each other.
    is_held = is_own | (suspected[i] & ~(is_outward | is_curved)[:, None])
    pull = -(case.certificate.covariance[i] @ base.information[rows, :, j, None])[..., 0]
    direction = np.where(is_own, 1.0, pull * path.rate[rows, j, None] / path.rate)
    may_solve = suspected.sum(1)[i] <= _MOST_TO_SOLVE
    return _Route(is_own, is_held, direction, np.diff(grids, prepend=0.0), travel, may_solve)


def _updated(
    scan: Scan, lines: Batch, route: _Route, point: Point, top: np.ndarray, is_first: bool
) -> tuple[Scan, np.ndarray]:
    """`scan` with `point` taken into account, and whether to go on."""
    loss, noise = top - point.value, np.zeros(len(top))
    if (unclear := (np.abs(loss) > tols.NOISY) & (loss < 10)).any():
        noise[unclear] = rounding_noise(lines[unclear], take(point, unclear), route.is_own[unclear])
    overflows = np.isinf(loss) & (route.travel > 0) & (not is_first)
    falls = (loss > tols.FALL + tols.CLEAR_OF_NOISE * noise) & ~overflows
    rises = -loss > tols.RISE + tols.RISE_OVER_NOISE * noise
    is_level = np.abs(loss) < tols.LEVEL + tols.SAME_VALUE * np.abs(top)
    is_noisy = noise > np.where(route.travel < 0, tols.NOISY_RETURNING, tols.NOISY)
    goes_on = ~(falls | rises | overflows | is_noisy)
    updated = Scan(
        falls=falls,
        starts_level=scan.starts_level | (is_level & is_first),
        is_gradual=scan.is_gradual | (~is_level & ~falls & (loss > 3 * noise) & ~overflows),
        rise=np.where(rises, -loss, 0.0),
        level=np.where(goes_on[:, None], point.x, scan.level),
        last=point.x,
    )
    return updated, goes_on


def _grids(
    case: Case, i: np.ndarray, j: np.ndarray, is_outward: np.ndarray, has_moved: np.ndarray
) -> np.ndarray:
    """Each scan's distances from the base, padded with NaN."""
    path = chart(case.point.x[i, j], case.problems.lower[j], case.problems.upper[j], True)
    size, on_bound = np.abs(case.point.x[i, j]), ~(path.below * path.above > 0)
    own, sharpest = np.abs(diagonal(case.point.information))[i, j], case.solution.sharpest[i, j]
    curvature = np.where(on_bound & (own > tols.VANISHED * sharpest), own, sharpest)
    width = 1 / np.sqrt(np.where(curvature > 0, curvature, 1.0))
    # A coordinate that began on a plateau has a huge width, which says nothing.
    on_plateau = (size > 0) & (width > tols.PLATEAU * np.maximum(size, 1))
    is_far = ~on_bound & ((size > width) | on_plateau)
    grids = np.full((len(i), len(_CURVED)), np.nan)
    grids[:, : len(_OUTWARD)] = _OUTWARD
    grids[is_far & ~is_outward, : len(_TO_ZERO)] = _TO_ZERO
    grids *= np.where(is_far, size, width)[:, None]
    grids[path.is_curved] = _CURVED
    grids[is_outward & has_moved & (is_far | path.is_curved), _SHORT:] = np.nan
    return grids


def _profile_after(
    lines: Batch, route: _Route, x: np.ndarray, advance: np.ndarray, top: np.ndarray
) -> Point:
    """The profile `advance` past `x`, found only as exactly as a comparison with `top` needs."""
    target = moved(x, chart(x, lines.lower, lines.upper, True), route.direction * advance[:, None])
    point = lines.at(target)
    if (k := np.flatnonzero(top - point.value > tols.FALL)).size:
        alone = lines[k].at(np.where(route.is_own[k], target[k], x[k]))
        is_better = alone.value > point.value[k]
        put(point, k[is_better], take(alone, is_better))
    if (k := np.flatnonzero((top - point.value > tols.LEVEL) & route.may_solve)).size:
        put(point, k, newton(lines[k], take(point, k), _SETTINGS, enough=top[k]).point)
    return point
