"""Binding many datasets: stacked arrays, lists of arrays, or a long table with groups."""

from dataclasses import replace

import jax
import numpy as np

from mlejax.arrays import PyTree
from mlejax.data.column import Column, in_order
from mlejax.data.datasets import Datasets, Groups, holders
from mlejax.data.formula import require_formulas_within_groups
from mlejax.data.gather import Inputs, gather
from mlejax.data.grouping import Grouping, require_group_labels
from mlejax.data.reader import Reader
from mlejax.data.records import Dataset, Ragged, Request
from mlejax.data.single import ALL_DROPPED, FILL_OR_DROP, cannot_line_up, encode
from mlejax.data.table import Shared
from mlejax.data.validity import weight_faults
from mlejax.errors import InputError, listing

_MARK_SHARED = "Mark data that is common to all datasets with mle.shared."


def bind_many(reader: Reader, by: PyTree, request: Request) -> Datasets:
    """The function's data for every dataset. Faults of single datasets are flagged, not raised."""
    reader.require_rows()
    inputs, groups = _split(reader, by, request)
    count = _count(inputs) if groups is None else len(groups.keys)
    inputs = _with_dataset_axis(inputs, count, _weights_are_shared(reader.data, request))
    kept = omitted = None
    if request.missing == "drop":
        inputs, kept, omitted = _drop_missing(inputs)
    dataset = encode(inputs)
    if groups is not None:
        require_formulas_within_groups(dataset.formulas, "`by`")
    bad = _bad(inputs, dataset, count)
    arguments, with_nulls = dataset.arguments, {}
    if request.missing != "keep":
        repaired = _ignoring_nulls(inputs, dataset, bad)
        arguments, with_nulls = arguments | repaired, {name: arguments[name] for name in repaired}
    arguments, with_nulls, weights = jax.tree.map(
        lambda leaf: _stacked(leaf, omitted), (arguments, with_nulls, dataset.weights)
    )
    arguments = {name: arguments[name] for name in dataset.arguments}
    stacked = replace(dataset, arguments=arguments, weights=weights, kept=None)
    keys = np.arange(count) if groups is None else groups.keys
    dropped = kept is not None or (groups is not None and int(groups.offsets[-1]) < groups.rows)
    return Datasets(keys, stacked, bad, groups, dropped, omitted, kept, with_nulls)


def _weights_are_shared(data: PyTree, request: Request) -> bool:
    return isinstance(data if isinstance(request.weights, str) else request.weights, Shared)


def _split(reader: Reader, by: PyTree, request: Request) -> tuple[Inputs, Groups | None]:
    """The inputs, with bare numbers counted as shared and any long table sorted into groups."""
    inputs = gather(reader, request)
    trees = inputs.arguments.items()
    numbers = {k for k, tree in trees if not any(c.values.ndim for c in jax.tree.leaves(tree))}
    inputs = replace(inputs, shared=inputs.shared | numbers)
    if by is None:
        designs = [inputs.arguments[name] for name in inputs.formulas.keys() - inputs.shared]
        is_frame = reader.table is not None and reader.table.length is not None
        is_flat = is_frame and not any(map(_has_rows, inputs.columns()))
        if is_flat or not all(map(_has_rows, jax.tree.leaves(designs))):
            raise InputError(
                'Say which rows of the table form a dataset, with by="column". If the table '
                "describes the rows of every dataset alike, pass mle.shared(table)."
            )
        return inputs, None
    groups = _group_rows(reader, by, request.missing == "drop")
    common = inputs.weights if _weights_are_shared(reader.data, request) else None

    def grouped(column: Column) -> Column:
        if column is common or not column.values.ndim:
            return column
        if len(column.values) != groups.rows:
            raise InputError(
                f"`by` has {groups.rows:,} rows, but {column.name} has {len(column.values):,}. "
                + _MARK_SHARED
            )
        column = column if groups.order is None else column.take(groups.order)
        return replace(column, offsets=groups.offsets)

    return replace(inputs.map(grouped), kept=groups.order), groups


def _group_rows(reader: Reader, by: PyTree, drop: bool) -> Groups:
    """Rows keep their order in each group."""
    columns = [reader.column(key, "`by`") for key in (by if reader.lists_columns(by) else [by])]
    rows, kept = np.size(columns[0].values), None
    if len({column.values.shape for column in columns}) > 1:
        raise InputError("The columns in `by` need one label for each row, but differ in length.")
    if drop and (gaps := np.any([column.missing_rows() for column in columns], axis=0)).any():
        if gaps.all():
            raise InputError(f"The group is missing in every row of {columns[0].name}.")
        kept = np.flatnonzero(~gaps)
        columns = [column.take(kept) for column in columns]
    for column in columns:
        require_group_labels(column, "group", FILL_OR_DROP, kept)
    grouping = Grouping.of([c.recoded(in_order(c.levels, c.name)) for c in columns])
    order = kept if grouping.is_sorted else grouping.order if kept is None else kept[grouping.order]
    return Groups(grouping.keys, order, np.r_[0, np.cumsum(grouping.sizes)], rows)


def _has_rows(column: Column) -> bool:
    return column.offsets is not None or column.values.ndim > 1


def _offsets(column: Column) -> np.ndarray:
    count, rows = (*column.values.shape, 0)[:2]
    return np.arange(count + 1) * rows if column.offsets is None else column.offsets


def _count(inputs: Inputs) -> int:
    columns = [c for c in replace(inputs, weights=None).columns() if c.values.ndim]
    if not columns and inputs.weights is not None and _has_rows(inputs.weights):
        columns = [inputs.weights]
    counts = {c.name: len(c.values) if c.offsets is None else len(c.offsets) - 1 for c in columns}
    if len(set(counts.values())) > 1:
        found = listing([f"{name} has {count:,}" for name, count in counts.items()])
        raise InputError(f"The numbers of datasets disagree: {found}. {_MARK_SHARED}")
    if not any(counts.values()):
        raise InputError(
            "There are no datasets. Give arrays with a leading dataset axis, lists of arrays, or "
            'a table with by="column".'
        )
    return max(counts.values())


def _with_dataset_axis(inputs: Inputs, count: int, common_weights: bool) -> Inputs:
    def repeated(column: Column) -> Column:
        values = np.broadcast_to(column.filled(), (count, *column.values.shape))
        return replace(column, values=values, nulls=None)

    if (weights := inputs.weights) is not None:
        weights = repeated(weights) if common_weights else weights
        axes = 2 if weights.offsets is None else 1
        if weights.values.ndim != axes or len(_offsets(weights)) != count + 1:
            raise InputError(
                f"Weights need one value per row of each of the {count:,} datasets, but have shape "
                f"{weights.values.shape}. {_MARK_SHARED}"
            )
    return replace(inputs, weights=weights).map(lambda c: c if c.values.ndim else repeated(c))


def _drop_missing(inputs: Inputs) -> tuple[Inputs, Ragged | None, np.ndarray | None]:
    """The complete rows, their positions, and the others if shared data pins them in place."""
    columns = [column for column in inputs.columns() if _has_rows(column)]
    if not any(column.missing_rows().any() for column in columns):
        return inputs, None, None
    offsets = _offsets(columns[0])
    if not all(np.array_equal(_offsets(column), offsets) for column in columns):
        raise cannot_line_up([f"{c.name} has {_offsets(c)[-1]:,} in all" for c in columns])

    def long(column: Column) -> Column:
        shape = (int(offsets[-1]), *column.values.shape[2:])
        return column.reshape(shape) if column.offsets is None else column

    gaps = np.any([long(column).missing_rows() for column in columns], axis=0)
    if gaps.all():
        raise InputError(ALL_DROPPED)
    rows, sizes = np.flatnonzero(~gaps), np.diff(offsets)
    shorter = np.searchsorted(rows, offsets)
    inputs = inputs.map(
        lambda c: replace(long(c).take(rows), offsets=shorter) if _has_rows(c) else c
    )
    common = jax.tree.leaves([inputs.arguments[name] for name in inputs.shared])
    pinned = np.ptp(sizes) == 0 and any(c.values.shape[:1] == (sizes[0],) for c in common)
    return (
        replace(inputs, kept=rows if inputs.kept is None else inputs.kept[rows]),
        Ragged(rows - np.repeat(offsets[:-1], np.diff(shorter)), shorter),
        gaps.reshape(len(sizes), -1) if pinned else None,
    )


def _bad(inputs: Inputs, dataset: Dataset, count: int) -> np.ndarray:
    """Datasets with no rows, or with weights that cannot be used."""
    columns = list(filter(_has_rows, inputs.columns()))
    bad = np.full(count, bool(columns))
    for column in columns:
        bad &= (column.values.shape[1] if column.offsets is None else np.diff(column.offsets)) == 0
    if inputs.weights is not None:
        weights = Ragged(np.ravel(inputs.weights.filled()), _offsets(inputs.weights))
        for faulty, _, _ in weight_faults(weights.values, dataset.weight_kind):
            bad[holders(weights, np.flatnonzero(faulty))] = True
        bad |= np.diff(np.searchsorted(np.flatnonzero(weights.values), weights.offsets)) == 0
    return bad


def _ignoring_nulls(inputs: Inputs, dataset: Dataset, bad: np.ndarray) -> dict[str, PyTree]:
    """Arguments whose type a null would change for every dataset, in their proper type.

    The datasets that hold those nulls are added to `bad`.
    """

    def repaired(column: Column) -> Column:
        if column.nulls is None or column.values.dtype.kind == "f":
            return column
        bad[holders(column, np.flatnonzero(column.missing_rows()))] = True
        return replace(column, nulls=None)

    affected = {
        name: jax.tree.map(repaired, tree)
        for name, tree in inputs.arguments.items()
        if name not in inputs.shared and name not in inputs.formulas
        if any(c.nulls is not None and c.nulls.any() for c in jax.tree.leaves(tree))
    }
    return encode(replace(inputs, arguments=affected), dataset).arguments


def _stacked(leaf: PyTree, omitted: np.ndarray | None) -> PyTree:
    """A ragged leaf as a stacked array, if its datasets are, or must stay, equally long."""
    if not isinstance(leaf, Ragged):
        return leaf
    if omitted is not None:
        # An omitted row repeats a valid row of its own dataset, so the function stays finite.
        position = np.cumsum(~omitted).reshape(omitted.shape) - 1
        return leaf.values[np.maximum(position, leaf.offsets[:-1, None]).clip(max=position.max())]
    sizes = np.diff(leaf.offsets)
    if np.ptp(sizes):
        return leaf
    return leaf.values.reshape(len(sizes), sizes[0], *leaf.values.shape[1:])
