"""What makes weights unusable."""

import numpy as np

from mlejax.data.records import Dataset, WeightKind
from mlejax.errors import InputError, row_listing

ALL_ZERO = "All weights are zero, so there is nothing to fit."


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
