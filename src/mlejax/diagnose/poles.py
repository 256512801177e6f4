"""Recognising a likelihood that rises without limit, but only as fast as a logarithm."""

import numpy as np

from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.problem import Batch, take
from mlejax.solve.quadratic import diagonal
from mlejax.solve.steps import resolution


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
