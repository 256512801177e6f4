"""Survey designs, inference on streams and on one of many fits, and what results print."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mlejax as mle

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=60), "y": RNG.normal(size=60)})
TABLE = TABLE.assign(firm=np.arange(60) % 3, town=np.arange(60) // 15, towns=10)
FORMULA = "~ x + I(x**2)"


@mle.model(beta=mle.coefficients("X"))
def squares(beta, X, y):
    return -0.5 * (y - X @ beta) ** 2


@pytest.fixture(scope="module")
def fit():
    return squares.fit(TABLE, X=FORMULA)


def in_pieces(table):
    return mle.stream(lambda: (table[first : first + 25] for first in (0, 25, 50)))


@pytest.mark.parametrize("form", ["long", "lists", "stacked"])
def test_margins_of_one_of_many_fits_use_its_own_rows(form):
    table = TABLE.assign(y=TABLE.y.mask(TABLE.index == 4))
    parts = [part for _, part in table.groupby("firm")]
    lists = {name: [part[name].to_numpy() for part in parts] for name in "xy"}
    data = {"long": table, "lists": lists, "stacked": {n: np.stack(lists[n]) for n in lists}}[form]
    one = squares.fit_many(data, by="firm" if form == "long" else None, X=FORMULA, missing="drop")[
        1
    ]
    beta, effects = one.params["beta"], one.margins(lambda beta, X: X @ beta)
    assert_allclose(effects.value, [beta[1] + 2 * beta[2] * parts[1].dropna().x.mean()], rtol=1e-7)


def test_survey_error_of_a_mean_from_stratified_clusters():
    design = mle.survey(strata="firm", psu="town", population="towns")
    mean = squares.fit(TABLE, X="~ 1", cov=design)
    totals = TABLE.groupby(["firm", "town"]).y.sum()
    variance = (1 - 4 / 10) * 4 * totals.groupby("firm").var().sum() / 60**2
    assert_allclose(mean.se["beta"], [np.sqrt(variance)])
    assert "12 units, 3 strata, finite population" in mean.cov_type
    assert len(mean.influence().index) == 12


def test_faulty_survey_designs_are_refused(fit):
    faults = {
        "single sampling unit": mle.survey(strata="firm", psu="firm"),
        "at least the number": mle.survey(strata="firm", population="towns"),
        "same in all": mle.survey(population=100 + np.arange(60)),
        "59 cluster labels": mle.survey(strata=np.zeros(59)),
    }
    for message, design in faults.items():
        with pytest.raises(mle.InputError, match=message):
            fit.refit(cov=design)
    with pytest.raises(mle.InputError, match="one dataset in memory"):
        squares.fit(in_pieces(TABLE), X=FORMULA, cov=mle.survey())
    with pytest.raises(mle.InputError, match="one dataset in memory"):
        squares.fit_many(TABLE, by="firm", X=FORMULA, cov=mle.survey())


def test_likelihood_ratio_tells_streams_apart_by_their_rows(fit):
    restricted = squares.fit(in_pieces(TABLE), X="~ x")
    full = squares.fit(in_pieces(TABLE[::-1]), X=FORMULA)
    assert_allclose(mle.lr_test(restricted, full).pvalue, mle.lr_test(restricted, fit).pvalue)
    other = squares.fit(in_pieces(TABLE.assign(y=TABLE.y / 2)), X=FORMULA)
    with pytest.raises(mle.InputError, match="different data"):
        mle.lr_test(restricted, other)


def test_likelihood_ratio_says_how_it_treats_a_sandwich(fit):
    restricted = fit.refit(fix={"beta[x]": 0.0})
    assert not mle.lr_test(restricted, fit).note
    assert "ignores robust errors" in str(mle.lr_test(restricted, fit.refit(cov="robust")))
    assert "Rao and Scott" in str(mle.lr_test(restricted, fit.refit(cov=mle.cluster("town"))))


def test_a_stream_numbers_impossible_rows_as_they_were_before_dropping():
    @mle.model(mu=0.0)
    def lognormal(mu, y):
        return -0.5 * (jnp.log(y) - mu) ** 2

    y = np.exp(TABLE.y.to_numpy())
    y[[3, 30]], y[[10, 55]] = np.nan, -1.0
    with pytest.raises(mle.InputError, match=r"rows 10(,| and) 55"):
        lognormal.fit(in_pieces(pd.DataFrame({"y": y})), missing="drop")


def test_a_derived_value_shaped_like_its_parameter_keeps_the_labels(fit):
    assert fit.derive(lambda beta: jnp.exp(beta)).names == fit.names
    assert fit.derive(lambda beta: beta[1:]).names == ("[0]", "[1]")
    assert fit.derive(lambda beta, X: X @ beta, TABLE[:3]).names == ("[0]", "[1]", "[2]")


def test_profiles_and_influence_print_briefly(fit):
    curve, influence = str(fit.profile("beta[x]")).splitlines(), fit.influence()
    assert len(curve) < 12
    assert curve[-2].split()[::4] == ["beta[x]", "41"]
    lines = str(influence).splitlines()
    assert len(lines) < 12
    assert lines[4].split()[0] == str(influence.distance.argmax())


def test_the_results_of_mixed_models_are_public():
    assert issubclass(mle.MixedFit, mle.Fit)
    assert mle.RandomEffect._fields == ("keys", "mode", "se")
