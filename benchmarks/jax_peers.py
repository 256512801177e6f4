"""What a JAX user would write without mlejax: optimistix, or Newton on `jax.hessian`."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import expit, logit

from benchmarks.models import Likelihood
from benchmarks.workload import Answer, Contender, Data, Run, tolerance_for

# For each declaration: from its start to free values, and from free values back.
TRANSFORMS = {
    "real": (np.asarray, lambda free: free),
    "positive": (np.log, jnp.exp),
    "bounded": (logit, expit),  # every bounded parameter here lies in (0, 1)
    "ordered": (
        lambda start: np.append(start[0], np.log(np.diff(start))),
        lambda free: jnp.cumsum(jnp.append(free[0], jnp.exp(free[1:]))),
    ),
}


class Unconstrained:
    """A likelihood as a loss in one flat vector of free values."""

    def __init__(self, likelihood: Likelihood, data: Data) -> None:
        self.terms = likelihood.terms
        self.layout = {}
        starts = []
        for name, (kind, *arguments) in likelihood.parameters.items():
            if kind == "coefficients":
                kind, arguments = "real", [np.zeros((data["X"].shape[-1], *arguments[1:]))]
            release, constrain = TRANSFORMS[kind]
            start = np.asarray(release(arguments[-1]))
            offset = sum(map(len, starts))
            self.layout[name] = slice(offset, offset + start.size), start.shape, constrain
            starts.append(start.ravel())
        self.start = np.concatenate(starts)

    def natural(self, free: Any) -> dict[str, Any]:
        return {
            name: constrain(free[where].reshape(shape))
            for name, (where, shape, constrain) in self.layout.items()
        }

    def loss(self, free: Any, data: Data) -> Any:
        return -self.terms(**self.natural(free), **data).sum()

    def estimates_and_errors(
        self, free: Any, hessian: Any, invert: Any = jnp.linalg.inv
    ) -> tuple[Any, Any]:
        """On the natural scale, by the delta method."""

        def flat(free: Any) -> Any:
            return jnp.concatenate([value.ravel() for value in self.natural(free).values()])

        jacobian = jax.jacfwd(flat)(free)
        return flat(free), jnp.sqrt((jacobian @ invert(hessian) * jacobian).sum(axis=1))

    def bfgs(self, max_steps: int = 1000) -> Callable[[Data], tuple[Any, Any]]:
        """A function from data to the free values at the maximum, and whether it was reached."""
        import optimistix as optx

        def solve(data: Data) -> tuple[Any, Any]:
            rows = max(len(column) for column in data.values())
            solution = optx.minimise(
                lambda free, data: self.loss(free, data) / rows,
                optx.BFGS(rtol=0, atol=tolerance_for(rows)),
                jnp.asarray(self.start),
                data,
                max_steps=max_steps,
                throw=False,
            )
            return solution.value, solution.result == optx.RESULTS.successful

        return solve


def _hessian_in_blocks(hessian: Callable[..., Any], free: Any, data: Data) -> np.ndarray:
    """Blocks that stay in the cache, a thread a core: faster on a CPU than one call."""
    rows = len(data["y"])
    size = next(size for size in range(4096, 0, -1) if rows % size == 0)  # one compilation

    def block(first: int) -> np.ndarray:
        part = {name: column[first : first + size] for name, column in data.items()}
        return np.asarray(hessian(free, part))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return block(0) + sum(pool.map(block, range(size, rows, size)))


def optimistix(
    likelihood: Likelihood,
    errors: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
    in_blocks: bool = True,
) -> Contender:
    """BFGS, then one Hessian, or `errors(X, beta)` where the model has a cheaper formula."""

    def prepare(data: Data) -> Run:
        problem = Unconstrained(likelihood, data)
        solve = jax.jit(problem.bfgs())
        hessian = jax.jit(jax.hessian(problem.loss))
        finish = jax.jit(problem.estimates_and_errors)

        def run() -> Answer:
            on_device = jax.device_put(data)
            free, success = solve(on_device)
            if not success:
                raise RuntimeError("BFGS did not converge")
            if errors:
                return Answer(np.asarray(free), errors(data["X"], np.asarray(free)))
            if in_blocks:
                return Answer(
                    *jax.device_get(finish(free, _hessian_in_blocks(hessian, free, data)))
                )
            return Answer(*jax.device_get(finish(free, hessian(free, on_device))))

        return run

    return Contender("optimistix BFGS", prepare)


def newton(likelihood: Likelihood) -> Contender:
    """Newton steps on `jax.hessian`, halved where the loss rises."""

    def prepare(data: Data) -> Run:
        problem = Unconstrained(likelihood, data)
        finish = jax.jit(problem.estimates_and_errors)

        @jax.jit
        def derivatives(free: Any, data: Data) -> Any:
            def with_value(free: Any) -> Any:
                value, gradient = jax.value_and_grad(problem.loss)(free, data)
                return gradient, (value, gradient)

            return jax.jacfwd(with_value, has_aux=True)(free)

        def run() -> Answer:
            on_device = jax.device_put(data)
            free, step, lowest = problem.start, 0.0, np.inf
            for _ in range(100):
                hessian, (value, gradient) = jax.device_get(derivatives(free + step, on_device))
                if not value <= lowest + 1e-12 * abs(lowest):
                    step /= 2
                    continue
                free, lowest = free + step, value
                curvatures, axes = np.linalg.eigh(hessian)
                step = -axes @ (gradient @ axes / np.abs(curvatures))
                if -gradient @ step < 0.1:  # at this many rows, the last step needs no check
                    return Answer(*jax.device_get(finish(free + step, hessian)))
            raise RuntimeError("Newton did not converge")

        return run

    return Contender("Newton on jax.hessian", prepare)


def _invert_small(matrix: Any) -> Any:
    """Unrolled Gauss-Jordan, NaN unless positive definite.

    It avoids LAPACK: with batched LAPACK calls, large chunks on a thread a core can hang XLA.
    """
    size = len(matrix)
    both = jnp.hstack([matrix, jnp.eye(size)])
    for k in range(size):
        row = both[k] / jnp.where(both[k, k] > 0, both[k, k], jnp.nan)
        both = both - jnp.outer(both[:, k] - np.eye(size)[k], row)
    return both[:, size:]


def vmapped_optimistix(
    likelihood: Likelihood,
    chunk: int,
    subset: int | None = None,
    shared: tuple[str, ...] = (),
) -> Contender:
    """BFGS and one Hessian under `vmap`, on chunks of datasets, a thread a core."""

    def prepare(data: Data) -> Run:
        problem = Unconstrained(likelihood, data)
        solve = problem.bfgs(max_steps=80)  # a whole chunk waits for its slowest fit
        common = {name: data[name] for name in shared}
        stacked = {name: column[:subset] for name, column in data.items() if name not in shared}
        count = min(map(len, stacked.values()))
        size = min(chunk, count)

        @jax.jit
        @jax.vmap
        def fit(own: Data) -> tuple[Any, Any]:
            free, success = solve(own | common)
            hessian = jax.hessian(problem.loss)(free, own | common)
            estimates, errors = problem.estimates_and_errors(free, hessian, _invert_small)
            return estimates, jnp.where(success, errors, jnp.nan)

        def fit_chunk(first: int) -> np.ndarray:
            begin = min(first, count - size)  # the last chunk overlaps, so as not to recompile
            part = {name: column[begin : begin + size] for name, column in stacked.items()}
            return np.stack(jax.device_get(fit(part)))[:, first - begin :]

        def run() -> Answer:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                parts = list(pool.map(fit_chunk, range(0, count, size)))
            return Answer(*np.concatenate(parts, axis=1))

        return run

    return Contender(f"vmapped optimistix BFGS, chunks of {chunk:,}", prepare)
