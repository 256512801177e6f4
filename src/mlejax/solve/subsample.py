"""Solving a large problem in few passes: steer with a sample's Hessian, and end with the exact one.

Nothing here can change the answer. Where a sample is not like the whole, as when a column is
nonzero in a handful of rows, the tests below fail and plain Newton steps take over.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.certificate import Certificate, stationary
from mlejax.solve.newton import newton
from mlejax.solve.problem import Batch, Settings

_MOST_PILOT_STEPS, _MOST_GRADIENT_PASSES, _MOST_HESSIAN_PASSES = 10, 12, 3


class Steered(NamedTuple):
    point: Point | None  # on all rows
    iterations: int
    certificate: Certificate | None


def steer(whole: Batch, sample: Batch, share: float, x: np.ndarray, settings: Settings) -> Steered:
    """Go from `x`, which is near the maximum, using a `sample` that is this `share` of the rows."""
    size = x.shape[1]
    tol = tols.PILOT_CONVERGED * size
    rough = replace(settings, tol=tol, polish=False, max_iter=_MOST_PILOT_STEPS, observe=None)
    first = sample.at(x)
    pilot = newton(sample, first, rough).point
    guide = stationary(sample, pilot, size)
    failure = Steered(None, 0, None)
    if not _is_plain(guide, sample):
        return failure
    root, is_free = guide.root[0] * np.sqrt(share), np.outer(guide.free[0], guide.free[0])
    near = tols.NEAR_ENOUGH
    if whole.objective.is_on_device:  # where a Hessian reads only twice what a slope does
        # The sample's own steps have shown how fast the Hessian changes, and so how near is enough.
        came, change = pilot.x - first.x, (pilot.information - first.information) * is_free / share
        length = np.sqrt(came[0] @ pilot.information[0] @ came[0] / share)
        allowed = np.nan_to_num(length / _excess(came, change, root, settings.tol))
        near = np.clip(allowed, near, tols.FURTHEST_NEAR)
    x = pilot.x + guide.model.step(guide.model.newton)
    contraction = np.sqrt(2 * size / share / whole.objective.rows)  # expected, of a step's error
    x, before, passes = _gradient_steps(whole, x, root, contraction, near, settings)
    for steps in range(passes, passes + _MOST_HESSIAN_PASSES):
        point = whole.at(x)
        if point.value[0] == -np.inf:
            return failure
        exact = stationary(whole, point, 1.0)
        settings.report(point.x[0], point.value[0], exact.model.decrement[0], "newton", steps)
        if not (_is_plain(exact, whole) and _is_like_sample(point.information[0], root)):
            return Steered(point, steps, None)
        step = exact.model.step(exact.model.newton)
        x = x + step
        # The last step is so short that the sample tells well enough what it does to the Hessian.
        change = (sample.at(pilot.x + step).information - pilot.information) * is_free / share
        own = step, change, exact.root[0]
        if _excess(*own, settings.tol) < 1 and _is_borne_out(*own, before, point, sample):
            value = point.value + exact.model.decrement / 2
            gradient = point.gradient - step @ point.information[0]
            x = x - step @ change[0] @ exact.covariance[0] / 2  # as in Halley's method
            point = Point(x, value, gradient, point.information + change)
            return Steered(point, steps + 1, stationary(whole, point, settings.tol))
        before = point
    return Steered(whole.at(x), passes + _MOST_HESSIAN_PASSES, None)


def _is_like_sample(information: np.ndarray, root: np.ndarray) -> bool:
    """Whether the sample's covariance, ``root @ root.T``, is roughly right in every direction."""
    root = root[:, root.any(0)]
    ratios = np.linalg.eigvalsh(root.T @ information @ root)
    return bool(((ratios > 1 / tols.LIKE_SAMPLE) & (ratios < tols.LIKE_SAMPLE)).all())


def _excess(step: np.ndarray, change: np.ndarray, root: np.ndarray, tol: float) -> float:
    """How many times too long `step` is, for its `change` in the information to be negligible.

    That change moves the errors in proportion to the step, and the estimates to its square.
    """
    covariance, free = root @ root.T, root.any(1)
    shifts = np.diag(covariance @ change[0] @ covariance)[free] / np.diag(covariance)[free]
    remainder = np.abs(step @ change[0] @ root / 2).max() / min(tols.STEERED_ERROR, tol**0.5)
    return np.maximum(np.abs(shifts).max(initial=0) / tols.STEERED_VARIANCE, np.sqrt(remainder))


def _is_borne_out(
    step: np.ndarray,
    change: np.ndarray,
    root: np.ndarray,
    before: Point | None,
    point: Point,
    sample: Batch,
) -> bool:
    """Whether all rows agree with the sample's `change`, as a few of high leverage would not.

    Their slopes at the last two points give the change exactly, along the way between those.
    """
    if np.sqrt(step[0] @ point.information[0] @ step[0]) < tols.STEERED_ERROR:
        return True
    if before is None or not (way := (point.x - before.x)[0]).any():
        return False
    turn, size = point.information[0] @ way, root.any(0).sum()
    exact = 2 * step[0] @ (point.gradient[0] + turn - before.gradient[0])
    misfit = abs(exact - way @ change[0] @ way) / (way @ turn)
    # Beyond its share of the change's entries, which is sampling noise, the misfit may all lie
    # in one direction, of which the way has about one part in `size`.
    entry = np.linalg.norm(root.T @ change[0] @ root) / size
    noise = tols.STEERED_NOISE * entry * 2 * size / np.sqrt(sample.objective.rows)
    return bool(tols.STEERED_CAUTION * size * (misfit - noise) < tols.STEERED_VARIANCE)


def _is_plain(certificate: Certificate, problems: Batch) -> bool:
    on_bound = ~certificate.free & ~problems.held
    is_sound = certificate.is_regular[0] and not certificate.model.is_refined[0]
    return bool(is_sound and not on_bound.any())


def _gradient_steps(
    whole: Batch,
    x: np.ndarray,
    root: np.ndarray,
    contraction: float,
    near: float,
    settings: Settings,
) -> tuple[np.ndarray, Point | None, int]:
    """BFGS steps from the covariance ``root @ root.T``, until `near` or they slow down.

    Returns where they end, the last point at which the slope is known, and their number.
    """
    inverse, best = np.eye(len(root)), None
    step = before = np.zeros(len(root))
    for passes in range(_MOST_GRADIENT_PASSES):
        if not ((whole.lower < x) & (x < whole.upper) | whole.held).all():
            break
        point = whole.at(x, Kind.SLOPE)
        slope = point.gradient[0] @ root
        if passes:
            contraction = float(np.linalg.norm(slope) / np.linalg.norm(before))
        if point.value[0] == -np.inf or not contraction < tols.SLOWEST_CONTRACTION:
            break
        if (curvature := step @ (before - slope)) > 0:
            turn = np.eye(len(root)) - np.outer(step, before - slope) / curvature
            inverse = turn @ inverse @ turn.T + np.outer(step, step) / curvature
        step, before, best = inverse @ slope, slope, point
        x = x + root @ step
        settings.report(point.x[0], np.nan, slope @ step, "gradient")
        if contraction * np.linalg.norm(step) < near:
            return x, best, passes + 1
    return best.x if best else x, None, passes
