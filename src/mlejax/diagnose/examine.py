"""From where a solver stopped to a verdict. Only what fails the certificate pays for probes."""

from dataclasses import replace

import numpy as np

from mlejax.diagnose.ladders import Ladder, climb_ladders
from mlejax.diagnose.roughness import Roughness, leans_on_kinks, looks_rough, poles, roughness
from mlejax.diagnose.suspects import suspects, weakly_pressed
from mlejax.diagnose.verdict import Cause, Context, Verdict, blank_verdict
from mlejax.evaluate.objective import Point
from mlejax.solve.certificate import NOISE_LIMITED, Certificate, certify, own_scale
from mlejax.solve.evolution import evolve
from mlejax.solve.newton import newton
from mlejax.solve.problem import Ending, Problems, Solution, put, take
from mlejax.solve.quadratic import diagonal
from mlejax.solve.steps import BLURRED, resolution

_ROUNDS = 5  # of finding a higher point and solving again
_HOLDING_ROUNDS = 12
_NEARLY_STATIONARY = 1e-3
_EVOLUTION_WORK = 2e10


def diagnose(
    problems: Problems,
    solution: Solution,
    start: np.ndarray,
    context: Context,
    certificate: Certificate | None = None,
    rounds: int = _ROUNDS,
) -> Verdict:
    """The verdict on each solution, after going on from any higher point that probing finds."""
    case = _Case(problems, solution, start, context, certificate)
    case.close_hopeless()
    case.probe_roughness()
    case.probe_flatness()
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


def unfinished(problems: Problems, solution: Solution, context: Context) -> Verdict:
    """The verdict on solutions that were stopped far from a maximum."""
    point = take(solution.point, np.arange(len(solution.ending)))
    verdict = blank_verdict(context.layout, point, np.zeros_like(point.information))
    named = context.at_homes(_furthest(problems, point))
    verdict.blame(np.arange(len(point.x)), named != 0, Cause.EXHAUSTED, named)
    return verdict._replace(iterations=solution.iterations, decrement=solution.decrement)


def _furthest(problems: Problems, point: Point) -> np.ndarray:
    """The sign of the slope for the coordinates that are furthest from a maximum, else 0."""
    pull = np.where(problems.held, 0.0, point.gradient / own_scale(point) + 1e-300)
    return np.sign(pull) * (np.abs(pull) >= 0.01 * np.abs(pull).max(1, keepdims=True))


class _Case:
    """The state of one round of diagnosis. Problems stay `is_open` until they are explained."""

    def __init__(
        self,
        problems: Problems,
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

    def hold(self, i: np.ndarray, held: np.ndarray, probe: float = 1e-4) -> None:
        """Solve and certify problems `i` again with exactly the coordinates `held`."""
        self.held[i] = held
        problems = self.problems[i].holding(held)
        again = newton(problems, take(self.point, i), self.settings)
        put(self.point, i, again.point)
        self.solution.ending[i], self.solution.decrement[i] = again.ending, again.decrement
        put(self.certificate, i, certify(problems, again.point, self.settings.tol, probe))

    def close(self, i: np.ndarray, coordinates: np.ndarray, cause: Cause) -> None:
        """Blame the nonzero `coordinates`, whose signs say where they are heading, and stop."""
        placed = self.context.at_homes(np.sign(coordinates))
        self.verdict.blame(i, placed != 0, cause, placed)
        self.is_open[i] = False

    def give_up(self, i: np.ndarray, cause: Cause) -> None:
        self.close(i, _furthest(self.problems[i], take(self.point, i)), cause)

    def resume(self, i: np.ndarray, x: np.ndarray) -> None:
        self.has_higher[i], self.higher[i], self.is_open[i] = True, x, False

    def close_hopeless(self) -> None:
        ending, point = self.solution.ending, self.point
        if (i := np.flatnonzero(ending == Ending.RUNAWAY)).size:
            x, start, lower, upper = (
                point.x[i],
                self.start[i],
                self.problems.lower,
                self.problems.upper,
            )
            shrink = np.minimum(start - lower, upper - start) / np.minimum(x - lower, upper - x)
            growth = np.fmax(shrink - 1, np.abs(x - start) / (1 + np.abs(start)))
            is_fast = np.log1p(growth) >= 0.5 * np.log1p(growth).max(1, keepdims=True)
            self.close(
                i, np.where(x < start, -1, 1) * (is_fast & ~self.problems.held[i]), Cause.RUNAWAY
            )
        is_out = (ending == Ending.EXHAUSTED) | (
            (ending == Ending.STALLED) & self.context.is_capped
        )
        is_final = self.context.is_capped | (self.solution.decrement > 10 * _NEARLY_STATIONARY)
        if not self.context.has_switches or self.context.is_capped:
            i = np.flatnonzero(is_out & is_final & ~self.certificate.is_regular)
            self.give_up(i, Cause.EXHAUSTED)

    def is_stuck(self) -> np.ndarray:
        has_stopped = np.isin(self.solution.ending, (Ending.STALLED, Ending.EXHAUSTED))
        is_noise = self.solution.decrement < _NEARLY_STATIONARY
        return self.is_open & ~self.certificate.is_regular & has_stopped & ~is_noise

    def probe_roughness(self) -> None:
        self.close_poles_at_bounds(resolution(self.point, self.certificate.free) > BLURRED)
        is_regular, stuck = self.certificate.is_regular, self.is_stuck()
        wanted = stuck | (self.is_open & ~is_regular & self.context.has_switches)
        if self.context.has_switches and (i := np.flatnonzero(self.is_open & is_regular)).size:
            wanted[i] = looks_rough(
                self.problems[i], take(self.point, i), take(self.certificate, i)
            )
        if (i := np.flatnonzero(wanted)).size:
            found = roughness(self.problems[i], take(self.solution, i), ~is_regular[i])
            if (k := np.flatnonzero(found.edge.any(1))).size:
                self.close_poles(i[k], found.edge[k], found.gap[k], only=found.edge[k] != 0)
            is_rough = (found.is_kink | (found.edge != 0)).any(1) & self.is_open[i]
            if is_rough.any():
                self.settle_rough(i[is_rough], take(found, is_rough))
        self.close_poles_at_bounds(self.is_stuck())

    def close_poles_at_bounds(self, wanted: np.ndarray) -> None:
        if (i := np.flatnonzero(wanted & self.is_open)).size:
            self.close_poles(i, *np.zeros((2, *self.held[i].shape)), only=True)

    def close_poles(
        self, i: np.ndarray, edge: np.ndarray, gap: np.ndarray, only: np.ndarray | bool
    ) -> None:
        found = only * poles(self.problems[i].holding(self.held[i]), take(self.point, i), edge, gap)
        self.close(i[found.any(1)], found[found.any(1)], Cause.POLE)

    def settle_rough(self, i: np.ndarray, found: Roughness) -> None:
        """Reach the maximum without derivatives, and see what is still rough there."""
        problems, context = self.problems[i], self.context
        evaluations = _EVOLUTION_WORK / (problems.objective.cost + 3e5)
        rng = np.random.default_rng(context.seed)
        best = evolve(problems, self.point.x[i], self.point.value[i], found.reach, evaluations, rng)
        put(self.point, i, problems.at(best.x))
        found = roughness(problems, take(self.solution, i), np.ones(len(i), bool))
        rough = found.is_kink | (found.edge != 0)
        self.close_poles(i, found.edge, found.gap, only=found.edge != 0)
        if (is_smooth := ~rough.any(1)).any():
            self.resume(i[is_smooth], best.x[is_smooth])
        if not (k := np.flatnonzero(self.is_open[i])).size:
            return
        i, found, rough = i[k], take(found, k), rough[k]
        self.hold(i, rough)
        kinks = found.is_kink.copy()
        if kinks.any():
            covariance = take(self.certificate, i).covariance
            kinks |= leans_on_kinks(self.problems[i], take(self.point, i), covariance, found)
        self.verdict.blame(i, context.at_homes(kinks), Cause.KINK)
        edges = context.at_homes(found.edge)
        self.verdict.blame(i, edges != 0, Cause.EDGE, edges)
        unsettled = ~best.is_settled[k]
        self.close(
            i[unsettled], 1.0 * (~rough & ~self.problems.held[i])[unsettled], Cause.EXHAUSTED
        )

    def probe_flatness(self) -> None:
        rough = self.held.copy()
        for _ in range(_HOLDING_ROUNDS):
            if not (i := np.flatnonzero(self.is_open & ~self.certificate.is_regular)).size:
                break
            problems = self.problems[i].holding(self.held[i])
            more = suspects(problems, take(self.point, i), take(self.certificate, i))
            self.hold(i, self.held[i] | more)
        self.give_up(np.flatnonzero(self.is_open & ~self.certificate.is_regular), Cause.STALLED)
        on_bound = ~self.certificate.free & ~self.problems.held & ~self.held
        suspected = (self.held & ~rough) | weakly_pressed(self.point, on_bound)
        if (i := np.flatnonzero(self.is_open & suspected.any(1))).size:
            given = self.problems[i].holding(rough[i]), take(self.solution, i)
            details = take(self.certificate, i).covariance, self.start[i], suspected[i]
            down, up = (climb_ladders(*given, *details, side, self.settings) for side in (-1, 1))
            self.read_ladders(i, suspected[i], down, up)

    def read_ladders(self, i: np.ndarray, suspected: np.ndarray, down: Ladder, up: Ladder) -> None:
        row, j = np.nonzero(suspected)
        owner, layout = i[row], self.context.layout
        x = self.point.x[owner]
        own = x[np.arange(len(j)), j]
        # A ladder cannot leave the bounds, so that side neither falls nor is level.
        at_lower, at_upper = own <= self.problems.lower[j], own >= self.problems.upper[j]
        flat_down, flat_up = ~down.falls & ~at_lower, ~up.falls & ~at_upper
        is_level = (down.starts_level & ~at_lower) | (up.starts_level & ~at_upper)
        is_identified = ~flat_down & ~flat_up & ~is_level

        rise = np.maximum(down.rise, up.rise)
        order = np.argsort(rise)[np.sort(rise) > 0]
        self.resume(
            owner[order], np.where((up.rise > down.rise)[:, None], up.last, down.last)[order]
        )
        released = np.zeros_like(suspected)
        released[row, j] = is_identified & self.held[owner, j] & self.is_open[owner]
        if (k := np.flatnonzero(released.any(1))).size:
            self.release(i[k], released[k])

        side = np.where(flat_up | (~flat_down & up.starts_level & ~at_upper), 1, -1)
        ahead = Ladder(*(np.where(side > 0, u.T, d.T).T for d, u in zip(down, up, strict=True)))
        behind = Ladder(*(np.where(side > 0, d.T, u.T).T for d, u in zip(down, up, strict=True)))
        values = layout.natural(x)
        shift = layout.natural(ahead.level) - values
        covariance = layout.natural_covariance(x, take(self.certificate, owner).covariance)
        moves = np.abs(shift) > 1e-2 * np.sqrt(diagonal(covariance)) + 1e-6 * np.abs(values)
        home = np.arange(values.shape[1]) == layout.homes[j, None]
        is_made_up_for = (moves & ~home).any(1) & behind.starts_level & ~behind.is_gradual
        runs_off = (flat_down != flat_up) & ~is_made_up_for & ~at_lower & ~at_upper
        is_flat = ~is_identified & ~runs_off
        moves |= home & ~moves.any(1, keepdims=True)
        shift = np.where(shift == 0, side[:, None], shift)
        meets_bound = np.isfinite(
            np.where(side > 0, self.problems.upper[j], self.problems.lower[j])
        )
        for chosen, named, cause in (
            (is_flat, moves, Cause.FLAT),
            (runs_off & meets_bound, home, Cause.BOUND),
            (
                runs_off,
                moves & ~(meets_bound[:, None] & (home | (np.abs(shift) < 1e-6))),
                Cause.DIVERGING,
            ),
        ):
            chosen = chosen & self.is_open[owner]
            self.verdict.blame(owner[chosen], named[chosen], cause, shift[chosen])
        np.add.at(self.verdict.redundant, owner, is_flat)
        self.verdict.retreat[owner[runs_off]] = behind.last[runs_off]

    def release(self, i: np.ndarray, released: np.ndarray) -> None:
        """Free suspects whose profile falls on both sides, if a closer look certifies them."""
        before = self.held[i]
        self.hold(i, before & ~released, probe=1e-7)  # for curvature that changes quickly
        if (failed := ~self.certificate.is_regular[i]).any():
            self.hold(i[failed], (before & ~released)[failed], probe=1e-2)  # for a noisy function
        if (failed := ~self.certificate.is_regular[i]).any():
            is_far = self.solution.decrement[i] > 100 * NOISE_LIMITED
            self.give_up(i[failed & is_far], Cause.STALLED)
            self.hold(i[failed], before[failed])
            self.verdict.blame(i[failed], self.context.at_homes(released[failed]), Cause.SINGULAR)

    def finished(self) -> Verdict:
        x, problems = self.point.x, self.problems
        outward = np.where(problems.held, 0, 1 * (x >= problems.upper) - 1 * (x <= problems.lower))
        placed = self.context.at_homes(outward * self.is_open[:, None])
        self.verdict.blame(np.arange(len(x)), placed != 0, Cause.BOUND, placed)
        return self.verdict._replace(
            covariance=self.certificate.covariance,
            iterations=self.solution.iterations,
            decrement=self.solution.decrement,
        )
