"""Looking for a higher maximum from other starts."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlejax.diagnose.examine import diagnose
from mlejax.diagnose.verdict import Cause, Context, Verdict
from mlejax.evaluate.objective import Point
from mlejax.solve.certificate import certify, own_scale
from mlejax.solve.charts import chart, moved
from mlejax.solve.newton import newton
from mlejax.solve.problem import Ending, Problems, Solution, put, take
from mlejax.solve.quadratic import diagonal

_TIE = 1e-6
_WORTH_MENTIONING = 20.0  # a maximum further below the best than this is not a rival
_WORK = 4e9
_OVERHEAD = 2e5  # of one evaluation, in the objective's units of cost
_EVALUATIONS_PER_START = 30
_SCREEN = 6


class Rival(NamedTuple):
    """Another peak, which the user should know of."""

    description: str
    x: np.ndarray
    value: float


def affordable_starts(cost: float, size: int, has_failed: bool) -> int:
    wanted = 32 if has_failed else 12
    affordable = _WORK / (_EVALUATIONS_PER_START * (cost + _OVERHEAD + 30 * size**3))
    return int(min(wanted, affordable * (4 if has_failed else 1)))


def search(
    problems: Problems,
    first: Verdict,
    start: np.ndarray,
    context: Context,
    count: int | None,
    rows: float,
) -> tuple[Verdict, list[Rival]]:
    """The best verdict for a single problem, given the `first` one, from `count` more starts.

    With no `count`, the number follows from the cost, and is zero if the function looks concave.
    """
    rng = np.random.default_rng(context.seed)
    context = replace(context, settings=replace(context.settings, observe=None))
    is_regular = first.worst[0] == Cause.NONE
    if count is None:
        count = affordable_starts(problems.objective.cost, start.shape[1], not is_regular)
        is_final = first.worst[0] == Cause.RUNAWAY or (
            context.is_capped and not first.is_maximum[0]
        )
        if count < 2 or is_final:
            return first, []
        screen = _scatter(problems, first, start, rows, _SCREEN, rng)
        if first.is_maximum[0] and _looks_concave(problems, first.point, screen):
            return first, []
    if count < 1:
        return first, []
    solutions = _climb(
        problems, first, start, _scatter(problems, first, start, rows, count, rng), context
    )
    return _choose(problems, first, start, solutions, context)


def _scatter(
    problems: Problems,
    first: Verdict,
    start: np.ndarray,
    rows: float,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Points around the estimate at the scale of one observation's information, and wider."""
    size = start.shape[1]
    is_regular = first.worst[0] == Cause.NONE
    number = np.arange(count)[:, None]
    from_start = (number % 3 == 2) if is_regular else (number % 4 != 3) | (not first.is_maximum[0])
    centre = np.where(from_start, start, first.point.x)
    path = chart(centre, problems.lower, problems.upper, True)
    draws = rng.standard_normal((count, size))
    draws[1::2] = -draws[: count - count % 2 : 2]
    relative = np.where(path.is_curved, 1.0, np.where(centre != 0, np.abs(centre), 1.0))
    step = draws * relative * rng.choice([0.2, 0.5, 1.0, 2.0], (count, 1))
    if is_regular:
        deviation = np.sqrt(diagonal(first.covariance))
        unit = np.where(deviation > 0, deviation, 1.0)
        values, axes = np.linalg.eigh(first.covariance[0] / unit / unit.T)
        shaped = (draws * np.sqrt(np.abs(values))) @ axes.T * unit / path.rate
        shaped *= np.sqrt(rows) * np.array([1.0, 3.0, 8.0, 0.5])[number // 2 % 4]
        step = np.where(from_start, step, shaped)
    step = np.where(path.is_curved, np.clip(step, -2.5, 2.5), step)
    return np.where(problems.held, start, moved(centre, path, step))


def _looks_concave(problems: Problems, best: Point, x: np.ndarray) -> bool:
    """Whether the curvature and tangent plane at every one of `x` fit a concave function."""
    point = problems[np.zeros(len(x), int)].at(x)
    point = take(point, np.isfinite(point.value))
    if len(point.x) < 2:
        return False
    plane = point.value + (point.gradient * (best.x - point.x)).sum(1)
    unit = ~problems.held / own_scale(point)
    least = np.linalg.eigvalsh(point.information * unit[:, None] * unit[:, :, None])[:, 0]
    return bool(
        (plane >= best.value - 1e-6 * (1 + np.abs(point.value))).all() and (least > -1e-7).all()
    )


def _climb(
    problems: Problems, first: Verdict, start: np.ndarray, x: np.ndarray, context: Context
) -> Solution:
    many = problems[np.zeros(len(x), int)]
    points = many.at(x)
    anchor = first.point.x if first.is_maximum[0] else start
    for _ in range(4):  # bring starts outside the support back towards a point inside it
        if (i := np.flatnonzero(points.value == -np.inf)).size:
            put(points, i, many[i].at(0.3 * points.x[i] + 0.7 * anchor))
    is_regular = first.worst[0] == Cause.NONE
    settings = replace(
        context.settings, max_iter=min(context.settings.max_iter, 60 if is_regular else 300)
    )
    return newton(many, points, settings, known=first.point if is_regular else None)


def _choose(
    problems: Problems, first: Verdict, start: np.ndarray, solutions: Solution, context: Context
) -> tuple[Verdict, list[Rival]]:
    """Only regular maxima compete with each other: a mixture's spike is higher, and is no answer."""
    usable = np.isin(solutions.ending, (Ending.STATIONARY, Ending.STALLED, Ending.EXHAUSTED))
    solutions = take(solutions, np.flatnonzero(usable)[np.argsort(-solutions.point.value[usable])])
    many = problems[np.zeros(len(solutions.ending), int)]
    is_regular = np.zeros(0, bool)
    if usable.any():
        certificate = certify(many, solutions.point, context.settings.tol)
        is_regular = certificate.is_regular & (certificate.free | many.held).all(1)
    regular = take(solutions.point, is_regular)
    top = regular.value.max(initial=-np.inf)
    bar = first.point.value[0] if first.worst[0] < Cause.POLE else -np.inf
    candidates = []
    if top > bar - _TIE:
        tied = np.flatnonzero(is_regular & (solutions.point.value > top - _TIE))
        candidates.append(tied[_remoteness(solutions.point.x[tied], start).argmin()])
    is_higher = ~is_regular & (solutions.point.value > max(top, bar) + 1e-3)
    is_higher &= (solutions.decrement < 1e-3) | (first.worst[0] != Cause.NONE)
    candidates.extend(np.flatnonzero(is_higher)[:2])
    verdicts = [diagnose(problems, take(solutions, [i]), start, context) for i in candidates]
    best = first
    for other in verdicts:
        best = other if _is_better(other, best, start) else best
    return best, _rivals(first, best, verdicts, regular)


def _rivals(first: Verdict, best: Verdict, others: list[Verdict], regular: Point) -> list[Rival]:
    height = best.point.value[0]
    if best.worst[0] != Cause.NONE:
        return []
    found = []
    if first.worst[0] in (Cause.NONE, Cause.POLE):
        what = "a lower maximum" if first.worst[0] == Cause.NONE else "a degenerate spike"
        found.append(Rival(f"The start leads to {what}", first.point.x[0], first.point.value[0]))
    for other in others:
        if other.worst[0] in (Cause.BOUND, Cause.DIVERGING) and other.point.value[0] > height:
            what = "It is higher on a bound or towards infinity,"
            found.append(Rival(what, other.point.x[0], other.point.value[0]))
    for x, value in zip(regular.x, regular.value, strict=True):
        if value > height - _WORTH_MENTIONING:
            found.append(Rival("There is a lower maximum", x, value))
    # Maxima of equal height are usually one maximum with its labels swapped.
    heights = [height, *(rival.value for rival in found)]
    return [
        r for i, r in enumerate(found) if min(abs(r.value - h) for h in heights[: i + 1]) > 1e-4
    ]


def _remoteness(x: np.ndarray, start: np.ndarray) -> np.ndarray:
    return (((x - start) / (np.abs(x) + np.abs(start) + 1e-300)) ** 2).sum(1)


def _is_better(other: Verdict, best: Verdict, start: np.ndarray) -> bool:
    gain = other.point.value[0] - best.point.value[0]
    is_regular, was_regular = other.worst[0] == Cause.NONE, best.worst[0] == Cause.NONE
    if best.worst[0] >= Cause.POLE or (was_regular and not is_regular):
        return bool(is_regular)
    if other.worst[0] >= Cause.POLE:
        return False
    if abs(gain) > _TIE or not is_regular:
        return bool(gain > _TIE)
    return not was_regular or bool(
        _remoteness(other.point.x, start) < _remoteness(best.point.x, start) - 1e-3
    )
