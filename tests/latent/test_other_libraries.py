"""NumPyro distributions, Equinox modules and `mlejax.stats` inside models, as they are."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose
from pytest import approx

import mlejax as mle
from mlejax import stats


def test_a_numpyro_distribution_gives_the_gamma_fit_of_scipy():
    @mle.model(shape=mle.positive(), rate=mle.positive())
    def waits(shape, rate, y):
        return dist.Gamma(shape, rate).log_prob(y)

    y = np.random.default_rng(0).gamma(3.0, 2.0, 200)
    shape, _, scale = scipy.stats.gamma.fit(y, floc=0)

    fit = waits.fit(y=y)

    assert fit.converged
    assert_allclose([fit.params["shape"], fit.params["rate"]], [shape, 1 / scale], rtol=1e-7)


def test_an_equinox_module_is_a_parameter_beside_a_random_effect():
    line = eqx.nn.Linear(2, "scalar", key=jax.random.key(0))

    @mle.model(line=line, sd=mle.positive(), u=mle.random(by="g"))
    def mixed(line, sd, u, X, y):
        return dist.Normal(jax.vmap(line)(X) + sd * u, 1.0).log_prob(y)

    rng = np.random.default_rng(0)
    X, g = rng.normal(size=(60, 2)), np.arange(60) // 4
    y = rng.normal(X @ [1, -1] + 2 * rng.normal(size=15)[g])

    fit = mixed.fit(X=X, y=y, g=g)

    V = np.eye(60) + fit.params["sd"] ** 2 * np.equal.outer(g, g)
    gls = sm.GLS(y, sm.add_constant(X), V).fit()
    found = fit.params["line"]
    assert fit.converged
    assert_allclose(np.r_[found.bias, found.weight[0]], gls.params, rtol=1e-6)
    assert fit.loglik == approx(scipy.stats.multivariate_normal.logpdf(gls.resid, cov=V))


def test_the_negative_binomial_gives_the_regression_of_statsmodels():
    @mle.model(beta=mle.coefficients("X"), dispersion=mle.positive())
    def counts(beta, dispersion, X, y):
        return stats.negative_binomial.logpmf(y, jnp.exp(X @ beta), dispersion)

    rng = np.random.default_rng(0)
    X = sm.add_constant(rng.normal(size=300))
    y = rng.poisson(np.exp(X @ [1, 0.5]) * rng.gamma(2, 0.5, 300))
    peer = sm.NegativeBinomial(y, X).fit(method="newton", disp=False)

    fit = counts.fit(X=X, y=y)

    assert_allclose([*fit.params["beta"], fit.params["dispersion"]], peer.params, rtol=1e-6)
    assert_allclose([*fit.se["beta"], fit.se["dispersion"]], peer.bse, rtol=1e-6)
