"""Independent rows, evaluated a block at a time by differentiating in all the parameters."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.evaluate.derivatives import Parts
from mlejax.evaluate.feeds import Block, Feed
from mlejax.evaluate.kernels import Kernels, operations, widest
from mlejax.evaluate.objective import Objective
from mlejax.evaluate.whole import widen
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.rows import RowForm


def block_parts(
    form: RowForm,
    checked: Sequence[bool],
    x: jax.Array,
    tables: Sequence[Any],
    columns: Sequence[Any],
    weights: jax.Array,
    share: jax.Array,
) -> Parts:
    """The summand of one block, which holds the `share` 0 or 1 of the scalars.

    A value that is not finite in a `checked` column makes its row's term NaN, even where
    the function would hide it. That is how large data is checked without a pass of its own.
    """
    results = form.prelude(x, *map(widen, tables))
    links, scalars = results[: form.links], results[form.links :]

    def term(*values: jax.Array) -> jax.Array:
        return form.row_terms(links, values).sum() + poison(values, checked)

    terms = jax.vmap(term)(*map(widen, columns))
    return Parts(terms, weights, share * sum(scalars, jnp.zeros(())))


def poison(values: Sequence[jax.Array], checked: Sequence[bool]) -> Any:
    """Zero, or NaN if any of the `checked` values is not finite."""
    flags = [~jnp.isfinite(v).all() for v, check in zip(values, checked, strict=True) if check]
    return jnp.where(sum(flags, False), jnp.nan, 0.0) if flags else 0.0


def row_key(likelihood: Likelihood, *details: Any) -> Any:
    """A key for code made from the row form. It does not involve the number of rows."""
    form = likelihood.rows
    assert form is not None
    axes = tuple(axis for _, axis in form.columns)
    return None if likelihood.has_own_rules else (form.prelude.key, form.row.key, axes, *details)


class BlockObjective(Objective):
    def __init__(
        self, likelihood: Likelihood, feed: Feed, checked: tuple[bool, ...], platform: str
    ) -> None:
        form = likelihood.rows
        assert form is not None
        self.feed = feed
        self.tables = tuple(likelihood.arrays[i] for i in form.tables)
        work = operations(form.row) * feed.count + operations(form.prelude)
        self.cost = work * (1 + likelihood.size)
        width = max(widest(form.row) * feed.block_rows, widest(form.prelude))
        summand, key = partial(block_parts, form, checked), row_key(likelihood, "blocks", checked)
        self.kernels = Kernels(summand, key, width, self.cost, platform)

    def _call(self, kind: str, cure: bool, x: np.ndarray, basis: Any, block: Block) -> jax.Array:
        share = np.float64(block.first == 0)
        return self.kernels(kind, cure, x, basis, self.tables, block.columns, block.weights, share)

    def sums(
        self, kind: str, x: np.ndarray, datasets: np.ndarray, basis: np.ndarray | None, cure: bool
    ) -> np.ndarray:
        calls = zip(x, [None] * len(x) if basis is None else basis, strict=True)
        return np.array([self.feed.total(partial(self._call, kind, cure, *call)) for call in calls])

    def subset(self, rows: np.ndarray) -> Objective | None:
        part = copy(self)
        part.feed, part.cost = self.feed.subset(rows), self.cost * len(rows) / self.feed.count
        return part

    def terms(self, x: np.ndarray, dataset: int = 0) -> np.ndarray:
        call = partial(self._call, "terms", False, x, None)
        return np.concatenate([np.asarray(call(b))[: b.count] for b in self.feed.blocks()])
