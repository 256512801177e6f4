"""Trying a function on rearranged rows, where its trace proves nothing about them."""

from functools import partial

import jax
import numpy as np

from mlejax.arrays import spread_rows
from mlejax.compile.derivatives import Kind
from mlejax.compile.xla import host_device
from mlejax.data.records import Dataset
from mlejax.errors import InputError
from mlejax.objective.whole import WholeObjective
from mlejax.trace.independence import Retrace
from mlejax.trace.likelihood import Likelihood

_TRIAL_ROWS = 512
_are_same = partial(np.allclose, rtol=1e-9, atol=1e-12)  # to within rounding


def rows_stay_apart(dataset: Dataset, retrace: Retrace, x: np.ndarray) -> bool:
    """Whether each row's term stays the same among other rows, and in another place."""
    rng = np.random.default_rng(0)
    some = spread_rows(dataset.rows, min(dataset.rows, _TRIAL_ROWS), rng)
    # Two halves, so that whichever row decides a maximum is absent from one of them.
    order, half = rng.permutation(len(some)), (len(some) + 1) // 2
    halves = order[:half], order[-half:]
    samples = some, *(some[own] for own in halves)
    try:
        before, *after = (_terms(retrace(dataset.take(rows)), x) for rows in samples)
    except (InputError, jax.errors.TracerArrayConversionError):
        return False
    if [len(terms) for terms in (before, *after)] != [len(some), half, half]:
        return False
    return _are_same(before[np.concatenate(halves)], np.concatenate(after))


def order_matters(dataset: Dataset, retrace: Retrace, x: np.ndarray) -> bool:
    """Whether the total changes when the rows are shuffled."""
    rng, rows = np.random.default_rng(0), np.arange(dataset.rows)
    orders = rows, np.roll(rows, 1), rng.permutation(rows)
    totals = [_total(retrace(dataset.take(order)), x) for order in orders]
    return not _are_same(totals, totals[0])


def _off_zero(x: np.ndarray) -> np.ndarray:
    """A coefficient of zero would hide a lag."""
    return x + 0.01 * np.random.default_rng(0).uniform(0.5, 1, len(x)) * (x == 0)


def _terms(likelihood: Likelihood, x: np.ndarray) -> np.ndarray:
    with jax.ensure_compile_time_eval():  # `estimate` may be running under `jit`
        objective = WholeObjective(likelihood, None, host_device())
        return next(objective.term_blocks(_off_zero(x)))


def _total(likelihood: Likelihood, x: np.ndarray) -> float:
    objective = WholeObjective(likelihood, None, host_device())
    return objective.evaluate(_off_zero(x)[None], np.zeros(1, int), Kind.GRADIENT).value[0]
