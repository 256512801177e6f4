"""From the columns that name clusters to codes for the fitted rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from mlejax.data import Dataset, Request, Shared, Stream, bind_many
from mlejax.data.column import Column
from mlejax.data.gather import Reader
from mlejax.data.labels import require_numbers
from mlejax.errors import InputError, row_listing
from mlejax.fitting.checks import row_count
from mlejax.fitting.cov_options import Cluster, Survey
from mlejax.fitting.options import Options
from mlejax.infer.score_variance import crossed, dense_codes, wrong_length
from mlejax.workflow.results import original_rows

_SURVEY_NEEDS_FIT = "`survey` needs one dataset in memory: use `fit` on a table or on arrays."


def resolved(options: Options, data: Any, dataset: Dataset) -> Options:
    """`options` with each of its clusters as codes 0..G-1, one for each row of `dataset`."""
    if not isinstance(options.cov, Cluster):
        return options
    return replace(options, cov=coded(data, dataset, options.cov))


def coded(data: Any, dataset: Dataset, cov: Cluster) -> Cluster:
    """A stream's clusters stay column names, and are coded as its chunks go by."""
    if isinstance(cov, Survey):
        return _design(data, dataset, cov)
    if isinstance(data, Stream):
        if not all(isinstance(group, str) for group in cov.groups):
            raise InputError("With a stream, clusters must be names of its columns.")
        return cov
    reader = Reader(data)
    return replace(cov, groups=tuple(_codes(reader, group, dataset.kept) for group in cov.groups))


def _codes(reader: Reader, group: Any, kept: np.ndarray | None) -> np.ndarray:
    return dense_codes(np.asarray(_fitted_rows(reader, group, kept).values))


def _fitted_rows(reader: Reader, group: Any, kept: np.ndarray | None) -> Column:
    column = reader.column(group, "the clusters")
    if column.values.ndim != 1 or not len(column.values):
        raise InputError(
            f"Clusters need one label for each row, but {column.name} has shape "
            f"{column.values.shape}. For multi-way clusters write mle.cluster(a, b)."
        )
    if kept is not None and len(column.values) > kept[-1]:
        column = column.take(kept)
    require_present(column, kept)
    return column


def _design(data: Any, dataset: Dataset, cov: Survey) -> Survey:
    """With a code for each row's sampling unit, and each unit's stratum and population."""
    if isinstance(data, Stream):
        raise InputError(_SURVEY_NEEDS_FIT)
    reader, rows = Reader(data), row_count(dataset)

    def read(given: Any) -> Column:
        column = _fitted_rows(reader, given, dataset.kept)
        if len(column.values) != rows:
            raise wrong_length(len(column.values), rows)
        return column

    strata, units = (
        default if given is None else dense_codes(np.asarray(read(given).values))
        for given, default in ((cov.strata, np.zeros(rows, int)), (cov.groups[0], np.arange(rows)))
    )
    units = crossed([strata, units])[-1]  # strata may use the same labels for their units
    sampled = np.bincount(strata[firsts := np.unique(units, return_index=True)[1]])[strata]
    is_lonely, population = sampled == 1, None
    if cov.population is not None:
        sizes = _population(read(cov.population), strata, sampled)
        is_lonely, population = is_lonely & (sizes > 1), sizes[firsts]
    if is_lonely.any():
        where = row_listing(original_rows(np.flatnonzero(is_lonely), dataset.kept))
        raise InputError(
            f"A stratum with a single sampling unit shows no variance ({where}). Merge it with a "
            "similar stratum."
        )
    return replace(cov, groups=(units,), strata=strata[firsts], population=population)


def _population(column: Column, strata: np.ndarray, sampled: np.ndarray) -> np.ndarray:
    require_numbers(column, "`population` counts sampling units.")
    sizes = np.asarray(column.values, float)
    firsts = np.unique(strata, return_index=True)[1]
    if (sizes != sizes[firsts][strata]).any() or (sizes < sampled).any():
        raise InputError(
            "`population` must be the number of units in each stratum of the population: the "
            "same in all of a stratum's rows, and at least the number that were sampled."
        )
    return sizes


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
    if isinstance(cov, Survey):
        raise InputError(_SURVEY_NEEDS_FIT)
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
