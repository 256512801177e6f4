"""A faulty function is refused in words that say what to write instead."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import special
from jax.scipy.stats import expon, gamma, norm

import mlejax as mle

Y = np.random.default_rng(0).normal(3, 1, 30)
GROUP = np.arange(30) % 3


def assigns(m, y, g):
    y[0] = m[0]
    return y


def third_in_a_loop(m, y, g):
    means = jax.lax.scan(lambda _, code: (None, m[code + 1]), None, g)[1]
    return norm.logpdf(y, means)


FAULTS = [
    (lambda m, y, g: norm.logpdf(y[:, None], m[g]), r"\(30, 30\)"),
    (lambda m, y, g: norm.logpdf(y, m[g]).mean(), "mean of the terms"),
    (lambda m, y, g: -jnp.mean((y - m[g]) ** 2) / 2, "mean of the terms"),
    (lambda m, y, g: jnp.average(norm.logpdf(y, m[g])), "mean of the terms"),
    (lambda m, y, g: norm.logpdf(y, m[g]).mean(keepdims=True), "mean of the terms"),
    (lambda m, y, g: -m[2] - jnp.mean((y - m[0]) ** 2) / jnp.exp(m[2]) / 2, "mean of the terms"),
    (lambda m, y, g: norm.logpdf(y, m[g + 1]), "out of range.* from 1 to 3"),
    (lambda m, y, g: norm.logpdf(y, m[g - 1]), "out of range.* from -1 to 1"),
    (lambda m, y, g: norm.logpdf(y, m[2 * g]), "out of range"),
    (lambda m, y, g: norm.logpdf(y, m[0] + m[3]), "out of range"),
    (lambda m, y, g: norm.logpdf(y, m[0] + m[-4]), "out of range"),
    (lambda m, y, g: norm.logpdf(y, m[0]) + m[3] * m[1] * y, "out of range"),
    (lambda m, y, g: norm.logpdf(y, jnp.take(m, g + 1)), "out of range"),
    (third_in_a_loop, "out of range"),
    (lambda m, y, g: norm.logpdf(y, m[g].astype("float32")), "float32"),
    (lambda m, y, g: -np.square(y - m[g]), "jnp.log for np.log"),
    (lambda m, y, g: scipy.stats.norm.logpdf(y, m[g]), "jax.scipy.stats"),
    (lambda m, y, g: y * math.exp(m[0]), "math.log"),
    (lambda m, y, g: y * (m[0] if m[0] > 0 else 0), r"line \d+.*jnp.where"),
    (lambda m, y, g: norm.logpdf(y[g > 0], m[0]), "boolean mask"),
    (lambda m, y, g: norm.logpdf(y, m[y]), "integer"),
    (assigns, r"\.at\["),
    (lambda m, y, g: norm.logpdf(y.values, m[0]), "arrays"),
    (lambda m, y, g: None, "returned NoneType"),
    (lambda m, y, g: gamma.logsf(y, jnp.exp(m[g])), r"mlejax\.stats"),
    (lambda m, y, g: jnp.log(special.betainc(jnp.exp(m[g]), 2.0, y / 9)), r"mlejax\.stats"),
    (lambda m, y, g: expon.logpdf(y.at[7].set(-1), scale=jnp.exp(m[g])), "1 of 30.*row 7"),
]


@pytest.mark.parametrize(("function", "message"), FAULTS)
def test_fault_is_named(function, message):
    with pytest.raises(mle.InputError, match=message):
        mle.model(m=np.zeros(3))(function).fit(y=Y, g=GROUP)


@pytest.mark.parametrize(
    "mean",
    [
        lambda m, g: jnp.where(g < 2, m[g], 0.0),
        lambda m, g: jnp.where(g > 0, m[::-1][g - 1], 0.0),
        lambda m, g: jnp.take(m, g, fill_value=0.0),
    ],
)
def test_an_index_out_of_range_is_harmless_where_it_is_provided_for(mean):
    fit = mle.model(m=np.zeros(2))(lambda m, y, g: norm.logpdf(y, mean(m, g))).fit(y=Y, g=GROUP)
    assert fit.params["m"][1] == pytest.approx(Y[1::3].mean())


def test_a_huge_broadcast_is_refused_from_its_shape():
    model = mle.model(m=0.0)(lambda m, x, y: norm.logpdf(y, m * x))
    with pytest.raises(mle.InputError, match="'x' has shape"):
        model.fit(x=np.ones((10**6, 1)), y=np.ones(10**6))
