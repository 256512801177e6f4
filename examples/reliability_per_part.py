"""Which parts wear out first? One censored Weibull a part, from a simulated long table."""

import jax.numpy as jnp
import numpy as np
import pandas as pd

import mlejax as mle

PARTS, UNITS, TEST_HOURS = 100, 6000, 1500.0


@mle.model(shape=mle.positive(), scale=mle.positive(1000.0))
def lifetime(shape, scale, hours, failed):
    log_age = jnp.log(hours / scale)
    log_hazard = jnp.log(shape / scale) + (shape - 1) * log_age
    return failed * log_hazard - jnp.exp(shape * log_age)


rng = np.random.default_rng(0)
true_shape, true_scale = rng.uniform(1, 3, PARTS), rng.uniform(600, 2000, PARTS)
part = rng.integers(PARTS, size=UNITS)  # in no order, and unequally many of each
life = true_scale[part] * rng.weibull(true_shape[part])
units = pd.DataFrame(
    {
        "part": [f"P{number:03}" for number in part],
        "hours": np.minimum(life, TEST_HOURS),
        "failed": life < TEST_HOURS,
    }
)

fits = lifetime.fit_many(units, by="part")
b10_life = fits.params["scale"] * (-np.log(0.9)) ** (1 / fits.params["shape"])

print(fits)
print("Hours until a tenth of the units have failed, for the five weakest parts:")
print(pd.Series(b10_life, index=fits.keys).nsmallest(5).round().to_string())
