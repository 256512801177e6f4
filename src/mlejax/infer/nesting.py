"""Whether one fit of a function is a special case of another fit of it."""

import re

import numpy as np

from mlejax.arrays import spread_rows
from mlejax.errors import InputError
from mlejax.fitting.estimates import Estimates
from mlejax.fitting.task import Task
from mlejax.parameters.declarations import Coefficients
from mlejax.parameters.trees import by_label

_ROWS = 2000  # what is outside a span in these rows is outside it in all
_SAME = 1e-12  # relative, for two fixed values
_SAME_HEIGHT = 0.01  # of two log-likelihoods, whose integrals may use different rules
_OUTSIDE = 1e-6  # of a column's length


def require_nested(restricted: Estimates, full: Estimates, tasks: tuple[Task, Task] | None) -> None:
    """With the `tasks`, coefficients are judged by their columns, and otherwise by their labels."""
    judged: set[str] = set()
    for label, own in by_label(tasks[0].layout.declared).items() if tasks else ():
        if tasks and isinstance(own, Coefficients) and _is_judged_by_columns(label, own, *tasks):
            judged.update(restricted.layout.leaves[label].names())
    place = {name: i for i, name in enumerate(restricted.layout.names) if name not in judged}
    for j in np.flatnonzero(full.fixed):
        if (i := place.get(name := full.layout.names[j])) is None:
            continue
        if not restricted.fixed[i]:
            raise _not_nested(f"{name!r} is free in the restricted fit but fixed in the full one")
        values = restricted.brief.values[:, i], full.brief.values[:, j]
        differ = ~np.isclose(*values, rtol=_SAME, atol=0)
        if (differ & restricted.is_maximum & full.is_maximum).any():
            raise _not_nested(f"they fix {name!r} at different values")
    if tasks is None:
        _require_shared_columns(restricted, full)
    elif tasks[1].count is None and restricted.layout.names == full.layout.names:
        _require_same_likelihood(restricted, *tasks)


def _require_shared_columns(restricted: Estimates, full: Estimates) -> None:
    """Without the data, a coefficient's column must at least be named in the full fit."""

    def words(name: str) -> set[str]:
        return set(re.findall(r"[^\W\d]\w*", name.partition("[")[2]))

    known = {"Intercept"}.union(*map(words, full.layout.names))
    for name, is_fixed in zip(restricted.layout.names, restricted.fixed, strict=True):
        if not is_fixed and words(name) and known.isdisjoint(words(name)):
            raise _not_nested(
                f"the full fit has nothing like {name!r} (if its columns can form that one, fit "
                "both again, since only their data can show it)"
            )


def _require_same_likelihood(estimates: Estimates, restricted: Task, full: Task) -> None:
    """With other covariates, the full likelihood must still pass through the restricted fit."""
    if estimates.is_maximum[0] and restricted.digest().data != full.digest().data:
        value = full.batches[0].values(estimates.x)
        if not np.isclose(value, estimates.loglik, rtol=_OUTSIDE, atol=_SAME_HEIGHT)[0]:
            raise _not_nested("the function was given different covariates")


def _is_judged_by_columns(label: str, declared: Coefficients, restricted: Task, full: Task) -> bool:
    """Refuse a predictor that the full fit cannot form. False if the rows cannot be paired."""
    datasets = restricted.data.example, full.data.example
    leaves = restricted.layout.leaves[label], full.layout.leaves.get(label)
    ours, theirs = (dataset.with_rows for dataset in datasets)
    common = restricted.outcomes & full.outcomes & ours.keys() & theirs.keys()
    matrices = [dataset.arguments.get(declared.argument, ()) for dataset in datasets]
    if leaves[1] is None or leaves[1].start.shape[1:] != leaves[0].start.shape[1:]:
        return False
    has_own_starts = len(restricted.start.x) + len(full.start.x) > 2
    if not common or has_own_starts or np.shape(matrices[0])[:-1] != np.shape(matrices[1])[:-1]:
        return False
    rows = spread_rows(count := len(matrices[0]), min(count, _ROWS), np.random.default_rng(0))
    is_paired = (np.array_equal(ours[k][rows], theirs[k][rows]) for k in common)
    if count == datasets[0].rows and not all(is_paired):
        return False
    sampled = (np.asarray(matrix[rows], float) for matrix in matrices)
    small, large = (np.nan_to_num(own).reshape(-1, own.shape[-1]) for own in sampled)
    is_fixed, values = _fixed_values(restricted, label)
    is_held, held = _fixed_values(full, label)
    for k in range(is_fixed.shape[1]):
        offset = small @ values[:, k] - large @ held[:, k]
        offset[np.abs(offset) <= _OUTSIDE * np.abs(small @ values[:, k]).max()] = 0.0
        is_outside = _is_outside(np.column_stack([small, offset]), large[:, ~is_held[:, k]])
        if (stray := np.flatnonzero(is_outside[:-1] & ~is_fixed[:, k])).size:
            name = leaves[0].names()[stray[0] * is_fixed.shape[1] + k]
            raise _not_nested(f"the full fit's free columns cannot form that of {name!r}")
        if is_outside[-1]:
            raise _not_nested(f"they fix parts of {label!r} at different values")
    return True


def _fixed_values(task: Task, label: str) -> tuple[np.ndarray, np.ndarray]:
    """Which coefficients are fixed, and their values or else 0, with a row for each column."""
    positions = task.layout.leaves[label].positions
    positions = positions.reshape(len(positions), -1)
    is_fixed = task.start.fixed[positions]
    return is_fixed, np.where(is_fixed, task.layout.natural(task.start.x[0])[positions], 0.0)


def _is_outside(columns: np.ndarray, basis: np.ndarray) -> np.ndarray:
    basis = basis / np.maximum(np.linalg.norm(basis, axis=0), np.finfo(float).tiny)
    left = columns - basis @ np.linalg.lstsq(basis, columns)[0]
    return np.linalg.norm(left, axis=0) > _OUTSIDE * np.linalg.norm(columns, axis=0)


def _not_nested(why: str) -> InputError:
    return InputError(
        f"The fits are not nested: {why}. Compare them with `vuong_test` or by their AIC."
    )
