"""Explaining a failed certificate by a break in the function: a kink, an edge or a pole."""

import numpy as np

from mlejax.diagnose.case import Case
from mlejax.diagnose.poles import poles
from mlejax.diagnose.roughness import Roughness, leans_on_kinks, looks_rough, roughness
from mlejax.diagnose.verdict import Cause
from mlejax.solve import tolerances as tols
from mlejax.solve.evolution import evolve
from mlejax.solve.problem import put, take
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
