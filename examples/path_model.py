"""Mediation, x -> m -> y and x -> y, as a multivariate normal with the implied covariance."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal

import mlejax as mle


@mle.model(a=0.0, b=0.0, direct=0.0, mean=np.zeros(3), sd=mle.positive(np.ones(3)))
def mediation(a, b, direct, mean, sd, scores):
    paths = jnp.array([[0, 0, 0], [a, 0, 0], [direct, b, 0]])
    loadings = (jnp.eye(3) + paths + paths @ paths) * sd
    return multivariate_normal.logpdf(scores, mean, loadings @ loadings.T)


rng = np.random.default_rng(0)
x = rng.normal(size=200)
m = rng.normal(0.5 * x)
y = rng.normal(0.7 * m + 0.2 * x)

fit = mediation.fit(scores=np.c_[x, m, y])
print(fit)
print(f"Indirect effect: {fit.params['a'] * fit.params['b']:.3f}")
