"""Maximising without derivatives, at kinks, steps and the edge of the support.

This is the covariance matrix adaptation evolution strategy with its usual constants,
run on a batch of problems.
"""

from typing import NamedTuple

import numpy as np

from mlejax.solve.problem import Problems, put, take
from mlejax.solve.quadratic import transposed


class Best(NamedTuple):
    x: np.ndarray
    value: np.ndarray
    is_settled: np.ndarray


class _Cloud(NamedTuple):
    centre: np.ndarray
    width: np.ndarray
    shape: np.ndarray
    trend: np.ndarray  # of the recent moves, which stretches the shape
    pace: np.ndarray  # the same, whitened, which sets the width


def evolve(
    problems: Problems,
    x: np.ndarray,
    value: np.ndarray,
    spread: np.ndarray,
    evaluations: float,
    rng: np.random.Generator,
) -> Best:
    """Search around `x`, at first within about `spread`, using at most `evaluations` each."""
    count, size = x.shape
    population = 10 + 2 * size
    weights = np.log(population / 2 + 0.5) - np.log(np.arange(1, population // 2 + 1))
    weights /= weights.sum()
    parents = 1 / np.sum(weights**2)
    pace_rate = (parents + 2) / (size + parents + 5)
    trend_rate = (4 + parents / size) / (size + 4 + 2 * parents / size)
    from_trend = 2 / ((size + 1.3) ** 2 + parents)
    from_parents = min(
        1 - from_trend, 2 * (parents - 2 + 1 / parents) / ((size + 2) ** 2 + parents)
    )
    typical = np.sqrt(size) * (1 - 1 / (4 * size) + 1 / (21 * size**2))
    spread = np.where(problems.held, 0.0, spread)
    best = Best(x.copy(), value.copy(), np.zeros(count, bool))
    identity = np.tile(np.eye(size), (count, 1, 1))
    clouds = _Cloud(x.copy(), np.ones(count), identity, *np.zeros((2, count, size)))
    for _ in range(int(min(evaluations / population, 300 + 80 * size))):
        i = np.flatnonzero(~best.is_settled)
        if not i.size:
            break
        cloud = take(clouds, i)
        variances, axes = np.linalg.eigh(cloud.shape)
        draws = rng.standard_normal((population, size))
        moves = (draws * np.sqrt(np.maximum(variances, 1e-30))[:, None]) @ transposed(axes)
        unit = cloud.width[:, None] * spread[i]
        trials = cloud.centre[:, None] + moves * unit[:, None]
        values = problems[np.repeat(i, population)].values(trials.reshape(-1, size))
        values = values.reshape(len(i), population)
        # Points outside the support rank by nearness to the best one inside it.
        distance = np.linalg.norm(
            (trials - best.x[i, None]) / np.where(unit > 0, unit, 1)[:, None], axis=2
        )
        order = np.lexsort((distance, -values))[:, : len(weights)]
        rows = np.arange(len(i))
        top = values[rows, order[:, 0]]
        better = top > best.value[i]
        best.x[i[better]], best.value[i[better]] = trials[rows, order[:, 0]][better], top[better]
        worst = values[rows, order[:, -1]]
        best.is_settled[i] = best.value[i] - worst < 1e-11 + 1e-14 * np.abs(best.value[i])
        chosen = moves[rows[:, None], order]
        move, whitened = weights @ chosen, (axes @ (weights @ draws[order])[..., None])[..., 0]
        pace = (1 - pace_rate) * cloud.pace + np.sqrt(
            pace_rate * (2 - pace_rate) * parents
        ) * whitened
        trend = (1 - trend_rate) * cloud.trend + np.sqrt(
            trend_rate * (2 - trend_rate) * parents
        ) * move
        shape = (1 - from_trend - from_parents) * cloud.shape
        shape += from_trend * trend[:, None] * trend[:, :, None]
        shape += from_parents * (transposed(chosen) * weights) @ chosen
        change = pace_rate / (1 + pace_rate) * (np.linalg.norm(pace, axis=1) / typical - 1)
        width = cloud.width * np.exp(np.minimum(change, 1.0))
        put(clouds, i, _Cloud(cloud.centre + move * unit, width, shape, trend, pace))
    return best
