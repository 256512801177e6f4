"""The kinds of sandwich covariance that users ask for, and their small-sample factors."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from mlejax.errors import InputError

# In each factor n counts the rows, k the parameters and G the clusters.
NO_FACTOR = "1"
_ROBUST = {"none": NO_FACTOR, "r": NO_FACTOR, "statsmodels": NO_FACTOR, "hc0": NO_FACTOR}
_ROBUST |= {"stata": "n/(n-1)", "survey": "n/(n-1)", "hc1": "n/(n-k)"}
_CLUSTER = {"none": NO_FACTOR, "r": "G/(G-1)", "stata": "G/(G-1)", "hc0": "G/(G-1)"}
_CLUSTER |= dict.fromkeys(("statsmodels", "hc1"), "G/(G-1) (n-1)/(n-k)")
_CLUSTER |= {"smallest": "min G/(G-1)"}
_HAC = {"none": NO_FACTOR, "r": NO_FACTOR, "statsmodels": NO_FACTOR, "hc0": NO_FACTOR}
_HAC |= {"stata": "n/(n-1)", "hc1": "n/(n-k)"}


@dataclass(frozen=True)
class Robust:
    """Made by `robust`."""

    factor: str = NO_FACTOR


@dataclass(frozen=True, eq=False)
class Cluster:
    """Made by `cluster`. Once it has met the data, each of `groups` is an array of codes."""

    groups: tuple[Any, ...]
    factor: str = "G/(G-1)"
    names: tuple[str, ...] = ()  # of the groups, for the summary


@dataclass(frozen=True, eq=False)
class Survey(Cluster):
    """Made by `survey`. Its one group is the sampling unit, and `names` is empty for rows.

    Once it has met the data, `strata` and `population` have one entry for each unit.
    """

    strata: Any = None
    population: Any = None


@dataclass(frozen=True)
class Hac:
    """Made by `hac`."""

    lags: int
    factor: str = NO_FACTOR


def robust(factor: str = "none") -> Robust:
    """The sandwich covariance with a small-sample factor, for ``cov=``.

    `factor` is "none" (the same as ``cov="robust"``, "R" and "statsmodels"), "stata" or
    "survey" for n/(n-1), or "HC1" for n/(n-k).
    """
    return Robust(_formula(factor, _ROBUST))


def cluster(*groups: Any, factor: str = "stata") -> Cluster:
    """The covariance that allows any dependence within clusters, for ``cov=``.

    Each of `groups` is a column name or an array of labels; several give multi-way clusters.
    `factor` is "stata" or "R" for G/(G-1), "statsmodels" or "HC1" for G/(G-1) (n-1)/(n-k),
    "smallest" for G/(G-1) with the smallest G in every term, or "none".
    The errors are too small where there are only a few dozen clusters.
    """
    if not groups:
        raise InputError('`cluster` needs a column name or an array, such as mle.cluster("firm").')
    names = (g if isinstance(g, str) else getattr(g, "name", None) for g in groups)
    return Cluster(groups, _formula(factor, _CLUSTER), tuple(str(n or "group") for n in names))


def survey(*, strata: Any = None, population: Any = None, psu: Any = None) -> Survey:
    """The design-based covariance of a stratified sample, for ``cov=`` beside `sampling_weights`.

    Each argument is a column name or an array. `psu` labels the primary sampling units within
    each stratum; by default they are the rows. `population` is the number of such units in the
    row's stratum of the population, and brings in the finite-population correction.
    """
    return Survey((psu,), NO_FACTOR, () if psu is None else cluster(psu).names, strata, population)


def hac(lags: int, factor: str = "none") -> Hac:
    """The Newey-West covariance for rows in time order, with Bartlett weights, for ``cov=``.

    `factor` is "none" (as in "R" and "statsmodels"), "stata" for n/(n-1), or "HC1" for n/(n-k).
    """
    if isinstance(lags, bool) or not isinstance(lags, Integral) or lags < 0:
        raise InputError(f"`lags` must be a whole number of at least 0, not {lags!r}.")
    return Hac(int(lags), _formula(factor, _HAC))


def _formula(name: Any, known: dict[str, str]) -> str:
    key = "none" if name is None else str(name).lower()
    if key not in known:
        raise InputError(f"`factor` must be one of {', '.join(map(repr, known))}, not {name!r}.")
    return known[key]
