"""A mean is refused however it is written, and what only looks like one is not."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import mlejax as mle

RNG = np.random.default_rng(0)
N = 100
Y, W = RNG.normal(1, 2, N), RNG.uniform(1, 3, N)


def fitted(combine):
    return mle.model(mu=0.0)(lambda mu, y, w: combine(norm.logpdf(y, mu), w)).fit(y=Y, w=W)


@pytest.mark.parametrize(
    "combine",
    [
        lambda terms, w: jnp.nanmean(terms),
        lambda terms, w: jnp.average(terms, weights=w),
        lambda terms, w: terms.mean(where=w > 0),
        lambda terms, w: terms / len(w),
        lambda terms, w: terms * (1 / N),
        lambda terms, w: terms / (len(w) - 1),
        lambda terms, w: w / w.sum() * terms,
        lambda terms, w: terms @ (w / w.sum()),
        lambda terms, w: jnp.where(w > 2, terms, 0).sum() / (w > 2).sum(),
        lambda terms, w: (terms / w.size, -terms / (2 * w.sum())),
    ],
)
def test_a_mean_is_refused(combine):
    with pytest.raises(mle.InputError, match="mean of the terms"):
        fitted(combine)


@pytest.mark.parametrize(
    ("combine", "information"),
    [
        (lambda terms, w: w / w.mean() * terms, N),
        (lambda terms, w: w / w.sum() * len(w) * terms, N),
        (lambda terms, w: jnp.average(terms, weights=w) * w.sum(), W.sum()),
        (lambda terms, w: w / w.sum() * 2500 * terms, 2500),
        (lambda terms, w: terms / w.var(), N / W.var()),
    ],
)
def test_weights_that_keep_their_total_are_not(combine, information):
    assert fitted(combine).se["mu"] == pytest.approx(information**-0.5)


def test_a_variance_that_equals_the_number_of_rows_is_not_a_mean():
    assert mle.model(mu=0.0)(lambda mu, y: -0.5 * (y - mu) ** 2 / 100).fit(y=Y).se[
        "mu"
    ] == pytest.approx(1)
    with pytest.raises(mle.InputError, match="mean of the terms"):
        mle.model(mu=0.0)(lambda mu, y: -0.5 * (y - mu) ** 2 / len(y)).fit(y=Y)


@pytest.mark.parametrize(
    "total", [lambda t: t.sum(-1), lambda t: t.sum(0), lambda t: t.mean(1), jnp.sum]
)
@pytest.mark.parametrize("is_column", [False, True])
def test_rows_that_meet_all_the_others_are_refused(total, is_column):
    def terms(b, x, y):
        return total(norm.logpdf(y if is_column else y[:, None], b * x))

    with pytest.raises(mle.InputError, match=r"shape \(100, 100\)"):
        mle.model(b=0.0)(terms).fit(x=W, y=Y[:, None] if is_column else Y)


def test_a_pairwise_likelihood_is_not():
    pairwise = mle.model(b=0.0)(
        lambda b, x, y: -((y[:, None] - y - b * (x[:, None] - x)) ** 2).sum(1)
    )
    assert pairwise.fit(x=W, y=Y).params["b"] == pytest.approx(np.polyfit(W, Y, 1)[0])


def test_a_yield_that_is_spread_over_the_rows_is_not_weighted():
    @mle.model(total=mle.positive(100.0), rate=mle.positive())
    def decays(total, rate, t):
        return jnp.log(total * rate) - rate * t - total / len(t)

    assert decays.fit(t=W).params["total"] == pytest.approx(N)
    with pytest.raises(mle.InputError, match=r"freq_weights.*len\(y\)"):
        decays.fit(t=W, freq_weights=np.full(N, 2))


@pytest.mark.parametrize("value", [0.0, np.zeros(N)])
def test_a_constant_function_identifies_nothing(value):
    with pytest.warns(mle.FitWarning, match="mu is not identified"):
        assert not mle.model(mu=0.0)(lambda mu, y: value).fit(y=Y).converged


def test_the_arctangent_is_right_in_wide_vectors():
    fit = mle.model(b=0.0)(lambda b, x, y: norm.logpdf(y, b * jnp.arctan(x + 0 * b))).fit(
        x=np.tile(W, 3), y=np.tile(Y, 3)
    )
    assert fit.params["b"] == pytest.approx(np.arctan(W) @ Y / (np.arctan(W) ** 2).sum())


DECAY = 0.2
ADSTOCK = jnp.frompyfunc(lambda stock, spent: DECAY * stock + spent, 2, 1)


@pytest.mark.parametrize("use", [ADSTOCK.accumulate, lambda x: ADSTOCK(x, 0 * x)])
def test_a_global_behind_a_ufunc_is_seen_to_change(use, monkeypatch):
    model = mle.model(mu=0.0)(lambda mu, y: norm.logpdf(use(jnp.ones(2))[-1] + y, mu))
    before = model.fit(y=Y).params["mu"]
    monkeypatch.setitem(globals(), "DECAY", 0.9)
    assert model.fit(y=Y).params["mu"] - before == pytest.approx(0.7)


@pytest.mark.parametrize("load", [jnp.load, lambda path: jnp.load(path)])
def test_a_file_that_the_function_loads_is_seen_to_change(load, tmp_path):
    path = str(tmp_path / "offset.npy")
    model = mle.model(mu=0.0)(lambda mu, y: norm.logpdf(y, mu + load(path)[0]))
    for offset in 0.0, 10.0:
        np.save(path, [offset])
        assert model.fit(y=Y).params["mu"] == pytest.approx(Y.mean() - offset)


@pytest.mark.parametrize(
    "combine",
    [
        lambda terms, w: terms[2:].mean(),
        lambda terms, w: terms[12:] / (len(w) - 12),
        lambda terms, w: terms.reshape(-1, 4).sum(1).mean(),
        lambda terms, w: jnp.zeros(20).at[np.arange(len(w)) % 20].add(terms).mean(),
    ],
)
def test_a_mean_over_fewer_terms_than_rows_is_refused(combine):
    with pytest.raises(mle.InputError, match="mean of the terms"):
        fitted(combine)


def test_a_matrix_of_terms_over_its_size_is_refused():
    with pytest.raises(mle.InputError, match="mean of the terms"):
        mle.model(mu=0.0)(lambda mu, y: norm.logpdf(y, mu) / y.size).fit(y=Y.reshape(25, 4))


@pytest.mark.parametrize("lost", [0, 2, 7])
def test_a_variance_from_the_data_is_not_a_mean(lost):
    def terms(mu, y):
        return -0.5 * (y - mu) ** 2 / (((y - y.mean()) ** 2).sum() / (len(y) - lost))

    assert mle.model(mu=0.0)(terms).fit(y=Y).se["mu"] == pytest.approx(Y.std(ddof=lost) / N**0.5)
