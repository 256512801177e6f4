"""Data that JAX may be tracing, so that its values cannot be read."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array, PyTree
from mlejax.data.interface import OneDataset
from mlejax.data.reader import Reader
from mlejax.data.records import Dataset, Request
from mlejax.data.single import bind
from mlejax.data.table import Shared, unmarked
from mlejax.data.validity import require_finite
from mlejax.errors import InputError


@dataclass(frozen=True, eq=False)
class TracedDataset(OneDataset):
    """In the `example`, ones stand in for the arrays that are being traced."""

    given: dict[str, PyTree]  # the arguments that hold such arrays
    given_weights: jax.Array | None

    is_traced: ClassVar[bool] = True

    @property
    def arguments(self) -> dict[str, PyTree]:
        own = {name: _restored(self.example.arguments[name], v) for name, v in self.given.items()}
        return self.example.arguments | own

    @property
    def weights(self) -> Array | None:
        return self.example.weights if self.given_weights is None else self.given_weights

    def realistic(self) -> Dataset:
        """With random numbers for the ones, among which a lag or a mean would not show."""
        rng = np.random.default_rng(0)

        def varied(known: Array, own: Array) -> Array:
            if not is_traced(own):
                return known
            is_float = own.dtype.kind == "f"
            return rng.uniform(0.1 * is_float, 0.9 if is_float else 2, own.shape).astype(own.dtype)

        arguments = jax.tree.map(varied, self.example.arguments, self.arguments)
        return replace(self.example, arguments=arguments)


def bind_traced(data: PyTree, request: Request) -> TracedDataset:
    given = data, dict(request.keywords), request.freq_weights, request.sampling_weights
    if request.missing == "drop" and is_traced(given):
        raise InputError('missing="drop" changes the number of rows, which a traced array cannot.')
    table, keywords, frequency, sampling = map(_stand_ins, given)
    shapes = replace(request, keywords=keywords, freq_weights=frequency, sampling_weights=sampling)
    dataset = bind(reader := Reader(table), shapes)
    if request.missing != "keep":
        require_finite(dataset)
    sources = {name: _source_of(name, dataset, data, request) for name in dataset.arguments}
    weights = request.weights
    weights = data[weights] if isinstance(weights, str) and is_traced(data) else weights
    traced = {name: value for name, value in sources.items() if is_traced(value)}
    weights = jnp.asarray(weights, float) if is_traced(weights) else None
    return TracedDataset(reader, request, dataset, traced, weights)


def is_traced(tree: PyTree) -> bool:
    return any(
        is_traced(leaf.value) if isinstance(leaf, Shared) else isinstance(leaf, jax.core.Tracer)
        for leaf in jax.tree.leaves(tree)
    )


def _stand_ins(tree: PyTree) -> PyTree:
    def stand_in(leaf: PyTree) -> PyTree:
        if isinstance(leaf, Shared):
            return Shared(_stand_ins(leaf.value))
        return np.broadcast_to(np.ones((), leaf.dtype), leaf.shape) if is_traced(leaf) else leaf

    return jax.tree.map(stand_in, tree) if is_traced(tree) else tree


def _source_of(name: str, dataset: Dataset, data: PyTree, request: Request) -> PyTree:
    """What the argument `name` was made from, in so far as that may be traced."""
    if name not in dataset.recipes:
        return data if name == dataset.whole else request.keywords[name]
    if not is_traced(data):
        return None
    table, recipe = unmarked(data), dataset.recipes[name]
    if name in dataset.formulas:
        if is_traced([table[column] for column in dataset.formulas[name].variables]):
            raise InputError(
                f"The formula of {name!r} uses a traced column. Build the matrix with jax.numpy."
            )
        return None
    if isinstance(recipe, str):
        return table[recipe]
    columns = [unmarked(table[column]) for column in recipe]
    return jnp.column_stack(list(map(jnp.asarray, columns))) if is_traced(columns) else None


def _restored(bound: PyTree, given: PyTree) -> PyTree:
    def leaf(stand_in: PyTree, value: PyTree) -> PyTree:
        return jnp.asarray(unmarked(value)) if is_traced(value) else stand_in

    return jax.tree.map(leaf, bound, unmarked(given))
