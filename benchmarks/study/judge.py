"""Sort a claim into one of four outcomes."""

from typing import NamedTuple

import numpy as np

from benchmarks.study.cases import Case, make_case
from benchmarks.study.contenders import Claim, claim
from benchmarks.study.reference import Maximum, best_maximum, loglik, polish

RIGHT, FLAGGED, FALSE_ALARM, WRONG = OUTCOMES = (
    "right",
    "rightly flagged",
    "false alarm",
    "silently wrong",
)
TOLERANCE = 0.01  # in standard errors for estimates, relative for errors


class Verdict(NamedTuple):
    contender: str
    family: str
    seed: int
    outcome: str
    reason: str


def study_family(name: str, fits: int, contenders: list[str]) -> list[Verdict]:
    verdicts = []
    for seed in range(fits):
        case = make_case(name, seed)
        best = best_maximum(case)
        verdicts += [
            Verdict(contender, name, seed, *judge(case, best, claim(contender, case)))
            for contender in contenders
        ]
    return verdicts


@np.errstate(all="ignore")
def judge(case: Case, best: Maximum | None, claimed: Claim) -> tuple[str, str]:
    """The outcome and its reason.

    A claim is compared with the maximum that polishing reaches from it. That allows for
    switched labels, and for a regular maximum higher than the reference found.
    """
    if claimed.flag:
        return (FALSE_ALARM if best else FLAGGED), claimed.flag
    standard = case.to_standard(claimed.estimates)
    nearby = polish(case, standard)
    if not (best or (nearby and case.family.unbounded)):
        return WRONG, "the best fit is on a bound or at infinity"
    highest = max(maximum.loglik for maximum in (best, nearby) if maximum)
    shortfall = highest - loglik(case, standard)
    if not nearby:
        return WRONG, f"not at a regular maximum, and {shortfall:.3g} below the best"
    # With large offsets a point can be far off along a ridge and near in every coordinate.
    if not shortfall < 1e-3 or nearby.loglik < highest - 1e-6:
        return WRONG, f"the log-likelihood is {shortfall:.3g} below the best"
    distance = np.max(np.abs(claimed.estimates - nearby.estimates) / nearby.errors)
    error_gap = np.max(np.abs(claimed.errors / nearby.errors - 1))
    if max(distance, error_gap) > TOLERANCE:
        return WRONG, f"estimates are off by {distance:.2g} SE, errors by {error_gap:.1%}"
    return RIGHT, ""
