"""Choosing how many quadrature points are enough."""

from numbers import Integral

import jax
import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.compile.quantities import computed
from mlejax.diagnose.messages import Problem
from mlejax.errors import InputError
from mlejax.fitting.estimates import Estimates
from mlejax.fitting.task import Task
from mlejax.latent.integration import Integration
from mlejax.latent.quadrature import is_curved

_LADDER = (1, 3, 5, 7, 11, 17, 27, 45, 75, 125)
_FIRST = {1: 11, 2: 7, 3: 5, 4: 3, 5: 3}  # points, by the number of effects in a group
_MOST_POINTS = 200
_MOST_NODES = 100_000  # in a group
_MOST_AUTOMATIC_NODES = 4000
UNNOTICED = 0.005  # of a standard error
NOTICED = 0.05


def _check_points(points: int, integration: Integration) -> None:
    if not isinstance(points, Integral) or not 1 <= int(points) <= _MOST_POINTS:
        raise InputError(
            f"`quadrature` must be a whole number from 1 to {_MOST_POINTS}, not {points!r}."
        )
    if not integration.factors:
        raise InputError("`quadrature` needs a random effect: declare one with mle.random.")
    if points != 1 and integration.terms is None:
        raise InputError(
            "With nested or crossed effects, or with `reml`, the integral does not split by "
            "group, so only Laplace's approximation is possible. Leave `quadrature` out."
        )
    if (nodes := int(points) ** integration.factors[0].size) > _MOST_NODES:
        raise InputError(
            f"quadrature={points} for {integration.factors[0].size} effects makes {nodes:,} nodes "
            f"in each group, and the limit is {_MOST_NODES:,}. Use fewer points."
        )


def rules_for(task: Task) -> tuple[int, ...]:
    """The numbers of points to try. The last of several serves only to check the one before."""
    integration, layout, start = task.integration, task.layout, task.start.x[0]
    assert integration is not None
    if (points := task.options.quadrature) is not None:
        _check_points(points, integration)
        return (points,)
    if integration.terms is None or not integration.factors:
        return (1,)
    (factor,) = integration.factors
    # A start of zero could hide the effects, so this looks nearby.
    rng = np.random.default_rng(0)
    moved = start + 0.1 * rng.uniform(0.5, 1, len(start)) * np.where(start == 0, 1, -start)
    theta = layout.natural(np.clip(moved, *layout.box))
    u = rng.normal(size=(factor.size, factor.grouping.count))

    def is_not_normal(theta: jax.Array, u: jax.Array) -> jax.Array:
        conditional = integration.marginal(task.data.example).conditional
        return is_curved(conditional, factor.grouping, theta, u)

    if not computed(is_not_normal, theta, u)[0]:
        return (1,)
    usable = [points for points in _LADDER if points**factor.size <= _MOST_AUTOMATIC_NODES]
    return tuple(usable[usable.index(_FIRST.get(factor.size, 1)) :])


def shift_under(finer: Task, task: Task, estimates: Estimates) -> float:
    """How many standard errors any estimate would move by, at most, under a `finer` rule."""
    verdict, only = estimates.details()[0], np.zeros(1, int)
    free = ~task.start.held & (verdict.causes[0, task.layout.value_of_coordinate] == 0)
    own = task.parts[0].objective.evaluate(verdict.point.x, only)
    other = finer.parts[0].objective.evaluate(verdict.point.x, only, Kind.GRADIENT)
    change = (other.gradient - own.gradient)[0, free]
    squared = change @ np.linalg.solve(own.information[0][np.ix_(free, free)], change)
    return float(np.sqrt(abs(squared) / task.weight_scale))


def too_coarse(names: tuple[str, ...], points: int, more: int, shift: float) -> Problem:
    return Problem(
        "not_converged",
        names,
        f"The integral over the random effects is not accurate: going from {points} to {more} "
        f"points would move the estimates by about {shift:.2g} standard errors. Choose the "
        "number of points yourself with `quadrature=`, and raise it until they settle.",
    )
