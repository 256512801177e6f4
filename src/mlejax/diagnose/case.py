"""The state of one round of diagnosis, which the probes share."""

from dataclasses import replace

import numpy as np

from mlejax.diagnose.verdict import Cause, Context, Verdict, blank_verdict
from mlejax.objective.interface import Point
from mlejax.parameters.layout import Layout
from mlejax.parameters.transforms import Simplex
from mlejax.solve import tolerances as tols
from mlejax.solve.certificate import Certificate, certify, own_scale
from mlejax.solve.newton import newton
from mlejax.solve.problem import Batch, Ending, Solution, put, take


class Case:
    """Each problem `is_open` until it is explained. Methods take their positions, `i`."""

    def __init__(
        self,
        problems: Batch,
        solution: Solution,
        start: np.ndarray,
        context: Context,
        certificate: Certificate | None,
    ) -> None:
        count = len(start)
        self.problems, self.start, self.context = problems, start, context
        self.settings = replace(context.settings, observe=None)
        self.solution = take(solution, np.arange(count))
        self.point = self.solution.point
        self.certificate = certificate or certify(problems, self.point, self.settings.tol)
        self.verdict = blank_verdict(context.layout, self.point, np.empty(0))
        self.held = np.zeros_like(problems.held)  # by the diagnosis
        self.is_open = np.ones(count, bool)
        self.has_higher, self.higher = np.zeros(count, bool), self.point.x.copy()

    @property
    def is_unexplained(self) -> np.ndarray:
        return self.is_open & ~self.certificate.is_regular

    @property
    def is_stuck(self) -> np.ndarray:
        """Whether the solver stopped with more slope left than noise would account for."""
        has_stopped = np.isin(self.solution.ending, (Ending.STALLED, Ending.EXHAUSTED))
        # Noise in a curvature can inflate the decrement, so cap it by the gain up to a near bound.
        point, free, decrement = self.point, self.certificate.free, self.solution.decrement
        slope = np.abs(point.gradient) * free
        to_bound = slope * self.problems.margin(point.x)  # the gain, to first order
        available = np.fmin(to_bound, (slope / own_scale(point)) ** 2).sum(1)
        is_near_bound = ((to_bound < tols.NEARLY_STATIONARY) & free).any(1)
        left = np.where(is_near_bound, np.minimum(available, decrement), decrement)
        return self.is_unexplained & has_stopped & ~(left < tols.NEARLY_STATIONARY)

    def hold(self, i: np.ndarray, held: np.ndarray, probe: float = tols.PROBE) -> None:
        """Solve and certify again with exactly the coordinates `held`."""
        self.held[i] = held
        problems = self.problems[i].holding(held)
        again = newton(problems, take(self.point, i), self.settings)
        put(self.point, i, again.point)
        self.solution.ending[i], self.solution.decrement[i] = again.ending, again.decrement
        put(self.certificate, i, certify(problems, again.point, self.settings.tol, probe))

    def blame(self, i: np.ndarray, coordinates: np.ndarray, cause: Cause) -> None:
        """Blame the nonzero `coordinates`, whose signs say where they are heading."""
        placed = self.context.by_value(np.sign(1.0 * coordinates))
        self.verdict.blame(i, placed != 0, cause, placed)

    def close(self, i: np.ndarray, coordinates: np.ndarray, cause: Cause) -> None:
        self.blame(i, coordinates, cause)
        self.is_open[i] = False

    def give_up(self, i: np.ndarray, cause: Cause) -> None:
        self.close(i, furthest(self.problems[i], take(self.point, i)), cause)

    def resume(self, i: np.ndarray, x: np.ndarray) -> None:
        """Leave these problems to another round, which starts from the higher points `x`."""
        self.has_higher[i], self.higher[i], self.is_open[i] = True, x, False

    def finished(self) -> Verdict:
        blame_bounds(self.verdict, self.problems.held | ~self.is_open[:, None], self.context)
        return self.verdict._replace(
            covariance=self.certificate.covariance,
            iterations=self.solution.iterations,
            decrement=self.solution.decrement,
        )


def blame_bounds(verdict: Verdict, is_exempt: np.ndarray, context: Context) -> None:
    """Blame the coordinates that are on a bound."""
    x, (lower, upper) = verdict.point.x, context.layout.box
    outward = context.by_value(np.where(is_exempt, 0.0, 1.0 * (x >= upper) - (x <= lower)))
    verdict.blame(np.arange(len(x)), outward != 0, Cause.BOUND, outward)
    _name_empty_shares(verdict, context.layout)


def _name_empty_shares(verdict: Verdict, layout: Layout) -> None:
    """When a share of a simplex takes all that is left, the later ones are those on a bound."""
    for leaf in layout.leaves.values():
        if not isinstance(leaf.transform, Simplex):
            continue
        causes, signs = verdict.causes[:, leaf.elements], verdict.signs[:, leaf.elements]
        takes_rest = (causes == Cause.BOUND) & (signs > 0)
        is_empty = np.cumsum(takes_rest, axis=1) > takes_rest
        verdict.redundant[:] -= (is_empty & (causes == Cause.FLAT)).sum(1)
        is_whole = layout.natural(verdict.point.x)[:, leaf.elements] > 1 - tols.CERTAIN
        causes[takes_rest & ~is_whole] = Cause.NONE
        causes[is_empty], signs[is_empty] = Cause.BOUND, -1


def furthest(problems: Batch, point: Point) -> np.ndarray:
    """The sign of the slope for the coordinates that are furthest from a maximum, else 0."""
    pull = np.where(problems.held, 0.0, point.gradient / own_scale(point) + tols.TINY)
    return np.sign(pull) * (np.abs(pull) >= tols.WORTH_BLAMING * np.abs(pull).max(1, keepdims=True))
