"""Each row's gradient, some rows at a time, so that memory does not grow with the data."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from mlejax.evaluate.blocks import BlockObjective
from mlejax.evaluate.channel_sums import Pass, row_results
from mlejax.evaluate.feeds import Block, HostFeed, host_block, opened
from mlejax.evaluate.objective import Objective
from mlejax.evaluate.predictors import PredictorObjective
from mlejax.evaluate.threads import in_parallel

_VIEWED_VALUES = 2**24  # in one piece of a matrix that is used where it lies
_COPIED_VALUES = 2**20  # in one that must first be converted


class Scores(NamedTuple):
    """The unweighted scores of consecutive rows, left as slopes times designs.

    Side by side the products are the scores in the channels' coefficients, and `jacobian`
    takes those to the working coordinates.
    """

    weights: np.ndarray
    factors: Sequence[tuple[Any, np.ndarray]]
    jacobian: np.ndarray | None = None

    def dense(self) -> np.ndarray:
        """(rows, coordinates)."""
        return self._chained([np.reshape(slope, (-1, 1)) * own for slope, own in self.factors])

    def totals(self, codes: np.ndarray, count: int) -> np.ndarray:
        """The weighted sum for each code in 0..count-1. Rows with other codes are left out."""
        from scipy.sparse import csc_array

        inside = (codes >= 0) & (codes < count)
        starts = np.arange(len(codes) + 1) if inside.all() else np.r_[0, np.cumsum(inside)]
        where, shape = codes[inside], (count, len(codes))
        return self._chained(
            [
                csc_array(((self.weights * slope)[inside], where, starts), shape) @ design
                for slope, design in self.factors
            ]
        )

    def _chained(self, parts: list[np.ndarray]) -> np.ndarray:
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        return joined if self.jacobian is None else joined @ self.jacobian


def unpacked(packed: Any, size: int, rows: slice = slice(None)) -> Scores:
    """The result of a kernel of the kind "scores"."""
    table = np.asarray(packed).reshape(-1, 1 + size)[rows]
    return Scores(table[:, 0], [(1.0, table[:, 1:])])


def score_blocks(objective: Objective, x: np.ndarray) -> Iterator[Scores]:
    """One pass over the rows of a single dataset, in order."""
    if isinstance(objective, PredictorObjective) and (plan := _factored_plan(objective)):
        yield from _factored(objective, plan, x)
    elif isinstance(objective, BlockObjective):
        for block in objective.feed.blocks():
            packed = objective.on_block("scores", objective.needs_cure, x, None, block)
            yield unpacked(packed, len(x), slice(block.span[1], block.span[2]))
    else:
        only = np.zeros(1, int)
        yield unpacked(objective.sums("scores", x[None], only, None, objective.needs_cure), len(x))


def _factored_plan(objective: PredictorObjective) -> Pass | None:
    """None unless every channel is a scalar or has one of the user's matrices as its design."""
    channels, feed = objective.channels, objective.feed
    row, unchecked = objective.row_program("gradient"), (False,) * len(objective.checked)
    plan = Pass(objective.form, channels, row, unchecked, "gradient", feed.block_rows)
    return plan if plan.has_plain_designs and isinstance(feed, HostFeed) else None


def _factored(objective: PredictorObjective, plan: Pass, x: np.ndarray) -> Iterator[Scores]:
    feed, edges, cure = objective.feed, plan.channels.edges, objective.needs_cure
    assert isinstance(feed, HostFeed)
    coefficients, jacobian = objective.coefficients(x, cure)
    parts = [coefficients[a:b] for a, b in pairwise(edges)]
    links, used = objective.fixed_links, {at for at in plan.matrices if at is not None}
    kernel = objective.compiled(("slopes", plan.size), partial(_slopes, plan), cure)

    def slopes_from(first: int) -> np.ndarray:
        block = host_block(feed.columns, feed.weights, first, plan.size)
        values = [
            part[0] if at is None else block.columns[at].reshape(plan.size, -1) @ part
            for at, part in zip(plan.matrices, parts, strict=True)
        ]
        read = (None if i in used - set(plan.read) else c for i, c in enumerate(block.columns))
        slopes = kernel(values, links, block._replace(columns=tuple(read)))
        return np.stack([np.asarray(slope)[: block.span[2]] for slope in slopes])

    is_viewed = all(
        feed.columns[i].flags.c_contiguous and feed.columns[i].dtype == float for i in used
    )
    most = (_VIEWED_VALUES if is_viewed else _COPIED_VALUES) // edges[-1]
    step, apply = plan.size * max(1, most // plan.size), map if feed.in_turn else in_parallel
    for first in range(0, feed.count, step):
        rows = slice(first, min(first + step, feed.count))
        slopes = np.concatenate(list(apply(slopes_from, range(first, rows.stop, plan.size))), 1)
        ones = np.ones(slopes.shape[1])
        designs = [ones if at is None else feed.columns[at][rows] for at in plan.matrices]
        factors = [(s, d.reshape(len(ones), -1)) for s, d in zip(slopes, designs, strict=True)]
        weights = ones if feed.weights is None else feed.weights[rows]
        yield Scores(weights, factors, jacobian)


def _slopes(
    plan: Pass, values: Sequence[Any], fixed_links: Sequence[Any], block: Block
) -> list[jax.Array]:
    columns, weights = opened(block, plan.size)
    given = dict(zip(plan.channels.fixed, [*fixed_links, *columns], strict=True))
    return row_results(plan, values, given, weights, block.weights is not None)[1]
