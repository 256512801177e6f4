"""Finding and naming values that cannot be used: missing or infinite data, and faulty weights."""

from collections.abc import Iterator
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array
from mlejax.data.records import Dataset, WeightKind
from mlejax.errors import InputError, row_listing

_BLOCK_VALUES = 2**20
_MOST_FINDINGS = 12
_ADVICE = {
    "missing": 'Pass missing="drop" to leave out rows with missing values, or missing="keep" if '
    "the function handles NaN itself.",
    "infinite": 'Infinite values are never dropped: correct them, or pass missing="keep" if the '
    "function handles them itself.",
    "NaN": "The formula itself made the NaN, as the log of a negative number does: change the "
    "formula, or remove those rows.",
}
ALL_ZERO = "All weights are zero, so there is nothing to fit."


def nonfinite_rows(array: Array) -> np.ndarray:
    """The positions along the first axis that hold NaN or infinity, found a block at a time."""
    found = [np.empty(0, np.int64)]
    if array.dtype.kind in "biu":
        return found[0]
    xp: ModuleType = jnp if isinstance(array, jax.Array) else np
    array = xp.atleast_1d(array)
    step = max(1, _BLOCK_VALUES * len(array) // max(1, array.size))
    if xp is jnp and _all_finite(array):
        return found[0]
    for start in range(0, len(array), step):
        finite = xp.isfinite(array[start : start + step])
        if not finite.all():
            found.append(start + np.flatnonzero(~finite.reshape(len(finite), -1).all(axis=1)))
    return np.concatenate(found)


@jax.jit
def _all_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def require_finite(dataset: Dataset) -> None:
    """Raise `InputError`, naming columns and rows, if data that is not shared has NaN or inf."""
    findings: dict[str, str] = {}
    for where, values, rows, nan_word in _suspects(dataset):
        block = np.asarray(values).reshape(len(rows), -1)
        numbers = dataset.locate(rows)
        for word, flags in (nan_word, np.isnan(block)), ("infinite", np.isinf(block)):
            if count := int(flags.sum()):
                amount = f"{count:,} {word} value{'s' * (count > 1)}"
                listed = row_listing(numbers[flags.any(axis=1)])
                findings[f"{where} has {amount} ({listed})."] = word
        if len(findings) >= _MOST_FINDINGS:
            break
    if findings:
        advice = [_ADVICE[word] for word in dict.fromkeys(findings.values())]
        raise InputError("\n".join([*findings, *advice]))


def _suspects(dataset: Dataset) -> Iterator[tuple[str, Array, np.ndarray, str]]:
    """Each faulty array or matrix column: its name, faulty values, rows, and word for NaN."""
    for name, tree in dataset.arguments.items():
        for path, array in jax.tree.leaves_with_path(None if name in dataset.shared else tree):
            if not len(rows := nonfinite_rows(array)):
                continue
            key = name + jax.tree_util.keystr(path)
            if key not in dataset.columns:
                source = dataset.recipes.get(name, name)
                where = f"Argument {key}" if path else f"Argument {name!r}"
                where = where if source == name else f"Column {source!r} of argument {name!r}"
                yield where, (array[rows] if array.ndim else array), rows, "missing"
                continue
            formula = dataset.formulas.get(name)
            for position, label in enumerate(dataset.columns[key]):
                if len(rows := nonfinite_rows(array[..., position])):
                    where, word = f"Column {label!r} of argument {key!r}", "missing"
                    if formula is not None and not formula.gaps[position]:
                        word = "NaN"
                    elif formula is not None and formula.gaps[position] != (label,):
                        sources = " and ".join(map(repr, formula.gaps[position]))
                        where = f"The part of argument {key!r} made from column {sources}"
                    yield where, array[..., position][rows], rows, word


def weight_faults(weights: np.ndarray, kind: str | None) -> list[tuple[np.ndarray, str, str]]:
    """For each fault: where it is, what it is, and what to do."""
    faults = [
        (np.isnan(weights), "missing", 'Fill them in, or pass missing="drop".'),
        (np.isinf(weights), "infinite", "Correct them, or remove those rows."),
        (weights < 0, "negative", "Weights must be zero or more."),
    ]
    if kind == WeightKind.FREQUENCY:
        advice = "freq_weights count repeated rows; for other weights use sampling_weights."
        faults.append((weights != np.floor(weights), "not whole numbers", advice))
    return faults


def require_weights(dataset: Dataset) -> None:
    if (weights := dataset.weights) is None:
        return
    kind = dataset.weight_kind
    if weights.ndim != 1:
        raise InputError(f"Weights need one value per row, but have shape {weights.shape}.")
    for faulty, fault, advice in weight_faults(weights, kind):
        if faulty.any():
            rows = dataset.locate(np.flatnonzero(faulty))
            raise InputError(f"Some {kind} weights are {fault} ({row_listing(rows)}). {advice}")
