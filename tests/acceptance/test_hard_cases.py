"""Likelihoods on which fitting software goes wrong: each gets its numbers or its diagnosis."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from common_models import exponential, meta_analysis
from fit_checks import (
    assert_diagnosis,
    assert_estimates,
    assert_refused,
    assert_regular,
    assert_solved,
    assert_unbounded,
    assert_wrong_sign,
    fit_with_warning,
    may_be_multimodal,
    mentions,
    message_of,
)
from jax.scipy import stats
from pytest import approx

import mlejax as mle


@pytest.fixture
def read(shared):
    return lambda name: pd.read_csv(shared / "hard-cases" / f"{name}.csv")


@mle.model(a=0.0, b=0.0, s=mle.positive())
def line(a, b, s, x, y):
    return stats.norm.logpdf(y, a + b * x, s)


@mle.model(a=0.0, b=0.0, c=0.0, s=mle.positive())
def plane(a, b, c, s, x, z, y):
    return stats.norm.logpdf(y, a + b * x + c * z, s)


@mle.model(m=-5.0)
def cauchy(m, y):
    return stats.cauchy.logpdf(y, m)


@pytest.mark.parametrize("unit", [1.0, 1e-5, 1e3])
def test_bad_scaling(read, unit):
    @mle.model(a=0.0, b=0.0)
    def counts(a, b, income, trips):
        return stats.poisson.logpmf(trips, jnp.exp(a + b * income))

    table = read("income")
    fit = counts.fit(table.assign(income=table.income * unit))

    slope = (9.059203e-6 / unit, 1.11915e-6 / unit)
    assert_solved(fit, -117.051523, a=(-0.04632278, 0.207761), b=slope)


def test_huge_offset_is_not_called_collinear(read):
    @mle.model(a=0.0, b=0.0, c=0.0, s=mle.positive())
    def trend(a, b, c, s, year, y):
        return stats.norm.logpdf(y, a + b * year + c * year**2, s)

    assert_solved(
        trend.fit(read("years")),
        15.422995,
        a=(13814.505, 1594.80),
        b=(-13.779156, 1.58728),
        c=(0.003439427, 0.000394943),
        s=(0.1447079, 0.0186817),
    )


def test_complete_separation(read):
    @mle.model(a=0.0, b=0.0)
    def logit(a, b, x, y1):
        return jax.nn.log_sigmoid((2 * y1 - 1) * (a + b * x))

    fit = fit_with_warning(logit, read("separation"))

    assert_diagnosis(fit, "diverging", "a", "b")
    assert fit.params["a"] < 0 < fit.params["b"]
    assert 4 < -fit.params["a"] / fit.params["b"] < 4.5
    assert fit.loglik == approx(0, abs=1e-6)


def test_quasi_separation(read):
    @mle.model(a=0.0, b=0.0, c=0.0)
    def logit(a, b, c, x, g, y2):
        return jax.nn.log_sigmoid((2 * y2 - 1) * (a + b * x + c * g))

    table = read("separation")
    fit = fit_with_warning(logit, table)

    assert_diagnosis(fit, "diverging", "c")
    assert all(mentions(message_of(fit, "diverging"), row) for row in np.flatnonzero(table.g))
    assert fit.params["c"] > 0
    assert_estimates(fit, a=(-2.299576, 1.52663), b=(0.5846317, 0.334673))
    assert fit.loglik == approx(-6.813792, abs=1e-6)


def test_dummy_trap(read):
    @mle.model(a=0.0, b=0.0, cA=0.0, cB=0.0, cC=0.0, s=mle.positive())
    def trap(a, b, cA, cB, cC, s, x, dA, dB, dC, y):
        return stats.norm.logpdf(y, a + b * x + cA * dA + cB * dB + cC * dC, s)

    fit = fit_with_warning(trap, read("dummies"))

    assert_diagnosis(fit, "unidentified", "a", "cA", "cB", "cC")
    assert_estimates(fit, b=(0.8016948, 0.0539563), s=(0.3413548, 0.040229))
    assert fit.loglik == approx(-12.387802, abs=1e-6)
    assert fit.nparams == 5


def test_curved_ridge(read):
    @mle.model(m=8.0, s1=mle.positive(1.0), s2=mle.positive(2.0))
    def two_variances(m, s1, s2, y):
        return stats.norm.logpdf(y, m, jnp.sqrt(s1**2 + s2**2))

    fit = fit_with_warning(two_variances, read("two-variances"))

    assert_diagnosis(fit, "unidentified", "s1", "s2")
    assert_estimates(fit, m=(9.355, 0.260617))
    assert fit.params["s1"] ** 2 + fit.params["s2"] ** 2 == approx(2.716855, rel=1e-5)
    assert fit.loglik == approx(-76.747041, abs=1e-6)
    assert fit.nparams == 2


def test_variance_on_the_boundary(read):
    fit = fit_with_warning(meta_analysis, read("studies"))

    assert_diagnosis(fit, "boundary", "v")
    assert fit.params["v"] == approx(0, abs=1e-8)
    assert fit.gradient[list(fit.names).index("v")] == approx(-173.92, abs=0.005)
    assert_estimates(fit, m=(0.2874272, 0.0488288))
    assert fit.loglik == approx(6.982322, abs=1e-6)
    assert fit.nparams == 2


def test_negative_binomial_going_to_poisson(read):
    @mle.model(m=mle.positive(), k=mle.positive())
    def negative_binomial(m, k, y):
        return stats.nbinom.logpmf(y, k, k / (k + m))

    fit = fit_with_warning(negative_binomial, read("counts"))

    assert_diagnosis(fit, "diverging", "k")
    assert_estimates(fit, m=(4.02, 0.283549))
    # The limit is about 40 / k away, and the log-gamma terms turn to noise before k = 1e8.
    assert fit.loglik == approx(-96.822126, abs=1e-4)


def test_nan_at_the_start(read):
    @mle.model(s=mle.positive(), xi=0.0)
    def pareto(s, xi, y):
        return -jnp.log(s) - (1 + 1 / xi) * jnp.log(1 + xi * y / s)

    fit = pareto.fit(read("excesses"))

    assert_solved(fit, -132.447662, s=(1.445435, 0.240016), xi=(0.2871855, 0.126901))


def test_nan_gradient_from_a_branch_not_taken(read):
    @mle.model(E=8.0, C=mle.positive(), h=mle.positive(), s=mle.positive())
    def dose_response(E, C, h, s, dose, y):
        curve = E / (1 + jnp.exp(-h * (jnp.log(dose) - jnp.log(C))))
        return stats.norm.logpdf(y, jnp.where(dose > 0, curve, 0.0), s)

    assert_solved(
        dose_response.fit(read("doses")),
        -21.976189,
        E=(9.839457, 0.297729),
        C=(1.755777, 0.159569),
        h=(1.338363, 0.128315),
        s=(0.5304261, 0.0708812),
    )


def test_support_depends_on_a_parameter(read):
    @mle.model(t=0.0, s=mle.positive())
    def shifted_exponential(t, s, y):
        return jnp.where(y >= t, -jnp.log(s) - (y - t) / s, -jnp.inf)

    table = read("delays")
    fit = fit_with_warning(shifted_exponential, table)

    assert_diagnosis(fit, "boundary", "t")
    assert fit.params["t"] == approx(3.097, abs=1e-6)
    assert_estimates(fit, s=(1.561075, 1.561075 / np.sqrt(len(table))))
    assert fit.loglik == approx(-57.814987, abs=1e-6)


def test_unbounded_likelihood(read):
    @mle.model(t=4.0, m=0.0, s=mle.positive())
    def shifted_lognormal(t, m, s, y):
        return stats.norm.logpdf(jnp.log(y - t), m, s) - jnp.log(y - t)

    assert_unbounded(fit_with_warning(shifted_lognormal, read("threshold")), "t")


@may_be_multimodal
def test_saddle_at_a_symmetric_start(read):
    @mle.model(w=mle.bounded(0, 1, 0.5), m1=0.0, m2=0.0, s=mle.positive())
    def mixture(w, m1, m2, s, y):
        return jnp.log(w * stats.norm.pdf(y, m1, s) + (1 - w) * stats.norm.pdf(y, m2, s))

    fit = mixture.fit(read("two-groups"))

    w, m1, m2 = 0.3637065, (-1.582280, 0.181336), (2.072496, 0.130567)
    if fit.params["m1"] > fit.params["m2"]:
        w, m1, m2 = 1 - w, m2, m1
    assert_solved(fit, -196.969224, w=(w, 0.0508753), m1=m1, m2=m2, s=(0.9614974, 0.0768113))


def test_local_maximum_is_left_for_the_higher_one(read):
    fit = fit_with_warning(cauchy, read("clusters"))

    assert_solved(fit, -26.729113, m=(3.998642, 0.449426))
    # The lower maximum is reported by its place or by its log-likelihood.
    assert any(figure in message_of(fit, "multimodal") for figure in ["-5.6", "-38.2"])


def test_one_start_stays_at_the_local_maximum(read):
    assert_solved(cauchy.fit(read("clusters"), starts=1), -38.247627, m=(-5.619841, 0.507631))


def test_maximum_at_a_kink(read):
    @mle.model(m=0.0, b=mle.positive())
    def laplace(m, b, y):
        return -jnp.log(2 * b) - jnp.abs(y - m) / b

    table = read("laplace")
    fit = fit_with_warning(laplace, table)

    assert_diagnosis(fit, "nonsmooth", "m")
    assert fit.params["m"] == approx(2.522, abs=1e-5)
    assert_estimates(fit, b=(1.339878, 1.339878 / np.sqrt(len(table))))
    assert fit.loglik == approx(-81.414757, abs=1e-5)


def test_column_against_vector(read):
    table = read("regression")
    x, y = table.x.to_numpy(), table.y.to_numpy()

    assert_refused(["(40, 40)", "y"], line.fit, x=x, y=y[:, None])
    assert_solved(
        line.fit(x=x, y=y),
        -76.597576,
        a=(1.596361, 0.259867),
        b=(1.819352, 0.263288),
        s=(1.642141, 0.183597),
    )


def test_wrong_sign(read):
    @mle.model(a=0.0, b=0.0, s=mle.positive())
    def loss(a, b, s, x, y):
        return -line(a=a, b=b, s=s, x=x, y=y)

    assert_wrong_sign(fit_with_warning(loss, read("regression")))


def test_mean_instead_of_terms(read):
    @mle.model(a=0.0, b=0.0, s=mle.positive())
    def average(a, b, s, x, y):
        return line(a=a, b=b, s=s, x=x, y=y).mean()

    assert_refused(["mean", 40], average.fit, read("regression"))


def test_missing_values(read):
    table = read("regression")

    assert_refused(["z", 4, 9, 17, 22, 31, 38], plane.fit, table)
    fit = plane.fit(table, missing="drop")

    assert fit.nobs == 34
    assert_solved(
        fit,
        -65.056349,
        a=(1.551147, 0.283621),
        b=(1.857632, 0.303870),
        c=(0.4207514, 0.309311),
        s=(1.639651, 0.198837),
    )


def test_likelihood_ratio_test_on_different_rows(read):
    table = read("regression")
    full = plane.fit(table, missing="drop")

    assert_refused([34, 40], mle.lr_test, line.fit(table), full)
    result = mle.lr_test(line.fit(table.dropna()), full)

    assert result.df == 1
    assert (result.statistic, result.pvalue) == approx((1.801779, 0.179498), abs=1e-6)


def test_frequency_weights_count_rows(read):
    fit = exponential.fit(read("weighted"), freq_weights="w")

    assert fit.nobs == 166
    assert_solved(fit, -296.301082, rate=(0.4561442, 0.0354037))


@pytest.mark.parametrize("factor", [1, 1000])
def test_sampling_weights_have_no_scale_and_no_likelihood_ratio(read, factor):
    table = read("weighted")
    table = table.assign(w=table.w * factor)

    fit = exponential.fit(table, sampling_weights="w")
    restricted = exponential.fit(table, sampling_weights="w", fix={"rate": 0.5})

    assert_regular(fit)
    assert fit.nobs == 25
    assert_estimates(fit, rate=(0.4561442, 0.0875216))
    with pytest.raises(mle.InputError, match="weights"):
        mle.lr_test(restricted, fit)
