"""Fitting one dataset."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mlejax.data import Dataset, Stream, StreamedData, bind, bind_stream, require_finite
from mlejax.declare.layout import Layout
from mlejax.declare.starts import Start
from mlejax.evaluate.objective import Objective
from mlejax.infer.covariance import DESCRIPTIONS, covariance
from mlejax.infer.estimates import Estimates, brief_of
from mlejax.infer.sample import Sample
from mlejax.infer.source import Source, fingerprint
from mlejax.report.fit import Fit
from mlejax.report.results import Path
from mlejax.solve.problem import Problems
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.rows import NoProof
from mlejax.workflow import checks
from mlejax.workflow.buckets import with_mask
from mlejax.workflow.clusters import resolved
from mlejax.workflow.log import Log, Progress
from mlejax.workflow.maximise import maximise
from mlejax.workflow.options import Options, split_keywords
from mlejax.workflow.paths import choose_path
from mlejax.workflow.prepare import call_on_data, context_for, declared_start, supplies_mask, traced
from mlejax.workflow.processes import agreed_start, over_processes
from mlejax.workflow.results import counted_rows, described, observed_sample
from mlejax.workflow.specification import Specification
from mlejax.workflow.streams import stream_path

_ALWAYS_DENSE = 200  # with no more parameters, even cov=None is checked with the Hessian


def fit(spec: Specification, data: Any, keywords: Mapping[str, Any]) -> Fit:
    options, request = split_keywords(spec, keywords)
    if isinstance(data, Stream):
        source = bind_stream(data, request)
        return fit_dataset(spec, source.first, options, source)
    dataset = bind(data, request)
    return fit_dataset(spec, dataset, resolved(options, data, dataset))


def fit_dataset(
    spec: Specification, dataset: Dataset, options: Options, source: StreamedData | None = None
) -> Fit:
    """The fit on `dataset`, or on all of the `source` whose first chunk it is."""
    if supplies_mask(spec, dataset.arguments):
        dataset = with_mask(dataset, partial(np.ones, dtype=bool))
    layout, start = declared_start(spec, dataset, options, partial(call_on_data, dataset))
    if _is_dense(start, options):
        checks.refuse_dense_hessian(start.x.shape[1])
    retrace = partial(traced, spec, layout, options=options)
    likelihood = retrace(dataset)
    for use in checks.uses_of_rows(options):
        checks.require_rows(likelihood, use)
    if dataset.weights is not None:
        checks.require_weights_fit(likelihood, dataset.weights, dataset.weight_kind)
    if dataset.kept is not None or dataset.weight_kind == "frequency":
        use = "freq_weights" if dataset.kept is None else 'missing="drop"'
        checks.require_independent_rows(likelihood, dataset, retrace, start.x[0], use)
    start = agreed_start(start, layout, likelihood, dataset, options, retrace)

    def fitted(likelihood: Likelihood) -> Fit:
        traced_rows = max([1, *(shape[0] for shape in likelihood.terms.shapes)])
        if source:
            objective, path, rows = stream_path(likelihood, source, options, retrace, start.x[0])
        else:
            objective, path = choose_path(likelihood, dataset, options)
            checks.refuse_bad_indices(
                likelihood,
                objective,
                lambda: choose_path(likelihood.strict(), dataset, options)[0],
                start.x[0],
                dataset.kept,
            )
            rows = counted_rows(dataset, traced_rows)
        nobs = likelihood.terms.count / traced_rows * over_processes(rows, likelihood, options)
        known = replace(dataset, weights=None, kept=None) if source else dataset
        sample = Sample((), None, None, dataset.weight_kind) if source else observed_sample(dataset)
        return _concluded(
            spec, known, layout, start, likelihood, options, objective, path, round(nobs, 0), sample
        )

    with np.errstate(all="ignore"):
        try:
            return fitted(likelihood)
        except NoProof as obstacle:  # in one of JAX's derivative rules, which are read when needed
            return fitted(replace(likelihood, rows=None, obstacle=str(obstacle)))


def _is_dense(start: Start, options: Options) -> bool:
    is_small = start.x.shape[1] <= _ALWAYS_DENSE
    return options.cov is not None or is_small or options.solver in ("newton", "bhhh")


def _concluded(
    spec: Specification,
    dataset: Dataset,
    layout: Layout,
    start: Start,
    likelihood: Likelihood,
    options: Options,
    objective: Objective,
    path: Path,
    nobs: float,
    sample: Sample,
) -> Fit:
    problems = Problems(objective, *layout.box, np.zeros(1, int), start.held[None])
    with Progress(options.progress, spec.title, " steps") as progress:
        log = Log(options.verbose, progress)
        context = context_for(layout, likelihood, options, log)
        outcome = maximise(problems, start.x, options, context, _is_dense(start, options))
    if outcome is None:
        if options.missing != "keep":
            require_finite(dataset)
        raise checks.start_refusal(objective, start.x[0], dataset.kept)
    verdict, rivals = outcome
    found = covariance(options.cov, problems, verdict, dataset.weight_kind == "sampling")
    brief, free_count = brief_of(layout, verdict, found, start.fixed), int((~start.held).sum())
    estimates = Estimates(
        layout,
        brief,
        lambda: (verdict, found),
        start.fixed,
        free_count,
        verdict.point.value,
        np.array([nobs]),
    )
    notes = described(verdict, layout, objective, 0, rivals, dataset.kept, dataset.weights)

    def refit(**changes: Any) -> Fit:
        return fit_dataset(spec, dataset, replace(options, **changes))

    def restart(x: np.ndarray) -> Fit:
        return refit(start=layout.nested(layout.natural(x)))

    def require_rows(use: str, independent: bool) -> None:
        checks.require_rows(likelihood, use)

    mark = fingerprint(likelihood.arrays, dataset.weights)
    source = Source(
        problems,
        context,
        likelihood,
        dataset,
        options.cov,
        mark,
        refit,
        restart,
        require_rows,
        refit,
    )
    history = tuple(log.steps)
    return Fit(
        spec.title, path, DESCRIPTIONS[options.cov], estimates, sample, notes, history, source
    )
