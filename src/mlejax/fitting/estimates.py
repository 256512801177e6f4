"""A batch of verdicts on the scale that the function sees."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from mlejax.diagnose.messages import Problem
from mlejax.diagnose.search import Rival
from mlejax.diagnose.verdict import Cause, Verdict
from mlejax.errors import InputError
from mlejax.parameters.layout import Layout
from mlejax.solve.charts import chart, moved
from mlejax.solve.problem import Step, take
from mlejax.solve.quadratic import diagonal, transposed

# The verdicts, and the covariance of the working coordinates of the kind that was asked for.
Details = Callable[[], tuple[Verdict, np.ndarray | None]]


class Errors(StrEnum):
    """What the covariance rests on."""

    NONE = "none"
    OBSERVED = "observed"
    OPG = "opg"
    ROBUST = "robust"  # to a wrong model, in independent rows
    DEPENDENT = "dependent"  # rows in clusters, strata or time, which the likelihood ignores


class Brief(NamedTuple):
    """What a table of results needs. For a million datasets it is far smaller than the matrices."""

    values: np.ndarray
    errors: np.ndarray
    causes: np.ndarray
    iterations: np.ndarray
    redundant: np.ndarray

    def blanked(self, fixed: np.ndarray) -> "Brief":
        """With the errors, in place, NaN where they are not valid and 0 where values are fixed."""
        i = np.unique(np.flatnonzero(self.causes != 0) // self.causes.shape[1])
        causes = self.causes[i]
        is_valid = (causes == Cause.NONE) & (causes.max(1, keepdims=True) < Cause.STALLED)
        self.errors[i] = np.where(is_valid, self.errors[i], np.nan)
        self.errors[:, fixed] = 0.0
        return self


def brief_of(
    layout: Layout, verdict: Verdict, covariance: np.ndarray | None, fixed: np.ndarray
) -> Brief:
    values = layout.natural(verdict.point.x)
    errors = np.full(values.shape, np.nan)
    if covariance is not None:
        with np.errstate(invalid="ignore"):
            errors = np.sqrt(diagonal(layout.natural_covariance(verdict.point.x, covariance)))
    if not layout.is_plain:
        # A bound can pin other elements too, as 1 in a simplex pins the rest at 0.
        can_move = layout.jacobian(np.full(layout.box.shape[1], 0.3)).any(1)
        errors[(errors == 0) & can_move & verdict.causes.any(1, keepdims=True)] = np.nan
    brief = Brief(values, errors, verdict.causes, verdict.iterations, verdict.redundant)
    return brief.blanked(fixed)


@dataclass(frozen=True, eq=False)
class Estimates:
    """Every array has one entry for each dataset on its first axis."""

    layout: Layout
    brief: Brief
    details: Details
    fixed: np.ndarray  # (natural values,)
    free_count: int
    loglik: np.ndarray
    nobs: np.ndarray
    _: KW_ONLY
    penalty: np.ndarray | None = None  # which `loglik` leaves out
    errors_kind: Errors = Errors.OBSERVED
    cov_type: str = "observed information"
    history: tuple[Step, ...] = ()  # a batch keeps none
    # By dataset: other maxima, why it could not be fitted, and problems that no `Cause` records.
    rivals: Mapping[int, list[Rival]] = field(default_factory=dict)
    rejected: Mapping[int, str] = field(default_factory=dict)
    notes: Mapping[int, tuple[Problem, ...]] = field(default_factory=dict)

    def one(self, i: int) -> "Estimates":
        def details() -> tuple[Verdict, np.ndarray | None]:
            verdict, covariance = self.details()
            return take(verdict, [i]), None if covariance is None else covariance[[i]]

        return replace(
            self,
            brief=take(self.brief, [i]),
            details=details,
            loglik=self.loglik[[i]],
            nobs=self.nobs[[i]],
            penalty=None if self.penalty is None else self.penalty[[i]],
            rivals={0: self.rivals.get(i, [])},
            rejected={0: self.rejected.get(i, "")},
            notes={0: self.notes.get(i, ())},
        )

    def with_covariance(
        self, covariance: np.ndarray | None, lacks_variance: np.ndarray | bool = False
    ) -> "Estimates":
        """`lacks_variance` marks the natural values for which `covariance` does not hold."""
        verdict = self.details()[0]
        causes = np.maximum(verdict.causes, np.int8(Cause.NO_VARIANCE) * lacks_variance)
        brief = brief_of(self.layout, verdict._replace(causes=causes), covariance, self.fixed)
        return replace(self, brief=brief, details=lambda: (verdict, covariance))

    @property
    def x(self) -> np.ndarray:
        """The estimates as working vectors."""
        return self.brief.values if self.layout.is_plain else self.details()[0].point.x

    @property
    def is_independent(self) -> np.ndarray:
        """For each natural value, False if its constraint and the other values determine it."""
        return np.isin(np.arange(len(self.fixed)), self.layout.value_of_coordinate)

    @property
    def has_information(self) -> bool:
        """False for a fit with so many parameters that it never formed a Hessian."""
        return self.details()[0].covariance.size > 0

    @cached_property
    def worst(self) -> np.ndarray:
        """Each dataset's gravest `Cause`."""
        worst, causes = np.zeros(len(self.loglik), np.int8), self.brief.causes
        faults = np.flatnonzero(causes != 0)
        np.maximum.at(worst, faults // causes.shape[1], causes.ravel()[faults])
        return worst

    @property
    def is_maximum(self) -> np.ndarray:
        return self.worst < Cause.STALLED

    @cached_property
    def cov(self) -> np.ndarray | None:
        verdict, covariance = self.details()
        if covariance is None:
            return None
        is_blank = np.isnan(self.brief.errors)
        with np.errstate(all="ignore"):
            cov = self.layout.natural_covariance(verdict.point.x, covariance)
        cov = np.where(is_blank[:, None] | is_blank[:, :, None], np.nan, cov)
        return np.where(self.fixed | self.fixed[:, None], 0.0, cov)

    @property
    def model_cov(self) -> np.ndarray:
        """The inverse of the observed information, whatever kind `cov` is."""
        verdict = self.details()[0]
        return self.layout.natural_covariance(verdict.point.x, verdict.covariance)

    @cached_property
    def _to_working(self) -> np.ndarray:
        """Derivatives of the coordinates in the natural values, within their constraints."""
        with np.errstate(all="ignore"):
            return np.linalg.pinv(np.nan_to_num(self.layout.jacobian(self.details()[0].point.x)))

    @cached_property
    def gradient(self) -> np.ndarray:
        gradient = self.details()[0].point.gradient
        return gradient if self.layout.is_plain else (gradient[:, None] @ self._to_working)[:, 0]

    @cached_property
    def information(self) -> np.ndarray | None:
        return None if self.details()[1] is None else self.observed_information

    @property
    def observed_information(self) -> np.ndarray:
        found = self.details()[0].point.information
        if self.layout.is_plain:
            return found
        return transposed(self._to_working) @ found @ self._to_working

    @property
    def nparams(self) -> np.ndarray:
        return self.free_count - self.brief.redundant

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
        """Lower and upper limits on a last axis, formed on the log or logit scale of any bounds."""
        values, (lower, upper) = self.brief.values[..., None], self.layout.limits[..., None]
        with np.errstate(all="ignore"):
            path = chart(values, lower, upper, True)
            steps = np.array([-1, 1]) * normal_quantile(level) * self.brief.errors[..., None]
            curved = moved(values, path, steps / path.rate)
        return np.clip(np.where(path.is_curved, curved, values + steps), lower, upper)

    @property
    def can_be_zero(self) -> np.ndarray:
        """For each natural value, whether 0 is inside its range, as a z test needs."""
        return (self.layout.limits[0] < 0) & (self.layout.limits[1] > 0)

    @property
    def has_value(self) -> np.ndarray:
        """Which values are estimates, with or without an error. Those on a bound are."""
        is_arbitrary = np.isin(self.brief.causes, (Cause.FLAT, Cause.DIVERGING))
        return ~is_arbitrary & self.is_maximum[:, None]


def wald_limits(value: np.ndarray, error: np.ndarray, level: float) -> np.ndarray:
    margin = normal_quantile(level) * error
    return np.stack([value - margin, value + margin], axis=-1)


def normal_quantile(level: float) -> float:
    """The z such that a standard normal lies within ±z with probability `level`."""
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise InputError(f"`level` must lie between 0 and 1, such as 0.95, not {level!r}.")
    return -NormalDist().inv_cdf((1 - level) / 2)
