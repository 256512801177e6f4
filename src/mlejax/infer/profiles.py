"""Profile likelihoods of parameters and derived quantities: their limits, and their grids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlejax.diagnose.verdict import Cause, Context, Verdict
from mlejax.fitting.estimates import Errors, Estimates
from mlejax.fitting.leader import decided_once
from mlejax.fitting.task import Task
from mlejax.infer.delta import Curve, natural_curve, working_covariance
from mlejax.infer.limits import Searches, bracketed_limits, joint_limits
from mlejax.infer.pinning import Pins, pinned
from mlejax.objective.threads import serial_blas
from mlejax.parameters.layout import Layout
from mlejax.parameters.transforms import Interval
from mlejax.solve.problem import Batch, take

_HESSIAN_VALUES = 2**20  # in the searches that run at once


@dataclass(frozen=True, eq=False)
class Targets:
    """The quantities to profile, the same for every dataset."""

    index: np.ndarray  # of coordinates, or of elements of `curve`
    curve: Curve | None
    ends: np.ndarray  # (2, quantities): their ranges
    elements: np.ndarray | None = None  # which natural values they are, if they are any


class Intervals(NamedTuple):
    limits: np.ndarray  # (datasets, quantities, 2)
    best: np.ndarray  # for each dataset, the highest point that was met
    best_value: np.ndarray


def natural_targets(layout: Layout, elements: np.ndarray) -> Targets:
    """Natural values as targets. If all are coordinates too, they can simply be held."""
    ends, coordinates = layout.limits[:, elements], layout.own_coordinates[elements]
    if (coordinates >= 0).all():
        return Targets(coordinates, None, ends, elements)
    return Targets(elements, natural_curve(layout), ends, elements)


def intervals(task: Task, estimates: Estimates, targets: Targets, z: float) -> Intervals:
    """Where twice the fall of each profile is z squared. NaN for a dataset with no maximum.

    If rows depend on each other, that is multiplied by the quantity's design effect: its variance
    by the sandwich over its variance by the information. Without a sandwich the limits are NaN.
    """
    verdict = estimates.details()[0]
    point, count = verdict.point, len(targets.index)
    found = Intervals(np.full((len(point.x), count, 2), np.nan), point.x.copy(), point.value.copy())
    step = max(2, _HESSIAN_VALUES // point.x.shape[1] ** 2)

    def search_all(problems: Batch) -> Intervals:
        chosen = np.flatnonzero(verdict.is_maximum[problems.datasets])
        for first in range(0, total := len(chosen) * count * 2, step):
            numbers = np.arange(first, min(first + step, total))
            problem, quantity, side = np.unravel_index(numbers, (len(chosen), count, 2))
            own = problems[chosen[problem]]
            with np.errstate(all="ignore"), serial_blas:
                _search(own, task.context, estimates, targets, quantity, side, z, found)
        return found

    for problems in task.batches:
        found = decided_once(problems, search_all)
    return found


def _search(
    problems: Batch,
    context: Context,
    estimates: Estimates,
    targets: Targets,
    quantity: np.ndarray,
    side: np.ndarray,
    z: float,
    found: Intervals,
) -> None:
    own = take(estimates.details()[0], problems.datasets)
    index, sign = targets.index[quantity], 2.0 * side - 1
    estimate, scale, is_fixed = _measured(problems, own, targets.curve, index)
    pins = Pins(problems, context, index[:, None], scale[:, None], targets.curve)
    effects = _design_effects(estimates, problems.datasets, targets.curve, index)
    end, cut = targets.ends[side, quantity], z * np.sqrt(effects)
    searches = Searches(own.point.x, own.point.value, estimate, sign, end, cut)
    limit = np.where(is_fixed | (estimate == searches.end), estimate, np.nan)
    if targets.elements is not None:
        at = np.arange(len(index)), targets.elements[quantity]
        runs_off = (own.causes[at] == Cause.DIVERGING) & (own.signs[at] == sign)
        limit = np.where(runs_off, searches.end, limit)
    if targets.curve is None and (i := np.flatnonzero(np.isnan(limit) & (own.worst == 0))).size:
        limit[i] = joint_limits(pins[i], take(searches, i), own.covariance[i])
    if (i := np.flatnonzero(np.isnan(limit) & np.isfinite(estimate + cut))).size:
        limit[i], best, value = bracketed_limits(pins[i], take(searches, i))
        for k in np.flatnonzero(value > searches.top[i]):
            if value[k] > found.best_value[dataset := problems.datasets[i[k]]]:
                found.best[dataset], found.best_value[dataset] = best[k], value[k]
    found.limits[problems.datasets, quantity, side] = limit


def _design_effects(
    estimates: Estimates, datasets: np.ndarray, curve: Curve | None, index: np.ndarray
) -> np.ndarray:
    if estimates.errors_kind != Errors.DEPENDENT:
        return np.ones(len(index))
    x, model = (own[datasets] for own in (estimates.x, estimates.details()[0].covariance))
    slopes = np.eye(x.shape[1])[index] if curve is None else curve(x, index)[1]
    sandwich, is_blank = (own[datasets] for own in working_covariance(estimates))
    robust, plain = (np.einsum("bi,bij,bj->b", slopes, own, slopes) for own in (sandwich, model))
    return np.where(((slopes != 0) & is_blank).any(1) | (robust <= 0), np.nan, robust / plain)


def _measured(
    problems: Batch, verdict: Verdict, curve: Curve | None, index: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each quantity's estimate, about a standard error of it, and whether it cannot move."""
    x = verdict.point.x
    if curve is None:
        estimate, slopes = x[np.arange(len(x)), index], np.eye(x.shape[1])[index]
        is_moved = slopes != 0
    else:
        estimate, slopes, _ = curve(x, index)
        # A slope may vanish at the estimate alone, so look at a point beside it too.
        room_above, room_below = problems.upper - x, x - problems.lower
        step = 0.37 * np.fmin(1 + np.abs(x), np.maximum(room_above, room_below))
        step = np.where(room_above >= room_below, step, -step) * ~problems.held
        beside = curve(x + step, index)[1]
        is_moved = (slopes != 0) | (beside != 0)
    slopes = np.where(problems.held, 0.0, slopes)
    variance = (slopes[:, None] @ verdict.covariance @ slopes[..., None])[:, 0, 0]
    # A coordinate with no error gets the distance over which its slope alone would matter.
    rough = np.fmin(1 / np.abs(verdict.point.gradient), np.where(x == 0, 1.0, np.abs(x) / 4))
    has_error = np.einsum("bii->bi", verdict.covariance) > 0
    scale = np.sqrt(variance + ((slopes * rough * ~has_error) ** 2).sum(1))
    fallback = np.maximum(np.abs(estimate) / 4, 1e-3)
    scale = np.where((scale > 0) & np.isfinite(scale), scale, fallback)
    return estimate, scale, ~(is_moved & ~problems.held).any(1)


def on_grid(
    problems: Batch,
    context: Context,
    verdict: Verdict,
    targets: Targets,
    axes: Sequence[np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """The profile of one dataset on the product of ascending `axes`, and the points behind it.

    Cells are solved in rings around the estimate, each from its neighbour in the ring before.
    """
    shape, ways = tuple(map(len, axes)), np.zeros(len(axes), int)
    repeated = problems[ways], take(verdict, ways)
    estimate, scale, _ = _measured(*repeated, targets.curve, targets.index)
    cells = np.indices(shape).reshape(len(shape), -1).T
    at = np.stack([axis[cell] for axis, cell in zip(axes, cells.T, strict=True)], axis=1)
    offsets = cells - [np.abs(axis - e).argmin() for axis, e in zip(axes, estimate, strict=True)]
    rings = np.abs(offsets).max(1)
    parents = np.ravel_multi_index(tuple((cells - np.sign(offsets)).T), shape)
    x, slope = np.repeat(verdict.point.x, len(at), axis=0), np.zeros(at.shape)
    values = np.full(len(at), -np.inf)
    is_valid = ((targets.ends[0] <= at) & (at <= targets.ends[1])).all(1)
    for ring in range(rings.max() + 1):
        x[rings == ring], slope[rings == ring] = (a[parents[rings == ring]] for a in (x, slope))
        if (i := np.flatnonzero((rings == ring) & is_valid)).size:
            index, scales = (np.tile(row, (len(i), 1)) for row in (targets.index, scale))
            pins = Pins(problems[0 * i], context, index, scales, targets.curve)
            point = pinned(pins, x[i], at[i], slope[i])
            values[i] = np.where(point.is_solved, point.value, np.nan)
            good = np.isfinite(point.value)
            x[i[good]], slope[i[good]] = point.x[good], point.slope[good]
    return values.reshape(shape), x


def sliced(
    problems: Batch, layout: Layout, x: np.ndarray, elements: np.ndarray, axes: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The likelihood on the product of `axes` with all other natural values as they are at `x`."""
    mesh = np.meshgrid(*axes, indexing="ij")
    natural, points = (np.repeat(a[None], mesh[0].size, axis=0) for a in (layout.natural(x), x))
    for leaf in layout.leaves.values():
        own, size = natural[:, leaf.elements], leaf.start.size
        is_matrix = leaf.start.ndim == 2 and not isinstance(leaf.transform, Interval)
        mirror = np.arange(size).reshape(leaf.start.shape).T.ravel() if is_matrix else range(size)
        for at, values in zip(elements - leaf.elements.start, mesh, strict=True):
            if 0 <= at < size:
                own[:, at] = own[:, mirror[at]] = values.ravel()
                points[:, leaf.coordinates] = leaf.transform.working(own)
    step = max(1, _HESSIAN_VALUES // len(x) ** 2)
    batches = (points[first : first + step] for first in range(0, len(points), step))
    values = np.concatenate([problems[np.zeros(len(b), int)].values(b) for b in batches])
    return values.reshape(mesh[0].shape), points
