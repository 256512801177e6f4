"""Many datasets as one objective, with the compiled solver that goes with it on the host."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array, aligned_empty
from mlejax.compile.cache import Kernel, Style, kernel
from mlejax.compile.derivatives import Basis, Kind
from mlejax.compile.kernels import Kernels
from mlejax.compile.xla import compiler_options, host_device, platform_of, signature
from mlejax.fitting.options import Options
from mlejax.objective.interface import Objective
from mlejax.objective.lanes import LaneForm, Lanes
from mlejax.objective.memory import fitting_size, retried, room_on
from mlejax.objective.processes import Devices
from mlejax.objective.threads import in_parallel
from mlejax.parameters.layout import Layout
from mlejax.solve.lockstep import Lane, Rules, Status, lockstep, starting_table
from mlejax.trace.program import Apply

_COMPILED_ITERATIONS = 60
_MOST_COMPILED = 64  # parameters
_COMPILED_FROM = 64  # datasets; fewer do not repay the compilation
_COMPILED_FROM_ROWS = 2**15  # unless they have room for this many rows between them
_CPU_GROUP = 2**16, 64  # the most values and lanes that go in lockstep, to stay in the cache
_CHUNK = 2**19, 2048  # the most that one call takes on a CPU
_DEVICE_VALUES = 2**23  # that one call evaluates on a device
_DEVICE_LANES = 256, 2**14  # in such a call, for a few points and for many
_HOST_COST = 2**26  # of one Hessian of each dataset, below which the host is quicker

Result = TypeVar("Result")
# (datasets, lanes) -> those datasets, with the last one repeated to fill the lanes
Supply = Callable[[np.ndarray, int], Lanes]


class Chunk(NamedTuple):
    """What the compiled solver made of some datasets. Lanes are last."""

    datasets: np.ndarray
    status: np.ndarray
    iterations: np.ndarray
    value: np.ndarray
    x: np.ndarray
    errors: np.ndarray


class Slopes(NamedTuple):
    """Each lane's last trial, and the value, gradient and flat Hessian there. Lanes are last."""

    trial: np.ndarray
    derivatives: np.ndarray


def brief(lane: Lane, xp: ModuleType = np) -> list[Array]:
    """The fields of a `Chunk` after the first."""
    counts = (own.astype(np.int8) for own in (lane.status, lane.iterations))
    return [*counts, lane.value, lane.x, xp.sqrt(xp.abs(lane.variances))]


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
        self.is_on_device, self.values = form.platform != "cpu", form.width + size**2  # in a lane
        enough = 16 ** np.ceil(np.log2(max(count, 2)) / 4)  # few sizes, so that kernels are shared

        def fitting(most_values: int, most_lanes: int, least: float) -> int:
            return 2 ** int(np.log2(max(min(most_values / self.values, most_lanes, enough), least)))

        self.lanes = fitting(*_CPU_GROUP, min(8, count) if self.rules else 1)
        self.chunk = fitting(*_CHUNK, self.lanes)
        self._device_lanes = [fitting(_DEVICE_VALUES, most, 1) for most in _DEVICE_LANES]
        key = form.key and (form.key, form.rows)
        width = form.width * (self._device_lanes[0] if self.is_on_device else self.lanes)
        axes = (0, 0, form.axes)
        self._kernels = Kernels(form.parts, key, width, form.cost * count, form.platform, axes)
        self._solvers: dict[Hashable, Kernel] = {}

    def for_only(self, count: int) -> "LaneObjective":
        """The objective for the careful solver, whose many small steps are quicker on the host."""
        host = [host_device()]
        if not self.is_on_device or count * self.cost > _HOST_COST or platform_of(host) != "cpu":
            return self
        form = replace(self.form, platform="cpu")

        def fetched(datasets: np.ndarray, lanes: int) -> Lanes:
            return jax.device_get(self.supply(datasets, lanes))

        own = LaneObjective(form, fetched, count, host, self.lengths, self.rules)
        own.absorbs_zeros = self.absorbs_zeros
        return own

    def solver(self, name: Hashable, function: Apply, arguments: Sequence[object]) -> Kernel:
        """`function` compiled, where it takes this objective's form and `absorbs_zeros` first."""
        name = name, signature(arguments), self.absorbs_zeros
        if name not in self._solvers:
            traced = jax.make_jaxpr(partial(function, self.form, self.absorbs_zeros))
            key = self.form.key and (self.form.key, "lockstep", self.form.rows, name)
            style = Style(options=compiler_options(self.form.platform, is_serial=True))
            self._solvers[name] = kernel(key, partial(traced, *arguments), style)
        return self._solvers[name]

    def placer(self) -> Callable[[Lanes, jax.Device], Lanes]:
        """A function that puts inputs on a device. What all lanes share goes to each just once."""
        shared: dict[jax.Device, Lanes] = {}

        def placed(data: Lanes, device: jax.Device) -> Lanes:
            if device not in shared:
                shared[device] = jax.device_put(self.form.map_own(lambda _: None, data), device)
            pairs = zip(data.arrays, shared[device].arrays, strict=True)
            arrays = tuple(own if common is None else common for own, common in pairs)
            return jax.device_put(data._replace(arrays=arrays), device)

        return placed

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

    def _run(self, table: np.ndarray, chosen: np.ndarray, stragglers: int) -> list[np.ndarray]:
        """Solve the `chosen` datasets from `table` on the host: their new table and derivatives."""
        groups = -(-len(chosen) // self.lanes)
        data = self.supply(chosen, groups * self.lanes)
        data = self.form.map_own(partial(_in_room, self.chunk), data)
        table = _table_in_room(table, self.chunk, groups * self.lanes)
        arguments = table, data, self.rules, np.array([groups, stragglers])
        solver = self.solver(self.lanes, partial(_solve, lanes=self.lanes), arguments)
        return [np.asarray(own)[:, : len(chosen)] for own in solver(*arguments)]

    def solve(
        self,
        table: Callable[[slice], np.ndarray],
        datasets: np.ndarray,
        stragglers: int,
        use: Callable[[np.ndarray, np.ndarray, np.ndarray], Result],
    ) -> Iterator[Result]:
        """Solve `datasets` on the host, from the `table` for their positions.

        `use` gets each chunk of them, with its new table and derivatives.
        """

        def run(part: slice, _: jax.Device) -> Result:
            return use(datasets[part], *self._run(table(part), datasets[part], stragglers))

        return self._each_part(run, len(datasets), self.chunk)

    def sums(
        self, kind: Kind, x: np.ndarray, datasets: np.ndarray, basis: Basis, absorb_zeros: bool
    ) -> np.ndarray:
        is_plain = kind in (Kind.GRADIENT, Kind.HESSIAN) and basis is None
        is_plain &= absorb_zeros == self.absorbs_zeros
        placed = self.placer()

        def by_solver(part: slice, _: jax.Device) -> np.ndarray:
            return self._run(starting_table(x[part].T, Status.GIVEN_UP), datasets[part], 0)[1].T

        def inputs(part: slice, device: jax.Device, lanes: int) -> tuple[Any, ...]:
            data = self.supply(datasets[part], lanes)
            along = None if basis is None else filled(basis[part], lanes)
            data = placed(data, device) if self.is_on_device else data
            return kind, absorb_zeros, filled(x[part], lanes), along, data

        def by_kernel(lanes: int, part: slice, device: jax.Device) -> np.ndarray:
            return jax.device_get(self._kernels(*inputs(part, device, lanes)))[: len(x[part])]

        def joined(run: Callable[[slice, jax.Device], np.ndarray], size: int) -> np.ndarray:
            return np.concatenate(list(self._each_part(run, len(x), size)))

        def working_bytes(lanes: int) -> int:
            return self._kernels.working_bytes(*inputs(slice(1), self.devices[0], lanes))

        def on_devices() -> np.ndarray:
            few, many = self._device_lanes
            lanes = fitting_size(
                many if len(x) > 8 * few else few, working_bytes, room_on(self.devices)
            )
            return joined(partial(by_kernel, lanes), lanes)

        if self.is_on_device:
            return retried(on_devices)
        if self.rules and is_plain:
            return joined(by_solver, self.chunk)
        return joined(partial(by_kernel, self.lanes), self.lanes)

    def rows_in(self, dataset: int) -> int:
        return self.rows if self.lengths is None else self.lengths[dataset]

    def term_blocks(self, x: np.ndarray, dataset: int = 0) -> Iterator[np.ndarray]:
        data = jax.device_get(self.supply(np.array([dataset]), 1))
        terms = np.asarray(self._kernels(Kind.TERMS, False, x[None], None, data))[0]
        if data.weights is not None:
            terms = np.where(np.asarray(data.weights)[0, -len(terms) :] > 0, terms, -1.0)
        yield terms


def as_index(datasets: np.ndarray) -> np.ndarray | slice:
    """`datasets`, or a slice if they are consecutive, which indexes without copying."""
    first, last = datasets[0], datasets[-1]
    is_run = last - first + 1 == len(datasets) and (datasets[1:] > datasets[:-1]).all()
    return slice(first, last + 1) if is_run else datasets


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
    absorb_zeros: bool,
    table: jax.Array,
    data: Lanes,
    rules: Rules,
    counts: jax.Array,
    lanes: int,
) -> list[jax.Array]:
    """Groups of `lanes` go in turn. `counts` says how many there are, and their stragglers."""
    size, room = Lane.of(table).x.shape

    def solve_group(i: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
        part = partial(jax.lax.dynamic_slice_in_dim, start_index=i * lanes, slice_size=lanes)
        derivatives = form.derivatives(form.map_own(part, data), lanes, absorb_zeros)
        lane, found = lockstep(derivatives, part(table, axis=1), rules, counts[1], "cpu")
        parts = zip(results, [*jnp.split(jnp.vstack(lane), [3 + 2 * size]), found], strict=True)
        return [jax.lax.dynamic_update_slice_in_dim(a, new, i * lanes, 1) for a, new in parts]

    # In two parts, since XLA would otherwise copy the whole table for each group.
    blank = [*jnp.split(table, [3 + 2 * size]), jnp.zeros((1 + size + size**2, room))]
    *parts, found = jax.lax.fori_loop(0, counts[0], solve_group, blank)
    return [jnp.vstack(parts), found]
