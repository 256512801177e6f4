"""Models and fits travel between processes, and threads leave each other alone."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import cloudpickle
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from pytest import approx
from result_models import assert_same_result, fit_normal, normal, regression, sample, table

import mlejax as mle


def waiting_times(rate, t):
    return jnp.log(rate) - rate * t


@mle.model(rate=mle.positive())
@jax.jit
def jitted(rate, t):
    return waiting_times(rate, t)


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
@pytest.mark.parametrize("model", [jitted, mle.model(rate=mle.positive())(waiting_times)])
def test_model_survives_pickling_twice(pickler, model):
    again = pickle.loads(pickler.dumps(pickle.loads(pickler.dumps(model))))

    assert repr(again) == repr(model)
    assert again.fit(t=np.array([1.0, 2.0, 5.0])).params["rate"] == approx(3 / 8)


def test_function_declared_again_keeps_its_new_declaration():
    capped = mle.model(mu=mle.bounded(-1.0, 1.0), sigma=mle.positive())(normal.__wrapped__)

    with pytest.warns(mle.FitWarning):
        assert pickle.loads(pickle.dumps(capped)).fit(y=sample()).params["mu"] == 1


def test_pickled_results_behave_like_loaded_ones(tmp_path):
    fit, fits = normal.fit(y=sample()), normal.fit_many(y=sample(rows=120).reshape(3, 40))
    joblib.dump(fits, tmp_path / "fits.joblib")

    assert_same_result(pickle.loads(pickle.dumps(fit)), fit)
    assert_same_result(joblib.load(tmp_path / "fits.joblib", mmap_mode="r"), fits)
    with pytest.raises(mle.InputError, match="needs the model and its data"):
        pickle.loads(pickle.dumps(fit)).refit(cov="robust")


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_copy_of_a_fit_keeps_the_data(copier):
    assert copier(normal.fit(y=sample())).refit(fix={"mu": 0.0}).nparams == 1


def test_spawned_process_takes_a_model_and_returns_its_fit():
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        fit = pool.submit(fit_normal, normal, sample()).result()

    assert fit.params == approx({"mu": sample().mean(), "sigma": sample().std()})


SCRIPT = """
import joblib, numpy as np, mlejax as mle

@mle.model(mu=0.0)
def decorated(mu, y):
    return -((y - mu) ** 2) / 2

shift = 10.0
anonymous = mle.model(mu=0.0)(lambda mu, y: -((y + shift - mu) ** 2) / 2)
jobs = [joblib.delayed(model.fit)(y=np.array([1.0, 3.0])) for model in (decorated, anonymous)]
print(*(fit.params["mu"] for fit in joblib.Parallel(2)(jobs)))
"""


def test_joblib_takes_models_that_its_workers_cannot_import():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    assert [float(word) for word in run.stdout.split()] == approx([2, 12])


def test_fits_on_several_threads_get_their_own_answers():
    together = threading.Barrier(4)

    def work(k):
        # The functions differ only in what they close over, and all compile at once.
        shifted = mle.model(mu=0.0, sigma=mle.positive())(
            lambda mu, sigma, y: norm.logpdf(y + k, mu, sigma)
        )
        y = sample(k, 120).reshape(3, 40)
        together.wait()
        fit = shifted.fit(y=y[0])
        return y, fit, fit.confint(method="profile")["mu"], shifted.fit_many(y=y)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(8)))

    for k, (y, fit, interval, fits) in enumerate(results):
        margin = y[0].std() * np.sqrt(np.expm1(3.841458820694124 / 40))
        assert fit.params == approx({"mu": y[0].mean() + k, "sigma": y[0].std()})
        assert fit.history[0].loglik == approx(norm.logpdf(y[0] + k).sum())
        assert_allclose(interval, y[0].mean() + k + np.array([-margin, margin]), rtol=1e-6)
        assert_allclose(fits.params["mu"], y.mean(1) + k)


def test_formulas_on_several_threads_leave_the_warning_filters_alone():
    data = table()
    expected = regression.fit(data, X="~ twin").loglik
    before = list(warnings.filters)

    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(lambda _: regression.fit(data, X="~ twin"), range(40)))

    assert [fit.loglik for fit in fits] == approx([expected] * 40)
    assert warnings.filters == before
