"""What `Fit` and `Fits` have in common: the estimates, by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import ndtr

from mlejax.errors import InputError, suggestion
from mlejax.infer.estimates import Estimates
from mlejax.infer.hypotheses import ChiSquaredTest, likelihood_ratio
from mlejax.infer.sample import Sample
from mlejax.report.summary import Summary


@dataclass(frozen=True)
class Path:
    """How the likelihood was evaluated, and why no faster way was open."""

    name: str
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.name}, because {self.reason}" if self.reason else self.name


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    title: str
    path: Path
    cov_type: str
    _estimates: Estimates
    _sample: Sample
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
        self, level: float = 0.95, method: str = "wald", params: str | Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Confidence intervals, shaped like `params` with a last axis of (lower, upper).

        `params` picks parameters or single labels such as ``"beta[age]"``. Limits never
        leave the declared range.
        """
        if method != "wald":
            raise InputError(f'`method` must be "wald", not {method!r}.')
        limits = self._own(self._estimates.wald_limits(level))
        by_name = self._estimates.layout.nested(limits, axis=-2)
        if params is None:
            return by_name
        known = {name: limits[..., i, :] for i, name in enumerate(self.names)} | by_name
        for name in (wanted := [params] if isinstance(params, str) else list(params)):
            if name not in known:
                raise InputError(f"{name!r} is not a parameter.{suggestion(name, known)}")
        return {name: known[name] for name in wanted}

    def _columns(self, level: float) -> dict[str, np.ndarray]:
        """The coefficient table. Each column is (datasets, natural values)."""
        estimates = self._estimates.brief
        z = estimates.values / np.where(estimates.errors > 0, estimates.errors, np.nan)
        lower, upper = np.moveaxis(self._estimates.wald_limits(level), -1, 0)
        return {
            "estimate": estimates.values,
            "se": estimates.errors,
            "z": z,
            "pvalue": 2 * ndtr(-np.abs(z)),
            "lower": lower,
            "upper": upper,
        }

    def summary(self, level: float = 0.95) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def lr_test(restricted: Results, full: Results) -> ChiSquaredTest:
    """The likelihood-ratio test of a `restricted` fit against the `full` one that contains it.

    Both must be maxima on the same observations. Two `Fits` are tested dataset by dataset.
    """
    if not isinstance(restricted, Results) or type(restricted) is not type(full):
        raise InputError("`lr_test` takes two results of `fit`, or two of `fit_many`.")
    if not np.array_equal(getattr(restricted, "keys", ()), getattr(full, "keys", ())):
        raise InputError("The two batches have different datasets: compare their `keys`.")
    samples = restricted._sample, full._sample
    return likelihood_ratio(restricted._estimates, full._estimates, samples, full._is_single)
