"""Explaining a failed certificate by a break in the function: a kink, an edge or a pole."""

import numpy as np

from mlejax.diagnose.case import Case
from mlejax.diagnose.roughness import Roughness, leans_on_kinks, looks_rough, roughness
from mlejax.diagnose.verdict import Cause
from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.evolution import evolve
from mlejax.solve.problem import Batch, put, take
from mlejax.solve.quadratic import diagonal
from mlejax.solve.steps import resolution

_EVOLUTION_WORK, _OVERHEAD = 2e10, 3e5  # in all and for one evaluation, in units of cost


def probe_breaks(case: Case) -> None:
    _close_poles_at_bounds(case, resolution(case.point, case.certificate.free) > tols.BLURRED)
    # Rounding beside a pole looks like a kink, so those at finite bounds are sought first.
    ahead = np.where(case.point.gradient < 0, case.problems.lower, case.problems.upper)
    _close_poles_at_bounds(case, case.is_stuck, among=np.isfinite(ahead))
    if (i := np.flatnonzero(_may_be_rough(case))).size:
        found = roughness(case.problems[i], take(case.solution, i), ~case.certificate.is_regular[i])
        if (k := np.flatnonzero(found.edge.any(1))).size:
            _close_poles(case, i[k], found.edge[k], found.gap[k], found.edge[k] != 0)
        if (k := np.flatnonzero(found.is_rough.any(1) & case.is_open[i])).size:
            _settle(case, i[k], take(found, k))
    _close_poles_at_bounds(case, case.is_stuck)


def _may_be_rough(case: Case) -> np.ndarray:
    if not case.context.has_switches:
        return case.is_stuck
    wanted = case.is_unexplained
    if (i := np.flatnonzero(case.is_open & case.certificate.is_regular)).size:
        wanted[i] = looks_rough(case.problems[i], take(case.point, i), take(case.certificate, i))
    return wanted


def _close_poles_at_bounds(case: Case, wanted: np.ndarray, among: np.ndarray | bool = True) -> None:
    if (i := np.flatnonzero(wanted & case.is_open)).size:
        no_edge, allowed = np.zeros(case.held[i].shape), np.broadcast_to(among, case.held.shape)[i]
        _close_poles(case, i, no_edge, no_edge, allowed)


def _close_poles(
    case: Case, i: np.ndarray, edge: np.ndarray, gap: np.ndarray, allowed: np.ndarray
) -> None:
    sides = allowed * poles(case.problems[i].holding(case.held[i]), take(case.point, i), edge, gap)
    case.close(i[sides.any(1)], sides[sides.any(1)], Cause.POLE)


def _settle(case: Case, i: np.ndarray, found: Roughness) -> None:
    """Reach the maximum without derivatives, and see what is still rough there."""
    problems = case.problems[i]
    evaluations = _EVOLUTION_WORK / (problems.objective.cost + _OVERHEAD)
    best = evolve(problems, take(case.point, i), found.reach, evaluations, case.context.seed)
    put(case.point, i, problems.at(best.x))
    found = roughness(problems, take(case.solution, i), np.ones(len(i), bool))
    _close_poles(case, i, found.edge, found.gap, found.edge != 0)
    if (is_smooth := ~found.is_rough.any(1)).any():
        case.resume(i[is_smooth], best.x[is_smooth])
    if (k := np.flatnonzero(case.is_open[i])).size:
        _hold_rough(case, i[k], take(found, k), best.is_settled[k])


def _hold_rough(case: Case, i: np.ndarray, found: Roughness, is_settled: np.ndarray) -> None:
    """Blame the rough coordinates, and get errors for the others with those held."""
    case.hold(i, found.is_rough)
    kinks = found.is_kink.copy()
    if kinks.any():
        covariance = take(case.certificate, i).covariance
        kinks |= leans_on_kinks(case.problems[i], take(case.point, i), covariance, found)
    case.blame(i, kinks, Cause.KINK)
    case.blame(i, found.edge, Cause.EDGE)
    others = ~found.is_rough & ~case.problems.held[i]
    case.close(i[~is_settled], others[~is_settled], Cause.EXHAUSTED)


def poles(problems: Batch, point: Point, edge: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """-1 or 1 for each coordinate along which the value rises without limit, else 0.

    Such a coordinate has been followed as far as float64 allows: to an `edge`, a bound or a
    huge value. Each hundredfold retreat from there then loses about the same amount.
    """
    x, free = point.x, ~problems.held
    blur = resolution(point, free)
    is_blurred = blur > tols.BLURRED
    side, gap = _heading(problems, point, edge, gap, is_blurred)
    is_rising = np.abs(point.gradient) * np.where(np.isinf(gap), np.abs(x), gap) > tols.POLE_RISE
    i, j = np.nonzero(free & (gap > 0) & (is_rising | (is_blurred[:, None] & np.isfinite(gap))))
    found = np.zeros(x.shape)
    if not i.size:
        return found

    def retreated(factor: float) -> Point:
        back = np.where(np.isinf(gap), x / factor, x - side * gap * (factor - 1))
        moved = np.where(np.arange(x.shape[1]) == j[:, None], back[i], x[i])
        return problems[i].at(np.clip(moved, problems.lower, problems.upper))

    near, middle, far = map(retreated, (1e1, 1e3, 1e5))
    first, second = near.value - middle.value, middle.value - far.value
    is_steady = (second > tols.POLE_SLOWING * first) & (second < tols.POLE_QUICKENING * first)
    is_steady &= first > tols.POLE_RISE
    # An ordinary scale also loses steadily as it grows. At a pole, the blur also clears.
    sharpness = (free[i] * x[i] ** 2 * np.abs(diagonal(far.information))).sum(1)
    clears = tols.EPSILON**2 * sharpness < tols.POLE_CLEARS * blur[i]
    # A value that stops being finite short of a bound has met an edge, unless rounding did it.
    may_overflow = (edge != 0)[i, j] | np.isinf(gap)[i, j]
    may_overflow |= _is_rounding(take(point, i), retreated(1.01))
    ahead = np.array([retreated(factor).value for factor in (1e-1, 1e-3, 1e-6)])
    never_turns = ((ahead > point.value[i]) | ((ahead == -np.inf) & may_overflow)).all(0)
    found[i, j] = side[i, j] * (is_steady & np.where(is_blurred[i], clears, never_turns))
    return found


def _is_rounding(here: Point, beside: Point) -> np.ndarray:
    """Whether the change in value over a short step bears no relation to the slopes."""
    expected = ((here.gradient + beside.gradient) * (beside.x - here.x)).sum(1) / 2
    return np.abs(beside.value - here.value - expected) > 0.5 * np.abs(expected)


def _heading(
    problems: Batch, point: Point, edge: np.ndarray, gap: np.ndarray, is_blurred: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The side on which each coordinate would have its pole, and how far off that would be."""
    below, above = point.x - problems.lower, problems.upper - point.x
    to_bound = np.where(below < above, -1.0, 1.0)
    side = np.where(is_blurred[:, None], to_bound, np.sign(point.gradient))
    to_edge = np.maximum(gap, tols.EPSILON * np.abs(point.x))
    to_pole = np.where(edge != 0, to_edge, np.where(side < 0, below, above))
    return np.where(edge != 0, edge, side), to_pole
