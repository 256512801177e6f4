"""One block's value, gradient, matrix and scores in the channels' coefficients.

The results are the value, the gradient channel by channel, and the matrix's blocks on and
above the diagonal. There are two routes to them, around the same row derivatives: wholly in
compiled code, or with the products on the user's own matrices in BLAS, which copies nothing.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mlejax.arrays import Array
from mlejax.compile import designs
from mlejax.compile.chain import Jacobian
from mlejax.compile.derivatives import Kind
from mlejax.compile.designs import TILE, Design, host_crossed, lookup_design, summed
from mlejax.compile.row_terms import pairs, positions
from mlejax.compile.unrolling import elements, on_columns
from mlejax.objective.blocks import nan_flags
from mlejax.objective.feeds import Block, HostFeed, Rows, opened
from mlejax.objective.interface import Scores
from mlejax.objective.threads import in_parallel
from mlejax.trace.channels import Channels
from mlejax.trace.program import Arrays, Program

_WIDE, _WIDE_ALONE = 32, 96  # coefficients, for a pass with a matrix and for one without
_TILE_VALUES = 2**15
TILED_BLOCK = 8192  # rows. Tiles that hold only padding are skipped, so no block need be shorter.
RowKernel = Callable[[Arrays, Block], Sequence[jax.Array]]  # (the channels' values, block)
_VIEWED_VALUES = 2**24  # in one piece of a matrix that is used where it lies
_COPIED_VALUES = 2**20  # in one that must first be converted


@dataclass(frozen=True, eq=False)
class Pass:
    """What is to be summed over the blocks."""

    channels: Channels
    row: Program  # unrolled: channels and data -> the term, its slopes and any curvatures
    checked: tuple[bool, ...]
    kind: Kind
    size: int  # of a block
    by_roots: bool = False  # see `designs.by_roots`

    @cached_property
    def matrices(self) -> list[int | None]:
        """For each channel, the column that is its design matrix as it stands, if any."""
        places = {slot: i for i, slot in enumerate(self.channels.form.column_slots)}
        owners = self.channels.owners
        return [None if c.design is None or c.lookup else places.get(c.design) for c in owners]

    @cached_property
    def has_plain_designs(self) -> bool:
        """Whether each channel is a scalar or one of `matrices` times its coefficients."""
        owners = zip(self.channels.owners, self.matrices, strict=True)
        return all(channel.design is None or at is not None for channel, at in owners)

    @cached_property
    def tile(self) -> int:
        """The rows that a CPU takes at once: all of a block, if a tile's sums would outweigh it."""
        width = self.channels.form.width
        values = _TILE_VALUES * (2 if self.kind == Kind.HESSIAN else 1)
        tile = 2 ** int(math.log2(max(min(values / width, self.size / 16, 4096), 256)))
        return self.size if self.size % tile or self.channels.edges[-1] > tile / 4 else tile

    @cached_property
    def unread(self) -> set[int]:
        """The columns that reach the row program only as `matrices`."""
        slots, read = self.channels.form.column_slots, self.channels.row.inputs
        return {at for at in self.matrices if at is not None and slots[at] not in read}

    def without_matrices(self, block: Block) -> Block:
        """`block` for a kernel that is given the linear predictors."""
        columns = (None if i in self.unread else c for i, c in enumerate(block.columns))
        return block._replace(columns=tuple(columns))

    def other_inputs(self, fixed_inputs: Arrays, columns: Arrays) -> list[Array]:
        """What `row` takes after the channels."""
        given = dict(zip(self.channels.fixed, [*fixed_inputs, *columns], strict=True))
        by_row = self.channels.form.row_axes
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
    plan: Pass, values: Arrays, fixed_inputs: Arrays, rows: Rows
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


def block_sums(
    plan: Pass,
    on_cpu: bool,
    coefficients: jax.Array,
    fixed_inputs: Arrays,
    block: Block,
    offset: jax.Array | int = 0,
) -> Sequence[ArrayLike]:
    """The results for `plan.size` rows. If `plan.by_roots`, a last one says where that failed."""
    rows = opened(block, plan.size, offset)
    own, values = _designs(plan, coefficients, fixed_inputs, rows.columns)
    term, slopes, entries = row_results(plan, values, fixed_inputs, rows)
    results = [0.0 if plan.kind == Kind.SLOPE else designs.total(term, rows.weights, on_cpu)]
    for design, slope in zip(own, slopes, strict=True):
        results.append(designs.projected(design, slope, rows.weights, on_cpu))
    failures = jnp.zeros(())
    for (i, j), entry in zip(pairs(len(own)), entries, strict=False):
        if plan.by_roots and i == j and (matrix := own[i].matrix) is not None:
            product, has_failed = designs.by_roots(matrix, rows.weights * entry)
            failures += has_failed
        else:
            product = designs.crossed(own[i], own[j], entry, rows.weights, on_cpu)
        results.append(product)
    return [*results, failures] if plan.by_roots else results


def tiled_sums(
    plan: Pass, coefficients: jax.Array, fixed_inputs: Arrays, block: Block
) -> Sequence[ArrayLike]:
    """The host takes a block in tiles, each of which stays in the cache while it is used."""
    tile = plan.tile
    sums = partial(block_sums, replace(plan, size=tile), True, coefficients, fixed_inputs, block)
    if tile == plan.size:
        return sums()
    first, stop = block.span[1] // tile, (block.span[2] + tile - 1) // tile
    return summed(lambda i: sums(i * tile), first, stop)


def _designs(
    plan: Pass, coefficients: jax.Array, fixed_inputs: Arrays, columns: Arrays
) -> tuple[list[Design], list[jax.Array]]:
    """Each channel's design and its values in the block."""
    channels = plan.channels
    in_row = jax.vmap(lambda *row: channels.designs(*fixed_inputs, *channels.form.shaped(row)))
    arrays, own = iter(in_row(*columns)), iter(jnp.split(coefficients, channels.edges[1:-1]))
    found, values = [], []
    for channel in channels.sources:
        count, table = channels.row.size(channel.slot), channels.row.shape(channel.row_input)
        parts = [next(own) for _ in range(count)]
        if channel.design is None:
            found += [Design(1)] * count
            values += [part[0] for part in parts]
        elif channel.lookup:
            find = partial(positions, partial(channel.lookup.apply, **channel.lookup.params), table)
            places = jax.vmap(find)(next(arrays)).reshape(-1, count)
            for at, part in zip(jnp.unstack(places, axis=1), parts, strict=True):
                found.append(lookup_design(len(part), at.astype(int)))
                values.append(jnp.where(at >= 0, part[at.astype(int)], jnp.nan))
        else:
            matrix = next(arrays).reshape(plan.size, -1).astype(float)
            found += [Design(matrix.shape[1], matrix)] * count
            values += [matrix @ part for part in parts]
    return found, values


def weighted_rows(
    plan: Pass, fixed_inputs: Arrays, values: Arrays, block: Block
) -> list[ArrayLike]:
    """The compiled middle of `blas_sums`. Whatever meets no matrix is summed here."""
    rows = opened(block, plan.size)
    term, slopes, entries = row_results(plan, values, fixed_inputs, rows)
    owners = [(i,) for i in range(len(values))] + pairs(len(values))
    results: list[ArrayLike] = [0.0 if plan.kind == Kind.SLOPE else rows.weights @ term]
    for channels, result in zip(owners, [*slopes, *entries], strict=False):
        is_scalar = all(plan.matrices[i] is None for i in channels)
        results.append(rows.weights @ result if is_scalar else rows.weights * result)
    return results


def blas_sums(plan: Pass, rows: RowKernel, coefficients: np.ndarray, block: Block) -> np.ndarray:
    """`rows` is `weighted_rows`, compiled."""
    used = min(plan.size, -(-block.span[2] // TILE) * TILE)  # the rest is padding
    own = {
        at: np.asarray(np.asarray(block.columns[at])[:used], float).reshape(used, -1)
        for at in set(plan.matrices)
        if at is not None
    }
    matrices = [None if at is None else own[at] for at in plan.matrices]
    parts = [coefficients[span] for span in plan.channels.spans]
    values = [c[0] if X is None else X @ c for X, c in zip(matrices, parts, strict=True)]
    if used < plan.size:
        values = [np.append(v, np.full(plan.size - used, v[-1])) if v.ndim else v for v in values]
    value, *found = map(np.asarray, rows(values, plan.without_matrices(block)))
    sides: list[tuple[np.ndarray | None, ...]] = [(matrix, None) for matrix in matrices]
    sides += [(matrices[i], matrices[j]) for i, j in pairs(len(parts))]
    products = (
        host_crossed(a, b, result[:used] if result.ndim else result).ravel()
        for (a, b), result in zip(sides, found, strict=False)
    )
    return np.concatenate([[value], *products])


def factored_scores(
    plan: Pass, feed: HostFeed, kernel: RowKernel, coefficients: np.ndarray, jacobian: Jacobian
) -> Iterator[Scores]:
    """`kernel` is `row_slopes`, compiled. The blocks of `feed` have the size of the `plan`."""
    parts = [coefficients[span] for span in plan.channels.spans]

    def slopes_from(first: int) -> np.ndarray:
        block = feed.block(first)
        values = [
            part[0] if at is None else np.asarray(block.columns[at]).reshape(plan.size, -1) @ part
            for at, part in zip(plan.matrices, parts, strict=True)
        ]
        slopes = kernel(values, plan.without_matrices(block))
        return np.stack([np.asarray(slope)[: block.span[2]] for slope in slopes])

    used = (feed.columns[at] for at in plan.matrices if at is not None)
    is_viewed = all(matrix.flags.c_contiguous and matrix.dtype == float for matrix in used)
    most = (_VIEWED_VALUES if is_viewed else _COPIED_VALUES) // len(coefficients)
    step, apply = plan.size * max(1, most // plan.size), map if feed.in_turn else in_parallel
    for first in range(0, feed.count, step):
        rows = slice(first, min(first + step, feed.count))
        slopes = np.concatenate(list(apply(slopes_from, range(first, rows.stop, plan.size))), 1)
        ones = np.ones(slopes.shape[1])
        designs = [ones if at is None else feed.columns[at][rows] for at in plan.matrices]
        factors = [(s, d.reshape(len(ones), -1)) for s, d in zip(slopes, designs, strict=True)]
        weights = ones if feed.weights is None else feed.weights[rows]
        yield Scores(weights, factors, jacobian)


def row_slopes(plan: Pass, fixed_inputs: Arrays, values: Arrays, block: Block) -> list[jax.Array]:
    return row_results(plan, values, fixed_inputs, opened(block, plan.size))[1]
