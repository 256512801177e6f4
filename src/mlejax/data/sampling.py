"""Choosing rows at random."""

import numpy as np


def spread_rows(total: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """One random row from each of `count` equal stretches, which suits sorted data too."""
    edges = np.arange(count + 1) * total // count
    return edges[:-1] + (rng.random(count) * np.diff(edges)).astype(int)
