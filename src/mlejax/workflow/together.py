"""Solving many datasets side by side, bucket by bucket."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import numpy as np

from mlejax.data import Dataset, Datasets, Ragged, unusable, why_bad
from mlejax.errors import InputError
from mlejax.fitting import checks
from mlejax.fitting.batches.buckets import Bucket, sort_into_buckets, template
from mlejax.fitting.batches.compiled import LaneObjective
from mlejax.fitting.batches.solving import compiled_rules, solve_datasets
from mlejax.fitting.batches.tally import Tally
from mlejax.fitting.log import Progress
from mlejax.fitting.options import Options
from mlejax.fitting.prepare import (
    Resumed,
    call_on_data,
    context_for,
    declared_start,
    supplies_mask,
    traced,
)
from mlejax.objective.devices import default_devices
from mlejax.objective.lanes import LaneForm
from mlejax.objective.threads import in_parallel, serial_blas
from mlejax.parameters.declarations import Declaration
from mlejax.parameters.specification import MASK, Specification
from mlejax.solve.lockstep import Rules
from mlejax.solve.problem import Batch
from mlejax.workflow.penalties import lane_form, unpenalised


@dataclass(frozen=True, eq=False)
class Solved:
    resumed: Resumed
    tally: Tally
    buckets: list[Bucket]
    parts: tuple[Batch, ...]  # one for each bucket
    why_rejected: Callable[[int], str]
    require_same_function: Callable[[], None]

    @cached_property
    def value_of_coordinate(self) -> np.ndarray:
        """Each dataset's bucket."""
        homes = np.zeros(len(self.tally.value), np.int32)
        for number, bucket in enumerate(self.buckets):
            homes[bucket.datasets] = number
        return homes


def solve_together(spec: Specification, datasets: Datasets, options: Options) -> Solved:
    count, has_mask = len(datasets.keys), supplies_mask(spec, datasets.arguments)
    if not (usable := np.flatnonzero(~datasets.bad)).size:
        raise InputError(
            f"No dataset can be fitted. The first, {datasets.keys[0]}: {why_bad(datasets, 0)}"
        )
    shapes = template(datasets, usable[0])
    layout, start = declared_start(spec, shapes, options, partial(_start_of_each, datasets), count)
    checks.refuse_dense_hessian(start.x.shape[1])
    flagged = cache(lambda: unusable(datasets) & (options.missing != "keep"))
    tally = Tally(layout, count, lambda chosen: flagged()[chosen])
    tally.reject(np.flatnonzero(datasets.bad))
    retrace = partial(traced, spec, layout, options=replace(options, missing="keep"))
    reasons: dict[int, str] = {}
    buckets = list(sort_into_buckets(datasets, usable, has_mask, retrace, reasons))
    for bucket in buckets:
        _check(bucket, datasets, options, retrace, start.x[0])
    rules = compiled_rules(layout, start.held, options)
    objectives = [lane_objective(bucket, options, start.held, rules) for bucket in buckets]
    parts = tuple(
        Batch.within(layout.box, objective, start.held, bucket.datasets)
        for objective, bucket in zip(objectives, buckets, strict=True)
    )
    wanted = options.progress or options.verbose or options.progress
    with (
        np.errstate(all="ignore"),
        serial_blas,
        Progress(wanted, spec.title, " fits", count) as bar,
    ):
        if len(buckets) > 1 and not buckets[0].likelihood.calls_lapack:  # compile on all cores
            list(in_parallel(lambda problems: problems[:1].at(start.x[:1]), parts))
        for bucket, objective in zip(buckets, objectives, strict=True):
            stray = _stray_indices(bucket, objective, start.x, start.held, options)
            reasons.update(stray)
            members = np.setdiff1d(bucket.datasets, list(stray), True) if stray else bucket.datasets
            if members.size:
                context = context_for(layout, bucket.likelihood, options)
                solve_datasets(objective, members, start, options, context, tally, bar)
    tally.reject(np.array(list(reasons), int))

    def why_rejected(i: int) -> str:
        is_faulty = datasets.bad[i] or flagged()[i]
        return why_bad(datasets, i) if is_faulty else reasons.get(i, checks.NOWHERE_FINITE)

    first = buckets[0]
    shapes = template(
        datasets, first.datasets[0], None if first.lengths is None else first.rows, has_mask
    )
    check = partial(checks.require_same_function, first.likelihood, partial(retrace, shapes))
    return Solved(Resumed(layout, start), tally, buckets, parts, why_rejected, check)


def _start_of_each(datasets: Datasets, label: str, function: Callable[..., Any]) -> Any:
    """A start that is a function of the data, for every dataset that it can be applied to."""
    values = [
        None if bad else call_on_data(datasets.one(i), label, function)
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


def lane_objective(
    bucket: Bucket, options: Options, held: np.ndarray, rules: Rules | None = None
) -> LaneObjective:
    devices, is_checked = (
        options.devices or default_devices(bucket.arrays),
        options.missing != "keep",
    )
    plain = LaneForm(bucket.likelihood, bucket.is_own, is_checked, bucket.rows, devices[0].platform)
    form = lane_form(plain, options, held)
    return LaneObjective(form, bucket.supply, len(bucket.datasets), devices, rules)


def _check(
    bucket: Bucket,
    datasets: Datasets,
    options: Options,
    retrace: Callable[[Dataset], Any],
    x: np.ndarray,
) -> None:
    likelihood, first = bucket.likelihood, int(bucket.datasets[-1])
    for use in checks.uses_of_rows(options) + ['missing="drop"'] * (datasets.omitted is not None):
        checks.require_rows(unpenalised(likelihood, options), use)
    if bucket.weights is not None and bucket.lengths is None:
        checks.require_weights_fit(likelihood, bucket.weights[first], datasets.weight_kind)
    if bucket.lengths is not None and likelihood.terms.samples > 1:
        raise InputError(
            f"A function that takes `{MASK}` must return one vector of terms, not several."
        )
    if likelihood.rows is None and (datasets.dropped or datasets.weight_kind == "frequency"):
        use = 'missing="drop"' if datasets.dropped else "freq_weights"
        checks.require_independent_rows(likelihood, datasets.one(first), retrace, x, use)


def _stray_indices(
    bucket: Bucket, objective: LaneObjective, x: np.ndarray, held: np.ndarray, options: Options
) -> dict[int, str]:
    """The datasets that use an index that is out of range, with the message for each."""
    values = tuple(
        a.values if isinstance(a, Ragged) else np.ones(1) if a is None else a for a in bucket.arrays
    )
    whole = replace(bucket.likelihood, arrays=values)
    if not (doubtful := checks.doubtful_indices(whole)):
        return {}
    strict = bucket.likelihood.strict()
    strict = strict if bucket.likelihood.rows else replace(strict, rows=None)
    x = np.broadcast_to(x[bucket.datasets] if len(x) > 1 else x, (len(bucket.datasets), x.shape[1]))
    others = lane_objective(replace(bucket, likelihood=strict), options, held)
    plain, spoiled = (o.evaluate(x, bucket.datasets, "gradient").value for o in (objective, others))
    is_stray = ~np.isclose(plain, spoiled, rtol=1e-9, equal_nan=True)
    message = checks.index_message(whole, doubtful, np.zeros(0))
    if is_stray.all():
        raise InputError(message)
    return dict.fromkeys(bucket.datasets[is_stray].tolist(), message)
