"""From a `Task` to its `Estimates`: with a pilot for one dataset, or side by side for many."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.compile.quantities import quantity
from mlejax.compile.tracing import penalty_total
from mlejax.data.batch import ManyDatasets
from mlejax.diagnose.verdict import Verdict
from mlejax.fitting.batches.compiled import LaneObjective, as_index
from mlejax.fitting.batches.solving import solve_datasets
from mlejax.fitting.batches.tally import Tally
from mlejax.fitting.checks import needs_hessian
from mlejax.fitting.estimates import Brief, Details, Estimates, brief_of
from mlejax.fitting.findings import start_refusal
from mlejax.fitting.indices import stray_indices
from mlejax.fitting.leader import decided_once
from mlejax.fitting.log import Log, Progress
from mlejax.fitting.objectives import with_objectives, without_row_form
from mlejax.fitting.options import Options
from mlejax.fitting.points import NOTICED, UNNOTICED, shift_under, too_coarse
from mlejax.fitting.single import Outcome, best_maximum
from mlejax.fitting.task import Task
from mlejax.objective.processes import all_or_none, exchanged
from mlejax.objective.threads import in_parallel, serial_blas
from mlejax.solve.problem import Batch, Step, take
from mlejax.trace.rows import NoProof


def maximise(task: Task) -> tuple[Task, Estimates]:
    """The estimates with the observed information, and the task whose objective they maximise.

    That is a new task if the quadrature needed more points, or if a row form did not hold.
    """
    with np.errstate(all="ignore"):
        try:
            estimates = _of_one(task) if task.count is None else _of_batch(task, task.count)
        except NoProof as obstacle:
            return maximise(without_row_form(task, obstacle))
        integration = task.integration
        if not (integration and integration.rules[1:] and estimates.is_maximum[0]) or task.count:
            return task, estimates
        points, more, *others = integration.rules
        finer = replace(task, integration=replace(integration, rules=(more, *others)))
        finer = with_objectives(finer)
        shift = shift_under(finer, task, estimates)
    if others and shift > UNNOTICED:
        return maximise(finer.started_at(estimates.x))
    notes = (too_coarse(task.layout.names, points, more, shift),) if shift > NOTICED else ()
    return task, replace(estimates, notes={0: notes})


def _of_one(task: Task) -> Estimates:
    def solved(problems: Batch) -> tuple[Outcome | None, list[Step]]:
        options, context = task.options, task.context
        with Progress(options.progress, task.spec.title, " steps") as progress:
            log = Log(options.verbose, progress, task.layout)
            is_jeffreys = options.penalty == "jeffreys"
            x, options = _jeffreys_start(task) if is_jeffreys else (task.start.x, options)
            context = replace(context, settings=replace(context.settings, observe=log))
            return best_maximum(problems, x, options, context, needs_hessian(task)), log.steps

    outcome, steps = decided_once(task.batches[0], solved)
    if outcome is None:
        raise start_refusal(task)
    verdict, rivals = outcome
    _check_after(task, verdict.point.x)
    covariance = verdict.covariance if verdict.covariance.size else None
    brief = brief_of(task.layout, verdict, covariance, task.start.fixed)
    estimates = _assembled(task, brief, lambda: (verdict, covariance), *verdict.point[:2])
    return replace(estimates, history=tuple(steps), rivals={0: rivals})


def _of_batch(task: Task, count: int) -> Estimates:
    options, data, start = task.options, task.data, task.start

    def is_unusable(datasets: np.ndarray) -> np.ndarray:
        if isinstance(data, ManyDatasets):
            return data.has_nonfinite[datasets]
        return np.zeros(len(datasets), bool)  # the bootstrap's draws share data that was checked

    tally = Tally(task.context, start.held, count, is_unusable)
    is_solved = np.zeros(count, bool)
    wanted = options.verbose or options.progress
    with serial_blas, Progress(wanted, task.spec.title, " fits", count) as bar:
        if len(task.parts) > 1 and not task.likelihood.calls_lapack:  # compile on all cores
            list(in_parallel(lambda batch: batch[:1].at(start.x[:1]), task.batches))
        for members, _, objective, _ in task.parts:
            assert isinstance(objective, LaneObjective)
            members = np.setdiff1d(members, list(task.rejected), True) if task.rejected else members
            if members.size:
                is_solved[as_index(members)] = True
                solve = partial(solve_datasets, objective, start, options, task.context, tally, bar)
                if task.is_divided:
                    _in_shares(solve, members, tally)
                else:
                    solve(members)
    rejected = {**task.rejected, **_check_after(task, tally.x)}
    tally.reject(np.r_[np.flatnonzero(~is_solved), list(rejected)].astype(int))

    @cache
    def details() -> tuple[Verdict, np.ndarray]:
        """With plain parameters the matrices wait until they are asked for."""
        return (verdict := tally.verdict()), verdict.covariance

    if task.layout.is_plain:
        brief = Brief(tally.x, tally.errors, tally.causes, tally.iterations, tally.redundant)
        brief = brief.blanked(start.fixed)
    else:
        brief = brief_of(task.layout, *details(), start.fixed)
    estimates = _assembled(task, brief, details, tally.x, tally.value)
    return replace(estimates, rivals=tally.rivals, rejected=rejected)


def _in_shares(solve: Callable[[np.ndarray], None], datasets: np.ndarray, tally: Tally) -> None:
    """Each process solves its share of `datasets`, and then records those of the others."""
    own = np.array_split(datasets, jax.process_count())[jax.process_index()]
    with all_or_none():
        if own.size:
            solve(own)
        rivals = {i: found for i, found in tally.rivals.items() if i in own}
        for theirs, verdict, their_rivals in exchanged((own, take(tally.verdict(), own), rivals)):
            tally.record(theirs, verdict)
            tally.rivals |= their_rivals


def _check_after(task: Task, x: np.ndarray) -> dict[int, str]:
    """The start may have skipped a branch that the estimate takes."""
    return stray_indices(task, x) if task.likelihood.has_switches else {}


def _assembled(
    task: Task, brief: Brief, details: Details, x: np.ndarray, value: np.ndarray
) -> Estimates:
    penalty, start = _penalty(task, x, value), task.start
    loglik, free = value if penalty is None else value - penalty, int((~start.held).sum())
    fixed, nobs = start.fixed, task.nobs
    return Estimates(task.layout, brief, details, fixed, free, loglik, nobs, penalty=penalty)


def _penalty(task: Task, x: np.ndarray, value: np.ndarray) -> np.ndarray | None:
    if callable(penalty := task.options.penalty):
        return quantity(penalty_total(penalty, task.layout), task.layout, {}).linearised(x)[0][:, 0]
    if penalty is None:
        return None
    found = value.copy()
    for own, _, _, plain in task.parts:
        found[own] -= plain.evaluate(x[own], own, Kind.GRADIENT).value
    return found


def _jeffreys_start(task: Task) -> tuple[np.ndarray, Options]:
    """The start and options for the Jeffreys penalty, whose derivatives are costly.

    It moves a regular maximum only a little, so that is found, and searched for, without it.
    It also exists only where the likelihood is concave, as it is at any maximum.
    """
    start, options, penalised = task.start.x, task.options, task.batches[0]
    plain = replace(penalised, objective=task.parts[0].without_jeffreys)
    if (outcome := best_maximum(plain, start, options, task.context, True)) is None:
        return start, options
    verdict, rivals = outcome
    if not verdict.causes.any() and not rivals and options.starts == "auto":
        return verdict.point.x, replace(options, starts=1)
    return start if penalised.at(start).value[0] > -np.inf else verdict.point.x, options
