"""All that follows a fit meets the fitted rows, in their order and with their encoding."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.signal
import scipy.special
import statsmodels.api as sm
import statsmodels.formula.api as smf
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle


@mle.model(beta=mle.coefficients("X"), sigma=mle.positive())
def regression(beta, sigma, X, y):
    return norm.logpdf(y, X @ beta, sigma)


@mle.model(beta=mle.coefficients("X"))
def logit(beta, X, y):
    return y * (X @ beta) - jax.nn.softplus(X @ beta)


def probability(beta, X):
    return jax.nn.sigmoid(X @ beta)


@pytest.fixture
def firms():
    rng, firm = np.random.default_rng(0), np.repeat(range(30), 10)
    x, shock = rng.normal(size=(2, 30))[:, firm]
    return pd.DataFrame(
        {
            "firm": firm,
            "year": np.tile(range(10), 30),
            "x": x,
            "y": x + shock + rng.normal(size=300),
        }
    )


def clustered_errors(firms):
    options = {"groups": firms["firm"].to_numpy(), "use_correction": False}
    return smf.ols("y ~ x", firms).fit(cov_type="cluster", cov_kwds=options).bse * (30 / 29) ** 0.5


@pytest.fixture
def people():
    rng = np.random.default_rng(0)
    age, treated = rng.integers(20, 85, 600).astype(float), rng.integers(0, 2, 600)
    y = rng.logistic(-3 + 0.04 * age + 2 * treated + (age >= 65)) > 0
    town = rng.choice(["east", "north", "west"], 600)
    return pd.DataFrame({"age": age, "treated": treated, "town": town, "y": 1 * y})


def effect_of_age(peer):
    return (peer.predict() * (1 - peer.predict())).mean() * peer.params["age"]


@pytest.mark.parametrize("cov", [mle.cluster, lambda labels: mle.survey(psu=labels)])
def test_a_series_in_another_order_is_refused(firms, cov):
    with pytest.raises(mle.InputError, match="indexes"):
        regression.fit(firms.sort_values("year"), X="~ x", cov=cov(firms["firm"]))
    firms.loc[0, "y"] = np.nan
    with pytest.raises(mle.InputError, match="index"):
        regression.fit(firms, X="~ x", missing="drop", cov=cov(firms["firm"][:0:-1]))


@pytest.mark.parametrize("ignore_index", [False, True])
def test_a_later_sort_changes_nothing(firms, ignore_index):
    expected, fit = clustered_errors(firms), regression.fit(firms, X="~ x")
    firms.sort_values("year", inplace=True, ignore_index=ignore_index)
    assert_allclose(fit.refit(cov=mle.cluster("firm")).se["beta"], expected, rtol=1e-6)
    assert_allclose(fit.refit(X="~ x", cov=mle.cluster("firm")).se["beta"], expected, rtol=1e-6)
    with pytest.raises(mle.InputError, match="sorted or edited"):
        fit.refit(cov=mle.cluster(firms["firm"].to_numpy()))


def test_arrays_that_are_shuffled_in_place_are_refused(firms):
    table = {name: column.to_numpy(copy=True) for name, column in firms.items()}
    fit, order = regression.fit(table, X="~ x"), np.argsort(table["year"])
    for column in table.values():
        column[:] = column[order]
    with pytest.raises(mle.InputError, match="changed in place"):
        fit.refit(cov=mle.cluster("firm"))


def test_a_column_that_is_added_later_can_be_used(firms):
    expected, labels = clustered_errors(firms), firms.pop("firm")
    fit = regression.fit(firms, X="~ x")
    firms["company"] = labels
    assert_allclose(fit.refit(cov=mle.cluster("company")).se["beta"], expected, rtol=1e-6)


def test_a_lazy_frame_is_collected_once(firms):
    orders = []

    def shuffled(frame):
        orders.append(len(orders))
        return frame.sample(fraction=1, shuffle=True, seed=len(orders))

    fit = regression.fit(pl.from_pandas(firms).lazy().map_batches(shuffled), X="~ x")
    assert_allclose(
        fit.refit(cov=mle.cluster("firm")).se["beta"], clustered_errors(firms), rtol=1e-6
    )
    assert orders == [0]


def test_a_replaced_column_does_not_meet_the_old_estimates(people):
    expected = effect_of_age(smf.logit("y ~ age + treated", people).fit(disp=0))
    fit = logit.fit(people, X="~ age + treated")
    people["age"] -= 50
    assert fit.margins(probability, columns="age").value[0] == pytest.approx(expected)
    with pytest.raises(mle.InputError, match="'age' has been changed"):
        fit.refit(X="~ age")


@pytest.mark.parametrize("rows", [20_000, 600_000])
@pytest.mark.parametrize("edited", ["X", "y"])
def test_an_edit_to_a_few_cells_is_refused(rows, edited):
    x, noise = np.random.default_rng(0).normal(size=(2, rows))
    data = {"X": sm.add_constant(x), "y": x + noise}
    fit = regression.fit(**data)
    assert fit.refit(cov="robust").converged
    data[edited][[17, 5003, 11111]] = 99
    with pytest.raises(mle.InputError, match="changed in place"):
        fit.refit(cov="robust")


def test_fits_to_a_reused_buffer_are_not_compared(firms):
    y = firms["y"].to_numpy(copy=True)
    small = regression.fit(X=np.ones((300, 1)), y=y)
    y *= 0.5
    with pytest.raises(mle.InputError, match="not on the same observations"):
        mle.lr_test(small, regression.fit(X=sm.add_constant(firms[["x"]]), y=y))


@pytest.mark.parametrize(
    "term",
    [
        "I(age - age.mean())",
        "I((age - np.median(age)) / np.std(age))",
        "I(age - age.iloc[0])",
        "scale(age)",
    ],
)
def test_what_a_formula_learnt_holds_for_new_rows(people, term):
    peer, old = smf.logit("y ~ age + treated", people).fit(disp=0), people[people["age"] > 75][:3]
    fit = logit.fit(people, X=f"~ {term} + treated")
    assert fit.names[1] == f"beta[{term}]"
    assert_allclose(fit.derive(probability, old).value, peer.predict(old), rtol=1e-6)
    assert fit.margins(probability, columns="age").value[0] == pytest.approx(effect_of_age(peer))


@pytest.mark.parametrize("term", ["age.rank()", "age.groupby(treated).transform('mean')"])
def test_a_formula_that_cannot_be_held_is_refused_for_new_rows(people, term):
    fit = logit.fit(people, X=f"~ I({term})")
    with pytest.raises(mle.InputError, match="depend on the others"):
        fit.derive(probability, people[:3])


@pytest.mark.parametrize("lag", ["lag(y)", "I(y.shift(1).fillna(0))", "I(y.cumsum())"])
def test_a_lag_does_not_reach_across_groups(firms, lag):
    with pytest.raises(mle.InputError, match="order of the rows"):
        regression.fit_many(firms, by="firm", X=f"~ {lag}")
    with pytest.raises(mle.InputError, match="order of the rows"):
        regression.fit(firms, unit="firm", X=f"~ {lag}")


@pytest.mark.parametrize("step", ["I(age >= 65)", "I(age > 40)", "I(np.floor(age / 10))"])
def test_the_effect_beside_a_step_is_the_slope(people, step):
    peer = smf.logit(f"y ~ age + {step}", people).fit(disp=0)
    found = logit.fit(people, X=f"~ age + {step}").margins(probability)
    assert found.value[0] == pytest.approx(effect_of_age(peer))


def test_a_column_that_enters_only_by_a_step_has_no_slope(people):
    with pytest.warns(mle.FitWarning, match="no slope in 'age'"):
        assert np.isnan(logit.fit(people, X="~ I(age >= 65)").margins(probability).value).all()


def test_new_rows_keep_the_dummies_and_levels_of_the_fit(people):
    peer = smf.logit("y ~ treated + town", people).fit(disp=0)
    some = people[(people["treated"] == 1) & (people["town"] == "west")]
    found = logit.fit(people, X="~ treated + town").margins(probability, some)
    here, east, north = (
        peer.predict(some.assign(town=t)).mean() for t in ("west", "east", "north")
    )
    assert_allclose(
        found.value,
        [here - peer.predict(some.assign(treated=0)).mean(), north - east, here - east],
        rtol=1e-6,
    )


def test_the_columns_of_a_new_frame_are_matched_by_name(people):
    X = people[["age", "treated"]].assign(one=1.0)
    fit, expected = (
        logit.fit(X=X, y=people["y"]),
        sm.Logit(people["y"], X).fit(disp=0).predict()[:3],
    )
    assert_allclose(
        fit.derive(probability, X=X[:3][["one", "age", "treated"]]).value, expected, rtol=1e-6
    )
    with pytest.raises(mle.InputError, match="Give the same columns"):
        fit.derive(probability, X=X[:3][["treated", "age"]].assign(constant=1.0))


def shares(beta, X):
    return jax.nn.softmax(X @ beta)


@pytest.mark.parametrize("sizes", [[3], [2, 3, 4]])
def test_predictions_and_effects_are_taken_within_units(sizes):
    rng = np.random.default_rng(0)
    trip = rng.permutation(np.repeat(range(150), np.resize(sizes, 150)))
    table = pd.DataFrame(
        {"trip": trip, "price": rng.uniform(0, 2, len(trip)), "bus": rng.integers(0, 2, len(trip))}
    )
    utility = table["bus"] - table["price"] + rng.gumbel(size=len(trip))
    table["chosen"] = utility == utility.groupby(trip).transform("max")
    choice = mle.model(beta=mle.coefficients("X"))(
        lambda beta, X, chosen: chosen @ jax.nn.log_softmax(X @ beta)
    )
    fit = choice.fit(table, X="~ 0 + price + bus", unit="trip")
    b = fit.params["beta"]
    odds = np.exp(table[["price", "bus"]] @ b)
    others = odds.groupby(trip).transform("sum") - odds
    p, on_foot = odds / (odds + others), np.log(odds / others) - b[1] * table["bus"]
    by_bus = scipy.special.expit(on_foot + b[1]) - scipy.special.expit(on_foot)

    assert_allclose(fit.derive(shares).value, p)
    assert_allclose(fit.derive(shares, table[trip < 2]).value, p[trip < 2])
    assert_allclose(fit.derive(lambda beta, X: shares(beta, X).max()).value, p.groupby(trip).max())
    assert_allclose(
        fit.margins(shares).value, [(b[0] * p * (1 - p)).mean(), by_bus.mean()], rtol=1e-6
    )
    X = table[["price", "bus"]].to_numpy()
    assert_allclose(fit.derive(shares, X=X).value, p)
    assert_allclose(fit.derive(shares, X=X[trip == 0]).value, p[trip == 0])
    with pytest.raises(mle.InputError, match="which rows form one"):
        fit.derive(shares, X=X[trip < 5])
    with pytest.raises(mle.InputError, match="which rows form one"):
        fit.derive(shares, table.drop(columns="trip"))


def test_dropping_makes_no_false_neighbours_within_a_unit():
    series = mle.model(rho=0.0)(lambda rho, y: norm.logpdf(y[1:], rho * y[:-1]))
    spread = mle.model(s=mle.positive())(lambda s, y: norm.logpdf(y, y.mean(), s))
    y = scipy.signal.lfilter([1], [1, 0.7], np.random.default_rng(0).normal(size=(20, 6)))

    def fit(model, gap):
        table = {
            "person": np.repeat(range(20), 6),
            "y": np.where(np.arange(6) == gap, np.nan, y).ravel(),
        }
        return model.fit(table, unit="person", missing="drop")

    with pytest.raises(mle.InputError, match="would make neighbours"):
        fit(series, 3)
    expected = (y[:, 2:] * y[:, 1:-1]).sum() / (y[:, 1:-1] ** 2).sum()
    assert fit(series, 0).params["rho"] == pytest.approx(expected)
    assert fit(spread, 3).params["s"] == pytest.approx(np.delete(y, 3, 1).var(1).mean() ** 0.5)


def test_one_fit_of_a_batch_has_its_own_rows_and_fixes(firms):
    firms["half"], firms["z"] = firms["year"] // 5, jnp.sin(firms["y"].to_numpy())
    one = regression.fit_many(firms, by="half", X="~ x + z", fix={"beta[z]": np.array([1.0, 2.0])})[
        1
    ]
    alone = regression.fit(firms[firms["half"] == 1], X="~ x + z", fix={"beta[z]": 2.0})
    for changes in (
        {"cov": mle.cluster("firm")},
        {"fix": {"sigma": 1.0}},
        {"fix": {"beta[z]": None}},
    ):
        assert_allclose(
            one.refit(**changes).to_frame(), alone.refit(**changes).to_frame(), rtol=1e-4
        )


def test_an_array_beside_sorted_lists_is_refused(firms):
    table = {"x": firms["x"].tolist(), "y": firms["y"].tolist(), "firm": np.array(firms["firm"])}
    fit, order = regression.fit(table, X="~ x"), np.argsort(table["x"])
    for column in table.values():
        column[:] = np.array(column)[order]
    with pytest.raises(mle.InputError, match="may have moved"):
        fit.refit(cov=mle.cluster("firm"))


def test_an_edit_to_a_large_column_beside_a_formula_is_refused():
    table = dict(zip("xy", np.random.default_rng(0).normal(size=(2, 600_000)), strict=True))
    fit = regression.fit(table, X="~ x")
    table["y"][1001] = 999
    with pytest.raises(mle.InputError, match="changed in place"):
        fit.refit(cov="robust")


def test_codes_that_a_formula_makes_afresh_are_refused_for_new_rows(firms):
    fit = regression.fit(firms, X="~ I((year // 4).astype('category').cat.codes)")
    with pytest.raises(mle.InputError, match="depend on the others"):
        fit.derive(lambda beta, X: X @ beta, firms[firms["year"] > 4])


def test_a_number_that_is_cut_into_levels_keeps_its_slope(firms):
    fit = regression.fit(firms, X="~ x + C(x > 0)")
    effects = fit.margins(lambda beta, X: X @ beta).value
    assert_allclose(effects, [fit.to_frame().loc["beta[x]", "estimate"]], rtol=1e-6)


@pytest.mark.parametrize("sizes", [[6], [3, 5, 6, 9]])
def test_a_simulator_that_changes_nothing_gives_the_fit_of_the_units(sizes):
    @mle.model(a=0.0, b=0.0)
    def series(a, b, x, y, mask):
        return jnp.where(mask[1:], norm.logpdf(y[1:], a * y[:-1] + b * x[1:]), 0.0)

    person = np.repeat(range(20), np.resize(sizes, 20))
    x, y = np.random.default_rng(0).normal(size=(2, len(person)))
    fit = series.fit(x=x, y=y + x, unit=person)
    draws = fit.bootstrap(2, simulate=lambda y: {"y": y}).params
    assert_allclose([draws["a"][0], draws["b"][1]], [fit.params["a"], fit.params["b"]], atol=1e-6)
