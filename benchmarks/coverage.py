"""How often 95% intervals cover the truth: ``python -m benchmarks.coverage [--scale 0.1]``.

The simulation is seeded. Each design also shows an interval that theory says must fall short.
"""

import argparse
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import mlejax as mle

Rows = Iterator[tuple[str, bool, np.ndarray]]  # interval, whether it should cover, who did


@mle.model(mean=mle.positive())
def exponential(mean, t):
    return -jnp.log(mean) - t / mean


@mle.model(a=0.0, b=0.0, sigma=mle.positive())
def line(a, b, sigma, x, y):
    return norm.logpdf(y, a + b * x, sigma)


def covers(limits: np.ndarray, truth: float) -> np.ndarray:
    return (limits[..., 0] <= truth) & (truth <= limits[..., 1])


def skewed_likelihood(rng: np.random.Generator, count: int) -> Rows:
    """Exponential mean, n = 10"""
    fits = exponential.fit_many(t=rng.exponential(2.0, (count, 10)))
    yield "profile", True, covers(fits.confint(method="profile")["mean"], 2.0)
    yield "Wald, on the log scale", True, covers(fits.confint()["mean"], 2.0)
    yield "symmetric", False, covers(fits.derive(lambda mean: mean).confint(), 2.0)


def unequal_variances(rng: np.random.Generator, count: int) -> Rows:
    """Slope with noise proportional to x, n = 1,000"""
    x = rng.standard_normal((count, 1000))
    fits = line.fit_many(x=x, y=x + x * rng.standard_normal(x.shape))
    yield "sandwich", True, covers(fits.refit(cov="robust").confint()["b"], 1.0)
    yield "observed information", False, covers(fits.confint()["b"], 1.0)


def dependent_clusters(rng: np.random.Generator, count: int) -> Rows:
    """Slope with 400 correlated clusters of 3"""
    groups = np.arange(1200) // 3
    common = rng.standard_normal((2, count, 400))[..., groups]
    x, noise = common + rng.standard_normal(common.shape)
    fits = line.fit_many(x=x, y=x + noise, cov=mle.cluster(mle.shared(groups)))
    yield "cluster", True, covers(fits.confint()["b"], 1.0)
    yield "sandwich", False, covers(fits.refit(cov="robust").confint()["b"], 1.0)


def wrong_distribution(rng: np.random.Generator, count: int) -> Rows:
    """Exponential model of gamma(1/2) data, n = 200"""
    fits = [exponential.fit(t=t) for t in rng.gamma(0.5, 4.0, (count // 8, 200))]
    resampled = [fit.bootstrap(1000, seed=i) for i, fit in enumerate(fits)]
    for method in "percentile", "bca":
        limits = np.array([own.confint(method=method)["mean"] for own in resampled])
        yield f"bootstrap, {method}", True, covers(limits, 2.0)
    yield "Wald", False, covers(np.array([fit.confint()["mean"] for fit in fits]), 2.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of the number of datasets")
    count = int(4000 * parser.parse_args().scale)
    print("| Design | Interval | Datasets | Coverage (%) | Its error | Theory | As it says |")
    print("|---|---|---:|---:|---:|---|---|")
    designs = skewed_likelihood, unequal_variances, dependent_clusters, wrong_distribution
    for seed, design in enumerate(designs):
        for interval, is_valid, covered in design(np.random.default_rng(seed), count):
            share, error = covered.mean(), np.sqrt(0.95 * 0.05 / len(covered))
            agrees = abs(share - 0.95) < 3 * error if is_valid else share < 0.95 - 3 * error
            figures = f"{len(covered):,} | {100 * share:.1f} | {100 * error:.1f}"
            verdict = f"{'95' if is_valid else 'less'} | {'yes' if agrees else 'NO'}"
            print(f"| {design.__doc__} | {interval} | {figures} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
