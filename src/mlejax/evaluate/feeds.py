"""Handing out the rows in blocks of a few fixed sizes, so that new row counts compile nothing."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

_BLOCKS_PER_TASK = 8


class Block(NamedTuple):
    """Rows ``first`` to ``first + count``, padded with copies of a real row at weight zero."""

    columns: tuple[Any, ...]
    weights: Any
    first: int
    count: int


class Feed(ABC):
    count: int  # of rows
    block_rows: int

    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """One pass over the rows, in order."""

    @abstractmethod
    def subset(self, rows: np.ndarray) -> "Feed":
        """Some of the rows, weighted to stand for all of them."""

    def total(self, function: Callable[[Block], Any]) -> np.ndarray:
        """The sum of `function` over the blocks, the same whatever the number of cores."""
        return sum_over(function, self.blocks())


def cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1


@cache
def threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), thread_name_prefix="mlejax")


def sum_over(function: Callable[[Any], Any], items: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        return sum((np.asarray(function(item)) for item in items), np.zeros(()))


class HostFeed(Feed):
    """Views of NumPy arrays, worked on by all cores. The data is never copied whole."""

    def __init__(
        self, columns: Sequence[np.ndarray], weights: np.ndarray | None, block_rows: int
    ) -> None:
        self.columns, self.weights, self.block_rows = tuple(columns), weights, block_rows
        self.count = len(columns[0])
        self._ones = np.ones(block_rows)
        self._starts = range(0, self.count, block_rows)
        self._last = self._cut(self._starts[-1])

    def _cut(self, first: int) -> Block:
        rows = slice(first, min(first + self.block_rows, self.count))
        count = rows.stop - first
        weights = self._ones[:count] if self.weights is None else self.weights[rows]
        columns = tuple(column[rows] for column in self.columns)
        if count < self.block_rows:
            padded = np.minimum(np.arange(self.block_rows), count - 1)
            columns = tuple(column[padded] for column in columns)
            weights = np.concatenate([weights, np.zeros(self.block_rows - count)])
        return Block(columns, weights, first, count)

    def subset(self, rows: np.ndarray) -> Feed:
        weights = np.ones(len(rows)) if self.weights is None else self.weights[rows]
        columns = [column[rows] for column in self.columns]
        return HostFeed(columns, weights * self.count / len(rows), min(self.block_rows, len(rows)))

    def block(self, first: int) -> Block:
        return self._last if first == self._last.first else self._cut(first)

    def blocks(self) -> Iterator[Block]:
        return map(self.block, self._starts)

    def total(self, function: Callable[[Block], Any]) -> np.ndarray:
        if self.count < 2**14:
            return super().total(function)
        size = min(_BLOCKS_PER_TASK, 1 + len(self._starts) // 32)
        tasks = [self._starts[i : i + size] for i in range(0, len(self._starts), size)]
        task = partial(sum_over, lambda first: function(self.block(first)))
        return sum_over(np.asarray, threads().map(task, tasks))
