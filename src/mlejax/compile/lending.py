"""Zero-copy transfer: letting XLA read NumPy's memory in place.

JAX copies any array that does not start on a 64-byte boundary, holding the interpreter lock
meanwhile, and NumPy's large arrays never do. So a block is lent as a flat stretch of memory
from the boundary before it, and the kernel skips the few extra elements.
"""

import math
from dataclasses import dataclass, field

import jax
import numpy as np

from mlejax.arrays import BOUNDARY, Array, Shape, aligned_empty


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
