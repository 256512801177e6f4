"""Finding the parameters that a sandwich says nothing about, because no score varies with them.

The scores sum to zero at the maximum. So a dummy for one cluster has a total of zero in every
cluster, and G clusters can show variation in no more than G - 1 directions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.diagnose.messages import Problem
from mlejax.diagnose.verdict import KINDS, Cause, Verdict
from mlejax.errors import listing
from mlejax.fitting.cov_options import Cluster
from mlejax.fitting.task import Task
from mlejax.solve.problem import Batch

RANK_DEFICIENT = str(KINDS[Cause.NO_VARIANCE])
# Variances here are ratios to those of the observed information.
_NULL = 1e-7  # of the greatest; the most that is left of a zero once the solver has stopped
_ROUNDING = 1e-14  # of the greatest, for each unit of the information's condition number
_RESIDUE = 1e3  # times the squared distance to the maximum, where the totals would be zero
_ZERO = 1e-18
_SUSPECT = 1e-5  # a determinant, over that of equal variances, which calls for a closer look
_SHARE = 0.05  # of a parameter's variance that may lie in directions without any
_IMPLAUSIBLE = 0.01  # a variance that few clusters do not give by chance


class Evidence(NamedTuple):
    """The outer products of the total scores of some units, such as clusters."""

    matrix: np.ndarray
    units: float  # one more than the greatest rank that so many units allow


def deficiencies(
    task: Task, verdict: Verdict, evidence: Sequence[Sequence[Evidence]], batch: Batch
) -> list[tuple[int, np.ndarray, Problem]]:
    """Each dataset with a deficient variance: the natural values that have none, and why."""
    unit, found = task.weight_scale, []
    by_way = zip(*evidence, strict=True)
    ways = [np.array([own.matrix for own in way]) / unit for way in by_way]
    suspects = np.any([_is_suspect(verdict.covariance, matrices) for matrices in ways], axis=0)
    for i in np.flatnonzero(suspects).tolist():
        x, covariance = verdict.point.x[i], verdict.covariance[i]
        free = np.diag(covariance) > 0
        root = _root(covariance[np.ix_(free, free)])
        values = (np.eye(len(x)) if task.layout.is_plain else task.layout.jacobian(x))[
            :, free
        ] @ root
        slope = batch[[i]].at(x[None], Kind.GRADIENT).gradient[0, free] @ root
        rounding = _ROUNDING * np.linalg.cond(root / np.linalg.norm(root, axis=1)[:, None]) ** 2
        lacks, fewest = np.zeros(len(values), bool), np.inf
        for matrices, own in zip(ways, evidence[i], strict=True):
            matrix = matrices[i][np.ix_(free, free)]
            scale = np.linalg.eigvalsh(root.T @ matrix @ root)[-1]
            if scale < _NULL:  # either nothing varies, or the model's own errors are far too large
                outer = batch.objective.evaluate(x[None], batch.datasets[[i]], Kind.OUTER)
                rows = outer.information[0]
                scale = np.linalg.eigvalsh(root.T @ rows[np.ix_(free, free)] @ root)[-1]
            zero = np.clip(_RESIDUE * slope @ slope / unit + rounding * scale, 0, _NULL * scale)
            lacking, is_saturated = _lacking(matrix, root, values, scale, zero, own.units)
            lacks, fewest = lacks | lacking, min(fewest, own.units) if is_saturated else fewest
        if task.options.cov == "opg" and lacks.any():  # which has no inverse then
            lacks = values.any(1)
        lacks &= verdict.causes[i] == Cause.NONE
        if lacks.any() or fewest < np.inf:
            problem = _problem(task, lacks, fewest, int(free.sum()))
            found.append((int(batch.datasets[i]), lacks, problem))
    return found


def _is_suspect(covariance: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """A quick test that every deficient matrix fails, for batches of many."""
    free = np.einsum("bii->bi", covariance) > 0
    with np.errstate(all="ignore"):
        ratios = covariance @ np.where(free[:, None] & free[:, :, None], matrices, 0.0)
        mean = np.einsum("bii->b", ratios) / free.sum(1)
        scaled = ratios / mean[:, None, None] + np.eye(free.shape[1]) * ~free[:, None]
        is_sound = (np.linalg.det(scaled) > _SUSPECT) & (mean > _NULL)
    return free.any(1) & np.isfinite(ratios).all((1, 2)) & ~is_sound


def _root(covariance: np.ndarray) -> np.ndarray:
    """R with RR' the covariance, so that R'MR has the variances in units of the model's."""
    errors = np.sqrt(np.diag(covariance))
    sizes, axes = np.linalg.eigh(covariance / np.outer(errors, errors))
    return errors[:, None] * axes * np.sqrt(np.abs(sizes))


def _lacking(
    matrix: np.ndarray,
    root: np.ndarray,
    values: np.ndarray,
    scale: float,
    zero: float,
    count: float,
) -> tuple[np.ndarray, bool]:
    """Which of the `values` lack a variance, and whether there are too few units for full rank."""
    variances, axes = np.linalg.eigh(root.T @ matrix @ root)
    is_null, lengths = variances < max(zero, _ZERO), (values**2).sum(1)
    is_saturated = bool(is_null.any() and count - 1 <= (~is_null).sum())
    is_small = (values @ axes) ** 2 @ variances < _IMPLAUSIBLE * min(scale, 1) * lengths
    if is_saturated:
        # Most null directions are then a matter of chance, and harm no single parameter. Those
        # of coordinates whose own totals are all zero are not.
        steps = np.linalg.inv(root)
        is_idle = np.diag(matrix) < max(zero, _ZERO) * (steps**2).sum(0)
        null = np.linalg.qr(steps[:, is_idle])[0]
    else:
        null = axes[:, is_null]
    lacks = ((values @ null) ** 2).sum(1) > _SHARE * lengths
    return lacks | (is_small & is_saturated), is_saturated


def _problem(task: Task, lacks: np.ndarray, fewest: float, free: int) -> Problem:
    names = tuple(np.array(task.layout.names)[lacks].tolist())
    unit = "cluster" if isinstance(task.options.cov, Cluster) else "row"
    sentences = []
    if names:
        sentences.append(
            f"This kind of covariance gives no error for {listing(names)}: the scores do not vary "
            f"between {unit}s in that direction, as happens with a dummy for a single {unit}."
        )
    if fewest < np.inf:
        sentences.append(
            f"The clusters can show variation in only {fewest - 1:.0f} of the {free} directions of "
            "the parameters, so the errors are unreliable, and large joint tests impossible. "
            f"Use fewer parameters or more {unit}s."
        )
    else:
        sentences.append("The other errors hold.")
    return Problem(RANK_DEFICIENT, names or task.layout.names, " ".join(sentences))
