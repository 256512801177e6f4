"""Wages that are seen only for those who work, with errors correlated with that choice."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import mlejax as mle


@mle.model(
    beta=mle.coefficients("X"),
    gamma=mle.coefficients("Z"),
    sigma=mle.positive(),
    rho=mle.bounded(-1, 1),
)
def heckman(beta, gamma, sigma, rho, X, Z, wage):
    works = ~jnp.isnan(wage)
    error = (jnp.where(works, wage, 0) - X @ beta) / sigma
    selected = norm.logcdf((Z @ gamma + rho * error) / jnp.sqrt(1 - rho**2))
    return jnp.where(works, norm.logpdf(error) - jnp.log(sigma) + selected, norm.logcdf(-Z @ gamma))


rng = np.random.default_rng(0)
school, children = rng.normal(size=(2, 1000))
errors = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 1000)
works = 0.3 + 0.5 * school - children + errors[:, 0] > 0
wage = np.where(works, 2 + 0.4 * school + 0.8 * errors[:, 1], np.nan)
people = {"school": school, "children": children, "wage": wage}

fit = heckman.fit(people, X="~ school", Z="~ school + children", missing="keep")
print(fit)
