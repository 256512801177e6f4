"""The examples run as scripts and give the published, or the mathematically required, results."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm
from fit_checks import assert_solved
from numpy.testing import assert_allclose
from pytest import approx

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"

# Among many simulated datasets a few are irregular, and one warning says so.
some_fits_may_be_flagged = pytest.mark.filterwarnings("ignore::mlejax.FitWarning")


def run(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def fit_grades_with(family):
    grades = sm.datasets.spector.load()
    design = sm.add_constant(np.asarray(grades.exog))
    return family(np.asarray(grades.endog), design).fit(disp=False)


def test_quickstart_prints_the_probit_table(capsys):
    peer = fit_grades_with(sm.Probit)

    assert_solved(run("quickstart")["fit"], peer.llf, beta=(peer.params, peer.bse))
    printed = capsys.readouterr().out
    assert all(column in printed for column in ["Intercept", "gpa", "tuce", "psi"])


def test_iq_regression_matches_least_squares_and_the_published_test():
    example = run("iq_regression")
    staff = example["staff"]
    peer = sm.OLS(staff["performance"], sm.add_constant(staff["iq"] - staff["iq"].mean())).fit()
    variance = peer.ssr / 5

    assert_solved(
        example["full"],
        peer.llf,
        beta=(peer.params, peer.bse * np.sqrt(3 / 5)),
        variance=(variance, variance * np.sqrt(2 / 5)),
    )
    assert example["test"].df == 1
    assert example["test"].statistic == approx(-5 * np.log(1 - peer.rsquared), abs=1e-6)
    assert round(float(example["test"].statistic), 1) == 14.4


def test_grades_logit_matches_statsmodels():
    peer = fit_grades_with(sm.Logit)

    example = run("grades_logit")

    assert_solved(example["full"], peer.llf, beta=(peer.params, peer.bse))
    test = example["test"]
    assert (test.statistic, test.df, test.pvalue) == approx((peer.llr, 3, peer.llr_pvalue), 1e-5)
    assert example["pseudo_r2"] == approx(peer.prsquared, rel=1e-6)


def test_poisson_counts_give_the_sample_mean():
    fit = run("poisson_counts")["fit"]

    rate = 1168 / 300
    assert fit.nobs == 300
    assert_solved(fit, -667.183040, rate=(rate, np.sqrt(rate / 300)))


@some_fits_may_be_flagged
def test_differential_expression_finds_the_changed_genes():
    example = run("differential_expression")
    called, changed = example["called"], example["changed"]

    assert example["regular"].mean() > 0.95
    assert called[changed].mean() > 0.8
    assert changed[called].mean() > 0.8
    for gene in np.flatnonzero(example["regular"])[:3]:
        full, null = (
            sm.NegativeBinomial(example["counts"][gene], example["design"][:, :columns]).fit(
                disp=False, gtol=1e-7
            )
            for columns in (2, 1)
        )
        assert example["test"].statistic[gene] == approx(2 * (full.llf - null.llf), abs=1e-5)
        assert_allclose(example["full"].se["beta"][gene], full.bse[:2], rtol=1e-5)


def test_toy_study_has_standard_normal_pulls_and_nominal_coverage():
    example = run("toy_study")
    noise = 1 / np.sqrt(example["TOYS"])

    for name in example["TRUTH"]:
        assert example["pulls"][name].mean() == approx(0, abs=5 * noise)
        assert example["pulls"][name].std() == approx(1, abs=5 * noise / np.sqrt(2))
        assert example["coverage"][name] == approx(0.95, abs=5 * noise * np.sqrt(0.95 * 0.05))


def weibull_by_profile(units):
    """The censored Weibull estimates, from the one-dimensional equation for the shape."""
    hours, failed = units["hours"].to_numpy(), units["failed"].to_numpy()

    def score(shape):
        weighted_log = np.average(np.log(hours), weights=hours**shape)
        return 1 / shape + np.log(hours[failed]).mean() - weighted_log

    shape = scipy.optimize.brentq(score, 0.1, 30)
    return shape, (np.sum(hours**shape) / failed.sum()) ** (1 / shape)


def test_reliability_per_part_solves_each_parts_likelihood_equations():
    example = run("reliability_per_part")
    fits = example["fits"]
    parts = dict(list(example["units"].groupby("part")))

    assert list(fits.keys) == sorted(parts)
    assert set(fits.status) == {"ok"}
    shapes, scales = np.transpose([weibull_by_profile(parts[key]) for key in fits.keys])
    assert_allclose((fits.params["shape"] - shapes) / fits.se["shape"], 0, atol=1e-4)
    assert_allclose((fits.params["scale"] - scales) / fits.se["scale"], 0, atol=1e-4)
