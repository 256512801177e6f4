"""Warm timings of inference after a fit: ``python -m benchmarks.inference [--scale 0.1]``.

Each comparison also shows how far the two answers are apart.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import statsmodels.api as sm
from iminuit import Minuit
from scipy.special import expit

import mlejax as mle
from mlejax.infer.bootstrap import resampling_weights


class Race(NamedTuple):
    task: str
    ours: float  # seconds
    rival: str
    theirs: float
    goal: float  # for theirs / ours
    gap: float  # between the answers, in standard errors


@mle.model(beta=mle.coefficients("X"))
def logit(beta, X, y):
    eta = X @ beta
    return y * eta - jax.nn.softplus(eta)


def logit_data(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns))
    X[:, 0] = 1
    return X, 1.0 * (rng.random(rows) < expit(X @ np.linspace(-1, 1, columns) / columns**0.5))


def warm(run: Callable[[], Any], repeats: int = 5) -> tuple[float, Any]:
    """The median time of `repeats` runs after one that is not timed, and the result."""
    result, seconds = run(), []
    for _ in range(repeats):
        began = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - began)
    return float(np.median(seconds)), result


def profile_intervals(scale: float) -> Race:
    X, y = logit_data(rows := int(5000 * scale), 10)
    fit = logit.fit(X=X, y=y)
    ours, limits = warm(lambda: fit.confint(method="profile")["beta"])

    def cost(beta: np.ndarray) -> float:
        eta = X @ beta
        return np.sum(np.logaddexp(0, eta) - y * eta)

    def minos(gradient: Any) -> tuple[float, np.ndarray]:
        minuit = Minuit(cost, np.zeros(10), grad=gradient)
        minuit.errordef = Minuit.LIKELIHOOD
        minuit.migrad()
        seconds, _ = warm(lambda: minuit.minos(cl=0.95), 3)
        errors = [(error.lower, error.upper) for error in minuit.merrors.values()]
        return seconds, np.array(minuit.values)[:, None] + errors

    # MINOS gets whichever is faster for it: its own differences or an exact gradient.
    runs = minos(None), minos(lambda beta: (expit(X @ beta) - y) @ X)
    theirs, expected = min(runs, key=lambda run: run[0])
    gap = np.abs((limits - expected).T / fit.se["beta"]).max()
    return Race(f"profile intervals, {rows:,} x 10", ours, "iminuit MINOS", theirs, 5, gap)


def bootstrap(scale: float) -> Race:
    (X, y), draws = logit_data(2000, 5), int(2000 * scale)
    fit = logit.fit(X=X, y=y)
    ours, found = warm(lambda: fit.bootstrap(draws, seed=0), 3)
    counts = resampling_weights(len(y), None, None, None, 0)(np.arange(draws)).astype(int)
    samples = [np.repeat(np.arange(len(y)), own) for own in counts]

    def refit(rows: np.ndarray) -> np.ndarray:
        return sm.Logit(y[rows], X[rows]).fit(fit.params["beta"], disp=0).params

    theirs, expected = warm(lambda: np.array([refit(rows) for rows in samples]), 1)
    gap = np.abs((found.values - expected) / fit.se["beta"]).max()
    return Race(
        f"bootstrap, {draws:,} draws of 2,000 x 5", ours, "statsmodels loop", theirs, 10, gap
    )


def clustered_errors(scale: float) -> Race:
    X, y = logit_data(rows := int(1e6 * scale), 50)
    groups = np.random.default_rng(1).integers(count := rows // 100, size=rows)
    theirs, fit = warm(lambda: logit.fit(X=X, y=y))
    ours, clustered = warm(lambda: fit.refit(cov=mle.cluster(groups)))
    residuals = y - expit(X @ fit.params["beta"])
    totals = np.column_stack([np.bincount(groups, residuals * column) for column in X.T])
    expected = np.sqrt(((totals @ fit.cov) ** 2).sum(0) * count / (count - 1))
    gap = np.abs(clustered.se["beta"] / expected - 1).max()
    return Race(f"{count:,} clusters, {rows:,} x 50", ours, "the fit itself", theirs, 1, gap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of the rows or draws")
    scale = parser.parse_args().scale
    print("| Task | mlejax (s) | Against | Time (s) | Ratio | Goal | Gap (SE) |")
    print("|---|---:|---|---:|---:|---:|---:|")
    for race in profile_intervals, bootstrap, clustered_errors:
        task, ours, rival, theirs, goal, gap = race(scale)
        figures = f"{theirs:.3g} | {theirs / ours:.1f} | {goal} | {gap:.1g}"
        print(f"| {task} | {ours:.3g} | {rival} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
