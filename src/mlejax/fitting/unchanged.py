"""Making sure that the data is still what was fitted, before inference reads it again."""

import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.errors import changed_in_place
from mlejax.fitting.estimates import Estimates
from mlejax.fitting.objectives import with_objectives
from mlejax.fitting.task import Task

_UNNOTICED = 1e-4  # in the log-likelihood, or in the squared distance in standard errors
_ROUNDING = 1e-11  # of the log-likelihood, between two ways of summing it


def require_unchanged(task: Task, estimates: Estimates, use: str) -> None:
    """Small data is read in full. In large data, an edit shows in the likelihood if it matters."""
    require_intact(task, use)
    if not task.watch.is_exact and not _gives_same_fit(task, estimates):
        raise changed_in_place(use)


def require_intact(task: Task, use: str) -> None:
    if not task.watch.is_intact():
        raise changed_in_place(use)


@np.errstate(all="ignore")
def _gives_same_fit(task: Task, estimates: Estimates) -> bool:
    slack = _UNNOTICED * task.weight_scale
    if task.count is None:  # the fit's own objective may hold copies of some of the rows
        task, verdict = with_objectives(task), estimates.details()[0]
        if estimates.has_information and not verdict.causes.any():  # the slope alone is quicker
            now = task.batches[0].at(verdict.point.x, Kind.SLOPE)
            change = np.where(task.start.held, 0.0, now.gradient - verdict.point.gradient)[0]
            return bool(now.value[0] > -np.inf and change @ verdict.covariance[0] @ change < slack)
    top = estimates.loglik + (0.0 if estimates.penalty is None else estimates.penalty)
    for part in task.parts:
        if (i := part.datasets[estimates.is_maximum[part.datasets]]).size:
            value = part.objective.evaluate(estimates.x[i], i, Kind.GRADIENT).value
            if not np.allclose(value, top[i], rtol=_ROUNDING, atol=slack):
                return False
    return True
