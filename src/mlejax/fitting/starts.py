"""The layout and the start, which may come from functions of the data or from an earlier fit."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array, PyTree
from mlejax.compile.tracing import with_mask
from mlejax.data.batch import ManyDatasets
from mlejax.data.column import widened
from mlejax.data.datasets import Datasets
from mlejax.data.interface import Data
from mlejax.data.records import Dataset
from mlejax.data.traced import TracedDataset, is_traced
from mlejax.errors import InputError
from mlejax.fitting.estimates import Estimates
from mlejax.fitting.options import Options
from mlejax.parameters.declarations import Declaration
from mlejax.parameters.layout import Layout, lay_out
from mlejax.parameters.specification import Function, Specification, chosen_arguments
from mlejax.parameters.starts import Start, redeclare, settings, starting_point
from mlejax.parameters.transforms import Interval


def declared_start(spec: Specification, data: Data, options: Options) -> tuple[Layout, Start]:
    dataset = with_mask(spec, data.example)
    if isinstance(data, ManyDatasets):
        call = partial(_start_of_each, data.datasets)
    elif isinstance(data, TracedDataset):
        given = replace(dataset, arguments=dataset.arguments | data.arguments)
        call = partial(_call_on_data, given)
    else:
        call = partial(_call_on_data, dataset)
    earlier = getattr(options.start, "estimates", None)  # of a `Fit` or `Fits`
    start = {} if earlier else settings("start", options.start, call)
    fix = settings("fix", options.fix, call)
    declared, start = redeclare(spec.declared, start)
    layout = lay_out(declared, dataset.arguments, dataset.columns)
    start = _carried_over(earlier, layout, data.count) if earlier else start
    if data.is_traced:
        return layout, _traced_start(layout, start, fix)
    return layout, starting_point(layout, start, fix, data.count)


def _traced_start(layout: Layout, start: dict[str, PyTree], fix: dict[str, PyTree]) -> Start:
    known = {label: value for label, value in start.items() if not is_traced(value)}
    traced = {label: value for label, value in (start | fix).items() if is_traced(value)}
    places = {label: layout.own_coordinates[layout.select(label)] for label in traced}
    # The declared start stands in for a traced fixed value.
    plain = starting_point(layout, known, {}).x[0]
    for label, place in places.items():
        if (place < 0).any():
            raise InputError(
                f"The start or fixed value of {label!r} is traced, so it must be a real, positive "
                "or bounded parameter, or an element of one."
            )
    stand_ins = {label: plain[places[label]] for label in traced.keys() & fix.keys()}
    found = starting_point(layout, known, fix | stand_ins)
    x = jnp.asarray(found.x[0])
    for label, place in places.items():
        is_set = (label in fix) | ~found.held[place]  # a start never moves what is fixed
        x = x.at[place].set(jnp.where(is_set, _shaped(traced[label], place, label), x[place]))
    return replace(found, traced=x)


def _call_on_data(dataset: Dataset, label: str, function: Function) -> PyTree:
    """A start that is a function of the data, which it gets by name as NumPy arrays."""
    names = chosen_arguments(function, dataset.arguments, f"The start function of {label!r}")
    return function(**read_only({name: dataset.arguments[name] for name in names}))


def read_only(arguments: dict[str, PyTree]) -> dict[str, PyTree]:
    return jax.tree.map(_protected, arguments)


def _protected(array: Array) -> Array:
    if is_traced(array):
        return array
    view = np.asarray(array, widened(array.dtype)).view()
    view.flags.writeable = False
    return view


def _carried_over(earlier: Estimates, layout: Layout, datasets: int | None) -> dict[str, PyTree]:
    """The estimates of an `earlier` fit, for the labels that this model shares with it."""
    estimates = earlier.brief
    if len(estimates.values) not in (1, datasets):
        raise InputError("`start` is a batch of other datasets. Pass one of its fits: fits[i].")
    known = dict(zip(earlier.layout.names, estimates.values.T, strict=True))
    values = {}
    for label, leaf in layout.leaves.items():
        names = leaf.names()
        if not (any if isinstance(leaf.transform, Interval) else all)(n in known for n in names):
            continue
        own = np.tile(leaf.start.ravel(), (len(estimates.values), 1))
        for i, name in enumerate(names):
            value = known.get(name, np.nan)
            own[:, i] = np.where(np.isfinite(value), value, own[:, i])
        shaped = own.reshape(-1, *leaf.start.shape)
        values[label] = shaped[0] if len(shaped) == 1 else shaped
    return values


def _start_of_each(datasets: Datasets, label: str, function: Function) -> PyTree:
    """A start that is a function of the data, for every dataset that it can be applied to."""
    values = [
        None if bad else _call_on_data(datasets.one(i), label, function)
        for i, bad in enumerate(datasets.bad)
    ]
    if any(isinstance(value, Declaration) for value in values):
        raise InputError(
            f"In `fit_many` the start function of {label!r} must return values, not a declaration."
        )
    usable = [
        value is not None and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(value))
        for value in values
    ]
    stand_in = values[usable.index(True) if any(usable) else int(np.argmin(datasets.bad))]
    return jax.tree.map(
        lambda *own: np.array(own),
        *(value if ok else stand_in for value, ok in zip(values, usable, strict=True)),
        is_leaf=lambda node: isinstance(node, list),
    )


def _shaped(value: PyTree, place: np.ndarray, label: str) -> jax.Array:
    if (array := jnp.asarray(value)).shape not in ((), place.shape):
        raise InputError(
            f"The value of {label!r} has shape {array.shape}, but the parameter has {place.shape}."
        )
    return array
