"""Every solver reaches the same maximum, within stated limits."""

import _thread
import signal

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle
from mlejax.solve.problem import Batch

RNG = np.random.default_rng(0)
X = np.c_[np.ones(200), RNG.normal(size=200)]
Y = X @ [1.0, -2.0] + RNG.normal(0, 1.5, 200)
BETA = np.linalg.lstsq(X, Y)[0]
SIGMA = (Y - X @ BETA).std()


@mle.model(beta=mle.coefficients("X"), sigma=mle.positive())
def regression(beta, sigma, X, y):
    return norm.logpdf(y, X @ beta, sigma)


SOLVERS = {
    "newton": {"solver": "newton"},
    "bhhh": {"solver": "bhhh"},
    "lbfgs": {"solver": "lbfgs"},
    "adam": {"solver": optax.adam(0.05)},
    "sgd": {"solver": optax.sgd(0.1)},
    "optax.lbfgs": {"solver": optax.lbfgs()},
    "minibatch": {"solver": optax.adam(0.02), "batch_size": 32},
}


@pytest.mark.parametrize("name", SOLVERS)
def test_solver_gives_least_squares(name, capsys):
    fit = regression.fit(X=X, y=Y, verbose=True, **SOLVERS[name])
    assert_allclose(fit.params["beta"], BETA, rtol=1e-6)
    assert_allclose(fit.cov[:2, :2], SIGMA**2 * np.linalg.inv(X.T @ X), rtol=1e-5)
    log = capsys.readouterr().out.splitlines()
    assert log[0].startswith("Iteration 0:")
    assert log[-1].startswith(f"Iteration {fit.iterations}:")
    assert fit.history[-1].loglik == pytest.approx(fit.loglik)


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("steps", [0, 2])
def test_too_few_iterations_give_no_errors(name, steps):
    with pytest.warns(mle.FitWarning, match="did not converge"):
        fit = regression.fit(X=X, y=Y, max_iter=steps, **SOLVERS[name])
    assert fit.iterations == steps
    assert np.isnan([*fit.se["beta"], fit.se["sigma"]]).all()


def test_a_learning_rate_that_explodes_is_not_blamed_on_max_iter_alone():
    with pytest.warns(mle.FitWarning, match="did not converge.*learning rate"):
        regression.fit(X=X, y=Y, solver=optax.sgd(1e4))


def test_a_hundred_thousand_parameters_need_no_hessian():
    @mle.model(rate=np.zeros(100_000))
    def poisson(rate, group, y):
        return y * rate[group] - jnp.exp(rate[group])

    group, y = np.arange(200_000) // 2, 1 + np.random.default_rng(1).poisson(3, 200_000)
    with pytest.raises(mle.InputError, match='solver="lbfgs", cov=None'):
        poisson.fit(group=group, y=y)
    fit = poisson.fit(group=group, y=y, solver="lbfgs", cov=None)
    assert fit.converged
    assert_allclose(fit.params["rate"], np.log(y.reshape(-1, 2).mean(1)), atol=1e-5)
    assert len(str(fit).splitlines()) < 100


def test_a_flipped_sign_is_recognised_by_lbfgs():
    flipped = mle.model(m=0.0, s=mle.positive())(lambda m, s, y: -norm.logpdf(y, m, s))
    with pytest.warns(mle.FitWarning, match="sign flipped"):
        flipped.fit(y=Y, solver="lbfgs")


GROUP, COUNTS = np.arange(900) // 3, 1 + RNG.poisson(2, 900)
MEANS = COUNTS.reshape(-1, 3).mean(1)


def test_without_a_hessian_a_saddle_is_left():
    model = mle.model(a=np.zeros(300))(lambda a, g, y: -((y - a[g] ** 2) ** 2))
    fit = model.fit(g=GROUP, y=COUNTS, cov=None)
    assert_allclose(fit.params["a"] ** 2, MEANS, rtol=1e-5)


@pytest.mark.parametrize(
    ("declared", "terms", "kind"),
    [
        (mle.real, lambda a, y, first: jnp.where(first, 0, y) * a - jnp.exp(a), "diverging"),
        (mle.real, lambda a, y, first: jnp.where(first, 0, -((y - a) ** 2)), "unidentified"),
        (mle.positive, lambda a, y, first: -((jnp.where(first, -1, y) - a) ** 2), "boundary"),
        (mle.real, lambda a, y, first: jnp.where(first, 1, -1) * (y - a) ** 2, "unbounded"),
    ],
)
def test_without_a_hessian_a_faulty_parameter_is_named(declared, terms, kind):
    model = mle.model(a=declared(np.ones(300)))(lambda a, g, y: terms(a[g], y, g == 0))
    with pytest.warns(mle.FitWarning):
        fit = model.fit(g=GROUP, y=COUNTS, cov=None)
    assert [problem.kind for problem in fit.problems] == [kind]
    assert fit.problems[0].params[: 1 if kind == "unbounded" else None] == ("a[0]",)


def test_ctrl_c_stops_at_the_next_evaluation_and_spoils_nothing(monkeypatch, request):
    # A shell starts background jobs with the interrupt ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    at, calls = Batch.at, []

    def interrupted(*arguments, **keywords):
        calls.append(None)
        if len(calls) == 3:
            _thread.interrupt_main()
        return at(*arguments, **keywords)

    monkeypatch.setattr(Batch, "at", interrupted)
    with pytest.raises(KeyboardInterrupt):
        regression.fit(X=X, y=Y)
    assert len(calls) == 3
    assert_allclose(regression.fit(X=X, y=Y).params["beta"], BETA)
