"""Solvers that use gradients alone: L-BFGS, and any optax optimizer.

They move in the unconstrained coordinates of `charts`, and only bring a fit near its maximum.
Whether it has arrived is for the certificate to say.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.objective.interface import Point
from mlejax.solve import tolerances as tols
from mlejax.solve.charts import chart, just_inside, moved
from mlejax.solve.problem import Batch, Selection, Settings, put, take

if TYPE_CHECKING:
    import optax

_WINDOW = 100  # optax steps between looks at the progress
_MINIBATCH_PATIENCE = 5  # such windows without progress
_LINE_TRIALS = 40
Loss = Callable[[jax.Array], jax.Array]


class Approach(NamedTuple):
    x: np.ndarray
    iterations: np.ndarray
    is_exhausted: np.ndarray


@dataclass(frozen=True)
class Unconstrained:
    """The problems in coordinates y that start at zero and have no bounds."""

    problems: Batch
    origin: np.ndarray

    @classmethod
    def around(cls, problems: Batch, x: np.ndarray) -> "Unconstrained":
        inside = just_inside(x, problems.lower, problems.upper)
        return cls(problems, np.where(problems.held, x, inside))

    def __getitem__(self, index: Selection) -> "Unconstrained":
        return Unconstrained(self.problems[index], self.origin[index])

    def x(self, y: np.ndarray) -> np.ndarray:
        path = chart(self.origin, self.problems.lower, self.problems.upper, True)
        return moved(self.origin, path, np.where(self.problems.held, 0.0, y))

    def at(self, y: np.ndarray, problems: Batch | None = None) -> Point:
        point = (problems or self.problems).at(self.x(y), Kind.GRADIENT)
        rate = chart(point.x, self.problems.lower, self.problems.upper, True).rate
        gradient = np.where(self.problems.held, 0.0, point.gradient * rate)
        return point._replace(x=y, gradient=gradient)


@cache
def _lbfgs_memory() -> tuple[Callable[..., object], Callable[..., tuple[jax.Array, object]]]:
    import optax

    memory = optax.scale_by_lbfgs(memory_size=15)
    return jax.jit(jax.vmap(memory.init)), jax.jit(jax.vmap(memory.update))


def lbfgs(problems: Batch, x: np.ndarray, settings: Settings) -> Approach:
    """optax's L-BFGS directions, with a Wolfe line search on the objective."""
    space = Unconstrained.around(problems, x)
    point = space.at(np.zeros_like(x))
    init, update = _lbfgs_memory()
    state, iterations = init(point.x), np.zeros(len(x), int)
    alive = np.flatnonzero(np.isfinite(point.value))
    for _ in range(settings.max_iter):
        downhill, state = update(-point.gradient, state, point.x)
        direction = -np.asarray(downhill)
        slope = (direction * point.gradient).sum(1)
        settings.report(space.x(point.x)[0], point.value[0], np.nan, "lbfgs")
        alive = alive[((slope > 0.1 * settings.tol) & (point.value < tols.RUNAWAY))[alive]]
        if not alive.size:
            break
        found, has_moved = line_search(space[alive], take(point, alive), direction[alive])
        put(point, alive, found)
        iterations[alive] += has_moved
        alive = alive[has_moved]
    return Approach(space.x(point.x), iterations, np.isin(np.arange(len(x)), alive))


def line_search(
    space: Unconstrained, start: Point, direction: np.ndarray
) -> tuple[Point, np.ndarray]:
    """A point along each `direction` that meets the weak Wolfe conditions, by bisection."""
    count = len(direction)
    slope = (direction * start.gradient).sum(1)
    noise = tols.ROUNDING * np.abs(start.value)
    best, i = take(start, np.arange(count)), np.arange(count)
    low, high, length = np.zeros(count), np.full(count, np.inf), np.ones(count)
    for _ in range(_LINE_TRIALS):
        trial = space[i].at(start.x[i] + length[i, None] * direction[i])
        new_slope = (direction[i] * trial.gradient).sum(1)
        gains = trial.value - start.value[i] >= tols.ARMIJO * length[i] * slope[i] - noise[i]
        gains &= (new_slope > -slope[i]) | (trial.value - start.value[i] > noise[i])
        put(best, i[gains], take(trial, gains))
        low[i], high[i] = np.where(gains, length[i], low[i]), np.where(gains, high[i], length[i])
        between = low[i] + np.where(low[i] > 0, 0.5, 0.2) * (high[i] - low[i])
        length[i] = np.where(np.isinf(high[i]), 4 * low[i], between)
        i = i[~gains | ((new_slope > tols.WOLFE * slope[i]) & (trial.value < tols.RUNAWAY))]
        if not i.size:
            break
    return best, (best.x != start.x).any(1)


def descend(
    problems: Batch,
    x: np.ndarray,
    settings: Settings,
    optimizer: "optax.GradientTransformation",
    rows: np.ndarray,
    minibatches: Iterator[Batch] | None = None,
) -> Approach:
    """Run an optax `optimizer` on minus the log-likelihood per row, until it stops gaining."""
    space = Unconstrained.around(problems, x)
    point = space.at(np.zeros_like(x))
    best = take(point, np.arange(len(x)))
    update, window = _updater(optimizer, space, rows, point)
    y, record, idle = point.x, point.value.copy(), np.zeros(len(x), int)
    iterations, is_alive = np.zeros(len(x), int), np.isfinite(point.value)
    patience = 1 if minibatches is None else _MINIBATCH_PATIENCE
    least_gain = tols.LEAST_PROGRESS if minibatches is None else tols.LEAST_MINIBATCH_PROGRESS
    settings.report(space.x(point.x)[0], point.value[0], np.nan, "optax")
    for step in range(1, settings.max_iter + 1):
        if minibatches is not None:
            point = space.at(y, next(minibatches))
        y = y + np.where(is_alive[:, None], update(point), 0.0)
        iterations += is_alive
        is_check = step % window == 0 or step == settings.max_iter
        if minibatches is None or is_check:
            point = space.at(y)
            is_higher = point.value > best.value
            put(best, is_higher, take(point, is_higher))
            is_alive &= np.isfinite(point.value) & (point.value < tols.RUNAWAY)
        if is_check:
            settings.report(space.x(point.x)[0], point.value[0], np.nan, "optax", step)
            idle = np.where(best.value > record + least_gain, 0, idle + 1)
            record = best.value.copy()
            is_alive &= (idle < patience) | (step == settings.max_iter)
        if not is_alive.any():
            break
    return Approach(space.x(best.x), iterations, is_alive)


class _WantsValues(Exception):
    """The optimizer evaluates the objective itself, as a line search does."""


def _updater(
    optimizer: "optax.GradientTransformation", space: Unconstrained, rows: np.ndarray, start: Point
) -> tuple[Callable[[Point], np.ndarray], int]:
    """The function that gives each step, and the steps between looks at the progress."""
    import optax

    optimizer = optax.with_extra_args_support(optimizer)

    def refuse(y: jax.Array) -> jax.Array:
        raise _WantsValues

    def step(value_fn: Loss, state: object, *at: np.ndarray) -> tuple[jax.Array, object]:
        y, loss, slope = at
        return optimizer.update(slope, state, y, value=loss, grad=slope, value_fn=value_fn)

    def inputs(point: Point) -> tuple[np.ndarray, ...]:
        return point.x, -point.value / rows, -point.gradient / rows[:, None]

    compiled, state = jax.jit(jax.vmap(partial(step, refuse))), jax.vmap(optimizer.init)(start.x)
    try:
        compiled.trace(state, *inputs(start))
    except _WantsValues:
        states = [optimizer.init(y) for y in start.x]

        def one_by_one(point: Point) -> np.ndarray:
            changes = []
            for i, own in enumerate(zip(*inputs(point), strict=True)):
                # The objective runs on the host, so the optimizer's loops must run there too.
                with jax.disable_jit():
                    change, states[i] = step(_host_loss(space[[i]], rows[i]), states[i], *own)
                changes.append(change)
            return np.array(changes)

        return one_by_one, 1  # a line search gains at every step until it is done

    def together(point: Point) -> np.ndarray:
        nonlocal state
        change, state = compiled(state, *inputs(point))
        return np.asarray(change)

    return together, _WINDOW


def _host_loss(space: Unconstrained, rows: float) -> Loss:
    def with_slope(y: jax.Array) -> tuple[jax.Array, np.ndarray]:
        with jax.disable_jit(False):
            point = space.at(np.array(y)[None])
        return jax.numpy.asarray(-point.value[0] / rows), -point.gradient[0] / rows

    loss = jax.custom_vjp(lambda y: with_slope(y)[0])
    loss.defvjp(with_slope, lambda slope, weight: (weight * slope,))
    return loss
