"""The compiled solver on a GPU, which wants few, wide calls and few transfers.

Wide chunks of datasets are sent, solved and fetched by several threads, so that transfers overlap
work. A chunk does not wait for its slowest lanes. They move to a narrow *pool* on the same device,
which finishes them, those that end on a bound included.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, cycle, starmap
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
from mlejax.objective.uploads import ahead
from mlejax.solve.boundary import finished
from mlejax.solve.lockstep import Lane, Rules, Status, lockstep, starting_table

_MOST_LANES, _MOST_VALUES = 2**18, 2**25  # in a chunk
_POOLED_FROM = 2**20  # values in all; for fewer, a narrower round would be no quicker
_STRAGGLING, _POOL = 32, 8  # a chunk has this many times the lanes that it leaves, and a pool's
_ROUNDS = 3  # between counts of the running lanes
_MOST_FETCHED = 2**22  # values in the Hessians. More are worked out again, if they are asked for.


class _State(NamedTuple):
    """Lanes on a device: their table, or only their starts, and their data."""

    table: Array
    data: Lanes


def _table(state: _State, lanes: int, size: int) -> jax.Array:
    if len(state.table) != size:
        return jnp.asarray(state.table)
    return starting_table(jnp.broadcast_to(state.table, (size, lanes)), xp=jnp)


def _solved(
    form: LaneForm, absorb_zeros: bool, state: _State, rules: Rules, lanes: int, is_last: bool
) -> list[Array]:
    """The new table, the last trials, their derivatives, and then the fields of a `Chunk`."""
    table, derivatives = (
        _table(state, lanes, len(rules.held)),
        form.derivatives(state.data, lanes, absorb_zeros),
    )
    if is_last:
        table, found = finished(derivatives, table, rules, _ROUNDS)
    else:
        lane, found = lockstep(derivatives, table, rules, lanes // _STRAGGLING, False, _ROUNDS)
        table = jnp.vstack(lane)
    lane = Lane.of(table)
    return [table, lane.trial, found, *brief(lane, jnp)]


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
    finish: Callable[[np.ndarray, _State], None]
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
        lanes, is_pooled = self._lanes(len(chosen))
        lanes = fitting_size(
            lanes, partial(self._working_bytes, chosen, is_pooled), room_on(devices)
        )
        is_fetched = (
            self.needs_matrices
            or not is_pooled
            or len(chosen) * self.starts.shape[1] ** 2 <= _MOST_FETCHED
        )

        def run(first: int, device: jax.Device) -> tuple[np.ndarray, np.ndarray, _State]:
            """The chunk's stragglers. The last chunk slides back, so that nothing is copied."""
            start = max(0, min(first, len(chosen) - lanes))
            datasets, own = chosen[start : start + lanes], slice(first - start, len(chosen) - start)
            state = self._inputs(datasets, lanes)
            state = _State(jax.device_put(state.table, device), placed(state.data, device))
            table, *results = self._kernel(state, lanes, not is_pooled)(state, objective.rules)
            status = self._record(datasets, own, results, is_fetched, not is_pooled)
            slow = own.start + np.flatnonzero(
                (status == Status.RUNNING) | (status == Status.LEVELLING)
            )
            return datasets[slow], slow, state._replace(table=table)

        def finish(datasets: np.ndarray, state: _State) -> None:
            _, *results = self._kernel(state, state.table.shape[1], True)(state, objective.rules)
            self._record(datasets, slice(len(datasets)), results, True, True)

        pools = {
            device: _Pool(objective.form, max(1, lanes // _POOL), finish) for device in devices
        }
        places = list(zip(range(0, len(chosen), lanes), cycle(devices)))
        apply = starmap if objective.form.likelihood.calls_lapack else ahead
        for (_, device), slow in zip(places, apply(run, places), strict=True):
            if is_pooled:
                pools[device].add(*slow)
        for pool in pools.values():
            pool.empty()

    def _lanes(self, count: int) -> tuple[int, bool]:
        """A first guess at a chunk's lanes, one of few; and whether stragglers go to a pool."""
        values, each = self.objective.values, count / len(self.objective.devices)
        is_pooled = count * values >= _POOLED_FROM and each >= 8 * _STRAGGLING
        lanes = 4 ** int((np.floor if is_pooled else np.ceil)(np.log2(max(each, 1)) / 2))
        return min(lanes, _MOST_LANES, 2 ** max(0, int(np.log2(_MOST_VALUES / values)))), is_pooled

    def _inputs(self, datasets: np.ndarray, lanes: int) -> _State:
        x = self.starts if len(self.starts) == 1 else self.starts[as_index(filled(datasets, lanes))]
        return _State(x.T, self.objective.supply(datasets, lanes))

    def _kernel(self, state: _State, lanes: int, is_last: bool) -> Kernel:
        solved = partial(_solved, lanes=lanes, is_last=is_last)
        return self.objective.solver((lanes, is_last), solved, (state, self.objective.rules))

    def _working_bytes(self, chosen: np.ndarray, is_pooled: bool, lanes: int) -> int:
        place = jax.sharding.SingleDeviceSharding(self.objective.devices[0])
        state = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=place),
            self._inputs(chosen[:lanes], lanes),
        )
        return self._kernel(state, lanes, not is_pooled).working_bytes(state, self.objective.rules)

    def _record(
        self,
        datasets: np.ndarray,
        own: slice,
        results: list[jax.Array],
        is_fetched: bool,
        is_last: bool,
    ) -> np.ndarray:
        """Fetch and record the lanes that are this call's `own`. Returns their status."""
        fetched = [array[..., own] for array in jax.device_get(results[0 if is_fetched else 2 :])]
        chunk = Chunk(datasets[own], *fetched[-5:])
        slopes = Slopes(*fetched[:2]) if is_fetched else None
        self.tally.record_chunk(chunk, slopes or self.objective)
        if is_last and slopes and self.objective.rules:
            self.tally.record_bounds(chunk, slopes, np.asarray(self.objective.rules.held)[:, 0])
        self.on_certified(int(np.count_nonzero(chunk.status == Status.CERTIFIED)))
        return chunk.status
