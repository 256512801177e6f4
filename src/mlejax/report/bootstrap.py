"""The bootstrap and the influence of rows, as users get them."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

import numpy as np
import scipy

from mlejax.arrays import PyTree
from mlejax.data.streamed import StreamedData
from mlejax.diagnose.verdict import KINDS
from mlejax.errors import FitWarning, InputError, warn
from mlejax.fitting import cov_options
from mlejax.fitting.checks import Use, require
from mlejax.fitting.cov_options import Cluster, Hac, Survey
from mlejax.fitting.estimates import Estimates, normal_quantile
from mlejax.fitting.task import Task
from mlejax.fitting.unchanged import require_unchanged
from mlejax.fitting.variants import with_cov
from mlejax.infer import bootstrap as resampling
from mlejax.infer.hypotheses import NO_MAXIMUM
from mlejax.parameters.layout import Labels
from mlejax.parameters.specification import Function
from mlejax.report.frames import Frame, frame
from mlejax.report.profiling import Fitted
from mlejax.report.summary import Shown, Summary, header, number, shown_rows

_ESTIMATED = ("ok", "boundary", "nonsmooth")  # the statuses of draws that have an estimate
_MOST_INFLUENTIAL = 5  # rows that a summary lists


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Shown):
    """The estimates from resampled data. Errors and intervals leave out the draws that `failed`."""

    scheme: str
    _estimates: Estimates
    _draws: resampling.Draws
    _task: Task
    _groups: Cluster | None  # that were resampled

    @property
    def names(self) -> tuple[str, ...]:
        return self._estimates.layout.names

    @property
    def status(self) -> np.ndarray:
        """For each draw: "ok" or the gravest kind of problem."""
        return KINDS[self._draws.worst]

    @cached_property
    def _is_valid(self) -> np.ndarray:
        return np.isin(self.status, _ESTIMATED)

    @property
    def failed(self) -> int:
        """The number of draws with no finite, identified maximum."""
        return int((~self._is_valid).sum())

    @property
    def values(self) -> np.ndarray:
        """(draws, labels), with NaN for the draws that failed."""
        return np.where(self._is_valid[:, None], self._draws.values, np.nan)

    @property
    def params(self) -> dict[str, PyTree]:
        """`values` by parameter name, with a leading axis of draws."""
        return self._estimates.layout.nested(self.values)

    @cached_property
    def _valid(self) -> np.ndarray:
        valid = self._draws.values[self._is_valid]
        return valid if len(valid) > 1 else np.full((2, len(self.names)), np.nan)

    @property
    def cov(self) -> np.ndarray:
        return np.atleast_2d(np.cov(self._valid.T))

    @property
    def se(self) -> dict[str, PyTree]:
        return self._estimates.layout.nested(self._valid.std(0, ddof=1))

    @property
    def bias(self) -> dict[str, PyTree]:
        """The mean of the draws less the estimate."""
        return self._estimates.layout.nested(self._valid.mean(0) - self._estimates.brief.values[0])

    @cached_property
    def _acceleration(self) -> np.ndarray:
        if isinstance(self._groups, Survey) and self._groups.strata.any():
            raise InputError('A BCa interval would ignore the strata. Use method="percentile".')
        require_unchanged(self._task, self._estimates, "A BCa interval")
        require(self._task, Use("A BCa interval"))
        influences = resampling.influences(self._task, self._estimates, self._groups)
        return resampling.acceleration(*influences)

    def _limits(self, level: float, method: str) -> np.ndarray:
        z, estimate = normal_quantile(level), self._estimates.brief.values[0]
        if method == "percentile":
            return np.quantile(self._valid, scipy.special.ndtr([-z, z]), axis=0).T
        if str(method).lower() == "bca":
            return resampling.bca_limits(self._valid, estimate, self._acceleration, z)
        raise InputError(f'`method` must be "percentile" or "bca", not {method!r}.')

    def confint(
        self, level: float = 0.95, method: str = "percentile", params: Labels = None
    ) -> dict[str, PyTree]:
        """Intervals like `Fit.confint`, by "percentile" or "bca" (bias-corrected, accelerated)."""
        return self._estimates.layout.picked(self._limits(level, method), params)

    def _columns(self, level: float, method: str) -> dict[str, np.ndarray]:
        estimate, (lower, upper) = self._estimates.brief.values[0], self._limits(level, method).T
        spread = {"se": self._valid.std(0, ddof=1), "bias": self._valid.mean(0) - estimate}
        return {"estimate": estimate, **spread, "lower": lower, "upper": upper}

    def to_frame(
        self, level: float = 0.95, method: str = "percentile", backend: str = "pandas"
    ) -> Frame:
        """One row for each label."""
        columns = {"parameter": list(self.names), **self._columns(level, method)}
        return frame(columns, backend, index="parameter")

    def notice(self) -> str:
        """A sentence on the draws that failed, or nothing if none did."""
        kinds, counts = np.unique(self.status[~self._is_valid], return_counts=True)
        causes = ", ".join(f"{n:,} {kind}" for kind, n in zip(kinds, counts, strict=True))
        return causes and (
            f"{self.failed:,} of {len(self.status):,} bootstrap draws failed ({causes}). Errors "
            "and intervals leave them out, and so may be too narrow."
        )

    def summary(self, level: float = 0.95, method: str = "percentile") -> Summary:
        table, names = np.stack(list(self._columns(level, method).values()), axis=1), self.names
        rows = shown_rows(len(table), lambda i: [names[i], *(number(f, ".6g") for f in table[i])])
        facts = [("Draws", f"{len(self.status):,}"), ("Failed", f"{self.failed:,}")]
        title = f"Bootstrap of {self.scheme}, with {method} intervals"
        headings = [*header(level)[:3], "Bias", *header(level)[-2:]]
        return Summary([self.notice()] if self.failed else [], title, facts, headings, rows)


@dataclass(frozen=True, eq=False, repr=False)
class Influence(Shown):
    """To first order, the estimate with each row or cluster less the estimate without it.

    `values` is (rows or clusters, labels), and `standardized` is that in standard errors.
    `distance` is the squared length of each change in the metric of the information, over the
    number of parameters, like Cook's distance. `index` holds the rows' positions in the data,
    or the clusters' ranks in the sorted order of their labels.
    """

    names: tuple[str, ...]
    index: np.ndarray
    values: np.ndarray
    params: dict[str, PyTree]
    standardized: np.ndarray
    distance: np.ndarray

    def to_frame(self, backend: str = "pandas") -> Frame:
        """One row for each row or cluster."""
        changes = dict(zip(self.names, self.values.T, strict=True))
        columns = {"(index)": self.index, **changes, "(distance)": self.distance}
        return frame(columns, backend, index="(index)")

    def summary(self) -> Summary:
        """The rows or clusters with the greatest `distance`, and the estimate each moves most."""
        rows = []
        for i in np.argsort(-self.distance)[:_MOST_INFLUENTIAL]:
            j = np.nan_to_num(np.abs(self.standardized[i]), nan=-1).argmax()
            change = number(self.standardized[i, j], ".4g")
            rows.append(
                [str(self.index[i]), number(self.distance[i], ".4g"), self.names[j], change]
            )
        title = f"The most influential of {len(self.index):,} rows or clusters"
        return Summary([], title, [], ["Index", "Distance", "Moves most", "In std. errors"], rows)


def _one_way(task: Task, given: PyTree, use: str) -> Cluster | None:
    """The clusters that were asked for: by default the fit's own, and none for False."""
    found = task.options.cov
    if given is not None and given is not False:
        clusters = given if isinstance(given, Cluster) else cov_options.cluster(given)
        found = with_cov(task, clusters).options.cov
    if given is False or not isinstance(found, Cluster):
        return None
    if len(found.groups) > 1:
        raise InputError(f'{use} takes one grouping, not several. Choose it with cluster="column".')
    return found


def _require_estimate(estimates: Estimates, use: str) -> None:
    if not estimates.is_maximum[0]:
        raise InputError(NO_MAXIMUM)
    if not estimates.has_information:
        raise InputError(f"{use} needs the Hessian, which cov=None left out. Refit without it.")


def influence_of(task: Task, estimates: Estimates, cluster: PyTree) -> Influence:
    _require_estimate(estimates, "`influence`")
    require(task, Use("`influence`"))
    groups, layout = _one_way(task, cluster, "`influence`"), estimates.layout
    groups = groups if groups and groups.names else None  # a survey's units may be its rows
    values, _ = resampling.influences(task, estimates, groups)
    index, errors = np.arange(len(values)), estimates.brief.errors
    are_rows = groups is None and task.integration is None
    changes, information = np.nan_to_num(values), np.nan_to_num(estimates.observed_information[0])
    lengths = np.einsum("ij,ij->i", changes @ information, changes)
    return Influence(
        layout.names,
        task.data.locate(index) if are_rows else index,
        values,
        layout.nested(values),
        values / np.where(errors == 0, np.inf, errors),
        lengths / max(1, estimates.nparams[0]),
    )


def bootstrap_of(
    fit: Fitted, count: int, cluster: PyTree, simulate: Function | None, seed: int | None
) -> Bootstrap:
    task, estimates = fit.unchanged_task("`bootstrap`"), fit.estimates
    seed = task.options.seed if seed is None else seed
    for name, value, least in ("n", count, 2), ("seed", seed, 0):
        if not isinstance(value, Integral) or int(value) < least:
            raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
    if isinstance(task.data, StreamedData) or task.spans_processes:
        raise InputError(
            'The bootstrap needs data in memory, in one process. On a stream, use cov="robust", '
            "and likewise on rows that are spread over processes."
        )
    _require_estimate(estimates, "The bootstrap")
    if simulate is not None:
        if cluster is not None:
            raise InputError("Give `cluster` or `simulate`, not both.")
        groups, scheme = None, "simulated data"
        draws = resampling.simulated_draws(task, estimates, simulate, count, seed)
    else:
        if isinstance(task.options.cov, Hac) and cluster is None:
            raise InputError(
                "The fit's `hac` errors say that rows depend on each other, so they cannot be "
                "resampled singly. Pass blocks of time as `cluster`, or a model as `simulate`."
            )
        groups = _one_way(task, cluster, "The bootstrap")
        scheme = f"clusters of {groups.names[0]}" if groups and groups.names else "rows"
        scheme += " within strata" * (isinstance(groups, Survey) and bool(groups.strata.any()))
        draws = resampling.resampled_draws(task, estimates, groups, count, seed)
    found = Bootstrap(scheme, estimates, draws, task, groups)
    if found.failed:
        warn(FitWarning(found.notice()))
    return found
