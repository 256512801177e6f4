"""Covariances other than the inverse of the observed information."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.data.records import WeightKind
from mlejax.errors import InputError
from mlejax.fitting.cov_options import NO_FACTOR, SMALLEST, Cluster, Cov, Hac, Survey
from mlejax.fitting.estimates import Errors, Estimates
from mlejax.fitting.leader import decided_once
from mlejax.fitting.task import Task
from mlejax.infer.rank import RANK_DEFICIENT, Evidence, deficiencies
from mlejax.infer.score_variance import (
    Passes,
    bartlett,
    cluster_totals,
    clustered,
    crossings,
    score_passes,
    stratified,
)
from mlejax.objective.threads import serial_blas
from mlejax.solve.problem import Batch, take
from mlejax.solve.quadratic import diagonal, transposed

_OF_MODEL = {
    None: (Errors.NONE, "not computed"),
    "observed": (Errors.OBSERVED, "observed information"),
    "opg": (Errors.OPG, "outer product of the scores"),
}


class ScoreVariance(NamedTuple):
    matrix: np.ndarray
    evidence: list[Evidence]  # one for each way of clustering


def with_errors(task: Task, estimates: Estimates) -> Estimates:
    """`estimates` with the kind of covariance that the task asks for."""
    kind, clusters = task.options.cov, []
    notes = {
        i: tuple(p for p in own if p.kind != RANK_DEFICIENT) for i, own in estimates.notes.items()
    }
    if kind is None:
        estimates = estimates.with_covariance(None)
    elif kind != "observed":
        verdict = estimates.details()[0]
        matrix = np.full_like(verdict.covariance, np.nan)
        lacks = np.zeros(verdict.causes.shape, bool)
        for batch in task.batches:
            if not (batch := batch[verdict.is_maximum[batch.datasets]]).datasets.size:
                continue
            own = take(verdict, batch.datasets)
            free = diagonal(own.covariance) > 0
            found = score_variances(task, kind, batch, own.point.x, free)
            middle = np.array([f.matrix for f in found])
            clusters = [evidence.units for evidence in found[0].evidence]
            if task.count is None and type(kind) is Cluster and min(clusters) < 2:
                raise InputError("Clustered errors need at least two clusters, but there is one.")
            cov = inverse(middle, free) if kind == "opg" else _sandwich(own.covariance, middle)
            matrix[batch.datasets] = cov
            judge = partial(deficiencies, task, own, [f.evidence for f in found])
            for i, lacking, problem in decided_once(batch, judge):
                lacks[i], notes[i] = lacking, (*notes.get(i, ()), problem)
        estimates = estimates.with_covariance(matrix, lacks)
    elif estimates.errors_kind != Errors.OBSERVED:
        estimates = estimates.with_covariance(estimates.details()[0].covariance)
    errors_kind, cov_type = _described(kind, clusters if task.count is None else [])
    estimates = replace(estimates, errors_kind=errors_kind, cov_type=cov_type, notes=notes)
    return _given_the_others(task, estimates)


def _given_the_others(task: Task, estimates: Estimates) -> Estimates:
    """REML's coefficients get their covariance given the other parameters: inv(X' inv(V) X)."""
    if task.integration is None or not len(positions := task.integration.coefficients):
        return estimates
    verdict, covariance = estimates.details()
    if covariance is None or not estimates.is_maximum[0]:
        return estimates
    own = task.layout.own_coordinates[positions]
    covariance, block = covariance.copy(), np.ix_(np.zeros(1, int), own, own)
    covariance[:, own], covariance[:, :, own] = 0.0, 0.0
    covariance[block] = np.linalg.inv(verdict.point.information[block])
    return estimates.with_covariance(covariance)


def _described(kind: Cov, clusters: list[float]) -> tuple[Errors, str]:
    if kind in (None, "observed", "opg"):
        return _OF_MODEL[kind]
    if isinstance(kind, Survey):
        correction = "" if kind.population is None else ", finite population"
        counts = f"{len(kind.strata):,} units, {kind.strata.max() + 1:,} strata"
        return Errors.DEPENDENT, f"survey design ({counts}{correction})"
    name, factor = "sandwich", getattr(kind, "factor", NO_FACTOR)
    if isinstance(kind, Hac):
        name = f"Newey-West (Bartlett, {kind.lags} lags)"
    elif isinstance(kind, Cluster):
        sizes = [f" (G = {count:,})" for count in clusters] or [""] * len(kind.names)
        name = "clustered by " + " and ".join(map(str.__add__, kind.names, sizes))
    scaling = "no small-sample factor" if factor == NO_FACTOR else f"factor {factor}"
    errors = Errors.DEPENDENT if isinstance(kind, Cluster | Hac) else Errors.ROBUST
    return errors, f"{name}, with {scaling}"


def score_variances(
    task: Task, kind: Cov, batch: Batch, x: np.ndarray, free: np.ndarray
) -> list[ScoreVariance]:
    """For each problem, the variance of its total score in the `free` coordinates."""
    nobs = task.nobs[batch.datasets] if task.integration is None else np.array([_groups(task)])
    with np.errstate(all="ignore"), serial_blas:
        if isinstance(kind, Hac) and kind.lags >= nobs.max():
            raise InputError(f"`hac` has {kind.lags:,} lags, but needs fewer lags than rows.")
        if isinstance(kind, Cluster | Hac):
            passes = score_passes(task, batch, x, kind if isinstance(kind, Cluster) else None)
            found = [dependent_variance(kind, own, x.shape[1]) for own in passes]
        else:
            outer = Kind.OUTER_SQUARED if task.weight_kind == WeightKind.SAMPLING else Kind.OUTER
            matrices = batch.objective.evaluate(x, batch.datasets, outer).information
            found = [ScoreVariance(own, [Evidence(own, np.inf)]) for own in matrices]
        factors, masks = _row_factor(kind, nobs, free.sum(1)), free[:, None] & free[:, :, None]
        matrices = np.where(masks, np.array([own.matrix for own in found]) * factors, 0.0)
    return [own._replace(matrix=matrix) for matrix, own in zip(matrices, found, strict=True)]


def _groups(task: Task) -> float:
    """The number of terms of an integrated likelihood, with their weights counted."""
    terms = task.parts[0].likelihood.terms.count
    return terms * replace(task.data.example, weights=task.weights).mean_count


def dependent_variance(kind: Cluster | Hac, passes: Passes, size: int) -> ScoreVariance:
    """Of the total of any `size` values that each row has."""
    if isinstance(kind, Hac):
        matrix = bartlett(passes(), kind.lags, size)
        return ScoreVariance(matrix, [Evidence(matrix, np.inf)])
    if isinstance(kind, Survey):
        totals = cluster_totals(passes(), size, len(kind.strata))
        matrix = stratified(totals, kind.strata, kind.population)
        sampled = np.bincount(kind.strata)[kind.strata]
        has_census = kind.population is not None and (kind.population == sampled).any()
        # Where all of a stratum was sampled, a variance of zero is the truth.
        count = len(kind.strata) - kind.strata.max()
        return ScoreVariance(matrix, [] if has_census else [Evidence(matrix, count)])
    ways = len(kind.groups)
    products, counts = clustered(passes, ways, size)
    scales = np.array([(-1.0) ** (len(some) + 1) for some in crossings(ways)])
    if kind.factor != NO_FACTOR:
        used = counts.min() if kind.factor == SMALLEST else counts
        scales *= used / (used - 1)
    matrix = np.tensordot(scales, products, 1) * (1 if counts.min() > 1 else np.nan)
    return ScoreVariance(matrix, list(map(Evidence, products[:ways], counts[:ways].tolist())))


def _row_factor(kind: Cov, n: np.ndarray, k: np.ndarray) -> np.ndarray:
    spare = np.where(n > k, n - k, np.nan)
    known = {"n/(n-1)": n / (n - 1), "n/(n-k)": n / spare, "(n-1)/(n-k)": (n - 1) / spare}
    formula = getattr(kind, "factor", NO_FACTOR).split()[-1]
    return known.get(formula, np.ones(len(n)))[:, None, None]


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
