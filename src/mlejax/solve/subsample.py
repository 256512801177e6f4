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
from mlejax.solve.quadratic import diagonal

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
    pilot = newton(sample, sample.at(x), rough).point
    guide = stationary(sample, pilot, size)
    failure = Steered(None, 0, None)
    if not _is_plain(guide, sample):
        return failure
    root = guide.root[0] * np.sqrt(share)
    x = pilot.x + guide.model.step(guide.model.newton)
    contraction = np.sqrt(2 * size / share / whole.objective.rows)  # expected, of a step's error
    x, passes = _gradient_steps(whole, x, root, contraction, settings)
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
        change = (sample.at(pilot.x + step).information - pilot.information) / share
        change *= np.outer(guide.free[0], guide.free[0])
        if _is_negligible(step, change, exact, settings.tol):
            value = point.value + exact.model.decrement / 2
            gradient = point.gradient - step @ point.information[0]
            point = Point(x, value, gradient, point.information + change)
            return Steered(point, steps + 1, stationary(whole, point, settings.tol))
    return Steered(whole.at(x), passes + _MOST_HESSIAN_PASSES, None)


def _is_like_sample(information: np.ndarray, root: np.ndarray) -> bool:
    """Whether the sample's covariance, ``root @ root.T``, is roughly right in every direction."""
    root = root[:, root.any(0)]
    ratios = np.linalg.eigvalsh(root.T @ information @ root)
    return bool(((ratios > 1 / tols.LIKE_SAMPLE) & (ratios < tols.LIKE_SAMPLE)).all())


def _is_negligible(step: np.ndarray, change: np.ndarray, exact: Certificate, tol: float) -> bool:
    """Whether the `change` in the information over `step` hardly moves the errors and estimates."""
    covariance, free = exact.covariance, exact.free[0]
    shifts = diagonal(covariance @ change @ covariance)[0, free] / diagonal(covariance)[0, free]
    remainder = step @ change[0] @ exact.root[0] / 2
    budget = min(tols.STEERED_ERROR, tol**0.5)
    are_errors_steady = (np.abs(shifts) < tols.STEERED_VARIANCE).all()
    return bool(are_errors_steady and (np.abs(remainder) < budget).all())


def _is_plain(certificate: Certificate, problems: Batch) -> bool:
    on_bound = ~certificate.free & ~problems.held
    is_sound = certificate.is_regular[0] and not certificate.model.is_refined[0]
    return bool(is_sound and not on_bound.any())


def _gradient_steps(
    whole: Batch, x: np.ndarray, root: np.ndarray, contraction: float, settings: Settings
) -> tuple[np.ndarray, int]:
    """BFGS steps from the covariance ``root @ root.T``, while they converge quickly."""
    inverse, best = np.eye(len(root)), x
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
        step, before, best = inverse @ slope, slope, x
        x = x + root @ step
        settings.report(point.x[0], np.nan, slope @ step, "gradient")
        if contraction * np.linalg.norm(step) < tols.NEAR_ENOUGH:
            return x, passes + 1
    return best, passes
