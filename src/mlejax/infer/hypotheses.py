"""Tests of hypotheses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc

from mlejax.errors import InputError
from mlejax.infer.estimates import Estimates
from mlejax.infer.sample import Sample

_SLACK = 1e-5  # by which rounding may put the restricted log-likelihood above the full one


@dataclass(frozen=True)
class ChiSquaredTest:
    """A test statistic with its degrees of freedom and p-value; arrays of them for `Fits`."""

    name: str
    statistic: Any
    df: Any
    pvalue: Any

    def __str__(self) -> str:
        if np.ndim(self.statistic):
            return f"{self.name} tests on {len(self.statistic):,} datasets"
        return f"{self.name} test: chi2({self.df}) = {self.statistic:.6g}, p = {self.pvalue:.4g}"


def likelihood_ratio(
    restricted: Estimates, full: Estimates, samples: tuple[Sample, Sample], is_single: bool
) -> ChiSquaredTest:
    """The test for each dataset. One that is not valid is NaN in a batch and refused alone."""
    if any(sample.weight_kind == "sampling" for sample in samples):
        raise InputError(
            "With sampling weights the likelihood ratio is not chi-squared. Use `wald_test`."
        )
    is_counted = ~np.isnan(restricted.nobs + full.nobs)
    same_rows = ~is_counted | (restricted.nobs == full.nobs)
    difference = samples[0].difference(samples[1])
    if is_single and not same_rows[0]:
        difference = f"one has {restricted.nobs[0]:.15g} rows and the other {full.nobs[0]:.15g}"
    if difference:
        raise InputError(
            f"The fits are not on the same observations: {difference}. Fit both on the same "
            "rows, dropping first those with a missing value in any column of the full model."
        )
    statistic = 2 * (full.loglik - restricted.loglik)
    df = full.nparams - restricted.nparams
    faults = {
        "One of the fits did not reach a maximum: see its `problems`.": ~(
            restricted.is_maximum & full.is_maximum
        ),
        "The second fit must have more free parameters than the first: "
        "call lr_test(restricted, full).": df <= 0,
        "The restricted fit has the higher log-likelihood, so the models are not nested or the "
        "full fit is at a local maximum. Refit that with `start=restricted`.": statistic
        < -_SLACK - 1e-12 * np.abs(full.loglik),
    }
    for message, is_faulty in faults.items():
        if is_single and is_faulty[0]:
            raise InputError(message)
    if not is_single and full.free_count <= restricted.free_count:
        raise InputError(list(faults)[1])
    is_valid = same_rows & ~np.any(list(faults.values()), axis=0)
    statistic = np.where(is_valid, np.maximum(statistic, 0.0), np.nan)
    pvalue = chdtrc(df, statistic)
    if is_single:
        return ChiSquaredTest("Likelihood-ratio", float(statistic[0]), int(df[0]), float(pvalue[0]))
    return ChiSquaredTest("Likelihood-ratio", statistic, df, pvalue)
