"""Recutting a stream into chunks of one size, whatever its source hands out.

Kernels have fixed shapes, so otherwise small chunks would be mostly padding, and each new size
would compile again.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import jax
import numpy as np

from mlejax.arrays import PyTree, aligned_empty
from mlejax.data.records import Dataset

_CHUNK_VALUES = 2**22
_MOST_ROWS = 2**18


def chunk_rows(chunk: Dataset) -> int:
    """A power of two, which blocks of rows divide without remainder."""
    width = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(_with_rows(chunk)[0]))
    return 2 ** int(np.log2(np.clip(_CHUNK_VALUES // width, 1, _MOST_ROWS)))


def recut(chunks: Iterable[Dataset], rows: int) -> Iterator[Dataset]:
    """The same rows, `rows` at a time. In each chunk `kept` holds their positions in the stream."""
    filled, room = 0, list[np.ndarray]()
    for chunk in chunks:
        arrays, structure = jax.tree.flatten(_with_rows(chunk))
        first, length = 0, len(arrays[0])
        while first < length:
            room = room or [aligned_empty((rows, *a.shape[1:]), a.dtype) for a in arrays]
            count = min(rows - filled, length - first)
            for target, array in zip(room, arrays, strict=True):
                target[filled : filled + count] = array[first : first + count]
            first, filled = first + count, filled + count
            if filled == rows:
                yield _refilled(chunk, *jax.tree.unflatten(structure, room))
                filled, room = 0, []
    if filled:
        yield _refilled(chunk, *jax.tree.unflatten(structure, [a[:filled] for a in room]))


def _with_rows(chunk: Dataset) -> tuple[dict[str, PyTree], np.ndarray | None, np.ndarray]:
    """The arguments that come from the stream, the weights, and the rows' positions."""
    trees = chunk.unshared.items()
    own = {name: tree for name, tree in trees if any(map(np.ndim, jax.tree.leaves(tree)))}
    kept = np.arange(chunk.rows) if chunk.kept is None else chunk.kept
    return own, chunk.weights, chunk.offset + kept


def _refilled(
    chunk: Dataset, own: dict[str, PyTree], weights: np.ndarray | None, positions: np.ndarray
) -> Dataset:
    arguments = chunk.arguments | own
    return replace(chunk, arguments=arguments, weights=weights, kept=positions, offset=0)
