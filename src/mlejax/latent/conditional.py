"""The user's function as one term for each observation, given the random effects."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.data import Dataset
from mlejax.data.grouping import Grouping, lookup
from mlejax.errors import InputError
from mlejax.fitting import checks
from mlejax.fitting.options import Options
from mlejax.fitting.prepare import supplies_mask, traced
from mlejax.objective.choose import refuse_stray_indices
from mlejax.objective.whole import whole_parts
from mlejax.parameters.declarations import real
from mlejax.parameters.layout import Layout, lay_out
from mlejax.parameters.specification import MASK, Specification
from mlejax.parameters.trees import map_parameters
from mlejax.trace.capture import data_leaves
from mlejax.trace.likelihood import Likelihood

# (natural values, effects of shape (size, observations)) -> (terms, what belongs to no term)
Evaluate = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
_FEW_SIZES = 2  # of units; with more, it is worth proving that their rows are independent


@dataclass(frozen=True, eq=False)
class Observations:
    """The rows, or with ``unit=`` the groups."""

    evaluate: Evaluate
    count: int
    likelihood: Likelihood  # one trace of the function, in the natural values
    has_scalars: bool = False


@dataclass(frozen=True, eq=False)
class Tracer:
    """Traces the function on some rows, with the random effects as data."""

    spec: Specification
    layout: Layout
    options: Options
    effects: Mapping[str, int | None]  # their sizes, in the order in which they are stacked
    start: np.ndarray  # natural values
    _checks: list[Callable[[], None]] = field(default_factory=list)  # one for each trace

    def completed(self, dataset: Dataset) -> Dataset:
        rows = checks.row_count(dataset)
        added: dict[str, Any] = {
            name: np.broadcast_to(0.0, (rows,) if size is None else (rows, size))
            for name, size in self.effects.items()
        }
        if supplies_mask(self.spec, dataset.arguments):
            added[MASK] = np.ones(rows, bool)
        return replace(dataset, arguments=dataset.arguments | added)

    def trace(self, dataset: Dataset) -> Likelihood:
        leaves = self.layout.leaves
        declared = map_parameters(lambda label, _: real(leaves[label].start), self.layout.declared)
        retrace = partial(traced, self.spec, lay_out(declared, {}, {}), dataset, self.options)
        likelihood = retrace()
        self._checks.append(partial(checks.require_same_function, likelihood, retrace))
        return likelihood

    def require_same_function(self) -> None:
        self._checks[0]()

    def with_effects(self, likelihood: Likelihood, arrays: Any, effects: jax.Array) -> list[Any]:
        """The program's `arrays`, with `effects` of shape (size, rows) in their places."""
        arrays, first = list(arrays), 0
        for name, size in self.effects.items():
            own = effects[first] if size is None else effects[first : first + size].T
            arrays[likelihood.labels.index(name)], first = own, first + (size or 1)
        return arrays


def rows_of(tracer: Tracer, dataset: Dataset, order: np.ndarray | None = None) -> Observations:
    """The rows as the observations. With random effects they may be taken in another `order`."""
    dataset = tracer.completed(dataset)
    likelihood = tracer.trace(dataset)
    if tracer.effects:
        _require_own_effects(likelihood, tracer.effects, checks.row_count(dataset))
    elif dataset.kept is not None or dataset.weights is not None:
        use = "freq_weights" if dataset.kept is None else 'missing="drop"'
        checks.require_independent_rows(likelihood, dataset, tracer.trace, tracer.start, use)
    refuse_stray_indices(likelihood, dataset, tracer.options, tracer.start)
    arrays = list(likelihood.arrays)
    if order is not None and likelihood.rows is not None:
        for position, axis in likelihood.rows.columns:
            arrays[position] = arrays[position].take(order, axis)
    arrays = _placed(arrays)

    def evaluate(theta: jax.Array, effects: jax.Array) -> tuple[jax.Array, jax.Array]:
        given = tracer.with_effects(likelihood, arrays, effects)
        terms, _, scalar = whole_parts(likelihood.terms, theta, *given)
        if likelihood.rows is not None:
            terms = terms.reshape(-1, likelihood.rows.count).sum(0)
        return terms, scalar

    return Observations(
        evaluate, checks.row_count(dataset), likelihood, likelihood.terms.has_scalars
    )


def _require_own_effects(likelihood: Likelihood, names: Mapping[str, Any], rows: int) -> None:
    advice = (
        "Each row's term may depend only on that row and its own random effects. If rows "
        "depend on others of their group, pass that grouping as `unit=`."
    )
    if (form := likelihood.rows) is None:
        raise InputError(
            f"Random effects need independent rows, but {likelihood.obstacle}. {advice}"
        )
    for name in names:
        if (likelihood.labels.index(name), 0) not in form.columns or form.count != rows:
            raise InputError(
                f"The function does not use the random effect {name!r} row by row. It arrives "
                f"with one entry for each row, so it needs no indexing. {advice}"
            )


def units_of(tracer: Tracer, dataset: Dataset, units: Grouping) -> Observations:
    """The groups as the observations: the function sees each one's rows, in their order."""
    has_many_sizes = len(np.unique(units.sizes)) > _FEW_SIZES
    if has_many_sizes and _is_sum_over_rows(tracer, dataset):
        rows = rows_of(tracer, dataset)

        def summed(theta: jax.Array, effects: jax.Array) -> tuple[jax.Array, jax.Array]:
            terms, scalar = rows.evaluate(theta, units.spread(effects))
            return units.total(terms), scalar

        return Observations(summed, units.count, rows.likelihood)
    lengths = units.sizes
    if has_many_sizes and supplies_mask(tracer.spec, dataset.arguments):
        lengths = np.minimum(2 ** np.ceil(np.log2(lengths)).astype(int), lengths.max())
    members = {length: np.flatnonzero(lengths == length) for length in np.unique(lengths)}
    buckets = [_bucket(tracer, dataset, units, *bucket) for bucket in members.items()]
    back = np.argsort(np.concatenate(list(members.values())))

    def evaluate(theta: jax.Array, effects: jax.Array) -> tuple[jax.Array, jax.Array]:
        terms = jnp.concatenate([totals(theta, effects) for totals, _ in buckets])
        return lookup(terms, back), jnp.zeros(())

    return Observations(evaluate, units.count, buckets[-1][1])


def _is_sum_over_rows(tracer: Tracer, dataset: Dataset) -> bool:
    """Whether the function gives the same terms on all rows at once as on each group's."""
    dataset = tracer.completed(dataset)
    try:
        likelihood = tracer.trace(dataset)
    except InputError:  # it may well work on one group
        return False
    if likelihood.terms.has_scalars or checks.why_not_splittable(likelihood, dataset, tracer.trace):
        return False
    # Data that is read whole, as in x[0], would come from another group.
    assert likelihood.rows is not None
    before_rows, rows = likelihood.rows.before_rows, checks.row_count(dataset)
    read = before_rows.upstream(before_rows.outputs).intersection(before_rows.inputs[1:])
    return not any(before_rows.types[slot].shape[:1] == (rows,) for slot in read)


def _bucket(
    tracer: Tracer, dataset: Dataset, units: Grouping, length: int, members: np.ndarray
) -> tuple[Callable[[jax.Array, jax.Array], jax.Array], Likelihood]:
    """The totals of the `members`, whose rows are padded with their last to `length`."""
    sizes = units.sizes[members, None]
    rows = units.order[units.starts[members, None] + np.minimum(np.arange(length), sizes - 1)]
    one = tracer.completed(_taken(dataset, rows[0], len(units.codes)))
    stacked = one.arguments | _taken(dataset, rows, len(units.codes)).arguments
    if supplies_mask(tracer.spec, dataset.arguments):
        stacked[MASK] = np.arange(length) < sizes
    likelihood = tracer.trace(one)
    arrays = _placed([*data_leaves(stacked), *likelihood.arrays[len(likelihood.labels) :]])
    axes = [0 if a.ndim > b.ndim else None for a, b in zip(arrays, likelihood.arrays, strict=True)]

    def total(theta: jax.Array, effects: jax.Array, arrays: list[jax.Array]) -> jax.Array:
        spread = jnp.broadcast_to(effects[:, None], (len(effects), length))
        given = tracer.with_effects(likelihood, arrays, spread)
        return whole_parts(likelihood.terms, theta, *given).total()

    def totals(theta: jax.Array, effects: jax.Array) -> jax.Array:
        each = jax.vmap(partial(total, theta), (1, axes))
        return each(lookup(effects, members), arrays)

    return totals, likelihood


def _placed(arrays: list[Any]) -> list[jax.Array]:
    """Converted once, so that every use in a trace is of the same constant."""
    return jax.device_put(arrays)


def _taken(dataset: Dataset, rows: np.ndarray, count: int) -> Dataset:
    def some(leaf: Any) -> Any:
        return leaf[rows] if leaf.shape[:1] == (count,) else leaf

    own = {k: v for k, v in dataset.arguments.items() if k not in dataset.shared}
    return replace(dataset, arguments=dataset.arguments | jax.tree.map(some, own))
