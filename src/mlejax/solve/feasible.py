"""Moving off a start where the log-likelihood or its derivatives are not finite."""

from collections.abc import Iterator

import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.objective.interface import Point
from mlejax.solve.charts import chart, just_inside, moved
from mlejax.solve.problem import Batch, put

_WORK = 3e9  # in the objective's units of cost
_EVALUATIONS = 24, 700  # the fewest and the most, whatever the cost
_MOST_COORDINATES = 12  # that are also moved one at a time


def finite_start(problems: Batch, x: np.ndarray, kind: Kind, rng: np.random.Generator) -> Point:
    """The objective at `x`, or at a nearby finite point. The value is -inf where none is found."""
    point = problems.at(x.copy(), kind)
    budget = np.clip(_WORK / problems.objective.cost, *_EVALUATIONS)
    for scales, shifts in _moves(x.shape[1], rng):
        i = np.flatnonzero(point.value == -np.inf)
        if not i.size or budget <= 0:
            break
        budget -= len(scales)
        trials = _displaced(problems[i], x[i], scales, shifts)
        repeated = problems[np.repeat(i, len(scales))]
        values = repeated.values(trials.reshape(-1, x.shape[1])).reshape(len(i), -1)
        if (found := values.max(1) > -np.inf).any():
            best = trials[np.arange(len(i)), values.argmax(1)]
            put(point, i[found], problems[i[found]].at(best[found], kind))
    return point


def _moves(size: int, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Groups of (log scale, shift) for all coordinates, the gentlest first."""
    alone = np.eye(size)[:_MOST_COORDINATES] if size <= 1000 else np.zeros((0, size))
    patterns = np.concatenate([np.ones((1, size)), alone])
    either_way = np.concatenate([patterns, -patterns])
    yield 0 * either_way, 0.1 * either_way
    shrinking = -np.log(10.0) * np.arange(1, 13)[:, None] * np.ones(size)
    yield shrinking, 0 * shrinking
    for magnitude in (1.0, 1e1, 1e2, 1e3, 1e-3, 1e5, 1e-6, 1e7, 1e10, 1e-10, 1e13):
        scattered = rng.standard_normal((8, size)) * (rng.random((8, size)) < 0.6)
        shifts = magnitude * np.concatenate([either_way, scattered])
        yield 0 * shifts, shifts
        if magnitude > 1:
            yield np.log(magnitude) * either_way, 0 * either_way


def _displaced(
    problems: Batch, x: np.ndarray, scales: np.ndarray, shifts: np.ndarray
) -> np.ndarray:
    x, lower, upper = x[:, None], problems.lower, problems.upper
    inside = just_inside(x, lower, upper)
    path = chart(inside, lower, upper, True)
    curved = moved(inside, path, scales + np.sign(shifts) * np.log1p(np.abs(shifts)))
    straight = x * np.exp(scales) + shifts * np.maximum(np.abs(x), 1.0)
    return np.where(problems.held[:, None], x, np.where(path.is_curved, curved, straight))
