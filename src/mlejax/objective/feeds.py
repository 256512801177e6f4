"""Handing out the rows in blocks of a few fixed sizes, so that new row counts compile nothing.

JAX copies any array that does not start on a 64-byte boundary, holding the interpreter lock
meanwhile, and NumPy's large arrays never do. So a block is lent as a flat stretch of memory
from the boundary before it, and the kernel skips the few extra elements.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import BOUNDARY, Array, Shape, aligned_empty, spread_rows
from mlejax.compile.kernels import widen
from mlejax.objective.threads import in_parallel

_BLOCKS_PER_TASK = 8
_PARALLEL_FROM = 2**15  # values
T = TypeVar("T")
RowWeights = np.ndarray | None  # None if the user gave none


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lent:
    memory: Array
    skip: np.int64
    row_shape: Shape = field(metadata={"static": True})

    def rows(self, first: jax.Array | int, count: int) -> jax.Array:
        width = math.prod(self.row_shape)
        flat = jax.lax.dynamic_slice_in_dim(self.memory, self.skip + first * width, count * width)
        return flat.reshape(count, *self.row_shape)


def lent(array: np.ndarray, first: int, count: int) -> Lent | None:
    """Rows of `array` in place; None at its two ends, or if its rows are not contiguous."""
    width, spare = array.size // len(array), BOUNDARY // array.itemsize
    skip = (array.ctypes.data + first * array.strides[0]) % BOUNDARY // array.itemsize
    start, stop = first * width - skip, (first + count) * width - skip + spare
    if not array.flags.c_contiguous or start < 0 or stop > array.size:
        return None
    return Lent(array.reshape(-1)[start:stop], np.int64(skip), array.shape[1:])


def copied(rows: np.ndarray, count: int, tile: int) -> Lent:
    """`rows` in the same form, with room for `count`. The last is repeated to fill its `tile`."""
    memory = aligned_empty((count * rows[0].size + BOUNDARY // rows.itemsize,), rows.dtype)
    padded = memory[: count * rows[0].size].reshape(count, *rows.shape[1:])
    padded[: len(rows)], padded[len(rows) : -(-len(rows) // tile) * tile] = rows, rows[-1]
    return Lent(memory, np.int64(0), rows.shape[1:])


class Block(NamedTuple):
    """What a kernel gets. It reads a block's worth of rows from position ``span[0]``.

    Of those it counts ``span[1]`` up to ``span[2]``. The others are real rows too, because
    a zero weight would not cancel a term that is infinite.
    """

    columns: tuple[Array | Lent | None, ...]  # None for one that is not read
    weights: Array | Lent | None
    span: Array

    @property
    def first(self) -> jax.Array:
        """The first column of a block that is on a device."""
        column = self.columns[0]
        assert isinstance(column, jax.Array)
        return column


BlockSum = Callable[[Block], Array]


class Rows(NamedTuple):
    """Rows of a block inside a kernel, in their wide types. Those not counted have zero weight."""

    columns: list[jax.Array]
    weights: jax.Array
    is_weighted: bool  # by the user


def opened(block: Block, size: int, offset: jax.Array | int = 0) -> Rows:
    def rows(array: Array | Lent) -> Array:
        if isinstance(array, Lent):
            array = array.rows(offset, size)
        elif len(array) > size:
            array = jax.lax.dynamic_slice_in_dim(array, block.span[0] + offset, size)
        return widen(array)

    place = offset + jnp.arange(size)
    counts = (place >= block.span[1]) & (place < block.span[2])
    weights = jnp.where(counts, 1.0 if block.weights is None else rows(block.weights), 0.0)
    columns = jax.tree.map(rows, list(block.columns), is_leaf=lambda c: isinstance(c, Lent))
    return Rows(columns, weights, block.weights is not None)


def sum_over(function: Callable[[T], Array], items: Iterable[T]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return sum((np.asarray(function(item)) for item in items), np.zeros(()))


class Feed(ABC):
    count: int  # of rows
    block_rows: int
    platform = "cpu"

    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """One pass over the rows, in order."""

    @abstractmethod
    def total(self, function: BlockSum, tile: int = 0) -> np.ndarray:
        """The sum of `function` over the blocks, the same whatever the number of cores.

        It may be a JAX array that is still being computed.

        A function that reads its blocks a `tile` of rows at a time may get them as `Lent` arrays,
        in which tiles that hold no row of the span are left unset.
        """

    @abstractmethod
    def sample(self, count: int, rng: np.random.Generator, to_host: bool = False) -> "Feed":
        """About `count` rows, chosen at random. They may be asked for on the host."""


class HostFeed(Feed):
    """Views of NumPy arrays, worked on by all cores. The data is never copied whole."""

    def __init__(
        self,
        columns: Sequence[np.ndarray],
        weights: RowWeights,
        block_rows: int,
        in_turn: bool = False,
    ) -> None:
        self.columns, self.weights, self.block_rows = tuple(columns), weights, block_rows
        self.count, self.in_turn = len(columns[0]), in_turn
        self._starts = range(0, self.count, block_rows)
        self._ends: dict[tuple[int, int], Block] = {}

    def in_blocks_of(self, rows: int) -> "HostFeed":
        return HostFeed(self.columns, self.weights, rows, self.in_turn)

    def block(self, first: int, tile: int = 0) -> Block:
        """The block that starts at row `first`; lent, if it will be read a `tile` at a time."""
        size, count = self.block_rows, min(self.block_rows, self.count - first)

        def rows(array: np.ndarray) -> np.ndarray | Lent:
            if tile:
                return lent(array, first, size) or copied(array[first : first + size], size, tile)
            if count == size:
                return array[first : first + size]
            padded = aligned_empty((size, *array.shape[1:]), array.dtype)
            padded[:count], padded[count:] = array[first:], array[-1]
            return padded

        weights = None if self.weights is None else rows(self.weights)
        return Block(tuple(map(rows, self.columns)), weights, np.array([0, 0, count]))

    def _kept_block(self, first: int, tile: int = 0) -> Block:
        """The two ends may have to be copied, so they are made only once."""
        block = self._ends.get((first, tile)) or self.block(first, tile)
        if first in (0, self._starts[-1]):
            self._ends[first, tile] = block
        return block

    def blocks(self) -> Iterator[Block]:
        return map(self._kept_block, self._starts)

    def total(self, function: BlockSum, tile: int = 0) -> np.ndarray:
        if len(self._starts) == 1:
            return function(self._kept_block(0, tile))  # type: ignore[return-value]  # not waited for
        task = partial(sum_over, lambda first: function(self._kept_block(first, tile)))
        if self.in_turn or sum(column.size for column in self.columns) < _PARALLEL_FROM:
            return task(self._starts)
        size = min(_BLOCKS_PER_TASK, 1 + len(self._starts) // 32)
        tasks = [self._starts[i : i + size] for i in range(0, len(self._starts), size)]
        return sum_over(np.asarray, in_parallel(task, tasks))

    def sample(self, count: int, rng: np.random.Generator, to_host: bool = False) -> "HostFeed":
        rows = spread_rows(self.count, count, rng)
        columns = [gathered(column, rows) for column in self.columns]
        weights = None if self.weights is None else self.weights[rows]
        return HostFeed(columns, weights, self.block_rows if count >= 1024 else count, self.in_turn)


def gathered(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """``array[rows]``, aligned."""
    if not array.flags.c_contiguous:  # `take` would first copy all of it
        return array[rows]
    out = aligned_empty((len(rows), *array.shape[1:]), array.dtype)
    parts = [slice(i, i + 2**13) for i in range(0, len(rows), 2**13)]
    list(in_parallel(lambda part: np.take(array, rows[part], 0, out[part], "clip"), parts))
    return out
