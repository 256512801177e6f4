"""Finding where a profile likelihood has fallen by a given amount.

Each search is one problem of a batch: one dataset, one quantity and one side.
"""

from typing import NamedTuple

import numpy as np

from mlejax.infer.covariance import inverse
from mlejax.infer.pinning import Pinned, Pins, pinned
from mlejax.solve.problem import put, take

_JOINT_STEPS = 8
_LAST_STEP = 2e-3  # in standard errors; what remains after it is about its square, or less
_ROUNDS = 100
_GROWTH = 4.0
_FAR, _FARTHEST = 1e4, 1e12  # in scales


class Searches(NamedTuple):
    x: np.ndarray  # the maximum
    top: np.ndarray  # and its value
    estimate: np.ndarray  # of the quantity
    side: np.ndarray  # -1 or 1
    end: np.ndarray  # of the quantity's range on that side


class Limits(NamedTuple):
    limit: np.ndarray  # NaN where the search failed
    best: np.ndarray  # the highest point that it met
    best_value: np.ndarray


def higher_than(top: np.ndarray) -> np.ndarray:
    """A value that rounding cannot explain, if the maximum is `top`."""
    return top + 1e-3 + 1e-10 * np.abs(top)


def joint_limits(pins: Pins, searches: Searches, covariance: np.ndarray, z: float) -> np.ndarray:
    """Limits of coordinates at a regular maximum; NaN where the quick way does not lead to one.

    Newton's method solves for the limit and the other coordinates at once, as Venzon and
    Moolgavkar do, which takes two or three evaluations.
    """
    problems, j, scale = pins.problems, pins.index[:, 0], pins.scale[:, 0]
    i, limit = np.arange(len(j)), np.full(len(j), np.nan)
    x = searches.x + covariance[i, j] * (searches.side * z / scale)[:, None]
    others = ~problems.held & (np.arange(x.shape[1]) != j[:, None])
    last_step = _LAST_STEP * (1e-3 if pins.context.has_switches else 1)
    for _ in range(_JOINT_STEPS):
        if not (
            i := i[((problems.lower < x[i]) & (x[i] < problems.upper) | problems.held[i]).all(1)]
        ).size:
            break
        _, value, gradient, information = problems[i].at(x[i])
        each, side = np.arange(len(i)), searches.side[i]
        spread, coupling = inverse(information, others[i]), information[each, j[i]]
        climb, drift = ((spread @ v[..., None])[..., 0] for v in (gradient, coupling))
        gain = (gradient * climb).sum(1)
        excess = value + gain / 2 - (searches.top[i] - z**2 / 2)
        slope = gradient[each, j[i]] - (coupling * climb).sum(1)
        bend = coupling[each, j[i]] - (coupling * drift).sum(1)
        step = 2 * excess / (side * np.sqrt(slope**2 + 2 * bend * excess) - slope)
        x[i] += climb - drift * step[:, None]
        x[i, j[i]] += step
        length = np.sqrt(gain + step**2 * np.maximum(np.abs(bend), scale[i] ** -2))
        is_sound = (length < z) & (slope * side < 0) & (excess < z**2 / 2)
        is_done = is_sound & (length < last_step * min(z, 1))
        limit[i[is_done]] = x[i, j[i]][is_done]
        i = i[is_sound & ~is_done]
    is_within = ((limit - searches.estimate) * searches.side > 0) & (
        (searches.end - limit) * searches.side >= 0
    )
    return np.where(is_within, limit, np.nan)


class _Bracket(NamedTuple):
    inside: Pinned  # the furthest point that is above the cut
    near: np.ndarray  # the quantity there
    far: np.ndarray  # the nearest value known to be below the cut, or NaN


def bracketed_limits(pins: Pins, searches: Searches, z: float) -> Limits:
    """Walk outward along the profile until it is below the cut, then close in on the crossing."""
    count = len(searches.top)
    found = Limits(np.full(count, np.nan), searches.x.copy(), searches.top.copy())
    start = Pinned(
        searches.x.copy(), searches.top.copy(), np.zeros((count, 1)), np.ones(count, bool)
    )
    bracket = _Bracket(start, searches.estimate.copy(), np.full(count, np.nan))
    trial = _within(searches, searches.estimate + searches.side * z * pins.scale[:, 0] / 2)
    i = np.arange(count)
    for round_ in range(_ROUNDS):
        own, before, at = take(searches, i), take(bracket, i), trial[i]
        point = pinned(pins[i], before.inside.x, at[:, None], before.inside.slope)
        is_higher = point.value > higher_than(own.top)
        found.best[i[is_higher]], found.best_value[i[is_higher]] = (
            point.x[is_higher],
            point.value[is_higher],
        )
        root = np.sqrt(2 * np.maximum(own.top - point.value, 0))
        is_inside = root < z
        put(bracket.inside, i[is_inside], take(point, is_inside))
        bracket.near[i[is_inside]], bracket.far[i[~is_inside]] = at[is_inside], at[~is_inside]
        # The root of twice the fall is nearly linear in the quantity, so Newton's step is good.
        guess = at + (root - z) * root / point.slope[:, 0]
        near, far, scale = bracket.near[i], bracket.far[i], pins.scale[i, 0]
        trial[i] = _next_trial(own, near, far, guess, round_ > 12 and round_ % 2 == 0)

        is_met = np.abs(root - z) < 1e-7 + 1e-14 * np.abs(own.top)
        is_tight = np.abs(far - near) < 1e-8 * np.minimum(
            scale, np.abs(far - own.estimate) + 1e-3 * scale
        ) + 1e-15 * np.abs(far)
        distance = np.abs(at - own.estimate) / np.maximum(scale, np.abs(own.estimate))
        # Far out on a level profile, going on would only meet the function's rounding noise.
        is_level = (distance > _FAR) & (before.inside.value - point.value < 1e-3)
        is_open = is_inside & np.isnan(far) & ((at == own.end) | is_level | (distance > _FARTHEST))
        limit = np.where(is_open, own.end, np.where(is_met, at, near))
        is_done = is_met | is_tight | is_open
        is_trusted = point.is_solved | is_open
        found.limit[i[is_done & is_trusted]] = limit[is_done & is_trusted]
        if not (i := i[~is_done & ~is_higher]).size:
            break
    return found


def _within(searches: Searches, at: np.ndarray) -> np.ndarray:
    return np.where((at - searches.end) * searches.side > 0, searches.end, at)


def _next_trial(
    searches: Searches, near: np.ndarray, far: np.ndarray, guess: np.ndarray, must_halve: bool
) -> np.ndarray:
    side, end = searches.side, searches.end
    reach = searches.estimate + _GROWTH * (near - searches.estimate)
    is_ahead = (guess - near) * side > 0
    outward = _within(searches, np.where(is_ahead & ((reach - guess) * side > 0), guess, reach))
    # Towards the end of the range, halve on a log scale: the limit may be many decades away.
    gaps = np.abs(near - end), np.abs(far - end)
    geometric = end - side * np.sqrt(gaps[0] * np.maximum(gaps[1], gaps[0] / 64))
    middle = np.where(np.isfinite(end) & (gaps[0] > 8 * gaps[1]), geometric, (near + far) / 2)
    is_between = is_ahead & ((far - guess) * side > 0) & (not must_halve)
    return np.where(np.isnan(far), outward, np.where(is_between, guess, middle))
