"""What fits would cost on an H100, counted without one. It fails if a figure is over its limit.

A second CPU device stands in for the card, so it gets the code and the transfers of a GPU. Each
kernel that is called there is also compiled for an H100, whose account of its memory then sizes
the windows and lanes. Its launches and traffic are added up over the calls that really happen.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats

import mlejax as mle
from benchmarks import h100, models, ours
from benchmarks.large import coefficients
from benchmarks.many import simulate_spots
from mlejax.arrays import aligned_empty
from mlejax.compile.derivatives import Kind
from mlejax.compile.xla import Compiled, signature
from mlejax.fitting.prepare import prepare
from mlejax.trace.program import Op, Program, edit_everywhere, flatten

jax.config.update("jax_num_cpu_devices", 2)
CARD = jax.devices()[1]


class Figure(NamedTuple):
    name: str
    value: float
    limit: float


class _SizedError(Exception):
    """A kernel has been chosen, and need not be run."""


@dataclass
class Ledger:
    """What happens on the card. Each fetch of results counts as a round trip."""

    runs: bool = True
    cost: h100.Cost = field(default_factory=h100.Cost)
    temporaries: int = 0
    fetched: int = 0
    results: dict[object, Any] = field(default_factory=dict)
    _made: dict[object, Any] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    def executable(self, kernel: Compiled, *arguments: object) -> jax.stages.Compiled:
        if (key := (kernel, signature(arguments))) not in self._made:
            self._made[key] = h100.compiled(kernel.function, *arguments)
        return self._made[key]

    def working_bytes(self, kernel: Compiled, *arguments: object) -> int:
        memory = self.executable(kernel, *arguments).memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes

    def call(self, plain: Callable[..., Any], kernel: Compiled, *arguments: object) -> Any:
        if not any(map(_is_on_card, jax.tree.leaves(arguments))):
            return plain(kernel, *arguments)
        with self._lock:
            executable = self.executable(kernel, *arguments)
            self.temporaries = max(
                self.temporaries, executable.memory_analysis().temp_size_in_bytes
            )
            if not self.runs:
                raise _SizedError
            if (key := (kernel, signature(arguments), "counting")) not in self._made:
                self._made[key] = _counting(kernel.function, arguments)
            results, turns = self._made[key](*arguments)
            self.cost = self.cost.plus(h100.cost(executable, len(turns), sum(turns)))
            self.results[_glance(kernel, *arguments)] = results
        return results

    def fetch(self, plain: Callable[[Any], Any], arrays: Any) -> Any:
        if size := sum(leaf.nbytes for leaf in jax.tree.leaves(arrays) if _is_on_card(leaf)):
            with self._lock:
                self.fetched += size
                self.cost = self.cost.plus(h100.Cost(round_trips=1))
        return plain(arrays)


def _is_on_card(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and CARD in leaf.devices()


def _counting(function: Callable[..., Any], arguments: tuple[object, ...]) -> Callable[..., Any]:
    """`function`, which also gives the turns of each `while` loop that it runs."""
    turns: list[int] = []

    def counted(*operands: jax.Array, cond_jaxpr: Any, body_jaxpr: Any, **sizes: int) -> Any:
        first, second = sizes["cond_nconsts"], sizes["cond_nconsts"] + sizes["body_nconsts"]
        test, step = map(jax.extend.core.jaxpr_as_fun, (cond_jaxpr, body_jaxpr))
        count, results = jax.lax.while_loop(
            lambda carry: test(*operands[:first], *carry[1])[0],
            lambda carry: (carry[0] + 1, step(*operands[first:second], *carry[1])),
            (0, list(operands[second:])),
        )
        jax.debug.callback(lambda count: turns.append(int(count)), count)
        return results

    def edit(_: Program, op: Op) -> Op:
        return op._replace(apply=counted) if op.name == "while" else op

    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    program, captured = flatten(jaxpr, keep_rules=False)
    run = jax.jit(edit_everywhere(program, edit).__call__)

    def call(*arguments: object) -> tuple[Any, list[int]]:
        turns.clear()
        results = jax.block_until_ready(run(*jax.tree.leaves(arguments), *captured))
        jax.effects_barrier()
        return jax.tree.structure(shapes).unflatten(results), turns

    return call


@contextmanager
def recorded(runs: bool = True) -> Iterator[Ledger]:
    """Unless it `runs`, the work ends at its first call on the card."""
    ledger, call = Ledger(runs), Compiled.__call__
    with ExitStack() as stack:
        for owner, name, function in (
            (Compiled, "__call__", lambda *given: ledger.call(call, *given)),
            (Compiled, "working_bytes", lambda *given: ledger.working_bytes(*given)),
            (jax, "device_get", partial(ledger.fetch, jax.device_get)),
        ):
            stack.enter_context(patch.object(owner, name, function))
        stack.enter_context(suppress(_SizedError))
        yield ledger


def pytest_configure() -> None:
    """With ``pytest -p benchmarks.gpu_plan``, kernels are compiled and sized for an H100."""
    ledger, plain = Ledger(), Compiled.__call__

    def call(kernel: Compiled, *arguments: object) -> Any:
        if any(map(_is_on_card, jax.tree.leaves(arguments))):
            ledger.executable(kernel, *arguments)
        return plain(kernel, *arguments)

    Compiled.__call__ = call
    Compiled.working_bytes = lambda *given: ledger.working_bytes(*given)


def _design(rows: int, columns: int) -> np.ndarray:
    """Uniform with variance 1, which is quick to draw. A CPU device can use it where it lies."""
    X = aligned_empty((rows, columns), float)
    np.random.default_rng(0).random(out=X)
    X -= 0.5
    X *= 12**0.5
    X[:, 0] = 1
    return X


def _outcomes(X: np.ndarray) -> np.ndarray:
    noise = np.random.default_rng(1).logistic(size=len(X))
    return 1.0 * (noise < X @ coefficients(X.shape[1]))


def logit() -> list[Figure]:
    """Logit, 2^24 x 64, data on the card"""
    X = _design(2**24, 64)
    data = jax.device_put({"X": X, "y": _outcomes(X)}, CARD)
    with recorded() as ledger:
        fit = ours.model(models.logit).fit(**data)
    assert fit.converged
    assert (np.abs(fit.params["beta"] - coefficients(64)) < 5 * fit.se["beta"]).all()
    return [
        Figure("launches", ledger.cost.launches, 300),
        Figure("host round trips", ledger.cost.round_trips, 10),
        Figure("reads of X", ledger.cost.traffic / X.nbytes, 12),
        Figure("GB of temporaries", ledger.temporaries / 1e9, 2),
    ]


def _temporaries(model: mle.Model, **data: np.ndarray) -> list[Figure]:
    """The most that any kind of pass takes."""
    task = prepare(model.spec, None, jax.device_put(data, CARD), "fit")
    most = 0
    for kind in (Kind.GRADIENT, Kind.HESSIAN, Kind.OUTER):
        with recorded(runs=False) as ledger:
            task.batches[0].at(task.start.x, kind)
        most = max(most, ledger.temporaries)
    return [Figure("GB of temporaries", most / 1e9, 4)]


def wide() -> list[Figure]:
    """Logit, 8,192 x 4,500"""
    X = _design(8192, 4500)
    return _temporaries(ours.model(models.logit), X=X, y=_outcomes(X))


def integral() -> list[Figure]:
    """Poisson-lognormal regression by 200 nodes, 2^24 x 4"""
    nodes, weights = np.polynomial.hermite_e.hermegauss(200)

    @mle.model(beta=mle.coefficients("X"), sigma=mle.positive())
    def overdispersed(beta: Any, sigma: Any, X: Any, y: Any) -> Any:
        rates = jnp.exp((X @ beta)[:, None] + sigma * nodes)
        terms = stats.poisson.logpmf(y[:, None], rates) + np.log(weights / weights.sum())
        return special.logsumexp(terms, axis=1)

    X = _design(2**24, 4)
    return _temporaries(overdispersed, X=X, y=_outcomes(X))


def spots() -> list[Figure]:
    """A million 5 x 5 spots, from host memory"""
    model, data = ours.model(models.spot), simulate_spots(np.random.default_rng(0), 10**6)

    def fit() -> mle.Fits:
        with warnings.catch_warnings(action="ignore", category=mle.FitWarning):
            return model.fit_many(**data, devices=CARD)

    with recorded() as ledger:
        assert set(fit().status) == {"ok", "boundary"}
    return [
        Figure("launches", ledger.cost.launches, 1500),
        Figure("host round trips", ledger.cost.round_trips, 60),
        Figure("MB downloaded", ledger.fetched / 1e6, 150),
        Figure("ms of host work", 1e3 * _host_seconds(fit, ledger.results), 30),
    ]


def _host_seconds(fit: Callable[[], object], results: dict[object, Any]) -> float:
    """The least time of a fit whose kernels give their earlier `results`, with nothing sent.

    That leaves all else, including the copying of what is fetched into the arrays that users get.
    """

    def seconds() -> float:
        began = time.perf_counter()
        fit()
        return time.perf_counter() - began

    with (
        patch.object(Compiled, "__call__", lambda *call: results[_glance(*call)]),
        patch.object(Compiled, "working_bytes", lambda *call: 0),
        patch.object(jax, "device_put", lambda arrays, _: arrays),
    ):
        return min(seconds() for _ in range(100))


def _glance(kernel: Compiled, *arguments: object) -> object:
    """Enough to tell the calls of one fit apart."""
    return kernel, *(np.asarray(leaf).flat[:8].tobytes() for leaf in jax.tree.leaves(arguments))


def main() -> None:
    over = False
    for case in (logit, wide, integral, spots):
        if sys.argv[1:] and case.__name__ not in sys.argv[1:]:
            continue
        print(case.__doc__, flush=True)
        for name, value, limit in case():
            over |= value > limit
            print(
                f"  {value:10,.4g} {name} (at most {limit:,}){' OVER' * (value > limit)}",
                flush=True,
            )
    sys.exit(int(over))


if __name__ == "__main__":
    main()
