"""Explaining a failed certificate by flatness: a ridge, or a slope that runs to infinity.

Suspects, the coordinates with no steady curvature, are held until the rest have a regular
maximum. Then each one's profile is scanned both ways. Arrays have an entry for each suspect.
"""

from typing import NamedTuple

import numpy as np

from mlejax.diagnose.case import Case
from mlejax.diagnose.scans import Scan, scan_profiles
from mlejax.diagnose.verdict import Cause
from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.certificate import Certificate, departure, own_scale, probe_step
from mlejax.solve.problem import Batch, take
from mlejax.solve.quadratic import diagonal, quadratic

_PREFERENCE = 1e-6  # relative; it only breaks ties
_HOLDING_ROUNDS = 12


def suspects(problems: Batch, point: Point, certificate: Certificate) -> np.ndarray:
    """One coordinate for each direction whose curvature is absent or still changing."""
    model = certificate.model
    is_flat = model.is_null | (model.curvatures <= 0)
    # With these curvatures the flat directions have zero length, and do not blur the rest.
    curvatures = np.where(is_flat, np.inf, model.curvatures)
    curved = certificate._replace(model=model._replace(curvatures=curvatures))
    step = curved.model.step(curved.model.newton)
    change = np.nan_to_num(departure(problems, point, curved, step).information, posinf=0, neginf=0)
    amounts, turns = np.linalg.eigh(change + is_flat[:, None] * np.eye(step.shape[1]))
    directions = np.where(is_flat[:, None], model.directions, curved.root) @ turns
    chosen = _pivots(directions * own_scale(point)[..., None], np.abs(amounts) > tols.STEADY)

    # Failing that, the coordinate that the step would take furthest towards its bound.
    crossing = np.where(certificate.free, np.abs(step) / problems.margin(point.x), 0.0)
    i = np.flatnonzero(~chosen.any(1) & (crossing.max(1) > tols.INSIDE))
    chosen[i, crossing[i].argmax(1)] = True

    if (i := np.flatnonzero(~chosen.any(1))).size:
        chosen[i] = _least_quadratic(problems[i], take(point, i), take(certificate, i))
    return chosen & certificate.free


def _least_quadratic(problems: Batch, point: Point, certificate: Certificate) -> np.ndarray:
    """A coordinate for the direction in which the certificate's probe is least quadratic."""
    misfit = departure(problems, point, certificate, probe_step(certificate, tols.PROBE))
    amounts = np.abs(diagonal(misfit.information)) + np.abs(misfit.gradient) / tols.PROBE
    is_finite = np.isfinite(amounts).all(1)
    amounts = np.where(is_finite[:, None], amounts, 1 / certificate.model.curvatures)
    directions = certificate.root * own_scale(point)[..., None]
    worst = (amounts * directions.any(1)).argmax(1)
    return _pivots(directions, np.arange(amounts.shape[1]) == worst[:, None])


def _pivots(directions: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Coordinates that between them fix the `wanted` columns of `directions`, by pivoted QR."""
    lengths = np.linalg.norm(directions, axis=1, keepdims=True)
    left = np.where(wanted[:, None] & (lengths > 0), directions / lengths, 0.0)
    left = left[:, :, wanted.any(0)]
    chosen, rows = np.zeros(wanted.shape, bool), np.arange(len(left))
    # Among equals prefer the last, as statistical software drops the later of collinear columns.
    preference = 1 + _PREFERENCE * np.arange(wanted.shape[1]) / wanted.shape[1]
    for count in range(wanted.sum(1).max()):
        weights = np.linalg.norm(left, axis=2) * preference
        j = weights.argmax(1)
        is_needed = (count < wanted.sum(1)) & (weights[rows, j] > tols.LEAST_PIVOT)
        chosen[rows[is_needed], j[is_needed]] = True
        pivot = np.nan_to_num(left[rows, j] / np.linalg.norm(left[rows, j], axis=1, keepdims=True))
        left = left - (left @ pivot[..., None]) * pivot[:, None]
    return chosen


class _Profile(NamedTuple):
    """What the two scans of each suspect show together."""

    is_identified: np.ndarray  # it falls on both sides
    is_one_sided: np.ndarray  # it falls on one side only, and the suspect is not on a bound
    side: np.ndarray  # -1 or 1: the flat side
    ahead: Scan  # on that side
    behind: Scan


def probe_flatness(case: Case) -> None:
    rough = case.held.copy()
    _hold_until_regular(case)
    on_bound = ~case.certificate.free & ~case.problems.held & ~case.held
    # On a bound, a slope may be too slight to show that the coordinate belongs there.
    is_weak = np.abs(case.point.gradient) <= tols.WEAK_SLOPE * own_scale(case.point)
    suspected = ((case.held & ~rough) | (on_bound & is_weak)) & case.is_open[:, None]
    if not suspected.any():
        return
    down, up = (scan_profiles(case, suspected, rough, side) for side in (-1, 1))
    owner, j = np.nonzero(suspected)
    profile = _profile(case, owner, j, down, up)
    _resume_from_rises(case, owner, down, up)
    _release_identified(case, owner, j, profile.is_identified)
    _blame_flat(case, owner, j, profile)
    _recount_at_finite_points(case)


def _hold_until_regular(case: Case) -> None:
    for _ in range(_HOLDING_ROUNDS):
        if not (i := np.flatnonzero(case.is_unexplained)).size:
            return
        problems = case.problems[i].holding(case.held[i])
        more = suspects(problems, take(case.point, i), take(case.certificate, i))
        case.hold(i, case.held[i] | more)
    case.give_up(np.flatnonzero(case.is_unexplained), Cause.STALLED)


def _profile(case: Case, owner: np.ndarray, j: np.ndarray, down: Scan, up: Scan) -> _Profile:
    # A scan cannot leave the bounds, so that side neither falls nor is level.
    own = case.point.x[owner, j]
    at_lower, at_upper = own <= case.problems.lower[j], own >= case.problems.upper[j]
    flat_down, flat_up = ~down.falls & ~at_lower, ~up.falls & ~at_upper
    level_down, level_up = down.starts_level & ~at_lower, up.starts_level & ~at_upper
    is_up = flat_up | (~flat_down & level_up)
    return _Profile(
        is_identified=~(flat_down | flat_up | level_down | level_up),
        is_one_sided=(flat_down != flat_up) & ~at_lower & ~at_upper,
        side=np.where(is_up, 1, -1),
        ahead=_either(is_up, up, down),
        behind=_either(is_up, down, up),
    )


def _either(is_first: np.ndarray, first: Scan, second: Scan) -> Scan:
    return Scan(*(np.where(is_first, a.T, b.T).T for a, b in zip(first, second, strict=True)))


def _resume_from_rises(case: Case, owner: np.ndarray, down: Scan, up: Scan) -> None:
    rise = np.maximum(down.rise, up.rise)
    highest_last = np.argsort(rise)[np.sort(rise) > 0]
    higher = _either(up.rise > down.rise, up, down).last
    case.resume(owner[highest_last], higher[highest_last])


def _release_identified(
    case: Case, owner: np.ndarray, j: np.ndarray, is_identified: np.ndarray
) -> None:
    """Free suspects whose profile falls on both sides, if a closer look certifies them."""
    released = np.zeros_like(case.held)
    released[owner, j] = is_identified & case.held[owner, j] & case.is_open[owner]
    before, i = case.held.copy(), np.flatnonzero(released.any(1))
    for probe in (tols.SHORT_PROBE, tols.LONG_PROBE):
        if not i.size:
            return
        case.hold(i, before[i] & ~released[i], probe)
        i = i[~case.certificate.is_regular[i]]
    if i.size:
        case.give_up(i[case.solution.decrement[i] > 100 * tols.NOISE_LIMITED], Cause.STALLED)
        case.hold(i, before[i])
        case.blame(i, released[i], Cause.SINGULAR)


def _blame_flat(case: Case, owner: np.ndarray, j: np.ndarray, profile: _Profile) -> None:
    """Tell ridges from runs to a bound or to infinity, and name the values that take part."""
    shift, moves = _natural_shift(case, owner, profile)
    is_own = np.arange(shift.shape[1]) == case.context.layout.value_of_coordinate[j, None]
    # A ridge may end on one side, where the values that make up for the suspect meet a bound.
    is_ridge = (moves & ~is_own).any(1) & profile.behind.starts_level & ~profile.behind.is_gradual
    runs_off = profile.is_one_sided & ~is_ridge
    is_flat = ~profile.is_identified & ~runs_off
    is_flat &= ~_blame_cones(case, owner[is_flat], j[is_flat])[owner]
    moves |= is_own & ~moves.any(1, keepdims=True)
    limit = np.where(profile.side > 0, case.problems.upper[j], case.problems.lower[j])
    meets_bound = np.isfinite(limit)
    stays_finite = meets_bound[:, None] & (is_own | (np.abs(shift) < tols.UNMOVED))
    for chosen, named, cause in (
        (is_flat, moves, Cause.FLAT),
        (runs_off & meets_bound, is_own, Cause.BOUND),
        (runs_off, moves & ~stays_finite, Cause.DIVERGING),
    ):
        chosen = chosen & case.is_open[owner]
        case.verdict.blame(owner[chosen], named[chosen], cause, shift[chosen])
    np.add.at(case.verdict.redundant, owner, is_flat)
    retreat = case.verdict.retreat  # along all diverging directions: each may separate other rows
    np.add.at(retreat, owner[runs_off], (profile.behind.last - retreat[owner])[runs_off])
    np.clip(retreat, case.problems.lower, case.problems.upper, out=retreat)


def _recount_at_finite_points(case: Case) -> None:
    """At infinity, whole directions look flat that are identified anywhere short of it.

    So the directions that count as not identified are those that are flat on the way there too.
    """
    if not (i := np.flatnonzero((case.verdict.causes == Cause.DIVERGING).any(1))).size:
        return
    problems, start, counts = case.problems[i], case.start[i], []
    for share in (0.0, 1e-3, 0.03):
        point = problems.at(start + share * (case.point.x[i] - start))
        is_null = quadratic(problems, point, ~problems.held, own_scale(point)).is_null
        counts.append(np.where(np.isfinite(point.value), is_null.sum(1), case.verdict.redundant[i]))
    case.verdict.redundant[i] = np.min(counts, axis=0)


def _blame_cones(case: Case, owner: np.ndarray, j: np.ndarray) -> np.ndarray:
    """The problems whose flat suspects can all grow in proportion, but not shrink, at no loss.

    Clipped probabilities make separation such a plateau, which no one coordinate can follow.
    """
    x, is_cone = case.point.x, np.zeros_like(case.is_open)
    flat = np.zeros(x.shape)
    flat[owner, j] = x[owner, j]
    if (i := np.flatnonzero(case.is_open & ((flat != 0).sum(1) > 1))).size:
        shrunk, *grown = (x[i] + (factor - 1) * flat[i] for factor in (1e-4, 3.0, 100.0))
        top, values = case.point.value[i], case.problems[i].values
        stays_level = np.all([np.abs(values(far) - top) < tols.LEVEL for far in grown], axis=0)
        is_cone[i] = stays_level & (values(shrunk) < top - tols.FALL)
        case.blame(i[is_cone[i]], flat[is_cone], Cause.DIVERGING)
        case.verdict.retreat[is_cone] = shrunk[is_cone[i]]
    return is_cone


def _natural_shift(
    case: Case, owner: np.ndarray, profile: _Profile
) -> tuple[np.ndarray, np.ndarray]:
    """How the natural values change along the flat side, and which changes are appreciable."""
    layout, x = case.context.layout, case.point.x[owner]
    values = layout.natural(x)
    shift = layout.natural(profile.ahead.level) - values
    covariance = layout.natural_covariance(x, take(case.certificate, owner).covariance)
    least = tols.MOVES * np.sqrt(diagonal(covariance)) + tols.UNMOVED * np.abs(values)
    return np.where(shift == 0, profile.side[:, None], shift), np.abs(shift) > least
