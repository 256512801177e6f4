"""A random-intercept logit by Laplace, with standard errors, beside lme4 and glmmTMB.

    python -m benchmarks.mixed [--groups 10000 100000] [--peers-up-to 10000]

Every contender runs alone in a fresh process, on the same rows. Times leave out imports and
reading the data. The R packages are called through Rscript, with their default settings.
"""

import argparse
import multiprocessing
import shutil
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import mlejax as mle

GROUP_SIZE = 10
COEFFICIENTS = np.array([-0.5, 0.5, -0.25, 0.8, 0.0])
_NOT_INSTALLED = 3  # the exit status of the R script
_PEERS = {
    "lme4": ("glmer", "fixef(fit)", "vcov(fit)"),
    "glmmTMB": ("glmmTMB", "fixef(fit)$cond", "vcov(fit)$cond"),
}
_SCRIPT = """
if (!suppressMessages(require({package}, quietly = TRUE))) quit(status = {missing})
rows <- read.csv(commandArgs(trailingOnly = TRUE)[1])
rows$group <- factor(rows$group)
seconds <- system.time({{
  fit <- {call}(y ~ x1 + x2 + x3 + x4 + (1 | group), rows, family = binomial)
  errors <- sqrt(diag(as.matrix({cov})))
}})[["elapsed"]]
cat(sprintf("%.17g", c(seconds, logLik(fit), {beta}, errors)))
"""


class Result(NamedTuple):
    first: float  # seconds
    warm: float
    loglik: float
    beta: np.ndarray
    errors: np.ndarray


@mle.model(beta=mle.coefficients("X"), sd=mle.positive(), u=mle.random(by="group"))
def logit(beta, sd, u, X, y):
    eta = X @ beta + sd * u
    return y * eta - jax.nn.softplus(eta)


def simulate(groups: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(groups), GROUP_SIZE)
    X = np.c_[np.ones(len(group)), rng.normal(size=(len(group), len(COEFFICIENTS) - 1))]
    eta = X @ COEFFICIENTS + rng.normal(size=groups)[group]
    return {"X": X, "y": (rng.logistic(size=len(group)) < eta).astype(float), "group": group}


def _time_ours(groups: int, repeats: int) -> Result:
    data, seconds = simulate(groups), []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        fit = logit.fit(data, quadrature=1, progress=False)
        errors = fit.se["beta"]
        seconds.append(time.perf_counter() - began)
    if not fit.converged:
        raise RuntimeError(f"The fit did not converge: {fit.problems}")
    warm = statistics.median(seconds[1:])
    return Result(seconds[0], warm, float(fit.loglik), fit.params["beta"], errors)


def ours(groups: int, repeats: int) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_time_ours, groups, repeats).result()


def peer(package: str, groups: int) -> Result | None:
    """None if R or the package is not installed."""
    if not shutil.which("Rscript"):
        return None
    call, beta, cov = _PEERS[package]
    data = simulate(groups)
    with tempfile.TemporaryDirectory() as folder:
        script, table = Path(folder, "fit.R"), Path(folder, "rows.csv")
        script.write_text(
            _SCRIPT.format(package=package, missing=_NOT_INSTALLED, call=call, beta=beta, cov=cov)
        )
        rows = np.c_[data["y"], data["X"][:, 1:], data["group"]]
        np.savetxt(table, rows, "%.17g", ",", header="y,x1,x2,x3,x4,group", comments="")
        run = subprocess.run(["Rscript", script, table], stdout=subprocess.PIPE, text=True)
    if run.returncode == _NOT_INSTALLED:
        return None
    run.check_returncode()
    seconds, loglik, *figures = map(float, run.stdout.split())
    return Result(seconds, seconds, loglik, *np.reshape(figures, (2, -1)))


def comparison(own: Result, other: Result | None) -> str:
    if other is None:
        return "not installed"
    moved = np.abs((other.beta - own.beta) / own.errors).max()
    errors = np.abs(other.errors / own.errors - 1).max()
    return (
        f"{other.warm:.2f} s: {other.first / own.first:.1f}x our first call, "
        f"{other.warm / own.warm:.1f}x warm; log-likelihood {other.loglik:.4f}; "
        f"estimates differ by {moved:.1e} errors, errors by {errors:.1e} relative"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--groups", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--peers-up-to", type=int, default=10_000, help="most groups to give R")
    parser.add_argument("--repeats", type=int, default=3, help="warm fits, of which the median")
    arguments = parser.parse_args()
    base = None
    for groups in arguments.groups:
        own = ours(groups, arguments.repeats)
        print(f"{groups:,} groups of {GROUP_SIZE}, {len(COEFFICIENTS)} coefficients")
        growth = f" ({own.warm / base.warm:.1f}x the first size)" if base else ""
        print(
            f"  mlejax   first call {own.first:.2f} s, warm {own.warm:.2f} s{growth}; "
            f"log-likelihood {own.loglik:.4f}",
            flush=True,
        )
        base = base or own
        for package in _PEERS if groups <= arguments.peers_up_to else ():
            print(f"  {package:8} {comparison(own, peer(package, groups))}", flush=True)


if __name__ == "__main__":
    main()
