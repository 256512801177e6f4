"""The user's function as one term for each observation, given the random effects."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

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

Evaluated = tuple[jax.Array, jax.Array]  # the terms, and what belongs to no term
# Of the natural values, and effects of shape (size, observations).
Evaluate = Callable[[jax.Array, jax.Array], Evaluated]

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
        declared = map_parameters(lambda k, _: real(layout.leaves[k].start), layout.declared)
        return cls(Tracer(spec, lay_out(declared, {}, {})), effects)

    def completed(self, dataset: Dataset, rng: np.random.Generator | None = None) -> Dataset:
        """With the effects as arguments: zeros, or draws from `rng`."""
        shapes = {k: (dataset.rows, *([size] if size else [])) for k, size in self.effects.items()}
        draw = rng.standard_normal if rng else partial(np.broadcast_to, 0.0)
        added = {name: draw(shape) for name, shape in shapes.items()}
        return with_mask(self.tracer.spec, replace(dataset, arguments=dataset.arguments | added))

    def trace(self, dataset: Dataset) -> Trace:
        dataset = self.completed(dataset)
        return Trace(self.tracer(dataset), dataset)

    def arrays(self, likelihood: Likelihood, dataset: Dataset) -> list[jax.Array | None]:
        """Converted once, so that every use in a trace is of the same value. Effects are None."""
        arrays = likelihood.reading(data_leaves(dataset.arguments)).arrays
        labelled = zip_longest(likelihood.labels, arrays)
        return [None if label in self.effects else jnp.asarray(a) for label, a in labelled]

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

        def evaluate(theta: jax.Array, effects: jax.Array) -> Evaluated:
            given = conditional.with_effects(likelihood, arrays, effects)
            terms, _, scalar = whole_parts(likelihood.terms, theta, *given)
            return terms if form is None else terms.reshape(-1, form.count).sum(0), scalar

        return evaluate

    return Observations(reading, trace.dataset.rows, (trace,), traced.terms.has_scalars)


def units_of(conditional: Conditional, dataset: Dataset, units: Grouping) -> Observations:
    """The groups as the observations: the function sees each one's rows, in their order."""
    has_many_sizes = len(np.unique(units.sizes)) > _FEW_SIZES
    if has_many_sizes and (trace := _as_sum_over_rows(conditional, dataset)):
        by_row = rows_of(conditional, trace).reading

        def summed(evaluate: Evaluate, theta: jax.Array, effects: jax.Array) -> Evaluated:
            terms, scalar = evaluate(theta, units.spread(effects))
            return units.total(terms), scalar

        return Observations(lambda *given: partial(summed, by_row(*given)), units.count, (trace,))
    lengths = units.sizes
    if has_many_sizes and supplies_mask(conditional.tracer.spec, dataset):
        lengths = np.minimum(2 ** np.ceil(np.log2(lengths)).astype(int), lengths.max())
    buckets = {int(length): np.flatnonzero(lengths == length) for length in np.unique(lengths)}
    firsts = (dataset.take(units.rows_of(own[:1], length)[0]) for length, own in buckets.items())
    traces = tuple(map(conditional.trace, firsts))
    back = np.argsort(np.concatenate(list(buckets.values())))

    def reading(dataset: Dataset, is_strict: bool) -> Evaluate:
        used = [t._replace(likelihood=t.likelihood.strict()) if is_strict else t for t in traces]
        totals = list(map(partial(_totals, conditional, dataset, units), used, buckets.values()))

        def evaluate(theta: jax.Array, effects: jax.Array) -> Evaluated:
            return lookup(jnp.concatenate([t(theta, effects) for t in totals]), back), jnp.zeros(())

        return evaluate

    return Observations(reading, units.count, traces)


def _as_sum_over_rows(conditional: Conditional, dataset: Dataset) -> Trace | None:
    """The trace on all rows, if that gives the same terms as one on each group's rows."""
    try:
        trace = conditional.trace(dataset)
    except InputError:  # it may well work on one group
        return None
    is_sum = trace.likelihood.has_terms and not why_not_in_pieces(*trace, conditional.tracer)
    return trace if is_sum else None


def _totals(
    conditional: Conditional, dataset: Dataset, units: Grouping, one: Trace, members: np.ndarray
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """The totals of the `members`, whose rows are padded to the length of `one` of them."""
    likelihood, length = one.likelihood, one.dataset.rows
    rows = units.rows_of(members, length)
    stacked = one.dataset.arguments | dataset.map_rows(lambda a: _rearranged(a, rows, 0)).arguments
    if supplies_mask(conditional.tracer.spec, dataset):
        stacked[MASK] = np.arange(length) < units.sizes[members, None]
    arrays = conditional.arrays(likelihood, replace(dataset, arguments=stacked))
    pairs = zip(arrays, likelihood.arrays, strict=True)
    axes = [0 if ours is not None and ours.ndim > its.ndim else None for ours, its in pairs]

    def total(theta: jax.Array, effects: jax.Array, arrays: list[jax.Array | None]) -> jax.Array:
        spread = jnp.broadcast_to(effects[:, None], (len(effects), length))
        given = conditional.with_effects(likelihood, arrays, spread)
        return whole_parts(likelihood.terms, theta, *given).total()

    each = jax.vmap(total, (None, 1, axes))
    return lambda theta, effects: each(theta, lookup(effects, members), arrays)


def _rearranged(array: Array, rows: np.ndarray, axis: int) -> jax.Array:
    """The barrier keeps XLA from looking the rows up again in each loop that reads them."""
    return jax.lax.optimization_barrier(jnp.take(array, rows, axis, mode="clip"))
