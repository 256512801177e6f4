"""Binding data together with the columns that group its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlejax.data import Dataset, Request, Stream, bind, require_finite
from mlejax.data.grouping import Grouping
from mlejax.errors import InputError, row_listing
from mlejax.fitting.checks import row_count
from mlejax.fitting.cov_options import Cluster
from mlejax.fitting.options import Options, split_keywords
from mlejax.parameters.specification import Specification
from mlejax.workflow.clusters import dense_codes
from mlejax.workflow.results import original_rows

UNIT = "unit="  # no argument can have this name


@dataclass(frozen=True, eq=False)
class GroupedData:
    dataset: Dataset  # the function's own data
    request: Request  # for that data
    groupings: dict[str, Grouping]  # of the rows: by random effect, and for `UNIT`
    keys: dict[str, np.ndarray]  # the groups' labels, likewise


def bind_grouped(
    spec: Specification, data: Any, keywords: Mapping[str, Any], earlier: Request | None
) -> tuple[GroupedData, Options]:
    """Grouping columns are bound as if they were arguments, so they lose the same rows."""
    if isinstance(data, Stream):
        raise InputError(
            "Random effects, `unit` and `reml` need all the rows at once, which a stream does "
            "not give. Read the columns that the model uses into a table."
        )
    wanted = {name: effect.by for name, effect in spec.random.items()}
    wanted |= {} if keywords.get("unit") is None else {UNIT: keywords["unit"]}
    parts = {name: _key_columns(by) for name, by in wanted.items()}
    named = {c for columns in parts.values() for c in columns if isinstance(c, str)}
    only_keys = named - spec.data_arguments.keys() - {"unit"}
    options, request = split_keywords(spec, {k: keywords[k] for k in keywords.keys() - only_keys})
    given = {k: keywords[k] for k in named & keywords.keys()}
    extra = {
        _argument(name, i): given.get(column, column) if isinstance(column, str) else column
        for name, columns in parts.items()
        for i, column in enumerate(columns)
    }
    request = request.on_rows_of(earlier)
    both = bind(data, request.with_arguments(extra))
    dataset = replace(
        both,
        arguments={k: v for k, v in both.arguments.items() if k not in extra},
        recipes={k: v for k, v in both.recipes.items() if k not in extra},
    )
    if options.missing != "keep":
        require_finite(dataset)
    groupings, keys = {}, {}
    for name, columns in parts.items():
        own = [_argument(name, i) for i in range(len(columns))]
        groupings[name], keys[name] = _grouped(both, own, name)
    return GroupedData(dataset, request, groupings, keys), options


def _key_columns(by: Any) -> list[Any]:
    """A list of distinct strings names columns; anything else is one column or its values."""
    is_names = isinstance(by, list | tuple) and all(isinstance(item, str) for item in by)
    return list(by) if is_names and 0 < len(set(by)) == len(by) else [by]


def _argument(name: str, position: int) -> str:
    return f"groups of {name}" + (f" ({position + 1})" if position else "")


def _grouped(dataset: Dataset, arguments: list[str], name: str) -> tuple[Grouping, np.ndarray]:
    rows = row_count(dataset)
    codes = np.zeros(rows, np.int64)
    columns = [np.asarray(dataset.arguments[argument]) for argument in arguments]
    for column in columns:
        if column.shape != (rows,):
            raise InputError(
                f"The groups of `{name}` need one label for each of the {rows:,} rows, but have "
                f"shape {column.shape}."
            )
        if (gaps := np.flatnonzero(column != column)).size:
            where = row_listing(original_rows(gaps, dataset.kept))
            raise InputError(
                f"The group of `{name}` is missing ({where}). Fill it in, or pass "
                'missing="drop" to leave those rows out.'
            )
        minor = dense_codes(column)
        codes = dense_codes(codes * (minor.max() + 1) + minor)
    grouping = Grouping(codes, int(codes.max()) + 1)
    labels = []
    for argument, column in zip(arguments, columns, strict=True):
        stored, levels = column[grouping.order[grouping.starts]], dataset.levels.get(argument)
        labels.append(stored if levels is None else np.array(levels)[stored])
    if len(labels) == 1:
        return grouping, labels[0]
    return grouping, np.fromiter(zip(*(own.tolist() for own in labels), strict=True), object)


def by_group(grouping: Grouping, values: np.ndarray, what: str, why: str) -> np.ndarray:
    if (found := grouping.common(values)) is None:
        raise InputError(f"{what} must be the same in all the rows of a group, because {why}.")
    return found


def split_weights(
    bound: GroupedData, finest: Grouping | None, terms: Grouping | None
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The weights of the observations inside the integral, or else of the terms outside it.

    `finest` groups the observations by the largest random factor, and `terms` the rows by term.
    """
    weights, units = bound.dataset.weights, bound.groupings.get(UNIT)
    if weights is None:
        return None, None
    if len(weights) != (rows := row_count(bound.dataset)):
        raise InputError(f"There are {len(weights):,} weights for {rows:,} rows.")
    # A repeated unit is a new one, so it cannot share an effect that is the unit's own.
    repeats_groups = units and (not finest or finest.count == units.count)
    if terms and (bound.dataset.weight_kind == "sampling" or repeats_groups):
        return None, by_group(terms, weights, "The weight", "it is the weight of the group")
    if repeats_groups and finest:
        raise InputError(
            "`freq_weights` cannot repeat units that have random effects of their own when there "
            "are other factors or `reml`. Repeat their rows under new labels."
        )
    if units:
        weights = by_group(units, weights, "The weight", "it is the weight of the unit")
    return weights, None


def clusters_by_group(grouping: Grouping | None, cov: Any) -> Any:
    """`cov` with any clusters of rows as clusters of groups."""
    if grouping is None or not isinstance(cov, Cluster):
        return cov
    why = "the group is one term of the likelihood, which a cluster cannot split"
    groups = tuple(by_group(grouping, codes, "The cluster", why) for codes in cov.groups)
    return replace(cov, groups=groups)
