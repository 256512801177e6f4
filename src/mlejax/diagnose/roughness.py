"""Probes for kinks, steps and edges of the support, one coordinate at a time."""

from typing import NamedTuple

import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.certificate import Certificate, probe_step
from mlejax.solve.problem import Batch, Solution, take
from mlejax.solve.quadratic import diagonal
from mlejax.solve.steps import resolution

_NEAREST, _FARTHEST = 1e-40, 1e8  # distances tried for a reach: absolute, and in spans
_BISECTIONS, _ZOOMS = 10, 7  # halvings that find a reach, and that close in on a kink
_SIDES = np.array([-1.0, 1.0])


class Roughness(NamedTuple):
    """Each field is (problems, coordinates)."""

    is_kink: np.ndarray  # or a step
    edge: np.ndarray  # -1 or 1 for the side on which the support ends here, else 0
    gap: np.ndarray  # to that edge
    reach: np.ndarray

    @property
    def is_rough(self) -> np.ndarray:
        return self.is_kink | (self.edge != 0)


class _Sample(NamedTuple):
    """The log-likelihood and two derivatives along a line."""

    offset: np.ndarray
    value: np.ndarray
    slope: np.ndarray
    bend: np.ndarray


def looks_rough(problems: Batch, point: Point, certificate: Certificate) -> np.ndarray:
    """Whether Simpson's rule fails on one line through a certified maximum, as at a kink."""
    step = probe_step(certificate, 0.5)
    margin = problems.margin(point.x)
    step = step / np.maximum(np.nanmax(2 * np.abs(step) / margin, axis=1, initial=0), 1)[:, None]
    ones = np.ones(len(step))
    samples = [_sample(problems, point.x, step, side * ones) for side in _SIDES]
    mismatch = _mismatch(samples[0], _project(point, step, 0 * ones), samples[1])
    return ~(mismatch < tols.SCREEN_MISMATCH)


def roughness(problems: Batch, solution: Solution, is_stuck: np.ndarray) -> Roughness:
    """Where the solver `is_stuck`, even a slight kink at the point itself counts."""
    point = solution.point
    i, j = np.nonzero(~problems.held & (problems.lower < point.x) & (point.x < problems.upper))
    lines, x = problems[i], point.x[i]
    axis = np.eye(x.shape[1])[j]
    width = 1 / np.sqrt(np.where(solution.sharpest > 0, solution.sharpest, 1))
    span = np.maximum(np.abs(point.x), width)[i, j]
    (down, ends_down), (up, ends_up) = (
        _reach(lines, x, point.value[i], side * axis, np.maximum(span, 1.0)) for side in _SIDES
    )
    near, far = np.minimum(down, up), np.maximum(down, up)
    side = np.where(ends_down & ends_up, np.where(down < up, -1, 1), 1 * ends_up - 1 * ends_down)
    gap = np.where(side < 0, down, up)
    is_touching = (gap < tols.ON_EDGE * far) | (gap < tols.ON_EDGE_ROUNDING * np.abs(point.x[i, j]))
    edge = side * (is_touching & is_stuck[i])

    # Look for kinks over the whole reach, or half way to where the support ends; then close by.
    low, high = -down * np.where(ends_down, 0.5, 1), up * np.where(ends_up, 0.5, 1)
    is_kink = np.zeros(len(i), bool)
    for share, wanted in ((1.0, True), (1e-2, is_stuck[i])):
        if (k := np.flatnonzero((edge == 0) & np.isfinite(far) & ~is_kink & wanted)).size:
            is_kink[k] = _breaks_between(lines[k], x[k], axis[k], share * low[k], share * high[k])

    found = Roughness(np.zeros(point.x.shape, bool), *np.zeros((3, *point.x.shape)))
    reach = np.where(np.isfinite(far), far, np.where(np.isfinite(near), near, span))
    for field, values in zip(found, (is_kink, edge, gap, reach), strict=True):
        field[i, j] = values
    return found


def _reach(
    lines: Batch, x: np.ndarray, value: np.ndarray, axis: np.ndarray, span: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far along `axis` the value first falls or stops being finite, and which it was."""
    bound = np.where(axis > 0, lines.upper, lines.lower)
    room = np.abs(np.where(axis != 0, bound - x, 0.0)).sum(1)
    high = np.minimum(_FARTHEST * span, 0.9 * room)
    low = np.minimum(np.maximum(tols.EPSILON * np.abs((x * axis).sum(1)) / 4, _NEAREST), high)
    beyond = lines.values(x + high[:, None] * axis)
    falls = beyond < value - tols.REACH_FALL
    for _ in range(_BISECTIONS):
        middle = np.sqrt(low * high)
        there = lines.values(x + middle[:, None] * axis)
        is_past = there < value - tols.REACH_FALL
        low, high = np.where(is_past, low, middle), np.where(is_past, middle, high)
        beyond, falls = np.where(is_past, there, beyond), falls | is_past
    return np.where(falls | np.isfinite(room), high, np.inf), beyond == -np.inf


def _project(point: Point, direction: np.ndarray, offset: np.ndarray) -> _Sample:
    bend = -(direction[:, None] @ point.information @ direction[..., None])[:, 0, 0]
    return _Sample(offset, point.value, (point.gradient * direction).sum(1), bend)


def _sample(lines: Batch, x: np.ndarray, direction: np.ndarray, offset: np.ndarray) -> _Sample:
    return _project(lines.at(x + offset[:, None] * direction), direction, offset)


def _mismatch(a: _Sample, middle: _Sample, b: _Sample) -> np.ndarray:
    """The share of the changes in slope and value that Simpson's rule does not explain."""
    width = b.offset - a.offset
    turn = width * (a.bend + 4 * middle.bend + b.bend) / 6
    rise = width * (a.slope + 4 * middle.slope + b.slope) / 6
    size = width * np.maximum(np.abs(b.slope - a.slope), np.abs(turn))
    jump = np.abs(b.value - a.value - rise)
    jump = np.where(jump > tols.LEAST_JUMP + tols.JUMP_SHARE * np.abs(a.value), jump, 0.0)
    size = np.maximum(size, tols.LEAST_TURN)
    return np.maximum(width * np.abs(b.slope - a.slope - turn), 8 * jump) / size


def _breaks_between(
    lines: Batch, x: np.ndarray, axis: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Whether Simpson's rule fails on the whole interval, and still does after bisection."""
    a, middle, b = (_sample(lines, x, axis, at) for at in (low, (low + high) / 2, high))
    breaks = _mismatch(a, middle, b) > tols.MISMATCH
    for end in (low, high):  # rounding noise is rough too, but everywhere
        if (k := np.flatnonzero(breaks)).size:
            point = lines[k].at(x[k] + end[k, None] * axis[k])
            breaks[k] = rounding_noise(lines[k], point, axis[k] != 0) < tols.LEAST_JUMP
    if (k := np.flatnonzero(breaks)).size:
        close_up = _zoomed(lines[k], x[k], axis[k], take(a, k), take(middle, k), take(b, k))
        breaks[k] = _mismatch(*close_up) > tols.MISMATCH
    return breaks


def _zoomed(
    lines: Batch, x: np.ndarray, axis: np.ndarray, a: _Sample, middle: _Sample, b: _Sample
) -> tuple[_Sample, _Sample, _Sample]:
    """The ends and middle of a short interval, reached by keeping the rougher half each time."""

    def unexplained(a: _Sample, b: _Sample) -> np.ndarray:
        width = b.offset - a.offset
        turn = np.abs(b.slope - a.slope - width * (a.bend + b.bend) / 2)
        return width * turn + np.abs(b.value - a.value - width * (a.slope + b.slope) / 2)

    for _ in range(_ZOOMS):
        is_left = unexplained(a, middle) > unexplained(middle, b)
        a = _Sample(*np.where(is_left, a, middle))
        b = _Sample(*np.where(is_left, middle, b))
        middle = _sample(lines, x, axis, (a.offset + b.offset) / 2)
    return a, middle, b


def leans_on_kinks(
    problems: Batch, point: Point, covariance: np.ndarray, found: Roughness
) -> np.ndarray:
    """The coordinates whose errors would be too small if those at a kink were taken as known."""
    i, j = np.nonzero(found.is_kink)
    step = 2 * found.reach[i, j]
    shift = np.eye(point.x.shape[1])[j] * step[:, None]
    ends = (np.clip(point.x[i] + side * shift, problems.lower, problems.upper) for side in _SIDES)
    down, up = (problems[i].at(end, Kind.GRADIENT) for end in ends)
    secant = (down.gradient - up.gradient) / (2 * step[:, None])
    pull = (covariance[i] @ secant[..., None])[..., 0]
    own = secant[np.arange(len(i)), j]
    left = np.maximum(own - (pull * secant).sum(1), tols.LEAST_LEFT * own)
    added = np.zeros(point.x.shape)
    np.add.at(added, i, np.where(own[:, None] > 0, pull**2 / left[:, None], 0.0))
    return added > tols.LEANING * diagonal(covariance)


def rounding_noise(lines: Batch, point: Point, is_own: np.ndarray) -> np.ndarray:
    """The rounding error in the value, from its residuals about its Taylor series."""
    slope, curvature = point.gradient[is_own], diagonal(point.information)[is_own]
    size = tols.NOISE_STEP * np.minimum(np.abs(point.x), lines.margin(point.x))[is_own]
    size = np.minimum(size, tols.NOISE_STEP_SE / np.sqrt(np.abs(curvature)))
    noise = np.sqrt(resolution(point, np.ones_like(is_own)))
    for multiple in (1.0, -0.7, 0.3):
        shift = multiple * size
        actual = lines.values(point.x + is_own * shift[:, None]) - point.value
        residual = np.abs(actual - shift * (slope - curvature * shift / 2))
        noise = np.maximum(noise, np.where(np.isfinite(residual), residual, 0.0))
    return noise
