"""One fit on many rows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

import mlejax as mle
from benchmarks import jax_peers, models, ours, peers
from benchmarks.workload import Contender, Data, Workload

Generator = np.random.Generator
STREAMED_COLUMNS = ["x0", "x1", "x2", "x3"]


def design(rng: Generator, *shape: int) -> np.ndarray:
    """An intercept, then columns whose correlation is one third."""
    X = rng.standard_normal(shape)
    X += np.sqrt(0.5) * X[..., :1]
    X[..., 0] = 1
    return X


def coefficients(columns: int) -> np.ndarray:
    """Of alternating sign, so that the predictor's spread is about 0.7 at any width."""
    return (-1.0) ** np.arange(columns) * np.linspace(1, 0.3, columns) / np.sqrt(columns)


def regression(columns: int, draw: Callable[[Generator, np.ndarray], np.ndarray]) -> Callable:
    def simulate(rng: Generator, rows: int) -> Data:
        X = design(rng, rows, columns)
        return {"X": X, "y": draw(rng, X @ coefficients(columns)).astype(float)}

    return simulate


def draw_logit(rng: Generator, eta: np.ndarray) -> np.ndarray:
    return rng.random(eta.shape) < expit(eta)


def draw_poisson(rng: Generator, eta: np.ndarray) -> np.ndarray:
    return rng.poisson(np.exp(eta))


def draw_negative_binomial(rng: Generator, eta: np.ndarray) -> np.ndarray:
    return rng.poisson(np.exp(eta + 1) * rng.gamma(2, 0.5, eta.shape))


def draw_tobit(rng: Generator, eta: np.ndarray) -> np.ndarray:
    return np.maximum(rng.normal(eta, 1.5), 0)


def simulate_multinomial(rng: Generator, rows: int) -> Data:
    X = design(rng, rows, 20)
    utility = X @ rng.normal(0, 0.15, (20, models.CLASSES))
    return {"X": X, "y": np.argmax(utility + rng.gumbel(size=utility.shape), axis=1)}


def simulate_mixture(rng: Generator, rows: int) -> Data:
    first = rng.random(rows) < 0.35
    return {"y": rng.normal(np.where(first, -1.5, 1.5), np.where(first, 0.7, 1.2))}


def simulate_ordered(rng: Generator, rows: int) -> Data:
    X = design(rng, rows, 11)[:, 1:].copy()
    return {"X": X, "y": np.digitize(rng.logistic(X @ coefficients(10)), [-1.5, -0.3, 0.6, 2])}


def simulate_fixed_effects(rng: Generator, rows: int) -> Data:
    X = design(rng, rows, 11)[:, 1:].copy()
    group = rng.integers(models.FIXED_EFFECTS, size=rows)
    eta = X @ coefficients(10) + rng.normal(0.5, 0.5, models.FIXED_EFFECTS)[group]
    return {"X": X, "group": group, "y": draw_poisson(rng, eta).astype(float)}


def simulate_stream(rng: Generator, rows: int) -> Data:
    import pyarrow as pa

    def tables() -> Iterator[Any]:
        for first in range(0, rows, 1_000_000):
            part = regression(len(STREAMED_COLUMNS), draw_logit)(rng, min(1_000_000, rows - first))
            columns = dict(zip(STREAMED_COLUMNS, part["X"].T, strict=True))
            yield pa.table(columns | {"y": part["y"]})

    return {"source": tables()}


def fit_stream(model: Any, data: Data) -> Any:
    return model.fit(mle.stream([data["source"]]), X=STREAMED_COLUMNS, y="y")


def glm_contenders(family: str) -> tuple[Contender, ...]:
    likelihood, name = (
        (models.poisson, "Poisson") if family == "poisson" else (models.logit, "Logit")
    )
    return (
        ours.fit(likelihood),
        peers.statsmodels(name, method="newton", tol=2e-3),
        peers.glum(family),
        peers.scikit_learn(family, "newton-cholesky"),
        peers.scikit_learn(family, "lbfgs"),
        jax_peers.optimistix(likelihood, peers.glm_errors(family)),
    )


def both(likelihood: models.Likelihood) -> tuple[Contender, ...]:
    return ours.fit(likelihood), jax_peers.optimistix(likelihood)


LARGE = (
    Workload(
        "logit", "logit, {:,} x 50", 10**6, regression(50, draw_logit), glm_contenders("binomial")
    ),
    Workload(
        "poisson",
        "Poisson, {:,} x 10",
        4_000_000,
        regression(10, draw_poisson),
        glm_contenders("poisson"),
    ),
    Workload(
        "logit-wide",
        "logit, {:,} x 300",
        200_000,
        regression(300, draw_logit),
        glm_contenders("binomial"),
    ),
    Workload(
        "negative-binomial",
        "negative binomial, {:,} x 20",
        1_000_000,
        regression(20, draw_negative_binomial),
        (
            *both(models.negative_binomial),
            peers.statsmodels("NegativeBinomial", method="bfgs", gtol=5e-7),
        ),
    ),
    Workload(
        "multinomial",
        "5-class multinomial logit, {:,} x 20",
        300_000,
        simulate_multinomial,
        (*both(models.multinomial), peers.statsmodels("MNLogit", method="newton", tol=2e-3)),
    ),
    Workload(
        "mixture",
        "two-normal mixture, {:,} rows",
        10_000_000,
        simulate_mixture,
        (*both(models.mixture), peers.iminuit_mixture(models.mixture)),
    ),
)

OTHER = (
    Workload(
        "tobit", "tobit, {:,} x 20", 1_000_000, regression(20, draw_tobit), both(models.tobit)
    ),
    Workload(
        "ordered-logit",
        "5-level ordered logit, {:,} x 10",
        200_000,
        simulate_ordered,
        (*both(models.ordered_logit), peers.statsmodels_ordered()),
    ),
    Workload(
        "fixed-effects",
        "Poisson, {:,} x 10 and 200 fixed effects",
        300_000,
        simulate_fixed_effects,
        (*both(models.poisson_fixed_effects), peers.statsmodels_dummies()),
    ),
)

_scaling = partial(
    Workload,
    title="logit, {:,} x 20",
    simulate=regression(20, draw_logit),
    contenders=(ours.fit(models.logit),),
)
SCALING = (
    *(_scaling(f"rows-1e{power}", size=10**power) for power in (5, 6, 7)),
    _scaling(
        "rows-1e7-robust",
        title="logit, {:,} x 20, robust errors",
        size=10**7,
        contenders=(ours.fit(models.logit, lambda model, data: model.fit(**data, cov="robust")),),
    ),
    Workload(
        "stream",
        "logit, {:,} x 4, streamed from Parquet",
        10**8,
        simulate_stream,
        (ours.fit(models.logit, fit_stream),),
    ),
)
