"""Tests of hypotheses."""

from dataclasses import dataclass

import numpy as np
import scipy

from mlejax.compile.derivatives import Kind
from mlejax.errors import InputError, listing
from mlejax.fitting.cov_options import Cov
from mlejax.fitting.estimates import Estimates
from mlejax.fitting.task import Task
from mlejax.infer.covariance import inverse, score_variances
from mlejax.infer.delta import Delta
from mlejax.objective.interface import Point
from mlejax.solve.problem import Batch
from mlejax.solve.quadratic import diagonal

_NO_SCORE = 1e-18  # a squared score, over the information, that is only rounding
_ONE_BOUND = "one parameter is on its bound, so p is from an equal mixture with one df less"
_SEVERAL_BOUNDS = "several parameters are on their bounds, so p is too large"
NO_MAXIMUM = "The fit did not reach a maximum: see its `problems`."


@dataclass(frozen=True)
class ChiSquaredTest:
    """A test statistic with its degrees of freedom and p-value; arrays of them for `Fits`."""

    name: str
    statistic: float | np.ndarray
    df: int | np.ndarray
    pvalue: float | np.ndarray
    note: str = ""

    def __str__(self) -> str:
        note = f" ({self.note})" if self.note else ""
        if isinstance(self.statistic, np.ndarray):
            return f"{self.name} tests on {len(self.statistic):,} datasets{note}"
        figures = f"chi2({self.df}) = {self.statistic:.6g}, p = {self.pvalue:.4g}"
        return f"{self.name} test: {figures}{note}"


def concluded(
    name: str,
    statistic: np.ndarray,
    df: np.ndarray,
    bounds: np.ndarray,
    is_single: bool,
    evenness: np.ndarray | float = 1.0,
) -> ChiSquaredTest:
    """`bounds` counts the restricted parameters that lie on the edge of their range.

    If the statistic is an unevenly weighted sum of squares, Satterthwaite's approximation scales
    it and its degrees of freedom by the `evenness` of the weights.
    """
    pvalue, fewer = (
        scipy.special.chdtrc(evenness * own, evenness * statistic)
        for own in (df, np.maximum(df - 1, 1))
    )
    fewer = np.where(df > 1, fewer, statistic < 1e-9)
    pvalue = np.where(bounds == 1, (pvalue + fewer) / 2, pvalue)
    note = ("", _ONE_BOUND, _SEVERAL_BOUNDS)[min(2, int(bounds.max()))]
    if is_single:
        return ChiSquaredTest(name, float(statistic[0]), int(df[0]), float(pvalue[0]), note)
    return ChiSquaredTest(name, statistic, df, pvalue, note)


def wald(delta: Delta, is_single: bool) -> ChiSquaredTest:
    """The test that all of `delta` is zero. Restrictions that others imply are not counted."""
    is_usable = np.isfinite(delta.errors).all(1) & np.isfinite(delta.values).all(1)
    if is_single and not is_usable[0]:
        raise InputError(
            "The hypothesis involves a parameter that has no standard error: see the fit's "
            "`problems`. Use `lr_test` against a fit with that parameter fixed."
        )
    unit = 1 / np.where(is_usable[:, None] & (delta.errors > 0), delta.errors, np.inf)
    correlation = np.nan_to_num(delta.cov, posinf=0, neginf=0) * unit[:, None] * unit[:, :, None]
    values, axes = np.linalg.eigh(correlation)
    along = ((np.nan_to_num(delta.values) * unit)[:, None] @ axes)[:, 0]
    counts = values > 1e-13 * len(unit.T)
    # What has no variance must be zero already, or no value of the parameters satisfies it.
    slack = 1e-4 * (1 + np.abs(along).max(1, keepdims=True))
    is_testable = counts.any(1) & (np.abs(along * ~counts) < slack).all(1)
    is_testable &= ((unit > 0) | (np.abs(delta.values) < 1e-12)).all(1)
    if is_single and not is_testable[0]:
        raise InputError(
            "The hypothesis cannot be tested: its restrictions contradict each other, involve no "
            "free parameter, or outnumber the clusters."
        )
    statistic = (along**2 / np.where(counts, values, np.inf)).sum(1)
    statistic = np.where(is_usable & is_testable, statistic, np.nan)
    return concluded("Wald", statistic, counts.sum(1), np.zeros(len(unit)), is_single)


def score(task: Task, estimates: Estimates, released: np.ndarray, kind: Cov) -> ChiSquaredTest:
    """The test of setting the `released` coordinates free, with a covariance of this `kind`."""
    verdict, is_single = estimates.details()[0], task.count is None
    if is_single and not verdict.is_maximum[0]:
        raise InputError(NO_MAXIMUM)
    x, (lower, upper) = verdict.point.x, estimates.layout.box
    inward = released * (1.0 * (x == lower) - (x == upper))
    statistic = np.full(len(x), np.nan)
    for problems in task.batches:
        problems = problems[verdict.is_maximum[problems.datasets]]
        if (i := problems.datasets).size:
            free = (diagonal(verdict.covariance[i]) > 0) | released
            opened = Batch(problems.objective, lower, upper, i, ~free)
            with np.errstate(all="ignore"):
                statistic[i] = _score(opened, x[i], released, inward[i], kind, task)
    if is_single and np.isnan(statistic[0]):
        raise InputError(
            "At the restricted estimate the full model's information is not positive definite, "
            'so there is no score statistic. Try score_test(cov="opg"), or use `lr_test`.'
        )
    df = np.full(len(x), released.sum())
    return concluded("Score", statistic, df, np.count_nonzero(inward, axis=1), is_single)


def _score(
    problems: Batch, x: np.ndarray, released: np.ndarray, inward: np.ndarray, kind: Cov, task: Task
) -> np.ndarray:
    """The Wald statistic of one Newton step in the full model."""
    point, free = problems.at(x), ~problems.held
    is_mute = _has_no_score(task, problems, point, inward) & released
    if task.count is None and is_mute.any():
        names = [task.layout.names[i] for i in task.layout.value_of_coordinate[is_mute[0]]]
        raise InputError(
            f"The score of {listing(names)} is zero here for any data, as that of a standard "
            "deviation is at 0, so it says nothing about the hypothesis. Use `lr_test`."
        )
    middle = None
    if kind != "observed":
        middle = np.array([own.matrix for own in score_variances(task, kind, problems, x, free)])
    bread = inverse(middle if middle is not None and kind == "opg" else point.information, free)
    spread = bread if middle is None or kind == "opg" else bread @ middle @ bread
    step = (bread @ point.gradient[..., None])[..., 0] * released
    precision = inverse(spread, np.broadcast_to(released, x.shape))
    along = (precision @ step[..., None])[..., 0]
    # A single parameter on its bound can only move inward; a step outward is taken back.
    is_blocked = (inward * step < 0) & (np.count_nonzero(inward, axis=1) == 1)[:, None]
    lost = np.where(is_blocked, step**2 / diagonal(spread), 0.0).sum(1)
    statistic = np.maximum((step * along).sum(1) - lost, 0.0)
    return np.where(np.isfinite(point.value) & ~is_mute.any(1), statistic, np.nan)


def _has_no_score(task: Task, problems: Batch, point: Point, inward: np.ndarray) -> np.ndarray:
    """The coordinates in which the slope is zero by symmetry, and not by the luck of the sample."""
    rounding = _NO_SCORE * np.abs(diagonal(point.information))
    is_level = point.gradient**2 <= rounding
    if not all(part.likelihood.has_terms for part in task.parts):
        return is_level & (inward != 0)
    if not (is_level & task.start.held).any():
        return np.zeros_like(is_level)
    outer = problems.objective.evaluate(point.x, problems.datasets, Kind.OUTER)
    return is_level & (diagonal(outer.information) <= rounding)
