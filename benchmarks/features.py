"""Every feature through every interface, small and large: ``python -m benchmarks.features``.

The model is a gamma regression, which nothing else here uses. A figure is the better of two warm
runs. Growth is the large time over the small one, as a share of the growth in the data: a
feature that needs a fixed number of passes should stay at or below 1.
"""

import argparse
import os
import tempfile
import timeit
import warnings
from collections.abc import Callable, Iterator
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
from jax.scipy.stats import gamma

import mlejax as mle
from benchmarks.report import describe_machine

Task = tuple[str, Callable[[], object]]
COLUMNS = ["one", "a", "b", "c"]
GROUP_ROWS = 50


@mle.model(beta=mle.coefficients("X"), shape=mle.positive())
def costs(beta, shape, X, y):
    return gamma.logpdf(y, shape, scale=jnp.exp(X @ beta) / shape)


def simulate(rows: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, rows))
    y = rng.gamma(3, np.exp(1 + 0.3 * a - 0.2 * b) / 3)
    group = rng.permutation(np.arange(rows) // GROUP_ROWS)
    return {
        **{"one": np.ones(rows), "a": a, "b": b, "c": c, "y": y, "group": group},
        "firm": np.char.add("firm ", group.astype(str)),
        "region": rng.choice(["east", "north", "south", "west"], rows),
        "gappy": np.where(rng.random(rows) < 0.05, np.nan, c),
        "count": rng.integers(1, 4, rows),
    }


def fitting(table: dict[str, np.ndarray], folder: str) -> Iterator[Task]:
    X, y = np.column_stack([table[name] for name in COLUMNS]), table["y"]
    frames = {
        "pandas": pd.DataFrame(table),
        "Polars": pl.DataFrame(table),
        "Arrow": pa.table(table),
    }
    yield "fit, arrays", lambda: costs.fit(X=X, y=y)
    on_device, narrow = jax.device_put({"X": X, "y": y}), X.astype(np.float32)
    yield "fit, JAX arrays", lambda: costs.fit(on_device)
    yield "fit, float32 arrays", lambda: costs.fit(X=narrow, y=y)
    for name, frame in frames.items():
        yield f"fit, {name} columns", lambda frame=frame: costs.fit(frame, X=COLUMNS)
        yield f"fit, {name} formula", lambda frame=frame: costs.fit(frame, X="~ a + b + c")
    frame, path = frames["pandas"], os.path.join(folder, "costs.parquet")
    yield "fit, formula with a factor", lambda: costs.fit(frame, X="~ a * b + region")
    yield "fit, dropping rows", lambda: costs.fit(frame, X="~ a + b + gappy", missing="drop")
    frame.to_parquet(path)
    yield "fit, stream of columns", lambda: costs.fit(mle.stream(path), X=COLUMNS)
    yield "fit, stream with a formula", lambda: costs.fit(mle.stream(path), X="~ a + b + region")
    for name, options in {
        "frequency weights": {"freq_weights": "count"},
        "sampling weights": {"sampling_weights": "count"},
        "a fixed parameter": {"fix": {"shape": 3.0}},
        "a penalty": {"penalty": lambda beta: -beta @ beta / 200},
        "the Jeffreys penalty": {"penalty": "jeffreys"},
        "BHHH": {"solver": "bhhh"},
        "L-BFGS": {"solver": "lbfgs"},
        "Adam": {"solver": optax.adam(0.05)},
        "ten starts": {"starts": 10},
        "groups as units": {"unit": "group"},
    }.items():
        yield f"fit, {name}", lambda options=options: costs.fit(frame, X=COLUMNS, **options)
    estimate = jax.jit(lambda X, y: costs.estimate(X=X, y=y))
    yield "estimate, under jit", lambda: jax.block_until_ready(estimate(**on_device))


def after_a_fit(table: dict[str, np.ndarray], folder: str) -> Iterator[Task]:
    frame, path = pd.DataFrame(table), os.path.join(folder, "fit.mle")
    fit = costs.fit(frame, X="~ a + b + c")
    null = fit.refit(fix={"beta[c]": 0.0})

    def mean(beta, X):
        return jnp.exp(X @ beta)

    for name, cov in {
        "robust": "robust",
        "clustered by a number": mle.cluster("group"),
        "clustered by text": mle.cluster("firm"),
        "two-way clustered": mle.cluster("group", "region"),
        "HAC": mle.hac(5),
    }.items():
        yield f"errors, {name}", lambda cov=cov: fit.refit(cov=cov).se
    yield "summary", lambda: str(fit)
    yield "profile intervals", lambda: fit.confint(method="profile")
    yield "profile curve", lambda: fit.profile("shape")
    yield "profile surface", lambda: fit.profile("beta[a]", "shape")
    yield "derive", lambda: fit.derive(lambda shape: shape**-0.5).se
    yield "derive, a mean for each row", lambda: fit.derive(mean, frame).se
    yield "margins", lambda: fit.margins(mean).se
    yield "Wald test", lambda: fit.wald_test(lambda beta: beta[2:])
    yield "score test", null.score_test
    yield "likelihood-ratio test", lambda: mle.lr_test(null, fit)
    yield "compare", lambda: str(mle.compare(null, fit))
    yield "influence", fit.influence
    yield "bootstrap, 100 draws", lambda: fit.bootstrap(100)
    yield "save and load", lambda: (fit.save(path), mle.load(path))


def many(table: dict[str, np.ndarray], folder: str) -> Iterator[Task]:
    order = np.argsort(table["group"], kind="stable")
    X = np.column_stack([table[name] for name in COLUMNS])[order].reshape(-1, GROUP_ROWS, 4)
    y, path = table["y"][order].reshape(-1, GROUP_ROWS), os.path.join(folder, "fits.mle")
    lists, frame, polars = {"X": list(X), "y": list(y)}, pd.DataFrame(table), pl.DataFrame(table)
    yield "fit_many, stacked", lambda: costs.fit_many(X=X, y=y)
    yield "fit_many, lists", lambda: costs.fit_many(**lists)
    yield "fit_many, pandas by number", lambda: costs.fit_many(frame, by="group", X=COLUMNS)
    yield "fit_many, pandas by text", lambda: costs.fit_many(frame, by="firm", X=COLUMNS)
    yield "fit_many, Polars by text", lambda: costs.fit_many(polars, by="firm", X=COLUMNS)
    yield "fit_many, formula", lambda: costs.fit_many(frame, by="group", X="~ a + b + c")
    start = {"shape": lambda y: y.mean() ** 2 / y.var()}
    yield "fit_many, starts from the data", lambda: costs.fit_many(X=X, y=y, start=start)
    yield "fit_many, robust errors", lambda: costs.fit_many(X=X, y=y, cov="robust")
    yield "fit_many, L-BFGS", lambda: costs.fit_many(X=X, y=y, solver="lbfgs")
    yield "fit_many, then cov", lambda: costs.fit_many(X=X, y=y).cov
    fits = cache(lambda: costs.fit_many(X=X, y=y))
    null = cache(lambda: costs.fit_many(X=X, y=y, fix={"beta[3]": 0.0}))
    yield "Fits, table and summary", lambda: (fits().to_frame(), str(fits()))
    yield "Fits, each fit's estimates", lambda: [fit.params for fit in fits()]
    yield "Fits, derive", lambda: fits().derive(lambda shape: shape**-0.5).se
    yield "Fits, Wald test", lambda: fits().wald_test(lambda beta: beta[2:])
    yield "Fits, likelihood-ratio test", lambda: mle.lr_test(null(), fits())
    yield "Fits, profile intervals", lambda: fits().confint(method="profile", params=["shape"])
    yield "Fits, save and load", lambda: (fits().save(path), mle.load(path))


def milliseconds(rows: int, wanted: str) -> dict[str, tuple[float, float]]:
    """For each task whose name holds `wanted`: its first call and a warm one."""
    table, found = simulate(rows), {}
    with tempfile.TemporaryDirectory() as folder:
        for tasks in (fitting, after_a_fit, many):
            for name, run in tasks(table, folder):
                if wanted in name:
                    first, *warm = timeit.repeat(run, number=1, repeat=3)
                    found[name] = 1e3 * first, 1e3 * min(warm)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the tasks' names")
    parser.add_argument("--rows", type=int, nargs=2, default=(5000, 200_000))
    options = parser.parse_args()
    warnings.simplefilter("ignore", mle.FitWarning)
    (few, most), machine = options.rows, describe_machine(with_card=False)
    small, large = (milliseconds(rows, options.only) for rows in options.rows)
    print(f"{machine}\n\n| Task | First call, ms | {few:,} rows, ms | {most:,} rows, ms | Growth |")
    print("|---|--:|--:|--:|--:|")
    for name, (first, warm) in small.items():
        growth = large[name][1] / warm / (most / few)
        print(f"| {name} | {first:.0f} | {warm:.1f} | {large[name][1]:.1f} | {growth:.2f} |")


if __name__ == "__main__":
    main()
