"""A batch of verdicts on the scale that the function sees."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from mlejax.declare.layout import Layout
from mlejax.diagnose.verdict import Cause, Verdict
from mlejax.errors import InputError
from mlejax.solve.quadratic import diagonal, transposed


@dataclass(frozen=True, eq=False)
class Estimates:
    """Every array has one entry for each dataset on its first axis."""

    layout: Layout
    verdict: Verdict
    covariance: np.ndarray | None  # of the working coordinates, of the kind asked for
    fixed: np.ndarray  # (natural values,)
    free_count: int
    loglik: np.ndarray
    nobs: np.ndarray

    @cached_property
    def values(self) -> np.ndarray:
        return self.layout.natural(self.verdict.point.x)

    @cached_property
    def _natural_covariance(self) -> np.ndarray | None:
        if self.covariance is None:
            return None
        return self.layout.natural_covariance(self.verdict.point.x, self.covariance)

    @cached_property
    def has_error(self) -> np.ndarray:
        valid = (self.verdict.causes == Cause.NONE) & self.verdict.is_maximum[:, None]
        if not self.layout.is_plain and self._natural_covariance is not None:
            # A bound can pin other elements too, as 1 in a simplex pins the rest at 0.
            generic = self.layout.jacobian(np.full(self.layout.box.shape[1], 0.3))
            valid &= (diagonal(self._natural_covariance) > 0) | ~generic.any(1)
        return valid | self.fixed

    @cached_property
    def cov(self) -> np.ndarray | None:
        if self._natural_covariance is None:
            return None
        valid = self.has_error[:, None] & self.has_error[:, :, None]
        cov = np.where(valid, self._natural_covariance, np.nan)
        return np.where(self.fixed | self.fixed[:, None], 0.0, cov)

    @cached_property
    def errors(self) -> np.ndarray:
        if self._natural_covariance is None:
            return np.where(self.fixed, 0.0, np.full(self.values.shape, np.nan))
        variances = np.where(self.has_error, diagonal(self._natural_covariance), np.nan)
        return np.sqrt(np.where(self.fixed, 0.0, variances))

    @cached_property
    def _to_working(self) -> np.ndarray:
        """Derivatives of the coordinates in the natural values, within their constraints."""
        return np.linalg.pinv(np.nan_to_num(self.layout.jacobian(self.verdict.point.x)))

    @cached_property
    def gradient(self) -> np.ndarray:
        gradient = self.verdict.point.gradient
        return gradient if self.layout.is_plain else (gradient[:, None] @ self._to_working)[:, 0]

    @cached_property
    def information(self) -> np.ndarray | None:
        information = self.verdict.point.information
        if self.covariance is None:
            return None
        if self.layout.is_plain:
            return information
        return transposed(self._to_working) @ information @ self._to_working

    @property
    def nparams(self) -> np.ndarray:
        return self.free_count - self.verdict.redundant

    @property
    def aic(self) -> np.ndarray:
        return 2 * self.nparams - 2 * self.loglik

    @property
    def aicc(self) -> np.ndarray:
        spare = self.nobs - self.nparams - 1
        return self.aic + 2 * self.nparams * (self.nparams + 1) / np.where(spare > 0, spare, np.nan)

    @property
    def bic(self) -> np.ndarray:
        return self.nparams * np.log(np.where(self.nobs > 0, self.nobs, np.nan)) - 2 * self.loglik

    def wald_limits(self, level: float) -> np.ndarray:
        """Lower and upper limits on a last axis, cut off at the declared range."""
        limits = wald_limits(self.values, self.errors, level)
        return np.clip(limits, *self.layout.limits[..., None])


def wald_limits(value: np.ndarray, error: np.ndarray, level: float) -> np.ndarray:
    margin = normal_quantile(level) * error
    return np.stack([value - margin, value + margin], axis=-1)


def normal_quantile(level: float) -> float:
    """The z such that a standard normal lies within ±z with probability `level`."""
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise InputError(f"`level` must lie between 0 and 1, such as 0.95, not {level!r}.")
    return float(ndtri(0.5 + level / 2))
