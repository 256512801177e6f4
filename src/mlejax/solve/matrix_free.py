"""The convergence check for one problem with too many parameters to form the Hessian.

It asks what the certificate asks, using products with the Hessian: is the Newton decrement
negligible, does no direction curve upwards, and does the curvature stay put over the last step?
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from mlejax.compile.derivatives import Kind
from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.first_order import Unconstrained, lbfgs, line_search
from mlejax.solve.problem import Batch, Settings

_PROBES = 6
_INNER_ITERATIONS = 500
_KRYLOV_SIZE = 20
_ESCAPE_STEPS = 1000
Product = Callable[[np.ndarray], np.ndarray]


class Finish(NamedTuple):
    point: Point
    iterations: int
    decrement: float
    is_stationary: bool
    drift: np.ndarray  # -1 or 1 for a coordinate whose curvature is vanishing as it moves, else 0
    is_idle: np.ndarray  # the coordinates that have no curvature at all


def newton_cg(
    problems: Batch, x: np.ndarray, settings: Settings, rng: np.random.Generator
) -> Finish:
    """Take up to ``settings.max_iter`` Newton steps, each solved by conjugate gradients."""
    space, size = Unconstrained.around(problems, x), x.shape[1]
    point = space.at(np.zeros_like(x))
    probes = rng.choice([-1.0, 1.0], (_PROBES, size))
    unit, iterations = np.ones(size), 0
    while True:
        # Twice, because the first estimate of the units sets the differencing steps of the second.
        for _ in range(1 if iterations else 2):
            unit = unit / np.sqrt(_row_norms(_product(space, point.x, unit), probes))
        product = _product(space, point.x, unit)
        step, decrement, is_solved = _newton_step(product, point.gradient[0], unit)
        settings.report(space.x(point.x)[0], point.value[0], decrement, "newton-cg")
        tol = max(settings.tol, tols.CG_FLOOR * abs(point.value[0]))
        is_stationary = is_solved and 0 <= decrement < tol
        rising = _upward_direction(product, rng.standard_normal((size,))) if is_stationary else None
        if rising is not None:
            is_stationary, step = False, (rising * unit)[None]
        if is_stationary or iterations >= settings.max_iter or not np.isfinite(decrement):
            break
        uphill = np.copysign(1.0, (step * point.gradient).sum())
        point, has_moved = line_search(space, point, uphill * step)
        if not has_moved[0]:
            break
        if rising is not None:  # around a saddle, conjugate gradients are of no use
            away = lbfgs(problems, space.x(point.x), replace(settings, max_iter=_ESCAPE_STEPS))
            space, unit = Unconstrained.around(problems, away.x), np.ones(size)
            point = space.at(np.zeros_like(x))
        iterations += 1
    before, after = (_product(space, y, unit) for y in (point.x, point.x + step))
    fades = _row_norms(after, probes) < tols.CG_FADING * _row_norms(before, probes)
    drift = np.sign(step[0]) * (fades if is_stationary else 1)
    is_idle = before(rng.standard_normal((size,))) == 0
    point = problems.at(space.x(point.x), Kind.GRADIENT)
    return Finish(point, iterations, decrement, is_stationary, drift, is_idle)


def _newton_step(
    product: Product, gradient: np.ndarray, unit: np.ndarray
) -> tuple[np.ndarray, float, bool]:
    """The step, its decrement, and whether conjugate gradients converged."""
    information = scipy.sparse.linalg.LinearOperator((len(unit), len(unit)), product, dtype=float)
    solved, failed = scipy.sparse.linalg.cg(
        information, gradient * unit, rtol=tols.CG_RESIDUAL, maxiter=_INNER_ITERATIONS
    )
    return (solved * unit)[None], float(gradient * unit @ solved), not failed


def _upward_direction(product: Product, vector: np.ndarray) -> np.ndarray | None:
    """A direction of upward curvature, as at a saddle, if a few Lanczos steps show one."""
    basis, images = np.zeros((2, _KRYLOV_SIZE, len(vector)))
    for k in range(_KRYLOV_SIZE):
        for _ in range(2):  # once leaves too much rounding
            vector = vector - (basis @ vector) @ basis
        if not (length := np.linalg.norm(vector)) > tols.KRYLOV_BREAKDOWN:
            break
        basis[k] = vector / length
        vector = images[k] = product(basis[k])
    curvatures, turns = np.linalg.eigh(basis @ images.T)
    return turns[:, 0] @ basis if curvatures[0] < tols.SADDLE else None


def _product(space: Unconstrained, y: np.ndarray, unit: np.ndarray) -> Product:
    """Multiplication by the information, in `unit`s, as a central difference of gradients."""

    def product(vector: np.ndarray) -> np.ndarray:
        step = vector * unit
        length = tols.CG_DIFFERENCE / max(np.abs(vector).max(), np.abs(step).max(), tols.TINY)
        down, up = (space.at(y + side * length * step).gradient[0] for side in (-1, 1))
        return unit * (down - up) / (2 * length)

    return product


def _row_norms(product: Product, probes: np.ndarray) -> np.ndarray:
    """The norm of each row of the matrix, estimated from its products with random signs."""
    sizes = np.sqrt(np.mean([product(probe) ** 2 for probe in probes], axis=0))
    return np.where(sizes > 0, sizes, 1.0)
