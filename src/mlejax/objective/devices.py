"""Rows on one or more JAX devices."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from itertools import cycle
from types import ModuleType

import jax
import numpy as np

from mlejax.arrays import Array
from mlejax.objective.feeds import Block, BlockSum, Feed, HostFeed, RowWeights, spread_rows
from mlejax.objective.processes import Devices
from mlejax.trace.jax_internals import default_device
from mlejax.trace.program import Arrays

_BLOCK_BYTES = 2**27  # a kernel's temporaries are a few times this
_UPLOADS = 8  # at once: one thread cannot fill the bus
_UNLIMITED = 10_000  # calls in flight, where their data is on the device anyway
_RESIDENT_SHARE = 0.7  # of a device's free memory

Piece = tuple[tuple[jax.Array, ...], jax.Array | None]  # the columns and weights on one device


def default_devices(arrays: Arrays) -> list[jax.Device]:
    """Where the data already is, or else JAX's default device."""
    placed = [array for array in arrays if isinstance(array, jax.Array)]
    if placed:
        return sorted(max(placed, key=np.size).sharding.device_set, key=lambda device: device.id)
    return [default_device()]


def free_bytes(device: jax.Device) -> float:
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", np.inf) - stats.get("bytes_in_use", 0)


def device_feed(columns: Arrays, weights: RowWeights, devices: Devices, count: int) -> Feed:
    """Data that is on the local `devices` stays where it is; other data is sent there in pieces."""
    largest = max(columns, key=np.size)
    if (
        isinstance(largest, jax.Array)
        and largest.sharding.addressable_devices <= set(devices)
        and (pieces := _row_shards(largest, columns, weights))
    ):
        return ResidentFeed(pieces)
    block_rows = _block_rows(-(-count // len(devices)), columns)
    return UploadFeed(HostFeed(list(map(np.asarray, columns)), weights, block_rows), devices)


def _block_rows(count: int, columns: Arrays) -> int:
    row_bytes = 8 * sum(column.size // len(column) for column in columns)
    most = np.log2(max(_BLOCK_BYTES // row_bytes, 2**10))
    return 2 ** int(np.clip(np.ceil(np.log2(count)), 10, most))


def _row_shards(leader: jax.Array, columns: Arrays, weights: RowWeights) -> list[Piece]:
    """For each local shard of `leader`, the same rows of all the arrays, on the same device."""
    shards = [shard for shard in leader.addressable_shards if shard.replica_id == 0]
    shards.sort(key=lambda shard: shard.index[0].start or 0)
    if any(shard.data.shape[1:] != leader.shape[1:] for shard in shards):
        return []

    def part(shard: jax.Shard, array: Array) -> jax.Array:
        wanted = shard.device, shard.index[0], array.shape[1:]
        for own in getattr(array, "addressable_shards", ()):
            if (own.device, own.index[0], own.data.shape[1:]) == wanted:
                return own.data
        return jax.device_put(np.asarray(array)[shard.index[0]], shard.device)

    return [jax.tree.map(partial(part, shard), (tuple(columns), weights)) for shard in shards]


def _total(function: BlockSum, blocks: Iterator[Block], in_flight: int) -> np.ndarray:
    """The sum over `blocks`, keeping `in_flight` calls ahead of the results."""
    total, pending = np.zeros(()), deque[jax.Array]()
    for block in blocks:
        result = function(block)
        assert isinstance(result, jax.Array)
        pending.append(result)
        result.copy_to_host_async()
        if len(pending) > in_flight:
            total = total + np.asarray(pending.popleft())
    return sum(map(np.asarray, pending), total)


def window_span(first: jax.Array | int, size: int, length: int, xp: ModuleType) -> Array:
    """The span of the `size` rows from `first`. The last window slides back to stay inside."""
    start = xp.minimum(first, length - size)
    return xp.stack([start, first - start, size + 0 * start])


class ResidentFeed(Feed):
    """Arrays that are on their devices already. Kernels read windows of them in place."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces, first = pieces, pieces[0][0]
        lengths = [len(columns[0]) for columns, _ in pieces]
        self.count, self.platform = sum(lengths), next(iter(first[0].devices())).platform
        self.block_rows = min(_block_rows(max(lengths), first), *lengths)

    def blocks(self) -> Iterator[Block]:
        size = self.block_rows
        for columns, weights in self.pieces:
            for first in range(0, len(columns[0]), size):
                yield Block(columns, weights, window_span(first, size, len(columns[0]), np))

    def total(self, function: BlockSum, tile: int = 0) -> np.ndarray:
        whole = (Block(c, weights, np.array([0, 0, len(c[0])])) for c, weights in self.pieces)
        return _total(function, whole if tile else self.blocks(), _UNLIMITED)

    def sample(self, count: int, rng: np.random.Generator) -> Feed:
        each = max(1, count // len(self.pieces))
        lengths = (len(columns[0]) for columns, _ in self.pieces)
        rows = (spread_rows(length, min(each, length), rng) for length in lengths)
        return ResidentFeed(list(map(_rows_of, self.pieces, rows)))


@jax.jit
def _rows_of(piece: Piece, rows: np.ndarray) -> Piece:
    return jax.tree.map(lambda array: array[rows], piece)


@cache
def _uploaders() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_UPLOADS, thread_name_prefix="mlejax-upload")


class UploadFeed(Feed):
    """Host arrays, sent to the devices in turn while work goes on.

    Blocks stay there if they fit. Those that do not are sent again on each pass.
    """

    def __init__(self, host: HostFeed, devices: Devices, is_urgent: bool = False) -> None:
        self.host, self.devices, self.platform = host, devices, devices[0].platform
        self.count, self.block_rows = host.count, host.block_rows
        self._places = list(zip(range(0, self.count, self.block_rows), cycle(devices)))
        block_bytes = self.block_rows * (8 + sum(c.nbytes / len(c) for c in host.columns))
        room = _RESIDENT_SHARE * min(map(free_bytes, devices)) / block_bytes - 2 * _UPLOADS
        kept = self._places[: int(np.clip(room * len(devices), 1, len(self._places)))]
        # A sample must not wait in line behind the data that it was taken from.
        with ThreadPoolExecutor(_UPLOADS) if is_urgent else nullcontext(_uploaders()) as pool:
            self._resident = [pool.submit(self._upload, *place) for place in kept]

    def _upload(self, first: int, device: jax.Device) -> Block:
        return jax.block_until_ready(jax.device_put(self.host.block(first), device))

    def blocks(self) -> Iterator[Block]:
        ahead = deque[Future[Block]](self._resident)
        for place in self._places[len(ahead) :]:
            ahead.append(_uploaders().submit(self._upload, *place))
            while len(ahead) > _UPLOADS:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def total(self, function: BlockSum, tile: int = 0) -> np.ndarray:
        fits = len(self._resident) == len(self._places)
        return _total(function, self.blocks(), _UNLIMITED if fits else len(self.devices))

    def sample(self, count: int, rng: np.random.Generator) -> Feed:
        part = self.host.sample(count, rng)
        block_rows = min(self.block_rows, _block_rows(count, part.columns))
        return UploadFeed(part.in_blocks_of(block_rows), self.devices, is_urgent=True)
