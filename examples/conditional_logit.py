"""One choice from each set of two to five alternatives. The set is the observation."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import mlejax as mle


@mle.model(beta=mle.coefficients("X"))
def choice(beta, X, chosen, mask):
    # Taking `mask` lets sets of similar size share compiled code; without it, none are padded.
    utility = X @ beta
    return jnp.where(mask, chosen * utility, 0).sum() - jax.nn.logsumexp(utility, where=mask)


rng = np.random.default_rng(0)
trip = np.repeat(np.arange(300), rng.integers(2, 6, size=300))
modes = pd.DataFrame(rng.normal(size=(len(trip), 2)), columns=["cost", "time"]).assign(trip=trip)
utility = -modes["cost"] - 0.5 * modes["time"] + rng.gumbel(size=len(trip))
modes["chosen"] = utility == utility.groupby(trip).transform("max")

fit = choice.fit(modes, X=["cost", "time"], unit="trip")
print(fit)
