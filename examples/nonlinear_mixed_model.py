"""The decay of a drug whose elimination rate is lognormal across subjects."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import mlejax as mle


@mle.model(
    peak=mle.positive(5.0),
    rate=mle.positive(0.5),
    spread=mle.positive(0.5),
    sigma=mle.positive(),
    u=mle.random(by="subject"),
)
def elimination(peak, rate, spread, sigma, u, hours, level):
    return norm.logpdf(level, peak * jnp.exp(-rate * jnp.exp(spread * u) * hours), sigma)


rng = np.random.default_rng(0)
subject = np.repeat(np.arange(30), 5)
hours = np.tile([0.5, 1.0, 2.0, 4.0, 8.0], 30)
rates = 0.3 * rng.lognormal(0, 0.4, 30)
level = rng.normal(10 * np.exp(-rates[subject] * hours), 0.5)

fit = elimination.fit(subject=subject, hours=hours, level=level)
print(fit)
