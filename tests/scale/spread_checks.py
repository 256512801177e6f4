"""Checks that need a JAX of their own. `test_spread_fits.py` runs this file in subprocesses."""

import os
import sys
import warnings

import jax
import numpy as np
import pytest
from jax.scipy.stats import norm
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from scale_models import assert_answer, logit, logit_answer, logit_data, normal, normal_answer

import mlejax as mle

ROWS = 24_000


@mle.model(slope=0.0)
def centred(slope, x, y):
    return norm.logpdf(y - y.mean(), slope * (x - x.mean()))


def centred_answer(x, y):
    return np.polyfit(x, y, 1)[0], (len(x) * x.var()) ** -0.5


@mle.model(effect=np.zeros(2))
def means(effect, group, y):
    return norm.logpdf(y, effect[group])


def means_answer(group, y):
    return np.bincount(group, y) / np.bincount(group), np.bincount(group) ** -0.5


@mle.model(level=0.0)
def recursion(level, y):
    return norm.logpdf(y, jax.lax.scan(lambda last, v: (level + v / 2, last), 0 * level, y)[1])


def sharding(*axes):
    return NamedSharding(Mesh(jax.devices(), ("rows",)), PartitionSpec(*axes))


def four_devices():
    devices = jax.devices()
    X, y = logit_data(ROWS, 3)
    weights = np.arange(ROWS) % 3
    fit = logit.fit(X=X[1:], y=y[1:], sampling_weights=weights[1:], devices=devices)
    assert_answer(fit, *logit_answer(X[1:], y[1:], weights[1:], robust=True))

    X_spread, x_spread, y_spread = jax.device_put((X, X[:, 1], y), sharding("rows"))
    assert_answer(logit.fit(X=X_spread, y=y_spread), *logit_answer(X, y))
    fit = logit.fit(X=X_spread, y=y, freq_weights=weights)
    assert_answer(fit, *logit_answer(X, y, weights))
    assert_answer(centred.fit(x=x_spread, y=y_spread), *centred_answer(X[:, 1], y))
    explicit = NamedSharding(jax.make_mesh((4,), ("rows",)), PartitionSpec("rows"))
    for placement in (sharding(), explicit):
        assert_answer(normal.fit(y=jax.device_put(y, placement)), *normal_answer(y))

    source = mle.stream(lambda: ({"y": part} for part in np.split(y, 5)))
    assert_answer(normal.fit(source, devices=devices), *normal_answer(y))

    many = X[:, 1].reshape(-1, 8)
    for data, chosen in ((many, devices), (jax.device_put(many, sharding("rows")), None)):
        fits = normal.fit_many(y=data, devices=chosen)
        assert fits.converged.all()
        assert_allclose(fits.params["sigma"], many.std(1), rtol=1e-5)

    series = many.reshape(8, -1)
    levels = (series[:, 1:] - series[:, :-1] / 2).mean(1)
    first, each = jax.device_put((series[0], series), sharding("rows"))
    assert_allclose(recursion.fit(y=first).params["level"], levels[0])
    assert_allclose(jax.jit(jax.vmap(lambda y: recursion.estimate(y=y)["level"]))(each), levels)


def local_rows(process):
    devices = jax.devices()
    X, y = logit_data(ROWS, 3)
    own = np.split(np.argsort(y, kind="stable"), [5001])[process]
    weights = np.arange(ROWS) % 3
    fit = logit.fit(X=X[own], y=y[own], sampling_weights=weights[own], devices=devices)
    assert_answer(fit, *logit_answer(X, y, weights, robust=True))
    assert fit.nobs == np.count_nonzero(weights)

    x = X[:, 1]
    source = mle.stream(lambda: [{"y": x[own]}])
    fit = normal.fit(source, start={"mu": lambda y: y.mean()}, starts=3, devices=devices)
    assert_answer(fit, *normal_answer(x))
    assert fit.nobs == ROWS
    print(fit.params["mu"].hex(), fit.se["sigma"].hex())


def global_arrays(process):
    X, y = logit_data(ROWS, 3)

    def spread(array):
        return jax.make_array_from_process_local_data(sharding("rows"), np.split(array, 2)[process])

    fit = logit.fit(X=spread(X), y=spread(y), cov="robust")
    assert_answer(fit, *logit_answer(X, y, robust=True))
    assert fit.nobs == ROWS
    x, group = X[:, 1], y.astype(int)
    assert_answer(centred.fit(x=spread(x), y=spread(y)), *centred_answer(x, y))
    assert_answer(means.fit(group=spread(group), y=spread(x)), *means_answer(group, x))
    copies = jax.make_array_from_process_local_data(sharding(), x)
    assert_answer(normal.fit(y=copies), *normal_answer(x))


def refusals(process):
    """What is wrong in one process is an error in both, after which they can go on."""
    y = np.random.default_rng(process).normal(size=100)
    group = np.arange(100) % 2
    totalled = mle.model(mu=0.0)(lambda mu, x, y: (norm.logpdf(y, mu), -mu * x.sum() ** 2))
    looked_up = mle.model(mu=0.0)(lambda mu, table, group, y: norm.logpdf(y, mu + table[group]))
    table = {"x": y, "y": group, "kind": np.array(["a", "bc"[process]])[group]}
    cases = [
        (centred, {"x": y, "y": y}, {}, "must be independent"),
        (totalled, {"x": y, "y": y}, {}, "all of 'x'"),
        (logit, table, {"X": "~ center(x)"}, "center"),
        (logit, table, {"X": "~ kind"}, "disagree"),
        (looked_up, table | {"group": group}, {"table": mle.shared(y[:2])}, "disagree"),
        (normal, {"y": np.r_[y, [0.0, np.nan][process]]}, {}, "row 100"),
        (normal, {"y": y[: 100 * process]}, {}, "rows"),
        (means, {"group": group + process, "y": y}, {}, "out of range"),
    ]
    for model, data, keywords, message in cases:
        with pytest.raises(mle.InputError, match=message):
            model.fit(data, **keywords, devices=jax.devices())
    assert normal.fit(y=y, devices=jax.devices()).nobs == 200


def dead_peer(process):
    passes = []

    def tables():
        passes.append(None)
        if process == 1 and len(passes) == 7:
            os._exit(3)
        yield {"y": np.arange(100.0)}

    normal.fit(mle.stream(tables), devices=jax.devices())


if __name__ == "__main__":
    warnings.simplefilter("error", mle.FitWarning)
    if len(sys.argv) == 1:
        jax.config.update("jax_num_cpu_devices", 4)
        four_devices()
    else:
        address, process, *names = sys.argv[1:]
        jax.distributed.initialize(
            address,
            2,
            int(process),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=10,
            shutdown_timeout_seconds=10,
        )
        for name in names:
            globals()[name](int(process))
