"""What `Fit` and `Fits` have in common: the estimates, by name."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from mlejax.arrays import PyTree
from mlejax.data.checksums import Digest
from mlejax.errors import FitWarning, InputError, warn
from mlejax.fitting.estimates import Estimates, normal_quantile
from mlejax.fitting.maximise import maximise
from mlejax.fitting.options import ROW_OPTIONS
from mlejax.fitting.processes import failing_together
from mlejax.fitting.task import Task
from mlejax.fitting.unchanged import require_unchanged
from mlejax.fitting.variants import changed, with_cov
from mlejax.infer.covariance import with_errors
from mlejax.infer.hypotheses import ChiSquaredTest, score, wald
from mlejax.objective.choose import Path
from mlejax.parameters.layout import Labels
from mlejax.parameters.specification import Function
from mlejax.report.archive import FilePath, Record, write
from mlejax.report.derived import Derived, derived
from mlejax.report.profiling import parameter_limits
from mlejax.report.storage import common_record
from mlejax.report.summary import Shown

Figure = Any  # a number or an array for a `Fit`; with a leading axis of datasets for `Fits`
_DIGEST_AT_ONCE = 2**16  # values; for more, the checksums would slow the fit


def without_data(use: str) -> InputError:
    return InputError(
        f"{use} needs the model and its data, which a loaded or unpickled fit does not hold. "
        "Fit again with `start=` set to the loaded fit, which takes few steps."
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Results(Shown, ABC):
    """A view of `estimates`, with the `task` that gave them unless it was loaded from a file."""

    title: str
    path: Path
    estimates: Estimates
    coding: Mapping[str, list[str]] = field(default_factory=dict)  # labels, by their codes
    task: Task | None = None
    known_digest: Digest | None = None

    is_single: ClassVar[bool]

    @classmethod
    def of(cls, task: Task) -> Self:
        """Maximise, and work out the errors."""
        with failing_together(task.options):
            task, estimates = maximise(task)
            estimates = with_errors(task, estimates)
        is_small = task.watch.size <= _DIGEST_AT_ONCE and np.nansum(task.nobs) <= _DIGEST_AT_ONCE
        digest = task.digest() if is_small else None
        common = {"title": task.spec.title, "path": task.path, "coding": task.coding}
        return cls.built(task, estimates, **common, known_digest=digest)

    @classmethod
    @abstractmethod
    def built(cls, task: Task, estimates: Estimates, **members: PyTree) -> Self: ...

    def unchanged_task(self, use: str) -> Task:
        """The task, which `use` needs, if its data is still what was fitted."""
        if self.task is None:
            raise without_data(use)
        require_unchanged(self.task, self.estimates, use)
        return self.task

    @property
    def digest(self) -> Digest:
        """Checksums of the observations. Once those have been edited, it equals no other data's."""
        if self.known_digest is not None or self.task is None:
            return self.known_digest or Digest(None)
        if not self.task.watch.is_intact():
            return Digest(self.task.data.example.weight_kind, [self.task.watch.fingerprint])
        return self._fresh_digest(self.task)

    def _fresh_digest(self, task: Task) -> Digest:
        return task.digest()

    def _own(self, batch: np.ndarray | None) -> Figure:
        """`batch` as users get it: read-only, and for a single fit without the batch axis."""
        if batch is None:
            return None
        view = batch[0] if self.is_single else batch.view()
        if isinstance(view, np.ndarray):
            view.flags.writeable = False
        return view

    @property
    def names(self) -> tuple[str, ...]:
        """The flat labels, in the order of `cov`, `information` and `gradient`."""
        return self.estimates.layout.names

    @property
    def cov_type(self) -> str:
        """The kind of covariance, and any small-sample factor."""
        return self.estimates.cov_type

    @property
    def params(self) -> dict[str, PyTree]:
        """The estimates, by parameter name and shaped like the declarations."""
        return self.estimates.layout.nested(self._own(self.estimates.brief.values))

    @property
    def se(self) -> dict[str, PyTree]:
        """Standard errors, shaped like `params`: 0 where fixed, NaN where `problems` says why."""
        return self.estimates.layout.nested(self._own(self.estimates.brief.errors))

    @property
    def cov(self) -> Figure:
        """The covariance of the estimates, or None if the fit was made with ``cov=None``."""
        return self._own(self.estimates.cov)

    @property
    def information(self) -> Figure:
        """The observed information: minus the Hessian of the log-likelihood at the estimate."""
        return self._own(self.estimates.information)

    @property
    def gradient(self) -> Figure:
        """The gradient of the log-likelihood at the estimate."""
        return self._own(self.estimates.gradient)

    @property
    def loglik(self) -> Figure:
        """The log-likelihood at the estimate, without any penalty."""
        return self._own(self.estimates.loglik)

    @property
    def penalty(self) -> Figure:
        """The penalty at the estimate, which was maximised along with `loglik`; or None."""
        return self._own(self.estimates.penalty)

    @property
    def nobs(self) -> Figure:
        """The number of terms, counting frequency weights; NaN where a total hides them."""
        nobs = self._own(self.estimates.nobs)
        return int(nobs) if self.is_single and np.isfinite(nobs) else nobs

    @property
    def nparams(self) -> Figure:
        """The number of free, identified directions, those on a bound or at infinity included."""
        return self._count(self.estimates.nparams)

    @property
    def iterations(self) -> Figure:
        """The number of steps that the solver took."""
        return self._count(self.estimates.brief.iterations.astype(int))

    @property
    def converged(self) -> Figure:
        """True only at a checked, regular maximum, where the errors mean what they say."""
        return self._count(self.estimates.worst == 0)

    def _count(self, batch: np.ndarray) -> Figure:
        return batch.item() if self.is_single else self._own(batch)

    @property
    def aic(self) -> Figure:
        """``2 * nparams - 2 * loglik``."""
        return self._own(self.estimates.aic)

    @property
    def aicc(self) -> Figure:
        """`aic` with the small-sample term ``2k(k + 1) / (nobs - k - 1)``."""
        return self._own(self.estimates.aicc)

    @property
    def bic(self) -> Figure:
        """``nparams * log(nobs) - 2 * loglik``."""
        return self._own(self.estimates.bic)

    def confint(
        self, level: float = 0.95, method: str = "wald", params: Labels = None
    ) -> dict[str, PyTree]:
        """Confidence intervals, shaped like `params` with a last axis of (lower, upper).

        "wald" is the estimate plus or minus z errors, on the log or logit scale of a parameter
        with bounds. "profile" holds the values that a likelihood-ratio test would not reject: it
        follows a skewed likelihood, works on a bound and may be open-ended. It allows for the
        fit's clusters, strata or lags. `params` picks parameters or labels such as ``"beta[age]"``.
        """
        layout = self.estimates.layout
        normal_quantile(level)
        if method == "wald":
            limits = self.estimates.wald_limits(level)
        elif method == "profile":
            limits = parameter_limits(self, layout.elements(params), level)
        else:
            raise InputError(f'`method` must be "wald" or "profile", not {method!r}.')
        return layout.picked(self._own(limits), params)

    def derive(self, fn: Function, data: PyTree = None, /, **keywords: PyTree) -> Derived:
        """A function of the parameters, with errors by the delta method and intervals.

        `fn` takes parameters and data by name. Its data comes from `keywords`, from new `data`
        by way of the fitted formulas, or else from the fit itself. After a fit with `unit`, it
        sees one unit at a time.
        """
        return derived(self, fn, data, keywords)

    def wald_test(self, fn: Function) -> ChiSquaredTest:
        """The test that `fn` of the parameters is zero, with this fit's covariance.

        `fn` may be nonlinear and may return several values. The statistic then depends on how
        the hypothesis is written, which that of `lr_test` does not.
        """
        if self.estimates.cov is None:
            raise InputError("`wald_test` needs a covariance, but the fit was made with cov=None.")
        return wald(self.derive(fn).delta, self.is_single)

    def score_test(self, *labels: str, cov: PyTree = None) -> ChiSquaredTest:
        """The test of releasing the fixed parameters, or those among them that `labels` name.

        It needs no fit of the full model. `cov` is that of this fit unless given.
        """
        task, layout = self.unchanged_task("`score_test`"), self.estimates.layout
        is_named = np.isin(layout.value_of_coordinate, layout.elements(labels or None))
        released = task.start.held & is_named
        if not released.any():
            raise InputError("`score_test` needs parameters to release. Fit with fix={...} first.")
        if cov is not None or task.options.cov is None:
            task = with_cov(task, "auto" if cov is None else cov)
        return score(task, self.estimates, released, task.options.cov)

    def refit(self, **changes: PyTree) -> Self:
        """The same rows under other options or formulas. A change of `cov` alone solves nothing.

        `fix` adds to what was fixed. A value of None in it releases that label, and ``fix=None``
        releases all.
        """
        task = self.unchanged_task("`refit`")
        if changes.keys() == {"cov"} and self.estimates.has_information:
            task = with_cov(task, changes["cov"])
            found = self._with(task, with_errors(task, self.estimates))
            notice = "" if found.notice() == self.notice() else found.notice()
        else:
            found = self.of(changed(task, changes))
            notice = found.notice()
            may_lose_rows = task.options.missing == "drop" and not changes.keys() & ROW_OPTIONS
            if may_lose_rows and np.sum(found.nobs) < np.sum(self.nobs):
                raise InputError(
                    "`refit` keeps the same rows, but the new columns have missing values in some "
                    "of them. Fit the model with more columns first and refit the smaller one "
                    "from it."
                )
        if notice:
            warn(FitWarning(notice))
        return found

    def _with(self, task: Task, estimates: Estimates) -> Self:
        return replace(self, task=task, estimates=estimates)

    @abstractmethod
    def notice(self) -> str:
        """What a `FitWarning` says about these results, or nothing if all is well."""

    def save(self, path: FilePath) -> None:
        """Write the result to exactly `path`, for `mle.load`. The usual suffix is ``.npz``.

        The file holds every figure, label and problem, but neither the model nor the data.
        An existing file is replaced in one step, so a failure leaves it as it was.
        """
        write(self.record(), path)

    def record(self) -> Record:
        """The result as plain data, which is what a file or a pickle holds."""
        return common_record(self.title, self.path, self.estimates, self.digest, self.coding)

    # A result is immutable, so it is its own copy. One made by pickling would lose the data.

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def _footnotes(self) -> list[str]:
        return [
            f"Codes of {label}: " + ", ".join(f"{code} = {text}" for code, text in enumerate(texts))
            for label, texts in self.coding.items()
        ]
