"""Verdicts in words that a user can act on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlejax.diagnose.verdict import KINDS, Cause, Verdict
from mlejax.errors import listing, row_listing
from mlejax.parameters.layout import Layout
from mlejax.solve import tolerances as tols


@dataclass(frozen=True)
class Problem:
    """Why a fit is not simply an estimate with standard errors.

    `kind` is "diverging", "boundary", "unidentified", "unbounded", "nonsmooth",
    "not_converged", "rank_deficient" or "multimodal". `params` holds the flat labels concerned.
    """

    kind: str
    params: tuple[str, ...]
    message: str


class _Finding(NamedTuple):
    """The values that share one cause. The properties are the phrases that `_WORDING` uses."""

    verdict: Verdict  # of one problem, without the batch axis
    names: list[str]
    values: np.ndarray
    signs: np.ndarray
    limits: np.ndarray  # that the values are heading for
    perfect_rows: Callable[[], np.ndarray]

    @property
    def listed(self) -> str:
        return listing(self.names)

    @property
    def placed(self) -> str:
        return listing([f"{n} = {v:.7g}" for n, v in zip(self.names, self.values, strict=True)])

    @property
    def heading(self) -> str:
        ways = ["rises" if sign > 0 else "falls" for sign in self.signs]
        each = zip(self.names, ways, self.values, strict=True)
        return listing([f"{name} {way} (now {value:.7g})" for name, way, value in each])

    @property
    def diverging(self) -> str:
        limits = zip(self.names, self.limits, strict=True)
        return listing([f"{name} goes to {_limit(limit)}" for name, limit in limits])

    @property
    def separation(self) -> str:
        if not len(rows := self.perfect_rows()):
            return "The data favour the simpler model in that limit: fit it, or add a penalty."
        return (
            f"This is separation: {len(rows):,} of the observations ({row_listing(rows)}) are "
            "predicted perfectly. Drop or merge the predictors responsible, or pass "
            'penalty="jeffreys" for finite estimates.'
        )

    @property
    def on_bounds(self) -> str:
        sides = ["upper" if sign > 0 else "lower" for sign in self.signs]
        each = zip(self.names, sides, map(_bound_place, self.values, self.limits), strict=True)
        return listing([f"{name} is on its {side} bound{place}" for name, side, place in each])

    @property
    def unidentified(self) -> str:
        names, signs = np.array(self.names), self.signs * self.signs[0]
        if len(names) == 1:
            return f"{listing(names)} is not identified: it does not change"
        opening = f"{listing(names, 20)} are not identified:"
        if (count := self.verdict.redundant) > 1:
            return f"{opening} {count} independent combinations of them do not change"
        how = f"while lowering {listing(names[signs < 0])}" if (signs < 0).any() else "together"
        return f"{opening} raising {listing(names[signs > 0])} {how} does not change"


def problems_of(
    verdict: Verdict, layout: Layout, perfect_rows: Callable[[], np.ndarray]
) -> Iterator[Problem]:
    """The problems in the `verdict` on one dataset, gravest first."""
    values = layout.natural(verdict.point.x)
    for cause in np.unique(verdict.causes[verdict.causes > 0])[::-1]:
        at = np.flatnonzero(verdict.causes == cause)
        names, signs = [layout.names[i] for i in at], verdict.signs[at]
        limits = np.where(signs > 0, layout.limits[1, at], layout.limits[0, at])
        finding = _Finding(verdict, names, values[at], signs, limits, perfect_rows)
        yield Problem(str(KINDS[cause]), tuple(names), _WORDING[Cause(cause)].format(finding))


def perfectly_predicted(at_limit: np.ndarray, at_retreat: np.ndarray) -> np.ndarray:
    """Whether each row's probability reaches 1 only as the estimate runs off."""
    is_perfect = np.abs(at_limit) < tols.CERTAIN
    return is_perfect & (~(np.abs(at_retreat) < 2 * np.abs(at_limit)) | is_perfect.all())


def _limit(value: float) -> str:
    return f"{value:g}" if np.isfinite(value) else "+infinity" if value > 0 else "-infinity"


def _bound_place(value: float, limit: float) -> str:
    if abs(value - limit) < tols.DISTINCT * (1 + abs(value)):
        return f" {limit:g}"
    return f", at {value:.7g}, where it ties with its neighbour or makes its matrix singular"


_UNFINISHED = (
    "after {0.verdict.iterations} iterations, with {0.listed} still away from a maximum. The "
    "values shown are not estimates."
)
_UNBOUNDED = (
    "The log-likelihood is unbounded: it grows without bound as {0.heading}, so there is no "
    "maximum. Is the sign flipped, so that the function returns a negative log-likelihood? If not, "
    "the density is collapsing onto single observations: bound the parameter, or start elsewhere."
)
_WORDING = {  # formats of a `_Finding`
    Cause.BOUND: (
        "{0.on_bounds}. The likelihood is highest there, so a standard error does not apply, and "
        'the other errors take it as known. Use confint(method="profile") for an interval, or fix '
        "it or widen the bound."
    ),
    Cause.EDGE: (
        "{0.placed} is on the edge of the support: any further, some observation becomes "
        "impossible. The gradient is not zero there, so the Hessian gives no standard error for "
        "it. If the support should not depend on this parameter, look for an overflow."
    ),
    Cause.SINGULAR: (
        "The information about {0.placed} is zero at the maximum: the log-likelihood is flat there "
        'to second order, so there is no standard error. Use confint(method="profile"), or write '
        "the model in another parameter."
    ),
    Cause.FLAT: (
        "{0.unidentified} the log-likelihood, so the values shown are one choice among many. "
        "Remove a redundant column or parameter, or hold one with `fix=`."
    ),
    Cause.KINK: (
        "The log-likelihood is not smooth around {0.placed}: it has a kink or a step, as from abs, "
        "maximum or a comparison, so the Hessian gives no standard error there. Use "
        'confint(method="profile") or the bootstrap.'
    ),
    Cause.DIVERGING: (
        "There is no finite estimate: the log-likelihood keeps rising, ever more slowly, as "
        "{0.diverging}. The values shown for these are merely where the search stopped. "
        "{0.separation}"
    ),
    Cause.STALLED: (
        f"The solver did not converge: no step improved the fit {_UNFINISHED} Try another `start`, "
        "and check the function for noise or a wrong derivative rule."
    ),
    Cause.EXHAUSTED: (
        f"The solver did not converge: it stopped {_UNFINISHED} Raise `max_iter` or give a better "
        "`start`. With optax, try another learning rate."
    ),
    Cause.POLE: _UNBOUNDED,
    Cause.RUNAWAY: _UNBOUNDED,
}


def multimodal(
    layout: Layout, x: np.ndarray, value: float, rivals: list[tuple[str, np.ndarray, float]]
) -> Problem:
    """The note on the `rivals` of the maximum at `x`: (description, place, value) each."""
    best = layout.natural(x)
    differs = np.zeros(len(best), bool)
    sentences = []
    for description, place, height in rivals:
        other = layout.natural(place)
        own = np.abs(other - best) > tols.DISTINCT * (np.abs(other) + np.abs(best))
        differs |= own
        where = listing([f"{layout.names[i]} = {other[i]:.7g}" for i in np.flatnonzero(own)], 6)
        sentences.append(f"{description} at {where} (log-likelihood {height:.6f}).")
    return Problem(
        "multimodal",
        tuple(layout.names[i] for i in np.flatnonzero(differs)),
        "The likelihood has several maxima. The highest regular one found is returned "
        f"(log-likelihood {value:.6f}), and the errors describe that one alone. "
        f"{' '.join(sentences[:4])} Pass `start=` with `starts=1` to choose another.",
    )
