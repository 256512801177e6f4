"""The likelihoods that several test files fit."""

import jax
import jax.numpy as jnp
from jax.scipy import stats

import mlejax as mle


@mle.model(beta=mle.coefficients("X"), sigma=mle.positive())
def linear(beta, sigma, X, y):
    return stats.norm.logpdf(y, X @ beta, sigma)


@mle.model(beta=mle.coefficients("X"))
def logit(beta, X, y):
    eta = X @ beta
    return y * eta - jax.nn.softplus(eta)


@mle.model(beta=mle.coefficients("X"))
def probit(beta, X, y):
    return stats.norm.logcdf((2 * y - 1) * (X @ beta))


@mle.model(beta=mle.coefficients("X"))
def poisson(beta, X, y):
    return stats.poisson.logpmf(y, jnp.exp(X @ beta))


@mle.model(beta=mle.coefficients("X"), theta=mle.positive())
def negative_binomial(beta, theta, X, y):
    return stats.nbinom.logpmf(y, theta, theta / (theta + jnp.exp(X @ beta)))


@mle.model(beta=mle.coefficients("X"), sigma=mle.positive())
def tobit(beta, sigma, X, y):
    mean = X @ beta
    return jnp.where(y > 0, stats.norm.logpdf(y, mean, sigma), stats.norm.logcdf(-mean / sigma))


@mle.model(beta=mle.coefficients("X"), sigma=mle.positive())
def weibull_survival(beta, sigma, X, time, died):
    z = (jnp.log(time) - X @ beta) / sigma
    return died * (z - jnp.log(sigma * time)) - jnp.exp(z)


@mle.model(rate=mle.positive())
def poisson_rate(rate, y):
    return stats.poisson.logpmf(y, rate)


@mle.model(rate=mle.positive())
def exponential(rate, t):
    return jnp.log(rate) - rate * t


@mle.model(m=0.0, v=mle.positive(0.1))
def meta_analysis(m, v, effect, se):
    return stats.norm.logpdf(effect, m, jnp.sqrt(se**2 + v))


def ordered_model(cdf, levels):
    """An ordered response 1..levels, whose outer cuts are infinite."""

    @mle.model(cuts=mle.ordered(levels - 1), beta=mle.coefficients("X"))
    def ordered_response(cuts, beta, X, y):
        edges = jnp.concatenate([jnp.array([-jnp.inf]), cuts, jnp.array([jnp.inf])])
        eta = X @ beta
        return jnp.log(cdf(edges[y] - eta) - cdf(edges[y - 1] - eta))

    return ordered_response
