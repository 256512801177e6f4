"""Running the chosen solver on a batch of problems, up to the verdict."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.diagnose.examine import diagnose, unfinished
from mlejax.diagnose.verdict import Cause, Context, Verdict, blank_verdict
from mlejax.errors import InputError
from mlejax.fitting.options import Options
from mlejax.objective.interface import OuterProduct, Point
from mlejax.solve.first_order import Approach, descend, lbfgs
from mlejax.solve.matrix_free import Finish, newton_cg
from mlejax.solve.newton import newton
from mlejax.solve.problem import Batch, Ending, put, take
from mlejax.solve.tolerances import RUNAWAY

_FIRST_ORDER_STEPS = 10_000
_BHHH_STEPS = 200


def solve(
    problems: Batch,
    start: Point,
    options: Options,
    context: Context,
    rows: np.ndarray,
    origin: np.ndarray | None = None,
) -> Verdict:
    """Whichever solver comes near, Newton steps finish, and the same diagnosis judges.

    `origin` is the user's start, if another solver has already moved on from it.
    """
    settings = context.settings
    if options.solver in ("auto", "newton"):
        origin = start.x if origin is None else origin
        return diagnose(problems, newton(problems, start, settings), origin, context)
    approach = _approach(problems, start, options, context, rows)
    arrived = problems.at(approach.x)
    solution = newton(problems, arrived, replace(settings, max_iter=0, observe=None))
    has_come_far = solution.decrement < 0.2 * (arrived.value - start.value)
    if options.batch_size is not None:
        may_finish = has_come_far
    elif isinstance(options.solver, str):
        may_finish = ~(approach.is_exhausted & context.is_capped)
    else:
        may_finish = has_come_far & ~(approach.is_exhausted & context.is_capped)
    may_finish |= (solution.decrement < 1e-2) | (solution.ending == Ending.RUNAWAY)
    solution.iterations[:] = approach.iterations
    verdict = unfinished(problems, solution, context)
    if (i := np.flatnonzero(may_finish)).size:
        finishing = replace(context, settings=replace(settings, max_iter=500), is_capped=False)
        finished = newton(problems[i], take(arrived, i), finishing.settings)
        finished.iterations[:] += approach.iterations[i]
        put(verdict, i, diagnose(problems[i], finished, start.x[i], finishing))
    return verdict


def _approach(
    problems: Batch, start: Point, options: Options, context: Context, rows: np.ndarray
) -> Approach:
    settings = context.settings
    if options.solver == "bhhh":
        outer = replace(problems, objective=OuterProduct(problems.objective))
        most = settings.max_iter if context.is_capped else _BHHH_STEPS
        settings = replace(settings, polish=False, max_iter=most, tol=max(settings.tol, 1e-8))
        found = newton(outer, outer.at(start.x), settings)
        return Approach(found.point.x, found.iterations, found.ending == Ending.EXHAUSTED)
    if not context.is_capped:
        settings = replace(settings, max_iter=_FIRST_ORDER_STEPS)
    if options.solver in ("lbfgs", "auto"):
        return lbfgs(problems, start.x, settings)
    if options.batch_size is None or options.batch_size >= rows[0]:
        return descend(problems, start.x, settings, options.solver, rows)
    batches = _minibatches(problems, options.batch_size, context.seed)
    rows = np.full_like(rows, options.batch_size)
    return descend(problems, start.x, settings, options.solver, rows, batches)


def _minibatches(problems: Batch, size: int, seed: int) -> Iterator[Batch]:
    rng = np.random.default_rng(seed)
    while part := problems.objective.sample(size, rng):
        yield replace(problems, objective=part)
    raise InputError(
        "`batch_size` needs one dataset with rows that are proved independent. "
        "Leave it out to use all rows at each step."
    )


def solve_without_hessian(
    problems: Batch, start: Point, options: Options, context: Context, rows: np.ndarray
) -> Verdict:
    """The verdict on one problem with too many parameters for a dense Hessian."""
    approach = _approach(problems, start, options, context, rows)
    only, arrived = np.zeros(1, int), problems.at(approach.x, Kind.GRADIENT)
    if arrived.value[0] > RUNAWAY:
        verdict = blank_verdict(context.layout, arrived, np.zeros((1, 0, 0)))
        heading = context.by_value(arrived.x - start.x)
        verdict.blame(only, heading != 0, Cause.RUNAWAY, heading)
        return verdict._replace(iterations=approach.iterations)
    is_final = context.is_capped and approach.is_exhausted[0]
    settings = replace(context.settings, max_iter=0 if is_final else 30)
    finish = newton_cg(problems, approach.x, settings, np.random.default_rng(context.seed))
    verdict = _matrix_free_verdict(problems, finish, context)
    verdict.iterations[:] += approach.iterations
    return verdict


def _matrix_free_verdict(problems: Batch, finish: Finish, context: Context) -> Verdict:
    verdict = blank_verdict(context.layout, finish.point, np.zeros((1, 0, 0)))
    verdict.iterations[:], verdict.decrement[:] = finish.iterations, finish.decrement
    only, free = np.zeros(1, int), ~problems.held
    if not finish.is_stationary:
        verdict.blame(only, context.by_value(free), Cause.EXHAUSTED)
        return verdict
    # Without curvature, a slope shows a coordinate that has come to rest against its bound.
    is_flat = finish.is_idle & free & (finish.point.gradient == 0)
    drift = np.where(finish.is_idle, np.sign(finish.point.gradient), finish.drift) * free
    signs = context.by_value(drift)
    meets_bound = context.by_value(np.isfinite(np.where(drift > 0, problems.upper, problems.lower)))
    verdict.blame(only, (signs != 0) & meets_bound, Cause.BOUND, signs)
    verdict.blame(only, (signs != 0) & ~meets_bound, Cause.DIVERGING, signs)
    verdict.blame(only, context.by_value(is_flat), Cause.FLAT)
    verdict.redundant[:] = is_flat.sum()
    return verdict
