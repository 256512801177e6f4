"""The bootstrap's weights and intervals, and the influence of rows, which BCa intervals use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from mlejax.fitting.cov_options import Cluster
from mlejax.fitting.estimates import Estimates
from mlejax.infer.score_variance import cluster_totals
from mlejax.infer.source import Source

_RUN_VALUES, _LONGEST_RUN = 2**14, 32

Weights = Callable[[np.ndarray], np.ndarray]  # from the numbers of some draws to (draws, rows)


class Draws(NamedTuple):
    values: np.ndarray  # (draws, natural values)
    worst: np.ndarray  # each one's gravest `Cause`


def generator(seed: int, draw: Any) -> np.random.Generator:
    """A stream for each number, so that a draw is the same in any batch and on any device."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(draw),)))


def resampling_weights(
    rows: int, weights: np.ndarray | None, kind: str | None, codes: np.ndarray | None, seed: int
) -> Weights:
    """How often each row is drawn, times its own weight. With `codes`, whole clusters are drawn."""
    own = np.ones(rows) if weights is None else weights
    units = np.arange(rows) if codes is None else codes
    size, present = int(units.max()) + 1, np.unique(units[own > 0])
    run = int(np.clip(_RUN_VALUES // rows, 1, _LONGEST_RUN))

    def drawn(number: int) -> np.ndarray:
        """The weights of a run of draws, which share a generator because making one is slow."""
        rng = generator(seed, number)
        if codes is None and kind == "frequency":
            return rng.multinomial(int(own.sum()), own / own.sum(), size=run)
        picks = rng.integers(len(present), size=(run, len(present)))
        picks = (picks if len(present) == size else present[picks]) + size * np.arange(run)[:, None]
        counts = np.bincount(picks.ravel(), minlength=run * size).reshape(run, size)
        counts = counts if codes is None else counts[:, codes]
        return counts if weights is None else counts * weights

    def of_draws(draws: np.ndarray) -> np.ndarray:
        found, (numbers, places) = np.empty((len(draws), rows)), np.divmod(draws, run)
        for number in np.unique(numbers):
            found[numbers == number] = drawn(number)[places[numbers == number]]
        return found

    return of_draws


def influences(
    source: Source, estimates: Estimates, cluster: Cluster | None
) -> tuple[np.ndarray, np.ndarray]:
    """To first order, what each row or cluster adds to each estimate; and how many there are of it.

    A row with a frequency weight stands for that many observations, each with this influence.
    """
    verdict = estimates.details()[0]
    x, size = verdict.point.x, verdict.point.x.shape[1]
    with np.errstate(all="ignore"):
        pieces = next(source.rows.scoring(source.problems, x, cluster))()
        if cluster is not None:
            totals = cluster_totals(pieces, size)
            copies = np.ones(len(totals))
        else:
            parts = [(scores.dense(), scores.weights) for scores, _ in pieces]
            totals, copies = map(np.concatenate, zip(*parts, strict=True))
            if source.rows.weight_kind != "frequency":
                totals, copies = totals * copies[:, None], np.ones(len(copies))
        totals[:, np.diag(verdict.covariance[0]) == 0] = 0.0
        changes = totals @ (verdict.covariance[0] @ estimates.layout.jacobian(x[0]).T)
    return np.where(np.isnan(estimates.brief.errors), np.nan, changes), copies


def acceleration(changes: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """The BCa constant: a sixth of the skewness of the total influence."""
    centred = changes - copies @ changes / copies.sum()
    variance = copies @ centred**2
    return copies @ centred**3 / (6 * np.where(variance == 0, np.inf, variance) ** 1.5)


def bca_limits(values: np.ndarray, estimate: np.ndarray, skew: np.ndarray, z: float) -> np.ndarray:
    """(natural values, 2): percentiles of the draws, moved for their bias and skewness."""
    below = ((values < estimate).sum(0) + (values == estimate).sum(0) / 2) / len(values)
    bias = scipy.special.ndtri(below.clip(0.5 / len(values), 1 - 0.5 / len(values)))[:, None]
    shifted = bias + np.array([-z, z])
    shares = scipy.special.ndtr(bias + shifted / np.maximum(1 - skew[:, None] * shifted, 1e-9))
    return np.array(
        [
            np.quantile(own, share) if np.isfinite(share).all() else np.full(2, np.nan)
            for own, share in zip(values.T, shares, strict=True)
        ]
    )
