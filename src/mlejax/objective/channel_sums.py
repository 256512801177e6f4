"""One block's value, gradient and matrix in the channels' coefficients.

The results are the value, the gradient channel by channel, and the matrix's blocks on and
above the diagonal. There are two routes to them, around the same row derivatives: wholly in
compiled code, or with the products on the user's own matrices in BLAS, which copies nothing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mlejax.arrays import Array
from mlejax.compile.derivatives import Kind
from mlejax.compile.designs import (
    TILE,
    Design,
    crossed,
    host_crossed,
    lookup_design,
    projected,
    summed,
    total,
)
from mlejax.compile.row_derivatives import pairs, positions
from mlejax.compile.unrolling import elements, on_columns
from mlejax.objective.blocks import nan_flags
from mlejax.objective.devices import window_span
from mlejax.objective.feeds import Block, Rows, opened
from mlejax.trace.channels import Channels
from mlejax.trace.program import Program
from mlejax.trace.rows import RowForm

_WIDE, _WIDE_ALONE = 32, 96  # coefficients, for a pass with a matrix and for one without
_TILE_VALUES = 2**15
TILED_BLOCK = 8192  # rows. Tiles that hold only padding are skipped, so no block need be shorter.


@dataclass(frozen=True, eq=False)
class Pass:
    """What is to be summed over the blocks."""

    form: RowForm
    channels: Channels
    row: Program  # unrolled: channels and data -> the term, its slopes and any curvatures
    checked: tuple[bool, ...]
    kind: Kind
    size: int  # of a block

    @cached_property
    def matrices(self) -> list[int | None]:
        """For each channel, the column that is its design matrix as it stands, if any."""
        slots = self.form.column_slots
        return [
            slots.index(c.design) if c.design in slots and not c.lookup else None
            for c in self.channels.owners
        ]

    @cached_property
    def has_plain_designs(self) -> bool:
        """Whether each channel is a scalar or one of `matrices` times its coefficients."""
        owners = zip(self.channels.owners, self.matrices, strict=True)
        return all(channel.design is None or at is not None for channel, at in owners)

    @cached_property
    def tile(self) -> int:
        """The rows that a CPU takes at once: all of a block, if a tile's sums would outweigh it."""
        width = sum(map(self.form.row.size, self.form.column_slots))
        values = _TILE_VALUES * (2 if self.kind == Kind.HESSIAN else 1)
        tile = 2 ** int(math.log2(max(min(values / width, self.size / 16, 4096), 256)))
        return self.size if self.size % tile or self.channels.edges[-1] > tile / 4 else tile

    @cached_property
    def unread(self) -> set[int]:
        """The columns that reach the row program only as `matrices`."""
        slots, read = self.form.column_slots, self.channels.row.inputs
        return {at for at in self.matrices if at is not None and slots[at] not in read}

    def without_matrices(self, block: Block) -> Block:
        """`block` for a kernel that is given the linear predictors."""
        columns = (None if i in self.unread else c for i, c in enumerate(block.columns))
        return block._replace(columns=tuple(columns))

    def other_inputs(self, fixed_inputs: Sequence[Array], columns: Sequence[Array]) -> list[Array]:
        """What `row` takes after the channels."""
        given = dict(zip(self.channels.fixed, [*fixed_inputs, *columns], strict=True))
        by_row = self.form.row_axes
        return [e for slot in self.channels.others for e in elements(given[slot], slot in by_row)]


def suits_blas(plan: Pass, columns: Sequence[np.ndarray]) -> bool:
    """BLAS wins on wide products, and on matrices that JAX would have to transpose."""
    if not plan.has_plain_designs:
        return False
    matrices = [columns[at] for at in plan.matrices if at is not None]
    if plan.kind in (Kind.GRADIENT, Kind.SLOPE):
        is_wide = any(matrix[0].size >= _WIDE_ALONE for matrix in matrices)
    else:
        is_wide = bool(matrices) and plan.channels.edges[-1] >= _WIDE
    return is_wide or not all(matrix.flags.c_contiguous for matrix in matrices)


def row_results(
    plan: Pass, values: Sequence[Array], fixed_inputs: Sequence[Array], rows: Rows
) -> tuple[jax.Array, list[jax.Array], list[jax.Array]]:
    """The rows' terms, slopes and entries of the matrix; and NaN in the first for bad data."""
    count, inputs = len(values), plan.other_inputs(fixed_inputs, rows.columns)
    skipped = plan.kind == Kind.SLOPE  # the term, and whatever only it needs
    program = plan.row.section(plan.row.inputs, plan.row.outputs[skipped:])
    found: list[ArrayLike] = [*[0.0] * skipped, *on_columns(program, *values, *inputs)]
    results = [jnp.broadcast_to(result, (plan.size,)) for result in found]
    if rows.is_weighted:
        results = [jnp.where(rows.weights != 0, result, 0.0) for result in results]
    term, slopes, entries = results[0], results[1 : 1 + count], results[1 + count :]
    if plan.kind in (Kind.OUTER, Kind.OUTER_SQUARED):
        scale = rows.weights if plan.kind == Kind.OUTER_SQUARED else 1.0
        entries = [scale * slopes[i] * slopes[j] for i, j in pairs(count)]
    # A predictor is not finite wherever its row of X is not, so X needs no look of its own.
    predictors = zip(values, plan.matrices, strict=True)
    watched = [value for value, at in predictors if at is not None and plan.checked[at]]
    watched += [c for i, c in enumerate(rows.columns) if plan.checked[i] and i not in plan.matrices]
    for flags in map(nan_flags, watched):
        term += jnp.reshape(flags, (plan.size, -1)).sum(1) if jnp.ndim(flags) > 1 else flags
    return term, slopes, entries


def compiled_sums(
    plan: Pass, on_cpu: bool, coefficients: jax.Array, fixed_inputs: Sequence[Array], block: Block
) -> Sequence[ArrayLike]:
    """On a CPU the block is taken in tiles, each of which stays in the cache while it is used.

    A block that is longer than `plan.size` is all the rows on a device, and is taken in windows.
    """
    one = partial(_tile_sums, on_cpu=on_cpu, coefficients=coefficients, fixed_inputs=fixed_inputs)
    length = getattr(block.columns[0], "shape", (plan.size,))[0]
    if length > plan.size:

        def window(i: jax.Array) -> Sequence[ArrayLike]:
            span = window_span(i * plan.size, plan.size, length, jnp)
            return one(plan, block=block._replace(span=span), offset=0)

        return summed(window, 0, -(-length // plan.size))
    if (tile := plan.tile if on_cpu else plan.size) == plan.size:
        return one(plan, block=block, offset=0)
    first, stop = block.span[1] // tile, (block.span[2] + tile - 1) // tile
    return summed(
        lambda i: one(replace(plan, size=tile), block=block, offset=i * tile), first, stop
    )


def _tile_sums(
    plan: Pass,
    on_cpu: bool,
    coefficients: jax.Array,
    fixed_inputs: Sequence[Array],
    block: Block,
    offset: jax.Array | int,
) -> list[jax.Array | float]:
    rows = opened(block, plan.size, offset)
    designs, values = _designs(plan, coefficients, fixed_inputs, rows.columns)
    term, slopes, entries = row_results(plan, values, fixed_inputs, rows)
    results = [0.0 if plan.kind == Kind.SLOPE else total(term, rows.weights, on_cpu)]
    for design, slope in zip(designs, slopes, strict=True):
        results.append(projected(design, slope, rows.weights, on_cpu))
    for (i, j), entry in zip(pairs(len(designs)), entries, strict=False):
        results.append(crossed(designs[i], designs[j], entry, rows.weights, on_cpu))
    return results


def _designs(
    plan: Pass, coefficients: jax.Array, fixed_inputs: Sequence[Array], columns: Sequence[Array]
) -> tuple[list[Design], list[jax.Array]]:
    """Each channel's design and its values in the block."""
    channels, types = plan.channels, plan.channels.row.types
    in_row = jax.vmap(lambda *row: channels.designs(*fixed_inputs, *plan.form.shaped(row)))
    arrays, own = iter(in_row(*columns)), iter(jnp.split(coefficients, channels.edges[1:-1]))
    designs, values = [], []
    for channel in channels.sources:
        count, table = channels.row.size(channel.slot), types[channel.row_input].shape
        parts = [next(own) for _ in range(count)]
        if channel.design is None:
            designs += [Design(1)] * count
            values += [part[0] for part in parts]
        elif channel.lookup:
            find = partial(positions, partial(channel.lookup.apply, **channel.lookup.params), table)
            found = jax.vmap(find)(next(arrays)).reshape(-1, count)
            for at, part in zip(jnp.unstack(found, axis=1), parts, strict=True):
                designs.append(lookup_design(len(part), at.astype(int)))
                values.append(jnp.where(at >= 0, part[at.astype(int)], jnp.nan))
        else:
            matrix = next(arrays).reshape(plan.size, -1).astype(float)
            designs += [Design(matrix.shape[1], matrix)] * count
            values += [matrix @ part for part in parts]
    return designs, values


def weighted_rows(
    plan: Pass, values: Sequence[Array], fixed_inputs: Sequence[Array], block: Block
) -> list[jax.Array | float]:
    """The compiled middle of `blas_sums`. Whatever meets no matrix is summed here."""
    rows = opened(block, plan.size)
    term, slopes, entries = row_results(plan, values, fixed_inputs, rows)
    owners = [(i,) for i in range(len(values))] + pairs(len(values))
    results = [0.0 if plan.kind == Kind.SLOPE else rows.weights @ term]
    for channels, result in zip(owners, [*slopes, *entries], strict=False):
        is_scalar = all(plan.matrices[i] is None for i in channels)
        results.append(rows.weights @ result if is_scalar else rows.weights * result)
    return results


def blas_sums(
    plan: Pass,
    rows: Callable[..., Sequence[jax.Array]],
    coefficients: np.ndarray,
    fixed_inputs: Sequence[Array],
    block: Block,
) -> np.ndarray:
    """`rows` is `weighted_rows`, compiled."""
    used = min(plan.size, -(-block.span[2] // TILE) * TILE)  # the rest is padding
    own = {
        at: np.asarray(np.asarray(block.columns[at])[:used], float).reshape(used, -1)
        for at in set(plan.matrices)
        if at is not None
    }
    matrices = [None if at is None else own[at] for at in plan.matrices]
    parts = [coefficients[span] for span in plan.channels.spans]
    values = [
        part[0] if matrix is None else matrix @ part
        for matrix, part in zip(matrices, parts, strict=True)
    ]
    if used < plan.size:
        values = [np.append(v, np.full(plan.size - used, v[-1])) if v.ndim else v for v in values]
    value, *found = map(np.asarray, rows(values, fixed_inputs, plan.without_matrices(block)))
    sides: list[tuple[np.ndarray | None, ...]] = [(matrix, None) for matrix in matrices]
    sides += [(matrices[i], matrices[j]) for i, j in pairs(len(parts))]
    products = (
        host_crossed(a, b, result[:used] if result.ndim else result).ravel()
        for (a, b), result in zip(sides, found, strict=False)
    )
    return np.concatenate([[value], *products])
