"""Each fault and each kind of data meets the same answer by every route to a fit.

The model is a normal mean of `y - terms(...)` with a variance of 1, in balanced groups. Its
estimate is then the plain mean by every route, the mixed model's included.
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax.scipy.stats import norm

import mlejax as mle

ROWS, GROUP_ROWS = 120, 4
RNG = np.random.default_rng(0)
GROUP = np.repeat(np.arange(ROWS // GROUP_ROWS), GROUP_ROWS)
CODE = RNG.integers(0, 3, ROWS)
X = RNG.normal(size=ROWS)
Y = 5 + RNG.normal(size=ROWS) + 2 * RNG.normal(size=GROUP[-1] + 1)[GROUP]
BONUS = np.array([0.5, 1.0, 2.0])
IN_FIRST_GROUP = GROUP == 0


def models(terms):
    """`terms(mean, x, y)` as a plain model, and as one with a random intercept."""
    plain = mle.model(mu=-1.0)(lambda mu, x, y: terms(mu, x, y))
    mixed = mle.model(mu=-1.0, u=mle.random("group"))(lambda mu, u, x, y: terms(mu + 2 * u, x, y))
    return plain, mixed


def by_fit(plain, mixed, table, options):
    return plain.fit(table, **options).params["mu"]


def by_batch(copies):
    def route(plain, mixed, table, options):
        frame = table if isinstance(table, pd.DataFrame) else pd.DataFrame(table)
        long = pd.concat([frame.assign(copy=i) for i in range(copies)], ignore_index=True)
        fits = plain.fit_many(long, by="copy", **options)
        if fits.status[-1] == "bad_data":
            raise mle.InputError(fits[copies - 1].problems[0].message)
        return fits.params["mu"][-1]

    return route


def by_stream(plain, mixed, table, options):
    frame = table if isinstance(table, pd.DataFrame) else pd.DataFrame(table)
    chunks = mle.stream(lambda: (frame.iloc[i : i + 50] for i in range(0, ROWS, 50)))
    return plain.fit(chunks, independent_rows=True, **options).params["mu"]


def by_estimate(plain, mixed, table, options):
    return plain.estimate(table, **options)["mu"]


def by_mixed_model(plain, mixed, table, options):
    return mixed.fit(table, independent_rows=True, **options).params["mu"]


# More than 64 datasets go to the compiled solver, and fewer to the one on the host.
ROUTES = {
    "fit": by_fit,
    "few": by_batch(2),
    "many": by_batch(70),
    "stream": by_stream,
    "estimate": by_estimate,
    "mixed": by_mixed_model,
}
everywhere = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def table_with(**columns):
    return pd.DataFrame({"group": GROUP, "x": X, "y": Y} | columns)


SHIFTED = models(lambda mean, x, y: norm.logpdf(y, mean + x))
LOOKUP = models(lambda mean, x, y: norm.logpdf(y, mean + jnp.asarray(BONUS)[x]))
POLYNOMIAL = models(lambda mean, x, y: norm.logpdf(y, mean + jnp.polyval(jnp.arange(3.0), x)))
CENTRED = models(lambda mean, x, y: norm.logpdf(y, mean + x - x.mean()))
ABOVE = models(lambda mean, x, y: norm.logpdf(y, mean + (x > 0.1)))
IN_A_BRANCH = models(
    lambda mean, x, y: norm.logpdf(y, mean + jnp.where(mean > 0, jnp.asarray(BONUS)[x], 0.0))
)
DOSES = np.array([0, 5, 50])
NARROW = np.maximum(X, 0.1).astype(np.float32)
GAPPY = np.where(IN_FIRST_GROUP, np.nan, X)
# Each is a model, its table, options, and the values whose mean is the estimate.
KINDS = {
    "floats": (SHIFTED, table_with(), {}, Y - X),
    "narrow integers": (SHIFTED, table_with(x=CODE.astype("i1")), {}, Y - CODE),
    "nullable integers": (SHIFTED, table_with(x=pd.array(CODE, "Int64")), {}, Y - CODE),
    "booleans": (SHIFTED, table_with(x=CODE > 0), {}, Y - (CODE > 0)),
    "float32 at a limit": (ABOVE, table_with(x=NARROW), {}, Y - (X > 0.1)),
    "text as an index": (LOOKUP, table_with(x=np.array(list("abc"))[CODE]), {}, Y - BONUS[CODE]),
    "digits as an index": (
        LOOKUP,
        table_with(x=np.array(["2", "10", "11"])[CODE]),
        {},
        Y - BONUS[CODE],
    ),
    "categories as an index": (
        LOOKUP,
        table_with(x=pd.Categorical.from_codes(CODE, ["low", "mid", "high"])),
        {},
        Y - BONUS[CODE],
    ),
    "numbers as an index": (LOOKUP, table_with(x=pd.Categorical(DOSES[CODE])), {}, Y - BONUS[CODE]),
    "numbers as numbers": (SHIFTED, table_with(x=pd.Categorical(DOSES[CODE])), {}, Y - DOSES[CODE]),
    "dropped rows": (SHIFTED, table_with(x=GAPPY), {"missing": "drop"}, (Y - X)[~IN_FIRST_GROUP]),
    "dropped rows without a proof": (
        POLYNOMIAL,
        table_with(x=GAPPY),
        {"missing": "drop"},
        (Y - X - 2)[~IN_FIRST_GROUP],
    ),
    "frequency weights": (
        SHIFTED,
        table_with(w=np.tile([1, 3, 0, 2], ROWS // GROUP_ROWS)),
        {"freq_weights": "w"},
        np.repeat(Y - X, np.tile([1, 3, 0, 2], ROWS // GROUP_ROWS)),
    ),
    "sampling weights": (
        SHIFTED,
        table_with(w=0.5 + GROUP % 2),
        {"sampling_weights": "w"},
        np.repeat(Y - X, 1 + 2 * (GROUP % 2)),
    ),
}


@everywhere
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_data_gives_the_mean(kind, route):
    both, table, options, values = KINDS[kind]
    assert route(*both, table, options) == pytest.approx(values.mean(), abs=1e-5)


@pytest.mark.parametrize("library", [dict, pl.DataFrame, pl.LazyFrame, pa.table])
@pytest.mark.parametrize("route", [by_fit, by_estimate, by_mixed_model])
def test_each_library_gives_the_mean(library, route):
    table = library({"group": GROUP, "x": X, "y": Y})
    assert route(*SHIFTED, table, {}) == pytest.approx((Y - X).mean(), abs=1e-5)


def with_text(*labels):
    return table_with(x=np.array(labels)[CODE])


COUNTS = {"freq_weights": "w"}
REFUSALS = {
    "missing value": (SHIFTED, table_with(x=GAPPY), {}, "'x' has 4 missing"),
    "infinite value": (SHIFTED, table_with(x=np.where(GROUP == 1, np.inf, X)), {}, "4 infinite"),
    "absent column": (SHIFTED, table_with().drop(columns="x"), {}, "no column 'x'"),
    "negative weight": (SHIFTED, table_with(w=1 - 2 * IN_FIRST_GROUP), COUNTS, "negative"),
    "fractional count": (SHIFTED, table_with(w=0.5), COUNTS, "not whole numbers"),
    "counts on mixed rows": (CENTRED, table_with(w=1 + CODE), COUNTS, "independent"),
    "dropping mixed rows": (CENTRED, table_with(x=GAPPY), {"missing": "drop"}, "independent"),
    "counts beside len(y)": (
        models(lambda mean, x, y: norm.logpdf(y, mean + x) - mean / len(y)),
        table_with(w=1 + CODE),
        COUNTS,
        "their number|independent",
    ),
    "a mean": (
        models(lambda mean, x, y: norm.logpdf(y, mean + x) / len(y)),
        table_with(),
        {},
        "mean of the terms",
    ),
    "rows crossed": (
        models(lambda mean, x, y: norm.logpdf(y[:, None], mean + x).sum(1)),
        table_with(),
        {},
        "terms have shape",
    ),
    "stray index": (LOOKUP, table_with(x=CODE + 1), {}, "index is out of range"),
    "stray index in a branch": (IN_A_BRANCH, table_with(x=CODE + 1), {}, "index is out of range"),
    "text with a unit": (SHIFTED, with_text("5 mg", "10 mg", "20 mg"), {}, "'x' look like numbers"),
    "decimal commas": (SHIFTED, with_text("1,5", "2", "3"), {}, "'x' look like numbers"),
    "a gap among codes": (LOOKUP, with_text("0", "1", "NA"), {}, "'x' look like numbers"),
    "dates": (SHIFTED, table_with(x=pd.to_datetime(CODE, unit="D")), {}, "dates or durations"),
    "two cases": (LOOKUP, with_text("a", "b", "B"), {}, "spaces or case"),
    "two Unicode forms": (LOOKUP, with_text("a", "\u00e9", "e\u0301"), {}, "Unicode form"),
    "unknown label": (SHIFTED, table_with(), {"fix": {"nu": 1.0}}, "not a parameter"),
}


@everywhere
@pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
@pytest.mark.parametrize("fault", REFUSALS)
def test_each_fault_is_refused_for_the_same_reason(fault, route):
    both, table, options, message = REFUSALS[fault]
    if route is by_estimate and fault.startswith("stray index"):  # which it finds as it runs
        assert np.isnan(route(*both, table, options))
        return
    with pytest.raises(mle.InputError, match=message):
        route(*both, table, options)


@everywhere
def test_a_parameter_that_is_fixed_comes_back(route):
    assert route(*SHIFTED, table_with(), {"fix": {"mu": 0.25}}) == 0.25


@pytest.mark.parametrize("route", [ROUTES[name] for name in ("fit", "few", "many", "stream")])
def test_a_penalty_counts_once_without_a_proof(route):
    found = route(*POLYNOMIAL, table_with(), {"penalty": lambda mu: -10 * mu**2 / 2})
    assert found == pytest.approx((Y - X - 2).sum() / (ROWS + 10), abs=1e-5)
