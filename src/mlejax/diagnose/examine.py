"""From where a solver stopped to a verdict. Only what fails the certificate pays for probes."""

from dataclasses import replace

import numpy as np

from mlejax.diagnose.breaks import probe_breaks
from mlejax.diagnose.case import Case, furthest
from mlejax.diagnose.flatness import probe_flatness
from mlejax.diagnose.verdict import Cause, Context, Verdict, blank_verdict
from mlejax.solve import tolerances as tols
from mlejax.solve.certificate import Certificate
from mlejax.solve.newton import newton
from mlejax.solve.problem import Batch, Ending, Solution, put, take

_ROUNDS = 5  # of finding a higher point and solving again


def diagnose(
    problems: Batch,
    solution: Solution,
    start: np.ndarray,
    context: Context,
    certificate: Certificate | None = None,
    rounds: int = _ROUNDS,
) -> Verdict:
    """The verdict on each solution, after going on from any higher point that probing finds."""
    case = Case(problems, solution, start, context, certificate)
    _close_runaways(case)
    is_interior = (case.certificate.free | problems.held).all()
    if case.is_unexplained.any() or context.has_switches or not is_interior:
        _close_exhausted(case)
        probe_breaks(case)
        probe_flatness(case)
    verdict = case.finished()
    if (i := np.flatnonzero(case.has_higher)).size:
        higher = problems[i].at(case.higher[i])
        again = newton(problems[i], higher, context.settings)
        np.maximum(again.sharpest, solution.sharpest[i], out=again.sharpest)
        again.iterations[:] += verdict.iterations[i] + 1
        if rounds == 1:
            again.ending[again.ending != Ending.RUNAWAY] = Ending.STALLED
            context = replace(context, is_capped=True)
        put(verdict, i, diagnose(problems[i], again, start[i], context, rounds=rounds - 1))
    return verdict


def unfinished(problems: Batch, solution: Solution, context: Context) -> Verdict:
    """The verdict on solutions that were stopped far from a maximum."""
    point = take(solution.point, np.arange(len(solution.ending)))
    verdict = blank_verdict(context.layout, point, np.zeros_like(point.information))
    named = context.by_value(furthest(problems, point))
    verdict.blame(np.arange(len(point.x)), named != 0, Cause.EXHAUSTED, named)
    return verdict._replace(iterations=solution.iterations, decrement=solution.decrement)


def _close_runaways(case: Case) -> None:
    """Where the value exploded, blame the coordinates that grew or neared a bound fastest."""
    if not (i := np.flatnonzero(case.solution.ending == Ending.RUNAWAY)).size:
        return
    x, start = case.point.x[i], case.start[i]
    shrink = case.problems.margin(start) / case.problems.margin(x)
    growth = np.log1p(np.fmax(shrink - 1, np.abs(x - start) / (1 + np.abs(start))))
    is_fast = (growth >= 0.5 * growth.max(1, keepdims=True)) & ~case.problems.held[i]
    case.close(i, np.where(x < start, -1, 1) * is_fast, Cause.RUNAWAY)


def _close_exhausted(case: Case) -> None:
    ending = case.solution.ending
    if case.context.is_capped:
        is_out = np.isin(ending, (Ending.EXHAUSTED, Ending.STALLED))
    elif case.context.has_switches:
        return  # the solver may have been crawling along a kink
    else:
        is_far = case.solution.decrement > 10 * tols.NEARLY_STATIONARY
        is_out = (ending == Ending.EXHAUSTED) & is_far
    case.give_up(np.flatnonzero(is_out & ~case.certificate.is_regular), Cause.EXHAUSTED)
