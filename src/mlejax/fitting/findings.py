"""What went wrong with a dataset, in words and with the user's own row numbers."""

import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.data.batch import ManyDatasets
from mlejax.data.datasets import why_bad
from mlejax.data.interface import OneDataset
from mlejax.data.validity import require_finite
from mlejax.diagnose.messages import Problem, multimodal, perfectly_predicted, problems_of
from mlejax.diagnose.verdict import Cause
from mlejax.errors import InputError, row_listing
from mlejax.fitting.estimates import Estimates
from mlejax.fitting.task import Task
from mlejax.objective.interface import rows_where
from mlejax.solve.problem import take

_NOWHERE_FINITE = (
    "The log-likelihood is not finite at the start, or at any other point that was tried."
)


def problems_in(task: Task, estimates: Estimates, i: int) -> tuple[Problem, ...]:
    """Those of dataset `i`, gravest first."""
    worst, notes = estimates.worst[i], estimates.notes.get(i, ())
    if worst == Cause.BAD_DATA:
        return (Problem("bad_data", (), why_rejected(task, estimates, i)),)
    if worst <= Cause.NO_VARIANCE and not estimates.rivals.get(i):
        return notes
    verdict = take(estimates.details()[0], i)

    def perfect_rows() -> np.ndarray:
        objective = next(part.objective for part in task.parts if i in part.datasets)
        terms = (objective.term_blocks(x, i) for x in (verdict.point.x, verdict.retreat))
        rows = rows_where(perfectly_predicted, *terms)
        if task.weights is not None and isinstance(task.data, OneDataset):
            rows = rows[task.weights[rows] > 0]
        return _located(task, rows, i)

    with np.errstate(all="ignore"):
        found = tuple(problems_of(verdict, task.layout, perfect_rows))
    if rivals := estimates.rivals.get(i):
        found += (multimodal(task.layout, verdict.point.x, float(verdict.point.value), [*rivals]),)
    return found + notes


def why_rejected(task: Task, estimates: Estimates, i: int) -> str:
    data = task.data
    if isinstance(data, ManyDatasets) and (data.datasets.bad[i] or data.has_nonfinite[i]):
        return why_bad(data.datasets, i)
    return estimates.rejected.get(i, _NOWHERE_FINITE)


def _located(task: Task, terms: np.ndarray, i: int = 0) -> np.ndarray:
    """Terms that are groups keep their own numbers."""
    return terms if task.integration else task.data.locate(terms, i)


def start_refusal(task: Task) -> InputError:
    """Why no point was found at which the log-likelihood and its derivatives are finite."""
    if task.options.missing != "keep":
        require_finite(task.data.example)  # large data is not looked at until its sums are NaN
    objective, x = task.parts[0].objective, task.start.x[0]
    bad = rows_where(lambda terms: ~np.isfinite(terms), objective.term_blocks(x))
    if np.isfinite(objective.evaluate(x[None], np.zeros(1, int), Kind.GRADIENT).value[0]):
        return InputError(
            "The log-likelihood is finite at the start, but its derivatives are not, there or "
            "nearby. Look for a square root, power, norm or log that is evaluated at exactly 0, "
            "and keep its argument away from 0 with jnp.where before calling it."
        )
    where = ""
    if bad.size:
        where = (
            f" {bad.size:,} of {objective.rows:,} observations give -inf or NaN "
            f"({row_listing(_located(task, bad))}). They may lie outside the model's support."
        )
    return InputError(
        f"{_NOWHERE_FINITE}{where} "
        "Check the data and the declared bounds, or pass a different `start`."
        + (f"\n{task.integration.why_not_finite()}" if task.integration else "")
    )
