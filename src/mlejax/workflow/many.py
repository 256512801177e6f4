"""Fitting many datasets."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from mlejax.data import Dataset, Datasets, Ragged, Stream, bind_many, unusable, why_bad
from mlejax.declare.declarations import Declaration
from mlejax.diagnose.messages import Problem
from mlejax.diagnose.verdict import Cause, Verdict
from mlejax.errors import InputError
from mlejax.evaluate.devices import default_devices
from mlejax.evaluate.lanes import LaneForm
from mlejax.evaluate.threads import serial_blas
from mlejax.infer.covariance import DESCRIPTIONS, covariance
from mlejax.infer.estimates import Brief, Estimates, brief_of
from mlejax.infer.sample import Sample
from mlejax.report.fits import Fits
from mlejax.report.results import Path
from mlejax.solve.batch import LaneObjective
from mlejax.solve.problem import Problems, take
from mlejax.workflow import checks
from mlejax.workflow.batches import solve_datasets
from mlejax.workflow.buckets import MASK, Bucket, sort_into_buckets, template
from mlejax.workflow.log import Progress
from mlejax.workflow.options import Options, split_keywords
from mlejax.workflow.prepare import call_on_data, context_for, declared_start, supplies_mask, traced
from mlejax.workflow.results import described, observed_sample
from mlejax.workflow.specification import Specification
from mlejax.workflow.tally import Tally


def fit_many(spec: Specification, data: Any, by: Any, keywords: Mapping[str, Any]) -> Fits:
    options, request = split_keywords(spec, keywords)
    if isinstance(data, Stream) or options.batch_size is not None:
        raise InputError("Streams and `batch_size` are for `fit`. `fit_many` takes data in memory.")
    datasets = bind_many(data, by, request)
    count, has_mask = len(datasets.keys), supplies_mask(spec, datasets.arguments)
    usable = np.flatnonzero(~datasets.bad)
    if not usable.size:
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
    buckets = list(sort_into_buckets(datasets, usable, has_mask, retrace))
    objectives, reasons = [], dict[int, str]()
    nobs, home = np.zeros(count), np.zeros(count, np.int32)
    with (
        np.errstate(all="ignore"),
        serial_blas,
        Progress(
            options.progress or options.verbose or options.progress, spec.title, " fits", count
        ) as progress,
    ):
        for number, bucket in enumerate(buckets):
            _check(bucket, datasets, options, retrace, start.x[0])
            objectives.append(_objective(bucket, options))
            stray = _stray_indices(bucket, objectives[-1], start.x, options)
            reasons.update(stray)
            tally.reject(np.array(list(stray), int))
            members = (
                bucket.datasets[~np.isin(bucket.datasets, list(stray))]
                if stray
                else bucket.datasets
            )
            if members.size:
                context = context_for(layout, bucket.likelihood, options)
                solve_datasets(objectives[-1], members, start, options, context, tally, progress)
            where = slice(None) if len(bucket.datasets) == count else bucket.datasets
            nobs[bucket.datasets if bucket.lengths is not None else where], home[where] = (
                bucket.nobs,
                number,
            )
        details = cache(tally.verdict)
        found = None
        if options.cov not in ("observed", None):
            found = np.full_like(details().covariance, np.nan)
            for bucket, objective in zip(buckets, objectives, strict=True):
                chosen = bucket.datasets[details().is_maximum[bucket.datasets]]
                if chosen.size:
                    problems = Problems(
                        objective,
                        *layout.box,
                        chosen,
                        np.broadcast_to(start.held, (len(chosen), len(start.held))),
                    )
                    found[chosen] = covariance(
                        options.cov,
                        problems,
                        take(details(), chosen),
                        datasets.weight_kind == "sampling",
                    )

    def full() -> tuple[Verdict, np.ndarray | None]:
        return details(), details().covariance if options.cov == "observed" else found

    def problems_of(i: int) -> tuple[Problem, ...]:
        if tally.causes[i, 0] == Cause.BAD_DATA:
            is_faulty = datasets.bad[i] or flagged()[i]
            reason = why_bad(datasets, i) if is_faulty else reasons.get(i, checks.NOWHERE_FINITE)
            return (Problem("bad_data", (), reason),)
        if not tally.causes[i].any() and i not in tally.rivals:
            return ()
        kept = None if datasets.kept is None or datasets.omitted is not None else datasets.kept[i]
        return described(
            take(details(), [i]),
            layout,
            objectives[home[i]],
            i,
            tally.rivals.get(i, []),
            kept,
            None,
        )

    if layout.is_plain and options.cov == "observed":
        brief = Brief(
            tally.x, tally.errors, tally.causes, tally.iterations, tally.redundant
        ).blanked(start.fixed)
    else:
        brief = brief_of(layout, *full(), start.fixed)
    estimates = Estimates(
        layout,
        brief,
        full,
        start.fixed,
        int((~start.held).sum()),
        tally.value,
        _weighted(nobs, datasets),
    )
    likelihood = buckets[0].likelihood
    path = Path(
        f"lanes of {'independent rows' if likelihood.rows else 'whole datasets'}",
        likelihood.obstacle,
    )
    return Fits(
        spec.title,
        path,
        DESCRIPTIONS[options.cov],
        estimates,
        _sample(datasets),
        datasets.keys,
        problems_of,
        lambda i: observed_sample(datasets.one(i)),
    )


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


def _objective(bucket: Bucket, options: Options) -> LaneObjective:
    devices = options.devices or default_devices(bucket.arrays)
    form = LaneForm(
        bucket.likelihood,
        bucket.is_own,
        options.missing != "keep",
        bucket.rows,
        devices[0].platform,
    )
    return LaneObjective(form, bucket.supply, len(bucket.datasets), devices)


def _check(
    bucket: Bucket,
    datasets: Datasets,
    options: Options,
    retrace: Callable[[Dataset], Any],
    x: np.ndarray,
) -> None:
    likelihood, first = bucket.likelihood, int(bucket.datasets[-1])
    for use in checks.uses_of_rows(options) + ['missing="drop"'] * (datasets.omitted is not None):
        checks.require_rows(likelihood, use)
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
    bucket: Bucket, objective: LaneObjective, x: np.ndarray, options: Options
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
    others = _objective(replace(bucket, likelihood=strict), options)
    others.is_compiled = False
    plain, spoiled = (o.evaluate(x, bucket.datasets, "gradient").value for o in (objective, others))
    is_stray = ~np.isclose(plain, spoiled, rtol=1e-9, equal_nan=True)
    message = checks.index_message(whole, doubtful, np.zeros(0))
    if is_stray.all():
        raise InputError(message)
    return dict.fromkeys(bucket.datasets[is_stray].tolist(), message)


def _weighted(nobs: np.ndarray, datasets: Datasets) -> np.ndarray:
    weights = datasets.weights
    if weights is None and datasets.omitted is None:
        return nobs
    if isinstance(weights, Ragged):
        own = weights.values if datasets.weight_kind == "frequency" else weights.values > 0
        rows, totals = (
            np.diff(weights.offsets),
            np.diff(np.r_[0, np.cumsum(np.nan_to_num(own, posinf=0))][weights.offsets]),
        )
        return nobs * totals / np.maximum(rows, 1)
    own = (
        True if weights is None else weights if datasets.weight_kind == "frequency" else weights > 0
    )
    own = own if datasets.omitted is None else own * ~datasets.omitted
    return np.round(nobs * np.nan_to_num(np.mean(own, axis=1), posinf=0))


def _sample(datasets: Datasets) -> Sample:
    own = {name: tree for name, tree in datasets.arguments.items() if name not in datasets.shared}
    flat = jax.tree.map(
        lambda leaf: leaf.values if isinstance(leaf, Ragged) else leaf,
        (own, datasets.kept, datasets.weights),
    )
    return Sample(tuple(jax.tree.leaves(flat[0])), flat[1], flat[2], datasets.weight_kind)
