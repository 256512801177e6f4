"""Rows that one process cannot hold at once: those of a stream, and those of other processes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from mlejax.evaluate.feeds import Block, Feed, spread_rows
from mlejax.evaluate.objective import Objective

_RESERVOIR_BYTES = 2**26

Chunk = tuple[Sequence[np.ndarray], np.ndarray | None]  # columns and weights


class StreamFeed(Feed):
    """Reads the source again for each pass. A first pass counts the rows and keeps a sample."""

    def __init__(
        self,
        chunks: Callable[[], Iterable[Chunk]],
        feed_for: Callable[..., Feed],
        first_pass: Iterable[Chunk],
    ) -> None:
        self.chunks, self.feed_for, self.count = chunks, feed_for, 0
        rng, rate, kept = np.random.default_rng(0), 1.0, list[Any]()

        def thinned(chunk: Chunk, share: float) -> Chunk:
            count = len(chunk[0][0])
            rows = spread_rows(count, int(share * count + rng.random()), rng)
            return jax.tree.map(lambda array: array[rows], chunk)

        for chunk in first_pass:
            self.count += len(chunk[0][0])
            kept.append(thinned(chunk, rate))
            if sum(array.nbytes for array in jax.tree.leaves(kept)) > _RESERVOIR_BYTES:
                kept, rate = [thinned(part, 0.5) for part in kept], rate / 2
        self._reservoir = feed_for(*jax.tree.map(lambda *parts: np.concatenate(parts), *kept))
        self.block_rows, self.platform = self._reservoir.block_rows, self._reservoir.platform

    def _feeds(self) -> Iterator[Feed]:
        return (self.feed_for(*chunk) for chunk in self.chunks())

    def blocks(self) -> Iterator[Block]:
        return (block for feed in self._feeds() for block in feed.blocks())

    def total(self, function: Callable[[Block], Any], lend: bool = False) -> np.ndarray:
        return sum((feed.total(function, lend) for feed in self._feeds()), np.zeros(()))

    def sample(self, count: int, rng: np.random.Generator) -> Feed:
        return self._reservoir.sample(min(count, self._reservoir.count), rng)


class ChunkedObjective(Objective):
    """The sum of the general path over a stream's chunks, for rows only declared independent."""

    def __init__(self, parts: Callable[[], Iterator[Objective]]) -> None:
        self.parts = parts
        self.rows, self.cost = map(
            sum, zip(*((part.rows, part.cost) for part in parts()), strict=True)
        )

    def sums(
        self, kind: str, x: np.ndarray, datasets: np.ndarray, basis: np.ndarray | None, cure: bool
    ) -> np.ndarray:
        return sum(
            (part.sums(kind, x, datasets, basis, cure) for part in self.parts()), np.zeros(())
        )

    def term_blocks(self, x: np.ndarray, dataset: int = 0) -> Iterator[np.ndarray]:
        return (block for part in self.parts() for block in part.term_blocks(x))


def from_all_processes(value: Any) -> np.ndarray:
    """Every process's `value`, stacked. All of them must call this together."""
    from jax.experimental.multihost_utils import process_allgather

    return np.asarray(process_allgather(np.asarray(value)))


class ProcessFeed(Feed):
    """This process's rows, with totals over all processes.

    Each gets the same totals to the last bit, so all take the same steps with no leader.
    """

    def __init__(self, local: Feed) -> None:
        self.local, self.block_rows, self.platform = local, local.block_rows, local.platform
        self.count = int(from_all_processes(local.count).sum())

    def blocks(self) -> Iterator[Block]:
        return self.local.blocks()

    def total(self, function: Callable[[Block], Any], lend: bool = False) -> np.ndarray:
        return from_all_processes(self.local.total(function, lend)).sum(0)

    def sample(self, count: int, rng: np.random.Generator) -> Feed:
        return ProcessFeed(self.local.sample(max(1, count * self.local.count // self.count), rng))
