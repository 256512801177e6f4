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
    verdict: Verdict  # of one problem, without the batch axis
    names: list[str]
    values: np.ndarray
    signs: np.ndarray
    limits: np.ndarray  # that the values are heading for
    perfect_rows: Callable[[], np.ndarray]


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
        yield Problem(str(KINDS[cause]), tuple(names), _WORDING[Cause(cause)](finding))


def perfectly_predicted(at_limit: np.ndarray, at_retreat: np.ndarray) -> np.ndarray:
    """Whether each row's probability reaches 1 only as the estimate runs off."""
    is_perfect = np.abs(at_limit) < tols.CERTAIN
    return is_perfect & (~(np.abs(at_retreat) < 2 * np.abs(at_limit)) | is_perfect.all())


def _limit(value: float) -> str:
    return f"{value:g}" if np.isfinite(value) else "+infinity" if value > 0 else "-infinity"


def _placed(finding: _Finding) -> str:
    return listing([f"{n} = {v:.7g}" for n, v in zip(finding.names, finding.values, strict=True)])


def _heading(finding: _Finding) -> str:
    ways = ["rises" if sign > 0 else "falls" for sign in finding.signs]
    each = zip(finding.names, ways, finding.values, strict=True)
    return listing([f"{name} {way} (now {value:.7g})" for name, way, value in each])


def _diverging(finding: _Finding) -> str:
    limits = zip(finding.names, finding.limits, strict=True)
    message = (
        "There is no finite estimate: the log-likelihood keeps rising, ever more slowly, as "
        f"{listing([f'{name} goes to {_limit(limit)}' for name, limit in limits])}. "
        "The values shown for these are merely where the search stopped."
    )
    if len(rows := finding.perfect_rows()):
        return (
            f"{message} This is separation: {len(rows):,} of the observations "
            f"({row_listing(rows)}) are predicted perfectly. Drop or merge the predictors "
            'responsible, or pass penalty="jeffreys" for finite estimates.'
        )
    return f"{message} The data favour the simpler model in that limit: fit it, or add a penalty."


def _bound(finding: _Finding) -> str:
    sides = ["upper" if sign > 0 else "lower" for sign in finding.signs]
    each = zip(finding.names, sides, map(_bound_place, finding.values, finding.limits), strict=True)
    places = [f"{name} is on its {side} bound{place}" for name, side, place in each]
    return (
        f"{listing(places)}. The likelihood is highest there, so a standard error does not apply, "
        'and the other errors take it as known. Use confint(method="profile") for an interval, '
        "or fix it or widen the bound."
    )


def _bound_place(value: float, limit: float) -> str:
    if abs(value - limit) < tols.DISTINCT * (1 + abs(value)):
        return f" {limit:g}"
    return f", at {value:.7g}, where it ties with its neighbour or makes its matrix singular"


def _edge(finding: _Finding) -> str:
    return (
        f"{_placed(finding)} is on the edge of the support: any further, some observation becomes "
        "impossible. The gradient is not zero there, so the Hessian gives no standard error for "
        "it. If the support should not depend on this parameter, look for an overflow."
    )


def _flat(finding: _Finding) -> str:
    names, count = np.array(finding.names), finding.verdict.redundant
    if len(names) == 1:
        how = "it does not change the log-likelihood"
    elif count > 1:
        how = f"{count} independent combinations of them do not change the log-likelihood"
    else:
        signs = finding.signs * finding.signs[0]
        lowered = (
            f" while lowering {listing(names[signs < 0])}" if (signs < 0).any() else " together"
        )
        how = f"raising {listing(names[signs > 0])}{lowered} does not change the log-likelihood"
    return (
        f"{listing(names, 20)} {'is' if len(names) == 1 else 'are'} not identified: {how}, so the "
        "values shown are one choice among many. Remove a redundant column or parameter, or "
        "hold one with `fix=`."
    )


def _singular(finding: _Finding) -> str:
    return (
        f"The information about {_placed(finding)} is zero at the maximum: the log-likelihood is "
        "flat there to second order, so there is no standard error. Use "
        'confint(method="profile"), or write the model in another parameter.'
    )


def _kink(finding: _Finding) -> str:
    return (
        f"The log-likelihood is not smooth around {_placed(finding)}: it has a kink or a step, as "
        "from abs, maximum or a comparison, so the Hessian gives no standard error there. Use "
        'confint(method="profile") or the bootstrap.'
    )


def _unfinished(reason: str, advice: str) -> Callable[[_Finding], str]:
    def message(finding: _Finding) -> str:
        return (
            f"The solver did not converge: {reason} after {finding.verdict.iterations} iterations, "
            f"with {listing(finding.names)} still away from a maximum. The values shown are not "
            f"estimates. {advice}"
        )

    return message


def _unbounded(finding: _Finding) -> str:
    return (
        f"The log-likelihood is unbounded: it grows without bound as {_heading(finding)}, so there "
        "is no maximum. Is the sign flipped, so that the function returns a negative "
        "log-likelihood? If not, the density is collapsing onto single observations: bound the "
        "parameter, or start elsewhere."
    )


_WORDING: dict[Cause, Callable[[_Finding], str]] = {
    Cause.BOUND: _bound,
    Cause.EDGE: _edge,
    Cause.SINGULAR: _singular,
    Cause.FLAT: _flat,
    Cause.KINK: _kink,
    Cause.DIVERGING: _diverging,
    Cause.STALLED: _unfinished(
        "no step improved the fit",
        "Try another `start`, and check the function for noise or a wrong derivative rule.",
    ),
    Cause.EXHAUSTED: _unfinished(
        "it stopped",
        "Raise `max_iter` or give a better `start`. With optax, try another learning rate.",
    ),
    Cause.POLE: _unbounded,
    Cause.RUNAWAY: _unbounded,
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
