"""From the columns that name clusters to codes for the fitted rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from mlejax.data import Dataset
from mlejax.data.gather import Reader
from mlejax.errors import InputError, row_listing
from mlejax.infer.sandwiches import Cluster
from mlejax.workflow.checks import row_count
from mlejax.workflow.options import Options


def resolved(options: Options, data: Any, dataset: Dataset) -> Options:
    """`options` with each of its clusters as codes 0..G-1, one for each row of `dataset`."""
    if not isinstance(options.cov, Cluster):
        return options
    return replace(options, cov=coded(data, dataset, options.cov))


def coded(data: Any, dataset: Dataset, cov: Cluster) -> Cluster:
    reader = Reader(data)
    groups = [g for group in cov.groups for g in _listed(reader, group)]
    names = cov.names if len(groups) == len(cov.groups) else tuple(map(str, groups))
    return replace(cov, groups=tuple(_codes(reader, g, dataset) for g in groups), names=names)


def _listed(reader: Reader, group: Any) -> list[Any]:
    is_names = reader.table is not None and reader.lists_columns(group)
    return list(group) if is_names and set(group) <= set(reader.table.names) else [group]  # type: ignore[union-attr]


def _codes(reader: Reader, group: Any, dataset: Dataset) -> np.ndarray:
    column, kept = reader.column(group, "the clusters"), dataset.kept
    if column.values.ndim != 1:
        raise InputError(
            f"Clusters need one label for each row, but {column.name} has shape "
            f"{column.values.shape}. For multi-way clusters write mle.cluster(a, b)."
        )
    if kept is not None and len(column.values) > max(kept[-1], row_count(dataset)):
        column = column.take(kept)
    if (gaps := np.flatnonzero(column.missing_rows())).size:
        rows = row_listing(gaps if kept is None else kept[gaps])
        raise InputError(
            f"The cluster is missing in {column.name} ({rows}). Fill it in, or remove those rows."
        )
    return dense_codes(np.asarray(column.values))


def dense_codes(labels: np.ndarray) -> np.ndarray:
    """The rank of each label among the distinct ones."""
    if labels.dtype.kind in "iu" and int(labels.max()) - int(labels.min()) < 4 * len(labels):
        shifted = labels.astype(np.int64, copy=False) - int(labels.min())
        is_used = np.bincount(shifted) > 0  # much faster than sorting
        return shifted if is_used.all() else (np.cumsum(is_used) - 1)[shifted]
    return np.unique(labels, return_inverse=True)[1]
