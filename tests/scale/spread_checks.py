"""Checks that need a JAX of their own. `test_spread_fits.py` runs this file in subprocesses."""

import os
import sys
import warnings
from functools import partial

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


@mle.model(mu=0.0)
def offset(mu, table, group, y):
    return norm.logpdf(y, mu + table[group])


@mle.model(mu=0.0)
def offset_in_blocks(mu, table, group, y):
    return norm.logpdf(y[:, None], mu * np.ones(40) + table[group][:, None]).sum(1) / 40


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

    offsets, group = jax.device_put(np.array([1.0, -1.0]), devices[2]), y.astype(int)
    for model in (offset, offset_in_blocks):
        fit = model.fit(table=mle.shared(offsets), group=group, y=X[:, 1], devices=devices)
        assert_allclose(fit.params["mu"], (X[:, 1] - np.array([1, -1])[group]).mean(), atol=1e-7)
    groups = group.reshape(many.shape)
    fits = offset.fit_many(table=mle.shared(offsets), group=groups, y=many, devices=devices)
    assert_allclose(fits.params["mu"], (many - np.array([1, -1])[groups]).mean(1), atol=1e-7)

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
    for use in (fit.derive, fit.margins):
        with pytest.raises(mle.InputError, match="spread over processes"):
            use(lambda beta, X: X @ beta)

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


def other_rounding(process):
    """Left to decide for itself, the second process would stop after other numbers of steps."""
    eigh = np.linalg.eigh
    if process:
        np.linalg.eigh = lambda matrices: eigh(matrices * 1.3)
    X, y = logit_data(400, 3)
    y[X[:, 1] > 1] = 1
    dummy = np.c_[X, X[:, 1] > 1]
    spread = partial(jax.make_array_from_process_local_data, sharding("rows"))
    for place, devices in ((np.asarray, jax.devices()), (spread, None)):
        X_own, dummy_own, y_own = (place(np.split(own, 2)[process]) for own in (X, dummy, y))
        with pytest.warns(mle.FitWarning, match="beta"):
            fit = logit.fit(X=dummy_own, y=y_own, devices=devices)
        assert [problem.kind for problem in fit.problems] == ["diverging"]
        rest = X[:, 1] <= 1
        assert_allclose(fit.params["beta"][:3], logit_answer(X[rest], y[rest])[0], atol=1e-5)
        fit = logit.fit(X=X_own, y=y_own, devices=devices)
        limits = fit.confint(method="profile")["beta"]
        assert_allclose(limits, fit.confint()["beta"], atol=0.05)
        print(limits.tobytes().hex(), fit.profile("beta[1]", grid=5).loglik.tobytes().hex())
    np.linalg.eigh = eigh


def batches(process):
    devices, y = jax.devices(), np.random.default_rng(0).normal(size=(200, 8))
    y[150, 0] = np.nan
    own = np.split(y, 2)[process]
    spread = jax.make_array_from_process_local_data(sharding("rows"), own)
    for data, chosen, expected in ((y, devices, y), (spread, None, y), (own, devices, own)):
        with warnings.catch_warnings(action="ignore", category=mle.FitWarning):
            fits = normal.fit_many(y=data, devices=chosen)
        assert fits.task.is_divided == (expected is y)
        assert_allclose(fits.params["sigma"], expected.std(1), rtol=1e-5)
        assert_allclose(fits.cov[:, 0, 0], expected.var(1) / 8, rtol=1e-5)
        assert_answer(fits[99].refit(tol=1e-12), *normal_answer(expected[99]))
    table = {"y": own[:3].ravel(), "site": np.arange(24) % 3 + 2 * process}
    with pytest.raises(mle.InputError, match="groups 2"):
        normal.fit_many(table, by="site", devices=devices)


def refusals(process):
    """What is wrong in one process is an error in both, after which they can go on."""
    y = np.random.default_rng(process).normal(size=100)
    group = np.arange(100) % 2
    totalled = mle.model(mu=0.0)(lambda mu, x, y: (norm.logpdf(y, mu), -mu * x.sum() ** 2))
    table = {"x": y, "y": group, "kind": np.array(["a", "bc"[process]])[group]}
    cases = [
        (centred, {"x": y, "y": y}, {}, "must be independent"),
        (totalled, {"x": y, "y": y}, {}, "all of 'x'"),
        (logit, table, {"X": "~ center(x)"}, "center"),
        (logit, table, {"X": "~ kind"}, "disagree"),
        (offset, table | {"group": group}, {"table": mle.shared(y[:2])}, "disagree"),
        (normal, {"y": np.r_[y, [0.0, np.nan][process]]}, {}, "row 100"),
        (normal, {"y": y}, {"fix": {"mu": 1.0 * process}}, "`fix`"),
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
