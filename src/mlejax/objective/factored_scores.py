"""Scores of rows with linear predictors, without forming the matrix of them."""

from collections.abc import Iterator

import jax
import numpy as np

from mlejax.compile.chain import Jacobian
from mlejax.objective.channel_sums import Pass, RowKernel, row_results
from mlejax.objective.feeds import Block, HostFeed, opened
from mlejax.objective.scores import Scores
from mlejax.objective.threads import in_parallel
from mlejax.trace.program import Arrays

_VIEWED_VALUES = 2**24  # in one piece of a matrix that is used where it lies
_COPIED_VALUES = 2**20  # in one that must first be converted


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
