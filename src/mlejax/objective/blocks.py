"""Independent rows, evaluated a block at a time by differentiating in all the parameters."""

from collections.abc import Hashable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import compress
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array
from mlejax.compile.derivatives import Basis, Kind, Parts, Summand
from mlejax.compile.kernels import Kernels, operations, widen, widest
from mlejax.objective.feeds import Block, Feed, opened
from mlejax.objective.interface import Objective, ScorePass, Scores, unpacked
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.program import Arrays
from mlejax.trace.rows import RowForm


def row_parts(
    form: RowForm, x: jax.Array, tables: Arrays, columns: Arrays, weights: Array | None
) -> Parts:
    results = form.before_rows(x, *map(widen, tables))
    row_inputs, scalars = results[: form.row_inputs], results[form.row_inputs :]
    terms = jax.vmap(lambda *values: form.row_term(row_inputs, values))(*columns)
    return Parts(terms, weights, sum(scalars, jnp.zeros(())))


def _block_summand(form: RowForm, checked: Sequence[bool], size: int) -> Summand:
    def summand(x: jax.Array, tables: Arrays, block: Block, share: jax.Array) -> Parts:
        columns, weights, _ = opened(block, size)
        terms, _, scalar = row_parts(form, x, tables, columns, weights)
        scalar = scalar * share * (block.span[2] - block.span[1])  # in proportion to its rows
        return Parts(terms, weights, scalar + poison(list(compress(columns, checked))))

    return summand


def nan_flags(array: Array) -> jax.Array | float:
    """NaN for each element that is not finite, and zero for the others.

    Added to the value, these check large data without a pass of its own, even where the
    function would hide a NaN.
    """
    return jnp.where(jnp.abs(array) < np.inf, 0.0, jnp.nan) if array.dtype.kind == "f" else 0.0


def poison(arrays: Arrays) -> jax.Array | float:
    """NaN if any element of `arrays` is not finite, and otherwise zero."""
    return sum(jnp.sum(nan_flags(array)) for array in arrays)


def row_key(likelihood: Likelihood, *details: Hashable) -> Hashable:
    """A key for code made from the row form. It does not involve the number of rows."""
    form = likelihood.rows
    assert form is not None
    if likelihood.has_own_rules:
        return None
    return form.before_rows.key, form.row.key, tuple(axis for _, axis in form.columns), *details


class BlockObjective(Objective):
    def __init__(self, likelihood: Likelihood, feed: Feed, checked: tuple[bool, ...]) -> None:
        assert likelihood.rows is not None
        self.likelihood, self.form, self.checked = likelihood, likelihood.rows, checked
        self.feed, self.all_rows = feed, feed.count
        self.tables = tuple(likelihood.arrays[i] for i in self.form.tables)
        size = likelihood.size
        self._cost_per_row = operations(self.form.row) * (1 + size) + size**2 / 4
        self.rows, self.cost = feed.count, self._cost_per_row * feed.count
        self._kernels: dict[int, Kernels] = {}

    def on_block(
        self, kind: Kind, absorb_zeros: bool, x: np.ndarray, basis: Basis, block: Block
    ) -> jax.Array:
        size, form = self.feed.block_rows, self.form
        if size not in self._kernels:
            summand = _block_summand(form, self.checked, size)
            key = row_key(self.likelihood, "blocks", self.checked, size)
            width = max(widest(form.row) * size, widest(form.before_rows))
            cost = self._cost_per_row * self.all_rows
            self._kernels[size] = Kernels(summand, key, width, cost, self.feed.platform)
        share = np.float64(1 / self.all_rows)
        return self._kernels[size](kind, absorb_zeros, x, basis, self.tables, block, share)

    def sums(
        self, kind: Kind, x: np.ndarray, datasets: np.ndarray, basis: Basis, absorb_zeros: bool
    ) -> np.ndarray:
        calls = zip(x, [None] * len(x) if basis is None else basis, strict=True)
        on_block = partial(self.on_block, kind, absorb_zeros)
        return np.array([self.feed.total(partial(on_block, *call)) for call in calls])

    def scores(self, x: np.ndarray, datasets: np.ndarray) -> Iterator[ScorePass]:
        return (partial(self.score_blocks, point) for point in x)

    def score_blocks(self, x: np.ndarray) -> Iterator[Scores]:
        for block in self.feed.blocks():
            packed = self.on_block(Kind.SCORES, self.absorbs_zeros, x, None, block)
            yield unpacked(packed, len(x), slice(block.span[1], block.span[2]))

    def sample(self, count: int, rng: np.random.Generator) -> Self:
        part = copy(self)
        part.feed = self.feed.sample(count, rng)
        part.rows, part.cost = part.feed.count, self.cost * part.feed.count / self.rows
        return part

    def term_blocks(self, x: np.ndarray, dataset: int = 0) -> Iterator[np.ndarray]:
        for block in self.feed.blocks():
            terms = np.asarray(self.on_block(Kind.TERMS, False, x, None, block))
            yield terms[block.span[1] : block.span[2]]
