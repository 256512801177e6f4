"""The one convergence check, whichever solver ran.

A point is a regular maximum if, on the declared scale, the information is positive definite,
the Newton decrement is negligible, and the information barely changes over a short step
that is still far longer than the distance left. A small gradient alone proves nothing: it is
also small on a plateau, on a ridge and on the way to infinity, but there the last test fails.
"""

from typing import NamedTuple

import numpy as np

from mlejax.evaluate.objective import Point
from mlejax.solve.newton import pressed, reachable, resolution
from mlejax.solve.problem import Problems, take
from mlejax.solve.quadratic import Quadratic, diagonal, quadratic, transposed

PROBE = 1e-4  # standard errors
STEADY = 0.1
NOISE_LIMITED = 1e-8  # a decrement that is accepted where no step can reduce it


class Certificate(NamedTuple):
    is_regular: np.ndarray  # in the free coordinates
    free: np.ndarray
    model: Quadratic
    unsteadiness: np.ndarray  # relative change in the information per standard error

    @property
    def root(self) -> np.ndarray:
        """R such that RR' is the covariance. Its columns are steps of one standard error."""
        size = np.maximum(np.abs(self.model.curvatures), 1e-100)
        return self.model.directions / np.sqrt(size)[:, None]

    @property
    def covariance(self) -> np.ndarray:
        return self.root @ transposed(self.root)


def own_scale(point: Point) -> np.ndarray:
    scale = np.sqrt(np.abs(diagonal(point.information)))
    return np.where(scale > 1e-150, scale, 1.0)


def generic_direction(size: int) -> np.ndarray:
    """A unit vector with no symmetry for a model to share."""
    direction = (1 + np.arange(size) * 0.618 % 1) * (-1.0) ** np.arange(size)
    return direction / np.linalg.norm(direction)


def stationary(problems: Problems, point: Point, tol: np.ndarray | float) -> Certificate:
    """The certificate without its last test."""
    free = ~problems.held & ~pressed(problems, point)
    model = quadratic(problems, point, free, own_scale(point))
    margin = np.minimum(point.x - problems.lower, problems.upper - point.x)
    is_inside = (np.abs(model.step(model.newton)) <= 0.1 * margin).all(1)
    is_small = model.decrement <= np.maximum(tol, reachable(0.0, point, free))
    is_resolved = resolution(point, free) < 1e-2
    is_regular = model.is_concave & is_inside & is_small & is_resolved & np.isfinite(point.value)
    return Certificate(is_regular, free, model, np.zeros(len(free)))


def certify(problems: Problems, point: Point, tol: float, probe: float = PROBE) -> Certificate:
    certificate = stationary(problems, point, max(tol, NOISE_LIMITED))
    i = np.flatnonzero(certificate.is_regular)
    if i.size:
        here, own = take(point, i), take(certificate, i)
        size = np.maximum(probe, 10 * np.sqrt(own.model.decrement + resolution(here, own.free)))
        change = information_change(problems[i], here, own, probe_step(own, size))
        worst = np.linalg.norm(change, axis=2).max(1)
        certificate.is_regular[i] = worst < STEADY
        certificate.unsteadiness[i] = worst / size
    return certificate


def probe_step(certificate: Certificate, size: np.ndarray | float) -> np.ndarray:
    """A step of `size` standard errors that has a part in every direction, and goes uphill."""
    slopes = certificate.model.slopes
    signs = np.copysign(generic_direction(slopes.shape[1]), slopes) * np.reshape(size, (-1, 1))
    return (certificate.root @ signs[..., None])[..., 0]


def information_change(
    problems: Problems, point: Point, certificate: Certificate, step: np.ndarray
) -> np.ndarray:
    """The change in the information over `step`, in units of the information itself."""
    x, root = point.x, certificate.root
    beside = np.clip(x + step, (x + problems.lower) / 2, (x + problems.upper) / 2)
    change, is_finite = np.empty_like(root), np.empty(len(x), bool)
    if (plain := ~certificate.model.is_refined).any():
        there = problems[plain].at(beside[plain])
        difference = there.information - point.information[plain]
        change[plain] = transposed(root[plain]) @ difference @ root[plain]
        is_finite[plain] = np.isfinite(there.value)
    if (refined := ~plain).any():
        here, there = (problems[refined].at(at[refined], basis=root[refined]) for at in (x, beside))
        change[refined] = there.information - here.information
        is_finite[refined] = np.isfinite(there.value)
    return np.where(is_finite[:, None, None], change, np.nan)
