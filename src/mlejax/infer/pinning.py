"""Maximising with some quantities pinned at chosen values: the points of a profile."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlejax.compile.derivatives import Basis, Kind
from mlejax.diagnose.examine import diagnose
from mlejax.diagnose.verdict import Context
from mlejax.infer.delta import Curve
from mlejax.objective.interface import Objective, Point
from mlejax.solve.feasible import finite_start
from mlejax.solve.newton import newton
from mlejax.solve.problem import Batch, Ending, put, take

_STIFFNESS = 300.0  # of a tie, over the curvature that its scale suggests
_ROUNDS = 30
_MISS = 1e-6  # in scales; the value is then corrected to first order
_MOST_STEPS = 100


@dataclass(frozen=True, eq=False)
class Pins:
    """A batch of problems, each with its own quantities to pin."""

    problems: Batch
    context: Context
    index: np.ndarray  # (problems, pins): coordinates, or elements of `curve`
    scale: np.ndarray  # (problems, pins): about a standard error of each
    curve: Curve | None = None

    def __getitem__(self, i: np.ndarray) -> "Pins":
        return replace(self, problems=self.problems[i], index=self.index[i], scale=self.scale[i])


class Pinned(NamedTuple):
    x: np.ndarray
    value: np.ndarray  # -inf where no valid point has those values
    slope: np.ndarray  # (problems, pins): of the profile
    is_solved: np.ndarray


def pinned(pins: Pins, x: np.ndarray, at: np.ndarray, slope: np.ndarray) -> Pinned:
    """The maxima with the quantities `at` these values, from a nearby `x` and its `slope`."""
    if pins.curve is not None:
        return _tied(pins, pins.curve, x, at, slope)
    each, x, held = np.arange(len(x))[:, None], x.copy(), np.zeros(x.shape, bool)
    x[each, pins.index], held[each, pins.index] = at, True
    point, is_solved = _climbed(pins.problems.holding(held), x, pins.context)
    return Pinned(point.x, point.value, point.gradient[each, pins.index], is_solved)


def _climbed(problems: Batch, x: np.ndarray, context: Context) -> tuple[Point, np.ndarray]:
    settings = replace(context.settings, observe=None, polish=False, max_iter=_MOST_STEPS)
    start = finite_start(problems, x, Kind.HESSIAN, np.random.default_rng(context.seed))
    solution = newton(problems, start, settings)
    point, ending = solution.point, solution.ending
    is_solved = np.isin(ending, (Ending.STATIONARY, Ending.NOT_FINITE))
    is_solved |= solution.decrement < 1e-7
    # At a kink or an edge Newton's steps stall, and the diagnosis has ways to go on.
    if (i := np.flatnonzero(~is_solved)).size:
        context = replace(context, settings=settings, is_capped=False)
        verdict = diagnose(problems[i], take(solution, i), start.x[i], context)
        put(point, i, verdict.point)
        is_solved[i] = verdict.is_maximum
    return point, is_solved


class _Tied(Objective):
    """The likelihood less a steep parabola in each quantity. Its datasets number the problems."""

    can_refine = False

    def __init__(self, pins: Pins, curve: Curve, centre: np.ndarray, stiffness: np.ndarray) -> None:
        self.pins, self.curve, self.centre, self.stiffness = pins, curve, centre, stiffness
        self.inner = pins.problems.objective
        self.cost, self.rows = self.inner.cost, self.inner.rows

    def sums(
        self, kind: Kind, x: np.ndarray, datasets: np.ndarray, basis: Basis, absorb_zeros: bool
    ) -> np.ndarray:
        _, value, gradient, information = self.pins.problems[datasets].at(x)
        own = self.pins.index[datasets].T, self.centre[datasets].T, self.stiffness[datasets].T
        for index, centre, stiffness in zip(*own, strict=True):
            level, slopes, bends = self.curve(x, index)
            pull = stiffness * (level - centre)
            value = value - pull * (level - centre) / 2
            gradient = gradient - pull[:, None] * slopes
            information = information + pull[:, None, None] * bends
            information += stiffness[:, None, None] * slopes[:, None] * slopes[:, :, None]
        if basis is not None:
            gradient = (gradient[:, None] @ basis)[:, 0]
            information = basis.swapaxes(1, 2) @ information @ basis
        return np.column_stack([value, gradient, -information.reshape(len(x), -1)])

    def term_blocks(self, x: np.ndarray, dataset: int = 0) -> Iterator[np.ndarray]:
        return self.inner.term_blocks(x, self.pins.problems.datasets[dataset])


def _tied(pins: Pins, curve: Curve, x: np.ndarray, at: np.ndarray, slope: np.ndarray) -> Pinned:
    """The method of multipliers: each parabola is shifted until its quantity lands on target."""
    count = len(x)
    found = Pinned(x.copy(), np.full(count, -np.inf), np.nan_to_num(slope), np.ones(count, bool))
    distance = np.abs(np.stack([curve(x, index)[0] for index in pins.index.T], axis=1) - at)
    scale = np.fmax(pins.scale, distance / 10)
    stiffness, centre = _STIFFNESS / scale**2, at.copy()
    objective = _Tied(pins, curve, centre, stiffness)
    problems = replace(pins.problems, objective=objective, datasets=np.arange(count))
    i, previous = np.arange(count), np.full(count, np.inf)
    for _ in range(_ROUNDS):
        centre[i] = at[i] - found.slope[i] / stiffness[i]
        point, found.is_solved[i] = _climbed(problems[i], found.x[i], pins.context)
        level = np.stack([curve(point.x, index)[0] for index in pins.index[i].T], axis=1)
        pull = stiffness[i] * (level - centre[i])
        height = point.value + (pull * ((level - centre[i]) / 2 + at[i] - level)).sum(1)
        found.x[i], found.slope[i] = point.x, pull
        miss = np.abs((level - at[i]) / scale[i]).max(1)
        is_met = (miss < _MISS) & (np.abs(pull * (level - at[i])).sum(1) < 1e-4)
        found.value[i[is_met]] = height[is_met]
        stiffness[i[miss > 0.1 * previous[i]]] *= 30
        previous[i] = miss
        # A target that no stiffness reaches is outside the quantity's range.
        is_reachable = (stiffness[i] * scale[i] ** 2).max(1) < 1e14
        if not (i := i[~is_met & is_reachable & np.isfinite(point.value)]).size:
            break
    found.is_solved[found.value == -np.inf] = True
    return found
