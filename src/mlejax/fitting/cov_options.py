"""The kinds of sandwich covariance that users ask for, and their small-sample factors."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from mlejax.arrays import PyTree
from mlejax.data.records import WeightKind
from mlejax.data.table import snapshot
from mlejax.errors import InputError, suggestion

# In each factor n counts the rows, k the parameters and G the clusters.
NO_FACTOR, SMALLEST = "1", "min G/(G-1)"
_HAC = dict.fromkeys(("none", "r", "statsmodels", "hc0"), NO_FACTOR) | {"hc1": "n/(n-k)"}
_ROBUST = _HAC | {"stata": "n/(n-1)", "survey": "n/(n-1)"}
_CLUSTER = dict.fromkeys(("r", "stata", "hc0"), "G/(G-1)") | {"none": NO_FACTOR}
_CLUSTER |= dict.fromkeys(("statsmodels", "hc1"), "G/(G-1) (n-1)/(n-k)") | {"smallest": SMALLEST}


@dataclass(frozen=True)
class Robust:
    """Made by `robust`."""

    factor: str = NO_FACTOR


@dataclass(frozen=True, eq=False)
class Cluster:
    """Made by `cluster`. Once it has met the data, each of `groups` is an array of codes."""

    groups: tuple[PyTree, ...]
    factor: str = "G/(G-1)"
    names: tuple[str, ...] = ()  # of the groups, for the summary


@dataclass(frozen=True, eq=False)
class Survey(Cluster):
    """Made by `survey`. Its one group is the sampling unit, and `names` is empty for rows.

    Once it has met the data, `strata` and `population` have one entry for each unit.
    """

    strata: PyTree = None
    population: PyTree = None


@dataclass(frozen=True)
class Hac:
    """Made by `hac`."""

    lags: int
    factor: str = NO_FACTOR


Cov = Robust | Cluster | Hac | Literal["observed", "opg", "robust"] | None
_NAMED = ("auto", "observed", "opg", "robust")


def checked_kind(cov: PyTree, weight_kind: WeightKind | None) -> Cov:
    """The option `cov`, with "auto" decided."""
    is_named = isinstance(cov, str) and cov in _NAMED
    if not is_named and not isinstance(cov, Robust | Cluster | Hac | None):
        raise InputError(
            f"`cov` must be one of {', '.join(map(repr, _NAMED))}, mle.robust(factor), "
            f"mle.cluster(*groups), mle.hac(lags), mle.survey(...) or None, "
            f"not {cov!r}." + (suggestion(cov, _NAMED) if isinstance(cov, str) else "")
        )
    if weight_kind == WeightKind.SAMPLING and cov in ("observed", "opg"):
        raise InputError(
            f"With sampling weights, cov={cov!r} would depend on the weights' scale. Leave `cov` "
            "out to get the sandwich, or use `freq_weights` if the weights count repeated rows."
        )
    if weight_kind == WeightKind.FREQUENCY and isinstance(cov, Hac):
        raise InputError(
            "`hac` needs rows in time order, which frequency weights do not have. Repeat the rows."
        )
    if weight_kind == WeightKind.FREQUENCY and isinstance(cov, Survey):
        raise InputError("`survey` needs one row for each observation, with `sampling_weights`.")
    if cov == "auto":
        return "robust" if weight_kind == WeightKind.SAMPLING else "observed"
    return cov


def robust(factor: str = "none") -> Robust:
    """The sandwich covariance with a small-sample factor, for ``cov=``.

    `factor` is "none" (the same as ``cov="robust"``, "R" and "statsmodels"), "stata" or
    "survey" for n/(n-1), or "HC1" for n/(n-k).
    """
    return Robust(_formula(factor, _ROBUST))


def cluster(*groups: PyTree, factor: str = "stata") -> Cluster:
    """The covariance that allows any dependence within clusters, for ``cov=``.

    Each of `groups` is a column name or an array of labels; several give multi-way clusters.
    `factor` is "stata" or "R" for G/(G-1), "statsmodels" or "HC1" for G/(G-1) (n-1)/(n-k),
    "smallest" for G/(G-1) with the smallest G in every term, or "none".
    The errors are too small where there are only a few dozen clusters.
    """
    if not groups:
        raise InputError('`cluster` needs a column name or an array, such as mle.cluster("firm").')
    given = (g if isinstance(g, str) else getattr(g, "name", None) for g in groups)
    names = tuple(str(name or "group") for name in given)
    return Cluster(tuple(map(snapshot, groups)), _formula(factor, _CLUSTER), names)


def survey(*, strata: PyTree = None, population: PyTree = None, psu: PyTree = None) -> Survey:
    """The design-based covariance of a stratified sample, for ``cov=`` beside `sampling_weights`.

    Each argument is a column name or an array. `psu` labels the primary sampling units within
    each stratum; by default they are the rows. `population` is the number of such units in the
    row's stratum of the population, and brings in the finite-population correction.
    """
    names = () if psu is None else cluster(psu).names
    return Survey((snapshot(psu),), NO_FACTOR, names, snapshot(strata), snapshot(population))


def hac(lags: int, factor: str = "none") -> Hac:
    """The Newey-West covariance for rows in time order, with Bartlett weights, for ``cov=``.

    `factor` is "none" (the same as "R" and "statsmodels") or "HC1" for n/(n-k). The result is that
    of R's ``NeweyWest`` only with ``prewhite=FALSE``.
    """
    if isinstance(lags, bool) or not isinstance(lags, Integral) or lags < 0:
        raise InputError(f"`lags` must be a whole number of at least 0, not {lags!r}.")
    return Hac(int(lags), _formula(factor, _HAC))


def _formula(name: str | None, known: dict[str, str]) -> str:
    key = "none" if name is None else str(name).lower()
    if key not in known:
        raise InputError(f"`factor` must be one of {', '.join(map(repr, known))}, not {name!r}.")
    return known[key]
