"""Finding the best maximum of one dataset, with a sample of its rows as a pilot if it is large."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from mlejax.compile.derivatives import Kind
from mlejax.compile.kernels import HEAVY
from mlejax.diagnose.examine import diagnose
from mlejax.diagnose.search import Rival, search, settle
from mlejax.diagnose.verdict import Cause, Context, Verdict, blank_verdict
from mlejax.fitting.options import Options
from mlejax.fitting.solvers import solve, solve_without_hessian
from mlejax.objective.threads import serial_blas
from mlejax.solve.feasible import finite_start
from mlejax.solve.newton import newton
from mlejax.solve.problem import Batch
from mlejax.solve.subsample import steer

_PILOT_ROWS = 4096
_SAMPLE_BYTES = 2**27
_DEVICE_SAMPLE_BYTES = 2**30  # where a pass costs far more than a step on the host
Outcome = tuple[Verdict, list[Rival]]


def best_maximum(
    problems: Batch, start: np.ndarray, options: Options, context: Context, is_dense: bool
) -> Outcome | None:
    """The verdict and its rivals, or None if the likelihood is finite nowhere near `start`."""
    # With very many parameters, the factorisations are the work and should have all cores.
    is_threaded = problems.objective.rows > 4096 and start.shape[1] < 1000
    rng, objective = np.random.default_rng(options.seed), problems.objective
    if objective.cost > HEAVY:
        context = replace(context, settings=replace(context.settings, polish=False))
    with serial_blas if is_threaded else nullcontext():
        if is_dense and options.solver == "auto" and not context.is_capped:
            rows = _round_size(max(_PILOT_ROWS, 20 * start.shape[1]))
            if objective.rows >= 3 * rows and (sample := objective.sample(rows, rng)):
                pilot = replace(problems, objective=sample)
                if outcome := _piloted(problems, pilot, start, options, context, rng):
                    return outcome
        point = finite_start(problems, start, Kind.HESSIAN if is_dense else Kind.GRADIENT, rng)
        if point.value[0] == -np.inf:
            return None
        counts = np.array([float(objective.rows)])
        if not is_dense:
            return solve_without_hessian(problems, point, options, context, counts), []
        verdict = solve(problems, point, options, context, counts)
        return _searched(problems, verdict, point.x, options, context)


def _searched(
    problems: Batch, verdict: Verdict, start: np.ndarray, options: Options, context: Context
) -> Outcome:
    if options.starts == 1:
        return verdict, []
    if options.starts != "auto":
        return search(problems, verdict, start, context, options.starts - 1)
    # The search climbs by Newton steps, which must not cover for a solver that the user chose.
    if verdict.is_maximum[0] or options.solver in ("auto", "newton"):
        return search(problems, verdict, start, context, None)
    return verdict, []


def _piloted(
    problems: Batch,
    pilot: Batch,
    start: np.ndarray,
    options: Options,
    context: Context,
    rng: Generator,
) -> Outcome | None:
    """None if the pilot is of no help."""
    quiet = replace(context, settings=replace(context.settings, observe=None, polish=False))
    point = finite_start(pilot, start, Kind.HESSIAN, rng)
    solution = newton(pilot, point, quiet.settings)
    # A likelihood of 1 means that the sample missed every one of some rare events.
    if point.value[0] == -np.inf or -1e-6 < solution.point.value[0] <= 0:
        return None
    first = diagnose(pilot, solution, point.x, quiet)

    @np.errstate(all="ignore")
    def look_around() -> Outcome:
        return _searched(pilot, first, point.x, options, quiet)

    def on_all_rows(sketch: Verdict) -> Verdict | None:
        if not sketch.is_maximum[0]:
            return None
        causes = sketch.causes[:, context.layout.value_of_coordinate]
        # What runs off or is flat in a few rows may be well determined by all of them.
        x = np.where(causes == Cause.NONE, sketch.point.x, start)
        is_smooth = not np.isin(causes, (Cause.KINK, Cause.EDGE)).any()
        return _from_nearby(problems, x, start, context, pilot, rng if is_smooth else None)

    whole = problems.objective
    if whole.is_on_device and not whole.spans_processes and not first.causes.any():
        # The search seldom finds more, so the device need not wait for it.
        with ThreadPoolExecutor(1) as host:
            searching, verdict = host.submit(look_around), on_all_rows(first)
        sketch, rivals = searching.result()
        verdict = verdict if sketch is first else on_all_rows(sketch)
    else:
        sketch, rivals = look_around()
        verdict = on_all_rows(sketch)
    if verdict is None or not verdict.is_maximum[0]:
        return None
    return settle(problems, verdict, start, context, rivals) if rivals else (verdict, [])


def _from_nearby(
    problems: Batch,
    x: np.ndarray,
    start: np.ndarray,
    context: Context,
    pilot: Batch,
    rng: Generator | None,
) -> Verdict | None:
    objective, size = problems.objective, x.shape[1]
    point, iterations = None, 0
    if rng and objective.cost > HEAVY:
        rows = np.clip(2000 * size, objective.rows / 64, objective.rows / 14)
        most = _SAMPLE_BYTES
        if objective.is_on_device:
            rows, most = objective.rows / 16, _DEVICE_SAMPLE_BYTES
        rows = _round_size(min(rows, most / (8 * size + 16)))
        is_pilot_enough = rows <= 2 * pilot.objective.rows
        sample = pilot.objective if is_pilot_enough else objective.sample(rows, rng)
        assert sample is not None
        share = sample.rows / objective.rows
        sampled = replace(problems, objective=sample)
        point, iterations, certificate = steer(problems, sampled, share, x, context.settings)
        if point and certificate and certificate.is_regular[0]:
            verdict = blank_verdict(context.layout, point, certificate.covariance)
            return verdict._replace(iterations=np.array([iterations]))
    point = point or problems.at(x)
    if point.value[0] == -np.inf:
        return None
    solution = newton(problems, point, context.settings)
    solution.iterations[:] += iterations
    return diagnose(problems, solution, start, context)


def _round_size(rows: float) -> int:
    """A nearby size for a sample, one of few, so that samples share their kernels."""
    return 2 ** round(np.log2(rows))
