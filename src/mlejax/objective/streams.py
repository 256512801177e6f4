"""Rows that one process cannot hold at once: those of a stream, and those of other processes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from mlejax.errors import InputError
from mlejax.objective.feeds import Block, Feed, spread_rows
from mlejax.objective.interface import Objective

_RESERVOIR_BYTES = 2**26

Chunk = tuple[Sequence[np.ndarray], np.ndarray | None]  # columns and weights


class StreamFeed(Feed):
    """Reads the source again for each pass. The `first_pass` counts the rows and keeps a sample.

    ``feed_for(columns, weights, count)`` makes the feed of one chunk, with blocks that suit
    `count` rows.
    """

    def __init__(
        self,
        chunks: Callable[[], Iterable[Chunk]],
        feed_for: Callable[..., Feed],
        first_pass: Iterable[Chunk],
    ) -> None:
        lengths, sample = _sampled(first_pass)
        self.chunks, self.count = chunks, sum(lengths)
        self.feed_for = partial(feed_for, count=max(lengths))
        self._reservoir = self.feed_for(*sample)
        self.block_rows, self.platform = self._reservoir.block_rows, self._reservoir.platform

    def _feeds(self) -> Iterator[Feed]:
        return (self.feed_for(*chunk) for chunk in self.chunks())

    def blocks(self) -> Iterator[Block]:
        return (block for feed in self._feeds() for block in feed.blocks())

    def total(self, function: Callable[[Block], Any], tile: int = 0) -> np.ndarray:
        return sum((feed.total(function, tile) for feed in self._feeds()), np.zeros(()))

    def sample(self, count: int, rng: np.random.Generator) -> Feed:
        return self._reservoir.sample(min(count, self._reservoir.count), rng)


def _sampled(chunks: Iterable[Chunk]) -> tuple[list[int], Chunk]:
    """The chunks' lengths, and as large a share of the rows of each as the reservoir holds."""
    rng, share = np.random.default_rng(0), 1.0
    lengths, kept = list[int](), list[Chunk]()

    def thinned(chunk: Chunk, share: float) -> Chunk:
        count = len(chunk[0][0])
        rows = spread_rows(count, max(1, round(share * count)), rng)
        return jax.tree.map(lambda array: array[rows], chunk)

    for chunk in chunks:
        lengths.append(len(chunk[0][0]))
        kept.append(thinned(chunk, share))
        if sum(array.nbytes for array in jax.tree.leaves(kept)) > _RESERVOIR_BYTES:
            kept, share = [thinned(part, 0.5) for part in kept], share / 2
    return lengths, jax.tree.map(lambda *parts: np.concatenate(parts), *kept)


class ChunkedObjective(Objective):
    """The sum of the general path over a stream's chunks, for rows only declared independent."""

    def __init__(
        self, parts: Callable[[], Iterator[Objective]], first_pass: Iterable[Objective]
    ) -> None:
        self.parts, self.rows, self.cost = parts, 0, 0.0
        for part in first_pass:
            self.rows, self.cost = self.rows + part.rows, self.cost + part.cost

    def sums(
        self,
        kind: str,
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


class PeerFailure(InputError):
    """Another process of a distributed fit has raised an error."""


def _gathered(value: Any) -> np.ndarray:
    from jax.experimental.multihost_utils import process_allgather

    return np.asarray(process_allgather(np.asarray(value)))


def roll_call(failure: str = "") -> None:
    """Tell the others of this process's `failure`, or else raise any of theirs.

    Every exchange starts with this, so a process that fails need not know what the others are
    waiting for.
    """
    message = failure.encode()
    lengths = _gathered(len(message))
    if lengths.any():
        messages = _gathered(np.frombuffer(message.ljust(lengths.max()), np.uint8))
        if not failure:
            peer = np.flatnonzero(lengths)[0]
            raise PeerFailure(f"In process {peer}: {messages[peer].tobytes().decode().strip()}")


def from_all_processes(value: Any) -> np.ndarray:
    """Every process's `value`, stacked. All of them must call this together."""
    roll_call()
    return _gathered(value)


class ProcessFeed(Feed):
    """This process's rows, with totals over all processes.

    Each gets the same totals to the last bit, so all take the same steps with no leader.
    """

    def __init__(self, local: Feed) -> None:
        self.local, self.block_rows, self.platform = local, local.block_rows, local.platform
        self.count = int(from_all_processes(local.count).sum())

    def blocks(self) -> Iterator[Block]:
        return self.local.blocks()

    def total(self, function: Callable[[Block], Any], tile: int = 0) -> np.ndarray:
        return from_all_processes(self.local.total(function, tile)).sum(0)

    def sample(self, count: int, rng: np.random.Generator) -> Feed:
        # Processes draw unequal numbers of rows, and `rng` must stay the same in all of them.
        own = np.random.default_rng(rng.integers(2**63))
        return ProcessFeed(self.local.sample(max(1, count * self.local.count // self.count), own))
