"""Rows on one or more JAX devices. A block is a large piece, which kernels read in windows."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import cycle, pairwise
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array
from mlejax.compile.xla import Compiled, host_device
from mlejax.objective.feeds import Block, BlockSum, Feed, HostFeed, RowWeights
from mlejax.objective.memory import retried
from mlejax.objective.processes import Devices
from mlejax.objective.uploads import TRANSFERS, Part, Upload, sent
from mlejax.trace.jax_internals import chosen_device
from mlejax.trace.program import Arrays

_PIECE_BYTES = 2**24, 2**27  # the least that is worth a transfer of its own, and the most
_HOST_BLOCK = 8192  # rows

Piece = tuple[tuple[jax.Array, ...], jax.Array | None]  # the columns and weights on one device


def default_devices(arrays: Arrays, is_small: Callable[[], bool]) -> list[jax.Device]:
    """Where the data already is; else JAX's default device, unless the work `is_small`."""
    if placed := [array for array in arrays if isinstance(array, jax.Array)]:
        return sorted(max(placed, key=np.size).sharding.device_set, key=lambda device: device.id)
    if chosen := chosen_device():
        return [chosen]
    first = jax.local_devices()[0]
    return [first if first == host_device() or not is_small() else host_device()]


def device_feed(columns: Arrays, weights: RowWeights, devices: Devices, count: int) -> Feed:
    """Data that is on the local `devices` stays where it is; other data is sent there in pieces."""
    largest = max(columns, key=np.size)
    if (
        isinstance(largest, jax.Array)
        and largest.sharding.addressable_devices <= set(devices)
        and (pieces := row_shards(largest, columns, weights))
    ):
        return ResidentFeed(pieces)
    rows = _piece_rows(-(-count // len(devices)), columns)
    return UploadFeed(HostFeed(list(map(np.asarray, columns)), weights, rows), devices)


def _piece_rows(count: int, columns: Arrays) -> int:
    """One of a few sizes, so that new row counts compile nothing."""
    row_bytes = sum(column.nbytes / len(column) for column in columns)
    rows = np.clip(count * row_bytes / TRANSFERS, *_PIECE_BYTES) / row_bytes
    return 2 ** int(max(10, min(np.round(np.log2(rows)), np.ceil(np.log2(count)))))


def row_shards(leader: jax.Array, columns: Arrays, weights: RowWeights) -> list[Piece]:
    """For each local shard of `leader`, the same rows of all the arrays, on the same device."""
    shards = [shard for shard in leader.addressable_shards if shard.replica_id == 0]
    shards.sort(key=lambda shard: shard.index[0].start or 0)
    if any(shard.data.shape[1:] != leader.shape[1:] for shard in shards):
        return []

    def part(shard: jax.Shard, array: Array) -> jax.Array:
        wanted = shard.device, shard.index[0], array.shape[1:]
        for own in getattr(array, "addressable_shards", ()):
            if (own.device, own.index[0], own.data.shape[1:]) == wanted:
                return jax.device_put(own.data, shard.device)  # which only ties it to its place
        return jax.device_put(np.asarray(array)[shard.index[0]], shard.device)

    return [jax.tree.map(partial(part, shard), (tuple(columns), weights)) for shard in shards]


def _on_host(columns: Sequence[np.ndarray], weights: RowWeights) -> HostFeed:
    rows = min(_HOST_BLOCK, 1 << (len(columns[0]) - 1).bit_length())
    return HostFeed(columns, weights, rows, in_turn=True)


class _DeviceFeed(Feed):
    platform = "gpu"

    @abstractmethod
    def _arriving(self) -> Iterator[tuple[Block, bool]]:
        """Each block, and whether it stays on its device."""

    def blocks(self) -> Iterator[Block]:
        return (block for block, _ in self._arriving())

    def total(self, function: BlockSum, tile: int = 0) -> np.ndarray:
        return retried(partial(self._total, function))

    def _total(self, function: BlockSum) -> np.ndarray:
        """Each device adds up its own blocks, so that the host waits only once."""
        totals: dict[jax.Device, Array] = {}
        for block, stays in self._arriving():
            device, result = block.first.device, function(block)
            if device in totals and not stays:  # or blocks could pile up faster than they are used
                jax.block_until_ready(totals[device])
            totals[device] = added(totals[device], result) if device in totals else result
        return sum(jax.device_get(list(totals.values())), np.zeros(()))


added = Compiled(lambda a, b: a + b)


class ResidentFeed(_DeviceFeed):
    """Arrays that are on their devices already."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces, self._lengths = pieces, [len(columns[0]) for columns, _ in pieces]
        self.count, self.block_rows = sum(self._lengths), max(self._lengths)

    def _arriving(self) -> Iterator[tuple[Block, bool]]:
        for piece, length in zip(self.pieces, self._lengths, strict=True):
            yield Block(*piece, np.array([0, 0, length])), True

    def sample(self, count: int, rng: np.random.Generator, to_host: bool = False) -> Feed:
        each = max(1, count // len(self.pieces))
        seeds = rng.integers(2**63, size=len(self.pieces))
        samplers = (_sampler(min(each, length)) for length in self._lengths)
        pieces = [take(*own) for take, *own in zip(samplers, self.pieces, seeds, strict=True)]
        if not to_host:
            return ResidentFeed(pieces)
        return _on_host(*jax.tree.map(lambda *own: np.concatenate(own), *jax.device_get(pieces)))


@cache
def _sampler(count: int) -> Compiled:
    """As `spread_rows`, with the rows drawn on the device, where a million take no time."""

    def rows_of(piece: Piece, seed: jax.Array) -> Piece:
        edges = jnp.arange(count + 1) * len(piece[0][0]) // count
        shares = jax.random.uniform(jax.random.key(seed), (count,))
        rows = edges[:-1] + (shares * jnp.diff(edges)).astype(int)
        return jax.tree.map(lambda array: array[rows], piece)

    return Compiled(rows_of)


class UploadFeed(_DeviceFeed):
    """Host arrays, sent to the devices in turn while work goes on."""

    def __init__(self, host: HostFeed, devices: Devices) -> None:
        self.host, self.devices = host, devices
        self.count, self.block_rows = host.count, host.block_rows
        parts, self._spans = _in_pieces(host, devices)
        self.upload = Upload(parts)

    def _arriving(self) -> Iterator[tuple[Block, bool]]:
        for ((columns, weights), stays), span in zip(self.upload, self._spans, strict=True):
            yield Block(columns, weights, span), stays

    def sample(self, count: int, rng: np.random.Generator, to_host: bool = False) -> Feed:
        part = self.host.sample(count, rng)
        if to_host:
            return _on_host(part.columns, part.weights)
        # A sample must not wait in line behind the data that it was taken from.
        shares = min(len(self.devices), part.count)
        edges, arrays = np.arange(shares + 1) * part.count // shares, (part.columns, part.weights)
        pieces = (jax.tree.map(itemgetter(slice(*own)), arrays) for own in pairwise(edges))
        return ResidentFeed(list(map(sent, pieces, self.devices)))


def _in_pieces(host: HostFeed, devices: Devices) -> tuple[list[Part], list[Array]]:
    """Parts of one size, and their spans. The last slides back, so that nothing is copied."""
    parts, spans = [], []
    for first, device in zip(range(0, host.count, host.block_rows), cycle(devices)):
        start = max(0, min(first, host.count - host.block_rows))
        columns, weights, span = host.block(start)
        parts.append(Part((columns, weights), device))
        spans.append(span + np.array([0, first - start, 0]))
    return parts, spans
