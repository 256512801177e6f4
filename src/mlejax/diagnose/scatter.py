"""Where to put further starts, knowing nothing about the model but one fit of it."""

import numpy as np
from numpy.random import Generator

from mlejax.diagnose.verdict import Cause, Verdict
from mlejax.parameters.layout import Layout
from mlejax.solve.charts import chart, moved
from mlejax.solve.problem import Batch
from mlejax.solve.quadratic import diagonal

_WIDTHS = np.array([1.0, 3.0, 8.0, 0.5])
_LONGEST_LOG_STEP = 2.5
_JITTER = 1e-12  # lets a singular correlation matrix be factorised


def scatter(
    problems: Batch, verdict: Verdict, start: np.ndarray, layout: Layout, count: int, rng: Generator
) -> np.ndarray:
    """`count` starts, of three sorts in turn.

    Some lie around the user's start, relative to its size. Some lie around the estimate, at
    the scale of one observation's information, which no choice of units affects. The others
    also borrow values from similar coordinates, as a mixture's lost component must.
    """
    size, number = start.shape[1], np.arange(count)[:, None]
    draws = rng.standard_normal((count, size))
    draws[1::2] = -draws[: count - count % 2 : 2]
    spread = np.sqrt(diagonal(verdict.covariance)[0] * problems.objective.rows)
    has_error = (verdict.causes[0, layout.value_of_coordinate] == Cause.NONE) & (spread > 0)
    has_error &= verdict.is_maximum[0]

    sort = number % 3 if has_error.any() else np.zeros_like(number)
    centre = np.where((sort > 0) & has_error, verdict.point.x, start)
    noise = _correlated(verdict.covariance[0], draws) * spread * _WIDTHS[number // 2 % 4]
    has_scale = (sort > 0) & has_error
    for i in np.flatnonzero(sort == 2):
        donors = _donors(problems, has_error, rng)
        centre[i] = np.where(donors >= 0, verdict.point.x[0, donors], centre[i])
        noise[i] = draws[i] * spread[donors] * rng.choice([0.3, 1.0])
        has_scale[i] = donors >= 0
    path = chart(centre, problems.lower, problems.upper, True)
    relative = np.where(path.is_curved | (centre == 0), 1.0, np.abs(centre))
    relative = relative * draws * rng.choice([0.2, 0.5, 1.0, 2.0], (count, 1))
    step = np.where(has_scale, noise / path.rate, relative)
    step = np.where(path.is_curved, np.clip(step, -_LONGEST_LOG_STEP, _LONGEST_LOG_STEP), step)
    if not verdict.is_maximum[0]:  # the start's scales may be wrong by orders of magnitude
        step = np.where(path.is_curved, step * rng.choice([1, 3, 9], (count, 1)), step)
    return np.where(problems.held, start, moved(centre, path, step))


def _correlated(covariance: np.ndarray, draws: np.ndarray) -> np.ndarray:
    unit = np.sqrt(np.diag(covariance))
    correlation = np.nan_to_num(covariance / unit / unit[:, None], posinf=0, neginf=0)
    try:
        return draws @ np.linalg.cholesky(correlation + _JITTER * np.eye(len(unit))).T
    except np.linalg.LinAlgError:  # the point was no maximum
        return draws


def _donors(problems: Batch, has_error: np.ndarray, rng: Generator) -> np.ndarray:
    """For each coordinate, one that `has_error` and the same bounds, to copy from; or -1."""
    own = np.arange(len(has_error))
    lower, upper = problems.lower, problems.upper
    is_alike = (lower == lower[:, None]) & (upper == upper[:, None])
    # Similar parameters tend to be declared at a regular distance from each other.
    distance = np.abs(np.abs(own - own[:, None]) - rng.integers(1, 1 + max(1, len(own) // 2)))
    cost = np.where(is_alike & has_error, distance + 0.5 * rng.random(distance.shape), np.inf)
    donors = np.where(np.isfinite(cost.min(1)), cost.argmin(1), -1)
    keeps_own = has_error & ((~has_error & ~problems.held[0]).any() | (rng.random(len(own)) < 0.6))
    return np.where(keeps_own, own, donors)
