"""The compiled solver on a GPU, which wants few, wide calls and few transfers.

Wide chunks of datasets are sent, solved and fetched by several threads, so that transfers overlap
work. A chunk does not wait for its slowest lanes. They move to a narrow *pool* on the same device,
which finishes them, those that end on a bound included.
"""

from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, cycle
from threading import Lock
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array
from mlejax.compile.cache import Kernel
from mlejax.compile.xla import Compiled
from mlejax.fitting.batches.compiled import Chunk, LaneObjective, Slopes, as_index, brief, filled
from mlejax.fitting.batches.tally import Tally
from mlejax.objective.lanes import LaneForm, Lanes
from mlejax.objective.memory import fitting_size, retried, room_on
from mlejax.objective.uploads import TRANSFERS, ahead, transfers
from mlejax.solve.boundary import finished
from mlejax.solve.lockstep import Lane, Rules, Status, lockstep, starting_table
from mlejax.trace.jax_internals import CONTROL_FLOW
from mlejax.trace.program import Arrays

_MOST_LANES, _MOST_VALUES = 2**18, 2**25  # in a chunk
_POOLED_FROM, _LEAST_POOLED = 2**20, 256  # values in all, and datasets for each device
_STRAGGLING, _POOL = 16, 4  # a chunk has this many times the lanes that it leaves, and a pool's
_MOST_FETCHED = 2**22  # values in the Hessians. More are worked out again, if they are asked for.


class _State(NamedTuple):
    """Lanes on a device: their table, or only their starts, and their data."""

    table: Array
    data: Lanes


class _Call(NamedTuple):
    lanes: int
    is_last: bool  # so it leaves no stragglers
    has_slopes: bool  # among its results


def _table(state: _State, lanes: int, size: int) -> jax.Array:
    if len(state.table) != size:
        return jnp.asarray(state.table)
    return starting_table(jnp.broadcast_to(state.table, (size, lanes)), xp=jnp)


def _solved(
    form: LaneForm, absorb_zeros: bool, state: _State, rules: Rules, call: _Call
) -> list[Array]:
    """The new table, the fields of a `Chunk`, and then those of `Slopes` if they are wanted."""
    lanes, is_last, has_slopes = call
    table = _table(state, lanes, len(rules.held))
    derivatives = form.derivatives(state.data, lanes, absorb_zeros)
    if is_last:
        table, found = finished(derivatives, table, rules)
    else:
        lane, found = lockstep(derivatives, table, rules, lanes // _STRAGGLING, "gpu")
        table = jnp.vstack(lane)
    lane = Lane.of(table)
    return [table, *brief(lane, jnp), *[lane.trial, found] * has_slopes]


def _by_lane(form: LaneForm, state: _State) -> list[Array | None]:
    """The table, and whatever data differs between lanes."""
    return [state.table, state.data.weights, *compress(state.data.arrays, form.is_own)]


@Compiled
def _moved(
    chunk: list[jax.Array], pool: list[jax.Array] | None, origins: jax.Array
) -> list[jax.Array]:
    """`pool` with lane ``origins[i]`` of `chunk` in each lane i, unless that is -1."""

    def moved(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(origins >= 0, range(1, new.ndim)), new[origins], old)

    table, *data = chunk
    if pool is None:  # its spare lanes have real data, and nothing to do
        idle = jnp.full((len(table), len(origins)), float(Status.GIVEN_UP))
        pool = [idle, *jax.tree.map(lambda array: array[origins], data)]
    return [moved(table.T, pool[0].T).T, *jax.tree.map(moved, data, pool[1:])]


@dataclass
class _Pool:
    """Stragglers on one device, which wait until there are enough to be worth a call."""

    form: LaneForm
    lanes: int
    finish: Callable[[np.ndarray, _State], object]
    datasets: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    state: _State | None = None

    def add(self, datasets: np.ndarray, lanes: np.ndarray, chunk: _State) -> None:
        """Take these `datasets`, which are in these `lanes` of the `chunk`."""
        while len(datasets):
            used, origins = len(self.datasets), np.full(self.lanes, -1, np.int32)
            count = min(len(datasets), self.lanes - used)
            origins[used : used + count] = lanes[:count]
            pool = self.state and _by_lane(self.form, self.state)
            table, weights, *arrays = _moved(_by_lane(self.form, chunk), pool, origins)
            own, pairs = iter(arrays), zip(chunk.data.arrays, self.form.is_own, strict=True)
            arrays = [next(own) if is_own else array for array, is_own in pairs]
            self.state = _State(table, chunk.data._replace(arrays=tuple(arrays), weights=weights))
            self.datasets = np.r_[self.datasets, datasets[:count]]
            datasets, lanes = datasets[count:], lanes[count:]
            if len(self.datasets) == self.lanes:
                self.empty()

    def empty(self) -> None:
        if self.state is not None:
            self.finish(self.datasets, self.state)
        self.datasets, self.state = self.datasets[:0], None


@dataclass(frozen=True)
class DeviceSolver:
    objective: LaneObjective
    starts: np.ndarray  # one for each dataset, or one for all
    tally: Tally
    needs_matrices: bool
    on_certified: Callable[[int], None]

    def __call__(self, chosen: np.ndarray) -> np.ndarray:
        """Solve the `chosen` datasets. Returns those that were not certified."""
        retried(partial(self._solve_all, chosen))
        left = np.flatnonzero(self.tally.stage[as_index(chosen)] != Status.CERTIFIED)
        return chosen[left]

    def _solve_all(self, chosen: np.ndarray) -> None:
        objective, devices, placed = self.objective, self.objective.devices, self.objective.placer()
        wide = self._wide_call(chosen)
        narrow = wide._replace(lanes=max(1, wide.lanes // _POOL), is_last=True)
        # Calls that took turns on a device would all end late, and hold their memory together.
        turns, records = {device: Lock() for device in devices}, list[Future[None]]()

        def solved(call: _Call, state: _State, device: jax.Device) -> list[jax.Array]:
            with turns[device]:
                return self._kernel(call, state)(state, objective.rules)

        def run(first: int, device: jax.Device) -> tuple[np.ndarray, np.ndarray, _State]:
            """The chunk's stragglers. The last chunk slides back, so that nothing is copied."""
            start = max(0, min(first, len(chosen) - wide.lanes))
            datasets, skipped = chosen[start : start + wide.lanes], first - start
            state = self._inputs(datasets, wide.lanes)
            state = _State(jax.device_put(state.table, device), placed(state.data, device))
            table, *results = solved(wide, state, device)
            records.append(transfers().submit(self._record, wide, datasets, results, skipped))
            status = jax.device_get(results[0])[skipped : len(datasets)]
            slow = np.flatnonzero((status == Status.RUNNING) | (status == Status.LEVELLING))
            return datasets[skipped + slow], skipped + slow, state._replace(table=table)

        def finish(device: jax.Device, datasets: np.ndarray, state: _State) -> None:
            results = jax.device_get(solved(narrow, state, device)[1:])
            wait(list(records))  # which hold these datasets as stragglers
            self._record(narrow, datasets, results)

        pools = {d: _Pool(objective.form, narrow.lanes, partial(finish, d)) for d in devices}
        places = list(zip(range(0, len(chosen), wide.lanes), cycle(devices)))
        chunks = ahead(run, places, 0 if objective.form.likelihood.calls_lapack else TRANSFERS)
        try:
            for (_, device), stragglers in zip(places, chunks, strict=True):
                if not wide.is_last:
                    pools[device].add(*stragglers)
            for pool in pools.values():
                pool.empty()
        finally:  # nothing may go on in the background, and spoil another attempt
            chunks.close()
            wait(records)
        for record in records:
            record.result()

    def _wide_call(self, chosen: np.ndarray) -> _Call:
        """With as many lanes as memory allows, in one of a few sizes."""
        count, values, devices = len(chosen), self.objective.values, self.objective.devices
        ops = self.objective.form.likelihood.terms.program.ops
        # A narrower round is no quicker with few values, or with a launch for each step of a loop.
        is_last = count * values < _POOLED_FROM or count < _LEAST_POOLED * len(devices)
        is_last |= any(op.name in CONTROL_FLOW for op in ops)
        has_slopes = self.needs_matrices or count * self.starts.shape[1] ** 2 <= _MOST_FETCHED
        place = jax.sharding.SingleDeviceSharding(devices[0])

        def working_bytes(lanes: int) -> int:
            state = jax.tree.map(
                lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=place),
                self._inputs(chosen[:lanes], lanes),
            )
            kernel = self._kernel(_Call(lanes, is_last, has_slopes), state)
            return kernel.working_bytes(state, self.objective.rules)

        lanes = 4 ** int((np.ceil if is_last else np.floor)(np.log2(-(-count // len(devices))) / 2))
        lanes = min(lanes, _MOST_LANES, 2 ** max(0, int(np.log2(_MOST_VALUES / values))))
        return _Call(fitting_size(lanes, working_bytes, room_on(devices)), is_last, has_slopes)

    def _inputs(self, datasets: np.ndarray, lanes: int) -> _State:
        x = self.starts if len(self.starts) == 1 else self.starts[as_index(filled(datasets, lanes))]
        return _State(x.T, self.objective.supply(datasets, lanes))

    def _kernel(self, call: _Call, state: _State) -> Kernel:
        arguments = state, self.objective.rules
        return self.objective.solver(call, partial(_solved, call=call), arguments)

    def _record(self, call: _Call, datasets: np.ndarray, results: Arrays, skipped: int = 0) -> None:
        own = slice(skipped, len(datasets))
        fetched = [array[..., own] for array in jax.device_get(results)]
        chunk = Chunk(datasets[own], *fetched[:5])
        self.tally.record_chunk(chunk, Slopes(*fetched[5:]) if call.has_slopes else self.objective)
        if call.is_last:
            self.tally.name_bounds(chunk)
        self.on_certified(int(np.count_nonzero(chunk.status == Status.CERTIFIED)))
