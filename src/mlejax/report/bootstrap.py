"""The bootstrap and the influence of rows, as users get them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from numbers import Integral
from typing import Any

import numpy as np
import scipy

from mlejax.diagnose.verdict import KINDS
from mlejax.errors import FitWarning, InputError
from mlejax.fitting import cov_options as sandwiches
from mlejax.fitting.cov_options import Cluster, Hac
from mlejax.fitting.estimates import Estimates, normal_quantile
from mlejax.infer.bootstrap import Draws, acceleration, bca_limits, influences, resampling_weights
from mlejax.infer.hypotheses import NO_MAXIMUM
from mlejax.infer.score_variance import wrong_length
from mlejax.infer.source import Source
from mlejax.report.frames import frame
from mlejax.report.labels import Names, picked
from mlejax.report.summary import Shown, Summary, header, number, shown_rows

_ESTIMATED = ("ok", "boundary", "nonsmooth")  # the statuses of draws that have an estimate
_MOST_INFLUENTIAL = 5  # rows that a summary lists


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Shown):
    """The estimates from resampled data. Errors and intervals leave out the draws that `failed`."""

    scheme: str
    _estimates: Estimates
    _draws: Draws
    _acceleration: Callable[[], np.ndarray]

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
    def params(self) -> dict[str, Any]:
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
    def se(self) -> dict[str, Any]:
        return self._estimates.layout.nested(self._valid.std(0, ddof=1))

    @property
    def bias(self) -> dict[str, Any]:
        """The mean of the draws less the estimate."""
        return self._estimates.layout.nested(self._valid.mean(0) - self._estimates.brief.values[0])

    def _limits(self, level: float, method: str) -> np.ndarray:
        z = normal_quantile(level)
        if method == "percentile":
            return np.quantile(self._valid, scipy.special.ndtr([-z, z]), axis=0).T
        if str(method).lower() == "bca":
            return bca_limits(self._valid, self._estimates.brief.values[0], self._acceleration(), z)
        raise InputError(f'`method` must be "percentile" or "bca", not {method!r}.')

    def confint(
        self, level: float = 0.95, method: str = "percentile", params: Names = None
    ) -> dict[str, Any]:
        """Intervals like `Fit.confint`, by "percentile" or "bca" (bias-corrected, accelerated)."""
        return picked(self._estimates.layout, self._limits(level, method), params)

    def _columns(self, level: float, method: str) -> dict[str, np.ndarray]:
        estimate, (lower, upper) = self._estimates.brief.values[0], self._limits(level, method).T
        spread = {"se": self._valid.std(0, ddof=1), "bias": self._valid.mean(0) - estimate}
        return {"estimate": estimate, **spread, "lower": lower, "upper": upper}

    def to_frame(
        self, level: float = 0.95, method: str = "percentile", backend: str = "pandas"
    ) -> Any:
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
        table = np.stack(list(self._columns(level, method).values()), axis=1)
        shown, more = shown_rows(len(table))
        rows = [[self.names[i], *(number(figure, ".6g") for figure in table[i])] for i in shown]
        facts = [("Draws", f"{len(self.status):,}"), ("Failed", f"{self.failed:,}")]
        return Summary(
            [self.notice()] if self.failed else [],
            f"Bootstrap of {self.scheme}, with {method} intervals",
            facts,
            [*header(level)[:3], "Bias", *header(level)[-2:]],
            rows + [[cell] + [""] * 5 for cell in more],
        )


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
    params: dict[str, Any]
    standardized: np.ndarray
    distance: np.ndarray

    def to_frame(self, backend: str = "pandas") -> Any:
        """One row for each row or cluster."""
        changes = dict(zip(self.names, self.values.T, strict=True))
        return frame(
            {"(index)": self.index, **changes, "(distance)": self.distance}, backend, "(index)"
        )

    def summary(self) -> Summary:
        """The rows or clusters with the greatest `distance`, and the estimate each moves most."""
        rows = []
        for i in np.argsort(-self.distance)[:_MOST_INFLUENTIAL]:
            j = np.nan_to_num(np.abs(self.standardized[i]), nan=-1).argmax()
            distance, change = (
                number(v, ".4g") for v in (self.distance[i], self.standardized[i, j])
            )
            rows.append([str(self.index[i]), distance, self.names[j], change])
        title = f"The most influential of {len(self.index):,} rows or clusters"
        return Summary([], title, [], ["Index", "Distance", "Moves most", "In std. errors"], rows)


def _one_way(source: Source, given: Any, use: str) -> Cluster | None:
    """The clusters that were asked for: by default the fit's own, and none for False."""
    has_clusters = isinstance(source.cov, Cluster) and source.cov.names  # a survey may have none
    if given is False or (given is None and not has_clusters):
        return None
    found = source.cov
    if given is not None:
        found = given if isinstance(given, Cluster) else sandwiches.cluster(given)
        found = source.coded(found) if source.coded else source.refit(cov=found)._source.cov
    if len(found.groups) > 1:
        raise InputError(f'{use} takes one grouping, not several. Choose it with cluster="column".')
    return found


def _require_estimate(estimates: Estimates, use: str) -> None:
    if not estimates.is_maximum[0]:
        raise InputError(NO_MAXIMUM)
    if not estimates.has_information:
        raise InputError(f"{use} needs the Hessian, which cov=None left out. Refit without it.")


def influence_of(source: Source, estimates: Estimates, cluster: Any) -> Influence:
    _require_estimate(estimates, "`influence`")
    source.require_rows("`influence`")
    groups, layout = _one_way(source, cluster, "`influence`"), estimates.layout
    values, _ = influences(source, estimates, groups)
    kept, errors = source.dataset.kept, estimates.brief.errors
    is_kept = groups is None and kept is not None and len(kept) == len(values)
    changes = np.nan_to_num(values)
    lengths = np.einsum(
        "ij,ij->i", changes @ np.nan_to_num(estimates.observed_information[0]), changes
    )
    return Influence(
        layout.names,
        np.array(kept) if is_kept else np.arange(len(values)),
        values,
        layout.nested(values),
        values / np.where(errors == 0, np.inf, errors),
        lengths / max(1, estimates.nparams[0]),
    )


def bootstrap_of(
    source: Source, estimates: Estimates, count: int, cluster: Any, simulate: Any, seed: Any
) -> Bootstrap:
    seed = source.context.seed if seed is None else seed
    for name, value, least in ("n", count, 2), ("seed", seed, 0):
        if not isinstance(value, Integral) or int(value) < least:
            raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
    if source.is_streamed:
        raise InputError('The bootstrap needs data in memory. On a stream, use cov="robust".')
    _require_estimate(estimates, "The bootstrap")
    x = estimates.x
    if simulate is not None:
        if cluster is not None:
            raise InputError("Give `cluster` or `simulate`, not both.")
        source.require_same_function()
        groups, scheme, draws = None, "simulated data", source.simulated(x, simulate, count, seed)
    else:
        if isinstance(source.cov, Hac) and cluster is None:
            raise InputError(
                "The fit's `hac` errors say that rows depend on each other, so they cannot be "
                "resampled singly. Pass blocks of time as `cluster`, or a model as `simulate`."
            )
        groups = _one_way(source, cluster, "The bootstrap")
        scheme = f"clusters of {groups.names[0]}" if groups and groups.names else "rows"
        draws = source.reweighted(x, lambda rows: _weights(source, rows, groups, seed), count)

    @cache
    def skew() -> np.ndarray:
        source.require_rows("A BCa interval")
        return acceleration(*influences(source, estimates, groups))

    found = Bootstrap(scheme, estimates, draws, skew)
    if found.failed:
        warnings.warn(found.notice(), FitWarning, stacklevel=3)
    return found


def _weights(source: Source, rows: int, groups: Cluster | None, seed: int) -> Any:
    codes = None if groups is None else groups.groups[0]
    if codes is not None and len(codes) != rows:
        raise wrong_length(len(codes), rows)
    if codes is not None and not codes.any():
        raise InputError("The bootstrap needs at least two clusters, but all rows are in one.")
    return resampling_weights(rows, source.dataset.weights, source.rows.weight_kind, codes, seed)
