"""Each family's textbook log-likelihood, written once for both NumPy and JAX."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

LOG_ROOT_TAU = 0.5 * np.log(2 * np.pi)


def _likelihoods(xp: Any, special: Any) -> dict[str, Callable[..., Any]]:
    log, exp, gammaln = xp.log, xp.exp, special.gammaln

    def normal_density(y, mean, sigma):
        return -0.5 * ((y - mean) / sigma) ** 2 - log(sigma) - LOG_ROOT_TAU

    def normal(beta, sigma, X, y):
        return normal_density(y, X @ beta, sigma)

    def logit(beta, X, y):
        eta = X @ beta
        return y * eta - xp.logaddexp(0, eta)

    def probit(beta, X, y):
        return special.log_ndtr((2 * y - 1) * (X @ beta))

    def poisson(beta, X, y):
        eta = X @ beta
        return y * eta - exp(eta) - gammaln(y + 1)

    def negative_binomial(beta, alpha, X, y):
        eta, size = X @ beta, 1 / alpha
        ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
        return ways + y * (log(alpha) + eta) - (y + size) * xp.log1p(alpha * exp(eta))

    def zero_inflated_poisson(beta, share, X, y):
        counted = xp.log1p(-share) + poisson(beta, X, y)
        return xp.where(y == 0, xp.logaddexp(log(share), counted), counted)

    def gamma(beta, shape, X, y):
        log_ratio = log(shape * y) - X @ beta
        return shape * log_ratio - exp(log_ratio) - log(y) - gammaln(shape)

    def weibull(beta, shape, X, y, observed):
        z = shape * (log(y) - X @ beta)
        return observed * (log(shape / y) + z) - exp(z)

    def tobit(beta, sigma, X, y, observed):
        mean = X @ beta
        below = special.log_ndtr((y - mean) / sigma)
        return xp.where(observed == 1, normal_density(y, mean, sigma), below)

    def beta_regression(beta, precision, X, y):
        a, b = precision * special.expit(X @ beta), precision * special.expit(-(X @ beta))
        constant = gammaln(precision) - gammaln(a) - gammaln(b)
        return constant + (a - 1) * log(y) + (b - 1) * xp.log1p(-y)

    def student_t(beta, sigma, df, X, y):
        constant = gammaln((df + 1) / 2) - gammaln(df / 2) - 0.5 * log(np.pi * df) - log(sigma)
        return constant - (df + 1) / 2 * xp.log1p(((y - X @ beta) / sigma) ** 2 / df)

    def cauchy(mu, sigma, y):
        return -log(np.pi * sigma) - xp.log1p(((y - mu) / sigma) ** 2)

    def gev(mu, sigma, xi, y):
        log_t = -xp.log1p(xi * (y - mu) / sigma) / xi
        return (xi + 1) * log_t - exp(log_t) - log(sigma)

    def mixture(share, mu1, mu2, sigma1, sigma2, y):
        first = log(share) + normal_density(y, mu1, sigma1)
        return xp.logaddexp(first, xp.log1p(-share) + normal_density(y, mu2, sigma2))

    def michaelis_menten(vmax, km, sigma, dose, y):
        return normal_density(y, vmax * dose / (km + dose), sigma)

    families = (
        *(normal, logit, probit, poisson, negative_binomial, zero_inflated_poisson, gamma, weibull),
        *(tobit, beta_regression, student_t, cauchy, gev, mixture, michaelis_menten),
    )
    return {function.__name__: function for function in families}


WITH_NUMPY = _likelihoods(np, scipy.special)
WITH_JAX = _likelihoods(jnp, jax.scipy.special)
