"""The one convergence check, whichever solver ran.

A point is a regular maximum if, on the declared scale, the information is positive definite,
the Newton decrement is negligible, and the information barely changes over a short step
that is still far longer than the distance left. A small gradient alone proves nothing: it is
also small on a plateau, on a ridge and on the way to infinity, but there the last test fails.
"""

from typing import NamedTuple

import numpy as np

from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.newton import pressed, reachable
from mlejax.solve.problem import Batch, put, take
from mlejax.solve.quadratic import Quadratic, diagonal, quadratic, transposed
from mlejax.solve.steps import faint_gain, resolution


class Certificate(NamedTuple):
    is_regular: np.ndarray  # in the free coordinates
    free: np.ndarray
    model: Quadratic
    unsteadiness: np.ndarray  # relative change in the information per standard error

    @property
    def root(self) -> np.ndarray:
        """R such that RR' is the covariance. Its columns are steps of one standard error."""
        size = np.maximum(np.abs(self.model.curvatures), tols.LEAST_CURVATURE)
        return self.model.directions / np.sqrt(size)[:, None]

    @property
    def covariance(self) -> np.ndarray:
        return self.root @ transposed(self.root)


def own_scale(point: Point) -> np.ndarray:
    """The inverse of each coordinate's standard error, were the others known."""
    scale = np.sqrt(np.abs(diagonal(point.information)))
    return np.where(scale > tols.LEAST_SCALE, scale, 1.0)


def generic_direction(size: int) -> np.ndarray:
    """A unit vector with no symmetry for a model to share."""
    direction = (1 + np.arange(size) * 0.618 % 1) * (-1.0) ** np.arange(size)
    return direction / np.linalg.norm(direction)


def stationary(problems: Batch, point: Point, tol: np.ndarray | float) -> Certificate:
    """The certificate without the test that the information is steady."""
    free = ~problems.held & ~pressed(problems, point)
    model = quadratic(problems, point, free, own_scale(point))
    is_inside = (np.abs(model.step(model.newton)) <= tols.INSIDE * problems.margin(point.x)).all(1)
    blur = resolution(point, free)
    is_small = model.decrement <= np.maximum(tol, reachable(0.0, blur))
    is_resolved = blur < tols.BLURRED
    is_regular = model.is_concave & is_inside & is_small & is_resolved & np.isfinite(point.value)
    return Certificate(is_regular, free, model, np.zeros(len(free)))


def certify(problems: Batch, point: Point, tol: float, probe: float = tols.PROBE) -> Certificate:
    certificate = stationary(problems, point, max(tol, tols.NOISE_LIMITED))
    i = np.flatnonzero(certificate.is_regular)
    if i.size:
        here, own = take(point, i), take(certificate, i)
        blur = np.sqrt(resolution(here, own.free))
        size = np.maximum(probe, 3 * (np.sqrt(own.model.decrement) + blur))
        misfit = departure(problems[i], here, own, probe_step(own, size))
        worst = np.linalg.norm(misfit.information, axis=2).max(1)
        certificate.is_regular[i] = (
            (worst < np.maximum(tols.STEADY, 3 * size))
            & (np.abs(misfit.gradient).max(1) < tols.STEADY * size + 3 * blur)
            & (np.abs(misfit.value) < tols.STEADY_VALUE * faint_gain(here) + 6 * blur)
        )
        certificate.unsteadiness[i] = worst / size
        certificate.is_regular[i] &= _is_steady_near_bound(problems[i], here, own)
    return certificate


def _is_steady_near_bound(problems: Batch, point: Point, certificate: Certificate) -> np.ndarray:
    """For a maximum very near a bound, whether the information is steady at three more points.

    Rounding there can make a tiny peak on a slope to the bound, and pass one probe by chance.
    """
    errors = np.sqrt((certificate.root**2).sum(2))
    gaps = problems.margin(point.x) / errors
    holds = np.ones(len(gaps), bool)
    if not (i := np.flatnonzero((gaps < tols.TOUCHING).any(1))).size:
        return holds
    j, own = np.nanargmin(gaps[i], axis=1), take(certificate, i)
    whole_gap = own.covariance[np.arange(len(i)), j] * (gaps[i, j] / errors[i, j])[:, None]
    for share in (0.013, -0.009, 0.005):
        misfit = departure(problems[i], take(point, i), own, share * whole_gap)
        holds[i] &= np.abs(misfit.information).max((1, 2)) < tols.STEADY
    return holds


def probe_step(certificate: Certificate, size: np.ndarray | float) -> np.ndarray:
    """A step of `size` standard errors that has a part in every direction, and goes uphill."""
    slopes = certificate.model.slopes
    signs = np.copysign(generic_direction(slopes.shape[1]), slopes) * np.reshape(size, (-1, 1))
    return (certificate.root @ signs[..., None])[..., 0]


def departure(problems: Batch, point: Point, certificate: Certificate, step: np.ndarray) -> Point:
    """How the function after `step` differs from the quadratic, in units of standard errors.

    It is NaN where the function is not finite.
    """
    x, root, model = point.x, certificate.root, certificate.model
    beside = np.clip(x + step, (x + problems.lower) / 2, (x + problems.upper) / 2)
    here, there = _whitened(point, root), _whitened(point, root)
    if (plain := ~model.is_refined).any():
        put(there, plain, _whitened(problems[plain].at(beside[plain]), root[plain]))
    if (refined := ~plain).any():
        for end, at in ((here, x), (there, beside)):
            put(end, refined, problems[refined].at(at[refined], basis=root[refined]))
    moved = beside - x  # as rounded
    turn = (point.information @ moved[..., None])[..., 0]
    gain = (moved * (point.gradient - turn / 2)).sum(1)
    # For a refined problem this product has lost its digits, so only the information is compared.
    slopes = there.gradient - here.gradient + (turn[:, None] @ root)[:, 0]
    blank = np.where(np.isfinite(there.value), 0.0, np.nan)
    return Point(
        beside,
        there.value - here.value - np.where(plain, gain, 0.0) + blank,
        np.where(plain[:, None], slopes, 0.0) + blank[:, None],
        there.information - here.information + blank[:, None, None],
    )


def _whitened(point: Point, root: np.ndarray) -> Point:
    slopes = (point.gradient[:, None] @ root)[:, 0]
    information = transposed(root) @ point.information @ root
    return Point(point.x.copy(), point.value.copy(), slopes, information)
