"""Finding where a profile likelihood has fallen by a given amount.

Each search is one problem of a batch: one dataset, one quantity and one side.
"""

from typing import NamedTuple

import numpy as np

from mlejax.infer.covariance import inverse
from mlejax.infer.pinning import Pinned, Pins, pinned
from mlejax.solve.problem import put, take

_JOINT_STEPS = 8
_JOINT_ERROR = 3e-7  # of a limit, relative to its distance from the estimate
_LEAST_SKEW = 0.1
_LOPSIDED = 2.0  # a limit this many times as far as Wald's may have been carried past a peak
_SPOT_CHECKS = 7
_ROUNDS = 100
_GROWTH = 4.0
_FAR, _FARTHEST = 1e4, 1e12  # in scales


class Searches(NamedTuple):
    x: np.ndarray  # the maximum
    top: np.ndarray  # and its value
    estimate: np.ndarray  # of the quantity
    side: np.ndarray  # -1 or 1
    end: np.ndarray  # of the quantity's range on that side
    z: np.ndarray  # the root of twice the fall that is sought


class Limits(NamedTuple):
    limit: np.ndarray  # NaN where the search failed
    best: np.ndarray  # the highest point that it met
    best_value: np.ndarray


def higher_than(top: np.ndarray) -> np.ndarray:
    """A value that rounding cannot explain, if the maximum is `top`."""
    return top + 1e-3 + 1e-10 * np.abs(top)


def joint_limits(pins: Pins, searches: Searches, covariance: np.ndarray) -> np.ndarray:
    """Limits of coordinates at a regular maximum; NaN where the quick way does not lead to one.

    Newton's method solves for the limit and the other coordinates at once, as Venzon and
    Moolgavkar do, which takes one to three evaluations.
    """
    problems, j, scale, z = pins.problems, pins.index[:, 0], pins.scale[:, 0], searches.z
    i, limit = np.arange(len(j)), np.full(len(j), np.nan)
    x = searches.x + covariance[i, j] * (searches.side * z / scale)[:, None]
    # Across a kink the quadratic model is less exact than its third derivative suggests.
    skew = np.full(len(j), 1e9 if pins.context.has_switches else _LEAST_SKEW)
    for _ in range(_JOINT_STEPS):
        is_interior = (problems.lower < x[i]) & (x[i] < problems.upper)
        if not (i := i[(is_interior | problems.held[i]).all(1)]).size:
            break
        x[i], length = _joint_step(pins[i], take(searches, i), x[i])
        # How far Wald's limit was off shows the third derivative, which the step has left out.
        skew[i] = np.maximum(skew[i], 6 * length / z[i] ** 2)
        is_done = skew[i] * length**3 / 6 < _JOINT_ERROR * z[i] ** 2
        done, i = i[is_done], i[~is_done & (length < z[i])]
        limit[done] = x[done, j[done]]
    distance = (limit - searches.estimate) * searches.side
    is_near = (distance > 0) & (distance < _LOPSIDED * z * scale)
    return np.where(is_near & (_within(searches, limit) == limit), limit, np.nan)


def _joint_step(pins: Pins, searches: Searches, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The limit of the quadratic model at `x`, and the distance to it; NaN if that is unsound."""
    _, value, gradient, information = pins.problems.at(x)
    own, side, z = (np.arange(len(x)), pins.index[:, 0]), searches.side, searches.z
    axis = np.arange(x.shape[1]) == pins.index
    spread, coupling = inverse(information, ~pins.problems.held & ~axis), information[own]
    climb, drift = ((spread @ vector[..., None])[..., 0] for vector in (gradient, coupling))
    # With the other coordinates at their best: the height above the cut, and two derivatives.
    gain = (gradient * climb).sum(1)
    excess = value + gain / 2 - (searches.top - z**2 / 2)
    slope = gradient[own] - (coupling * climb).sum(1)
    bend = coupling[own] - (coupling * drift).sum(1)
    step = 2 * excess / (side * np.sqrt(slope**2 + 2 * bend * excess) - slope)
    length = np.sqrt(gain + step**2 * np.maximum(np.abs(bend), pins.scale[:, 0] ** -2))
    is_sound = (slope * side < 0) & (excess < z**2 / 2)
    return x + climb + (axis - drift) * step[:, None], np.where(is_sound, length, np.nan)


class _Bracket(NamedTuple):
    inside: Pinned  # the furthest point that is above the cut
    near: np.ndarray  # the quantity there
    far: np.ndarray  # the nearest value known to be below the cut, or NaN


def bracketed_limits(pins: Pins, searches: Searches) -> Limits:
    """Walk outward along the profile until it is below the cut, then close in on the crossing."""
    count, scale = len(searches.top), pins.scale[:, 0]
    found = Limits(np.full(count, np.nan), searches.x.copy(), searches.top.copy())
    top = Pinned(searches.x.copy(), searches.top.copy(), np.zeros((count, 1)), np.ones(count, bool))
    bracket = _Bracket(top, searches.estimate.copy(), np.full(count, np.nan))
    i = np.arange(count)
    trial = _within(searches, searches.estimate + searches.side * searches.z * scale / 2)
    for attempt in range(_ROUNDS):
        own, before, at = take(searches, i), take(bracket.inside, i), trial[i]
        point = pinned(pins[i], before.x, at[:, None], before.slope)
        is_higher = _note_higher(found, i, point)
        root = np.sqrt(2 * np.maximum(own.top - point.value, 0))
        is_inside, is_met = root < own.z, np.abs(root - own.z) < 1e-7 + 1e-14 * np.abs(own.top)
        put(bracket.inside, i[is_inside], take(point, is_inside))
        bracket.near[i[is_inside]], bracket.far[i[~is_inside]] = at[is_inside], at[~is_inside]
        near, far = bracket.near[i], bracket.far[i]

        is_open = np.isnan(far) & _is_open_ended(own, at, scale[i], before.value - point.value)
        is_done = is_met | is_open | _is_tight(own, near, far, scale[i])
        limit = np.where(is_open, own.end, np.where(is_met, at, near))
        found.limit[i[is_done]] = np.where(point.is_solved | is_open, limit, np.nan)[is_done]

        # The root of twice the fall is nearly linear in the quantity, so Newton's step is good.
        guess = at + (root - own.z) * root / point.slope[:, 0]
        trial[i] = _next_trial(own, near, far, guess, attempt > 12 and attempt % 2 == 0)
        if not (i := i[~is_done & ~is_higher]).size:
            break
    _look_between(pins, searches, found)
    return found


def _note_higher(found: Limits, i: np.ndarray, point: Pinned) -> np.ndarray:
    is_higher = point.value > higher_than(found.best_value[i])
    found.best[i[is_higher]] = point.x[is_higher]
    found.best_value[i[is_higher]] = point.value[is_higher]
    return is_higher


def _is_open_ended(
    searches: Searches, at: np.ndarray, scale: np.ndarray, last_fall: np.ndarray
) -> np.ndarray:
    """Far out on a level profile, going on would only meet the function's rounding noise."""
    distance = np.abs(at - searches.estimate) / np.maximum(scale, np.abs(searches.estimate))
    return (at == searches.end) | (distance > np.where(last_fall < 1e-3, _FAR, _FARTHEST))


def _is_tight(
    searches: Searches, near: np.ndarray, far: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Whether the bracket has closed, as it does where the profile jumps across the cut."""
    unit = np.minimum(scale, np.abs(far - searches.estimate) + 1e-3 * scale)
    return np.abs(far - near) < 1e-8 * unit + 1e-15 * np.abs(far)


def _look_between(pins: Pins, searches: Searches, found: Limits) -> None:
    """Where a limit lies oddly far out, look for a higher maximum that the steps passed over."""
    reach = found.limit - searches.estimate
    is_far = np.abs(reach) > _LOPSIDED * searches.z * pins.scale[:, 0]
    i = np.flatnonzero(np.isfinite(reach) & is_far)
    x, slope = searches.x[i], np.zeros((len(i), 1))
    for share in np.linspace(0, 1, _SPOT_CHECKS + 2)[1:-1] if i.size else ():
        point = pinned(pins[i], x, (searches.estimate + share * reach)[i, None], slope)
        _note_higher(found, i, point)
        is_found = np.isfinite(point.value)
        x[is_found], slope[is_found] = point.x[is_found], point.slope[is_found]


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
