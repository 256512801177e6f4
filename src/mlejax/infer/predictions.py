"""The data for a function of the parameters: the fitted rows, or new ones encoded like them."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array, PyTree
from mlejax.compile.quantities import by_name, wanted_data
from mlejax.data.batch import OneOfMany
from mlejax.data.codes import codings_for, recoded
from mlejax.data.grouping import Grouping
from mlejax.data.interface import OneDataset
from mlejax.data.reader import Reader
from mlejax.data.records import Dataset, Request, labelled
from mlejax.data.single import bind
from mlejax.data.sources import Stream
from mlejax.data.streamed import StreamedData
from mlejax.errors import InputError, listing, suggestion
from mlejax.fitting.options import Keywords, group_keys
from mlejax.fitting.task import Task
from mlejax.latent.integration import UNIT
from mlejax.parameters.layout import Layout
from mlejax.parameters.specification import MASK, Function
from mlejax.trace.capture import capture
from mlejax.trace.rows import NoProof, prove_rows
from mlejax.trace.terms import Terms
from mlejax.trace.usage import usages


class Prediction(NamedTuple):
    function: Function  # of all the parameters and of the `dataset`'s arguments
    dataset: Dataset
    reader: Reader | None  # of the new table, if there is one
    units: Grouping | None  # that the user's function sees one at a time


def prediction(task: Task, fn: Function, data: PyTree, keywords: Keywords) -> Prediction:
    """The data of `fn` comes from `keywords`, then from new `data`, or else from the fit."""
    if isinstance(data, Stream):
        raise InputError("Predictions need a table in memory. Pass the stream's rows in parts.")
    layout, fitted, wanted = task.layout, task.data.example, wanted_data(fn, task.layout)
    needs_mask = MASK in wanted and MASK not in {**fitted.arguments, **keywords}
    wanted = {name: required for name, required in wanted.items() if name != MASK or not needs_mask}
    if data is None and isinstance(task.data, StreamedData) and wanted.keys() - keywords.keys():
        raise InputError("The fit was made on a stream, so pass a table of the rows to use.")
    if data is None and task.holds_some_rows and wanted.keys() - keywords.keys() - fitted.shared:
        raise InputError(
            "The fitted rows are spread over processes, and an average would cover only this "
            "one's. Pass a table of the rows to use."
        )
    reused = fitted.arguments.keys() if data is None else fitted.shared - fitted.recipes.keys()
    old = {name: fitted.arguments[name] for name in (wanted.keys() & reused) - keywords.keys()}
    rest = {name: required for name, required in wanted.items() if name not in old}
    reader = None if data is None else Reader(data)
    if reader is None:
        new = _beside_fitted(task, rest, keywords, bool(old.keys() - fitted.shared))
    else:
        new = bind(reader, Request(rest, keywords, "keep"), fitted)
    arguments = old | new.arguments
    levels = {k: own for k, own in (fitted.levels | new.levels).items() if k in labelled(arguments)}
    shared = fitted.shared & old.keys() | new.shared
    dataset = replace(new, arguments=arguments, shared=shared, levels=levels)
    if needs_mask:
        dataset = replace(dataset, arguments=arguments | {MASK: np.ones(dataset.rows, bool)})
    function, units = by_name(fn, layout), task.integration.units if task.integration else None
    if units is None or _is_rowwise(function, layout, dataset):
        units = None
    else:
        units = _units_of(task, units, reader, dataset.rows)
        function = _by_unit(function, dataset, units)
    if dataset.levels:  # the fit's codes hold, unless this function computes with their numbers
        uses = usages(capture(function, layout, dataset.arguments, dataset.shared), dataset.levels)
        codings = codings_for(dataset, uses).items()
        changes = {k: own for k, own in codings if own is None or k not in fitted.levels}
        dataset = recoded(dataset, changes)
    return Prediction(function, dataset, reader, units)


def _beside_fitted(
    task: Task, wanted: dict[str, bool], keywords: Keywords, has_rows: bool
) -> Dataset:
    """Keywords, and other columns of the fitted table for the rows that were fitted."""
    data, reader = task.data, Reader(None)
    names_columns = any(isinstance(v, str) or reader.lists_columns(v) for v in keywords.values())
    is_needed = wanted and (has_rows or names_columns or wanted.keys() - keywords.keys())
    if is_needed and isinstance(data, OneDataset) and not isinstance(data, OneOfMany):
        reader = data.reader.again(keywords.values())
    names = reader.table.names if reader.table else {}
    for name in wanted.keys() - keywords.keys() - names.keys():
        if wanted[name]:
            known = [*task.layout.declared, *data.example.arguments]
            raise InputError(
                f"The function takes {name!r}, but arguments are passed by name, from "
                f"{listing(known)}.{suggestion(name, known)} Or give {name}=... as a keyword."
            )
    columns = {name: name for name in wanted if name in names}
    request = Request(wanted, {**columns, **keywords}, "keep")
    found = bind(reader if names else Reader(None), request, data.example)
    if not names or (kept := data.example.kept) is None:
        return found
    shorter = {n: jax.tree.map(lambda a: a[kept], found.arguments[n]) for n in found.recipes}
    return replace(found, arguments=found.arguments | shorter)


def _is_rowwise(function: Function, layout: Layout, dataset: Dataset) -> bool:
    """Whether the function is proved to give the same on all rows as on each unit's."""
    if not dataset.rows:
        return True
    try:
        traced = capture(function, layout, dataset.arguments, dataset.shared)
        terms = Terms(traced.program, 1, dataset.rows)
        form = prove_rows(terms) if terms.shapes[0][:1] == (dataset.rows,) else None
    except (InputError, NoProof):
        return False
    whole = [traced.labels[i] for i in form.tables if i < len(traced.labels)] if form else []
    return form is not None and dataset.with_rows.keys().isdisjoint(whole)


def _units_of(task: Task, fitted: Grouping, reader: Reader | None, rows: int) -> Grouping:
    """Arrays that are given by themselves stand for the fitted rows, or for those of one unit."""
    if reader is None and rows == len(fitted.codes):
        return fitted
    if reader is None and rows <= fitted.sizes.max():
        return Grouping(np.zeros(rows, int), 1)
    keys = group_keys(task.spec, task.keywords)[UNIT]
    names = reader.table.names if reader and reader.table else {}
    if reader is None or not all(isinstance(key, str) and key in names for key in keys):
        raise InputError(
            "The fit has `unit`, so the function sees one unit at a time, but the new data does "
            "not say which rows form one. Pass a table, with `unit` naming a column of both."
        )
    return OneDataset(reader, task.data.request, Dataset({})).grouping(keys, "unit")


def _by_unit(function: Function, dataset: Dataset, units: Grouping) -> Function:
    """Results for each row go back to the rows' places. Others are stacked, unit after unit."""
    if len(units.codes) != dataset.rows:
        raise InputError(f"`unit` has {len(units.codes):,} rows, but the data {dataset.rows:,}.")
    sizes = np.unique(units.sizes).tolist()
    members = [np.flatnonzero(units.sizes == size) for size in sizes]
    rows = list(map(units.rows_of, members, sizes))

    def on_all_units(**given: PyTree) -> jax.Array:
        whole = replace(dataset, arguments={name: given[name] for name in dataset.arguments})

        def on_one(own: Array) -> jax.Array:
            return function(**given | whole.map_rows(lambda a: jnp.take(a, own, 0)).arguments)

        results = [jax.vmap(on_one)(own) for own in rows]
        is_by_row = [result.shape[1:2] for result in results] == [(size,) for size in sizes]
        if is_by_row:
            results = [result.reshape(-1, *result.shape[2:]) for result in results]
        if len({result.shape[1:] for result in results}) > 1:
            raise InputError(
                "With `unit`, the function must give a value for each row, or one shape for all."
            )
        order = np.concatenate([own.ravel() for own in (rows if is_by_row else members)])
        return jnp.concatenate(results)[np.argsort(order)]

    return on_all_units
