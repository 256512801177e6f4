"""Tests between two fits, which must be of the same observations."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from mlejax.data.checksums import Digest
from mlejax.data.interface import OneDataset
from mlejax.data.records import WeightKind
from mlejax.data.streamed import StreamedData
from mlejax.errors import InputError
from mlejax.fitting.checks import Use, require
from mlejax.fitting.cov_options import Cluster, Hac
from mlejax.fitting.estimates import Errors, Estimates
from mlejax.fitting.task import Task
from mlejax.infer.covariance import dependent_variance, inverse
from mlejax.infer.hypotheses import NO_MAXIMUM, ChiSquaredTest, concluded
from mlejax.infer.score_variance import crossed, with_codes
from mlejax.objective.interface import Scores

_SLACK = 1e-5  # by which rounding may put the restricted log-likelihood above the full one
_ROUNDING = 1e-12  # of a log-likelihood
_SAME_TERMS = 1e-6  # a spread of their differences that is only rounding
_NO_MAXIMA = "One of the fits did not reach a maximum: see its `problems`."
_WRONG_ORDER = "The second fit must have more free parameters: call lr_test(restricted, full)."
_HIGHER = (
    "The restricted fit has the higher log-likelihood, so the models are not nested or the "
    "full fit is at a local maximum. Refit that with `start=restricted`."
)
_NOTES = {
    Errors.DEPENDENT: "adjusted for the dependence between rows, by Rao and Scott's method",
    Errors.ROBUST: "the likelihood ratio ignores robust errors; use `wald_test` or `score_test`",
}


@dataclass(frozen=True)
class VuongTest:
    """A standard normal statistic that is positive if the first model is the closer one."""

    statistic: float
    pvalue: float  # two-sided

    def __str__(self) -> str:
        closer = "first" if self.statistic > 0 else "second"
        return f"Vuong test: z = {self.statistic:.6g}, p = {self.pvalue:.4g} ({closer} fits better)"


def difference_in_rows(fits: tuple[Estimates, Estimates], samples: tuple[Digest, Digest]) -> str:
    """How two fits' observations differ; empty if nothing shows that they do."""
    first, second = (estimates.nobs for estimates in fits)
    if len(first) == 1 and not np.isnan(first + second)[0] and first != second:
        return f"one has {first[0]:.15g} rows and the other {second[0]:.15g}"
    return samples[0].difference(samples[1])


def require_comparable(fits: tuple[Estimates, Estimates], samples: tuple[Digest, Digest]) -> None:
    """Refuse fits whose log-likelihoods cannot be subtracted from each other."""
    if any(sample.weight_kind == WeightKind.SAMPLING for sample in samples):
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
    is_higher = statistic < -_SLACK - _ROUNDING * np.abs(full.loglik)
    has_failed = ~(restricted.is_maximum & full.is_maximum)
    faults = {_NO_MAXIMA: has_failed, _WRONG_ORDER: df <= 0, _HIGHER: is_higher}
    for message, is_faulty in faults.items():
        if is_single and is_faulty[0]:
            raise InputError(message)
    if not is_single and full.free_count <= restricted.free_count:
        raise InputError(_WRONG_ORDER)
    same_rows = np.isnan(restricted.nobs + full.nobs) | (restricted.nobs == full.nobs)
    is_valid = same_rows & ~np.any(list(faults.values()), axis=0)
    statistic = np.where(is_valid, np.maximum(statistic, 0.0), np.nan)
    bounds = _fixed_on_bounds(restricted, full) if boundary is None else np.full(len(df), boundary)
    kinds, evenness = {restricted.errors_kind, full.errors_kind}, np.ones(len(df))
    if Errors.DEPENDENT in kinds:
        effect, evenness = _design_effects(restricted, full, is_single)
        statistic = statistic / effect
    test = concluded("Likelihood-ratio", statistic, df, bounds, is_single, evenness)
    note = next((note for kind, note in _NOTES.items() if kind in kinds), "")
    return replace(test, note="; ".join(filter(None, (test.note, note))))


def _design_effects(
    restricted: Estimates, full: Estimates, is_single: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the evenness of the weights in the statistic's sum of squares.

    They are the eigenvalues of the tested parameters' sandwich over their inverse information.
    """
    free = np.array(restricted.layout.names)[~restricted.fixed]
    is_tested = full.is_independent & ~full.fixed & ~np.isin(full.layout.names, free)
    is_known = is_tested.sum() == full.free_count - restricted.free_count
    opening = "The errors allow for clusters, strata or lags, so the likelihood ratio must too"
    if full.errors_kind != Errors.DEPENDENT or full.cov is None or not is_known:
        raise InputError(
            f"{opening}. That needs the same `cov` in the full fit, and a restricted fit that "
            "fixes or leaves out some of its labels. Otherwise use `wald_test`."
        )
    sandwich, model = (own[:, is_tested][:, :, is_tested] for own in (full.cov, full.model_cov))
    ratios = inverse(model, np.ones(model.shape[:2], bool)) @ sandwich
    total, squares = np.einsum("bii->b", ratios), np.einsum("bij,bji->b", ratios, ratios)
    if is_single and not total[0] > 0:
        raise InputError(
            f"{opening}, but a tested parameter has no such error: see the full fit's `problems`."
        )
    return total / is_tested.sum(), total**2 / squares / is_tested.sum()


def _fixed_on_bounds(restricted: Estimates, full: Estimates) -> np.ndarray:
    """How many parameters `restricted` fixes at an end of the range that `full` gives them."""
    count, place = np.zeros(len(full.loglik), int), {n: i for i, n in enumerate(full.layout.names)}
    for i in np.flatnonzero(restricted.fixed):
        j = place.get(restricted.layout.names[i])
        if j is not None and full.is_independent[j] and not full.fixed[j]:
            count += np.isin(restricted.brief.values[:, i], full.layout.limits[:, j])
    return count


def vuong(fits: list[tuple[Task, Estimates]], allowance: float) -> VuongTest:
    """From the rows' differences in log-likelihood, less an `allowance` for more parameters."""
    first, second = (_terms(*fit) for fit in fits)
    if len(first) != len(second):
        raise InputError(f"One fit has {len(first):,} terms and the other {len(second):,}.")
    tasks = [task for task, _ in fits]
    _require_same_order(*tasks)
    weights = np.ones(len(first)) if tasks[0].weights is None else tasks[0].weights
    differences = np.where(weights > 0, first - second, 0.0)
    total = weights @ differences
    centred = differences - total / weights.sum()
    if not np.sqrt(variance := weights @ centred**2) > _SAME_TERMS:
        raise InputError("The two fits give every row the same likelihood, so neither is closer.")
    designs = [task for task in tasks if isinstance(task.options.cov, Cluster | Hac)]
    if designs:  # the more cautious, if the two fits have different ones
        variance = max(_variance(task, centred, weights) for task in designs)
    statistic = float((total - allowance) / np.sqrt(variance))
    return VuongTest(statistic, float(2 * scipy.special.ndtr(-abs(statistic))))


def _terms(task: Task, estimates: Estimates) -> np.ndarray:
    if not estimates.is_maximum[0]:
        raise InputError(NO_MAXIMUM)
    require(task, Use("`vuong_test`"))
    if task.spans_processes:
        raise InputError("`vuong_test` needs all the rows in one process.")
    is_plain = not task.weight_kind and not isinstance(task.options.cov, Cluster)
    if isinstance(task.data, StreamedData) and not is_plain:
        raise InputError("With weights or clusters, `vuong_test` needs the data in memory.")
    return np.concatenate(list(task.parts[0].objective.term_blocks(estimates.x[0])))


def _variance(task: Task, values: np.ndarray, weights: np.ndarray) -> float:
    """Of the total of the rows' `values`, with the dependence that the task's errors allow for."""
    kind = task.options.cov
    assert isinstance(kind, Cluster | Hac)
    codes = crossed(kind.groups) if isinstance(kind, Cluster) else []
    scores = Scores(weights, [(1.0, values[:, None])])
    return dependent_variance(kind, lambda: with_codes(iter([scores]), codes), 1).matrix[0, 0]


def _require_same_order(first: Task, second: Task) -> None:
    """The digests show that the rows are the same, in any order."""
    if not isinstance(first.data, OneDataset) or not isinstance(second.data, OneDataset):
        return
    ours, theirs = first.data.example.with_rows, second.data.example.with_rows
    for label in first.outcomes & second.outcomes & ours.keys() & theirs.keys():
        if not np.array_equal(ours[label], theirs[label], equal_nan=True):
            raise InputError(
                f"`vuong_test` pairs the rows, but the fits have {label!r} in different orders."
            )
