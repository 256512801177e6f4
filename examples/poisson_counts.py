"""A Poisson rate from a frequency table: right turns at a junction in 300 periods.

The counts are from the R tutorial "MLE - The Maximum Likelihood Estimate".
"""

import numpy as np
from jax.scipy.stats import poisson

import mlejax as mle


@mle.model(rate=mle.positive())
def right_turns(rate, turns):
    return poisson.logpmf(turns, rate)


# How many periods saw 0, 1, 2, ... right turns.
periods = np.array([14, 30, 36, 68, 43, 43, 30, 14, 10, 6, 4, 1, 1])
fit = right_turns.fit(turns=np.arange(len(periods)), freq_weights=periods)
print(fit)
