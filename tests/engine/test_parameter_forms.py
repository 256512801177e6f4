"""Declarations, `start=` and `fix=`, against closed forms."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal, norm
from numpy.testing import assert_allclose

import mlejax as mle

Y = np.random.default_rng(0).normal(3, 2, 50)
PAIRS = np.random.default_rng(1).multivariate_normal([0, 0], [[2, 0.9], [0.9, 1]], 80)


@mle.model(p=mle.simplex(3))
def multinomial(p, counts):
    return counts * jnp.log(p)


@mle.model(mu=mle.ordered(3))
def isotonic(mu, y):
    return norm.logpdf(y, mu)


@mle.model(mu=0.0, sigma=mle.positive())
def normal(mu, sigma, y):
    return norm.logpdf(y, mu, sigma)


@mle.model(S=mle.covariance(2))
def centred(S, y):
    return multivariate_normal.logpdf(y, jnp.zeros(2), S)


@pytest.mark.parametrize("counts", [(20, 30, 50), (0, 30, 70), (30, 0, 70), (30, 70, 0)])
@pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
def test_simplex_has_multinomial_errors_and_names_an_empty_cell(counts):
    p = np.array(counts) / 100
    fit = multinomial.fit(counts=np.array(counts))
    assert_allclose(fit.params["p"], p, atol=1e-8)
    assert_allclose(fit.se["p"], np.where(p > 0, np.sqrt(p * (1 - p) / 100), np.nan), rtol=1e-6)
    empty = [("boundary", (f"p[{i}]",)) for i in np.flatnonzero(p == 0)]
    assert [(problem.kind, problem.params) for problem in fit.problems] == empty
    assert all("lower bound 0" in problem.message for problem in fit.problems)
    assert fit.nparams == 2


@pytest.mark.parametrize("counts", [(30, 70, 0, 0), (0, 40, 0, 60), (0, 100, 0, 0)])
def test_several_empty_cells_are_all_on_the_boundary(counts):
    p = np.array(counts) / 100
    with pytest.warns(mle.FitWarning):
        fit = multinomial.fit(counts=np.array(counts), start={"p": mle.simplex(4)})
    on_bound = tuple(f"p[{i}]" for i in np.flatnonzero(p % 1 == 0))
    assert [(problem.kind, problem.params) for problem in fit.problems] == [("boundary", on_bound)]
    assert_allclose(fit.se["p"], np.where(p % 1 > 0, np.sqrt(p * (1 - p) / 100), np.nan), rtol=1e-6)
    assert fit.nparams == 3


def test_simplex_with_one_fixed_share():
    fit = multinomial.fit(counts=np.array([20, 30, 50]), fix={"p[0]": 0.5})
    assert_allclose(fit.params["p"], [0.5, 0.5 * 3 / 8, 0.5 * 5 / 8])
    assert_allclose(fit.se["p"][1:], 0.5 * np.sqrt(3 / 8 * 5 / 8 / 80))


def test_ordered_values_are_free_or_pooled():
    fit = isotonic.fit(y=np.array([-4.0, 1.0, 7.0]))
    assert_allclose(fit.params["mu"], [-4, 1, 7])
    assert_allclose(fit.cov, np.eye(3), atol=1e-9)
    with pytest.warns(mle.FitWarning, match="bound"):
        fit = isotonic.fit(y=np.array([-4.0, 3.0, 1.0]))
    assert_allclose(fit.params["mu"], [-4, 2, 2])
    assert fit.se["mu"][0] == pytest.approx(1)


def test_covariance_has_wishart_errors():
    fit, S = centred.fit(y=PAIRS), PAIRS.T @ PAIRS / 80
    assert_allclose(fit.params["S"], S)
    assert_allclose(fit.se["S"], np.sqrt((S**2 + np.outer(np.diag(S), np.diag(S))) / 80))
    assert fit.nparams == 3


def test_covariance_of_collinear_data_is_unbounded():
    with pytest.warns(mle.FitWarning):
        fit = centred.fit(y=PAIRS[:, :1] * [1, 2])
    assert [problem.kind for problem in fit.problems] == ["unbounded"]


@pytest.mark.parametrize("lean", [0.6, 1.0])
@pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
def test_correlation_inside_and_on_its_bound(lean):
    @mle.model(R=mle.correlation(2))
    def measured(R, r):
        return norm.logpdf(r, R[0, 1], 0.1)

    fit = measured.fit(r=lean + np.array([0.0, 0.1, 0.1, 0.2]))
    assert fit.params["R"][1, 0] == pytest.approx(min(lean + 0.1, 1))
    assert_allclose(fit.se["R"][[0, 1], [1, 0]], 0.05 if lean < 1 else np.nan)
    assert [problem.kind for problem in fit.problems] == ["boundary"] * (lean == 1)


@jax.tree_util.register_dataclass
@dataclass
class Module:
    loc: np.ndarray
    copies: int
    name: str = field(metadata={"static": True})


def test_nested_parameters_and_a_module_with_static_leaves():
    @mle.model(params={"net": Module(np.zeros(()), 2, "a"), "scale": mle.positive()})
    def nested(params, data):
        loc = sum(params["net"].loc for _ in range(params["net"].copies))
        return norm.logpdf(data["y"], loc, params["scale"])

    fit = nested.fit(data={"y": Y})
    assert fit.names == ("params.net.loc", "params.scale")
    assert fit.params["params"]["net"].loc == pytest.approx(Y.mean() / 2)
    fixed = nested.fit(data={"y": Y}, fix={"params": {"scale": 1.0}}, start=fit)
    assert fixed.se["params"]["net"].loc == pytest.approx(0.5 / 50**0.5)


@pytest.mark.parametrize(
    "start", [{"mu": 9}, {"mu": lambda y: y.max()}, {"sigma": mle.bounded(1, 5)}, {"sigma": 0.0}]
)
def test_every_form_of_start_reaches_the_maximum(start):
    fit = normal.fit(y=Y, start=start)
    assert_allclose([fit.params["mu"], fit.params["sigma"]], [Y.mean(), Y.std()])


def test_fixing_some_or_all_parameters():
    fit = normal.fit(y=Y, fix={"mu": 1})
    assert (fit.se["mu"], fit.nparams) == (0, 1)
    assert fit.params["sigma"] == pytest.approx(np.sqrt(np.mean((Y - 1) ** 2)))
    fit = normal.fit(y=Y, fix={"mu": 1, "sigma": 2})
    assert fit.converged
    assert fit.loglik == pytest.approx(float(norm.logpdf(Y, 1, 2).sum()))


def test_summary_escapes_labels_and_puts_problems_first():
    @mle.model(beta=mle.coefficients("X"))
    def line(beta, X, y):
        return norm.logpdf(y, X @ beta)

    with pytest.warns(mle.FitWarning):
        fit = line.fit({"<b>a": Y, "b&c": 2 * Y, "y": Y}, X=["<b>a", "b&c"])
    assert str(fit).index("not identified") < str(fit).index("Log-likelihood")
    assert "&lt;b&gt;a" in fit._repr_html_()
    assert "<b>a" not in fit._repr_html_()
