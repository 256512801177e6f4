"""Choosing the fewest coordinates to hold so that the rest have a regular maximum."""

import numpy as np

from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.certificate import Certificate, departure, own_scale, probe_step
from mlejax.solve.problem import Batch, take
from mlejax.solve.quadratic import diagonal

_PREFERENCE = 1e-6  # relative; it only breaks ties


def suspects(problems: Batch, point: Point, certificate: Certificate) -> np.ndarray:
    """One coordinate for each direction whose curvature is absent or still changing."""
    model = certificate.model
    is_flat = model.is_null | (model.curvatures <= 0)
    # With these curvatures the flat directions have zero length, and do not blur the rest.
    curvatures = np.where(is_flat, np.inf, model.curvatures)
    curved = certificate._replace(model=model._replace(curvatures=curvatures))
    step = curved.model.step(curved.model.newton)
    change = np.nan_to_num(departure(problems, point, curved, step).information, posinf=0, neginf=0)
    amounts, turns = np.linalg.eigh(change + is_flat[:, None] * np.eye(step.shape[1]))
    directions = np.where(is_flat[:, None], model.directions, curved.root) @ turns
    chosen = _pivots(directions * own_scale(point)[..., None], np.abs(amounts) > tols.STEADY)

    # Failing that, the coordinate that the step would take furthest towards its bound.
    crossing = np.where(certificate.free, np.abs(step) / problems.margin(point.x), 0.0)
    i = np.flatnonzero(~chosen.any(1) & (crossing.max(1) > tols.INSIDE))
    chosen[i, crossing[i].argmax(1)] = True

    if (i := np.flatnonzero(~chosen.any(1))).size:
        chosen[i] = _least_quadratic(problems[i], take(point, i), take(certificate, i))
    return chosen & certificate.free


def _least_quadratic(problems: Batch, point: Point, certificate: Certificate) -> np.ndarray:
    """A coordinate for the direction in which the certificate's probe is least quadratic."""
    misfit = departure(problems, point, certificate, probe_step(certificate, tols.PROBE))
    amounts = np.abs(diagonal(misfit.information)) + np.abs(misfit.gradient) / tols.PROBE
    is_finite = np.isfinite(amounts).all(1)
    amounts = np.where(is_finite[:, None], amounts, 1 / certificate.model.curvatures)
    directions = certificate.root * own_scale(point)[..., None]
    worst = (amounts * directions.any(1)).argmax(1)
    return _pivots(directions, np.arange(amounts.shape[1]) == worst[:, None])


def _pivots(directions: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Coordinates that between them fix the `wanted` columns of `directions`, by pivoted QR."""
    lengths = np.linalg.norm(directions, axis=1, keepdims=True)
    left = np.where(wanted[:, None] & (lengths > 0), directions / lengths, 0.0)
    left = left[:, :, wanted.any(0)]
    chosen, rows = np.zeros(wanted.shape, bool), np.arange(len(left))
    # Among equals prefer the last, as statistical software drops the later of collinear columns.
    preference = 1 + _PREFERENCE * np.arange(wanted.shape[1]) / wanted.shape[1]
    for count in range(wanted.sum(1).max()):
        weights = np.linalg.norm(left, axis=2) * preference
        j = weights.argmax(1)
        is_needed = (count < wanted.sum(1)) & (weights[rows, j] > tols.LEAST_PIVOT)
        chosen[rows[is_needed], j[is_needed]] = True
        pivot = np.nan_to_num(left[rows, j] / np.linalg.norm(left[rows, j], axis=1, keepdims=True))
        left = left - (left @ pivot[..., None]) * pivot[:, None]
    return chosen
