"""The user's function as one term for each observation, given the random effects."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array
from mlejax.compile.tracing import Trace, Tracer, supplies_mask, with_mask
from mlejax.data.grouping import Grouping, lookup
from mlejax.data.records import Dataset
from mlejax.errors import InputError
from mlejax.objective.whole import whole_parts
from mlejax.parameters.declarations import real
from mlejax.parameters.layout import Layout, lay_out
from mlejax.parameters.specification import MASK, Specification
from mlejax.parameters.trees import map_parameters
from mlejax.trace.capture import data_leaves
from mlejax.trace.independence import why_not_in_pieces
from mlejax.trace.likelihood import Likelihood

# (natural values, effects of shape (size, observations)) -> (terms, what belongs to no term)
Evaluate = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]

_FEW_SIZES = 2  # of units; with more, it is worth proving that their rows are independent


@dataclass(frozen=True, eq=False)
class Observations:
    """The rows, or with ``unit=`` the groups."""

    # From the data, which may be traced, and whether a stray index is to spoil the terms.
    reading: Callable[[Dataset, bool], Evaluate]
    count: int
    traces: tuple[Trace, ...]  # on all the rows, or on a unit of each size, the largest last
    has_scalars: bool = False


@dataclass(frozen=True, eq=False)
class Conditional:
    """Traces the function in the natural values, with the random effects as data."""

    tracer: Tracer
    effects: Mapping[str, int | None]  # their sizes, in the order in which they are stacked

    @classmethod
    def of(
        cls, spec: Specification, layout: Layout, effects: Mapping[str, int | None]
    ) -> "Conditional":
        declared = map_parameters(
            lambda label, _: real(layout.leaves[label].start), layout.declared
        )
        return cls(Tracer(spec, lay_out(declared, {}, {})), effects)

    def completed(self, dataset: Dataset, rng: np.random.Generator | None = None) -> Dataset:
        """With the effects as arguments: zeros, or draws from `rng`."""
        shapes = {k: (dataset.rows, *([size] if size else [])) for k, size in self.effects.items()}
        added = {
            k: rng.normal(size=s) if rng else np.broadcast_to(0.0, s) for k, s in shapes.items()
        }
        return with_mask(self.tracer.spec, replace(dataset, arguments=dataset.arguments | added))

    def trace(self, dataset: Dataset) -> Trace:
        dataset = self.completed(dataset)
        return Trace(self.tracer(dataset), dataset)

    def arrays(self, likelihood: Likelihood, dataset: Dataset) -> list[jax.Array | None]:
        """Converted once, so that every use in a trace is of the same value. Effects are None."""
        arrays = likelihood.reading(data_leaves(dataset.arguments)).arrays
        labels = [*likelihood.labels, *[""] * len(arrays)]
        return [
            None if k in self.effects else jnp.asarray(a)
            for k, a in zip(labels, arrays, strict=False)
        ]

    def with_effects(
        self, likelihood: Likelihood, arrays: list[jax.Array | None], effects: jax.Array
    ) -> list[jax.Array]:
        """The program's `arrays`, with `effects` of shape (size, rows) in their places."""
        own, first = {}, 0
        for name, size in self.effects.items():
            values = effects[first] if size is None else effects[first : first + size].T
            own[likelihood.labels.index(name)], first = values, first + (size or 1)
        return [own[i] if array is None else array for i, array in enumerate(arrays)]


def rows_of(
    conditional: Conditional, trace: Trace, order: np.ndarray | None = None
) -> Observations:
    """The rows as the observations. If they are proved independent, they may take an `order`."""
    traced, form = trace.likelihood, trace.likelihood.rows

    def reading(dataset: Dataset, is_strict: bool) -> Evaluate:
        likelihood = traced.strict() if is_strict else traced
        arrays = conditional.arrays(likelihood, conditional.completed(dataset))
        for position, axis in form.columns if form and order is not None else ():
            if (array := arrays[position]) is not None:
                arrays[position] = _rearranged(array, np.asarray(order), axis)

        def evaluate(theta: jax.Array, effects: jax.Array) -> tuple[jax.Array, jax.Array]:
            given = conditional.with_effects(likelihood, arrays, effects)
            terms, _, scalar = whole_parts(likelihood.terms, theta, *given)
            return terms if form is None else terms.reshape(-1, form.count).sum(0), scalar

        return evaluate

    return Observations(reading, trace.dataset.rows, (trace,), traced.terms.has_scalars)


def units_of(conditional: Conditional, dataset: Dataset, units: Grouping) -> Observations:
    """The groups as the observations: the function sees each one's rows, in their order."""
    has_many_sizes = len(np.unique(units.sizes)) > _FEW_SIZES
    if has_many_sizes and (trace := _as_sum_over_rows(conditional, dataset)):
        rows = rows_of(conditional, trace)

        def summed(
            evaluate: Evaluate, theta: jax.Array, effects: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            terms, scalar = evaluate(theta, units.spread(effects))
            return units.total(terms), scalar

        return Observations(
            lambda *given: partial(summed, rows.reading(*given)), units.count, (trace,)
        )
    lengths = units.sizes
    if has_many_sizes and supplies_mask(conditional.tracer.spec, dataset):
        lengths = np.minimum(2 ** np.ceil(np.log2(lengths)).astype(int), lengths.max())
    buckets = [(np.flatnonzero(lengths == length), int(length)) for length in np.unique(lengths)]
    traces = [conditional.trace(dataset.take(units.rows_of(own[:1], n)[0])) for own, n in buckets]
    back = np.argsort(np.concatenate([members for members, _ in buckets]))

    def reading(dataset: Dataset, is_strict: bool) -> Evaluate:
        totals = [
            _totals(conditional, trace, is_strict, dataset, units, members)
            for trace, (members, _) in zip(traces, buckets, strict=True)
        ]
        return lambda *given: (
            lookup(jnp.concatenate([t(*given) for t in totals]), back),
            jnp.zeros(()),
        )

    return Observations(reading, units.count, tuple(traces))


def _as_sum_over_rows(conditional: Conditional, dataset: Dataset) -> Trace | None:
    """The trace on all rows, if that gives the same terms as one on each group's rows."""
    try:
        trace = conditional.trace(dataset)
    except InputError:  # it may well work on one group
        return None
    is_sum = trace.likelihood.has_terms and not why_not_in_pieces(*trace, conditional.tracer)
    return trace if is_sum else None


def _totals(
    conditional: Conditional,
    one: Trace,
    is_strict: bool,
    dataset: Dataset,
    units: Grouping,
    members: np.ndarray,
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """The totals of the `members`, whose rows are padded to the length of `one` of them."""
    likelihood, length = one.likelihood.strict() if is_strict else one.likelihood, one.dataset.rows
    rows = units.rows_of(members, length)
    stacked = one.dataset.arguments | dataset.map_rows(lambda a: _rearranged(a, rows, 0)).arguments
    if supplies_mask(conditional.tracer.spec, dataset):
        stacked[MASK] = np.arange(length) < units.sizes[members, None]
    arrays = conditional.arrays(likelihood, replace(dataset, arguments=stacked))
    axes = [
        0 if a is not None and a.ndim > b.ndim else None
        for a, b in zip(arrays, likelihood.arrays, strict=True)
    ]

    def total(theta: jax.Array, effects: jax.Array, arrays: list[jax.Array | None]) -> jax.Array:
        spread = jnp.broadcast_to(effects[:, None], (len(effects), length))
        given = conditional.with_effects(likelihood, arrays, spread)
        return whole_parts(likelihood.terms, theta, *given).total()

    return lambda theta, effects: jax.vmap(partial(total, theta), (1, axes))(
        lookup(effects, members), arrays
    )


def _rearranged(array: Array, rows: np.ndarray, axis: int) -> jax.Array:
    """The barrier keeps the compiler from looking the rows up again in each loop that reads them."""
    return jax.lax.optimization_barrier(jnp.take(array, rows, axis, mode="clip"))
