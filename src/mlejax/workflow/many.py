"""Fitting many datasets."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from mlejax.data import Dataset, Datasets, Ragged, Request, Stream, bind_many
from mlejax.data.column import Column
from mlejax.data.digest import Sample
from mlejax.data.many import column_reader
from mlejax.diagnose.messages import Problem
from mlejax.diagnose.verdict import Cause, Verdict
from mlejax.errors import InputError
from mlejax.fitting import checks
from mlejax.fitting.batches.buckets import as_index
from mlejax.fitting.cov_options import Cluster
from mlejax.fitting.estimates import Brief, Estimates, brief_of
from mlejax.fitting.options import Options, split_keywords
from mlejax.fitting.prepare import context_for
from mlejax.infer.covariance import Rows, covariance
from mlejax.infer.covariance import described as described_covariance
from mlejax.infer.score_variance import dense_codes
from mlejax.infer.source import Given, Source, Sources, watch
from mlejax.parameters.specification import Specification
from mlejax.report.fits import Fits
from mlejax.report.results import Path
from mlejax.solve.problem import take
from mlejax.workflow import scoring
from mlejax.workflow.clusters import coded, coded_for_many
from mlejax.workflow.penalties import penalty_values, unpenalised
from mlejax.workflow.results import described, observed_sample, original_rows
from mlejax.workflow.single import fit_dataset
from mlejax.workflow.together import Solved, lane_objective, solve_together


def fit_many(
    spec: Specification,
    data: Any,
    by: Any,
    keywords: Mapping[str, Any],
    earlier: Request | None = None,
) -> Fits:
    """In a refit, the rows that the `earlier` request dropped are dropped again."""
    options, request = split_keywords(spec, keywords)
    request = request.on_rows_of(earlier)
    if isinstance(data, Stream) or options.batch_size is not None:
        raise InputError("Streams and `batch_size` are for `fit`. `fit_many` takes data in memory.")
    datasets, code = bind_many(data, by, request), partial(coded_for_many, data, by, request)
    if isinstance(options.cov, Cluster):
        options = replace(options, cov=code(options.cov))
    solved = solve_together(spec, datasets, options)
    likelihood, details = solved.buckets[0].likelihood, cache(solved.tally.verdict)

    def refit(**changes: Any) -> Fits:
        return fit_many(spec, data, by, {**keywords, **changes}, request)

    sources = Sources(
        parts=solved.parts,
        context=context_for(solved.resumed.layout, likelihood, options),
        rows=_rows(solved, datasets),
        cov=options.cov,
        is_intact=watch(
            datasets.arguments, datasets.weights, likelihood.arrays[len(likelihood.labels) :]
        ),
        require_same_function=solved.require_same_function,
        refit=refit,
        require_rows=partial(checks.require_rows, unpenalised(likelihood, options)),
        given=Given(None, request, _encoding(datasets)),
        coded=code,
        one=partial(_source_of, spec, datasets, options, solved, column_reader(data, by, request)),
    )
    kind = "independent rows" if likelihood.rows else "whole datasets"
    return Fits(
        spec.title,
        Path(f"lanes of {kind}", likelihood.obstacle),
        described_covariance(options.cov),
        _estimates(solved, details, sources.rows, options),
        _sample(datasets),
        datasets.keys,
        partial(_problems_of, solved, details, datasets),
        lambda i: observed_sample(datasets.one(i)),
        sources,
    )


def _estimates(
    solved: Solved, details: Callable[[], Verdict], rows: Rows, options: Options
) -> Estimates:
    """With the usual errors of plain parameters, the matrices wait until they are asked for."""
    (layout, start), tally, is_usual = solved.resumed, solved.tally, options.cov == "observed"
    found = None
    if not is_usual and options.cov is not None:
        found = covariance(options.cov, solved.parts, details(), rows).matrix

    def full() -> tuple[Verdict, np.ndarray | None]:
        return details(), details().covariance if is_usual else found

    if layout.is_plain and is_usual:
        errors = np.sqrt(np.abs(tally.variances))
        brief = Brief(tally.x, errors, tally.causes, tally.iterations, tally.redundant)
        brief = brief.blanked(start.fixed)
    else:
        brief = brief_of(layout, *full(), start.fixed)
    penalty, free_count = _penalties(solved, options), int((~start.held).sum())
    loglik = tally.value if penalty is None else tally.value - penalty
    return Estimates(
        layout, brief, full, start.fixed, free_count, loglik, rows.counts, penalty=penalty
    )


def _penalties(solved: Solved, options: Options) -> np.ndarray | None:
    (layout, start), tally = solved.resumed, solved.tally
    if options.penalty != "jeffreys":
        return options.penalty and penalty_values(options.penalty, layout, tally.x)
    found = tally.value.copy()
    for bucket in solved.buckets:
        plain = lane_objective(bucket, replace(options, penalty=None), start.held)
        own = bucket.datasets
        found[own] -= plain.evaluate(tally.x[own], own, "gradient").value
    return found


def _problems_of(
    solved: Solved, details: Callable[[], Verdict], datasets: Datasets, i: int
) -> tuple[Problem, ...]:
    tally = solved.tally
    if tally.causes[i, 0] == Cause.BAD_DATA:
        return (Problem("bad_data", (), solved.why_rejected(i)),)
    if not tally.causes[i].any() and i not in tally.rivals:
        return ()
    kept = None if datasets.kept is None or datasets.omitted is not None else datasets.kept[i]
    objective = solved.parts[solved.homes[i]].objective
    verdict, rivals = take(details(), [i]), tally.rivals.get(i, [])
    locate = partial(original_rows, kept=kept)
    return described(verdict, solved.resumed.layout, objective, i, rivals, locate, None)


def _source_of(
    spec: Specification,
    datasets: Datasets,
    options: Options,
    solved: Solved,
    read: Callable[[int, str], Column],
    i: int,
    cov: Any,
) -> Source:
    """One dataset's own likelihood, set up afresh at its estimate."""
    if solved.tally.causes[i, 0] == Cause.BAD_DATA:
        raise InputError(f"This dataset could not be fitted. {solved.why_rejected(i)}")
    solved.require_same_function()
    if isinstance(cov, Cluster):
        rows = slice(None) if datasets.omitted is None else ~datasets.omitted[i]
        cov = replace(cov, groups=tuple(dense_codes(group[i][rows]) for group in cov.groups))
    own = replace(options, start=solved.resumed.at(solved.tally.x[i]), starts=1, cov=cov)
    source = fit_dataset(spec, dataset := datasets.one(i), replace(own, verbose=False))._origin(
        "This"
    )
    given = replace(source.given, read=partial(read, i))
    return replace(source, given=given, coded=partial(coded, None, dataset))


def _encoding(datasets: Datasets) -> Dataset:
    """What new rows need in order to go through the fitted formulas."""
    common = {
        name: datasets.arguments[name] for name in datasets.shared & datasets.arguments.keys()
    }
    own = Dataset(common, datasets.shared, datasets.columns, datasets.levels)
    return replace(own, recipes=datasets.recipes, formulas=datasets.formulas)


def _rows(solved: Solved, datasets: Datasets) -> Rows:
    nobs = np.zeros(len(datasets.keys))
    for bucket in solved.buckets:
        nobs[as_index(bucket.datasets)] = bucket.nobs
    lengths = next((b.lengths for b in solved.buckets if b.lengths is not None), None)
    return Rows(partial(scoring.in_lanes, lengths), datasets.weight_kind, _weighted(nobs, datasets))


def _weighted(nobs: np.ndarray, datasets: Datasets) -> np.ndarray:
    weights, is_frequency = datasets.weights, datasets.weight_kind == "frequency"
    if weights is None and datasets.omitted is None:
        return nobs
    if isinstance(weights, Ragged):
        counted = np.nan_to_num(weights.values if is_frequency else weights.values > 0, posinf=0)
        totals = np.diff(np.r_[0, np.cumsum(counted)][weights.offsets])
        return nobs * totals / np.maximum(np.diff(weights.offsets), 1)
    own: Any = True if weights is None else weights if is_frequency else weights > 0
    own = own if datasets.omitted is None else own * ~datasets.omitted
    return np.round(nobs * np.nan_to_num(np.mean(own, axis=1), posinf=0))


def _sample(datasets: Datasets) -> Sample:
    own = {name: tree for name, tree in datasets.arguments.items() if name not in datasets.shared}
    flat = jax.tree.map(
        lambda leaf: leaf.values if isinstance(leaf, Ragged) else leaf,
        (own, datasets.kept, datasets.weights),
    )
    return Sample(tuple(jax.tree.leaves(flat[0])), flat[1], flat[2], datasets.weight_kind)
