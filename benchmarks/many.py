"""Many small fits."""

from dataclasses import replace

import numpy as np

from benchmarks import models, ours, peers
from benchmarks.jax_peers import vmapped_optimistix
from benchmarks.large import Generator, coefficients, design, draw_logit
from benchmarks.workload import Answer, Data, Workload


def simulate_weibulls(rng: Generator, count: int) -> Data:
    shape, scale = rng.uniform(1, 2.5, (count, 1)), rng.uniform(2, 4, (count, 1))
    return {"time": scale * rng.weibull(shape, (count, 100))}


def simulate_censored(rng: Generator, count: int) -> Data:
    life = simulate_weibulls(rng, count)["time"]
    return {"time": np.minimum(life, 4), "failed": (life < 4).astype(float)}


def simulate_spots(rng: Generator, count: int) -> Data:
    x0, y0 = rng.uniform(1.5, 2.5, (2, count, 1))
    mean = 500 * np.exp(-((models.PIXEL_X - x0) ** 2 + (models.PIXEL_Y - y0) ** 2) / 2) + 10
    return {"counts": rng.poisson(mean).astype(float)}


def simulate_logits(rng: Generator, count: int) -> Data:
    X = design(rng, count, 200, 5)
    return {"X": X, "y": draw_logit(rng, X @ coefficients(5)).astype(float)}


def simulate_genes(rng: Generator, count: int) -> Data:
    """12 controls and 12 treated samples. Every third gene is Poisson."""
    X = np.column_stack([np.ones(24), np.repeat([0.0, 1.0], 12)])
    beta = np.column_stack([rng.uniform(np.log(2), np.log(500), count), rng.normal(0, 0.5, count)])
    alpha = rng.uniform(0.05, 0.8, (count, 1))
    noise = rng.gamma(1 / alpha, alpha, (count, 24))
    noise[::3] = 1
    return {"X": X, "y": rng.poisson(np.exp(beta @ X.T) * noise).astype(float)}


def audit_genes(data: Data, answer: Answer) -> str:
    """The dispersion is on its bound where its score at the Poisson fit is negative."""
    counts = data["y"].reshape(-1, 2, 12)
    means = counts.mean(axis=2, keepdims=True)  # the Poisson fit
    score = ((counts - means) ** 2 - counts).sum(axis=(1, 2)) / 2
    expected = np.where(score > 0, "ok", "boundary")
    expected = np.where((means == 0).any(axis=(1, 2)), "diverging", expected)
    status = np.asarray(answer.status)
    tied = (np.abs(score) < 1e-9) & np.isin(status, ["ok", "boundary"])
    wrong = np.flatnonzero((status != expected) & ~tied)
    if not len(wrong):
        return f"every status is right ({np.sum(expected == 'boundary'):,} on the bound)"
    examples = ", ".join(f"gene {i} is {status[i]}, not {expected[i]}" for i in wrong[:3])
    return f"**{len(wrong):,} wrong statuses** ({examples})"


def simulate_toys(rng: Generator, count: int) -> Data:
    sizes = rng.poisson(2000, count)
    events = sizes.sum()
    falling = -0.5 * np.log1p(rng.random(events) * np.expm1(-2))
    mass = np.where(rng.random(events) < 0.2, rng.normal(0.5, 0.04, events), falling)
    return {"mass": mass, "sizes": sizes}


def split_toys(data: Data) -> Data:
    return {"mass": np.split(data["mass"], np.cumsum(data["sizes"])[:-1])}


def simulate_groups(rng: Generator, count: int) -> Data:
    """50 rows a group on average, grouped twice: in equal sizes, and from 3 to 5,000 rows."""
    rows = 50 * count
    weights = np.minimum(rng.lognormal(0, 1.4, count - 1), 250)
    largest = min(5000, rows // 10)
    sizes = 3 + rng.multinomial(rows - largest - 3 * (count - 1), weights / weights.sum())
    return {
        "time": 3 * rng.weibull(1.5, rows),
        "unequal": np.repeat(np.arange(count), np.append(sizes, largest)),
        "equal": np.repeat(np.arange(count), 50),
    }


def long_table(by: str):
    return lambda data: {"data": {"time": data["time"], by: data[by]}, "by": by}


def split_groups(data: Data) -> Data:
    return {"time": np.split(data["time"], np.flatnonzero(np.diff(data["unequal"])) + 1)}


def simulate_gammas(rng: Generator, count: int) -> Data:
    shape, scale = rng.uniform(0.8, 5, (count, 1)), rng.uniform(0.5, 3, (count, 1))
    return {"y": rng.gamma(shape, scale, (count, 100))}


def simulate_doses(rng: Generator, count: int) -> Data:
    dose = np.repeat(np.geomspace(0.01, 100, 12), 3)
    ec50, hill = rng.lognormal(0, 0.5, (count, 1)), rng.uniform(0.8, 1.8, (count, 1))
    return {"dose": dose, "y": rng.normal(0.1 + 1.1 / (1 + (ec50 / dose) ** hill), 0.06)}


def simulate_returns(rng: Generator, count: int) -> Data:
    returns, variance = rng.standard_normal((count, 1000)), np.ones(count)
    for today in returns.T:
        today *= np.sqrt(variance)
        variance = 0.1 + 0.2 * today**2 + 0.7 * variance
    return {"returns": returns}


MANY = (
    Workload(
        "weibulls",
        "{:,} Weibulls of 100 rows",
        10_000,
        simulate_weibulls,
        (
            ours.fit_many(models.weibull),
            peers.iminuit_loop(models.weibull, peers.weibull_cost, 500),
        ),
    ),
    Workload(
        "spots",
        "{:,} Gaussian spots of 5 x 5 pixels with Poisson noise",
        100_000,
        simulate_spots,
        (
            ours.fit_many(models.spot),
            vmapped_optimistix(models.spot, chunk=250),
            peers.iminuit_loop(models.spot, peers.spot_cost, 300),
        ),
    ),
    Workload(
        "censored-weibulls",
        "{:,} censored Weibulls of 100 rows",
        100_000,
        simulate_censored,
        (
            ours.fit_many(models.censored_weibull),
            vmapped_optimistix(models.censored_weibull, chunk=250, subset=25_000),
            peers.iminuit_loop(models.censored_weibull, peers.weibull_cost, 500),
        ),
    ),
    Workload(
        "logits",
        "{:,} logits of 200 x 5",
        20_000,
        simulate_logits,
        (
            ours.fit_many(models.logit),
            vmapped_optimistix(models.logit, chunk=250),
            peers.statsmodels_loop("Logit", 500, method="newton", tol=1e-2),
        ),
    ),
    Workload(
        "genes",
        "{:,} negative binomial regressions of 24 samples",
        20_000,
        simulate_genes,
        (
            ours.fit_many(models.negative_binomial, shared=("X",)),
            peers.statsmodels_loop("NegativeBinomial", 200, method="bfgs", gtol=1e-5),
        ),
        audit=audit_genes,
    ),
    Workload(
        "toys",
        "{:,} extended signal-plus-background fits of about 2,000 events",
        1000,
        simulate_toys,
        (
            ours.fit_many(models.signal_and_background, split_toys),
            peers.iminuit_loop(
                models.signal_and_background, peers.signal_and_background_cost, 100, split_toys
            ),
        ),
    ),
    Workload(
        "groups",
        "{:,} Weibulls of 3 to 5,000 rows, 50 on average, from one long table",
        20_000,
        simulate_groups,
        (
            ours.fit_many(models.weibull, long_table("unequal")),
            replace(
                ours.fit_many(models.weibull, long_table("equal")),
                name="mlejax, equal groups",
                same_answer=False,
            ),
            peers.iminuit_loop(models.weibull, peers.weibull_cost, 500, split_groups),
        ),
    ),
)

OTHER = (
    Workload(
        "gammas",
        "{:,} gammas of 100 rows",
        50_000,
        simulate_gammas,
        (
            ours.fit_many(models.gamma),
            vmapped_optimistix(models.gamma, chunk=500),
            peers.iminuit_loop(models.gamma, peers.gamma_cost, 500),
        ),
    ),
    Workload(
        "dose-response",
        "{:,} four-parameter dose-response curves of 36 wells",
        20_000,
        simulate_doses,
        (
            ours.fit_many(models.dose_response, shared=("dose",)),
            vmapped_optimistix(models.dose_response, chunk=500, shared=("dose",)),
        ),
    ),
    Workload(
        "garch",
        "{:,} GARCH(1, 1) series of 1,000 days",
        2000,
        simulate_returns,
        (ours.fit_many(models.garch), vmapped_optimistix(models.garch, chunk=25)),
    ),
)
