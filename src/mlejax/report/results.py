"""What `Fit` and `Fits` have in common: the estimates, by name."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from mlejax.data.digest import Digest, Sample
from mlejax.errors import FitWarning, InputError
from mlejax.fitting.cov_options import Cluster
from mlejax.fitting.estimates import Estimates, normal_quantile
from mlejax.infer.covariance import checked_kind, covariance
from mlejax.infer.hypotheses import ChiSquaredTest, score, wald
from mlejax.infer.source import Origin
from mlejax.report.derived import Derived, derived
from mlejax.report.labels import Names, elements, picked
from mlejax.report.profiling import parameter_limits
from mlejax.report.saving import Savable
from mlejax.report.summary import Shown, wald_columns


@dataclass(frozen=True)
class Path:
    """How the likelihood was evaluated, and why no faster way was open."""

    name: str
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.name}, because {self.reason}" if self.reason else self.name


@dataclass(frozen=True, eq=False, repr=False)
class Results(Shown, Savable):
    title: str
    path: Path
    cov_type: str
    _estimates: Estimates
    _sample: Sample | Digest
    _is_single: ClassVar[bool]

    def _own(self, batch: Any) -> Any:
        """`batch` as users get it: read-only, and for a single fit without the batch axis."""
        if batch is None:
            return None
        view = batch[0] if self._is_single else batch.view()
        if isinstance(view, np.ndarray):
            view.flags.writeable = False
        return view

    @property
    def names(self) -> tuple[str, ...]:
        """The flat labels, in the order of `cov`, `information` and `gradient`."""
        return self._estimates.layout.names

    @property
    def params(self) -> dict[str, Any]:
        """The estimates, by parameter name and shaped like the declarations."""
        return self._estimates.layout.nested(self._own(self._estimates.brief.values))

    @property
    def se(self) -> dict[str, Any]:
        """Standard errors, shaped like `params`: 0 where fixed, NaN where `problems` says why."""
        return self._estimates.layout.nested(self._own(self._estimates.brief.errors))

    @property
    def cov(self) -> Any:
        """The covariance of the estimates, or None if the fit was made with ``cov=None``."""
        return self._own(self._estimates.cov)

    @property
    def information(self) -> Any:
        """The observed information: minus the Hessian of the log-likelihood at the estimate."""
        return self._own(self._estimates.information)

    @property
    def gradient(self) -> Any:
        """The gradient of the log-likelihood at the estimate."""
        return self._own(self._estimates.gradient)

    @property
    def loglik(self) -> Any:
        """The log-likelihood at the estimate, without any penalty."""
        return self._own(self._estimates.loglik)

    @property
    def penalty(self) -> Any:
        """The penalty at the estimate, which was maximised along with `loglik`; or None."""
        return self._own(self._estimates.penalty)

    @property
    def nobs(self) -> Any:
        """The number of terms, counting frequency weights; NaN where a total hides them."""
        nobs = self._own(self._estimates.nobs)
        return int(nobs) if self._is_single and np.isfinite(nobs) else nobs

    @property
    def nparams(self) -> Any:
        """The number of free, identified directions, those on a bound or at infinity included."""
        return self._count(self._estimates.nparams)

    @property
    def iterations(self) -> Any:
        """The number of steps that the solver took."""
        return self._count(self._estimates.brief.iterations.astype(int))

    @property
    def converged(self) -> Any:
        """True only at a checked, regular maximum, where the errors mean what they say."""
        return self._count(self._estimates.worst == 0)

    def _count(self, batch: np.ndarray) -> Any:
        return batch.item() if self._is_single else self._own(batch)

    @property
    def aic(self) -> Any:
        """``2 * nparams - 2 * loglik``."""
        return self._own(self._estimates.aic)

    @property
    def aicc(self) -> Any:
        """`aic` with the small-sample term ``2k(k + 1) / (nobs - k - 1)``."""
        return self._own(self._estimates.aicc)

    @property
    def bic(self) -> Any:
        """``nparams * log(nobs) - 2 * loglik``."""
        return self._own(self._estimates.bic)

    def confint(
        self, level: float = 0.95, method: str = "wald", params: Names = None
    ) -> dict[str, Any]:
        """Confidence intervals, shaped like `params` with a last axis of (lower, upper).

        "wald" is the estimate plus or minus z errors. "profile" holds the values that a
        likelihood-ratio test would not reject: it follows a skewed likelihood, works on a bound
        and may be open-ended, but it trusts the model whatever `cov` is. `params` picks
        parameters or single labels such as ``"beta[age]"``. Limits never leave the declared range.
        """
        estimates = self._estimates
        normal_quantile(level)
        if method == "wald":
            limits = estimates.wald_limits(level)
        elif method == "profile":
            chosen = elements(estimates.layout, params)
            limits = parameter_limits(self._origin("A profile"), estimates, chosen, level)
        else:
            raise InputError(f'`method` must be "wald" or "profile", not {method!r}.')
        return picked(estimates.layout, self._own(limits), params)

    def derive(self, fn: Callable[..., Any], data: Any = None, /, **keywords: Any) -> Derived:
        """A function of the parameters, with errors by the delta method and intervals.

        `fn` takes parameters and data by name. Its data comes from `keywords`, from new `data`
        by way of the fitted formulas, or else from the fit itself.
        """
        origin = partial(self._origin, "This use of `derive`")
        return derived(self._estimates, origin, self._is_single, fn, data, keywords)

    def wald_test(self, fn: Callable[..., Any]) -> ChiSquaredTest:
        """The test that `fn` of the parameters is zero, with this fit's covariance.

        `fn` may be nonlinear and may return several values. The statistic then depends on how
        the hypothesis is written, which that of `lr_test` does not.
        """
        if self._estimates.cov is None:
            raise InputError("`wald_test` needs a covariance, but the fit was made with cov=None.")
        return wald(self.derive(fn)._delta, self._is_single)

    def score_test(self, *labels: str, cov: Any = None) -> ChiSquaredTest:
        """The test of releasing the fixed parameters, or those among them that `labels` name.

        It needs no fit of the full model. `cov` is that of this fit unless given.
        """
        origin, estimates = self._origin("`score_test`"), self._estimates
        chosen = np.zeros(len(self.names), bool)
        chosen[elements(estimates.layout, labels or None)] = True
        released = origin.parts[0].held[0] & chosen[estimates.layout.value_of_coordinate]
        if not released.any():
            raise InputError("`score_test` needs parameters to release. Fit with fix={...} first.")
        kind = origin.cov or checked_kind("auto", origin.rows.weight_kind)
        if cov is not None and (kind := self._kind(origin, cov)) is None:
            kind = self.refit(cov=cov)._origin("`score_test`").cov
        return score(estimates, origin, released, kind, self._is_single)

    def refit(self, **changes: Any) -> Self:
        """The same rows under other options or formulas. A change of `cov` alone solves nothing."""
        origin = self._origin("`refit`")
        if changes.keys() == {"cov"} and self._estimates.has_information:
            kind = self._kind(origin, changes["cov"])
            if kind is not None or changes["cov"] is None:
                return self._with_covariance(origin, kind, changes["cov"])
        origin.require_same_function()
        found: Self = origin.refit(**changes)
        keeps_count = not changes.keys() & {"freq_weights", "sampling_weights", "missing", "unit"}
        has_fewer = np.sum(found.nobs) < np.sum(self.nobs)
        if origin.given.request.missing == "drop" and keeps_count and has_fewer:
            raise InputError(
                "`refit` keeps the same rows, but the new columns have missing values in some of "
                "them. Fit the model with more columns first and refit the smaller one from it."
            )
        if notice := found.notice():
            warnings.warn(notice, FitWarning, stacklevel=2)
        return found

    def _kind(self, origin: Origin, cov: Any) -> Any:
        """`cov`, checked and with clusters as codes; None if only a new fit can code them."""
        kind = checked_kind(cov, origin.rows.weight_kind)
        if kind not in ("observed", None):
            origin.require_rows("This kind of `cov`")
        if isinstance(kind, Cluster):
            return origin.coded(kind) if origin.coded else None
        return kind

    def _with_covariance(self, origin: Origin, kind: Any, asked: Any) -> Self:
        verdict = self._estimates.details()[0]
        found, cov_type = covariance(kind, origin.parts, verdict, origin.rows)
        changed: dict[str, Any] = {
            "_source": replace(origin, cov=kind, refit=partial(origin.refit, cov=asked))
        }
        estimates = self._estimates.with_covariance(found)
        return replace(self, cov_type=cov_type, _estimates=estimates, **changed)

    def _origin(self, use: str) -> Origin:
        """The likelihood and data behind these results, which `use` needs."""
        raise NotImplementedError

    @property
    def _reml_design(self) -> Any:
        """Likelihoods can be compared only where this is equal."""
        return getattr(self, "reml", ())

    def notice(self) -> str:
        """What a `FitWarning` says about these results, or nothing if all is well."""
        raise NotImplementedError

    def _columns(self, level: float) -> dict[str, np.ndarray]:
        """The coefficient table. Each column is (datasets, natural values)."""
        brief = self._estimates.brief
        return wald_columns(brief.values, brief.errors, self._estimates.wald_limits(level))
