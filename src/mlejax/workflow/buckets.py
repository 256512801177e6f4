"""Sorting datasets of unequal size into a few shapes, so that a few kernels serve them all."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from mlejax.data import Dataset, Datasets, Ragged
from mlejax.evaluate.lanes import Lanes
from mlejax.trace.likelihood import Likelihood
from mlejax.workflow.checks import row_count
from mlejax.workflow.specification import MASK

_SMALLEST, _GROWTH = 16, 4  # rows in the first bucket, and the ratio of each to the one before
_MOST_TRACED = 12  # sizes at which the function is checked for being the same


@dataclass(frozen=True, eq=False)
class Bucket:
    """Datasets that share a trace. Shorter ones are padded with their last row at weight zero."""

    datasets: np.ndarray  # in order of size
    likelihood: Likelihood
    arrays: tuple[Any, ...]  # the program's inputs for all datasets: shared, stacked or `Ragged`
    is_own: tuple[bool, ...]
    rows: int
    lengths: np.ndarray | None  # of all datasets, if any here are padded
    weights: Any

    def supply(self, datasets: np.ndarray, lanes: int) -> Lanes:
        first = datasets[0]
        is_run = (
            len(datasets) == lanes == datasets[-1] - first + 1 and (np.diff(datasets) == 1).all()
        )
        chosen = datasets[np.minimum(np.arange(lanes), len(datasets) - 1)]

        def own(array: Any) -> Any:
            if not isinstance(array, Ragged):
                return array[first : first + lanes] if is_run else array[chosen]
            starts, stops = array.offsets[chosen], array.offsets[chosen + 1]
            room = np.arange(stops[0] - starts[0] if self.lengths is None else self.rows)
            return np.take(array.values, np.minimum(starts[:, None] + room, stops[:, None] - 1), 0)

        weights, used = None if self.weights is None else own(self.weights), self.rows
        is_real = np.ones((1, 1), bool)
        if self.lengths is not None:
            is_real = np.arange(self.rows) < self.lengths[chosen, None]
            weights, used = (
                is_real * (1.0 if weights is None else weights),
                self.lengths[chosen].max(),
            )
        arrays = (
            np.broadcast_to(is_real, (lanes, self.rows))
            if array is None
            else own(array)
            if is_own
            else array
            for array, is_own in zip(self.arrays, self.is_own, strict=True)
        )
        return Lanes(tuple(arrays), weights, np.int64(used))

    @property
    def nobs(self) -> np.ndarray:
        """For each dataset here, before weighting."""
        terms = self.likelihood.terms
        if self.lengths is None or not terms.samples:
            return np.full(len(self.datasets), terms.count)
        traced = self.likelihood.rows.count if self.likelihood.rows else self.rows
        per_row = terms.count / terms.shapes[0][0]
        return terms.count + per_row * (self.lengths[self.datasets] - traced)


def template(
    datasets: Datasets, i: int, rows: int | None = None, has_mask: bool = False
) -> Dataset:
    """The shapes of dataset `i`, or of one with this many `rows`."""

    def shaped(leaf: Any) -> Any:
        if not isinstance(leaf, Ragged):
            return jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype)
        return jax.ShapeDtypeStruct(
            (rows or len(leaf[i]), *leaf.values.shape[1:]), leaf.values.dtype
        )

    arguments = {
        name: tree if name in datasets.shared else jax.tree.map(shaped, tree)
        for name, tree in datasets.arguments.items()
    }
    own = Dataset(arguments, datasets.shared, datasets.columns, whole=datasets.whole)
    return with_mask(own, lambda count: jax.ShapeDtypeStruct((count,), bool)) if has_mask else own


def with_mask(dataset: Dataset, make: Callable[[int], Any]) -> Dataset:
    return replace(dataset, arguments={**dataset.arguments, MASK: make(row_count(dataset))})


def sort_into_buckets(
    datasets: Datasets, usable: np.ndarray, has_mask: bool, trace: Callable[[Dataset], Likelihood]
) -> Iterator[Bucket]:
    sources = {**datasets.arguments, **({MASK: _Mask()} if has_mask else {})}
    by_label = {
        path[0].key + jax.tree_util.keystr(path[1:]): (leaf, path[0].key)
        for path, leaf in jax.tree.leaves_with_path(sources)
    }
    weights = datasets.weights
    if datasets.omitted is not None:
        weights = ~datasets.omitted * (1.0 if weights is None else weights)

    def bucket(
        members: np.ndarray, likelihood: Likelihood, rows: int | None, lengths: np.ndarray | None
    ) -> Bucket:
        found = [by_label[label] for label in likelihood.labels]
        captured = likelihood.arrays[len(found) :]
        arrays = (*(None if isinstance(leaf, _Mask) else leaf for leaf, _ in found), *captured)
        is_own = (*(name not in datasets.shared for _, name in found), *[False] * len(captured))
        masks = [
            a.shape[0]
            for a, label in zip(likelihood.arrays, likelihood.labels, strict=False)
            if has_mask and label == MASK
        ]
        rows = rows or (
            likelihood.rows.count
            if likelihood.rows
            else max([*masks, 1] if masks else [1, *(s[0] for s in likelihood.terms.shapes)])
        )
        return Bucket(members, likelihood, arrays, is_own, int(rows), lengths, weights)

    ragged = [np.diff(leaf.offsets) for leaf, _ in by_label.values() if isinstance(leaf, Ragged)]
    if not ragged:
        yield bucket(usable, trace(template(datasets, usable[0], None, has_mask)), None, None)
        return
    lengths = ragged[0]
    usable = usable[np.argsort(lengths[usable], kind="stable")]
    common = None
    is_aligned = all(np.array_equal(lengths, other) for other in ragged)
    if is_aligned:
        sizes = np.unique(lengths[usable])
        sizes = sizes[np.unique(np.linspace(0, len(sizes) - 1, _MOST_TRACED).astype(int))]
        common = _size_free(
            [trace(template(datasets, 0, int(size), has_mask)) for size in sizes[sizes > 1]],
            by_label,
        )
    if common or (is_aligned and has_mask):
        rooms = _SMALLEST * _GROWTH ** np.maximum(
            np.ceil(np.log(lengths[usable] / _SMALLEST) / np.log(_GROWTH) - 1e-9), 0
        ).astype(int)
        for room in np.unique(rooms):
            likelihood = common or replace(trace(template(datasets, 0, int(room), True)), rows=None)
            yield bucket(usable[rooms == room], likelihood, room, lengths)
        return
    # A function that mixes rows must see exactly its own.
    _, shape = np.unique(np.stack(ragged, axis=1)[usable], axis=0, return_inverse=True)
    for number in range(shape.max() + 1):
        members = usable[shape.ravel() == number]
        yield bucket(members, trace(template(datasets, members[0], None, has_mask)), None, None)


class _Mask:
    """Stands for the argument that says which rows are real."""


def _size_free(traces: list[Likelihood], by_label: dict[str, tuple[Any, str]]) -> Likelihood | None:
    """One of `traces`, if all have the same row form, so that it holds for any number of rows."""
    keys = set()
    for likelihood in traces:
        if (form := likelihood.rows) is None or likelihood.terms.samples != 1:
            return None
        varying = {
            i
            for i, label in enumerate(likelihood.labels)
            if isinstance(by_label[label][0], Ragged | _Mask)
        }
        read = form.prelude.upstream(form.prelude.outputs)
        tables = {
            i for i, slot in zip(form.tables, form.prelude.inputs[1:], strict=True) if slot in read
        }
        if varying & tables or any(axis or i not in varying for i, axis in form.columns):
            return None
        keys.add((form.prelude.key[1:], form.row.key))
    return traces[-1] if len(keys) == 1 else None
