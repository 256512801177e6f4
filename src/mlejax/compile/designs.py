"""Sums over a block's rows that turn derivatives in a channel into those in its coefficients."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_MOST_INDICATORS = 16  # a shorter table is cheaper to treat as columns than to scatter into
TILE = 256  # rows; BLAS has faster kernels for products this small
_SYMMETRIC_FROM = 57  # columns, beyond which half the arithmetic beats those kernels
SPLIT = 1024  # the most stretches of rows whose products a GPU forms side by side
_PARTIAL_VALUES = 2**22  # in all of those products


class Design(NamedTuple):
    """How one channel's coefficients reach the rows: by a matrix, by codes, or as a scalar."""

    size: int
    matrix: jax.Array | None = None
    codes: jax.Array | None = None


def lookup_design(size: int, index: jax.Array) -> Design:
    if size > _MOST_INDICATORS:
        return Design(size, codes=index)
    return Design(size, matrix=(index[:, None] == jnp.arange(size)).astype(float))


def summed(
    results: Callable[[jax.Array], Sequence[ArrayLike]], first: ArrayLike, stop: ArrayLike
) -> list[jax.Array]:
    """The sums of ``results(i)`` over a range, as a compiled loop."""
    step = jax.jit(results)  # so that it is traced once
    zeros = [jnp.zeros(result.shape) for result in step.eval_shape(np.int64(0))]
    return jax.lax.fori_loop(first, stop, lambda i, s: jax.tree.map(jnp.add, s, step(i)), zeros)


def total(values: jax.Array, weights: jax.Array, on_cpu: bool) -> jax.Array:
    # XLA's matrix products are vectorised on a CPU and its sums are not; a GPU fuses only sums.
    return weights @ values if on_cpu else (values.T * weights).sum(-1)


def projected(design: Design, values: jax.Array, weights: jax.Array, on_cpu: bool) -> jax.Array:
    """X'(weights * values)."""
    if design.codes is not None:
        return jax.ops.segment_sum(weights * values, design.codes, design.size)
    if design.matrix is not None:
        return total(design.matrix, weights * values, on_cpu)
    return total(values, weights, on_cpu)[None]


def crossed(a: Design, b: Design, values: jax.Array, weights: jax.Array, on_cpu: bool) -> jax.Array:
    """A' diag(weights * values) B."""
    if b.matrix is None and b.codes is None:
        return projected(a, values, weights, on_cpu)[:, None]
    if a.codes is None and (a.matrix is None or b.codes is not None):
        return crossed(b, a, values, weights, on_cpu).T
    values = weights * values
    if a.codes is not None and b.codes is not None:
        cells = jax.ops.segment_sum(values, a.codes * b.size + b.codes, a.size * b.size)
        return cells.reshape(a.size, b.size)
    assert b.matrix is not None
    scaled = b.matrix * values[:, None]
    if a.codes is not None:
        return jax.ops.segment_sum(scaled, a.codes, a.size)
    assert a.matrix is not None
    return a.matrix.T @ scaled if on_cpu else _split_product(a.matrix, scaled)


def by_roots(matrix: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """X' diag(values) X from one scaled copy of X, and whether mixed signs make that wrong.

    A GPU's product cannot read a window of X in place, so the general form copies it twice.
    """
    rooted = matrix * jnp.sqrt(jnp.abs(values))[:, None]
    has_positive, has_negative = (values > 0).any(), (values < 0).any()
    product = _split_product(rooted, rooted)
    return jnp.where(has_negative, -product, product), has_positive & has_negative


def _split_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """A'B. A narrow product has too few entries to occupy a GPU, unless its rows are split."""
    wanted = min(SPLIT, _PARTIAL_VALUES // (a.shape[1] * b.shape[1]), len(a) // 256)
    if (count := math.gcd(len(a), 1 << max(0, wanted.bit_length() - 1))) == 1:
        return a.T @ b
    left, right = (matrix.reshape(count, -1, matrix.shape[1]) for matrix in (a, b))
    return jnp.einsum("sni,snj->sij", left, right).sum(0)


def host_crossed(a: np.ndarray | None, b: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    """A' diag(values) B in NumPy. None stands for a column of ones; for two, `values` is summed."""
    if a is None or b is None:
        matrix = b if a is None else a
        return values if matrix is None else _tiled(values[:, None], matrix)
    if a is b and a.shape[1] >= _SYMMETRIC_FROM and (values.max() <= 0 or values.min() >= 0):
        root = a * np.sqrt(np.abs(values))[:, None]
        return np.copysign(1.0, values.sum()) * np.dot(root.T, root)
    step = TILE * max(1, 2**9 // a.shape[1])  # the scaled copy should stay in the cache
    parts = (slice(i, i + step) for i in range(0, len(a), step))
    return sum((_tiled(a[part] * values[part, None], b[part]) for part in parts), np.zeros(()))


def _tiled(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A'B, as a stack of products, for which NumPy also lets other threads run."""
    tile = TILE if len(a) % TILE == 0 and a.shape[1] < _SYMMETRIC_FROM else len(a)
    left, right = (matrix.reshape(-1, tile, matrix.shape[1]) for matrix in (a, b))
    return (left.swapaxes(1, 2) @ right).sum(0)
