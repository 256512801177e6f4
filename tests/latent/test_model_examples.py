"""The examples of less usual likelihoods, against other software or a plain rewrite in SciPy."""

import runpy
from pathlib import Path

import numpy as np
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_less
from pytest import approx
from scipy import stats
from scipy.linalg import toeplitz
from scipy.special import logsumexp
from statsmodels.discrete.conditional_models import ConditionalLogit
from statsmodels.tools.numdiff import approx_fprime, approx_hess

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
GRID = np.linspace(-8, 8, 1601)


def run(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def flat(by_name):
    return np.concatenate([np.ravel(value) for value in by_name.values()])


def assert_maximises(fit, loglik, within=1e-4):
    """`fit` is `within` so many errors of the maximum of `loglik`, and has its curvature."""
    values, errors = flat(fit.params), flat(fit.se)
    cov = np.linalg.inv(-approx_hess(values, loglik))
    assert fit.converged
    assert fit.loglik == approx(loglik(values), abs=within)
    assert_array_less(np.abs(cov @ approx_fprime(values, loglik, centered=True)), within * errors)
    assert_allclose(errors, np.sqrt(np.diag(cov)), rtol=within)


def on_grid(terms, groups):
    """The marginal log-likelihood by the trapezoid rule. `terms` is (GRID, groups * rows)."""
    joint = terms.reshape(len(GRID), groups, -1).sum(2) + stats.norm.logpdf(GRID)[:, None]
    return (logsumexp(joint, axis=0) + np.log(GRID[1] - GRID[0])).sum()


def test_linear_mixed_model():
    example = run("linear_mixed_model")
    X, child = sm.add_constant(example["age"]), example["child"]

    for fit, is_restricted in (example["ml"], False), (example["reml"], True):
        V = np.equal.outer(child, child) * ((X * fit.params["sd"] ** 2) @ X.T)
        V += fit.params["sigma"] ** 2 * np.eye(len(X))
        gls = sm.GLS(example["visits"]["height"], X, V).fit()
        restriction = np.linalg.slogdet(2 * np.pi * gls.normalized_cov_params)[1] / 2
        loglik = stats.multivariate_normal.logpdf(gls.resid, cov=V) + is_restricted * restriction
        assert fit.converged and fit.loglik == approx(loglik, abs=1e-8)
        assert_allclose(fit.params["beta"], gls.params, rtol=1e-6)


def test_binomial_mixed_model():
    example = run("binomial_mixed_model")

    def loglik(values):
        eta = values[0] + values[1] * example["dose"] + values[2] * GRID[:, None]
        return on_grid(example["y"] * eta - np.logaddexp(0, eta), 300)

    assert_maximises(example["fit"], loglik, within=0.01)
    assert example["laplace"].params["sd"] < example["fit"].params["sd"] - example["fit"].se["sd"]


def test_nonlinear_mixed_model():
    example = run("nonlinear_mixed_model")

    def loglik(values):
        peak, rate, spread, sigma = values
        mean = peak * np.exp(-rate * np.exp(spread * GRID[:, None]) * example["hours"])
        return on_grid(stats.norm.logpdf(example["level"], mean, sigma), 30)

    assert_maximises(example["fit"], loglik)


def test_autocorrelated_errors():
    example = run("autocorrelated_errors")
    X, y, reml = sm.add_constant(example["x"]), example["series"]["y"], example["reml"]

    def covariance(rho, sigma):
        return toeplitz(rho ** np.arange(len(y))) * sigma**2 / (1 - rho**2)

    def loglik(values):
        return stats.multivariate_normal.logpdf(y, X @ values[:2], covariance(*values[2:]))

    assert_maximises(example["ml"], loglik)
    gls = sm.GLS(y, X, covariance(reml.params["rho"], reml.params["sigma"])).fit()
    assert gls.scale == approx(1)  # REML divides by n - p, as least squares does
    assert_allclose([reml.params["beta"], reml.se["beta"]], [gls.params, gls.bse], rtol=1e-6)


def test_path_model_is_its_two_regressions():
    example = run("path_model")
    x, m, y, fit = (example[name] for name in ("x", "m", "y", "fit"))
    first = sm.OLS(m, sm.add_constant(x)).fit()
    second = sm.OLS(y, sm.add_constant(np.c_[m, x])).fit()

    assert fit.converged and fit.nobs == 200
    assert_allclose(flat(fit.params)[:3], [first.params[1], *second.params[1:]], rtol=1e-6)
    assert fit.se["a"] == approx(first.bse[1] * np.sqrt(198 / 200))


def test_conditional_logit():
    example = run("conditional_logit")
    modes = example["modes"]
    peer = ConditionalLogit(modes["chosen"] * 1, modes[["cost", "time"]], groups=modes["trip"])

    assert_maximises(example["fit"], peer.loglike)
    assert example["fit"].nobs == 300


def test_heckman_selection():
    example = run("heckman_selection")
    works, wage = example["works"], example["wage"]
    Z = sm.add_constant(np.c_[example["school"], example["children"]])

    def loglik(values):
        mean, index, (sigma, rho) = Z[works, :2] @ values[:2], Z @ values[2:5], values[5:]
        shifted = index[works] + rho * (wage[works] - mean) / sigma
        seen = stats.norm.logpdf(wage[works], mean, sigma)
        seen += stats.norm.logsf(0, shifted, np.sqrt(1 - rho**2))
        return seen.sum() + stats.norm.logcdf(0, index[~works]).sum()

    assert_maximises(example["fit"], loglik)


def test_interval_censored_gamma():
    example = run("interval_censored")
    parts = example["parts"]
    upper = np.where(parts["failed"], parts["found_failed"], np.inf)

    def loglik(values):
        life = stats.gamma(values[0], scale=values[1])
        return np.log(life.cdf(upper) - life.cdf(parts["last_seen"])).sum()

    assert_maximises(example["fit"], loglik)
