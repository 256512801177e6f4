"""Scores of rows with linear predictors, without forming the matrix of them."""

from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from mlejax.arrays import Array
from mlejax.objective.channel_sums import Pass, row_results
from mlejax.objective.feeds import Block, HostFeed, host_block, opened
from mlejax.objective.scores import Scores
from mlejax.objective.threads import in_parallel

_VIEWED_VALUES = 2**24  # in one piece of a matrix that is used where it lies
_COPIED_VALUES = 2**20  # in one that must first be converted


def factored_scores(
    plan: Pass,
    feed: HostFeed,
    kernel: Callable[..., Sequence[jax.Array]],
    coefficients: np.ndarray,
    jacobian: np.ndarray | None,
    row_inputs: Sequence[Array],
) -> Iterator[Scores]:
    """`kernel` is `row_slopes`, compiled."""
    used = {at for at in plan.matrices if at is not None}
    parts = [coefficients[span] for span in plan.channels.spans]

    def slopes_from(first: int) -> np.ndarray:
        block = host_block(feed.columns, feed.weights, first, plan.size)
        values = [
            part[0] if at is None else np.asarray(block.columns[at]).reshape(plan.size, -1) @ part
            for at, part in zip(plan.matrices, parts, strict=True)
        ]
        slopes = kernel(values, row_inputs, plan.without_matrices(block))
        return np.stack([np.asarray(slope)[: block.span[2]] for slope in slopes])

    is_viewed = all(
        feed.columns[i].flags.c_contiguous and feed.columns[i].dtype == float for i in used
    )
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


def row_slopes(
    plan: Pass, values: Sequence[Array], fixed_inputs: Sequence[Array], block: Block
) -> list[jax.Array]:
    return row_results(plan, values, fixed_inputs, opened(block, plan.size))[1]
