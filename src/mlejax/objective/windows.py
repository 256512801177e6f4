"""Reading a block on a device in windows, which are as long as the device's memory allows."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from types import ModuleType

import jax
import numpy as np

from mlejax.compile.designs import SPLIT
from mlejax.objective.feeds import Block
from mlejax.objective.memory import fitting_size
from mlejax.trace.program import Arrays


def window_rows(
    block: Block, row_bytes: float, working_bytes: Callable[[int], int], room: float
) -> int:
    """`row_bytes` is a guess, which is then checked against the kernel for that many rows."""
    length = len(block.first)

    def evened(most: int) -> int:
        """The size of equal windows, as a multiple of `SPLIT` if they are long."""
        if length < 16 * SPLIT or most < 16 * SPLIT:
            return min(most, length)
        count = max(-(-length // most), 1 + bool(length % SPLIT))
        return SPLIT * -(-length // (count * SPLIT))

    guess = int(np.clip(room / row_bytes, 1, length))
    return evened(fitting_size(guess, lambda most: working_bytes(evened(most)), room))


def window(block: Block, first: jax.Array | int, size: int, xp: ModuleType = np) -> Block:
    """`block` with the span of the `size` rows from `first`. The last window slides back."""
    start = xp.minimum(first, len(block.first) - size)
    span = start, xp.maximum(first, block.span[1]) - start, xp.minimum(block.span[2] - start, size)
    return block._replace(span=xp.stack(span))


def windows(block: Block, size: int) -> Iterator[Block]:
    firsts = range(block.span[1] // size * size, block.span[2], size)
    return (window(block, first, size) for first in firsts)


def on_each_device(arrays: Arrays) -> Callable[[jax.Device], Arrays]:
    """For arrays without rows. It should last for one pass, so that no result holds the copies."""
    return cache(partial(jax.device_put, arrays))
