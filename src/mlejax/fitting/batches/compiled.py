"""Many datasets as one objective, with the compiled solver that goes with it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array, aligned_empty
from mlejax.compile.cache import Style, kernel, signature
from mlejax.compile.derivatives import Basis, Kind
from mlejax.compile.kernels import Kernels
from mlejax.compile.xla import compiler_options
from mlejax.fitting.options import Options
from mlejax.objective.interface import Objective
from mlejax.objective.lanes import LaneForm, Lanes
from mlejax.objective.processes import Devices
from mlejax.objective.threads import in_parallel
from mlejax.parameters.layout import Layout
from mlejax.solve.lockstep import Lane, Rules, Status, lockstep, starting_table

_COMPILED_ITERATIONS = 60
_MOST_COMPILED = 64  # parameters
_COMPILED_FROM = 64  # datasets; fewer do not repay the compilation
_COMPILED_FROM_ROWS = 2**15  # unless they have room for this many rows between them
_CPU_GROUP = 2**16, 64  # the most values and lanes that go in lockstep, to stay in the cache
_GPU_GROUP = 2**23, 2**16
_CHUNK = 2**19, 2048  # the most that one call takes on a CPU

Result = TypeVar("Result")
# (datasets, lanes) -> those datasets, with the last one repeated to fill the lanes
Supply = Callable[[np.ndarray, int], Lanes]


class Chunk(NamedTuple):
    """What the compiled solver made of some datasets. Lanes are last, and spare ones may follow."""

    datasets: np.ndarray
    brief: np.ndarray  # the table's first rows: status, iterations, value, x and variances
    rest: jax.Array  # of the table. This and the next are left on the device.
    derivatives: jax.Array  # at the last trial: value, gradient and flat Hessian


def compiled_rules(layout: Layout, held: np.ndarray, options: Options) -> Rules:
    wanted = _COMPILED_ITERATIONS if options.max_iter is None else options.max_iter
    return Rules.of(layout.box, held, options.tol, min(wanted, _COMPILED_ITERATIONS))


class LaneObjective(Objective):
    """`supply` numbers the datasets; `count` says how many of them this objective will meet.

    With `rules`, it has a compiled solver if that is worth while.
    """

    def __init__(
        self,
        form: LaneForm,
        supply: Supply,
        count: int,
        devices: Devices,
        lengths: np.ndarray | None = None,
        rules: Rules | None = None,
    ) -> None:
        self.form, self.supply, self.devices, self.lengths = form, supply, devices, lengths
        self.cost, self.rows, size = form.cost, form.rows, form.likelihood.size
        is_worth_it = count >= _COMPILED_FROM or count * form.rows >= _COMPILED_FROM_ROWS
        self.rules = rules if size <= _MOST_COMPILED and is_worth_it else None
        on_cpu, values = form.platform == "cpu", form.width + size**2
        self.is_on_host = on_cpu and list(devices) == jax.local_devices()[:1]
        enough = 16 ** np.ceil(np.log2(max(count, 2)) / 4)  # few sizes, so that kernels are shared

        def fitting(most_values: int, most_lanes: int, least: float) -> int:
            return 2 ** int(np.log2(max(min(most_values / values, most_lanes, enough), least)))

        least = min(8, count) if self.rules else 1
        self.lanes = fitting(*(_CPU_GROUP if on_cpu else _GPU_GROUP), least)
        self.chunk = fitting(*_CHUNK, self.lanes) if on_cpu else self.lanes
        self._few_lanes = min(self.lanes, 2048)
        key, width = form.key and (form.key, form.rows), form.width * self._few_lanes
        axes = (0, 0, form.axes)
        self._kernels = Kernels(form.parts, key, width, form.cost * count, form.platform, axes)
        self._solvers: dict[Hashable, Callable[..., Sequence[jax.Array]]] = {}

    def _each_part(
        self, function: Callable[[slice, jax.Device], Result], count: int, size: int
    ) -> Iterator[Result]:
        """`function` of each run of `size` positions and a device for it, on all cores."""
        tasks = [
            (slice(first, first + size), self.devices[i % len(self.devices)])
            for i, first in enumerate(range(0, count, size))
        ]
        apply = map if self.form.likelihood.calls_lapack else in_parallel
        return apply(lambda task: function(*task), tasks)

    def _placed(self, data: Lanes, device: jax.Device) -> Lanes:
        return data if self.is_on_host else jax.device_put(data, device)

    def _run(
        self, table: np.ndarray, chosen: np.ndarray, stragglers: int, room: int, device: jax.Device
    ) -> Chunk:
        """Solve the `chosen` datasets from `table`, with a kernel that has `room` for so many."""
        assert self.rules is not None
        lanes = min(self.lanes, room)
        groups = -(-len(chosen) // lanes)
        data = self.supply(chosen, groups * lanes)
        if self.is_on_host or groups * lanes < room:
            data = self.form.map_own(partial(_in_room, room), data)
        if table.ndim == 2:  # else it is one column for all, which is less to send to a GPU
            table = _table_in_room(table, room, groups * lanes)
        arguments = table, self._placed(data, device), self.rules, np.array([groups, stragglers])
        name = signature(arguments), self.absorbs_zeros
        if name not in self._solvers:
            solver = partial(_solve, self.form, lanes, self.absorbs_zeros)
            key = self.form.key and (self.form.key, "lockstep", self.form.rows, lanes, name)
            style = Style(options=compiler_options(self.form.platform, is_serial=True))
            self._solvers[name] = kernel(key, partial(jax.make_jaxpr(solver), *arguments), style)
        brief, rest, derivatives = self._solvers[name](*arguments)
        return Chunk(chosen, np.asarray(brief)[:, : len(chosen)], rest, derivatives)

    def solve(
        self,
        table: Callable[[slice], np.ndarray],
        datasets: np.ndarray,
        stragglers: int,
        use: Callable[[Chunk], Result],
    ) -> Iterator[Result]:
        """`use` of each chunk of `datasets`, solved from the `table` for its positions."""

        def run(part: slice, device: jax.Device) -> Result:
            return use(self._run(table(part), datasets[part], stragglers, self.chunk, device))

        return self._each_part(run, len(datasets), self.chunk)

    def sums(
        self, kind: Kind, x: np.ndarray, datasets: np.ndarray, basis: Basis, absorb_zeros: bool
    ) -> np.ndarray:
        is_plain = kind in (Kind.GRADIENT, Kind.HESSIAN) and basis is None
        is_plain &= absorb_zeros == self.absorbs_zeros
        lanes = self._few_lanes
        room = self.chunk if self.form.platform == "cpu" else lanes

        def by_solver(part: slice, device: jax.Device) -> np.ndarray:
            table = starting_table(x[part].T, Status.GIVEN_UP)
            return derivatives_in(self._run(table, datasets[part], 0, room, device))

        def by_kernel(part: slice, device: jax.Device) -> np.ndarray:
            own = filled(x[part], lanes), None if basis is None else filled(basis[part], lanes)
            data = self._placed(self.supply(datasets[part], lanes), device)
            return np.asarray(self._kernels(kind, absorb_zeros, *own, data))[: len(datasets[part])]

        run, size = (by_solver, room) if self.rules and is_plain else (by_kernel, lanes)
        return np.concatenate(list(self._each_part(run, len(x), size)))

    def rows_in(self, dataset: int) -> int:
        return self.rows if self.lengths is None else self.lengths[dataset]

    def term_blocks(self, x: np.ndarray, dataset: int = 0) -> Iterator[np.ndarray]:
        data = self.supply(np.array([dataset]), 1)
        terms = np.asarray(self._kernels(Kind.TERMS, False, x[None], None, data))[0]
        if data.weights is not None:
            terms = np.where(np.asarray(data.weights)[0, -len(terms) :] > 0, terms, -1.0)
        yield terms


def derivatives_in(chunk: Chunk) -> np.ndarray:
    return np.asarray(chunk.derivatives).T[: len(chunk.datasets)]


def table_of(chunk: Chunk, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
    rest = np.asarray(chunk.rest)[:, : len(chunk.datasets)]
    return np.concatenate([chunk.brief[:, chosen], rest[:, chosen]])


def filled(array: np.ndarray, count: int) -> np.ndarray:
    """`array` with its last row repeated to make `count`."""
    return array if len(array) == count else array[np.minimum(np.arange(count), len(array) - 1)]


def _in_room(room: int, array: Array) -> np.ndarray:
    """`array` at the start of one with `room` rows, which XLA's CPU can read in place."""
    roomy = aligned_empty((room, *array.shape[1:]), array.dtype)
    roomy[: len(array)] = array
    return roomy


def _table_in_room(table: np.ndarray, room: int, used: int) -> np.ndarray:
    """`table` with `room` for more lanes. Spare ones among those `used` have nothing to do."""
    if table.shape[1] == room:
        return table
    roomy = aligned_empty((len(table), room), float)
    roomy[:, : table.shape[1]], roomy[:, table.shape[1] : used] = table, Status.GIVEN_UP
    return roomy


def _solve(
    form: LaneForm,
    lanes: int,
    absorb_zeros: bool,
    table: jax.Array,
    data: Lanes,
    rules: Rules,
    counts: jax.Array,
) -> list[jax.Array]:
    """Groups of `lanes` go in turn. `counts` says how many there are, and their stragglers."""
    table = table if table.ndim == 2 else jnp.broadcast_to(table[:, None], (len(table), lanes))
    (size, room), on_cpu = Lane.of(table).x.shape, form.platform == "cpu"

    def solve_group(i: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
        part = partial(jax.lax.dynamic_slice_in_dim, start_index=i * lanes, slice_size=lanes)
        derivatives = form.derivatives(form.map_own(part, data), lanes, absorb_zeros)
        lane, found = lockstep(derivatives, part(table, axis=1), rules, counts[1], on_cpu)
        parts = zip(results, [*jnp.split(jnp.vstack(lane), [3 + 2 * size]), found], strict=True)
        return [jax.lax.dynamic_update_slice_in_dim(a, new, i * lanes, 1) for a, new in parts]

    blank = [*jnp.split(table, [3 + 2 * size]), jnp.zeros((1 + size + size**2, room))]
    return jax.lax.fori_loop(0, counts[0], solve_group, blank)
