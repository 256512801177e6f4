"""What a mixed fit says about its groups."""

from typing import NamedTuple

import numpy as np


class RandomEffect(NamedTuple):
    """One random effect's groups, on the standard normal scale that the function sees.

    `mode` is the most probable value given the data and the estimates. `se` comes from the
    curvature there, and leaves out the uncertainty of the estimates.
    """

    keys: np.ndarray
    mode: np.ndarray  # (groups,) or (groups, size)
    se: np.ndarray
