"""Batches on a GPU, or on the CPU device that stands in for one."""

import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose, assert_array_equal
from scale_models import logit, logit_answer, logit_data, normal

import mlejax as mle
from mlejax.fitting.batches import on_devices, solving

pytestmark = pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
COUNT, ROWS = 1_111, 23  # neither divides into chunks or tiles


@mle.model(mu=0.0, excess=mle.positive())
def overdispersed(mu, excess, y):
    return stats.norm.logpdf(y, mu, jnp.sqrt(1 + excess))


@pytest.fixture
def pooled(monkeypatch):
    """Small batches go as large ones do: in chunks, with a pool, and leaving their matrices."""
    monkeypatch.setattr(on_devices, "_POOLED_FROM", 0)
    monkeypatch.setattr(on_devices, "_MOST_LANES", 256)
    monkeypatch.setattr(on_devices, "_MOST_FETCHED", 0)


@pytest.fixture
def on_host(monkeypatch):
    """The datasets that are left to the solver on the host."""
    left, plain = [], solving._Work.solve_carefully
    monkeypatch.setattr(
        solving._Work, "solve_carefully", lambda work, own: left.extend(own) or plain(work, own)
    )
    return left


def samples():
    scales = np.geomspace(0.01, 100, COUNT)[:, None]
    return np.random.default_rng(0).normal(0, scales, (COUNT, ROWS))


def assert_normal(fits, y, kept=slice(None)):
    sigma = y.std(1)[kept]
    assert fits.converged[kept].all()
    assert_allclose((fits.params["mu"] - y.mean(1))[kept] / sigma, 0, atol=1e-6)
    assert_allclose(fits.params["sigma"][kept], sigma, rtol=1e-6)
    assert_allclose(fits.se["sigma"][kept], sigma / np.sqrt(2 * ROWS), rtol=1e-5)
    expected = np.broadcast_to(np.diag([1, 0.5]) / ROWS, (len(sigma), 2, 2))
    assert_allclose(fits.cov[kept] / sigma[:, None, None] ** 2, expected, atol=1e-6)


def test_stragglers_are_finished_on_the_device(card, pooled, on_host):
    y = samples()
    y[7, 3] = np.nan

    fits = normal.fit_many(y=y, devices=card)

    assert fits.status[7] == "bad_data"
    assert_normal(fits, y, np.arange(COUNT) != 7)
    assert_allclose(fits.cov[:, 1, 1], fits.se["sigma"] ** 2, rtol=1e-12)
    assert not on_host


def test_each_dataset_keeps_its_own_start_and_weights(card, pooled):
    X, y = logit_data((COUNT, 60), 2)
    weights = np.random.default_rng(0).integers(1, 4, y.shape)
    fixed = np.linspace(-1, 1, COUNT)

    fits = logit.fit_many(X=X, y=y, freq_weights=weights, devices=card)
    held = normal.fit_many(y=y, fix={"mu": fixed}, devices=card)

    for i in np.flatnonzero(fits.converged)[::20]:
        estimates, errors, loglik = logit_answer(X[i], y[i], weights[i])
        assert_allclose(fits.params["beta"][i], estimates, atol=1e-5)
        assert_allclose([*fits.se["beta"][i], fits.loglik[i]], [*errors, loglik], rtol=1e-5)
    assert fits.converged.mean() > 0.99
    assert_allclose(held.params["sigma"] ** 2, ((y - fixed[:, None]) ** 2).mean(1), rtol=1e-6)


@pytest.mark.parametrize("is_pooled", [True, False])
def test_plain_maxima_on_a_bound_are_finished_on_the_device(card, on_host, request, is_pooled):
    y = np.random.default_rng(0).normal(3, 1.05, (COUNT, ROWS))
    if is_pooled:
        request.getfixturevalue("pooled")

    fits = overdispersed.fit_many(y=y, devices=card)

    is_bound, variance = y.var(1) < 1, np.maximum(y.var(1), 1)
    assert_array_equal(fits.status, np.where(is_bound, "boundary", "ok"))
    assert_array_equal(fits.params["excess"] == 0, is_bound)
    assert_array_equal(np.isnan(fits.se["excess"]), is_bound)
    assert_allclose(fits.params["excess"], variance - 1, atol=1e-5)
    assert_allclose(fits.params["mu"], y.mean(1), atol=1e-6)
    assert_allclose(
        [fits.se["mu"], fits.cov[:, 0, 0] ** 0.5], [(variance / ROWS) ** 0.5] * 2, rtol=1e-5
    )
    assert len(on_host) < 0.02 * COUNT < is_bound.sum() / 10
    one = is_bound.argmax()
    assert fits[one].problems == overdispersed.fit(y=y[one], devices=jax.devices("cpu")[0]).problems


def test_a_bound_that_leaves_others_unidentified_is_diagnosed_as_on_the_host(card):
    @mle.model(height=mle.positive(), rate=mle.bounded(0.5, 2.0))
    def decay(height, rate, y):
        return stats.norm.logpdf(y, height * jnp.exp(-rate * np.arange(4.0)))

    y = -np.abs(np.random.default_rng(0).normal(size=(64, 4)))

    fits, expected = (decay.fit_many(y=y, devices=own) for own in (card, jax.devices("cpu")[0]))

    assert_array_equal(fits.status, expected.status)
    assert np.isnan([fits.se["height"], fits.se["rate"]]).all()


def test_a_lone_parameter_can_end_on_its_bound(card, on_host):
    y = np.random.default_rng(0).normal(0.1, 1, (300, ROWS))
    shifted = mle.model(mu=mle.positive())(lambda mu, y: stats.norm.logpdf(y, mu))

    fits = shifted.fit_many(y=y, devices=card)

    assert_allclose(fits.params["mu"], np.maximum(y.mean(1), 0), atol=1e-6)
    assert_array_equal(fits.status == "boundary", y.mean(1) < 0)
    assert len(on_host) < 10


def test_a_kept_batch_holds_no_memory_and_notices_an_edit(card, pooled):
    def held():
        gc.collect()
        return sum(a.nbytes for a in jax.live_arrays(card.platform) if card in a.devices())

    y, before = samples(), held()
    fits, other = (normal.fit_many(y=y, devices=card) for _ in range(2))
    assert held() <= before

    assert_normal(pickle.loads(pickle.dumps(other)), y)
    y[400:500, 3] += y[400:500].std(1) / 10
    with pytest.raises(mle.InputError, match="changed in place"):
        fits.cov  # noqa: B018


def test_a_failed_allocation_narrows_the_chunks(card, little_memory):
    y = samples()
    taken = little_memory(room=2**23, failing_above=2**20)

    fits = normal.fit_many(y=y, devices=card)

    assert max(taken) > 2**20
    assert_normal(fits, y)
