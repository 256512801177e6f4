"""Padding datasets to a common size must never show in their fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal, norm
from numpy.testing import assert_allclose, assert_array_equal
from scale_models import assert_answer, normal
from scipy.optimize import minimize

import mlejax as mle
from mlejax.fitting import prepare


def samples(sizes):
    rng = np.random.default_rng(0)
    return [rng.normal(1, 2, size) for size in sizes]


@pytest.fixture
def buckets(monkeypatch):
    """The buckets of the next batch. Each is compiled for on its own."""
    found, sort = [], prepare.sort_into_buckets

    def recorded(*arguments):
        own, misfits = sort(*arguments)
        found.extend(own)
        return own, misfits

    monkeypatch.setattr(prepare, "sort_into_buckets", recorded)
    return found


def test_many_sizes_share_few_shapes_with_little_padding(buckets):
    y = samples([*range(3, 60), 5000])
    fits = normal.fit_many(y=y)
    assert_allclose(fits.params["sigma"], [own.std() for own in y], rtol=1e-5)
    assert [(len(b.datasets), b.rows) for b in buckets] == [(57, 64), (1, 8192)]


@pytest.mark.parametrize("sizes", [[1, 7, 7], [1, 4, 7], [7, 7]], ids=str)
def test_function_sees_its_own_length(sizes):
    @mle.model(mu=0.0)
    def shifted(mu, y):
        return norm.logpdf(y, mu + len(y))

    y = samples(sizes)
    fits = shifted.fit_many(y=y)
    assert_allclose(fits.params["mu"], [own.mean() - len(own) for own in y], atol=1e-7)
    assert_array_equal(fits.nobs, sizes)


def test_function_that_mixes_rows_sees_no_padding():
    @mle.model(mu=0.0)
    def shifted(mu, x, y):
        return norm.logpdf(y, mu + jnp.std(x))

    y = samples([5, 9, 5] * 24)
    fits = shifted.fit_many(x=y, y=y)
    assert_allclose(fits.params["mu"], [own.mean() - own.std() for own in y], atol=1e-7)


def test_two_samples_of_different_lengths_and_a_scalar_for_each_dataset():
    @mle.model(mu=0.0)
    def pooled(mu, a, b, shift):
        return norm.logpdf(a, mu), norm.logpdf(b, mu + shift)

    a, b, shift = samples([3, 3, 5]), samples([4, 2, 4]), np.arange(3.0)
    expected = [np.r_[u, v - s].mean() for u, v, s in zip(a, b, shift, strict=True)]
    fits = pooled.fit_many(a=a, b=b, shift=shift)
    assert_allclose(fits.params["mu"], expected, atol=1e-7)
    assert_array_equal(fits.nobs, [7, 5, 9])


def test_extended_likelihood_counts_its_yield_once():
    @mle.model(events=mle.positive(), mu=0.0)
    def extended(events, mu, y):
        return jnp.log(events) + norm.logpdf(y, mu), -events

    sizes = np.resize(np.arange(3, 16), 70)
    fits = extended.fit_many(y=samples(sizes))
    assert_allclose(fits.params["events"], sizes, rtol=1e-6)
    assert_allclose(fits.se["events"], np.sqrt(sizes), rtol=1e-5)


def garch_variances(omega, alpha, beta, r):
    variances = [1.0]
    for value in r[:-1]:
        variances.append(omega + alpha * value**2 + beta * variances[-1])
    return np.array(variances)


@pytest.mark.parametrize("count", [3, 66])
def test_garch_with_a_mask(count, buckets):
    @mle.model(omega=mle.positive(0.3), alpha=mle.bounded(0, 1, 0.2), beta=mle.bounded(0, 1, 0.5))
    def garch(omega, alpha, beta, r, mask):
        def step(variance, value):
            return omega + alpha * value**2 + beta * variance, variance

        _, variances = jax.lax.scan(step, 1.0, r)
        return jnp.where(mask, norm.logpdf(r, 0, jnp.sqrt(variances)), 0.0)

    r, variance = np.random.default_rng(1).normal(size=(1000, count)), 1.0
    for day in r:
        day *= np.sqrt(variance)
        variance = 0.2 + 0.3 * day**2 + 0.5 * variance
    series = [r[: 900 + i, i] for i in range(count)]
    fits = garch.fit_many(r=series)
    assert len(buckets) == 1
    assert_array_equal(fits.nobs, 900 + np.arange(count))

    def deviance(x):
        variances = garch_variances(*x, series[0])
        return np.sum(np.log(2 * np.pi * variances) + series[0] ** 2 / variances)

    best = minimize(deviance, [0.2, 0.3, 0.5], method="Nelder-Mead", tol=1e-7)
    single = garch.fit(r=series[0], starts=1)
    assert_answer(fits[0], best.x, single.to_frame()["se"], -best.fun / 2)


def test_mask_with_lags_and_with_a_total(buckets):
    def lagged(phi, y, mask):
        return jnp.where(mask[1:], norm.logpdf(y[1:], phi * y[:-1]), 0.0)

    y = samples(range(4, 14))
    expected = [own[1:] @ own[:-1] / (own[:-1] @ own[:-1]) for own in y]
    fits = mle.model(phi=0.0)(lagged).fit_many(y=y)
    assert_allclose(fits.params["phi"], expected, atol=1e-7)
    assert_array_equal(fits.nobs, np.arange(3, 13))
    assert len(buckets) == 1
    buckets.clear()
    total = mle.model(phi=0.0)(
        lambda phi, y, mask: 2 * jnp.log(jnp.exp(lagged(phi, y, mask).sum() / 2))
    )
    assert_allclose(total.fit_many(y=y).params["phi"], expected, atol=1e-7)


def test_mask_where_the_terms_are_not_rows():
    @mle.model(mu=0.0)
    def moments(mu, y, mask):
        return norm.logpdf(jnp.stack([y[0], jnp.where(mask, y, 0).sum()]), mu)

    y = samples([3, 4, 6])
    expected = [(own[0] + own.sum()) / 2 for own in y]
    assert_allclose(moments.fit_many(y=y).params["mu"], expected, atol=1e-7)


@pytest.mark.parametrize("count", [5, 70])
def test_a_stray_index_spoils_its_own_dataset_only(count):
    @mle.model(effect=np.zeros(2))
    def means(effect, group, y, scale):
        return norm.logpdf(y, effect[group], scale[group])

    y = samples(4 + np.arange(count) % 9)
    group = [np.arange(len(own)) % 2 for own in y]
    group[2][-1] = 2
    with pytest.warns(mle.FitWarning, match="1 bad_data"):
        fits = means.fit_many(group=group, y=y, scale=mle.shared(np.array([1.0, 2.0])))
    assert "out of range" in fits[2].problems[0].message
    expected = np.array([[own[::2].mean(), own[1::2].mean()] for own in y])
    expected[2] = np.nan
    assert_allclose(fits.params["effect"], expected, atol=1e-7)


def test_constrained_declarations():
    @mle.model(p=mle.simplex(3), cuts=mle.ordered(2), S=mle.covariance(2), R=mle.correlation(2))
    def everything(p, cuts, S, R, kind, z):
        cells = jnp.diff(jax.nn.sigmoid(cuts), prepend=0.0, append=1.0)
        pairs = multivariate_normal.logpdf(z, jnp.zeros(2), S)
        return jnp.log(p[kind] * cells[kind]) + pairs + norm.logpdf(jnp.tanh(z[:, 0]), R[0, 1])

    rng = np.random.default_rng(0)
    kind = [np.r_[0, 1, 2, rng.integers(0, 3, 20 + i % 9)] for i in range(66)]
    z = [rng.normal(size=(len(own), 2)) for own in kind]
    fits = everything.fit_many(kind=kind, z=z)
    sizes = np.array([[len(own)] for own in kind])
    p = np.array([np.bincount(own) for own in kind]) / sizes
    below = p.cumsum(1)[:, :2]
    assert_allclose(fits.params["p"], p, rtol=1e-5)
    assert_allclose(fits.se["p"], np.sqrt(p * (1 - p) / sizes), rtol=1e-5)
    assert_allclose(fits.params["cuts"], np.log(below / (1 - below)), atol=1e-5)
    assert_allclose(fits.params["S"], [own.T @ own / len(own) for own in z], atol=1e-5)
    assert_allclose(fits.params["R"][:, 0, 1], [np.tanh(own[:, 0]).mean() for own in z], atol=1e-5)


def test_a_dataset_too_short_for_the_function_stops_no_other():
    @mle.model(phi=0.0)
    def second_lag(phi, y):
        return norm.logpdf(y[2:], phi * y[:-2])

    y = samples([6, 2, 9, 1])
    with pytest.warns(mle.FitWarning, match="2 bad_data"):
        fits = second_lag.fit_many(y=y)
    expected = [own[2:] @ own[:-2] / (own[:-2] @ own[:-2]) for own in y[::2]]
    assert_allclose(fits.params["phi"][::2], expected, atol=1e-7)
    assert list(fits.status[1::2]) == ["bad_data"] * 2
