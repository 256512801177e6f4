"""The names of the kinds of value that every layer passes around."""

import math
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from numpy.typing import DTypeLike

Array: TypeAlias = np.ndarray | jax.Array  # on the host, on a device, or being traced
Shape: TypeAlias = tuple[int, ...]
PyTree: TypeAlias = Any  # the user's own nesting of parameters or data, which may be any type
ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)  # for code that is written for either

BOUNDARY = 64  # bytes; JAX copies an array that starts anywhere else


def aligned_empty(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + BOUNDARY, np.uint8)
    skip = -memory.ctypes.data % BOUNDARY
    return memory[skip : skip + size].view(dtype).reshape(shape)


def spread_rows(total: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """One random row from each of `count` equal stretches, which suits sorted data too."""
    edges = np.arange(count + 1) * total // count
    return edges[:-1] + (rng.random(count) * np.diff(edges)).astype(int)
