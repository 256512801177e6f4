"""From the columns that name clusters to codes for the fitted rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from mlejax.data import Dataset, Request, Shared, Stream, bind_many
from mlejax.data.column import Column
from mlejax.data.gather import Reader
from mlejax.errors import InputError, row_listing
from mlejax.infer.meats import dense_codes
from mlejax.infer.sandwiches import Cluster
from mlejax.workflow.options import Options


def resolved(options: Options, data: Any, dataset: Dataset) -> Options:
    """`options` with each of its clusters as codes 0..G-1, one for each row of `dataset`."""
    if not isinstance(options.cov, Cluster):
        return options
    return replace(options, cov=coded(data, dataset, options.cov))


def coded(data: Any, dataset: Dataset, cov: Cluster) -> Cluster:
    """A stream's clusters stay column names, and are coded as its chunks go by."""
    if isinstance(data, Stream):
        if not all(isinstance(group, str) for group in cov.groups):
            raise InputError("With a stream, clusters must be names of its columns.")
        return cov
    reader = Reader(data)
    return replace(cov, groups=tuple(_codes(reader, group, dataset.kept) for group in cov.groups))


def _codes(reader: Reader, group: Any, kept: np.ndarray | None) -> np.ndarray:
    column = reader.column(group, "the clusters")
    if column.values.ndim != 1 or not len(column.values):
        raise InputError(
            f"Clusters need one label for each row, but {column.name} has shape "
            f"{column.values.shape}. For multi-way clusters write mle.cluster(a, b)."
        )
    if kept is not None and len(column.values) > kept[-1]:
        column = column.take(kept)
    require_present(column, kept)
    return dense_codes(np.asarray(column.values))


def require_present(column: Column, positions: np.ndarray | None = None) -> None:
    if (gaps := np.flatnonzero(column.missing_rows())).size:
        rows = row_listing(gaps if positions is None else positions[gaps])
        raise InputError(
            f"The cluster is missing in {column.name} ({rows}). Fill it in, or remove those rows."
        )


def coded_for_many(data: Any, by: Any, request: Request, cov: Cluster) -> Cluster:
    """Each group as something that gives a dataset's labels when indexed by its position.

    The labels are bound beside the function's data, so that they are sorted and dropped alike.
    """
    reader, extra = Reader(data, stacked=by is None), dict[str, Any]()
    for number, group in enumerate(cov.groups):
        is_shared = isinstance(data if isinstance(group, str) else group, Shared)
        require_present(column := reader.column(group, "the clusters", is_shared))
        codes = Column(column.name, dense_codes(np.asarray(column.values)), offsets=column.offsets)
        extra[f"(cluster {number})"] = Shared(codes) if is_shared else codes
    datasets = bind_many(data, by, request.with_arguments(extra))

    def by_dataset(name: str) -> Any:
        own = datasets.arguments[name]
        is_common = name in datasets.shared
        return np.broadcast_to(own, (len(datasets.keys), *own.shape)) if is_common else own

    return replace(cov, groups=tuple(map(by_dataset, extra)))
