"""The rows of a stream, which are read again for each pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from mlejax.arrays import Array
from mlejax.compile.derivatives import Kind
from mlejax.objective.feeds import Block, Feed
from mlejax.objective.interface import Objective

Chunk = tuple[Sequence[Array], np.ndarray | None]  # columns and weights


class StreamFeed(Feed):
    """Reads the source again for each pass. Samples come from the rows `in_memory`."""

    def __init__(
        self,
        chunks: Callable[[], Iterable[Chunk]],
        feed_for: Callable[..., Feed],
        in_memory: Chunk,
        count: int,
    ) -> None:
        self.chunks, self.feed_for, self.count = chunks, feed_for, count
        self._reservoir = feed_for(*in_memory)
        self.block_rows, self.platform = self._reservoir.block_rows, self._reservoir.platform

    def _feeds(self) -> Iterator[Feed]:
        return (self.feed_for(*chunk) for chunk in self.chunks())

    def blocks(self) -> Iterator[Block]:
        return (block for feed in self._feeds() for block in feed.blocks())

    def total(self, function: Callable[[Block], Array], tile: int = 0) -> np.ndarray:
        return sum((feed.total(function, tile) for feed in self._feeds()), np.zeros(()))

    def sample(self, count: int, rng: np.random.Generator) -> Feed:
        return self._reservoir.sample(min(count, self._reservoir.count), rng)


class ChunkedObjective(Objective):
    """The sum of the general path over a stream's chunks, for rows only declared independent."""

    def __init__(self, parts: Callable[[], Iterator[Objective]], rows: int, cost: float) -> None:
        self.parts, self.rows, self.cost = parts, rows, cost

    def sums(
        self,
        kind: Kind,
        x: np.ndarray,
        datasets: np.ndarray,
        basis: np.ndarray | None,
        absorb_zeros: bool,
    ) -> np.ndarray:
        return sum(
            (part.sums(kind, x, datasets, basis, absorb_zeros) for part in self.parts()),
            np.zeros(()),
        )

    def term_blocks(self, x: np.ndarray, dataset: int = 0) -> Iterator[np.ndarray]:
        return (block for part in self.parts() for block in part.term_blocks(x))
