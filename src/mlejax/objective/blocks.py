"""Independent rows, evaluated a block at a time by differentiating in all the parameters."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import copy
from functools import partial, reduce
from itertools import compress
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array
from mlejax.compile.derivatives import Basis, Kind, Parts, Summand
from mlejax.compile.kernels import HEAVY, Kernels, operations, widen, widest
from mlejax.objective.devices import added
from mlejax.objective.feeds import Block, Feed, opened
from mlejax.objective.interface import Objective, ScorePass, Scores, unpacked
from mlejax.objective.memory import room_on
from mlejax.objective.processes import ProcessFeed
from mlejax.objective.windows import on_each_device, window_rows, windows
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.program import Arrays
from mlejax.trace.rows import RowForm

_ARRAYS_AT_ONCE = 8  # a first guess at how many of a row's widest array its derivatives hold
Reader = Callable[[Block], Iterator[tuple[Array, Block]]]  # the result for each of its windows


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
        self.is_on_device = feed.platform != "cpu"
        self.spans_processes = isinstance(feed, ProcessFeed)
        self.tables = tuple(np.asarray(likelihood.arrays[i]) for i in self.form.tables)
        size = likelihood.size
        self._cost_per_row = operations(self.form.row) * (1 + size) + size**2 / 4
        self.rows, self.cost = feed.count, self._cost_per_row * feed.count
        self._kernels: dict[tuple[int, str], Kernels] = {}

    def _kernels_for(self, size: int) -> Kernels:
        form, platform = self.form, self.feed.platform
        if (size, platform) not in self._kernels:
            summand = _block_summand(form, self.checked, size)
            key = row_key(self.likelihood, "blocks", self.checked, size)
            width = max(widest(form.row) * size, widest(form.before_rows))
            cost = self._cost_per_row * self.all_rows
            self._kernels[size, platform] = Kernels(summand, key, width, cost, platform)
        return self._kernels[size, platform]

    def _reader(self, kind: Kind, absorb_zeros: bool, x: np.ndarray, basis: Basis) -> Reader:
        tables, share = on_each_device(self.tables), np.float64(1 / self.all_rows)
        given = kind, absorb_zeros, x, basis

        def on_host(block: Block) -> Iterator[tuple[Array, Block]]:
            yield self._kernels_for(self.feed.block_rows)(*given, self.tables, block, share), block

        def on_device(block: Block) -> Iterator[tuple[Array, Block]]:
            own = tables(device := block.first.device)

            def working_bytes(size: int) -> int:
                return self._kernels_for(size).working_bytes(*given, own, block, share)

            width = max(widest(self.form.row), len(x) if kind == Kind.SCORES else 0)
            size = window_rows(block, 8 * _ARRAYS_AT_ONCE * width, working_bytes, room_on([device]))
            for part in windows(block, size):
                yield self._kernels_for(size)(*given, own, part, share), part

        return on_host if self.feed.platform == "cpu" else on_device

    def sums(
        self, kind: Kind, x: np.ndarray, datasets: np.ndarray, basis: Basis, absorb_zeros: bool
    ) -> np.ndarray:
        def total(read: Reader) -> np.ndarray:
            return self.feed.total(lambda block: reduce(added, (own for own, _ in read(block))))

        calls = zip(x, [None] * len(x) if basis is None else basis, strict=True)
        return np.array([total(self._reader(kind, absorb_zeros, *call)) for call in calls])

    def _by_row(
        self, kind: Kind, absorb_zeros: bool, x: np.ndarray
    ) -> Iterator[tuple[Array, slice]]:
        """Results with an entry for each row, and the rows that count."""
        read = self._reader(kind, absorb_zeros, x, None)
        for block in self.feed.blocks():
            yield from ((own, slice(part.span[1], part.span[2])) for own, part in read(block))

    def scores(self, x: np.ndarray, datasets: np.ndarray) -> Iterator[ScorePass]:
        return (partial(self.score_blocks, point) for point in x)

    def score_blocks(self, x: np.ndarray) -> Iterator[Scores]:
        for packed, rows in self._by_row(Kind.SCORES, self.absorbs_zeros, x):
            yield unpacked(packed, len(x), rows)

    def term_blocks(self, x: np.ndarray, dataset: int = 0) -> Iterator[np.ndarray]:
        return (np.asarray(terms)[rows] for terms, rows in self._by_row(Kind.TERMS, False, x))

    def sample(self, count: int, rng: np.random.Generator) -> Self:
        """A light one is on the host, where its many small steps meet no delay."""
        part = copy(self)
        part.feed = self.feed.sample(count, rng, self.cost * count / self.rows < HEAVY)
        part.rows, part.cost = part.feed.count, self.cost * part.feed.count / self.rows
        return part
