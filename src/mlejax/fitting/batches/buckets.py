"""Sorting datasets of unequal size into a few shapes, so that a few kernels serve them all."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from mlejax.data import Dataset, Datasets, Ragged
from mlejax.errors import InputError
from mlejax.fitting.checks import row_count
from mlejax.objective.lanes import Lanes
from mlejax.parameters.specification import MASK
from mlejax.trace.likelihood import Likelihood
from mlejax.workflow.splitting import split_obstacle

_SMALLEST, _GROWTH = 16, 4  # rows in the first bucket, and the ratio of each to the one before
_FREE_PADDING = 2**18  # rows
_MOST_TRACED = 8  # sizes at which the function is checked for being the same


@dataclass(frozen=True, eq=False)
class Bucket:
    """Datasets that share a trace. Shorter ones are padded with their last row at weight zero."""

    datasets: np.ndarray  # in order of size
    likelihood: Likelihood
    # The program's inputs for all datasets: shared, stacked, `Ragged`, or None for the mask.
    arrays: tuple[Any, ...]
    is_own: tuple[bool, ...]
    rows: int
    lengths: np.ndarray | None  # of all datasets, if any here are padded
    weights: Any

    def supply(self, datasets: np.ndarray, lanes: int) -> Lanes:
        """The inputs for `datasets`, with the last one repeated to fill the `lanes`."""
        chosen = datasets[np.minimum(np.arange(lanes), len(datasets) - 1)]
        stacked = as_index(chosen)

        def own(array: Any) -> Any:
            return self._cut(array, chosen) if isinstance(array, Ragged) else array[stacked]

        weights, used = None if self.weights is None else own(self.weights), self.rows
        is_real = np.broadcast_to(True, (lanes, self.rows))
        if self.lengths is not None:
            is_real, used = np.arange(used) < self.lengths[chosen, None], self.lengths[chosen].max()
            weights = is_real * (1.0 if weights is None else weights)
        arrays = (
            is_real if array is None else own(array) if is_own else array
            for array, is_own in zip(self.arrays, self.is_own, strict=True)
        )
        return Lanes(tuple(arrays), weights, np.int64(used))

    def _cut(self, array: Ragged, chosen: np.ndarray) -> np.ndarray:
        starts, stops = array.offsets[chosen], array.offsets[chosen + 1]
        room = np.arange(stops[0] - starts[0] if self.lengths is None else self.rows)
        return np.take(array.values, np.minimum(starts[:, None] + room, stops[:, None] - 1), 0)

    @property
    def nobs(self) -> np.ndarray:
        """For each dataset here, before weighting."""
        terms = self.likelihood.terms
        if self.lengths is None or not terms.samples:
            return np.full(len(self.datasets), terms.count)
        per_row = terms.count / terms.shapes[0][0]
        return terms.count + per_row * (self.lengths[self.datasets] - self.rows)


def as_index(datasets: np.ndarray) -> np.ndarray | slice:
    """`datasets`, or a slice if they are consecutive, which indexes without copying."""
    first, last = datasets[0], datasets[-1]
    is_run = last - first + 1 == len(datasets) and (np.diff(datasets) == 1).all()
    return slice(first, last + 1) if is_run else datasets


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
    datasets: Datasets,
    usable: np.ndarray,
    has_mask: bool,
    trace: Callable[[Dataset], Likelihood],
    misfits: dict[int, str] | None = None,
) -> Iterator[Bucket]:
    """The `usable` datasets: padded to a few sizes where that is safe, otherwise by exact shape.

    A dataset whose size the function cannot take raises, or is noted in `misfits` with the reason.
    """
    leaves = jax.tree.leaves(datasets.arguments)
    ragged = [np.diff(leaf.offsets) for leaf in leaves if isinstance(leaf, Ragged)]

    def at_size(rows: int) -> Likelihood:
        return trace(template(datasets, 0, int(rows), has_mask))

    def exact(members: np.ndarray) -> Bucket:
        likelihood = trace(template(datasets, members[0], None, has_mask))
        if any(0 in shape for shape in likelihood.terms.shapes):
            raise InputError("The dataset has too few rows: the function returns no terms for it.")
        return _bucket(datasets, members, likelihood)

    if not ragged:
        yield exact(usable)
        return
    lengths = ragged[0]
    usable = usable[np.argsort(lengths[usable], kind="stable")]
    is_aligned = all(np.array_equal(lengths, other) for other in ragged)
    sizes = _trial_sizes(lengths[usable]) if is_aligned else []
    groups = _split(usable, _size_classes(lengths[usable]))
    rooms = [max(_SMALLEST, 1 << int(lengths[group[-1]] - 1).bit_length()) for group in groups]
    traces = _traces(at_size, [*sizes, *rooms]) if sizes else {}
    is_free = _is_size_free(list(traces.values()), datasets)
    if is_free or (has_mask and _can_be_masked(traces)):
        for members, room in zip(groups, rooms, strict=True):
            likelihood = traces[room] if is_free else replace(traces[room], rows=None)
            yield _bucket(datasets, members, likelihood, room, lengths)
    else:
        _, shapes = np.unique(np.stack(ragged, axis=1)[usable], axis=0, return_inverse=True)
        yield from _each_that_fits(exact, _split(usable, shapes.ravel()), misfits)


def _each_that_fits(
    make: Callable[[np.ndarray], Bucket], groups: list[np.ndarray], misfits: dict[int, str] | None
) -> Iterator[Bucket]:
    failures = 0
    for members in groups:
        try:
            yield make(members)
        except InputError as error:
            failures += 1
            if misfits is None or failures == len(groups):  # then the function is at fault
                raise
            misfits.update(dict.fromkeys(members.tolist(), str(error)))


def _split(datasets: np.ndarray, classes: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(classes, kind="stable")
    return np.split(datasets[order], 1 + np.flatnonzero(np.diff(classes[order])))


def _size_classes(lengths: np.ndarray) -> np.ndarray:
    """A class joins the next one up if the padding that this adds is cheaper than compiling."""
    rooms = _SMALLEST * _GROWTH ** np.arange(20, dtype=np.int64)
    classes = np.searchsorted(rooms, lengths)
    counts, joined = np.bincount(classes), np.arange(classes.max() + 1)
    allowance, upper = max(_FREE_PADDING, lengths.sum() / 4), classes.max()
    for own in np.flatnonzero(counts)[-2::-1]:
        added = counts[own] * (min(rooms[upper], 2 * lengths.max()) - rooms[own])
        if added > allowance:
            upper = own
        else:
            joined[own], allowance = upper, allowance - added
    return joined[classes]


def _trial_sizes(lengths: np.ndarray) -> list[int]:
    """Sizes at which to compare traces. One row is no use: it looks like broadcasting."""
    sizes = np.unique(lengths[lengths > 1])
    if len(sizes) < 2:  # with nothing to compare, each size gets a trace of its own
        return []
    return np.unique(sizes[np.linspace(0, len(sizes) - 1, _MOST_TRACED).astype(int)]).tolist()


def _traces(at_size: Callable[[int], Likelihood], sizes: list[int]) -> dict[int, Likelihood]:
    """None at all if the function fails at some size, as one that needs exact shapes may."""
    try:
        return {size: at_size(size) for size in set(sizes)}
    except InputError:
        return {}


def _inputs(datasets: Datasets, likelihood: Likelihood) -> list[tuple[Any, bool]]:
    """For each of the program's arrays: its values for all datasets, and whether they differ."""
    found = {MASK: (None, True)}
    for name, tree in datasets.arguments.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            found[name + jax.tree_util.keystr(path)] = leaf, name not in datasets.shared
    captured = likelihood.arrays[len(likelihood.labels) :]
    return [*(found[label] for label in likelihood.labels), *((a, False) for a in captured)]


def _is_size_free(traces: list[Likelihood], datasets: Datasets) -> bool:
    """Whether all `traces` have the same row form, so that it holds for any number of rows."""
    keys = set()
    for likelihood in traces:
        inputs = enumerate(_inputs(datasets, likelihood))
        varying = {i for i, (array, _) in inputs if array is None or isinstance(array, Ragged)}
        form = likelihood.rows
        if form is None or likelihood.terms.samples != 1 or split_obstacle(likelihood, varying):
            return False
        before_rows: Any = form.before_rows.key
        keys.add((before_rows[1:], form.row.key))  # without the shapes of its inputs
    return len(keys) == 1


def _can_be_masked(traces: dict[int, Likelihood]) -> bool:
    """Whether each further row adds one term at the end, or else there are only scalars."""
    lags = {tuple(size - s[0] for s in trace.terms.shapes) for size, trace in traces.items()}
    if len(lags) != 1:
        return False
    (lag,) = lags
    return not lag or (len(lag) == 1 and lag[0] >= 0)


def _bucket(
    datasets: Datasets,
    members: np.ndarray,
    likelihood: Likelihood,
    room: int | None = None,
    lengths: np.ndarray | None = None,
) -> Bucket:
    arrays, is_own = tuple(zip(*_inputs(datasets, likelihood), strict=True)) or ((), ())
    weights = datasets.weights
    if datasets.omitted is not None:
        weights = ~datasets.omitted * (1.0 if weights is None else weights)
    rows = room or _traced_rows(likelihood)
    return Bucket(members, likelihood, arrays, is_own, int(rows), lengths, weights)


def _traced_rows(likelihood: Likelihood) -> int:
    if likelihood.rows:
        return likelihood.rows.count
    if (
        MASK in likelihood.labels
        and (mask := likelihood.arrays[likelihood.labels.index(MASK)]).ndim
    ):
        return mask.shape[0]
    return max([1, *(shape[0] for shape in likelihood.terms.shapes)])
