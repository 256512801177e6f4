"""Looking for a higher maximum of one problem from other starts."""

from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from mlejax.diagnose.examine import diagnose
from mlejax.diagnose.roughness import rounding_noise
from mlejax.diagnose.scatter import scatter
from mlejax.diagnose.verdict import Cause, Context, Verdict
from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.certificate import certify, own_scale
from mlejax.solve.charts import chart
from mlejax.solve.newton import newton
from mlejax.solve.problem import Batch, Ending, Solution, put, take
from mlejax.solve.quadratic import diagonal
from mlejax.solve.steps import faint_gain, resolution

_WORK = 8e9  # for all the starts, in the objective's units of cost
_OVERHEAD = 2e5  # of one evaluation
_EVALUATIONS_PER_START = 30
_SCREEN = 6  # points at which concavity is tested
_CLIMB_STEPS = 50, 100, 300  # if the best so far is regular, another maximum, or none
_MANY_ROWS = 30  # for each parameter
_ROUNDS = (9, 24, 24, 24)  # each follows only if the one before showed signs of more maxima


class Standing(StrEnum):
    """How a peak stands to the best one, in the words that introduce it to the user."""

    BEST = ""
    FROM_START = "The start leads to a lower maximum"
    LOWER = "There is a lower maximum"
    IRREGULAR = "It is higher still on a bound or towards infinity,"


class Rival(NamedTuple):
    """Another peak, which the user should know of."""

    standing: Standing
    x: np.ndarray
    value: float


def search(
    problems: Batch, first: Verdict, start: np.ndarray, context: Context, count: int | None
) -> tuple[Verdict, list[Rival]]:
    """The best verdict, given the `first` one, from `count` more starts.

    With no `count`, the number follows from the cost, and is zero if the function looks concave.
    """
    context = replace(context, settings=replace(context.settings, observe=None))
    rng = np.random.default_rng(context.seed)
    draw = partial(scatter, problems, start=start, layout=context.layout, rng=rng)
    budget = count or _automatic_budget(problems, first, context, partial(draw, first))
    if not budget:
        return first, []
    if first.worst[0] != Cause.NONE and not _is_above_noise(problems, first.point)[0]:
        # Its value is rounding error, and the other starts must not be compared with it.
        first = first._replace(point=first.point._replace(value=problems.values(start)))
    best, peaks = first, _peak(Standing.FROM_START, first, Cause.NONE)
    for wanted in _ROUNDS if count is None else (count,):
        if (wanted := min(wanted, budget)) < 1:
            break
        budget -= wanted
        solutions = _climb(problems, best, start, draw(best, count=wanted), context)
        before, known = best, len(_distinct(peaks))
        best = _best_of(problems, best, start, solutions, context, peaks)
        is_new = best is not before or len(_distinct(peaks)) > known
        is_promising = is_new or (wanted == _ROUNDS[0] and _looks_multimodal(solutions, best))
        if best.is_maximum[0] and not is_promising:
            break
    return best, _rivals(best, peaks)


def _automatic_budget(
    problems: Batch, first: Verdict, context: Context, draw: Callable[..., np.ndarray]
) -> int:
    """How many more starts are worth their cost."""
    is_maximum, cost, size = first.is_maximum[0], problems.objective.cost, problems.held.shape[1]
    budget = int(_WORK / (_EVALUATIONS_PER_START * (cost + _OVERHEAD + 30 * size**3)))
    budget *= 1 if is_maximum else 4
    is_final = first.worst[0] == Cause.RUNAWAY or (context.is_capped and not is_maximum)
    if budget < 3 or is_final or problems.held.all():
        return 0
    may_be_concave = is_maximum and first.worst[0] != Cause.BOUND
    if may_be_concave and _looks_concave(problems, first.point, draw(count=_SCREEN)):
        return 0
    return budget


def _looks_multimodal(solutions: Solution, best: Verdict) -> bool:
    """Whether several climbs ended somewhere other than at `best`."""
    is_elsewhere = np.abs(solutions.point.value - best.point.value) > tols.TIE
    has_climbed = ~np.isin(solutions.ending, (Ending.KNOWN, Ending.NOT_FINITE))
    return bool((is_elsewhere & has_climbed).sum() > 1)


def settle(
    problems: Batch, first: Verdict, start: np.ndarray, context: Context, rivals: list[Rival]
) -> tuple[Verdict, list[Rival]]:
    """The best on all rows of `first` and the `rivals` that a sample of them showed."""
    context = replace(context, settings=replace(context.settings, observe=None))
    x = np.array([rival.x for rival in sorted(rivals, key=lambda rival: -rival.value)[:3]])
    peaks = _peak(Standing.LOWER, first, Cause.NONE)
    solutions = _climb(problems, first, start, x, context)
    best = _best_of(problems, first, start, solutions, context, peaks)
    return best, _rivals(best, peaks)


def _looks_concave(problems: Batch, best: Point, x: np.ndarray) -> bool:
    """Whether the curvature and tangent plane at every one of `x` fit a concave function."""
    point = problems[np.zeros(len(x), int)].at(x)
    point = take(point, np.isfinite(point.value))
    if len(point.x) < 2:
        return False
    unit = ~problems.held / own_scale(point)
    scaled = point.information * unit[:, None] * unit[:, :, None]
    scaled += tols.CONCAVE_JITTER * np.eye(x.shape[1])
    slack = tols.CONCAVE_SLACK * (1 + np.abs(point.value))
    plane = point.value + (point.gradient * (best.x - point.x)).sum(1)
    if (plane >= best.value - slack).all() and _are_definite(scaled):
        return True
    is_below = (point.value < best.value + slack).all()
    return bool(is_below) and _is_concave_by_parts(problems, point, scaled)


def _is_concave_by_parts(problems: Batch, point: Point, scaled: np.ndarray) -> bool:
    """A regression with a scale is not concave, but is in its coefficients and in its log scale.

    A distribution with a shape and a scale is concave in the log of each.
    """
    path = chart(point.x, problems.lower, problems.upper, ~problems.held)
    is_scale = path.is_curved.any(0)
    others = np.flatnonzero(~is_scale & ~problems.held[0])
    if is_scale.sum() != (1 if others.size else 2):
        return False
    pull = point.gradient * path.bend
    is_fine = diagonal(point.information) * path.rate >= pull
    # A dispersion levels off towards zero. With many rows, it is enough that it rises from there.
    has_many_rows = problems.objective.rows >= _MANY_ROWS * is_scale.size
    is_fine |= (pull > 0) & has_many_rows & (others.size > 0)
    return bool(is_fine[:, is_scale].all()) and _are_definite(scaled[:, others[:, None], others])


def _are_definite(matrices: np.ndarray) -> bool:
    try:
        np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return False
    return True


def _climb(
    problems: Batch, best: Verdict, start: np.ndarray, x: np.ndarray, context: Context
) -> Solution:
    many = problems[np.zeros(len(x), int)]
    points = many.at(x)
    anchor = best.point.x if best.is_maximum[0] else start
    for _ in range(4):  # bring starts outside the support back towards a point inside it
        if (i := np.flatnonzero(points.value == -np.inf)).size:
            put(points, i, many[i].at(0.3 * points.x[i] + 0.7 * anchor))
    is_regular = best.worst[0] == Cause.NONE
    steps = _CLIMB_STEPS[0 if is_regular else 1 if best.is_maximum[0] else 2]
    settings = replace(context.settings, max_iter=min(context.settings.max_iter, steps))
    return newton(many, points, settings, known=best.point if is_regular else None)


def _best_of(
    problems: Batch,
    best: Verdict,
    start: np.ndarray,
    solutions: Solution,
    context: Context,
    peaks: list[Rival],
) -> Verdict:
    """The best of `best` and `solutions`. The other maxima are added to `peaks`."""
    usable = np.flatnonzero(solutions.ending < Ending.RUNAWAY)
    if not usable.size:
        return best
    solutions = take(solutions, usable[np.argsort(-solutions.point.value[usable])])
    point, many = solutions.point, problems[np.zeros(len(usable), int)]
    certificate = certify(many, point, context.settings.tol)
    is_regular = certificate.is_regular & (certificate.free | many.held).all(1)
    is_regular[is_regular] = _is_above_noise(many[is_regular], take(point, is_regular))
    for i in np.flatnonzero(is_regular):
        peaks.append(Rival(Standing.LOWER, point.x[i], point.value[i]))
    for k in _candidates(best, start, solutions, is_regular):
        other = diagnose(problems, take(solutions, [k]), start, context)
        if _is_above_noise(problems, other.point)[0]:
            peaks.extend(_peak(Standing.IRREGULAR, other, Cause.BOUND, Cause.DIVERGING))
            best = other if _is_better(other, best, start) else best
    return best


def _candidates(
    best: Verdict, start: np.ndarray, solutions: Solution, is_regular: np.ndarray
) -> list[int]:
    """The solutions worth a diagnosis: the highest regular one, and up to two above it."""
    point = solutions.point
    top = point.value[is_regular].max(initial=-np.inf)
    bar = best.point.value[0] if best.worst[0] < Cause.POLE else -np.inf
    chosen = []
    if is_regular.any() and top > bar - tols.TIE:
        tied = np.flatnonzero(is_regular & (point.value > top - tols.TIE))
        chosen.append(tied[_relative_distance(point.x[tied], start).argmin()])
    is_higher = ~is_regular & (point.value > max(top, bar) + 10 * tols.TIE)
    is_higher &= (solutions.decrement < tols.NEARLY_STATIONARY) | (best.worst[0] != Cause.NONE)
    return [*chosen, *np.flatnonzero(is_higher)[:2]]


def _is_above_noise(problems: Batch, point: Point) -> np.ndarray:
    """Whether the values are more than rounding, which far out can mimic a very high peak."""
    i, j = np.nonzero(~problems.held)
    if not i.size:
        return np.ones(len(point.x), bool)
    noise = rounding_noise(problems[i], take(point, i), np.eye(point.x.shape[1], dtype=bool)[j])
    blur = np.minimum(resolution(point, ~problems.held), tols.MOST_BLUR)
    allowed = faint_gain(point) + tols.CLEAR_OF_NOISE * np.sqrt(blur)
    return np.bincount(i, noise > allowed[i], len(point.x)) == 0


def _is_better(other: Verdict, best: Verdict, start: np.ndarray) -> bool:
    """Only regular maxima compete with a regular one: a mixture's higher spike is no answer."""
    gain = other.point.value[0] - best.point.value[0]
    is_regular, was_regular = other.worst[0] == Cause.NONE, best.worst[0] == Cause.NONE
    if best.worst[0] >= Cause.POLE or other.worst[0] >= Cause.POLE:
        return bool(is_regular)
    if was_regular and not is_regular:
        return False
    if abs(gain) > tols.TIE or not is_regular:
        return bool(gain > tols.TIE)
    if not was_regular:
        return not best.is_maximum[0] or bool(gain > tols.REGULAR_TIE)
    new, old = (_relative_distance(verdict.point.x, start) for verdict in (other, best))
    return bool(new < old - tols.NEARER)


def _relative_distance(x: np.ndarray, start: np.ndarray) -> np.ndarray:
    return (((x - start) / (np.abs(x) + np.abs(start) + tols.TINY)) ** 2).sum(1)


def _peak(standing: Standing, verdict: Verdict, *causes: Cause) -> list[Rival]:
    found = Rival(standing, verdict.point.x[0], verdict.point.value[0])
    return [found] if verdict.worst[0] in causes else []


def _distinct(peaks: list[Rival]) -> list[Rival]:
    """Maxima of equal height are usually one maximum with its labels swapped."""
    return [
        a for i, a in enumerate(peaks) if all(abs(a.value - b.value) > tols.TIE for b in peaks[:i])
    ]


def _rivals(best: Verdict, peaks: list[Rival]) -> list[Rival]:
    if best.worst[0] != Cause.NONE:
        return []
    height = best.point.value[0]

    def matters(peak: Rival) -> bool:
        if peak.standing is Standing.IRREGULAR:
            return peak.value > height
        return peak.standing is Standing.FROM_START or peak.value > height - tols.WORTH_MENTIONING

    own = Rival(Standing.BEST, best.point.x[0], height)
    return list(filter(matters, _distinct([own, *peaks])[1:]))
