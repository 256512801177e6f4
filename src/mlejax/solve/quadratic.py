"""The quadratic model of the log-likelihood around a point, and the steps that it suggests."""

from typing import NamedTuple

import numpy as np

from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.charts import HostChart
from mlejax.solve.problem import Batch

_HUGE = 1e150  # stands in for an infinite curvature
_CHOLESKY_FROM = 40  # parameters


class Quadratic(NamedTuple):
    """``slopes @ u - curvatures @ u**2 / 2`` is the gain from the step ``directions @ u``."""

    directions: np.ndarray
    curvatures: np.ndarray
    slopes: np.ndarray
    is_null: np.ndarray  # for each direction
    is_refined: np.ndarray

    @property
    def is_concave(self) -> np.ndarray:
        return ((self.curvatures > 0) & ~self.is_null).all(1)

    @property
    def is_saddle(self) -> np.ndarray:
        return self.curvatures.min(1) < tols.SADDLE

    @property
    def newton(self) -> np.ndarray:
        """The Newton step, with each curvature taken as positive."""
        return self.slopes / np.maximum(np.abs(self.curvatures), tols.LEAST_CURVATURE)

    @property
    def decrement(self) -> np.ndarray:
        """The squared distance to the maximum, in standard errors."""
        return (self.slopes * self.newton).sum(1)

    def gain(self, u: np.ndarray) -> np.ndarray:
        return (u * (self.slopes - 0.5 * self.curvatures * u)).sum(1)

    def step(self, u: np.ndarray) -> np.ndarray:
        return (self.directions @ u[..., None])[..., 0]


def diagonal(matrices: np.ndarray) -> np.ndarray:
    return matrices.diagonal(0, 1, 2)


def transposed(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-1, -2)


def quadratic(
    problems: Batch,
    point: Point,
    free: np.ndarray,
    scale: np.ndarray,
    path: HostChart | None = None,
    damping: np.ndarray | float = 0.0,
) -> Quadratic:
    """The model in the `free` coordinates, along `path`, with steps in units of `scale`."""
    rate, bend = (1.0, 0.0) if path is None else (path.rate, path.bend)
    unit = np.where(free, 1 / scale, 0.0)
    reach = rate * unit
    gradient = point.gradient * reach
    extra = np.where(free, (damping * unit - gradient * bend) * unit, 1.0)
    matrix = point.information * reach[:, None] * reach[:, :, None]
    np.einsum("ijj->ij", matrix)[:] += extra
    if not np.isfinite(matrix).all():
        matrix = np.nan_to_num(matrix, posinf=_HUGE, neginf=-_HUGE)
    curvatures, basis = _diagonalised(matrix)
    slopes = (gradient[:, None] @ basis)[:, 0]
    is_refined, sizes = np.zeros(len(free), bool), np.abs(curvatures)
    largest = sizes.max(1, keepdims=True)
    if not (is_weak := sizes < tols.ILL_CONDITIONED * largest + tols.NULL * 2).any():
        return Quadratic(basis * unit[:, :, None], curvatures, slopes, is_weak, is_refined)
    for _ in range(2):
        share = np.abs(curvatures) / largest
        i = np.flatnonzero(share.min(1) < tols.ILL_CONDITIONED)
        if not i.size or not problems.objective.can_refine:
            break
        factor = tols.STRETCH_TO / np.maximum(share[i], tols.STRETCH_FROM)
        stretched = basis[i] * np.sqrt(np.maximum(factor, 1.0))[:, None]
        again = problems[i].at(point.x[i], basis=stretched * reach[i, :, None])
        matrix = again.information + transposed(stretched) @ (stretched * extra[i, :, None])
        good = np.isfinite(again.value)
        i, stretched = i[good], stretched[good]
        curvatures[i], turn = np.linalg.eigh(matrix[good])
        basis[i], is_refined[i] = stretched @ turn, True
        slopes[i] = (again.gradient[good, None] @ turn)[:, 0]
    length = np.linalg.norm(basis, axis=1)
    rounding = length * (1 + np.linalg.norm(gradient, axis=1, keepdims=True))
    is_null = np.abs(curvatures) <= tols.NULL * np.maximum(largest, 1.0) * length**2
    # A slope that is only rounding, over a tiny curvature, would be a huge step.
    noise = np.where(is_null, tols.NULL_SLOPE, np.where(length > 2, tols.ROUNDING, 0.0)) * rounding
    slopes = np.where(np.abs(slopes) <= noise, 0.0, slopes)
    return Quadratic(basis * unit[:, :, None], curvatures, slopes, is_null, is_refined)


def _diagonalised(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Values and a basis V such that V'MV is diagonal: by Cholesky if large and safe."""
    if matrices.shape[1] < _CHOLESKY_FROM:
        return np.linalg.eigh(matrices)
    values, bases = np.ones(matrices.shape[:2]), np.empty_like(matrices)
    for i, matrix in enumerate(matrices):
        try:
            inverse = _inverse_of_lower(np.linalg.cholesky(matrix))
        except np.linalg.LinAlgError:
            inverse = np.full(matrix.shape, np.inf)
        if np.sum(inverse**2) * np.abs(matrix).sum(1).max() * tols.ILL_CONDITIONED <= 1:
            bases[i] = inverse.T
        else:
            values[i], bases[i] = np.linalg.eigh(matrix)
    return values, bases


def _inverse_of_lower(factor: np.ndarray) -> np.ndarray:
    """By halves, in NumPy: SciPy's LAPACK is slow to import and has a thread pool of its own."""
    half, inverse = len(factor) // 2, np.zeros_like(factor)
    if half < 16:
        return np.linalg.inv(factor)
    first = inverse[:half, :half] = _inverse_of_lower(factor[:half, :half])
    second = inverse[half:, half:] = _inverse_of_lower(factor[half:, half:])
    inverse[half:, :half] = -second @ factor[half:, :half] @ first
    return inverse
