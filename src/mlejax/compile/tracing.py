"""A model's function as a `Likelihood` on some data, traced again only if it may have changed."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import PyTree
from mlejax.compile.cache import remembered
from mlejax.compile.quantities import by_name
from mlejax.data.records import Dataset
from mlejax.errors import InputError
from mlejax.parameters.layout import Layout
from mlejax.parameters.specification import MASK, Function, Specification, chosen_arguments
from mlejax.parameters.trees import map_parameters
from mlejax.trace.capture import capture, data_leaves, is_array
from mlejax.trace.jax_internals import is_x64_enabled
from mlejax.trace.likelihood import Likelihood, analyse
from mlejax.trace.purity import fingerprint


class Trace(NamedTuple):
    likelihood: Likelihood
    dataset: Dataset  # that it was traced on, or only its shapes


@dataclass(frozen=True, eq=False)
class Tracer:
    spec: Specification
    layout: Layout
    penalty: Function | None = None

    def __call__(self, dataset: Dataset) -> Likelihood:
        dataset = with_mask(self.spec, dataset)

        def trace() -> Likelihood:
            function = with_penalty(self.spec.function, self.layout, self.penalty)
            captured = capture(function, self.layout, dataset.arguments, dataset.shared)
            found = analyse(captured, self.penalty is not None)
            no_data: list[PyTree] = [None] * len(found.labels)  # the cache must not keep it
            return found.reading(no_data)

        try:
            key = self._key(dataset)
            found = trace() if key is None else remembered(key, trace)
        except InputError as error:
            if dataset.whole in (None, "data"):
                raise
            hint = f"No column is called {dataset.whole!r}, so that argument got all the data."
            raise InputError(f"{error}\n{hint}") from error
        return found.reading(data_leaves(dataset.arguments))

    def _key(self, dataset: Dataset) -> Hashable | None:
        """All that the trace depends on, or None if that is not known."""
        leaves = self.layout.leaves.items()
        shapes = {k: (leaf.start.shape, type(leaf.transform).__name__) for k, leaf in leaves}
        parameters = map_parameters(lambda label, _: shapes[label], self.layout.declared)
        data = jax.tree.map(
            lambda a: (a.shape, a.dtype.char, a.dtype.itemsize) if is_array(a) else a,
            dataset.arguments,
        )
        known = self.spec.function, self.penalty, parameters, data, sorted(dataset.shared)
        return fingerprint(known) if is_x64_enabled() else None


def supplies_mask(spec: Specification, dataset: Dataset) -> bool:
    """Whether the function takes a `mask` that the user has not given, so that we must."""
    return MASK in spec.data_arguments and MASK not in dataset.arguments


def with_mask(spec: Specification, dataset: Dataset) -> Dataset:
    """With a mask that says that every row is real, if the function needs one."""
    if not supplies_mask(spec, dataset):
        return dataset
    return replace(dataset, arguments=dataset.arguments | {MASK: np.ones(dataset.rows, bool)})


def with_penalty(function: Function, layout: Layout, penalty: Function | None) -> Function:
    """`function` with the penalty's total as one more result."""
    if penalty is None:
        return function
    total = penalty_total(penalty, layout)

    def penalised(**arguments: PyTree) -> tuple[PyTree, ...]:
        found = function(**arguments)
        extra = total(**{name: arguments[name] for name in layout.declared})
        return (*found, extra) if isinstance(found, tuple) else (found, extra)

    return penalised


def penalty_total(penalty: Function, layout: Layout) -> Function:
    chosen_arguments(penalty, layout.declared, "The penalty")
    named = by_name(penalty, layout)
    return lambda **parameters: jnp.sum(named(**parameters))
