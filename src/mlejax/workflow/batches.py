"""Fitting many datasets: the compiled solver first, then the careful one for what it leaves."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mlejax.declare.starts import Start
from mlejax.diagnose.roughness import looks_rough
from mlejax.diagnose.verdict import Context
from mlejax.evaluate.threads import cores, in_parallel
from mlejax.solve.batch import Chunk, LaneObjective, rules_for
from mlejax.solve.certificate import stationary
from mlejax.solve.feasible import finite_start
from mlejax.solve.lockstep import Status
from mlejax.solve.problem import Problems, take
from mlejax.workflow.log import Progress
from mlejax.workflow.maximise import maximise
from mlejax.workflow.options import Options
from mlejax.workflow.solvers import solve
from mlejax.workflow.tally import Tally

_COMPILED_ITERATIONS = 60
_STRAGGLING = 32  # a chunk stops when no more than one lane in this many is running
_HOST_VALUES = 2**17  # in the Hessians of the datasets that the careful solver takes at once


def solve_datasets(
    objective: LaneObjective,
    datasets: np.ndarray,
    start: Start,
    options: Options,
    context: Context,
    tally: Tally,
    progress: Progress,
) -> None:
    """Solve and diagnose `datasets`, recording everything in `tally`."""
    lower, upper = context.layout.box

    def problems(chosen: np.ndarray) -> Problems:
        held = np.broadcast_to(start.held, (len(chosen), len(lower)))
        return Problems(objective, lower, upper, chosen, held)

    def starts(chosen: np.ndarray) -> np.ndarray:
        return start.x[chosen] if len(start.x) > 1 else np.repeat(start.x, len(chosen), axis=0)

    def careful(chosen: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            is_near = (tally.stage[chosen] == Status.LEVELLING) | (
                tally.stage[chosen] == Status.CERTIFIED
            )
            own, origin = problems(chosen), starts(chosen)
            x = np.where(is_near[:, None], tally.x[chosen], origin)
            point = finite_start(own, x, "hessian", np.random.default_rng(options.seed))
            good = point.value > -np.inf
            tally.reject(chosen[~good])
            if good.any():
                rows = np.full(good.sum(), float(objective.rows))
                verdict = solve(
                    own[good],
                    take(point, good),
                    options,
                    context,
                    rows,
                    np.where(is_near[:, None], origin, point.x)[good],
                )
                verdict.iterations[:] += (is_near * tally.iterations[chosen])[good].astype(int)
                tally.record(chosen[good], verdict)

    def searched(chosen: np.ndarray) -> None:
        outcome = maximise(problems(chosen), starts(chosen), options, context, True)
        tally.record(chosen, outcome[0], outcome[1]) if outcome else tally.reject(chosen)

    def rough(chosen: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            own = problems(chosen)
            point = own.at(tally.x[chosen])
            return chosen[looks_rough(own, point, stationary(own, point, 1.0))]

    def in_batches(function: Callable[[np.ndarray], Any], chosen: np.ndarray, most: int) -> Any:
        count = max(-(-len(chosen) // most), min(cores(), len(chosen) // 256))
        apply = map if objective.form.likelihood.calls_lapack else in_parallel
        batches = np.array_split(chosen, count) if count else []
        return zip(batches, apply(function, batches), strict=True)

    most, left = max(1, _HOST_VALUES // len(lower) ** 2), datasets
    is_searching = options.starts not in ("auto", 1)
    if objective.is_compiled and options.solver in ("auto", "newton") and not is_searching:
        left = _compiled(objective, datasets, start, context, tally, progress)
        if len(lost := left[tally.iterations[left] < 0]) > len(datasets) / 4:
            for one in lost[:4, None]:  # this finds out whether their derivatives need the cure
                problems(one).at(starts(one))
            if objective.needs_cure:
                left = _compiled(objective, left, start, context, tally, progress)
        if context.has_switches:
            certified = datasets[tally.stage[datasets] == Status.CERTIFIED]
            left = np.concatenate(
                [left, *(found for _, found in in_batches(rough, certified, most))]
            )
    left = tally.without_bad_data(left)
    for batch, _ in in_batches(
        searched if is_searching else careful, left, 1 if is_searching else most
    ):
        progress.advance(len(batch))


def _compiled(
    objective: LaneObjective,
    datasets: np.ndarray,
    start: Start,
    context: Context,
    tally: Tally,
    progress: Progress,
) -> np.ndarray:
    """Run the compiled solver. Returns the datasets that it did not certify."""
    settings, left, uncertified = context.settings, datasets, []
    lower, upper = context.layout.box
    limit = min(settings.max_iter, _COMPILED_ITERATIONS)

    def use(chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        tally.record_chunk(chunk)
        is_open = chunk.brief[:, 0] != Status.CERTIFIED
        progress.advance(len(is_open) - int(is_open.sum()))
        return chunk.datasets[is_open], chunk.brief[is_open, 0]

    # A chunk does not wait for its slowest lanes. They start again, among others like them.
    for is_last in (False, False, True):
        is_last = is_last or len(left) <= 2 * objective.lanes
        rules = rules_for(
            lower,
            upper,
            start.held,
            settings.tol,
            limit,
            0 if is_last else objective.lanes // _STRAGGLING,
        )
        x = start.x[left] if len(start.x) > 1 else start.x
        still_open, status = map(
            np.concatenate, zip(*objective.solve(x, left, rules, use), strict=True)
        )
        is_again = (status == Status.RUNNING) & (not is_last)
        uncertified.append(still_open[~is_again])
        if not len(left := still_open[is_again]):
            break
    return np.concatenate(uncertified)
