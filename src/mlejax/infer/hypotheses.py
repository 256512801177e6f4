"""Tests of hypotheses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from mlejax.data.digest import Digest
from mlejax.errors import InputError
from mlejax.fitting.estimates import Estimates
from mlejax.infer.covariance import inverse, meat
from mlejax.infer.quantities import Delta
from mlejax.infer.source import Origin
from mlejax.solve.problem import Batch
from mlejax.solve.quadratic import diagonal

_SLACK = 1e-5  # by which rounding may put the restricted log-likelihood above the full one
_ONE_BOUND = "one parameter is on its bound, so p is from an equal mixture with one df less"
_SEVERAL_BOUNDS = "several parameters are on their bounds, so p is too large"
NO_MAXIMUM = "The fit did not reach a maximum: see its `problems`."


@dataclass(frozen=True)
class ChiSquaredTest:
    """A test statistic with its degrees of freedom and p-value; arrays of them for `Fits`."""

    name: str
    statistic: Any
    df: Any
    pvalue: Any
    note: str = ""

    def __str__(self) -> str:
        note = f" ({self.note})" if self.note else ""
        if np.ndim(self.statistic):
            return f"{self.name} tests on {len(self.statistic):,} datasets{note}"
        figures = f"chi2({self.df}) = {self.statistic:.6g}, p = {self.pvalue:.4g}"
        return f"{self.name} test: {figures}{note}"


@dataclass(frozen=True)
class VuongTest:
    """A standard normal statistic that is positive if the first model is the closer one."""

    statistic: float
    pvalue: float  # two-sided

    def __str__(self) -> str:
        closer = "first" if self.statistic > 0 else "second"
        return f"Vuong test: z = {self.statistic:.6g}, p = {self.pvalue:.4g} ({closer} fits better)"


def _concluded(
    name: str, statistic: np.ndarray, df: np.ndarray, bounds: np.ndarray, is_single: bool
) -> ChiSquaredTest:
    """`bounds` counts the restricted parameters that lie on the edge of their range."""
    pvalue = scipy.special.chdtrc(df, statistic)
    fewer = np.where(
        df > 1, scipy.special.chdtrc(np.maximum(df - 1, 1), statistic), statistic < 1e-9
    )
    pvalue = np.where(bounds == 1, (pvalue + fewer) / 2, pvalue)
    note = ("", _ONE_BOUND, _SEVERAL_BOUNDS)[min(2, int(bounds.max()))]
    if is_single:
        return ChiSquaredTest(name, float(statistic[0]), int(df[0]), float(pvalue[0]), note)
    return ChiSquaredTest(name, statistic, df, pvalue, note)


def difference_in_rows(fits: tuple[Estimates, Estimates], samples: tuple[Digest, Digest]) -> str:
    """How two fits' observations differ; empty if nothing shows that they do."""
    first, second = (estimates.nobs for estimates in fits)
    if len(first) == 1 and not np.isnan(first + second)[0] and first != second:
        return f"one has {first[0]:.15g} rows and the other {second[0]:.15g}"
    return samples[0].difference(samples[1])


def require_comparable(fits: tuple[Estimates, Estimates], samples: tuple[Digest, Digest]) -> None:
    """Refuse fits whose log-likelihoods cannot be subtracted from each other."""
    if any(sample.weight_kind == "sampling" for sample in samples):
        raise InputError(
            "With sampling weights the likelihood ratio is not chi-squared. Use `wald_test`."
        )
    if any(estimates.penalty is not None for estimates in fits):
        raise InputError(
            "A penalised fit is not a maximum of the likelihood, so the likelihood ratio is not "
            'chi-squared. Use `wald_test` or confint(method="profile"), which include the penalty.'
        )
    if difference := difference_in_rows(fits, samples):
        raise InputError(
            f"The fits are not on the same observations: {difference}. Fit both on the same "
            "rows, dropping first those with a missing value in any column of the full model."
        )


def likelihood_ratio(
    restricted: Estimates, full: Estimates, boundary: bool | None, is_single: bool
) -> ChiSquaredTest:
    """The test for each dataset. One that is not valid is NaN in a batch and refused alone."""
    statistic, df = 2 * (full.loglik - restricted.loglik), full.nparams - restricted.nparams
    wrong_order = (
        "The second fit must have more free parameters than the first: "
        "call lr_test(restricted, full)."
    )
    faults = {
        "One of the fits did not reach a maximum: see its `problems`.": ~(
            restricted.is_maximum & full.is_maximum
        ),
        wrong_order: df <= 0,
        "The restricted fit has the higher log-likelihood, so the models are not nested or the "
        "full fit is at a local maximum. Refit that with `start=restricted`.": statistic
        < -_SLACK - 1e-12 * np.abs(full.loglik),
    }
    for message, is_faulty in faults.items():
        if is_single and is_faulty[0]:
            raise InputError(message)
    if not is_single and full.free_count <= restricted.free_count:
        raise InputError(wrong_order)
    same_rows = np.isnan(restricted.nobs + full.nobs) | (restricted.nobs == full.nobs)
    is_valid = same_rows & ~np.any(list(faults.values()), axis=0)
    statistic = np.where(is_valid, np.maximum(statistic, 0.0), np.nan)
    bounds = _fixed_on_bounds(restricted, full) if boundary is None else np.full(len(df), boundary)
    return _concluded("Likelihood-ratio", statistic, df, bounds, is_single)


def _fixed_on_bounds(restricted: Estimates, full: Estimates) -> np.ndarray:
    """How many parameters `restricted` fixes at an end of the range that `full` gives them."""
    count, place = np.zeros(len(full.loglik), int), {n: i for i, n in enumerate(full.layout.names)}
    for i in np.flatnonzero(restricted.fixed):
        j = place.get(restricted.layout.names[i])
        if j is not None and full.is_independent[j] and not full.fixed[j]:
            count += np.isin(restricted.brief.values[:, i], full.layout.limits[:, j])
    return count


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
    return _concluded("Wald", statistic, counts.sum(1), np.zeros(len(unit)), is_single)


def score(
    estimates: Estimates, origin: Origin, released: np.ndarray, kind: Any, is_single: bool
) -> ChiSquaredTest:
    """The test of setting the `released` coordinates free, with a covariance of this `kind`."""
    verdict = estimates.details()[0]
    if is_single and not verdict.is_maximum[0]:
        raise InputError(NO_MAXIMUM)
    x, (lower, upper) = verdict.point.x, estimates.layout.box
    inward = released * (1.0 * (x == lower) - (x == upper))
    statistic = np.full(len(x), np.nan)
    for problems in origin.parts:
        problems = problems[verdict.is_maximum[problems.datasets]]
        if (i := problems.datasets).size:
            free = (diagonal(verdict.covariance[i]) > 0) | released
            opened = Batch(problems.objective, lower, upper, i, ~free)
            with np.errstate(all="ignore"):
                statistic[i] = _score(opened, x[i], released, inward[i], kind, origin)
    if is_single and np.isnan(statistic[0]):
        raise InputError(
            "At the restricted estimate the full model's information is not positive definite, "
            'so there is no score statistic. Try score_test(cov="opg"), or use `lr_test`.'
        )
    df = np.full(len(x), released.sum())
    return _concluded("Score", statistic, df, np.count_nonzero(inward, axis=1), is_single)


def _score(
    problems: Batch,
    x: np.ndarray,
    released: np.ndarray,
    inward: np.ndarray,
    kind: Any,
    origin: Origin,
) -> np.ndarray:
    """The Wald statistic of one Newton step in the full model."""
    point, free = problems.at(x), ~problems.held
    middle = None if kind == "observed" else meat(kind, problems, x, free, origin.rows)[0]
    bread = inverse(middle if middle is not None and kind == "opg" else point.information, free)
    spread = bread if middle is None or kind == "opg" else bread @ middle @ bread
    step = (bread @ point.gradient[..., None])[..., 0] * released
    precision = inverse(spread, np.broadcast_to(released, x.shape))
    along = (precision @ step[..., None])[..., 0]
    # A single parameter on its bound can only move inward; a step outward is taken back.
    is_blocked = (inward * step < 0) & (np.count_nonzero(inward, axis=1) == 1)[:, None]
    lost = np.where(is_blocked, step**2 / diagonal(spread), 0.0).sum(1)
    statistic = np.maximum((step * along).sum(1) - lost, 0.0)
    return np.where(np.isfinite(point.value), statistic, np.nan)


def vuong(differences: np.ndarray, weights: np.ndarray, allowance: float) -> VuongTest:
    """From the rows' differences in log-likelihood, less an `allowance` for more parameters."""
    differences, count = np.where(weights > 0, differences, 0.0), weights.sum()
    total = weights @ differences
    spread = np.sqrt(weights @ (differences - total / count) ** 2)
    if not spread > 1e-6:
        raise InputError("The two fits give every row the same likelihood, so neither is closer.")
    statistic = float((total - allowance) / spread)
    return VuongTest(statistic, float(2 * scipy.special.ndtr(-abs(statistic))))
