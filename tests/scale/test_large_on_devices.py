"""Large fits on a GPU, or on the CPU device that stands in for one."""

import gc
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose, assert_array_equal
from scale_models import assert_answer, logit, logit_answer, logit_data, normal_answer

import mlejax as mle
from mlejax.objective import devices, memory, uploads

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)


@mle.model(beta=mle.coefficients("X"))
def convolved(beta, X, y):
    """A normal regression with variance 1.25, written as an integral."""
    terms = stats.norm.logpdf(y[:, None], (X @ beta)[:, None] + NODES / 2)
    return special.logsumexp(terms + np.log(WEIGHTS / WEIGHTS.sum()), axis=1)


@mle.model(mu=0.0, sigma=mle.positive())
def summed_up(mu, sigma, y):
    return stats.norm.logpdf(jnp.diff(jnp.cumsum(y), prepend=0), mu, sigma)


def least_squares(X, y):
    return np.linalg.lstsq(X, y)[0], np.sqrt(1.25 * np.diag(np.linalg.inv(X.T @ X)))


def held_on(card):
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays(card.platform) if card in array.devices())


@pytest.fixture
def sent(monkeypatch):
    """The sizes of the large arrays that go to devices."""
    sizes, plain = [], uploads.sent

    def counted(array, device):
        sizes.extend(a.nbytes for a in jax.tree.leaves(array) if a.nbytes >= 2**18)
        return plain(array, device)

    monkeypatch.setattr(uploads, "sent", counted)
    return sizes


@pytest.mark.parametrize("is_resident", [True, False])
def test_windows_and_pieces_count_each_row_once(card, little_memory, is_resident):
    X, y = logit_data(70_001, 6)
    weights = np.arange(len(y)) % 3
    data = jax.device_put({"X": X, "y": y}, card) if is_resident else {"X": X, "y": y}
    little_memory(room=2**20, piece=2**21)

    fit = logit.fit(**data, sampling_weights=weights, devices=card)

    assert_answer(fit, *logit_answer(X, y, weights, robust=True))
    clustered = fit.refit(cov=mle.cluster(np.arange(len(y)), factor="none"))
    assert_allclose(clustered.se["beta"], fit.se["beta"], rtol=1e-5)


def test_windows_allow_for_the_work_in_a_row(card, little_memory):
    X, _ = logit_data(9_001, 2)
    y = X @ [1, 2] + np.random.default_rng(0).normal(0, 1.25**0.5, len(X))
    taken = little_memory(room=2**22)

    fit = convolved.fit(X=X, y=y, devices=card)

    assert fit.path.name == "blocks"
    assert_answer(fit, *least_squares(X, y))
    assert 2**18 < max(taken) <= 2**22
    ridge = fit.refit(penalty=lambda beta: -400 * beta @ beta)  # of which each window has a share
    expected = np.linalg.solve(X.T @ X + 1000 * np.eye(2), X.T @ y)
    assert_allclose(ridge.params["beta"], expected, rtol=1e-7)


@pytest.mark.parametrize("is_resident", [True, False])
def test_a_failed_allocation_shrinks_the_window(card, little_memory, is_resident):
    X, y = logit_data(2**16, 6)
    data = jax.device_put({"X": X, "y": y}, card) if is_resident else {"X": X, "y": y}
    taken = little_memory(room=2**23, failing_above=2**20)

    fit = logit.fit(**data, devices=card)

    assert max(taken) > 2**20
    assert_answer(fit, *logit_answer(X, y))


def test_a_device_with_no_memory_at_all_raises(card, little_memory):
    X, y = logit_data(2_000, 2)
    little_memory(failing_above=0)
    room = memory.room_on([card])

    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        logit.fit(X=X, y=y, devices=card)

    assert memory.room_on([card]) == room


def test_data_that_does_not_fit_is_sent_for_each_pass(card, little_memory, monkeypatch, sent):
    X, y = logit_data(70_001, 6)
    little_memory(piece=2**19)
    monkeypatch.setattr(uploads, "_free_bytes", lambda device: 2**20)
    before = held_on(card)

    fit = logit.fit(X=X, y=y, devices=card)

    assert_answer(fit, *logit_answer(X, y))
    assert held_on(card) - before < 2**20 < X.nbytes < sum(sent)


def test_rows_that_curve_both_ways(card):
    X, _ = logit_data(3_000, 3)
    y = X @ [1, 2, 3] + np.random.default_rng(0).standard_t(2, len(X))
    robust = mle.model(beta=mle.coefficients("X"))(
        lambda beta, X, y: stats.t.logpdf(y - X @ beta, 2)
    )

    fit = robust.fit(X=X, y=y, devices=card, starts=1)

    r = y - X @ fit.params["beta"]
    assert_allclose(3 * r / (2 + r**2) @ X, 0, atol=1e-5)
    assert_allclose(fit.information, (X.T * (3 * (2 - r**2) / (2 + r**2) ** 2)) @ X, rtol=1e-8)


def test_fits_of_the_same_data_share_one_upload(card, sent):
    X, y = logit_data(2**16, 4)
    mle.free_device_memory()
    before = held_on(card)

    fits = [logit.fit(X=X.copy(), y=y, devices=card) for _ in range(3)]
    fits.append(fits[0].refit(cov="robust"))

    assert sum(sent) == X.nbytes + y.nbytes == held_on(card) - before
    assert_answer(logit.fit(X=X, y=1 - y, devices=card), *logit_answer(X, 1 - y))
    assert sum(sent) == X.nbytes + 2 * y.nbytes


@pytest.mark.parametrize("model", [logit, summed_up])
def test_a_kept_result_holds_no_memory_and_stays_usable(card, model, monkeypatch):
    X, y = logit_data(2**16, 4)
    mle.free_device_memory()
    before = held_on(card)
    monkeypatch.setattr(uploads, "_IDLE_SECONDS", 0.5)
    monkeypatch.setattr(uploads.shelf, "_is_watched", False)

    fit = model.fit({"X": X, "y": y}, devices=card)
    for _ in range(100):
        if held_on(card) == before:
            break
        time.sleep(0.1)

    assert held_on(card) == before
    answer = logit_answer(X, y) if model is logit else normal_answer(y)
    assert_answer(fit.refit(tol=1e-12), *answer)


def test_an_edit_in_place_is_never_served_from_an_old_upload(card):
    X, y = logit_data(2**16, 4)
    logit.fit(X=X, y=y, devices=card)
    for rows, change in ((slice(1, 9), np.negative), (slice(1, 9), np.flipud), (5, np.exp)):
        X[rows, 1] = change(X[rows, 1])
        assert_answer(logit.fit(X=X, y=y, devices=card), *logit_answer(X, y))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int16, np.int64, bool])
def test_a_fingerprint_is_the_same_on_a_device_and_sees_any_change(card, dtype):
    rng = np.random.default_rng(0)
    array = np.asfortranarray(rng.integers(-2, 3, (50_001, 3)).astype(dtype))
    found = uploads.fingerprint(array)

    assert_array_equal(uploads._on_device(jax.device_put(array, card), uploads._factors()), found)
    for rows in rng.integers(len(array), size=(50, 2)):
        swapped = array.copy()
        swapped[rows] = swapped[rows[::-1]]
        assert np.array_equal(uploads.fingerprint(swapped), found) == np.array_equal(swapped, array)


def test_a_wide_product_forms_few_partial_products(card, little_memory):
    X, y = logit_data(2**13, 400)
    taken = little_memory()

    fit = logit.fit(X=X, y=y, devices=card, starts=1)

    assert_answer(fit, *logit_answer(X, y))
    assert max(taken) < 5 * X.nbytes


def test_small_work_stays_on_the_host_unless_a_device_is_chosen(card, monkeypatch):
    host = devices.host_device()
    monkeypatch.setattr(
        devices, "jax", SimpleNamespace(Array=jax.Array, local_devices=lambda: [card])
    )
    with jax.default_device(None):
        assert devices.default_devices([], lambda: True) == [host]
        assert devices.default_devices([], lambda: False) == [card]
        assert devices.default_devices([jax.device_put(0.0, card)], lambda: True) == [card]
    with jax.default_device(card):
        assert devices.default_devices([], lambda: True) == [card]
