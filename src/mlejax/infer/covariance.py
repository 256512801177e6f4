"""Covariances other than the inverse of the observed information."""

import numpy as np

from mlejax.diagnose.verdict import Verdict
from mlejax.solve.problem import Problems
from mlejax.solve.quadratic import diagonal

DESCRIPTIONS = {
    "observed": "observed information",
    "opg": "outer product of the scores",
    "robust": "sandwich, with no small-sample factor",
    None: "not computed",
}


def covariance(
    kind: str | None, problems: Problems, verdict: Verdict, squared_weights: bool
) -> np.ndarray | None:
    """The covariance of the working coordinates. Those that were held stay held."""
    if kind is None or kind == "observed":
        return None if kind is None else verdict.covariance
    outer = "outer squared" if squared_weights else "outer"
    meat = problems.objective.evaluate(verdict.point.x, problems.datasets, outer).information
    free = diagonal(verdict.covariance) > 0
    meat = np.where(free[:, None] & free[:, :, None], meat, 0.0)
    if kind == "robust":
        return verdict.covariance @ meat @ verdict.covariance
    unit = np.where(free, 1 / np.sqrt(diagonal(meat)), 0.0)
    scaled = meat * unit[:, None] * unit[:, :, None] + np.eye(free.shape[1]) * ~free[:, None]
    values, axes = np.linalg.eigh(np.nan_to_num(scaled))
    root = axes * unit[:, :, None] / np.sqrt(np.where(values > 1e-11, values, np.nan))[:, None]
    return root @ root.swapaxes(1, 2)
