"""Each package on one case, from the naive start, and what it claims."""

import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

import mlejax as mle
from benchmarks.study.cases import Case
from benchmarks.study.families import FAMILIES
from benchmarks.study.likelihoods import WITH_JAX, WITH_NUMPY


@dataclass(frozen=True)
class Claim:
    estimates: np.ndarray
    errors: np.ndarray
    flag: str  # why the package distrusts its own answer; empty if it claims convergence


@cache
def mlejax_model(name: str) -> Any:
    by_domain = {
        "real": mle.real,
        "positive": mle.positive,
        "share": lambda start: mle.bounded(0, 1, start),
    }
    declarations = {
        key: mle.coefficients("X") if key == "beta" else by_domain[each.domain](each.start)
        for key, each in FAMILIES[name].parameters.items()
    }
    return mle.model(**declarations)(WITH_JAX[name])


def fit_with_mlejax(case: Case, **options: Any) -> Any:
    return mlejax_model(case.name).fit(**case.data, **options)


def _mlejax(case: Case) -> Claim:
    fit = fit_with_mlejax(case)
    estimates, errors = (
        np.hstack([values[key] for key in case.family.parameters])
        for values in (fit.params, fit.se)
    )
    problems = ", ".join(f"{problem.kind} {list(problem.params)}" for problem in fit.problems)
    return Claim(estimates, errors, "" if fit.converged else problems or "not converged")


def _iminuit(case: Case) -> Claim:
    from iminuit import Minuit

    family, terms = case.family, WITH_NUMPY[case.name]
    limits = {"real": (None, None), "positive": (0, None), "share": (0, 1)}
    minuit = Minuit(lambda flat: -terms(**family.unpack(flat), **case.data).sum(), family.start)
    minuit.print_level = -1
    minuit.errordef = Minuit.LIKELIHOOD
    minuit.limits = [limits[element.domain] for element in family.elements]
    minuit.tol = (
        0.01  # the default may stop 0.014 standard errors short, which would count as wrong
    )
    minuit.migrad().hesse()
    trusted = minuit.valid and minuit.accurate and not minuit.fmin.has_parameters_at_limit
    if not trusted:
        return Claim(np.array(minuit.values), np.array(minuit.errors), "invalid or at a limit")
    return Claim(np.array(minuit.values), np.sqrt(np.diag(np.array(minuit.covariance))), "")


def _statsmodels(case: Case) -> Claim:
    """BFGS, as the default Nelder-Mead is too coarse. It has no bounds, hence the transforms."""
    from scipy.special import expit
    from statsmodels.base.model import GenericLikelihoodModel

    family, terms = case.family, WITH_NUMPY[case.name]
    positive, share = family.has_domain("positive"), family.has_domain("share")

    def natural(free: np.ndarray) -> np.ndarray:
        return np.where(positive, np.exp(free), np.where(share, expit(free), free))

    class Model(GenericLikelihoodModel):
        def loglikeobs(self, free: np.ndarray) -> np.ndarray:
            return terms(**family.unpack(natural(free)), **case.data)

    start = np.where(positive | share, 0, family.start)
    model = Model(case.data["y"], np.ones((len(case.data["y"]), len(start))), hasconst=True)
    result = model.fit(start, method="bfgs", maxiter=500, disp=0)
    estimates = natural(result.params)
    slope = np.where(positive, estimates, np.where(share, estimates * (1 - estimates), 1))
    flag = "" if result.mle_retvals["converged"] else "not converged"
    return Claim(estimates, result.bse * slope, flag)


CONTENDERS = {"mlejax": _mlejax, "iminuit": _iminuit, "statsmodels": _statsmodels}


def claim(contender: str, case: Case) -> Claim:
    """An exception or a missing standard error is a flag too: the user cannot overlook it."""
    with warnings.catch_warnings(record=True):
        try:
            result = CONTENDERS[contender](case)
        except Exception as error:
            nothing = np.full(len(case.truth), np.nan)
            return Claim(nothing, nothing, f"raised {type(error).__name__}: {error}")
    if not result.flag and not np.isfinite(result.estimates + result.errors).all():
        return Claim(result.estimates, result.errors, "no standard errors")
    return result
