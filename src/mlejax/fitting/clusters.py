"""From the columns that name clusters and strata to codes for the fitted terms."""

from dataclasses import replace

import numpy as np

from mlejax.arrays import PyTree
from mlejax.data.batch import ManyDatasets
from mlejax.data.column import Column
from mlejax.data.grouping import Grouping, intersected, require_group_labels, wrong_length
from mlejax.data.interface import FILL_IN, OneDataset
from mlejax.data.labels import require_numbers
from mlejax.errors import InputError, row_listing
from mlejax.fitting.cov_options import Cluster, Cov, Survey
from mlejax.fitting.task import Task


def coded(task: Task, cov: Cov) -> Cov:
    """`cov` with each of its clusters as codes. A stream's are coded as its chunks go by."""
    return coded_clusters(task, cov) if isinstance(cov, Cluster) else cov


def coded_clusters(task: Task, cov: Cluster) -> Cluster:
    data = task.data
    if isinstance(cov, Survey):
        if not isinstance(data, OneDataset):
            raise InputError("`survey` needs one dataset in memory: `fit` a table or arrays.")
        cov = _design(data, cov)
    elif isinstance(data, OneDataset):
        cov = replace(cov, groups=tuple(data.grouping([g], "cluster").codes for g in cov.groups))
    elif isinstance(data, ManyDatasets):
        cov = replace(cov, groups=tuple(data.codes(group, "cluster") for group in cov.groups))
    elif not all(isinstance(group, str) for group in cov.groups):
        raise InputError("With a stream, clusters must be names of its columns.")
    if task.integration is None or (terms := task.integration.terms) is None:
        return cov
    why = "the group is one term of the likelihood, which a cluster cannot split"
    groups = tuple(terms.common(codes, "The cluster", why) for codes in cov.groups)
    return replace(cov, groups=groups)


def labels_in(cov: object) -> list[PyTree]:
    """The columns and arrays that `cov` will read."""
    if not isinstance(cov, Cluster):
        return []
    return [*cov.groups, *((cov.strata, cov.population) if isinstance(cov, Survey) else ())]


def _design(data: OneDataset, cov: Survey) -> Survey:
    """With a code for each fitted row's sampling unit, and each unit's stratum and population.

    Dropped rows were sampled too, so their units stay in the design, with totals of zero.
    """
    given = {"stratum": cov.strata, "sampling unit": cov.groups[0], "population": cov.population}
    columns = {k: data.whole_column(own, f"the {k}") for k, own in given.items() if own is not None}
    dataset = data.example
    rows = np.arange(dataset.rows) if dataset.kept is None else dataset.kept
    is_fitted = np.isin(np.arange(max(dataset.length, dataset.rows)), rows)
    if any(len(np.atleast_1d(column.values)) != len(is_fitted) for column in columns.values()):
        columns, is_fitted = {k: data.column(given[k], k) for k in columns}, is_fitted[rows]
    for role, column in columns.items():
        if np.shape(column.values) != is_fitted.shape:
            raise wrong_length(np.size(column.values), len(rows))
        require_group_labels(column.take(is_fitted), role, FILL_IN, rows)
    is_known = np.ones(len(is_fitted), bool)
    for column in columns.values():
        is_known &= ~column.missing_rows()
    columns, is_fitted = {k: c.take(is_known) for k, c in columns.items()}, is_fitted[is_known]
    codes = {role: Grouping.of([column]).codes for role, column in columns.items()}
    strata = codes.get("stratum", 0 * is_fitted)
    units = codes.get("sampling unit", np.arange(len(is_fitted)))
    units = intersected(strata, units)  # strata may use the same labels for their units
    sampled = np.bincount(strata[firsts := np.unique(units, return_index=True)[1]])[strata]
    is_lonely, population = sampled == 1, None
    if "population" in columns:
        sizes = _population(columns["population"], strata, sampled)
        is_lonely, population = is_lonely & (sizes > 1), sizes[firsts]
    if (lonely := rows[is_lonely[is_fitted]]).size:
        raise InputError(
            f"A stratum with a single sampling unit shows no variance ({row_listing(lonely)}). "
            "Merge it with a similar stratum."
        )
    return replace(cov, groups=(units[is_fitted],), strata=strata[firsts], population=population)


def _population(column: Column, strata: np.ndarray, sampled: np.ndarray) -> np.ndarray:
    sizes = np.asarray(require_numbers(column, "`population` counts sampling units.").values, float)
    firsts = np.unique(strata, return_index=True)[1]
    if (sizes != sizes[firsts][strata]).any() or (sizes < sampled).any():
        raise InputError(
            "`population` must be the number of units in each stratum of the population: the "
            "same in all of a stratum's rows, and at least the number that were sampled."
        )
    return sizes
