"""Several fits against each other: tests between two, and a table of any number."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlejax.errors import InputError
from mlejax.infer.covariance import is_sandwich
from mlejax.infer.hypotheses import (
    NO_MAXIMUM,
    ChiSquaredTest,
    VuongTest,
    difference_in_rows,
    likelihood_ratio,
    require_comparable,
    vuong,
)
from mlejax.report.fit import Fit
from mlejax.report.frames import frame
from mlejax.report.results import Results
from mlejax.report.summary import Shown, Summary, number

_STATISTICS = {"nobs": "Observations", "nparams": "Parameters", "loglik": "Log-likelihood"}
_STATISTICS |= {"aic": "AIC", "bic": "BIC", "weight": "Akaike weight"}
_STYLES = (",.0f", ",.0f", ".3f", ".3f", ".3f", ".3f")
_IGNORES_COV = (
    "the likelihood ratio ignores robust or clustered errors; `wald_test` and `score_test` use them"
)


def lr_test(restricted: Results, full: Results, *, boundary: bool | None = None) -> ChiSquaredTest:
    """The likelihood-ratio test of a `restricted` fit against the `full` one that contains it.

    Both must be maxima on the same observations. Two `Fits` are tested dataset by dataset.
    If one parameter is fixed at an end of its range, the p-value is from the equal mixture of
    chi-squared laws with df and df - 1. Where the restricted model is written separately, as
    a Poisson model is beside a negative binomial one, say so with ``boundary=True``.
    """
    if (
        not isinstance(restricted, Results)
        or not isinstance(full, Results)
        or restricted._is_single != full._is_single
    ):
        raise InputError("`lr_test` takes two results of `fit`, or two of `fit_many`.")
    if not np.array_equal(getattr(restricted, "keys", ()), getattr(full, "keys", ())):
        raise InputError("The two batches have different datasets: compare their `keys`.")
    fits = restricted._estimates, full._estimates
    require_comparable(fits, (restricted._sample.digest, full._sample.digest))
    _require_same_reml(restricted, full)
    test = likelihood_ratio(*fits, boundary, full._is_single)
    if is_sandwich(restricted.cov_type) or is_sandwich(full.cov_type):
        return replace(test, note="; ".join(filter(None, (test.note, _IGNORES_COV))))
    return test


def _require_same_reml(first: Results, second: Results) -> None:
    if first._reml_design != second._reml_design:
        raise InputError(
            "REML likelihoods can be compared only between REML fits with the same design for "
            "the parameters that are integrated out. Fit both models without `reml`."
        )


def vuong_test(first: Fit, second: Fit, *, correction: str | None = None) -> VuongTest:
    """Vuong's test that two non-nested models are equally close to the truth.

    `correction` is None, or "aic" or "bic" to charge for parameters as that criterion does.
    The rows must be independent and in the same order. The test is not valid for nested
    models, which include a count model and its zero-inflated form.
    """
    if not isinstance(first, Fit) or not isinstance(second, Fit):
        raise InputError("`vuong_test` takes two results of `fit`.")
    require_comparable(
        (first._estimates, second._estimates), (first._sample.digest, second._sample.digest)
    )
    _require_same_reml(first, second)
    charges = {None: 0.0, "aic": 1.0, "bic": np.log(first.nobs) / 2}
    if correction not in charges:
        raise InputError(f'`correction` must be None, "aic" or "bic", not {correction!r}.')
    terms = []
    for fit in first, second:
        if not fit._estimates.is_maximum[0]:
            raise InputError(NO_MAXIMUM)
        source, x = fit._origin("`vuong_test`"), fit._estimates.details()[0].point.x[0]
        source.require_rows("`vuong_test`")
        if source.is_streamed and source.rows.weight_kind:
            raise InputError("With weights, `vuong_test` needs the data in memory.")
        terms.append(np.concatenate(list(source.problems.objective.term_blocks(x))))
    if len(terms[0]) != len(terms[1]):
        raise InputError(f"One fit has {len(terms[0]):,} terms and the other {len(terms[1]):,}.")
    weights = np.ones(len(terms[0])) if source.dataset.weights is None else source.dataset.weights
    return vuong(
        terms[0] - terms[1], weights, charges[correction] * (first.nparams - second.nparams)
    )


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Shown):
    """Fits side by side. `estimates` and `errors` are (labels, models), NaN where one lacks it."""

    models: tuple[str, ...]
    names: tuple[str, ...]
    estimates: np.ndarray
    errors: np.ndarray
    statistics: dict[str, np.ndarray]  # nobs, nparams, loglik, aic, bic and weight, by model
    notes: tuple[str, ...]

    @property
    def weights(self) -> np.ndarray:
        """The Akaike weights; NaN if the likelihoods cannot be compared."""
        return self.statistics["weight"]

    def to_frame(self, backend: str = "pandas") -> Any:
        """A column for each model; a row for each estimate, error (``se_``...) and statistic."""
        labels = [label for name in self.names for label in (name, f"se_{name}")]
        pairs = np.stack([self.estimates, self.errors], axis=1).reshape(len(labels), -1)
        table = np.concatenate([pairs, list(self.statistics.values())])
        columns = dict(zip(self.models, table.T, strict=True))
        return frame({"(term)": [*labels, *self.statistics], **columns}, backend, index="(term)")

    def summary(self) -> Summary:
        rows = []
        for name, values, errors in zip(self.names, self.estimates, self.errors, strict=True):
            rows.append([name, *("" if np.isnan(v) else number(v, ".5g") for v in values)])
            rows.append(["", *map(_in_brackets, values, errors)])
        for (key, title), style in zip(_STATISTICS.items(), _STYLES, strict=True):
            rows.append([title, *(number(value, style) for value in self.statistics[key])])
        title = "Estimates, with standard errors in parentheses"
        return Summary(self.notes, title, [], ["", *self.models], rows, len(_STATISTICS))

    def to_text(self) -> str:
        return repr(self)

    def to_html(self) -> str:
        return self._repr_html_()

    def to_latex(self) -> str:
        """A ``tabular`` that needs no package. The notes follow it as a paragraph."""
        return self.summary().to_latex()


def _in_brackets(value: float, error: float) -> str:
    return "" if np.isnan(value) else f"({number(error, '.5g') if error else 'fixed'})"


def compare(*fits: Fit, names: Any = None, **named: Fit) -> Comparison:
    """Fits side by side, with errors, n, log-likelihood, AIC, BIC and Akaike weights.

    Name the columns with `names` or by passing the fits as keywords. The weights are left
    out, with a note, if the fits are not maxima of comparable likelihoods on the same rows.
    """
    models = [f"({i + 1})" for i in range(len(fits))] if names is None else list(map(str, names))
    models, fits = [*models, *named], (*fits, *named.values())
    if not fits or not all(isinstance(fit, Fit) for fit in fits):
        raise InputError("`compare` takes results of `fit`: mle.compare(first, second).")
    if not len(set(models)) == len(models) == len(fits):
        raise InputError(f"`names` needs a different name for each of the {len(fits)} fits.")
    labels = {name: i for i, name in enumerate(dict.fromkeys(n for f in fits for n in f.names))}
    estimates, errors = np.full((2, len(labels), len(fits)), np.nan)
    for j, fit in enumerate(fits):
        rows, brief = [labels[name] for name in fit.names], fit._estimates.brief
        estimates[rows, j], errors[rows, j] = brief.values[0], brief.errors[0]
    statistics = {
        key: np.array([getattr(fit, key) for fit in fits], float) for key in list(_STATISTICS)[:-1]
    }
    obstacle, relative = (
        _why_no_weights(fits),
        np.exp((min(statistics["aic"]) - statistics["aic"]) / 2),
    )
    statistics["weight"] = relative / (np.nan if obstacle else relative.sum())
    notes = [f"The criteria cannot be compared: {obstacle}."] * bool(obstacle)
    for model, fit in zip(models, fits, strict=True):
        if kinds := ", ".join(dict.fromkeys(p.kind.replace("_", " ") for p in fit.problems)):
            notes.append(f"Model {model} has problems: {kinds}.")
        if fit.cov_type != "observed information":
            notes.append(f"Errors of model {model}: {fit.cov_type}.")
    return Comparison(tuple(models), tuple(labels), estimates, errors, statistics, tuple(notes))


def _why_no_weights(fits: tuple[Fit, ...]) -> str:
    first = fits[0]
    for fit in fits:
        samples = first._sample.digest, fit._sample.digest
        faults = {
            "a fit has sampling weights": fit._sample.weight_kind == "sampling",
            "a fit is penalised": fit._estimates.penalty is not None,
            "a fit did not reach a maximum": not fit._estimates.is_maximum[0],
            "REML fits have different designs": first._reml_design != fit._reml_design,
        }
        if rows := difference_in_rows((first._estimates, fit._estimates), samples):
            return f"the fits are not on the same observations ({rows})"
        if any(faults.values()):
            return next(fault for fault, holds in faults.items() if holds)
    return ""
