"""Maximising without derivatives, at kinks, steps and the edge of the support.

This is the covariance matrix adaptation evolution strategy with its usual constants,
run on a batch of problems.
"""

from typing import NamedTuple

import numpy as np

from mlejax.solve import tolerances as tols
from mlejax.solve.problem import Batch, put, take
from mlejax.solve.quadratic import transposed

_LEAST_VARIANCE = 1e-30  # rounding may leave the shape a negative eigenvalue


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


class _Rates(NamedTuple):
    """The strategy's constants for one number of coordinates."""

    population: int
    weights: np.ndarray  # of the better half
    parents: float  # their effective number
    pace: float
    trend: float
    from_trend: float
    from_parents: float
    typical: float  # the length of a standard normal draw


def _rates(size: int) -> _Rates:
    population = 10 + 2 * size
    weights = np.log(population / 2 + 0.5) - np.log(np.arange(1, population // 2 + 1))
    weights /= weights.sum()
    parents = 1 / np.sum(weights**2)
    from_trend = 2 / ((size + 1.3) ** 2 + parents)
    from_parents = 2 * (parents - 2 + 1 / parents) / ((size + 2) ** 2 + parents)
    return _Rates(
        population,
        weights,
        parents,
        pace=(parents + 2) / (size + parents + 5),
        trend=(4 + parents / size) / (size + 4 + 2 * parents / size),
        from_trend=from_trend,
        from_parents=min(1 - from_trend, from_parents),
        typical=np.sqrt(size) * (1 - 1 / (4 * size) + 1 / (21 * size**2)),
    )


def evolve(
    problems: Batch,
    x: np.ndarray,
    value: np.ndarray,
    spread: np.ndarray,
    evaluations: float,
    rng: np.random.Generator,
) -> Best:
    """Search around `x`, at first within about `spread`, using at most `evaluations` each."""
    count, size = x.shape
    rates, spread = _rates(size), np.where(problems.held, 0.0, spread)
    best = Best(x.copy(), value.copy(), np.zeros(count, bool))
    identity = np.tile(np.eye(size), (count, 1, 1))
    clouds = _Cloud(x.copy(), np.ones(count), identity, *np.zeros((2, count, size)))
    for _ in range(int(min(evaluations / rates.population, 300 + 80 * size))):
        if not (i := np.flatnonzero(~best.is_settled)).size:
            break
        cloud = take(clouds, i)
        variances, axes = np.linalg.eigh(cloud.shape)
        draws = rng.standard_normal((rates.population, size))
        moves = (draws * np.sqrt(np.maximum(variances, _LEAST_VARIANCE))[:, None]) @ transposed(
            axes
        )
        unit = cloud.width[:, None] * spread[i]
        trials = cloud.centre[:, None] + moves * unit[:, None]
        order, found = _selected(problems[i], trials, take(best, i), unit, len(rates.weights))
        put(best, i, found)
        chosen = np.take_along_axis(moves, order[..., None], axis=1)
        whitened = (axes @ (rates.weights @ draws[order])[..., None])[..., 0]
        put(clouds, i, _adapted(cloud, rates, chosen, whitened, unit))
    return best


def _selected(
    problems: Batch, trials: np.ndarray, best: Best, unit: np.ndarray, kept: int
) -> tuple[np.ndarray, Best]:
    """The positions of each problem's `kept` highest trials, and its best point so far."""
    count, population, size = trials.shape
    rows = np.arange(count)
    values = problems[np.repeat(rows, population)].values(trials.reshape(-1, size))
    values = values.reshape(count, population)
    # Points outside the support rank by nearness to the best one inside it.
    offsets = (trials - best.x[:, None]) / np.where(unit > 0, unit, 1)[:, None]
    order = np.lexsort((np.linalg.norm(offsets, axis=2), -values))[:, :kept]
    top, worst = values[rows, order[:, 0]], values[rows, order[:, -1]]
    x = np.where((top > best.value)[:, None], trials[rows, order[:, 0]], best.x)
    value = np.maximum(top, best.value)
    return order, Best(x, value, value - worst < tols.SETTLED + tols.SAME_VALUE * np.abs(value))


def _adapted(
    cloud: _Cloud, rates: _Rates, chosen: np.ndarray, whitened: np.ndarray, unit: np.ndarray
) -> _Cloud:
    """The cloud, moved and reshaped towards the `chosen` moves."""

    def blended(old: np.ndarray, new: np.ndarray, rate: float) -> np.ndarray:
        return (1 - rate) * old + np.sqrt(rate * (2 - rate) * rates.parents) * new

    move = rates.weights @ chosen
    pace, trend = blended(cloud.pace, whitened, rates.pace), blended(cloud.trend, move, rates.trend)
    shape = (1 - rates.from_trend - rates.from_parents) * cloud.shape
    shape += rates.from_trend * trend[:, None] * trend[:, :, None]
    shape += rates.from_parents * (transposed(chosen) * rates.weights) @ chosen
    change = rates.pace / (1 + rates.pace) * (np.linalg.norm(pace, axis=1) / rates.typical - 1)
    width = cloud.width * np.exp(np.minimum(change, 1.0))
    return _Cloud(cloud.centre + move * unit, width, shape, trend, pace)
