"""Awkward but regular likelihoods, on simulated data: right numbers and no warning."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
from common_models import exponential, logit, meta_analysis, ordered_model, poisson, poisson_rate
from fit_checks import assert_estimates, assert_regular, assert_solved, may_be_multimodal
from jax.scipy import stats
from numpy.testing import assert_allclose
from pytest import approx
from statsmodels.miscmodels.ordinal_model import OrderedModel

import mlejax as mle

ROWS = 200


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize("true_rate", [1e-9, 1e9])
def test_rate_far_from_its_start(rng, true_rate):
    waits = rng.exponential(1 / true_rate, ROWS)
    rate = 1 / waits.mean()

    fit = exponential.fit(t=waits)

    assert_solved(fit, ROWS * (np.log(rate) - 1), rate=(rate, rate / np.sqrt(ROWS)))


def test_unix_timestamps_as_a_regressor(rng):
    origin, day = 1.7e9, 86_400
    days = rng.uniform(0, 1, ROWS)
    y = rng.poisson(np.exp(1 + 0.8 * days))
    peer = sm.Poisson(y, sm.add_constant(days)).fit(disp=False)
    to_seconds = np.array([[1, -origin / day], [0, 1 / day]])
    errors = np.sqrt(np.diag(to_seconds @ peer.cov_params() @ to_seconds.T))

    fit = poisson.fit({"y": y, "timestamp": origin + day * days}, X="~ timestamp")

    assert_solved(fit, peer.llf, beta=(to_seconds @ peer.params, errors))


def test_logit_that_one_pair_of_rows_keeps_from_separation(rng):
    x = np.sort(rng.normal(size=ROWS))
    y = (np.arange(ROWS) >= 120).astype(int)
    y[[119, 120]] = 1, 0
    X = sm.add_constant(x)
    with np.errstate(over="ignore"):
        peer = sm.Logit(y, X).fit(disp=False)
    assert peer.mle_retvals["converged"] and peer.params[1] > 20

    fit = logit.fit(X=X, y=y)

    loglik = -np.logaddexp(0, (1 - 2 * y) * (X @ peer.params)).sum()
    assert_solved(fit, loglik, beta=(peer.params, peer.bse))


def test_small_variance_component_is_interior(rng):
    between = 1e-3  # a hundredth of its standard error from the bound
    sd = np.sqrt(1 + between)
    effect = 0.4 + sd * scipy.stats.zscore(rng.normal(size=ROWS))

    fit = meta_analysis.fit(effect=effect, se=np.ones(ROWS))

    loglik = scipy.stats.norm.logpdf(effect, 0.4, sd).sum()
    assert_solved(fit, loglik, m=(0.4, sd / np.sqrt(ROWS)), v=(between, sd**2 * np.sqrt(2 / ROWS)))


def test_huber_loss_is_smooth_enough(rng):
    @mle.model(beta=mle.coefficients("X"))
    def huber(beta, X, y):
        size = jnp.abs(y - X @ beta)
        return -jnp.where(size <= 1, size**2 / 2, size - 0.5)

    X = sm.add_constant(rng.normal(size=ROWS))
    y = X @ [3.0, -2.0] + rng.standard_t(3, ROWS)
    peer = scipy.optimize.least_squares(
        lambda beta: X @ beta - y, [0.0, 0.0], lambda _: X.copy(), loss="huber", ftol=None
    )
    inside = X[np.abs(y - X @ peer.x) <= 1]
    errors = np.sqrt(np.diag(np.linalg.inv(inside.T @ inside)))

    assert_solved(huber.fit(X=X, y=y), -peer.cost, beta=(peer.x, errors))


def test_ordered_probit_with_infinite_outer_cuts(rng):
    X = rng.normal(size=(ROWS, 2))
    y = 1 + np.digitize(X @ [0.8, -0.5] + rng.normal(size=ROWS), [-1.0, 0.2, 1.1])
    peer = OrderedModel(y, X, distr="probit").fit(method="newton", disp=False)

    fit = ordered_model(stats.norm.cdf, levels=4).fit(X=X, y=y)

    assert_solved(fit, peer.llf, beta=(peer.params[:2], peer.bse[:2]))
    cuts = peer.model.transform_threshold_params(peer.params)[1:-1]
    assert_allclose((fit.params["cuts"] - cuts) / fit.se["cuts"], 0, atol=1e-4)


def test_box_cox_moves_off_a_start_that_is_zero_over_zero(rng):
    @mle.model(power=0.0, m=0.0, s=mle.positive())
    def box_cox(power, m, s, y):
        return stats.norm.logpdf((y**power - 1) / power, m, s) + (power - 1) * jnp.log(y)

    y = rng.gamma(4.0, size=ROWS)
    transformed, power = scipy.stats.boxcox(y)

    fit = box_cox.fit(y=y)

    assert_regular(fit)
    for name, value in {"power": power, "m": transformed.mean(), "s": transformed.std()}.items():
        assert fit.params[name] == approx(value, abs=1e-4 * fit.se[name])


def test_log_of_zero_in_a_branch_not_taken(rng):
    @mle.model(beta=[0.0, 0.0])
    def advertising(beta, spend, y):
        lift = jnp.where(spend > 0, beta[1] * jnp.log(spend), 0.0)
        return stats.poisson.logpmf(y, jnp.exp(beta[0] + lift))

    spend = rng.integers(0, 6, ROWS).astype(float)
    log_spend = np.log(np.maximum(spend, 1))
    y = rng.poisson(np.exp(0.5 + 0.6 * log_spend))
    peer = sm.Poisson(y, sm.add_constant(log_spend)).fit(disp=False)

    assert_solved(advertising.fit(spend=spend, y=y), peer.llf, beta=(peer.params, peer.bse))


@may_be_multimodal
def test_poisson_mixture_leaves_a_symmetric_start(rng):
    @mle.model(shares=mle.simplex(2), rates=mle.positive([1.0, 1.0]))
    def mixture(shares, rates, y):
        return jnp.log(stats.poisson.pmf(y[:, None], rates) @ shares)

    y = rng.poisson(rng.choice([2.0, 9.0], ROWS, p=[0.4, 0.6]))
    shares, rates = np.array([0.4, 0.6]), np.array([2.0, 9.0])
    for _ in range(200):  # expectation-maximisation, from the truth
        joint = shares * scipy.stats.poisson.pmf(y[:, None], rates)
        membership = joint / joint.sum(axis=1, keepdims=True)
        shares, rates = membership.mean(axis=0), y @ membership / membership.sum(axis=0)

    fit = mixture.fit(y=y)

    assert_regular(fit)
    assert fit.loglik == approx(np.log(joint.sum(axis=1)).sum(), abs=1e-6)
    order = np.argsort(fit.params["rates"])
    for name, value in {"shares": shares, "rates": rates}.items():
        assert_allclose((fit.params[name][order] - value) / fit.se[name][order], 0, atol=1e-4)


def test_the_two_kinds_of_weight_share_an_estimate_but_not_an_error(rng):
    y, weights = rng.poisson(3.0, ROWS), rng.integers(1, 9, ROWS)
    rate, total = np.average(y, weights=weights), weights.sum()

    repeated = poisson_rate.fit(y=y, freq_weights=weights)
    sampled = poisson_rate.fit(y=y, sampling_weights=weights)

    assert (repeated.nobs, sampled.nobs) == (total, ROWS)
    assert_estimates(repeated, rate=(rate, np.sqrt(rate / total)))
    assert_estimates(sampled, rate=(rate, np.linalg.norm(weights * (y - rate)) / total))
