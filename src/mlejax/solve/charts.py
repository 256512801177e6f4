"""Charts: local reparameterisations in which a step cannot leave the bounds.

A coordinate with one bound moves in the log of its distance from it, and one with two
bounds in the logit; it is then "curved". These work in NumPy or JAX (`xp`), elementwise.
"""

from types import ModuleType
from typing import Generic, NamedTuple

import numpy as np

from mlejax.arrays import ArrayT
from mlejax.solve import tolerances as tols

_LARGEST_EXPONENT = 300.0  # so that a step's exponential stays finite


class Chart(NamedTuple, Generic[ArrayT]):
    below: ArrayT  # distance to the lower bound
    above: ArrayT
    is_curved: ArrayT
    rate: ArrayT  # of the coordinate along the path
    bend: ArrayT  # the path's second derivative over its first


HostChart = Chart[np.ndarray]


def chart(
    x: ArrayT, lower: ArrayT, upper: ArrayT, may_curve: ArrayT | bool, xp: ModuleType = np
) -> Chart[ArrayT]:
    below, above = x - lower, upper - x
    nearest = xp.minimum(below, above)
    is_curved = may_curve & (nearest > 0) & (nearest < np.inf)
    ratio = nearest / xp.maximum(below, above)
    rate = xp.where(is_curved, nearest / (1 + ratio), 1.0)
    bend = xp.where(below < above, 1.0, -1.0) * (1 - ratio) / (1 + ratio)
    return Chart(below, above, is_curved, rate, xp.where(is_curved, bend, 0.0))


def just_inside(x: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """`x`, with any coordinate that is on a bound set in from it."""
    inset = tols.INSET * np.minimum(upper - lower, 1.0)
    return x + inset * (x == lower) - inset * (x == upper)


def moved(x: ArrayT, path: Chart[ArrayT], step: ArrayT, xp: ModuleType = np) -> ArrayT:
    """`x` after `step` along `path`."""
    inward = xp.where(path.below < path.above, 1.0, -1.0)
    near, far = xp.minimum(path.below, path.above), xp.maximum(path.below, path.above)
    growth = xp.exp(xp.minimum(inward * step, _LARGEST_EXPONENT))
    distance = near * growth * (1 + near / far) / (1 + growth * near / far)
    # Far from the bound, add a small change; close to it, add a small distance.
    curved = xp.where(
        growth > 0.5, x + inward * (distance - near), x - inward * near + inward * distance
    )
    most = tols.SHORT_OF_BOUND
    straight = x + xp.clip(step, -most * path.below, most * path.above)
    return xp.where(path.is_curved & (step != 0), curved, straight)


def within_reach(
    x: ArrayT, slope: ArrayT, curvature: ArrayT, lower: ArrayT, upper: ArrayT, xp: ModuleType = np
) -> tuple[ArrayT, ArrayT]:
    """Each coordinate's nearer bound, and whether the function rises to it with little to gain."""
    bound = xp.where(x - lower < upper - x, lower, upper)
    left = (bound - x) * slope  # the gain still to be had, to first order
    reaches = (bound - x) ** 2 * curvature < tols.PROJECTION_REACH * left
    return bound, reaches & (left > 0) & (left < tols.PROJECTION_GAIN)
