"""Many datasets as one objective, with the compiled solver that goes with it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.evaluate.compiling import Style, kernel, signature
from mlejax.evaluate.kernels import Kernels
from mlejax.evaluate.lanes import LaneForm, Lanes
from mlejax.evaluate.objective import Objective
from mlejax.evaluate.threads import in_parallel
from mlejax.solve.lockstep import Rules, Status, estimates, lockstep

_MOST_COMPILED = 24  # parameters; beyond that, LAPACK on the host is as fast
_COMPILED_FROM = 64  # datasets; fewer do not repay the compilation
_COMPILED_FROM_ROWS = 2**15  # unless they have room for this many rows between them

# (datasets, lanes) -> those datasets, with the last one repeated to fill the lanes
Supply = Callable[[np.ndarray, int], Lanes]


class Chunk(NamedTuple):
    """What the compiled solver made of some datasets."""

    datasets: np.ndarray
    brief: np.ndarray  # for each: status, iterations, value, then x, then the errors
    details: Any  # left on the device: value, gradient, information and covariance


class LaneObjective(Objective):
    """`supply` numbers the datasets; `count` says how many of them this objective will meet."""

    def __init__(self, form: LaneForm, supply: Supply, count: int, devices: Sequence[Any]) -> None:
        self.form, self.supply, self.devices = form, supply, devices
        self.cost, self.rows, size = form.cost, form.rows, form.likelihood.size
        is_worth_it = count >= _COMPILED_FROM or count * form.rows >= _COMPILED_FROM_ROWS
        self.is_compiled = size <= _MOST_COMPILED and is_worth_it
        self.is_on_host = (
            len(devices) == 1 and devices[0] == jax.local_devices()[0] and form.platform == "cpu"
        )
        values = form.width + size**2
        most = (2**17, 256) if form.platform == "cpu" else (2**23, 2**16)
        wanted = min(most[0] / values, most[1], 16 ** np.ceil(np.log2(max(count, 2)) / 4))
        self.lanes = 2 ** int(np.log2(max(wanted, min(8, count) if self.is_compiled else 1)))
        self._few_lanes = min(self.lanes, 256 if form.platform == "cpu" else 2048)
        axes = (0, 0, form.axes)
        self._kernels = Kernels(
            form.parts,
            form.key and (form.key, form.rows),
            form.width * self._few_lanes,
            form.cost * count,
            form.platform,
            axes,
        )
        self._solvers: dict[Any, Callable[..., Any]] = {}

    def _each_chunk(
        self, function: Callable[[slice, Any], Any], count: int, lanes: int
    ) -> Iterator[Any]:
        """`function` of each run of `lanes` positions and a device for it, on all cores."""
        tasks = [
            (slice(first, first + lanes), self.devices[i % len(self.devices)])
            for i, first in enumerate(range(0, count, lanes))
        ]
        apply = map if self.form.likelihood.calls_lapack else in_parallel
        return apply(lambda task: function(*task), tasks)

    def _placed(
        self, x: np.ndarray, datasets: np.ndarray, lanes: int, device: Any
    ) -> tuple[np.ndarray, Lanes]:
        data = self.supply(datasets, lanes)
        return filled(x, lanes), data if self.is_on_host else jax.device_put(data, device)

    def _solver(self, x: np.ndarray, data: Lanes, rules: Rules, lanes: int) -> Any:
        name = signature((x, data, rules)), self.needs_cure
        if name not in self._solvers:
            trace = partial(
                jax.make_jaxpr(partial(_solve, self.form, lanes, self.needs_cure)), x, data, rules
            )
            key = self.form.key and (self.form.key, "lockstep", self.form.rows, lanes, name)
            self._solvers[name] = kernel(key, trace, Style(fast_on=self.form.platform))
        return self._solvers[name](x, data, rules)

    def solve(
        self, x: np.ndarray, datasets: np.ndarray, rules: Rules, use: Callable[[Chunk], Any]
    ) -> Iterator[Any]:
        """`use` of each chunk, solved from `x`, which has one row or one for each dataset."""

        def run(part: slice, device: Any) -> Any:
            own, count = datasets[part], len(datasets[part])
            start, data = self._placed(x[part] if len(x) > 1 else x, own, self.lanes, device)
            brief, details = self._solver(start, data, rules, self.lanes)
            return use(Chunk(own, np.asarray(brief)[:count], details))

        if len(x) == 1 and self.form.platform == "cpu":
            x = np.broadcast_to(
                x, (max(2, len(datasets)), x.shape[1])
            )  # one kernel serves `sums` too
        return self._each_chunk(run, len(datasets), self.lanes)

    def sums(
        self, kind: str, x: np.ndarray, datasets: np.ndarray, basis: np.ndarray | None, cure: bool
    ) -> np.ndarray:
        size, lanes = x.shape[1], self._few_lanes
        by_solver = (
            self.is_compiled
            and kind in ("gradient", "hessian")
            and basis is None
            and cure == self.needs_cure
        )
        still = rules_for(
            np.full(size, -np.inf), np.full(size, np.inf), np.zeros(size, bool), 0.0, 0, 0
        )

        def run(part: slice, device: Any) -> np.ndarray:
            own, data = self._placed(x[part], datasets[part], lanes, device)
            own = np.broadcast_to(own, (lanes, size))
            if by_solver:
                results = self._solver(own, data, still, lanes)[1]
            else:
                results = self._kernels(
                    kind,
                    cure,
                    own,
                    None
                    if basis is None
                    else np.broadcast_to(filled(basis[part], lanes), (lanes, size, size)),
                    data,
                )
            return np.asarray(results)[: len(datasets[part])]

        return np.concatenate(list(self._each_chunk(run, len(x), lanes)))

    def term_blocks(self, x: np.ndarray, dataset: int = 0) -> Iterator[np.ndarray]:
        data = self.supply(np.array([dataset]), 1)
        terms = np.asarray(self._kernels("terms", False, x[None], None, data))[0]
        yield (
            terms
            if data.weights is None
            else np.where(np.asarray(data.weights)[0, -len(terms) :] > 0, terms, -1.0)
        )


def rules_for(
    lower: np.ndarray,
    upper: np.ndarray,
    held: np.ndarray,
    tol: float,
    max_iter: int,
    stragglers: int,
) -> Rules:
    columns = lower[:, None], upper[:, None], held[:, None]
    return Rules(*columns, np.float64(tol), np.int64(max_iter), np.int64(stragglers))


def filled(array: np.ndarray, count: int) -> np.ndarray:
    """`array` with its last row repeated to make `count`. A single row is left to broadcast."""
    if len(array) == count or (len(array) == 1 and count > 256):
        return array
    return array[np.minimum(np.arange(count), len(array) - 1)]


def _solve(
    form: LaneForm, lanes: int, cure: bool, x: jax.Array, data: Lanes, rules: Rules
) -> list[jax.Array]:
    start = jnp.broadcast_to(x.T, (x.shape[1], lanes))
    state = lockstep(form.derivatives(data, lanes, cure), start, rules)
    is_certified, free = state.status == Status.CERTIFIED, ~rules.held
    step = jnp.where(is_certified, state.swept[:, -1], 0.0)
    value = state.value + (state.gradient * step).sum(0) / 2
    heading = jnp.stack([state.status, state.iterations, value])
    gradient = state.gradient - (state.information * step).sum(1)
    covariance = state.swept[:, :-1] * free * free[:, None]
    details = [
        state.trial_value[None],
        gradient,
        -state.information.reshape(-1, lanes),
        covariance.reshape(-1, lanes),
    ]
    return [
        jnp.concatenate([heading, estimates(state), jnp.sqrt(state.variances)]).T,
        jnp.concatenate(details).T,
    ]
