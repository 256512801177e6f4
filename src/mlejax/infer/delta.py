"""The delta method, and the natural values as functions of the working coordinates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlejax.fitting.estimates import Estimates
from mlejax.parameters.layout import Layout

_DIFFERENCE = 1e-6

# From points (B, k) and positions (B,) to those elements' values, gradients and Hessians.
Curve = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


def natural_curve(layout: Layout) -> Curve:
    """The natural values as a `Curve`. The Hessian only steers, so differences will do."""

    def curve(x: np.ndarray, i: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        each, size = np.arange(len(x)), x.shape[1]
        gradient = layout.jacobian(x)[each, i]
        steps = _DIFFERENCE * np.maximum(np.abs(x), 1e-3)
        steps = np.where(x + steps > layout.box[1], -steps, steps)
        hessian = np.zeros((len(x), size, size))
        for j in np.flatnonzero(gradient.any(0)):
            moved = layout.jacobian(x + steps * np.eye(size)[j])[each, i]
            hessian[:, j] = (moved - gradient) / steps[:, [j]]
        return layout.natural(x)[each, i], gradient, hessian

    return curve


def working_covariance(estimates: Estimates) -> tuple[np.ndarray, np.ndarray]:
    """The covariance with zeros for the coordinates that have no error, and which those are."""
    covariance = estimates.cov if estimates.layout.is_plain else estimates.details()[1]
    if covariance is None:
        size = estimates.x.shape[1]
        return np.zeros((1, size, size)), np.ones(estimates.x.shape, bool)
    is_blank = np.isnan(estimates.brief.errors)[:, estimates.layout.value_of_coordinate]
    return np.where(is_blank[:, None] | is_blank[:, :, None], 0.0, covariance), is_blank


@dataclass(frozen=True, eq=False)
class Delta:
    """Values that are linear in the estimates, near enough. Every array has the datasets first."""

    values: np.ndarray  # (datasets, values)
    jacobian: np.ndarray
    estimates: Estimates

    @cached_property
    def _spread(self) -> tuple[np.ndarray, np.ndarray]:
        """The Jacobian times the covariance, NaN for values that rest on a faulty estimate."""
        covariance, is_blank = working_covariance(self.estimates)
        is_fixed = self.estimates.fixed[self.estimates.layout.value_of_coordinate]
        jacobian = np.where(is_fixed, 0.0, self.jacobian)
        is_spoiled = ((jacobian != 0) & is_blank[:, None]).any(2, keepdims=True)
        with np.errstate(all="ignore"):
            return np.where(is_spoiled, np.nan, jacobian @ covariance), jacobian

    @cached_property
    def errors(self) -> np.ndarray:
        variances = np.einsum("bik,bik->bi", *self._spread)
        return np.where(np.isnan(self.values), np.nan, np.sqrt(variances.clip(0)))

    @cached_property
    def cov(self) -> np.ndarray:
        spread, jacobian = self._spread
        one_way = spread @ jacobian.swapaxes(1, 2)
        return (one_way + one_way.swapaxes(1, 2)) / 2
