"""Sorting datasets of unequal size into a few shapes, so that a few kernels serve them all."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from mlejax.arrays import Array
from mlejax.compile.tracing import supplies_mask
from mlejax.data.datasets import Datasets, all_values
from mlejax.data.records import Dataset, Ragged, labelled
from mlejax.errors import InputError
from mlejax.fitting.batches.compiled import as_index, filled
from mlejax.objective.lanes import Lanes
from mlejax.parameters.specification import MASK, Specification
from mlejax.trace.independence import Retrace, size_free_key, split_obstacle
from mlejax.trace.likelihood import Likelihood

Stacked = Array | Ragged  # the values of all datasets

_SMALLEST, _GROWTH = 16, 4  # rows in the first bucket, and the ratio of each to the one before
_FREE_PADDING = 2**18  # rows
_MOST_TRACED = 8  # sizes at which the function is checked for being the same


@dataclass(frozen=True, eq=False)
class Bucket:
    """Datasets that share a trace. Shorter ones are padded with their last row at weight zero."""

    datasets: np.ndarray  # in order of size
    likelihood: Likelihood
    shapes: Dataset  # at which that was traced
    # The program's inputs for all datasets: shared, stacked, `Ragged`, or None for the mask.
    arrays: tuple[Stacked | None, ...]
    is_own: tuple[bool, ...]
    rows: int
    lengths: np.ndarray | None  # of all datasets, if any here are padded
    weights: Stacked | None

    def supply(self, datasets: np.ndarray, lanes: int) -> Lanes:
        """The inputs for `datasets`, with the last one repeated to fill the `lanes`."""
        chosen = filled(datasets, lanes)
        stacked = as_index(chosen)

        def own(array: Stacked) -> Array:
            return self._cut(array, chosen) if isinstance(array, Ragged) else array[stacked]

        weights, used = None if self.weights is None else own(self.weights), self.rows
        is_real = np.broadcast_to(True, (lanes, self.rows))
        if self.lengths is not None:
            is_real, used = np.arange(used) < self.lengths[chosen, None], self.lengths[chosen].max()
            weights = is_real * (1.0 if weights is None else weights)
        arrays = (
            is_real if array is None else own(array) if is_own else all_values(array)
            for array, is_own in zip(self.arrays, self.is_own, strict=True)
        )
        return Lanes(tuple(arrays), weights, np.int64(used))

    def _cut(self, array: Ragged, chosen: np.ndarray) -> np.ndarray:
        starts, stops = array.offsets[chosen], array.offsets[chosen + 1]
        room = np.arange(stops[0] - starts[0] if self.lengths is None else self.rows)
        return np.take(array.values, np.minimum(starts[:, None] + room, stops[:, None] - 1), 0)

    @property
    def nobs(self) -> np.ndarray | float:
        """For each dataset here, before weighting."""
        terms = self.likelihood.terms
        if self.lengths is None or not terms.samples:
            return terms.count
        per_row = terms.count / terms.shapes[0][0]
        return terms.count + per_row * (self.lengths[self.datasets] - self.rows)


def _template(datasets: Datasets, i: int, rows: int | None = None) -> Dataset:
    """The shapes of dataset `i`, or of one with this many `rows`."""

    def shaped(leaf: Stacked) -> jax.ShapeDtypeStruct:
        if not isinstance(leaf, Ragged):
            return jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype)
        shape = rows or len(leaf[i]), *leaf.values.shape[1:]
        return jax.ShapeDtypeStruct(shape, leaf.values.dtype)

    stacked = datasets.stacked
    own = jax.tree.map(shaped, stacked.unshared)
    return replace(stacked, arguments=stacked.arguments | own, weights=None)


def sort_into_buckets(
    datasets: Datasets, spec: Specification, trace: Retrace
) -> tuple[tuple[Bucket, ...], dict[int, str]]:
    """The usable datasets: padded to a few sizes where that is safe, otherwise by exact shape.

    Also the datasets whose size the function cannot take, each with the reason.
    """
    usable, ragged = np.flatnonzero(~datasets.bad), datasets.lengths
    if not ragged:
        return _by_exact_shape(datasets, [usable], trace)
    lengths = ragged[0]
    usable = usable[np.argsort(lengths[usable], kind="stable")]
    is_aligned = all(np.array_equal(lengths, other) for other in ragged)
    sizes = _trial_sizes(lengths[usable]) if is_aligned else []
    groups = _split(usable, _size_classes(lengths[usable]))
    rooms = [max(_SMALLEST, 1 << int(lengths[group[-1]] - 1).bit_length()) for group in groups]
    try:
        traces = {n: trace(_template(datasets, 0, n)) for n in {*sizes, *rooms} if sizes}
    except InputError:  # as a function that needs exact shapes may
        traces = {}
    is_free = _is_size_free(list(traces.values()), datasets)
    if not is_free and not (supplies_mask(spec, datasets.stacked) and _can_be_masked(traces)):
        _, shapes = np.unique(np.stack(ragged, axis=1)[usable], axis=0, return_inverse=True)
        return _by_exact_shape(datasets, _split(usable, shapes.ravel()), trace)
    traces = traces if is_free else {room: replace(traces[room], rows=None) for room in rooms}
    pairs = zip(groups, rooms, strict=True)
    return tuple(_bucket(datasets, own, traces[room], room) for own, room in pairs), {}


def _by_exact_shape(
    datasets: Datasets, groups: list[np.ndarray], trace: Retrace
) -> tuple[tuple[Bucket, ...], dict[int, str]]:
    buckets, misfits = list[Bucket](), dict[int, str]()
    for members in groups:
        try:
            likelihood = trace(_template(datasets, members[0]))
            if any(0 in shape for shape in likelihood.terms.shapes):
                raise InputError(
                    "The dataset has too few rows: the function returns no terms for it."
                )
            buckets.append(_bucket(datasets, members, likelihood))
        except InputError as error:
            if members is groups[-1] and not buckets:  # then the function is at fault
                raise
            misfits |= dict.fromkeys(members.tolist(), str(error))
    return tuple(buckets), misfits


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


def _inputs(datasets: Datasets, likelihood: Likelihood) -> list[tuple[Stacked | None, bool]]:
    """For each of the program's arrays: its values for all datasets, and whether they differ."""
    given, own = labelled(datasets.stacked.arguments), labelled(datasets.stacked.unshared)
    found = {MASK: (None, True)} | {label: (a, label in own) for label, a in given.items()}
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
        keys.add(size_free_key(form))
    return len(keys) == 1


def _can_be_masked(traces: dict[int, Likelihood]) -> bool:
    """Whether each further row adds one term at the end, or else there are only scalars."""
    lags = {tuple(size - s[0] for s in trace.terms.shapes) for size, trace in traces.items()}
    if len(lags) != 1:
        return False
    (lag,) = lags
    return not lag or (len(lag) == 1 and lag[0] >= 0)


def _bucket(
    datasets: Datasets, members: np.ndarray, likelihood: Likelihood, room: int | None = None
) -> Bucket:
    """With `room`, the members are padded to that many rows."""
    arrays, is_own = tuple(zip(*_inputs(datasets, likelihood), strict=True)) or ((), ())
    weights, shapes = datasets.stacked.weights, _template(datasets, members[0], room)
    if datasets.omitted is not None:
        weights = ~datasets.omitted * (1.0 if weights is None else weights)
    rows, lengths = (room, datasets.lengths[0]) if room else (_traced_rows(likelihood), None)
    return Bucket(members, likelihood, shapes, arrays, is_own, int(rows), lengths, weights)


def _traced_rows(likelihood: Likelihood) -> int:
    if likelihood.rows:
        return likelihood.rows.count
    labels = likelihood.labels
    if MASK in labels and (mask := likelihood.arrays[labels.index(MASK)]).ndim:
        return mask.shape[0]
    return max([1, *(shape[0] for shape in likelihood.terms.shapes)])
