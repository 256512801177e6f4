"""The convergence check for one problem with too many parameters to form the Hessian.

It asks what the certificate asks, using products with the Hessian: is the Newton decrement
negligible, and does the curvature stay put over the last step?
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from mlejax.evaluate.objective import Point
from mlejax.solve.first_order import Unconstrained, line_search
from mlejax.solve.problem import Problems, Settings

_PROBES = 6
_INNER_ITERATIONS = 500


class Finish(NamedTuple):
    point: Point
    iterations: int
    decrement: float
    is_stationary: bool
    drift: np.ndarray  # -1 or 1 for a coordinate whose curvature is vanishing as it moves, else 0


def newton_cg(
    problems: Problems, x: np.ndarray, settings: Settings, rng: np.random.Generator
) -> Finish:
    """Take up to ``settings.max_iter`` Newton steps, each solved by conjugate gradients."""
    space, size = Unconstrained.around(problems, x), x.shape[1]
    point = space.at(np.zeros_like(x))
    probes = rng.choice([-1.0, 1.0], (_PROBES, size))
    unit, iterations = np.ones(size), 0
    while True:
        # Twice, because the first estimate of the units sets the differencing steps of the second.
        for _ in range(1 if iterations else 2):
            unit = unit / np.sqrt(_row_sizes(_product(space, point.x, unit), probes))
        product, slope = _product(space, point.x, unit), point.gradient[0] * unit
        solved, failed = cg(
            LinearOperator((size, size), product, dtype=float),
            slope,
            rtol=1e-3,
            maxiter=_INNER_ITERATIONS,
        )
        decrement, step = float(slope @ solved), (solved * unit)[None]
        settings.report(point.value, np.array([decrement]), "newton-cg")
        is_stationary = not failed and 0 <= decrement < max(
            settings.tol, 1e-15 * abs(point.value[0])
        )
        if is_stationary or iterations >= settings.max_iter or not decrement > 0:
            break
        point, has_moved = line_search(space, point, step)
        if not has_moved[0]:
            break
        iterations += 1
    before, after = (
        _row_sizes(_product(space, y, unit), probes) for y in (point.x, point.x + step)
    )
    drift = np.sign(step[0]) * ((after < 0.7 * before) if is_stationary else 1)
    return Finish(
        problems.at(space.x(point.x), "gradient"), iterations, decrement, is_stationary, drift
    )


def _product(
    space: Unconstrained, y: np.ndarray, unit: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Multiplication by the information, in `unit`s, as a central difference of gradients."""

    def product(vector: np.ndarray) -> np.ndarray:
        step = vector * unit
        length = 1e-4 / max(np.abs(vector).max(), np.abs(step).max(), 1e-300)
        down, up = (space.at(y + side * length * step).gradient[0] for side in (-1, 1))
        return unit * (down - up) / (2 * length)

    return product


def _row_sizes(product: Callable[[np.ndarray], np.ndarray], probes: np.ndarray) -> np.ndarray:
    sizes = np.sqrt(np.mean([product(probe) ** 2 for probe in probes], axis=0))
    return np.where(sizes > 0, sizes, 1.0)
