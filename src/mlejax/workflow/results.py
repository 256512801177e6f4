"""The parts of a result that one dataset and many share."""

from collections.abc import Callable

import jax
import numpy as np

from mlejax.data import Dataset
from mlejax.data.digest import Sample
from mlejax.diagnose.messages import Problem, multimodal, perfectly_predicted, problems_of
from mlejax.diagnose.search import Rival
from mlejax.diagnose.verdict import Verdict
from mlejax.objective.interface import Objective, rows_where
from mlejax.parameters.layout import Layout
from mlejax.solve.problem import take

Locate = Callable[[np.ndarray], np.ndarray]  # from positions among the terms to rows of the data


def described(
    verdict: Verdict,
    layout: Layout,
    objective: Objective,
    dataset: int,
    rivals: list[Rival],
    locate: Locate,
    weights: np.ndarray | None,
) -> tuple[Problem, ...]:
    """The problems in the `verdict` on one dataset."""

    def perfect_rows() -> np.ndarray:
        terms = (objective.term_blocks(x[0], dataset) for x in (verdict.point.x, verdict.retreat))
        rows = rows_where(perfectly_predicted, *terms)
        return locate(rows if weights is None else rows[weights[rows] > 0])

    with np.errstate(all="ignore"):
        found = tuple(problems_of(take(verdict, 0), layout, perfect_rows))
    if rivals:
        found += (multimodal(layout, verdict.point.x[0], verdict.point.value[0], list(rivals)),)
    return found


def original_rows(rows: np.ndarray, kept: np.ndarray | None) -> np.ndarray:
    """Positions among the terms, as positions in the data before any rows were dropped."""
    return rows if kept is None else kept[rows % len(kept)]


def observed_sample(dataset: Dataset) -> Sample:
    arrays = [leaf for leaf in jax.tree.leaves(dataset.unshared) if leaf.ndim]
    longest = max(map(len, arrays), default=0)
    arrays = [array for array in arrays if len(array) == longest]
    return Sample(tuple(arrays), dataset.kept, dataset.weights, dataset.weight_kind)


def counted_rows(dataset: Dataset, rows: int) -> float:
    """How many observations `rows` rows stand for."""
    if (weights := dataset.weights) is None:
        return rows
    return float(weights.sum() if dataset.weight_kind == "frequency" else np.count_nonzero(weights))
