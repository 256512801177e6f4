"""Labels become codes or numbers by what the function does with them."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle

RNG = np.random.default_rng(0)
CODE, NOISE = RNG.integers(0, 3, 300), RNG.normal(size=300)
MEANS = [NOISE[k == CODE].mean() for k in range(3)]


@mle.model(mu=0.0, sigma=mle.positive())
def normal(mu, sigma, y):
    return norm.logpdf(y, mu, sigma)


@mle.model(beta=mle.coefficients("X"))
def squares(beta, X, y):
    return -((y - X @ beta) ** 2) / 2


def labels(*texts):
    return np.array(texts)[CODE]


@pytest.mark.parametrize("stored", [str, "category"])
@pytest.mark.parametrize(
    "margin",
    [
        lambda skill, home, away: skill[home] - skill[away],
        lambda skill, home, away: (2 * skill)[home] / 2 - jnp.take(skill, away),
        lambda skill, home, away: (jax.nn.one_hot(home, 4) - jax.nn.one_hot(away, 4)) @ skill,
    ],
)
def test_columns_that_index_one_array_share_their_codes(margin, stored):
    home, away = RNG.integers(0, 4, 300), RNG.choice([0, 2, 3], 300)  # B never plays away
    design, teams = np.eye(4)[home] - np.eye(4)[away], np.array(list("ABCD"))
    y = design @ [0, 2, -1, 1] + NOISE
    games = pd.DataFrame({"home": teams[home], "away": teams[away]}).astype(stored).assign(y=y)
    model = mle.model(skill=np.zeros(4))(
        lambda skill, home, away, y: norm.logpdf(y, margin(skill, home, away))
    )
    fit = model.fit(games, fix={"skill[0]": 0})
    assert_allclose(fit.params["skill"][1:], np.linalg.lstsq(design[:, 1:], y)[0])
    assert fit.coding["away"] == list("ABCD")


def test_columns_that_are_compared_share_their_codes():
    guess, truth = labels("b", "c", "c"), labels("a", "c", "b")
    model = mle.model(p=mle.bounded(0, 1))(
        lambda p, guess, truth: jnp.log(jnp.where(guess == truth, p, 1 - p))
    )
    assert model.fit(guess=guess, truth=truth).params["p"] == pytest.approx((CODE == 1).mean())


def test_the_axes_of_a_transition_matrix_share_their_codes():
    before, after = labels("a", "b", "c"), labels("c", "c", "b")
    model = mle.model(m=np.zeros((3, 3)))(lambda m, i, j, y: norm.logpdf(y, m[i, j]))
    with pytest.warns(mle.FitWarning, match="not identified"):
        found = model.fit(i=before, j=after, y=NOISE).params["m"]
    assert_allclose(found[[0, 1, 2], [2, 2, 1]], MEANS)


def test_shared_codes_need_one_spelling():
    model = mle.model(m=np.zeros(4))(lambda m, i, j, y: norm.logpdf(y, m[i] - m[j]))
    with pytest.raises(mle.InputError, match="Unicode form"):
        model.fit(i=labels("a", "b", "\u00e9"), j=labels("b", "a", "e\u0301"), y=NOISE)


def test_a_categorical_of_numbers_is_those_numbers_unless_it_only_indexes():
    dose = np.array([0, 5, 50])[CODE]
    table = pd.DataFrame({"dose": pd.Categorical(dose), "y": NOISE, "one": 1.0})
    line = mle.model(a=0.0, b=0.0)(lambda a, b, dose, y: norm.logpdf(y, a + b * dose))
    by_level = mle.model(m=np.zeros(3))(lambda m, dose, y: norm.logpdf(y, m[dose]))
    expected = np.polyfit(dose, NOISE, 1)[::-1]

    assert_allclose(list(line.fit(table).params.values()), expected)
    assert_allclose(squares.fit(table, X=["one", "dose"]).params["beta"], expected)
    assert_allclose((fit := by_level.fit(table)).params["m"], MEANS)
    assert_allclose(fit.derive(lambda m, dose: m[0] + dose).value, MEANS[0] + dose)
    assert_allclose(line.fit(table).derive(lambda b, dose: dose + 0 * b, table[:4]).value, dose[:4])


def test_a_stata_column_with_a_value_label_keeps_its_values(tmp_path):
    height, path = RNG.integers(150, 200, 200), tmp_path / "people.dta"
    refusals = {"height": {999: "Refused"}}
    pd.DataFrame({"height": height}).to_stata(path, write_index=False, value_labels=refusals)
    assert normal.fit(pd.read_stata(path), y="height").params["mu"] == pytest.approx(height.mean())


@pytest.mark.parametrize("stored", [object, "str", "category"])
@pytest.mark.parametrize(
    "texts",
    [
        ("172 cm", "180 cm", "99 cm"),
        ("1:23", "1:59", "2:01"),
        ("EUR 3", "EUR 20", "EUR 100"),
        ("10 mg", "5 mg", "5 mg"),
        *[("1", "2", odd) for odd in ("1,5", "12 ", ".", "1 234", "5%", "$3", "NA")],
    ],
)
def test_measurements_in_text_are_refused(texts, stored):
    with pytest.raises(mle.InputError, match="'height' look like numbers"):
        normal.fit({"height": pd.Series(labels(*texts), dtype=stored)}, y="height")


@pytest.mark.parametrize(
    "dates",
    [
        pd.Series(pd.to_datetime(CODE, unit="D").tz_localize("UTC")),
        CODE.astype("m8[s]"),
        pl.Series(CODE).cast(pl.Date),
        labels("2020-01-31", "2020-02-01", "2020-02-02"),
        pd.period_range("2020Q1", periods=3, freq="Q")[CODE],
    ],
)
def test_dates_are_labels_and_never_numbers(dates):
    table = {"day": dates, "y": NOISE}
    with pytest.raises(mle.InputError, match="dates or durations in column 'day'"):
        normal.fit(table, y="day")
    assert_allclose(squares.fit(table, X="~ 0 + C(day)").params["beta"], MEANS)
    assert_allclose(normal.fit_many(table, by="day").params["mu"], MEANS)


def test_the_summary_shows_the_coding(tmp_path):
    @mle.model(cuts=mle.ordered(2))
    def ordered(cuts, rating):
        edges = jax.nn.sigmoid(jnp.concatenate([jnp.array([-50.0]), cuts, jnp.array([50.0])]))
        return jnp.log(edges[rating + 1] - edges[rating])

    fit = ordered.fit(rating=labels("low", "medium", "<b>high"))
    fit.save(tmp_path / "fit.npz")
    for shown in fit, mle.load(tmp_path / "fit.npz"):
        assert "Codes of rating: 0 = <b>high, 1 = low, 2 = medium" in str(shown)
        assert "<b>high" not in shown._repr_html_()
    share = normal.fit(y=labels("no", "yes", "yes"))
    assert share.params["mu"] == pytest.approx((CODE > 0).mean())
    assert "Codes of y: 0 = no, 1 = yes" in str(share)


@pytest.mark.parametrize("bands", [("<18", "18-64", ">64"), ("0", "1", "3+"), ("<1", "1.5", ">2")])
def test_bands_in_a_categorical_get_dummies(bands):
    table = pd.DataFrame({"band": pd.Categorical.from_codes(CODE, bands), "y": NOISE})
    assert_allclose(squares.fit(table, X="~ 0 + band").params["beta"], MEANS)


@pytest.mark.parametrize("twin", ["e\u0301", "\u00e9\u200b", "\u00c9"])
def test_clusters_need_one_spelling(twin):
    table = pd.DataFrame({"g": labels("a", "\u00e9", twin), "y": NOISE})
    chunks = mle.stream(lambda: (own for _, own in table.groupby("g")))
    for data in table, chunks:
        with pytest.raises(mle.InputError, match="Unicode form, spaces or case"):
            normal.fit(data, cov=mle.cluster("g"))


@pytest.mark.parametrize("limit", [0.1, np.array(0.1)])
def test_float32_data_meets_a_limit_as_it_does_in_numpy(limit):
    level = np.maximum(NOISE, 0.1).astype(np.float32)
    share = mle.model(p=mle.bounded(0, 1))(
        lambda p, level, limit: jnp.log(jnp.where(level <= limit, p, 1 - p))
    )
    censored = NOISE <= 0.1
    assert share.fit(level=level, limit=limit).params["p"] == pytest.approx(censored.mean())
    fit = squares.fit({"level": level, "y": CODE}, X="~ I(level <= 0.1)")
    assert_allclose(fit.params["beta"], sm.OLS(CODE, sm.add_constant(1 * censored)).fit().params)


def test_numbered_columns_are_never_taken_for_numbers():
    table = pd.DataFrame(values := RNG.normal(size=(50, 4)))
    for keywords in {"y": 3, "X": ["0", "1"]}, {"y": "3", "X": [0, 1]}:
        with pytest.raises(mle.InputError, match="could name columns"):
            squares.fit(table, **keywords)
    expected = np.linalg.lstsq(sm.add_constant(values[:, :3]), values[:, 3])[0]
    assert_allclose(squares.fit(table, y="3", X="~ `0` + `1` + `2`").params["beta"], expected)


def test_a_column_called_intercept_is_not_confused_with_the_constant():
    table = {"Intercept": NOISE, "y": 2 * NOISE + CODE}
    with pytest.raises(mle.InputError, match="'Intercept'"):
        squares.fit(table, X="~ Intercept")
    assert squares.fit(table, X="~ 0 + Intercept").names == ("beta[Intercept]",)


def test_duplicate_names_matter_only_where_they_are_used():
    table = pd.concat([pd.DataFrame({"id": CODE, "y": NOISE}), pd.DataFrame({"id": CODE})], axis=1)
    assert normal.fit(table).params["mu"] == pytest.approx(NOISE.mean())
    with pytest.raises(mle.InputError, match="duplicate column names: 'id'"):
        normal.fit_many(table, by="id")


@pytest.mark.parametrize("formula", ["~ customer", "~ C(number)", "~ a:b"])
def test_a_formula_with_too_many_columns_is_refused_before_it_is_built(formula):
    number = np.arange(30_000)
    table = pd.DataFrame(
        {"number": number, "y": 0.0, "customer": np.char.add("u", number.astype(str))}
    )
    table = table.assign(a=pd.Categorical(number % 200), b=pd.Categorical(number // 200))
    with pytest.raises(mle.InputError, match=r"columns for 30,000 rows: '(customer|number|a)'"):
        squares.fit(table, X=formula)


@pytest.mark.parametrize(
    "table",
    [
        pl.LazyFrame({"y": ["a"]}).select(pl.col("y").cast(float)),
        pl.DataFrame({"y": [{"a": 1}, {"a": 2}]}),
        pl.DataFrame({"y": [[1.0], [1.0, 2.0]]}),
        pd.DataFrame({"y": [pd.Timestamp("2020", tz="UTC"), pd.Timestamp("2021")]}),
        pd.DataFrame({"y": [{1}, {2}]}),
        mle.stream(lambda: pd.read_csv(io.StringIO('y\n"1'), chunksize=5)),
    ],
)
def test_a_bad_table_is_an_input_error(table):
    with pytest.raises(mle.InputError):
        normal.fit(table)


def test_a_categorical_of_numbers_is_compared_as_those_numbers():
    @mle.model(p=mle.bounded(0, 1))
    def waiting(p, k):
        return jnp.log(p) + (jnp.arange(30) < k[:, None] - 1).sum(1) * jnp.log1p(-p)

    below = mle.model(p=mle.bounded(0, 1))(lambda p, k: jnp.log(jnp.where(k < 0, p, 1 - p)))
    k = np.array([2, 3, 3, 5, 9])
    assert waiting.fit(k=pd.Categorical(k)).params["p"] == pytest.approx(1 / k.mean())
    assert below.fit(k=pd.Categorical(k - 4)).params["p"] == pytest.approx(0.6)


def test_categories_that_could_be_positions_in_a_longer_array_are_refused():
    binomial = mle.model(p=mle.bounded(0, 1))(
        lambda p, k: jax.scipy.stats.binom.logpmf(jnp.arange(6), 5, p)[k]
    )
    assert binomial.fit(k=pd.Categorical([0, 2, 3, 5], range(6))).params["p"] == pytest.approx(0.5)
    with pytest.raises(mle.InputError, match="their numbers or their codes"):
        binomial.fit(k=pd.Categorical([0, 2, 3, 5]))


@pytest.mark.parametrize("is_above", [lambda y: y - 0.1 > 0, lambda y: jnp.log(y) > np.log(0.1)])
def test_float32_data_meets_a_limit_after_arithmetic(is_above):
    share = mle.model(p=mle.bounded(0, 1))(lambda p, y: jnp.log(jnp.where(is_above(y), p, 1 - p)))
    fit = share.fit(y=np.maximum(NOISE, 0.1).astype(np.float32))
    assert fit.params["p"] == pytest.approx((NOISE > 0.1).mean())
