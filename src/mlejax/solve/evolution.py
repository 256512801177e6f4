"""Maximising without derivatives, at kinks, steps and the edge of the support.

This is the covariance matrix adaptation evolution strategy (CMA-ES) with its usual constants,
run on a batch of problems.
"""

from typing import NamedTuple

import numpy as np

from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.problem import Batch, put, take
from mlejax.solve.quadratic import transposed

_LEAST_VARIANCE = 1e-30  # rounding may leave the covariance a negative eigenvalue


class Best(NamedTuple):
    x: np.ndarray
    value: np.ndarray
    is_settled: np.ndarray


class _Gaussian(NamedTuple):
    mean: np.ndarray
    sigma: np.ndarray  # the step size
    covariance: np.ndarray
    path: np.ndarray  # the evolution path: the recent moves, which stretch the covariance
    sigma_path: np.ndarray  # the same, whitened, which sets the step size


class _Rates:
    """The strategy's constants for one number of coordinates."""

    def __init__(self, size: int) -> None:
        self.population = population = 10 + 2 * size
        weights = np.log(population / 2 + 0.5) - np.log(np.arange(1, population // 2 + 1))
        self.weights = weights / weights.sum()  # of the better half
        self.parents = parents = 1 / np.sum(self.weights**2)  # their effective number
        # The learning rates, and the length of a standard normal draw.
        self.sigma_path = (parents + 2) / (size + parents + 5)
        self.path = (4 + parents / size) / (size + 4 + 2 * parents / size)
        self.rank_one = 2 / ((size + 1.3) ** 2 + parents)
        rank_mu = 2 * (parents - 2 + 1 / parents) / ((size + 2) ** 2 + parents)
        self.rank_mu = min(1 - self.rank_one, rank_mu)
        self.typical = np.sqrt(size) * (1 - 1 / (4 * size) + 1 / (21 * size**2))


def evolve(problems: Batch, start: Point, spread: np.ndarray, budget: float, seed: int) -> Best:
    """Search around `start`, at first within about `spread`, with `budget` evaluations each."""
    (count, size), rng = start.x.shape, np.random.default_rng(seed)
    rates, spread = _Rates(size), np.where(problems.held, 0.0, spread)
    best = Best(start.x.copy(), start.value.copy(), np.zeros(count, bool))
    identity = np.tile(np.eye(size), (count, 1, 1))
    gaussians = _Gaussian(start.x.copy(), np.ones(count), identity, *np.zeros((2, count, size)))
    for _ in range(int(min(budget / rates.population, 300 + 80 * size))):
        if not (i := np.flatnonzero(~best.is_settled)).size:
            break
        gaussian = take(gaussians, i)
        variances, axes = np.linalg.eigh(gaussian.covariance)
        draws = rng.standard_normal((rates.population, size))
        deviations = np.sqrt(np.maximum(variances, _LEAST_VARIANCE))
        moves = (draws * deviations[:, None]) @ transposed(axes)
        unit = gaussian.sigma[:, None] * spread[i]
        trials = gaussian.mean[:, None] + moves * unit[:, None]
        order, found = _selected(problems[i], trials, take(best, i), unit, len(rates.weights))
        put(best, i, found)
        chosen = np.take_along_axis(moves, order[..., None], axis=1)
        whitened = (axes @ (rates.weights @ draws[order])[..., None])[..., 0]
        put(gaussians, i, _adapted(gaussian, rates, chosen, whitened, unit))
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
    gaussian: _Gaussian, rates: _Rates, chosen: np.ndarray, whitened: np.ndarray, unit: np.ndarray
) -> _Gaussian:
    """The search distribution, moved and reshaped towards the `chosen` moves."""

    def blended(old: np.ndarray, new: np.ndarray, rate: float) -> np.ndarray:
        return (1 - rate) * old + np.sqrt(rate * (2 - rate) * rates.parents) * new

    move = rates.weights @ chosen
    sigma_path = blended(gaussian.sigma_path, whitened, rates.sigma_path)
    path = blended(gaussian.path, move, rates.path)
    covariance = (1 - rates.rank_one - rates.rank_mu) * gaussian.covariance
    covariance += rates.rank_one * path[:, None] * path[:, :, None]
    covariance += rates.rank_mu * (transposed(chosen) * rates.weights) @ chosen
    excess = np.linalg.norm(sigma_path, axis=1) / rates.typical - 1
    change = rates.sigma_path / (1 + rates.sigma_path) * excess
    sigma = gaussian.sigma * np.exp(np.minimum(change, 1.0))
    return _Gaussian(gaussian.mean + move * unit, sigma, covariance, path, sigma_path)
