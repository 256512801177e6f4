"""A saved result comes back whole, and a faulty file is refused."""

import datetime
import json
import os
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from result_models import AWKWARD, assert_same_result, normal, regression, sample, table

import mlejax as mle

SAVED = Path(__file__).parent / "saved"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.npz"


@pytest.fixture
def reloaded(path):
    def reloaded(result):
        result.save(path)
        return mle.load(path)

    return reloaded


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fix": {"sigma": 2.0}},
        {"cov": "robust"},
        {"cov": None},
        {"penalty": lambda sigma: -sigma},
    ],
    ids=["plain", "fixed", "robust", "no errors", "penalised"],
)
def test_fit_keeps_every_digit_and_label(reloaded, options):
    fit = regression.fit(table(), X=AWKWARD, **options)

    assert_same_result(reloaded(fit), fit)
    assert_same_result(reloaded(reloaded(fit)), fit)
    pd.testing.assert_frame_equal(reloaded(fit).to_frame(), fit.to_frame(), check_exact=True)


@pytest.mark.parametrize(
    ("options", "kind"), [({}, "unidentified"), ({"max_iter": 1}, "not_converged")]
)
def test_problems_are_kept(reloaded, options, kind):
    with pytest.warns(mle.FitWarning):
        fit = regression.fit(table(), X=[*AWKWARD, "twin"], **options)

    assert reloaded(fit).problems[0].kind == kind
    assert_same_result(reloaded(fit), fit)


class Spread(NamedTuple):
    matrix: Any


class Shift(eqx.Module):
    link: Any
    offsets: list


def test_nested_and_constrained_parameters_keep_their_shapes(reloaded):
    @mle.model(
        p={"spread": Spread(mle.covariance(2)), 7: (mle.simplex(3),)},
        shift=Shift(jnp.negative, [jnp.zeros(2)]),
    )
    def nested(p, shift, y, kind):
        centre = shift.link(shift.offsets[0])
        density = jax.scipy.stats.multivariate_normal.logpdf(y, centre, p["spread"].matrix)
        return density + jnp.log(p[7][0][kind])

    y = sample(rows=80).reshape(40, 2)
    fit = nested.fit(y=y, kind=np.arange(40) % 3)

    loaded = reloaded(reloaded(fit))

    assert_allclose(loaded.params["p"]["spread"].matrix, np.cov(y.T, ddof=0), rtol=1e-7)
    assert_allclose(loaded.params["p"][7][0], np.array([14, 13, 13]) / 40)
    assert_allclose(loaded.params["shift"].offsets[0], -y.mean(0))
    assert loaded.confint()["p"]["spread"].matrix.shape == (2, 2, 2)
    assert_array_equal(loaded.cov, fit.cov)
    assert_array_equal(loaded.information, fit.information)
    assert str(loaded) == str(fit)
    odds = [own.derive(lambda p: p[7][0][0] / p[7][0][2]) for own in (loaded, fit)]
    assert (odds[0].value, odds[0].se) == approx((odds[1].value, odds[1].se))
    assert nested.fit(y=y, kind=np.arange(40) % 3, start=loaded).iterations <= 1


DAYS = [datetime.date(2024, 1, day) for day in (1, 2, 3)]


@pytest.mark.parametrize("by", ["text", "number", "moment", "day", ["text", "number", "day"]])
def test_batch_keeps_its_keys_statuses_and_problems(reloaded, by):
    groups = {"text": ["a$", "b", "é"], "number": [0.1, 2, 3], "day": DAYS}
    data = pd.DataFrame(groups | {"moment": pd.to_datetime(DAYS)}).loc[np.arange(30) % 3]
    with pytest.warns(mle.FitWarning):
        fits = normal.fit_many(data.assign(y=np.r_[np.nan, sample(rows=29)]), by=by)

    loaded = reloaded(fits)

    assert_array_equal(loaded.keys, fits.keys, strict=True)
    assert list(loaded.status) == ["bad_data", "ok", "ok"]
    assert_same_result(loaded, fits)
    assert_same_result(loaded[0], fits[0])
    assert_same_result(reloaded(loaded[2]), fits[2])


def test_random_effects_and_reml_are_kept(reloaded):
    @mle.model(mu=0.0, tau=mle.positive(), sigma=mle.positive(), u=mle.random(by="herd"))
    def one_way(mu, tau, sigma, u, y):
        return norm.logpdf(y, mu + tau * u, sigma)

    herds = {"herd": np.repeat(list("abcde"), 8), "y": sample() + np.repeat(sample(1, 5), 8) * 3}
    fit = one_way.fit(herds, reml="mu")

    loaded = reloaded(fit)

    assert_same_result(loaded, fit)
    assert (loaded.quadrature, loaded.reml, loaded.groups) == (fit.quadrature, ("mu",), {"u": 5})
    for ours, theirs in zip(loaded.random_effects["u"], fit.random_effects["u"], strict=True):
        assert_array_equal(ours, theirs, strict=True)
    assert mle.lr_test(one_way.fit(herds, reml="mu", fix={"tau": 1.0}), loaded).df == 1
    assert "one is a REML fit" in mle.compare(normal.fit(herds), loaded).notes[0]
    assert repr(pickle.loads(cloudpickle.dumps(one_way))) == repr(one_way)


def test_unit_diagonal_of_a_loaded_correlation_is_not_taken_for_a_bound(reloaded):
    pairs = mle.model(r=mle.correlation(2))(
        lambda r, y: jax.scipy.stats.multivariate_normal.logpdf(y, jnp.zeros(2), r)
    )
    y = np.random.default_rng(0).normal(size=(40, 2))
    null, full = pairs.fit(y=y, fix={"r": np.eye(2)}), pairs.fit(y=y)

    assert mle.lr_test(reloaded(null), reloaded(full)) == mle.lr_test(null, full)


def test_loaded_fits_compare_with_each_other_and_with_fresh_ones(reloaded):
    y = sample()
    null, full = normal.fit(y=y, fix={"mu": 0.0}), normal.fit(y=y)
    statistic = len(y) * np.log(np.mean(y**2) / y.var())

    for pair in [(reloaded(null), reloaded(full)), (null, reloaded(full))]:
        assert mle.lr_test(*pair).statistic == approx(statistic)
        assert str(mle.compare(*pair)) == str(mle.compare(null, full))
    with pytest.raises(mle.InputError, match="different data"):
        mle.lr_test(reloaded(null), reloaded(normal.fit(y=sample(1))))
    with pytest.raises(mle.InputError, match="different weights"):
        mle.lr_test(null, reloaded(normal.fit(y=y, freq_weights=np.arange(40) % 2 * 2)))


def test_loaded_batches_compare_and_serve_as_a_start(reloaded):
    y = sample(rows=120).reshape(3, 40)
    null, full = reloaded(normal.fit_many(y=y, fix={"mu": 0.0})), reloaded(normal.fit_many(y=y))

    assert_allclose(mle.lr_test(null, full).statistic, 40 * np.log((y**2).mean(1) / y.var(1)))
    assert mle.lr_test(null[1], normal.fit(y=y[1])).df == 1
    assert normal.fit_many(y=y, start=full).iterations.max() <= 1
    with pytest.raises(mle.InputError, match="different data"):
        mle.lr_test(null[0], full[1])


@pytest.mark.parametrize(
    "use",
    [
        lambda fit: fit.confint(method="profile"),
        lambda fit: fit.profile("mu"),
        lambda fit: fit.refit(cov="robust"),
        lambda fit: fit.bootstrap(10),
        lambda fit: fit.score_test(),
        lambda fit: fit.influence(),
        lambda fit: fit.derive(lambda mu, y: y - mu),
        lambda fit: fit.plot_profile("mu"),
        lambda fit: fit.plot_surface("mu", "sigma"),
    ],
)
def test_what_needs_the_data_says_so(use):
    with pytest.raises(mle.InputError, match="needs the model and its data"):
        use(mle.load(SAVED / "fit-v1.npz"))


def test_version_1_fit_still_loads():
    # Saved from normal.fit(y=[1.0, 2.0, 3.0, 6.0]): the mean is 3 and the variance 3.5.
    fit = mle.load(SAVED / "fit-v1.npz")

    assert fit.converged and fit.nobs == 4 and fit.names == ("mu", "sigma")
    assert fit.params == approx({"mu": 3, "sigma": 3.5**0.5})
    assert_allclose(fit.cov, np.diag([3.5 / 4, 3.5 / 8]), atol=1e-9)
    assert fit.loglik == approx(-2 * np.log(2 * np.pi * 3.5) - 2)
    assert fit.history[0].values == (0, 1)
    assert mle.lr_test(normal.fit(y=[1.0, 2.0, 3.0, 6.0], fix={"mu": 0.0}), fit).df == 1


def test_version_1_batch_still_loads():
    # Saved from normal.fit_many on the groups a: 1, 2, 3, 6; b: 0, NaN, 1, 2; c: 2, 4, 6, 12.
    fits = mle.load(SAVED / "fits-v1.npz")

    assert list(fits.keys) == ["a", "b", "c"]
    assert list(fits.status) == ["ok", "bad_data", "ok"]
    assert_allclose(fits.params["mu"], [3, np.nan, 6])
    assert_allclose(fits.se["mu"], np.sqrt([3.5 / 4, np.nan, 14 / 4]))
    assert fits[1].problems[0].kind == "bad_data"


def test_results_pickled_by_the_first_release_still_load():
    # From y = 1, 2, 3, 6, 8, 10 in the groups a, a, b, b, c, c: the mean is 5, the variance 64/6.
    saved = pickle.loads((SAVED / "results-v1.pickle").read_bytes())
    means, variance = np.array([1.5, 4.5, 9]), 64 / 6

    assert saved["fit"].params == approx({"mu": 5, "sigma": variance**0.5})
    assert_allclose(saved["fits"].params["mu"], means)
    assert saved["mixed"].params["tau"] ** 2 == approx(means.var() - 1 / 2)
    assert_allclose(saved["effects"]["u"].mode, saved["mixed"].random_effects["u"].mode)
    assert saved["clustered"].se["mu"] == approx(means.std(ddof=1) / 3**0.5)
    assert saved["lr"].statistic == approx(6 * np.log(1 + 25 / variance))
    assert all(map(str, saved.values()))


def test_truncated_file_is_refused(path):
    whole = (SAVED / "fit-v1.npz").read_bytes()
    for length in [*range(0, len(whole), 211), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(mle.InputError, match="truncated"):
            mle.load(path)


def test_changed_digit_is_noticed(path):
    loglik = mle.load(SAVED / "fit-v1.npz").loglik
    whole = (SAVED / "fit-v1.npz").read_bytes()
    path.write_bytes(whole.replace(loglik.tobytes(), (loglik + 1).tobytes()))

    with pytest.raises(mle.InputError, match="damaged"):
        mle.load(path)


@pytest.mark.parametrize(
    ("entries", "arrays", "message"),
    [
        ({"version": 2}, {}, "newer mlejax, in format version 2"),
        ({"format": "other"}, {}, "not written by `save`"),
        ({"nesting": {"type": "set", "items": []}}, {}, "damaged"),
        ({}, {"values": np.zeros((1, 3))}, "values should have shape"),
        ({}, {"values": np.array([[1.0, 2.0]], object)}, "allow_pickle=False"),
    ],
)
def test_newer_and_foreign_files_are_refused(path, entries, arrays, message):
    with np.load(SAVED / "fit-v1.npz") as archive:
        header = json.dumps(json.loads(archive["header"].tobytes()) | entries).encode()
        np.savez(path, **{**archive, **arrays, "header": np.frombuffer(header, np.uint8)})

    with pytest.raises(mle.InputError, match=message):
        mle.load(path)


def test_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    path.write_bytes(b"the old file")
    fit = mle.load(SAVED / "fit-v1.npz")
    monkeypatch.setattr(os, "fsync", disk_full)

    with pytest.raises(OSError, match="No space"):
        fit.save(path)

    assert path.read_bytes() == b"the old file"
    assert list(path.parent.iterdir()) == [path]


def test_save_adds_no_suffix(tmp_path):
    mle.load(SAVED / "fit-v1.npz").save(str(tmp_path / "result"))

    assert os.listdir(tmp_path) == ["result"]
