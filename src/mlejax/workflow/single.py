"""Fitting one dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mlejax.data import Dataset, Request, Stream, StreamedData, bind, bind_stream, require_finite
from mlejax.data.digest import Digest, Sample
from mlejax.diagnose.verdict import Context
from mlejax.errors import InputError
from mlejax.fitting import checks
from mlejax.fitting.batches.buckets import with_mask
from mlejax.fitting.estimates import Estimates, brief_of
from mlejax.fitting.log import Log, Progress
from mlejax.fitting.options import Options, split_keywords
from mlejax.fitting.prepare import (
    Resumed,
    call_on_data,
    context_for,
    declared_start,
    supplies_mask,
    traced,
)
from mlejax.fitting.processes import agreed_start, failing_together, over_processes
from mlejax.fitting.single import maximise
from mlejax.infer.covariance import Rows, Scoring, covariance
from mlejax.infer.source import Given, Source, watch
from mlejax.objective.choose import choose_path, refuse_stray_indices, spans_processes
from mlejax.objective.devices import default_devices
from mlejax.objective.interface import Objective
from mlejax.objective.jeffreys import JeffreysObjective
from mlejax.parameters.specification import Specification
from mlejax.report.fit import Fit
from mlejax.report.results import Path
from mlejax.solve.problem import Batch
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.rows import NoProof
from mlejax.workflow import resampling, scoring
from mlejax.workflow.clusters import coded, resolved
from mlejax.workflow.penalties import free_coordinates, penalty_values, unpenalised
from mlejax.workflow.results import counted_rows, described, observed_sample, original_rows
from mlejax.workflow.streams import stream_path, stream_rows

_ALWAYS_DENSE = 200  # with no more parameters, even cov=None is checked with the Hessian


@dataclass(frozen=True, eq=False)
class _Task:
    """A model that has met its data and passed the checks."""

    spec: Specification
    dataset: Dataset
    options: Options
    resumed: Resumed
    likelihood: Likelihood
    stream: StreamedData | None

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """Positions among the terms, as positions in the data before any rows were dropped."""
        if self.stream and self.options.missing == "drop":
            return stream_rows(self.stream, rows)
        return original_rows(rows, self.dataset.kept)

    def retrace(self, dataset: Dataset) -> Likelihood:
        return traced(self.spec, self.resumed.layout, dataset, self.options)


def fit(
    spec: Specification, data: Any, keywords: Mapping[str, Any], earlier: Request | None = None
) -> Fit:
    """In a refit, the rows that the `earlier` request dropped are dropped again."""
    options, request = split_keywords(spec, keywords)
    request = request.on_rows_of(earlier)
    with failing_together(options):
        stream = bind_stream(data, request) if isinstance(data, Stream) else None
        dataset = stream.first if stream else bind(data, request)
        found = _fitted(spec, dataset, resolved(options, data, dataset), stream)

    def refit(**changes: Any) -> Fit:
        return fit(spec, data, {**keywords, **changes}, request)

    assert isinstance(found._source, Source)
    given, code = Given(data, request, dataset), partial(coded, data, dataset)
    return replace(found, _source=replace(found._source, refit=refit, given=given, coded=code))


def fit_dataset(
    spec: Specification, dataset: Dataset, options: Options, source: StreamedData | None = None
) -> Fit:
    """The fit on `dataset`, or on all of the `source` whose first chunk it is."""
    with failing_together(options):
        return _fitted(spec, dataset, options, source)


def _fitted(
    spec: Specification, dataset: Dataset, options: Options, stream: StreamedData | None
) -> Fit:
    task = _checked(spec, dataset, options, stream)
    with np.errstate(all="ignore"):
        try:
            return _solved(task)
        except NoProof as obstacle:  # in one of JAX's derivative rules, which are read when needed
            general = replace(task.likelihood, rows=None, obstacle=str(obstacle))
            return _solved(replace(task, likelihood=general))


def _masked(spec: Specification, dataset: Dataset) -> Dataset:
    needs_mask = supplies_mask(spec, dataset.arguments)
    return with_mask(dataset, partial(np.ones, dtype=bool)) if needs_mask else dataset


def _checked(
    spec: Specification, dataset: Dataset, options: Options, stream: StreamedData | None
) -> _Task:
    dataset = _masked(spec, dataset)
    layout, start = declared_start(spec, dataset, options, partial(call_on_data, dataset))
    if _is_dense(start.x, options):
        checks.refuse_dense_hessian(start.x.shape[1])
    retrace = partial(traced, spec, layout, options=options)
    likelihood = retrace(dataset)
    for use in checks.uses_of_rows(options):
        checks.require_rows(unpenalised(likelihood, options), use)
    if dataset.weights is not None:
        checks.require_weights_fit(likelihood, dataset.weights, dataset.weight_kind)
    if dataset.kept is not None or dataset.weight_kind == "frequency":
        use = "freq_weights" if dataset.kept is None else 'missing="drop"'
        checks.require_independent_rows(likelihood, dataset, retrace, start.x[0], use)
    if options.penalty == "jeffreys" and (stream or spans_processes(options.devices or ())):
        raise InputError('penalty="jeffreys" needs all the rows in the memory of one process.')
    start = agreed_start(start, layout, likelihood, dataset, options, retrace)
    return _Task(spec, dataset, options, Resumed(layout, start), likelihood, stream)


def _is_dense(x: np.ndarray, options: Options) -> bool:
    is_small = x.shape[1] <= _ALWAYS_DENSE
    return options.cov is not None or is_small or options.solver in ("newton", "bhhh")


def _evaluation(task: _Task) -> tuple[Objective, Path, float, Sample | Digest]:
    """The objective, how it is evaluated, the number of observations, and which they are."""
    likelihood, dataset, options = task.likelihood, task.dataset, task.options
    start = task.resumed.start
    traced_rows = max([1, *(shape[0] for shape in likelihood.terms.shapes)])
    sample: Sample | Digest
    if task.stream:
        objective, path, rows, sample = stream_path(
            likelihood, task.stream, options, task.retrace, start.x[0]
        )
    else:
        objective, path = choose_path(likelihood, dataset, options)
        refuse_stray_indices(likelihood, dataset, options, start.x[0], objective)
        rows, sample = counted_rows(dataset, traced_rows), observed_sample(dataset)
    nobs = likelihood.terms.count / traced_rows * over_processes(rows, likelihood, options)
    return objective, path, round(nobs, 0), sample


def _solved(task: _Task) -> Fit:
    options, (layout, start) = task.options, task.resumed
    objective, path, nobs, sample = _evaluation(task)
    dataset = replace(task.dataset, weights=None, kept=None) if task.stream else task.dataset
    problems = plain = Batch.within(layout.box, objective, start.held, np.zeros(1, int))
    if is_jeffreys := options.penalty == "jeffreys":
        device = (options.devices or default_devices(task.likelihood.arrays))[0]
        objective = JeffreysObjective(
            task.likelihood, dataset.weights, device, free_coordinates(start.held)
        )
        problems = replace(plain, objective=objective)
        path = Path("general", "the Jeffreys penalty involves all the rows at once")
    with Progress(options.progress, task.spec.title, " steps") as progress:
        log = Log(options.verbose, progress, layout)
        context = context_for(layout, task.likelihood, options, log)
        x, own = _jeffreys_start(task, plain, problems) if is_jeffreys else (start.x, options)
        outcome = maximise(problems, x, own, context, _is_dense(x, options))
    if outcome is None:
        if options.missing != "keep":
            require_finite(dataset)
        raise checks.start_refusal(objective, start.x[0], task.locate)
    verdict, rivals = outcome
    if not task.stream and task.likelihood.has_switches:  # the start may have skipped a branch
        refuse_stray_indices(task.likelihood, task.dataset, options, verdict.point.x[0])
    source = _source(task, problems, context_for(layout, task.likelihood, options), nobs)
    found, cov_type = covariance(options.cov, source.parts, verdict, source.rows)
    penalty = _penalty(task, plain, verdict.point.x, verdict.point.value)
    estimates = Estimates(
        layout,
        brief_of(layout, verdict, found, start.fixed),
        lambda: (verdict, found),
        start.fixed,
        int((~start.held).sum()),
        verdict.point.value if penalty is None else verdict.point.value - penalty,
        np.array([nobs]),
        penalty=penalty,
    )
    notes = described(verdict, layout, objective, 0, rivals, task.locate, dataset.weights)
    return Fit(task.spec.title, path, cov_type, estimates, sample, notes, tuple(log.steps), source)


def _jeffreys_start(task: _Task, plain: Batch, penalised: Batch) -> tuple[np.ndarray, Options]:
    """The start and options for the Jeffreys penalty, whose derivatives are costly.

    It moves a regular maximum only a little, so that is found, and searched for, without it.
    It also exists only where the likelihood is concave, as it is at any maximum.
    """
    (layout, start), options = task.resumed, task.options
    outcome = maximise(plain, start.x, options, context_for(layout, task.likelihood, options), True)
    if outcome is None:
        return start.x, options
    verdict, rivals = outcome
    if not verdict.causes.any() and not rivals and options.starts == "auto":
        return verdict.point.x, replace(options, starts=1)
    return start.x if penalised.at(start.x).value[0] > -np.inf else verdict.point.x, options


def _penalty(task: _Task, plain: Batch, x: np.ndarray, value: np.ndarray) -> np.ndarray | None:
    if (penalty := task.options.penalty) == "jeffreys":
        return value - plain.values(x)
    return None if penalty is None else penalty_values(penalty, task.resumed.layout, x)


def _source(task: _Task, problems: Batch, context: Context, nobs: float) -> Source:
    spec, dataset, options, likelihood = task.spec, task.dataset, task.options, task.likelihood

    def refit(**changes: Any) -> Fit:
        return fit_dataset(spec, dataset, replace(options, **changes), task.stream)

    model = spec, dataset, options, task.resumed
    return Source(
        parts=(problems,),
        context=context,
        rows=Rows(_scoring(task), dataset.weight_kind, np.array([nobs])),
        cov=options.cov,
        is_intact=watch() if task.stream else watch(likelihood.arrays, dataset.weights),
        require_same_function=partial(
            checks.require_same_function, likelihood, partial(task.retrace, dataset)
        ),
        refit=refit,
        require_rows=partial(checks.require_rows, unpenalised(likelihood, options)),
        given=Given(None, Request(spec.data_arguments, {}), dataset),
        likelihood=likelihood,
        dataset=dataset,
        is_streamed=task.stream is not None or spans_processes(options.devices or ()),
        restart=lambda x, cov: refit(start=task.resumed.at(x), cov=cov),
        reweighted=partial(resampling.reweighted, *model, likelihood),
        simulated=partial(resampling.simulated, *model),
    )


def _scoring(task: _Task) -> Scoring:
    if spans_processes(task.options.devices or ()):
        return scoring.across_processes
    if task.stream is None:
        return scoring.in_memory

    def objective_of(chunk: Dataset) -> Objective:
        chunk = _masked(task.spec, chunk)
        return choose_path(task.retrace(chunk), chunk, replace(task.options, missing="keep"))[0]

    return partial(scoring.on_stream, task.stream, objective_of)
