"""Marginal likelihoods and their derivatives against dense algebra and numerical integration."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.stats import multivariate_normal, norm, t

from mlejax.data.grouping import Grouping
from mlejax.latent.crossed import Crossed, structure
from mlejax.latent.modes import peak
from mlejax.latent.quadrature import group_integrals, group_peaks


def test_laplace_derivatives_follow_the_mode_exactly():
    """With terms a z^3 the mode solves 3 a u^2 - u + b = 0, so everything has a closed form."""
    one = Grouping(np.zeros(1, int), 1)

    def found(theta):
        def terms(theta, z):
            return theta[0] * z[0] ** 3 + theta[1] * z[0]

        return group_integrals(terms, one, 1, 1, theta)[0]

    def exact(theta):
        a, b = theta
        u = (1 - jnp.sqrt(1 - 12 * a * b)) / (6 * a)
        return a * u**3 + b * u - u**2 / 2 - jnp.log(1 - 6 * a * u) / 2

    def two_orders(f):
        return jax.jit(lambda x: (f(x), jax.grad(f)(x), jax.hessian(f)(x)))(np.array([-0.4, 1.3]))

    for ours, theirs in zip(two_orders(found), two_orders(exact), strict=True):
        assert_allclose(ours, theirs, rtol=1e-9)


def test_modes_are_found_from_where_the_integrand_is_convex():
    y = np.array([0.7, 0.8, 0.75, -0.9, -1.0])
    groups = Grouping(np.array([0, 0, 0, 1, 1]), 2)

    def terms(scale, z):
        return jax.scipy.stats.t.logpdf(y, 4, z[0], scale)

    def integral(own):
        def density(u):
            return t.pdf(own, 4, u, 0.1).prod() * norm.pdf(u)

        return np.log(quad(density, -6, 6, points=own, epsabs=0, epsrel=1e-11)[0])

    modes = jax.jit(lambda s: group_peaks(terms, groups, 1, s).mode[0])(0.1)
    found = jax.jit(partial(group_integrals, terms, groups, 1, 199))(0.1)

    assert_allclose(modes, [0.75, -0.95], atol=0.01)
    assert_allclose(found, [integral(y[:3]), integral(y[3:])], atol=1e-6)


@pytest.mark.parametrize("levels", [4, 60], ids=["dense coupling", "sparse coupling"])
def test_elimination_agrees_with_the_dense_normal_model(levels):
    rng = np.random.default_rng(0)
    first, second = np.r_[:70, rng.integers(70, size=50)], rng.permutation(120) % levels
    x, y = rng.normal(size=(2, 120))
    layout = structure([(Grouping(first, 70), 2), (Grouping(second, levels), 1)], 0)

    def integrand(sd):
        def terms(_, z):
            return jax.scipy.stats.norm.logpdf(y, sd[0] * z[0] + sd[1] * x * z[1] + sd[2] * z[2])

        return Crossed(layout, terms)

    @jax.jit
    def found(sd):
        top = peak(integrand, sd, jnp.zeros((layout.coordinates, 1)))
        return top.laplace()[0], top.mode[:, 0], top.factor.variances()[:, 0]

    loglik, modes, variances = found(np.array([1.5, 0.5, 0.8]))

    own = np.eye(70)[first]
    Z = np.c_[1.5 * own, 0.5 * x[:, None] * own, 0.8 * np.eye(levels)[second]]
    posterior = np.linalg.inv(Z.T @ Z + np.eye(Z.shape[1]))
    assert_allclose(loglik, multivariate_normal.logpdf(y, cov=Z @ Z.T + np.eye(120)), rtol=1e-11)
    assert_allclose(modes, posterior @ Z.T @ y, atol=1e-10)
    assert_allclose(variances, np.diag(posterior), rtol=1e-10)
