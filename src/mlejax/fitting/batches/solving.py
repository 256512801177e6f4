"""Fitting many datasets: the compiled solver first, then the careful one for what it leaves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.diagnose.roughness import looks_rough
from mlejax.diagnose.verdict import Context
from mlejax.fitting.batches.compiled import Chunk, LaneObjective, Slopes, brief
from mlejax.fitting.batches.on_devices import DeviceSolver
from mlejax.fitting.batches.tally import Tally
from mlejax.fitting.log import Progress
from mlejax.fitting.options import Options
from mlejax.fitting.single import best_maximum
from mlejax.fitting.solvers import solve
from mlejax.objective.threads import cores, in_parallel
from mlejax.parameters.starts import Start
from mlejax.solve.certificate import stationary
from mlejax.solve.feasible import finite_start
from mlejax.solve.lockstep import Lane, Status, starting_table
from mlejax.solve.problem import Batch, take

Result = TypeVar("Result")

_STRAGGLING = 1 / 4  # the share of its lanes that a group on the host leaves running
_DEEP = 1e-6  # of the start's distance from a bound
_HOST_VALUES = 2**17  # in the Hessians of the datasets that the careful solver takes at once


def solve_datasets(
    objective: LaneObjective,
    start: Start,
    options: Options,
    context: Context,
    tally: Tally,
    progress: Progress,
    datasets: np.ndarray,
) -> None:
    """Solve and diagnose `datasets`, recording everything in `tally`."""
    work, left = _Work(objective, start, options, context, tally, progress), datasets
    most = max(1, _HOST_VALUES // start.x.shape[1] ** 2)
    is_searching = options.starts not in ("auto", 1)
    if objective.rules and options.solver in ("auto", "newton") and not is_searching:
        left = work.solve_compiled(datasets)
        if work.needs_absorbing_zeros(left[tally.iterations[left] < 0], len(datasets)):
            left = work.solve_compiled(left)
        if context.has_switches:
            certified = datasets[tally.stage[datasets] == Status.CERTIFIED]
            left = np.concatenate([left, *work.in_batches(work.rough, certified, most)])
    left = tally.without_bad_data(left)
    work = replace(work, objective=objective.for_only(1 if is_searching else len(left)))
    finish, most = (work.search, 1) if is_searching else (work.solve_carefully, most)
    for count in work.in_batches(finish, left, most):
        progress.advance(count)


def _columns(table: np.ndarray, part: slice) -> np.ndarray:
    return table[:, part]


@dataclass(frozen=True)
class _Work:
    """The steps of `solve_datasets`. Each takes the numbers of the datasets to work on."""

    objective: LaneObjective
    start: Start
    options: Options
    context: Context
    tally: Tally
    progress: Progress

    def problems(self, chosen: np.ndarray) -> Batch:
        return Batch.within(self.context.layout.box, self.objective, self.start.held, chosen)

    def starts(self, chosen: np.ndarray) -> np.ndarray:
        x = self.start.x
        return x[chosen] if len(x) > 1 else np.repeat(x, len(chosen), axis=0)

    def in_batches(
        self, step: Callable[[np.ndarray], Result], chosen: np.ndarray, most: int
    ) -> Iterator[Result]:
        def quietly(batch: np.ndarray) -> Result:
            with np.errstate(all="ignore"):
                return step(batch)

        count = max(-(-len(chosen) // most), min(cores(), len(chosen) // 256))
        apply = map if self.objective.form.likelihood.calls_lapack else in_parallel
        return apply(quietly, np.array_split(chosen, count) if count else [])

    def solve_compiled(self, chosen: np.ndarray) -> np.ndarray:
        """Returns the datasets that were not certified."""
        objective, uncertified = self.objective, list[np.ndarray]()
        if objective.is_on_device:
            needs_matrices = self.options.cov != "observed" or not self.context.layout.is_plain
            given = objective, self.start.x, self.tally, needs_matrices, self.progress.advance
            return DeviceSolver(*given)(chosen)
        table = self._starting_tables(chosen)
        # A group does not wait for its slowest lanes. They go on later, among others like them.
        while len(chosen):
            stragglers = int(_STRAGGLING * objective.lanes) * (len(chosen) > 4 * objective.lanes)
            chunks = objective.solve(table, chosen, stragglers, self._record)
            left, running, tables = zip(*chunks, strict=True)
            uncertified += left
            chosen, table = np.concatenate(running), partial(_columns, np.hstack(tables))
        return np.concatenate(uncertified)

    def _starting_tables(self, chosen: np.ndarray) -> Callable[[slice], np.ndarray]:
        if len(self.start.x) > 1:
            return lambda part: starting_table(self.starts(chosen[part]).T)
        common = starting_table(self.starts(chosen[: self.objective.chunk]).T)
        return lambda part: common[:, : len(chosen[part])]

    def _record(
        self, datasets: np.ndarray, table: np.ndarray, derivatives: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The datasets that are left to the host, those still running, and the latter's table."""
        lane = Lane.of(table)
        self.tally.record_chunk(
            Chunk._make([datasets, *brief(lane)]), Slopes(lane.trial, derivatives)
        )
        self.progress.advance(int((lane.status == Status.CERTIFIED).sum()))
        running = np.flatnonzero(lane.status == Status.RUNNING)
        return datasets[lane.status > Status.CERTIFIED], datasets[running], table[:, running]

    def needs_absorbing_zeros(self, unstarted: np.ndarray, count: int) -> bool:
        """Whether many of `count` datasets failed to start only because of NaN slopes."""
        if len(unstarted) <= count / 4 or self.objective.absorbs_zeros:
            return False
        for one in unstarted[:4, None]:
            self.problems(one).at(self.starts(one))
        return self.objective.absorbs_zeros

    def rough(self, chosen: np.ndarray) -> np.ndarray:
        problems = self.problems(chosen)
        point = problems.at(self.tally.x[chosen])
        return chosen[looks_rough(problems, point, stationary(problems, point, 1.0))]

    def solve_carefully(self, chosen: np.ndarray) -> int:
        """Go on from where the compiled solver came near to something, and else from the start."""
        tally, problems, origin = self.tally, self.problems(chosen), self.starts(chosen)
        is_near = np.isin(tally.stage[chosen], (Status.LEVELLING, Status.CERTIFIED))
        # Unless it is closing on a bound, what has run far from one may be stuck on a plateau.
        now, before = problems.margin(tally.x[chosen]), problems.margin(origin)
        is_near &= (now < before / 1000).any(1) | ~(now > 10 * before).any(1)
        x = np.where(is_near[:, None], tally.x[chosen], origin)
        # A long step may have leapt into the rounding beside a bound, so it is approached again.
        is_levelling = is_near & (tally.stage[chosen] == Status.LEVELLING)
        x = np.where(is_levelling[:, None] & (now < _DEEP * before), x + (origin - x) * _DEEP, x)
        point = finite_start(problems, x, Kind.HESSIAN, np.random.default_rng(self.options.seed))
        origin = np.where(is_near[:, None], origin, point.x)
        good = point.value > -np.inf
        tally.reject(chosen[~good])
        if good.any():
            rows = np.full(good.sum(), float(self.objective.rows))
            point, origin = take(point, good), origin[good]
            verdict = solve(problems[good], point, self.options, self.context, rows, origin)
            verdict.iterations[:] += (is_near * tally.iterations[chosen])[good].astype(int)
            tally.record(chosen[good], verdict)
        return len(chosen)

    def search(self, one: np.ndarray) -> int:
        problems, start = self.problems(one), self.starts(one)
        outcome = best_maximum(problems, start, self.options, self.context, True)
        if outcome is None:
            self.tally.reject(one)
        else:
            self.tally.record(one, *outcome)
        return 1
