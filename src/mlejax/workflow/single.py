"""Fitting one dataset."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from mlejax.data import Dataset, bind, require_finite
from mlejax.diagnose.messages import Problem, multimodal, perfectly_predicted, problems_of
from mlejax.diagnose.verdict import Context
from mlejax.evaluate.objective import rows_where
from mlejax.infer.covariance import DESCRIPTIONS, covariance
from mlejax.infer.estimates import Estimates
from mlejax.infer.sample import Sample
from mlejax.report.fit import Fit
from mlejax.solve.problem import Problems, Settings, take
from mlejax.trace.likelihood import Likelihood
from mlejax.workflow import checks
from mlejax.workflow.log import Log, Progress
from mlejax.workflow.maximise import maximise
from mlejax.workflow.options import split_keywords
from mlejax.workflow.paths import choose_path
from mlejax.workflow.prepare import call_on_data, declared_start, traced
from mlejax.workflow.specification import Specification

_ALWAYS_DENSE = 200  # with no more parameters, even cov=None is checked with the Hessian


def fit(spec: Specification, data: Any, keywords: Mapping[str, Any]) -> Fit:
    options, request = split_keywords(spec, keywords)
    dataset = bind(data, request)
    layout, start = declared_start(spec, dataset, options, partial(call_on_data, dataset))
    size = start.x.shape[1]
    is_dense = (
        options.cov is not None or size <= _ALWAYS_DENSE or options.solver in ("newton", "bhhh")
    )
    if is_dense:
        checks.refuse_dense_hessian(size)
    retrace = partial(traced, spec, layout, options=options)
    likelihood = retrace(dataset)
    for use in checks.uses_of_rows(options):
        checks.require_rows(likelihood, use)
    if dataset.weights is not None:
        checks.require_weights_fit(likelihood, dataset.weights, dataset.weight_kind)
    if dataset.kept is not None or dataset.weight_kind == "frequency":
        use = "freq_weights" if dataset.kept is None else 'missing="drop"'
        checks.require_independent_rows(likelihood, dataset, retrace, start.x[0], use)

    def row_numbers(rows: np.ndarray) -> np.ndarray:
        return rows if dataset.kept is None else dataset.kept[rows % len(dataset.kept)]

    with np.errstate(all="ignore"), Progress(options.progress, spec.title, " steps") as progress:
        objective, path = choose_path(likelihood, dataset, options)
        checks.refuse_bad_indices(
            likelihood,
            objective,
            lambda other: choose_path(other, dataset, options)[0],
            start.x[0],
            row_numbers,
        )
        log = Log(options.verbose, progress)
        limits = {} if options.max_iter is None else {"max_iter": options.max_iter}
        settings = Settings(options.tol, observe=log, **limits)
        context = Context(layout, settings, likelihood.has_switches, bool(limits), options.seed)
        problems = Problems(objective, *layout.box, np.zeros(1, int), start.held[None])
        outcome = maximise(problems, start.x, options, context, is_dense)
        if outcome is None:
            if options.missing != "keep":
                require_finite(dataset)
            raise checks.start_refusal(objective, start.x[0], row_numbers)
        verdict, rivals = outcome
        found = covariance(options.cov, problems, verdict, dataset.weight_kind == "sampling")

        def perfect_rows() -> np.ndarray:
            terms = (objective.term_blocks(x[0]) for x in (verdict.point.x, verdict.retreat))
            perfect = rows_where(perfectly_predicted, *terms)
            return row_numbers(
                perfect if dataset.weights is None else perfect[dataset.weights[perfect] > 0]
            )

        notes: list[Problem] = list(problems_of(take(verdict, 0), layout, perfect_rows))
        if rivals:
            notes.append(multimodal(layout, verdict.point.x[0], verdict.point.value[0], rivals))
    nobs = np.array([count_observations(likelihood, dataset)])
    estimates = Estimates(
        layout, verdict, found, start.fixed, int((~start.held).sum()), verdict.point.value, nobs
    )
    return Fit(
        spec.title,
        path,
        DESCRIPTIONS[options.cov],
        estimates,
        _sample(likelihood, dataset),
        tuple(notes),
        tuple(log.steps),
    )


def count_observations(likelihood: Likelihood, dataset: Dataset) -> float:
    if dataset.weights is None:
        return likelihood.terms.count
    rows = (
        dataset.weights.sum()
        if dataset.weight_kind == "frequency"
        else np.count_nonzero(dataset.weights)
    )
    return likelihood.terms.count / len(dataset.weights) * rows


def _sample(likelihood: Likelihood, dataset: Dataset) -> Sample:
    lengths = {shape[:1] for shape in likelihood.terms.shapes}
    arrays = tuple(
        array for array in likelihood.arrays[: len(likelihood.labels)] if array.shape[:1] in lengths
    )
    return Sample(arrays, dataset.kept, dataset.weights, dataset.weight_kind)
