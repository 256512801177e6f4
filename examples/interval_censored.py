"""Gamma lifetimes known only to lie between two inspections, or beyond the last."""

import jax.numpy as jnp
import numpy as np

import mlejax as mle
from mlejax import stats


@mle.model(shape=mle.positive(), scale=mle.positive())
def lifetimes(shape, scale, last_seen, found_failed, failed):
    upper = jnp.where(failed, found_failed, jnp.inf)
    return stats.censored(stats.gamma, last_seen, upper, shape, scale=scale)


life = np.random.default_rng(0).gamma(2.5, 2.0, size=200)
last_seen = np.minimum(np.floor(life), 8.0)
parts = {"last_seen": last_seen, "found_failed": last_seen + 1, "failed": life < 8}

fit = lifetimes.fit(parts)
print(fit)
