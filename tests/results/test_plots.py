"""What the plots draw, read back from their axes and checked against closed forms."""

import io
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import optax
import pytest
import scipy.stats
from jax.scipy.stats import poisson
from matplotlib import pyplot
from numpy.testing import assert_allclose
from pytest import approx
from result_models import AWKWARD, normal, regression, sample, table

import mlejax as mle

matplotlib.use("agg")
Y = sample()
Z = scipy.stats.norm.ppf(0.975)


@pytest.fixture(autouse=True)
def every_figure_renders():
    yield
    try:
        for number in pyplot.get_fignums():
            pyplot.figure(number).savefig(io.BytesIO(), format="raw", dpi=30)
    finally:
        pyplot.close("all")


@pytest.fixture(scope="module")
def fit():
    return normal.fit(y=Y)


def loglik(mu, sigma):
    return scipy.stats.norm.logpdf(Y[:, None], mu, sigma).sum(0)


def fall(mu, sigma):
    return loglik(Y.mean(), Y.std()) - loglik(mu, sigma)


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def band_of(ax):
    (band,) = ax.patches
    return band.get_x() + np.array([0, band.get_width()])


def test_profile_shows_the_curve_the_parabola_and_the_interval(fit):
    _, given = pyplot.subplots()

    ax = fit.plot_profile("mu", ax=given)

    (mu, profile), (_, wald) = ax.lines[0].get_data(), ax.lines[1].get_data()
    assert ax is given
    assert_allclose(profile, 20 * np.log1p((mu - Y.mean()) ** 2 / Y.var()), atol=1e-7)
    assert_allclose(wald, 20 * (mu - Y.mean()) ** 2 / Y.var(), atol=1e-7)
    margin = Y.std() * np.sqrt(np.expm1(Z**2 / 40))
    assert_allclose(band_of(ax), [Y.mean() - margin, Y.mean() + margin], rtol=1e-6)


def test_profile_gives_a_panel_to_each_free_value():
    axes = regression.fit(table(), X=AWKWARD, fix={"sigma": 1.0}).plot_profile()

    assert [ax.get_xlabel() for ax in axes] == [f"beta[{name}]" for name in AWKWARD]


def test_profile_on_a_bound_has_no_parabola():
    counts = mle.model(signal=mle.positive())(lambda signal, n: poisson.logpmf(n, signal + 1))
    with pytest.warns(mle.FitWarning):
        fit = counts.fit(n=np.zeros(4, int))

    ax = fit.plot_profile()

    assert legend_of(ax) == ["Profile", "95% interval"]
    assert ax.get_xlim()[0] == 0
    assert_allclose(band_of(ax), [0, Z**2 / 8], rtol=1e-6)


def test_contour_and_ellipse_lie_at_the_joint_level(fit):
    ax = fit.plot_contour("mu", "sigma", levels=[0.9])

    cut = scipy.stats.chi2.ppf(0.9, 2)
    (outline,) = ax.collections[-1].get_paths()
    assert_allclose(2 * fall(*outline.vertices.T), cut, rtol=0.002)  # interpolated on a grid
    mu, sigma = ax.lines[0].get_data()
    assert_allclose(40 * ((mu - Y.mean()) ** 2 + 2 * (sigma - Y.std()) ** 2) / Y.var(), cut, 1e-6)


def test_ellipse_leans_with_the_correlation():
    data = table()
    X, fit = np.column_stack([data[name] for name in AWKWARD]), regression.fit(data, X=AWKWARD)
    beta, squares = np.linalg.lstsq(X, data["y"])[:2]

    offsets = fit.plot_contour(*fit.names[:2], levels=[0.9]).lines[0].get_xydata() - beta

    distances = ((offsets @ X.T) ** 2).sum(1) / (squares / 40)
    assert_allclose(distances, scipy.stats.chi2.ppf(0.9, 2), rtol=1e-6)


def test_surface_shows_the_path_from_the_start_to_the_estimate(fit):
    ax = fit.plot_surface("sigma", "mu")

    path, bands = ax.lines[0].get_xydata(), ax.collections[0]
    assert_allclose(path[[0, -1]], [[1, 0], [Y.std(), Y.mean()]], rtol=1e-7)
    sigma, mu = bands.get_paths()[0].vertices.T
    assert_allclose(fall(mu, sigma), bands.levels[1], rtol=0.1)  # interpolated on a grid


@pytest.mark.parametrize("solver", ["newton", "lbfgs", optax.adam(0.1)], ids=["n", "l", "a"])
def test_each_step_holds_the_values_at_its_loglik(solver):
    history = normal.fit(y=Y, solver=solver).history

    values = np.array([step.values for step in history])
    assert_allclose(loglik(*values.T), [step.loglik for step in history])


def test_convergence_shows_the_gap_of_each_step(fit):
    iterations, gaps = fit.plot_convergence().lines[0].get_data()

    assert list(iterations) == list(range(fit.iterations + 1))
    assert (gaps[0], gaps[-1]) == approx((fall(0, 1)[0], 0), abs=1e-9)


def test_coefficients_line_up_by_label_across_fits(fit):
    other = regression.fit(table(), X=AWKWARD)

    ax = mle.plot_coefficients(fit, other, names=["_a", "$b^$"], params=["sigma", "beta"])

    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["sigma", *other.names[:2]]
    assert legend_of(ax) == ["_a", "$b^$"]
    ours, theirs = (np.array(bars.get_segments()) for bars in ax.collections)
    assert_allclose(ours[0, :, 0], Y.std() * np.exp(np.array([-Z, Z]) / np.sqrt(80)))
    assert list(np.round(theirs[:, 0, 1])) == [0, 1, 2]
    assert_allclose(theirs[1:, :, 0], other.confint()["beta"])


def test_small_batch_has_a_row_for_each_key():
    y = np.r_[Y, np.nan, Y[1:]]
    with pytest.warns(mle.FitWarning):
        fits = normal.fit_many({"y": y, "shop": np.repeat(AWKWARD, 40)}, by="shop")

    ax = fits.plot_estimates("mu")

    assert [tick.get_text() for tick in ax.get_yticklabels()] == AWKWARD
    assert_allclose(ax.lines[0].get_xydata(), [[Y.mean(), 0]])
    assert [text.get_text() for text in ax.texts] == ["bad data"]
    with pytest.raises(mle.InputError, match="no `history`"):
        fits[0].plot_convergence()


def test_large_batch_is_a_histogram_of_the_valid_estimates():
    y = sample(rows=8000).reshape(200, 40)
    y[0, 0] = np.nan
    with pytest.warns(mle.FitWarning):
        ax = normal.fit_many(y=y).plot_estimates("mu", truth=3.0)

    counts, edges, _ = ax.patches[0].get_data()
    assert counts.sum() == 199
    assert_allclose(edges[[0, -1]], [y[1:].mean(1).min(), y[1:].mean(1).max()])
    mu, height = ax.lines[0].get_data()
    assert np.trapezoid(height, mu) == approx(199 * (edges[1] - edges[0]), rel=1e-3)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda fit: fit.plot_profile("sigm"), "Did you mean 'sigma'"),
        (lambda fit: fit.plot_profile(ax=pyplot.gca()), "one axes for each parameter: 3, not 1"),
        (lambda fit: fit.plot_contour("beta", "sigma"), "has several values"),
        (lambda fit: fit.plot_surface("sigma", "sigma"), "different parameters"),
        (lambda fit: fit.plot_contour(*fit.names[:2], levels=[95]), "between 0 and 1"),
        (lambda fit: mle.plot_coefficients([fit, fit]), "one or more results"),
    ],
)
def test_faulty_requests_say_what_to_do(draw, message):
    with pytest.raises(mle.InputError, match=message):
        draw(regression.fit(table(), X=AWKWARD))


def test_importing_mlejax_does_not_import_matplotlib():
    script = "import sys, mlejax; sys.exit('matplotlib' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_example_draws_the_figure_of_the_readme(tmp_path, monkeypatch):
    script = Path(__file__).resolve().parents[2] / "examples" / "likelihood_plots.py"
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path / "figure.png")])

    runpy.run_path(str(script))

    assert pyplot.imread(tmp_path / "figure.png").shape[:2] == (340, 840)
