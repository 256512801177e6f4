"""Data, starts and fixed values that JAX may be tracing, so that their values cannot be read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.data import Dataset, Request, Shared, Stream, bind, require_finite
from mlejax.errors import InputError
from mlejax.fitting.options import Options
from mlejax.fitting.prepare import declared_start
from mlejax.parameters.layout import Layout
from mlejax.parameters.specification import Specification, chosen_arguments
from mlejax.parameters.starts import settings
from mlejax.parameters.transforms import Interval
from mlejax.report.results import Results


def is_traced(tree: Any) -> bool:
    return any(
        is_traced(leaf.value) if isinstance(leaf, Shared) else isinstance(leaf, jax.core.Tracer)
        for leaf in jax.tree.leaves(tree)
    )


def bind_traced(data: Any, request: Request) -> Dataset:
    """The data as `fit` would bind it. Each traced array is bound by way of a stand-in."""
    if isinstance(data, Stream):
        raise InputError("`estimate` takes data in memory. Use `fit` for a stream.")
    given = data, dict(request.keywords), request.freq_weights, request.sampling_weights
    if request.missing == "drop" and is_traced(given):
        raise InputError('missing="drop" changes the number of rows, which a traced array cannot.')
    table, keywords, frequency, sampling = map(_stand_ins, given)
    shapes = replace(request, keywords=keywords, freq_weights=frequency, sampling_weights=sampling)
    dataset = bind(table, shapes)
    if request.missing != "keep":
        require_finite(dataset)
    arguments = dict(dataset.arguments)
    for name, bound in dataset.arguments.items():
        if is_traced(value := _source_of(name, dataset, data, request)):
            arguments[name] = _restored(bound, value)
    weights = request.sampling_weights if request.freq_weights is None else request.freq_weights
    weights = data[weights] if isinstance(weights, str) and is_traced(data) else weights
    own: Any = jnp.asarray(weights, float) if is_traced(weights) else dataset.weights
    return replace(dataset, arguments=arguments, weights=own)


def _stand_ins(tree: Any) -> Any:
    def stand_in(leaf: Any) -> Any:
        if isinstance(leaf, Shared):
            return Shared(_stand_ins(leaf.value))
        return np.broadcast_to(np.ones((), leaf.dtype), leaf.shape) if is_traced(leaf) else leaf

    return jax.tree.map(stand_in, tree) if is_traced(tree) else tree


def _source_of(name: str, dataset: Dataset, data: Any, request: Request) -> Any:
    """What the argument `name` was made from, in so far as that may be traced."""
    if name not in dataset.recipes:
        return data if name == dataset.whole else request.keywords[name]
    if not is_traced(data):
        return None
    table, recipe = _unmarked(data), dataset.recipes[name]
    if name in dataset.formulas:
        if is_traced([table[column] for column in dataset.formulas[name].variables]):
            raise InputError(
                f"The formula of {name!r} uses a traced column. Build the matrix with jax.numpy."
            )
        return None
    if isinstance(recipe, str):
        return table[recipe]
    columns = [_unmarked(table[column]) for column in recipe]
    return jnp.column_stack(list(map(jnp.asarray, columns))) if is_traced(columns) else None


def _unmarked(value: Any) -> Any:
    return value.value if isinstance(value, Shared) else value


def _restored(bound: Any, given: Any) -> Any:
    def leaf(stand_in: Any, value: Any) -> Any:
        return jnp.asarray(_unmarked(value)) if is_traced(value) else stand_in

    return jax.tree.map(leaf, bound, _unmarked(given))


def traced_start(
    spec: Specification, dataset: Dataset, options: Options
) -> tuple[Layout, jax.Array, np.ndarray]:
    """The layout, the start, and the coordinates that are held."""

    def call(label: str, function: Callable[..., Any]) -> Any:
        names = chosen_arguments(function, dataset.arguments, f"The start function of {label!r}")
        return function(**{name: dataset.arguments[name] for name in names})

    is_earlier = isinstance(options.start, Results)
    start = {} if is_earlier else settings("start", options.start, call)
    fix = settings("fix", options.fix, call)
    known = options.start if is_earlier else {k: v for k, v in start.items() if not is_traced(v)}
    layout, plain = declared_start(spec, dataset, replace(options, start=known, fix=None), call)
    traced = {label: value for label, value in (start | fix).items() if is_traced(value)}
    places = {label: _coordinates(layout, label) for label in traced}
    # The declared start stands in for a traced fixed value.
    stand_ins = {label: plain.x[0][places[label]] for label in traced.keys() & fix.keys()}
    _, point = declared_start(
        spec, dataset, replace(options, start=known, fix=fix | stand_ins), call
    )
    x = jnp.asarray(point.x[0])
    for label, place in places.items():
        is_set = (label in fix) | ~point.held[place]  # a start never moves what is fixed
        x = x.at[place].set(jnp.where(is_set, _shaped(traced[label], place, label), x[place]))
    return layout, x, point.held


def _coordinates(layout: Layout, label: str) -> np.ndarray:
    """The coordinates of the parameter or element `label`, in its shape."""
    for leaf in layout.leaves.values():
        if isinstance(leaf.transform, Interval):
            own = np.arange(leaf.coordinates.start, leaf.coordinates.stop)
            if label == leaf.label:
                return own.reshape(leaf.start.shape)
            if label in (names := leaf.names()):
                return np.array(own[names.index(label)])
    raise InputError(
        f"The start or fixed value of {label!r} is traced, so it must be a real, positive or "
        "bounded parameter, or an element of one."
    )


def _shaped(value: Any, place: np.ndarray, label: str) -> jax.Array:
    if (array := jnp.asarray(value)).shape not in ((), place.shape):
        raise InputError(
            f"The value of {label!r} has shape {array.shape}, but the parameter has {place.shape}."
        )
    return array
