"""Choosing how many quadrature points are enough."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import jax
import numpy as np

from mlejax.compile.cache import Style, kernel
from mlejax.diagnose.messages import Problem
from mlejax.errors import InputError
from mlejax.fitting.options import Options
from mlejax.fitting.prepare import Resumed, traced
from mlejax.latent.marginal import Marginal
from mlejax.latent.quadrature import is_curved
from mlejax.objective.whole import WholeObjective
from mlejax.report.fit import Fit
from mlejax.workflow.derived import Derived
from mlejax.workflow.single import fit_dataset

_LADDER = (1, 3, 5, 7, 11, 17, 27, 45, 75, 125)
_FIRST = {1: 11, 2: 7, 3: 5, 4: 3, 5: 3}  # points, by the number of effects in a group
_MOST_POINTS = 200
_MOST_NODES = 100_000  # in a group
_MOST_AUTOMATIC_NODES = 4000
_UNNOTICED = 0.005  # of a standard error
_NOTICED = 0.05


def check_points(points: Any, marginal: Marginal) -> None:
    if points is None:
        return
    if not isinstance(points, Integral) or not 1 <= int(points) <= _MOST_POINTS:
        raise InputError(
            f"`quadrature` must be a whole number from 1 to {_MOST_POINTS}, not {points!r}."
        )
    if not marginal.factors:
        raise InputError("`quadrature` needs a random effect: declare one with mle.random.")
    if points != 1 and marginal.is_total:
        raise InputError(
            "With nested or crossed effects, or with `reml`, the integral does not split by "
            "group, so only Laplace's approximation is possible. Leave `quadrature` out."
        )
    if (nodes := int(points) ** marginal.factors[0].size) > _MOST_NODES:
        raise InputError(
            f"quadrature={points} for {marginal.factors[0].size} effects makes {nodes:,} nodes "
            f"in each group, and the limit is {_MOST_NODES:,}. Use fewer points."
        )


def fit_with_enough_points(derived: Derived, options: Options) -> tuple[Fit, int]:
    """Refit with more points for as long as the next rule would move the estimates."""
    resumed: Resumed = options.start
    ladder = [options.quadrature] if options.quadrature else _ladder(derived, resumed.start.x[0])
    for points, more in zip(ladder, [*ladder[1:], None], strict=True):
        fit = fit_dataset(derived.specification(points), derived.dataset, options)
        if more is None or not fit._estimates.is_maximum[0]:
            break
        shift = _shift(fit, derived, more, options)
        if more == ladder[-1] and shift > _NOTICED:
            fit = replace(fit, problems=(*fit.problems, _too_coarse(fit, points, more, shift)))
        if more == ladder[-1] or not shift > _UNNOTICED:
            break
        options = replace(options, start=resumed.at(fit._estimates.details()[0].point.x))
    return fit, points


def _ladder(derived: Derived, start: np.ndarray) -> list[int]:
    """The rules to try. The last of several serves only to check the one before."""
    marginal = derived.marginal
    if marginal.is_total or not marginal.factors:
        return [1]
    (factor,) = marginal.factors
    # A start of zero could hide the effects, so this looks nearby.
    rng = np.random.default_rng(0)
    moved = start + 0.1 * rng.uniform(0.5, 1, len(start)) * np.where(start == 0, 1, -start)
    theta = derived.layout.natural(np.clip(moved, *derived.layout.box))
    u = rng.normal(size=(factor.size, factor.grouping.count))
    if not computed(partial(is_curved, marginal.conditional, factor.grouping), theta, u)[0]:
        return [1]
    usable = [points for points in _LADDER if points**factor.size <= _MOST_AUTOMATIC_NODES]
    return usable[usable.index(_FIRST.get(factor.size, 1)) :]


def computed(function: Callable[..., Any], *arguments: np.ndarray) -> list[np.ndarray]:
    """The results of one call, by code that later fits of the same form share."""
    compiled = kernel(None, lambda: jax.make_jaxpr(function)(*arguments), Style())
    return list(map(np.array, compiled(*arguments)))


def _shift(fit: Fit, derived: Derived, points: int, options: Options) -> float:
    """How many standard errors any estimate would move by, at most, under another rule."""
    verdict, source, weights = (
        fit._estimates.details()[0],
        fit._origin("A fit"),
        derived.dataset.weights,
    )
    free = ~source.problems.held[0] & (verdict.causes[0, derived.layout.value_of_coordinate] == 0)
    finer = traced(derived.specification(points), derived.layout, derived.dataset, options)
    device, only = (options.devices or jax.local_devices())[0], np.zeros(1, int)
    own, other = (
        WholeObjective(likelihood, weights, device).evaluate(verdict.point.x, only, kind)
        for likelihood, kind in ((source.likelihood, "hessian"), (finer, "gradient"))
    )
    change = (other.gradient - own.gradient)[0, free]
    squared = change @ np.linalg.solve(own.information[0][np.ix_(free, free)], change)
    if weights is not None and derived.dataset.weight_kind == "sampling":
        squared /= weights.mean()  # their scale is arbitrary
    return float(np.sqrt(abs(squared)))


def _too_coarse(fit: Fit, points: int, more: int, shift: float) -> Problem:
    return Problem(
        "not_converged",
        fit.names,
        f"The integral over the random effects is not accurate: going from {points} to {more} "
        f"points would move the estimates by about {shift:.2g} standard errors. Choose the "
        "number of points yourself with `quadrature=`, and raise it until they settle.",
    )
