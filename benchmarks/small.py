"""Small, interactive fits: ``python -m benchmarks.small``.

Warm fits at default settings beside iminuit (MIGRAD and HESSE on a NumPy cost) and statsmodels'
GenericLikelihoodModel, and then a whole script from starting Python to the printed summary.
"""

import os
import subprocess
import sys
import tempfile
import timeit
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from iminuit import Minuit
from scipy.special import gammaln, log_ndtr
from statsmodels.base.model import GenericLikelihoodModel

from benchmarks import models, ours, report

HALF_LOG_2PI = 0.5 * np.log(2 * np.pi)


def logit(theta, X, y):
    eta = X @ theta
    return y * eta - np.logaddexp(0, eta)


def tobit(theta, X, y):
    mean, sigma = X @ theta[:-1], theta[-1]
    seen = -0.5 * ((y - mean) / sigma) ** 2 - np.log(sigma) - HALF_LOG_2PI
    return np.where(y > 0, seen, log_ndtr(-mean / sigma))


def negative_binomial(theta, X, y):
    mean, size = np.exp(X @ theta[:-1]), 1 / theta[-1]
    counts = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    return counts + y * np.log(mean) + size * np.log(size) - (y + size) * np.log(size + mean)


def weibull(theta, time):
    z = time / theta[1]
    return np.log(theta[0] / theta[1]) + (theta[0] - 1) * np.log(z) - z ** theta[0]


def regression(rng, rows, columns, draw):
    X = np.column_stack([np.ones(rows), rng.normal(size=(rows, columns - 1))])
    return {"X": X, "y": draw(X @ np.full(columns, 0.3)).astype(float)}


def cases(rng):
    """Each case: its NumPy terms, how many of its last parameters are positive, and its data."""
    yield weibull, 2, {"time": 3 * rng.weibull(1.5, 100)}
    yield logit, 0, regression(rng, 500, 4, lambda eta: eta > rng.logistic(size=len(eta)))
    yield tobit, 1, regression(rng, 1500, 5, lambda eta: np.maximum(rng.normal(eta), 0))
    counts = regression(rng, 2000, 5, lambda eta: rng.poisson(rng.gamma(2, np.exp(eta))))
    yield negative_binomial, 1, counts
    yield logit, 0, regression(rng, 5000, 10, lambda eta: eta > rng.logistic(size=len(eta)))


def with_iminuit(terms, start, data):
    minuit = Minuit(lambda theta: -terms(theta, **data).sum(), start)
    minuit.errordef = Minuit.LIKELIHOOD
    minuit.limits = [(0, None) if value else (None, None) for value in start]
    minuit.migrad().hesse()
    return np.array(minuit.values), np.array(minuit.errors)


def with_statsmodels(terms, start, data):
    model = GenericLikelihoodModel(
        [*data.values()][-1], loglike=lambda theta: terms(theta, **data).sum()
    )
    result = model.fit(start, method="bfgs", disp=0, maxiter=500)
    return result.params, result.bse


def best_seconds(run: Callable[[], object], repeats: int) -> float:
    return min(timeit.repeat(run, number=1, repeat=repeats))


def warm_fits() -> None:
    contenders = "mlejax, ms | iminuit, ms | statsmodels, ms"
    print(f"| Model | Rows | Parameters | {contenders} | Ratio | Agrees |")
    print("|---" + "|--:" * 6 + "|---|")
    for terms, positives, data in cases(np.random.default_rng(0)):
        likelihood = getattr(models, terms.__name__)
        own = partial(ours.model(likelihood).fit, **data)
        estimates, errors = (
            ours.flatten(values, likelihood) for values in (own().params, own().se)
        )
        start = np.r_[np.zeros(len(errors) - positives), np.ones(positives)]
        peers = [partial(peer, terms, start, data) for peer in (with_iminuit, with_statsmodels)]
        agrees = [np.allclose(peer()[0] / errors, estimates / errors, 0, 0.03) for peer in peers]
        times = [1e3 * best_seconds(run, 15) for run in (own, *peers)]
        rows, figures = len([*data.values()][-1]), " | ".join(f"{time:.1f}" for time in times)
        name, ratio = terms.__name__, min(times[1:]) / times[0]
        print(f"| {name} | {rows:,} | {len(errors)} | {figures} | {ratio:.2f} | {all(agrees)} |")


DATA = """
import numpy as np
rng = np.random.default_rng(0)
X = np.column_stack([np.ones(1500), rng.normal(size=(1500, 4))])
y = np.maximum(rng.normal(X @ np.full(5, 0.3)), 0)
"""
OURS = """
import jax.numpy as jnp
from jax.scipy.stats import norm
import mlejax as mle
{setup}
@mle.model(beta=mle.coefficients("X"), sigma=mle.positive())
def tobit(beta, sigma, X, y):
    return jnp.where(y > 0, norm.logpdf(y, X @ beta, sigma), norm.logcdf(-X @ beta / sigma))
print(tobit.fit(X=X, y=y))
"""
THEIRS = """
from scipy.stats import norm
from statsmodels.base.model import GenericLikelihoodModel
class Tobit(GenericLikelihoodModel):
    def loglikeobs(self, theta):
        mean, sigma = X @ theta[:-1], theta[-1]
        return np.where(y > 0, norm.logpdf(y, mean, sigma), norm.logcdf(-mean / sigma))
model = Tobit(y, X, extra_params_names=["sigma"])
print(model.fit(np.r_[np.zeros(5), 1], method="bfgs", disp=0).summary())
"""


def whole_scripts() -> None:
    print("\n| Whole script, tobit on 1,500 rows | Seconds |\n|---|--:|")
    with tempfile.TemporaryDirectory() as folder:
        scripts = {
            "mlejax": OURS.format(setup=""),
            "mlejax, with the compilation cache": OURS.format(
                setup=f"mle.cache_compilations({os.path.join(folder, 'cache')!r})"
            ),
            "statsmodels": THEIRS,
        }
        for name, script in scripts.items():
            command = [sys.executable, "-c", DATA + script]
            run = partial(subprocess.run, command, check=True, capture_output=True)
            print(f"| {name} | {best_seconds(run, 4):.2f} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(report.describe_machine(with_card=False), end="\n\n")
    warm_fits()
    whole_scripts()
