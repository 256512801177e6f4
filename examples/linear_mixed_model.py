"""Growth curves with a random intercept and slope for each child, by ML and by REML."""

import numpy as np
from jax.scipy.stats import norm

import mlejax as mle


@mle.model(
    beta=mle.coefficients("X"),
    sd=mle.positive([1.0, 1.0]),
    sigma=mle.positive(),
    u=mle.random(by="child", size=2),
)
def growth(beta, sd, sigma, u, X, height):
    return norm.logpdf(height, (X * (beta + sd * u)).sum(1), sigma)


rng = np.random.default_rng(0)
child = np.repeat(np.arange(40), rng.integers(3, 8, size=40))
age = rng.uniform(-2, 2, len(child))
own = rng.normal([10.0, 2.0], [1.5, 0.5], size=(40, 2))[child]
visits = {"child": child, "age": age, "height": rng.normal(own[:, 0] + own[:, 1] * age, 0.7)}

ml = growth.fit(visits, X="~ age")
reml = growth.fit(visits, X="~ age", reml="beta", start=ml)

print(ml, reml, sep="\n\n")
print("The first child's deviations:", reml.params["sd"] * reml.random_effects["u"].mode[0])
