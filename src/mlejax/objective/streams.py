"""The rows of a stream, which are read again for each pass."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from mlejax.compile.derivatives import Basis, Kind
from mlejax.objective.feeds import Block, BlockSum, Feed
from mlejax.objective.interface import Objective


class StreamFeed(Feed):
    """Reads the source again for each pass. Samples come from the rows `in_memory`."""

    def __init__(self, feeds: Callable[[], Iterable[Feed]], in_memory: Feed, count: int) -> None:
        self._feeds, self._reservoir, self.count = feeds, in_memory, count
        self.block_rows, self.platform = in_memory.block_rows, in_memory.platform

    def blocks(self) -> Iterator[Block]:
        return (block for feed in self._feeds() for block in feed.blocks())

    def total(self, function: BlockSum, tile: int = 0) -> np.ndarray:
        return sum((feed.total(function, tile) for feed in self._feeds()), np.zeros(()))

    def sample(self, count: int, rng: np.random.Generator, to_host: bool = False) -> Feed:
        return self._reservoir.sample(min(count, self._reservoir.count), rng, to_host)


class ChunkedObjective(Objective):
    """The sum of the general path over a stream's chunks, for rows only declared independent."""

    def __init__(self, parts: Callable[[], Iterator[Objective]], rows: int, cost: float) -> None:
        self.parts, self.rows, self.cost = parts, rows, cost

    def sums(
        self, kind: Kind, x: np.ndarray, datasets: np.ndarray, basis: Basis, absorb_zeros: bool
    ) -> np.ndarray:
        each = (part.sums(kind, x, datasets, basis, absorb_zeros) for part in self.parts())
        return sum(each, np.zeros(()))

    def term_blocks(self, x: np.ndarray, dataset: int = 0) -> Iterator[np.ndarray]:
        return (block for part in self.parts() for block in part.term_blocks(x))
