"""Refusing, before any solving, what would otherwise give a wrong answer.

Every entry point comes through `check_before`, and inference asks `require` for its own `Use`.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlejax.arrays import PyTree
from mlejax.compile.tracing import with_mask
from mlejax.data.batch import ManyDatasets
from mlejax.data.formula import mixing_calls, require_formulas_within_groups
from mlejax.data.grouping import Grouping
from mlejax.data.interface import OneDataset
from mlejax.data.sources import Stream
from mlejax.data.streamed import StreamedData
from mlejax.errors import InputError, listing
from mlejax.fitting.options import Keywords, Options, bears_on_data, group_keys
from mlejax.fitting.task import Task
from mlejax.latent.integration import UNIT
from mlejax.objective.trials import order_matters, rows_stay_apart
from mlejax.parameters.specification import MASK, Specification
from mlejax.trace.independence import at_another_size, counts_rows, why_not_in_pieces
from mlejax.trace.mistakes import Mean
from mlejax.trace.terms import mean_refusal

MOST_DENSE_PARAMETERS = 10_000
_ALWAYS_DENSE = 200  # with no more parameters, even cov=None is checked with the Hessian
_DENSE_COPIES = 14  # of the Hessian that solving and certifying hold at once
_FOR_ESTIMATE = ("start", "fix", "freq_weights", "sampling_weights", "missing", "max_iter", "tol")
_DROP = 'missing="drop"'


class Use(NamedTuple):
    """Something that is done with the rows, and what it needs of the function."""

    name: str
    weighs_terms: bool = True  # so each row needs a term of its own
    moves_rows: bool = False  # leaves some out or repeats them, so none may depend on another
    changes_count: bool = False  # the function sees another number of rows than there are


def require_supported(
    spec: Specification, keywords: Keywords, options: Options, method: str, data: PyTree
) -> None:
    """Refuse the combinations of options that `method` cannot serve."""
    integrates, is_stream = bool(spec.random) or options.integrates, isinstance(data, Stream)
    if integrates and method != "fit":
        raise InputError(
            f"`{method}` does not take random effects, `unit`, `quadrature` or `reml`. "
            "Call `fit` on each dataset."
        )
    if is_stream and method != "fit":
        raise InputError(f"`{method}` takes data in memory. Streams are for `fit`.")
    if integrates and is_stream:
        raise InputError(
            "Random effects, `unit` and `reml` need all the rows at once, which a stream does "
            "not give. Read the columns that the model uses into a table."
        )
    if options.batch_size is not None and (integrates or method == "fit_many"):
        raise InputError("`batch_size` is for `fit`, without random effects, `unit` or `reml`.")
    others = (name for name in keywords if not bears_on_data(name) and name not in _FOR_ESTIMATE)
    for name in others if method == "estimate" else ():
        raise InputError(
            f"`estimate` takes the options {listing(_FOR_ESTIMATE)}, not {name!r}. Use `fit`."
        )


def check_before(task: Task) -> None:
    _refuse_mean(task)
    if needs_hessian(task):
        refuse_dense_hessian(task.start.x.shape[1])
    if task.options.penalty == "jeffreys":
        _require_jeffreys_possible(task)
    if isinstance(task.data, StreamedData) or task.holds_some_rows:
        _require_splittable(task)
    if task.integration and task.integration.units:
        _require_whole_units(task)
    elif task.spec.random:
        _require_own_effects(task)
    elif any(b.lengths is not None and b.likelihood.terms.samples > 1 for b in task.buckets):
        raise InputError(f"A function that takes `{MASK}` must return a single vector of terms.")
    for use in _uses(task):
        require(task, use)
    _require_weights_fit(task)
    if task.data.has_dropped:
        require_formulas_within_groups(task.data.example.formulas, _DROP)


def _uses(task: Task) -> Iterator[Use]:
    options, data, integration = task.options, task.data, task.integration
    on_rows = not (integration and integration.units)  # a unit is repeated or dropped from whole
    if options.freq_weights is not None:
        yield Use("freq_weights", not integration, on_rows, on_rows)
    if options.sampling_weights is not None:
        yield Use("sampling_weights")
    if options.batch_size is not None:
        yield Use("batch_size")
    if options.solver == "bhhh":
        yield Use('solver="bhhh"')
    if options.cov not in ("observed", None):
        yield Use(f"cov={options.cov!r}" if isinstance(options.cov, str) else "This kind of `cov`")
    if data.has_dropped and on_rows:
        stay = isinstance(data, ManyDatasets) and data.datasets.omitted is not None  # at weight 0
        yield Use(_DROP, weighs_terms=stay, moves_rows=True, changes_count=stay)


def require(task: Task, use: Use) -> None:
    if use.weighs_terms:
        _require_terms(task, use.name)
    if use.moves_rows and any(trace.likelihood.rows is None for trace in task.traces):
        _require_rows_apart(task, use.name, task.likelihood.obstacle)
    if use.changes_count and counts_rows(*task.traces[-1], task.tracer):
        raise InputError(
            f"With {use.name} the rows that the function sees are not the observations, but its "
            "terms depend on their number, as with len(y). Pass that number as data."
        )


def _require_terms(task: Task, use: str) -> None:
    if integration := task.integration:
        if integration.terms is None:
            raise InputError(
                f"{use} needs one term for each group, but with nested or crossed effects or with "
                "`reml` the likelihood does not split into groups."
            )
        if not integration.observations.has_scalars:
            return
    if not all(trace.likelihood.has_terms for trace in task.traces):
        raise InputError(
            f"{use} needs the log-likelihood as one term for each row, but part of it is a scalar "
            "that belongs to no row. Return the terms without summing them, and pass any "
            "constraint term as `penalty`."
        )


def _require_rows_apart(task: Task, use: str, obstacle: str) -> None:
    """Where the trace gave no proof, try whether terms stay the same among other rows."""
    dataset = with_mask(task.spec, task.data.realistic())
    if task.integration:
        dataset = task.integration.conditional.completed(dataset, np.random.default_rng(0))
    if not rows_stay_apart(dataset, task.tracer, _trial_point(task)):
        raise InputError(
            f"{use} needs rows that are independent, but here {obstacle}, so leaving out or "
            "repeating a row would change the terms of others. Prepare the rows yourself, or "
            "compute what mixes them (lags, means) beforehand and pass it as data."
        )


def _trial_point(task: Task) -> np.ndarray:
    """The start, as the traces take it."""
    return task.layout.natural(task.start.x[0]) if task.integration else task.start.x[0]


def _require_declared_independent(task: Task, use: str, obstacle: str, advice: str = "") -> None:
    """A trial sees only some of the rows, so where every result rests on it the user must agree."""
    if not task.options.independent_rows:
        raise InputError(
            f"{use} needs independent rows, but {obstacle}. {advice}If each term does depend on "
            "its own row alone, pass independent_rows=True."
        )
    _require_rows_apart(task, use, obstacle)


def _require_splittable(task: Task) -> None:
    obstacle = why_not_in_pieces(*task.traces[-1], task.tracer)
    if not task.holds_some_rows:
        if obstacle:
            _require_declared_independent(task, "A stream", obstacle)
            _require_terms(task, "A stream")
        return
    formulas = task.data.example.formulas.values()
    if mixing := [call for own in formulas for call in mixing_calls(own)]:
        obstacle = obstacle or f"a formula calls {listing(mixing)}, which may depend on other rows"
    if obstacle:
        raise InputError(
            f"Rows that are spread over processes must be independent, but {obstacle}. Pass global "
            "arrays from jax.make_array_from_process_local_data, which any function can use."
        )


def _require_own_effects(task: Task) -> None:
    likelihood = task.likelihood
    advice = (
        "Each row's term may depend only on that row and its own random effects. If rows "
        "depend on others of their group, pass that grouping as `unit=`. "
    )
    if (form := likelihood.rows) is None:
        _require_declared_independent(task, "A random effect", likelihood.obstacle, advice)
        return
    for name in task.spec.random:
        is_by_row = (likelihood.labels.index(name), 0) in form.columns
        if not is_by_row or form.count != task.data.example.rows:
            raise InputError(
                f"The function does not use the random effect {name!r} row by row. It arrives "
                f"with one entry for each row, so it needs no indexing. {advice.strip()}"
            )


def _require_whole_units(task: Task) -> None:
    """A unit may lose rows, as a choice set may, unless that makes neighbours of others."""
    data = task.data
    assert isinstance(data, OneDataset)
    require_formulas_within_groups(data.example.formulas, "`unit`")
    if (kept := data.example.kept) is None or task.likelihood.rows is not None:
        return
    keys = group_keys(task.spec, task.keywords)[UNIT]
    units = Grouping.of([data.whole_column(key, "the units") for key in keys])
    is_kept = np.isin(units.order, kept)
    codes, places = units.codes[units.order][is_kept], np.flatnonzero(is_kept)
    has_gaps = ((np.diff(places) > 1) & (np.diff(codes) == 0)).any()
    if has_gaps and order_matters(task.traces[-1].dataset, task.tracer, _trial_point(task)):
        raise InputError(
            f"{_DROP} would make neighbours of the rows on either side of a gap, and the function "
            'depends on the order of the rows in a unit. Pass missing="keep" and handle NaN in the '
            "function, or compute the lags beforehand and pass them as data."
        )


def _require_weights_fit(task: Task) -> None:
    dataset, integration = task.data.example, task.integration
    if dataset.weights is None or (integration and integration.units):
        return
    likelihood = task.tracer(dataset) if task.buckets else task.likelihood  # a bucket may be padded
    rows = [shape[0] for shape in likelihood.terms.shapes]
    if rows != [len(dataset.weights)] and not (integration and likelihood.rows):
        found = " and ".join(f"{count:,}" for count in rows) or "no"
        raise InputError(
            f"There are {len(dataset.weights):,} {dataset.weight_kind} weights, but the function "
            f"returns terms for {found} rows. Give one weight for each row of a single sample."
        )


def _refuse_mean(task: Task) -> None:
    likelihood, dataset = task.traces[-1]
    if likelihood.mean == Mean.PERHAPS:  # a constant may equal the number of rows by chance
        other = at_another_size(dataset, task.tracer)
        if other is None or other.mean == Mean.NO:
            return
    if likelihood.mean != Mean.NO:
        refusal = mean_refusal(dataset.rows or int(likelihood.terms.count))
        is_stream = isinstance(task.data, StreamedData)
        raise InputError(f"{refusal}{' On a stream it would count one chunk.' * is_stream}")


def _require_jeffreys_possible(task: Task) -> None:
    if isinstance(task.data, StreamedData) or task.spans_processes:
        raise InputError('penalty="jeffreys" needs all the rows in the memory of one process.')
    if task.integration and (task.integration.factors or len(task.integration.coefficients)):
        raise InputError('penalty="jeffreys" cannot be combined with random effects or `reml`.')


def require_same_function(task: Task) -> None:
    """Refuse to trace a function again for an old fit, if it is no longer the one fitted."""
    fitted, dataset = task.traces[-1]
    # Some traces, such as those with a callback, never equal each other, and so show nothing.
    now = task.tracer(dataset)
    if not now.computes_as(fitted) and now.computes_as(task.tracer(dataset)):
        raise InputError(
            "The model's function no longer computes what was fitted: a global, a closure or a "
            "helper that it reads has changed. Restore that, or call `fit` for the changed model."
        )


def needs_hessian(task: Task) -> bool:
    options, is_small = task.options, task.start.x.shape[1] <= _ALWAYS_DENSE
    is_batch = task.count is not None
    return is_batch or is_small or options.cov is not None or options.solver in ("newton", "bhhh")


def refuse_dense_hessian(size: int) -> None:
    needed = _DENSE_COPIES * 8 * size**2
    has_sysconf = hasattr(os, "sysconf")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if has_sysconf else np.inf
    if size > MOST_DENSE_PARAMETERS or needed > memory:
        raise InputError(
            f"A dense Hessian for {size:,} parameters would need about {needed / 1e9:,.0f} GB of "
            f"memory; the limit is {MOST_DENSE_PARAMETERS:,} parameters, or fewer if memory is "
            'short. Pass solver="lbfgs", cov=None to get estimates without standard errors.'
        )
