"""Covariances other than the inverse of the observed information."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mlejax.diagnose.verdict import Verdict
from mlejax.errors import InputError, suggestion
from mlejax.fitting.cov_options import NO_FACTOR, Cluster, Hac, Robust, Survey
from mlejax.infer.score_variance import (
    Passes,
    bartlett,
    cluster_totals,
    clustered,
    crossings,
    stratified,
)
from mlejax.objective.threads import serial_blas
from mlejax.solve.problem import Batch, take
from mlejax.solve.quadratic import diagonal, transposed

_NAMED = ("auto", "observed", "opg", "robust")

# For each of the problems at its point: passes over its rows, with codes for any clusters.
Scoring = Callable[[Batch, np.ndarray, Cluster | None], Iterator[Passes]]


class Rows(NamedTuple):
    """What the sandwiches need to know about the observations of one or many datasets."""

    scoring: Scoring
    weight_kind: str | None
    counts: np.ndarray  # for each dataset, with frequency weights counted


class Covariance(NamedTuple):
    matrix: np.ndarray | None  # of the working coordinates; those that were held stay held
    description: str


def checked_kind(cov: Any, weight_kind: str | None) -> Any:
    """The option `cov`, with "auto" decided."""
    is_named = isinstance(cov, str) and cov in _NAMED
    if not is_named and not isinstance(cov, Robust | Cluster | Hac | None):
        raise InputError(
            f"`cov` must be one of {', '.join(map(repr, _NAMED))}, mle.robust(factor), "
            f"mle.cluster(*groups), mle.hac(lags), mle.survey(...) or None, "
            f"not {cov!r}." + (suggestion(cov, _NAMED) if isinstance(cov, str) else "")
        )
    if weight_kind == "sampling" and cov in ("observed", "opg"):
        raise InputError(
            f"With sampling weights, cov={cov!r} would depend on the weights' scale. Leave `cov` "
            "out to get the sandwich, or use `freq_weights` if the weights count repeated rows."
        )
    if weight_kind == "frequency" and isinstance(cov, Hac):
        raise InputError(
            "`hac` needs rows in time order, which frequency weights do not have. Repeat the rows."
        )
    if weight_kind == "frequency" and isinstance(cov, Survey):
        raise InputError("`survey` needs one row for each observation, with `sampling_weights`.")
    if cov == "auto":
        return "robust" if weight_kind == "sampling" else "observed"
    return cov


def covariance(kind: Any, parts: tuple[Batch, ...], verdict: Verdict, rows: Rows) -> Covariance:
    """For every dataset in `verdict`. Between them, `parts` hold the datasets that were solved."""
    if kind is None or kind == "observed":
        return Covariance(None if kind is None else verdict.covariance, described(kind))
    matrix, clusters = np.full_like(verdict.covariance, np.nan), None
    for problems in parts:
        if (chosen := np.flatnonzero(verdict.is_maximum[problems.datasets])).size:
            own = take(verdict, problems.datasets[chosen])
            free = diagonal(own.covariance) > 0
            middle, clusters = meat(kind, problems[chosen], own.point.x, free, rows)
            found = inverse(middle, free) if kind == "opg" else _sandwich(own.covariance, middle)
            matrix[problems.datasets[chosen]] = found
    if len(matrix) == 1 and clusters is not None and clusters.min() < 2:
        raise InputError("Clustered errors need at least two clusters, but all rows are in one.")
    return Covariance(matrix, described(kind, clusters if len(matrix) == 1 else None))


def is_sandwich(description: str) -> bool:
    """Whether the covariance so `described` allows for a model that is wrong."""
    return description not in map(described, (None, "observed", "opg"))


def described(kind: Any, clusters: np.ndarray | None = None) -> str:
    if kind in (None, "observed", "opg"):
        known = {"observed": "observed information", "opg": "outer product of the scores"}
        return known.get(kind, "not computed")
    if isinstance(kind, Survey):
        correction = "" if kind.population is None else ", finite population"
        counts = f"{len(kind.strata):,} units, {kind.strata.max() + 1:,} strata"
        return f"survey design ({counts}{correction})"
    name, factor = "sandwich", getattr(kind, "factor", NO_FACTOR)
    if isinstance(kind, Hac):
        name = f"Newey-West (Bartlett, {kind.lags} lags)"
    elif isinstance(kind, Cluster):
        sizes = [""] * len(kind.names) if clusters is None else [f" (G = {g:,})" for g in clusters]
        name = "clustered by " + " and ".join(map(str.__add__, kind.names, sizes))
    return f"{name}, with {'no small-sample factor' if factor == NO_FACTOR else 'factor ' + factor}"


def meat(
    kind: Any, problems: Batch, x: np.ndarray, free: np.ndarray, rows: Rows
) -> tuple[np.ndarray, np.ndarray | None]:
    """The variance of the total score in the `free` coordinates, and the numbers of clusters."""
    size, clusters = x.shape[1], None
    with np.errstate(all="ignore"), serial_blas:
        if isinstance(kind, Survey):
            totals = (cluster_totals(own(), size) for own in rows.scoring(problems, x, kind))
            middle = np.array([stratified(own, kind.strata, kind.population) for own in totals])
        elif isinstance(kind, Cluster):
            found = [_by_cluster(kind, own, size) for own in rows.scoring(problems, x, kind)]
            middle, clusters = np.array([own for own, _ in found]), found[0][1]
        elif isinstance(kind, Hac):
            if kind.lags >= rows.counts.max():
                raise InputError(f"`hac` has {kind.lags:,} lags, but needs fewer lags than rows.")
            passes = rows.scoring(problems, x, None)
            middle = np.array([bartlett(own(), kind.lags, size) for own in passes])
        else:
            outer = "outer squared" if rows.weight_kind == "sampling" else "outer"
            middle = problems.objective.evaluate(x, problems.datasets, outer).information
        factor = _row_factor(kind, rows.counts[problems.datasets], free.sum(1))
        return np.where(free[:, None] & free[:, :, None], middle * factor, 0.0), clusters


def _row_factor(kind: Any, n: np.ndarray, k: np.ndarray) -> np.ndarray:
    spare = np.where(n > k, n - k, np.nan)
    known = {"n/(n-1)": n / (n - 1), "n/(n-k)": n / spare, "(n-1)/(n-k)": (n - 1) / spare}
    formula = getattr(kind, "factor", NO_FACTOR).split()[-1]
    return known.get(formula, np.ones(len(n)))[:, None, None]


def _by_cluster(kind: Cluster, passes: Passes, size: int) -> tuple[np.ndarray, np.ndarray]:
    ways = len(kind.groups)
    products, counts = clustered(passes, ways, size)
    scales = np.array([(-1.0) ** (len(some) + 1) for some in crossings(ways)])
    if kind.factor != NO_FACTOR:
        used = counts.min() if kind.factor.startswith("min") else counts
        scales *= used / (used - 1)
    return np.tensordot(scales, products, 1) * (1 if counts.min() > 1 else np.nan), counts[:ways]


def _sandwich(bread: np.ndarray, middle: np.ndarray) -> np.ndarray:
    found = bread @ middle @ bread
    # Multi-way clusters subtract, which can leave a negative variance. The usual remedy is to
    # drop the negative eigenvalues, here on the scale of the model's own errors.
    for i in np.flatnonzero((diagonal(found) < 0).any(1)):
        unit = np.sqrt(np.where(np.diag(bread[i]) > 0, np.diag(bread[i]), 1.0))
        values, axes = np.linalg.eigh(found[i] / np.outer(unit, unit))
        root = unit[:, None] * axes * np.sqrt(values.clip(0))
        found[i] = root @ root.T
    return found


def inverse(matrix: np.ndarray, free: np.ndarray) -> np.ndarray:
    """The inverses in the `free` coordinates; NaN where a matrix is not positive definite."""
    with np.errstate(all="ignore"):
        unit = np.where(free, 1 / np.sqrt(diagonal(matrix)), 0.0)
        scaled = np.where(free[:, None] & free[:, :, None], matrix, 0.0)
        scaled = scaled * unit[:, None] * unit[:, :, None] + np.eye(free.shape[1]) * ~free[:, None]
        values, axes = np.linalg.eigh(np.nan_to_num(scaled, posinf=0, neginf=0))
        root = axes * unit[:, :, None] / np.sqrt(np.where(values > 1e-11, values, np.nan))[:, None]
    return root @ transposed(root)
