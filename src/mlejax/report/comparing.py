"""Several fits against each other: tests between two, and a table of any number."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlejax.data.records import WeightKind
from mlejax.errors import InputError
from mlejax.fitting.estimates import Errors
from mlejax.infer.comparisons import (
    VuongTest,
    difference_in_rows,
    likelihood_ratio,
    require_comparable,
    vuong,
)
from mlejax.infer.hypotheses import ChiSquaredTest
from mlejax.infer.nesting import require_nested
from mlejax.report.fit import Fit, MixedFit
from mlejax.report.frames import Frame, frame
from mlejax.report.results import Results
from mlejax.report.summary import Shown, Summary, number

_STATISTICS = {"nobs": "Observations", "nparams": "Parameters", "loglik": "Log-likelihood"}
_STATISTICS |= {"aic": "AIC", "bic": "BIC", "weight": "Akaike weight"}
_STYLES = (",.0f", ",.0f", ".3f", ".3f", ".3f", ".3f")


def lr_test(restricted: Results, full: Results, *, boundary: bool | None = None) -> ChiSquaredTest:
    """The likelihood-ratio test of a `restricted` fit against the `full` one that contains it.

    Both must be maxima on the same observations. Two `Fits` are tested dataset by dataset.
    If one parameter is fixed at an end of its range, the p-value is from the equal mixture of
    chi-squared laws with df and df - 1. Where the restricted model is written separately, as
    a Poisson model is beside a negative binomial one, say so with ``boundary=True``.
    With clusters, strata or lags in `cov`, the statistic is divided by its design effect.
    """
    are_results = isinstance(restricted, Results) and isinstance(full, Results)
    if not are_results or restricted.is_single != full.is_single:
        raise InputError("`lr_test` takes two results of `fit`, or two of `fit_many`.")
    if not np.array_equal(getattr(restricted, "keys", ()), getattr(full, "keys", ())):
        raise InputError("The two batches have different datasets: compare their `keys`.")
    _require_comparable(restricted, full)
    if restricted.estimates.free_count < full.estimates.free_count:
        _require_nested(restricted, full)
    return likelihood_ratio(restricted.estimates, full.estimates, boundary, full.is_single)


def _require_nested(restricted: Results, full: Results) -> None:
    """As far as can be known: two different functions may be nested in any way."""
    first, second = restricted.task, full.task
    if first is None or second is None:
        if restricted.title == full.title:
            require_nested(restricted.estimates, full.estimates, None)
    elif first.spec.function is second.spec.function:
        has_data = first.watch.is_intact() and second.watch.is_intact()
        require_nested(restricted.estimates, full.estimates, (first, second) if has_data else None)


def _integrated(fit: Results) -> tuple[str, ...]:
    return fit.reml if isinstance(fit, MixedFit) else ()


def _require_comparable(first: Results, second: Results) -> None:
    require_comparable((first.estimates, second.estimates), (first.digest, second.digest))
    if _integrated(first) != _integrated(second):
        raise InputError(
            "REML likelihoods can be compared only between REML fits with the same design for "
            "the parameters that are integrated out. Fit both models without `reml`."
        )


def vuong_test(first: Fit, second: Fit, *, correction: str | None = None) -> VuongTest:
    """Vuong's test that two non-nested models are equally close to the truth.

    `correction` is None, or "aic" or "bic" to charge for parameters as that criterion does.
    The rows must be in the same order, and the fits' clusters, strata or lags are allowed for.
    The test is not valid for nested models, which include a count model and its zero-inflated form.
    """
    if not isinstance(first, Fit) or not isinstance(second, Fit):
        raise InputError("`vuong_test` takes two results of `fit`.")
    _require_comparable(first, second)
    charges = {None: 0.0, "aic": 1.0, "bic": np.log(first.nobs) / 2}
    if correction not in charges:
        raise InputError(f'`correction` must be None, "aic" or "bic", not {correction!r}.')
    fits = [(fit.unchanged_task("`vuong_test`"), fit.estimates) for fit in (first, second)]
    return vuong(fits, charges[correction] * (first.nparams - second.nparams))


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

    def to_frame(self, backend: str = "pandas") -> Frame:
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


def compare(*fits: Fit, names: Sequence[str] | None = None, **named: Fit) -> Comparison:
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
        rows, brief = [labels[name] for name in fit.names], fit.estimates.brief
        estimates[rows, j], errors[rows, j] = brief.values[0], brief.errors[0]
    members = list(_STATISTICS)[:-1]
    statistics = {key: np.array([getattr(fit, key) for fit in fits], float) for key in members}
    obstacle = _why_no_weights(fits)
    relative = np.exp((min(statistics["aic"]) - statistics["aic"]) / 2)
    statistics["weight"] = relative / (np.nan if obstacle else relative.sum())
    notes = [f"The criteria cannot be compared: {obstacle}."] * bool(obstacle)
    for model, fit in zip(models, fits, strict=True):
        if kinds := ", ".join(dict.fromkeys(p.kind.replace("_", " ") for p in fit.problems)):
            notes.append(f"Model {model} has problems: {kinds}.")
        if fit.estimates.errors_kind != Errors.OBSERVED:
            notes.append(f"Errors of model {model}: {fit.cov_type}.")
    return Comparison(tuple(models), tuple(labels), estimates, errors, statistics, tuple(notes))


def _why_no_weights(fits: tuple[Fit, ...]) -> str:
    first = fits[0]
    for fit in fits:
        samples = first.digest, fit.digest
        faults = {
            "a fit has sampling weights": samples[1].weight_kind == WeightKind.SAMPLING,
            "a fit is penalised": fit.estimates.penalty is not None,
            "a fit did not reach a maximum": not fit.estimates.is_maximum[0],
            "REML fits have different designs": _integrated(first) != _integrated(fit),
        }
        if rows := difference_in_rows((first.estimates, fit.estimates), samples):
            return f"the fits are not on the same observations ({rows})"
        if any(faults.values()):
            return next(fault for fault, holds in faults.items() if holds)
    return ""
