"""Profile likelihoods as users get them: intervals, and grids that can be plotted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from mlejax.arrays import PyTree
from mlejax.data.records import WeightKind
from mlejax.errors import FitWarning, InputError, listing, warn
from mlejax.fitting.checks import require_same_function
from mlejax.fitting.estimates import Errors, Estimates, normal_quantile
from mlejax.fitting.leader import decided_once
from mlejax.fitting.task import Task
from mlejax.infer.hypotheses import NO_MAXIMUM
from mlejax.infer.limits import higher_than
from mlejax.infer.profiles import Targets, intervals, natural_targets, on_grid, sliced
from mlejax.report.frames import Frame, frame
from mlejax.report.summary import Shown, Summary, number
from mlejax.solve.problem import Batch

Grid = int | ArrayLike | Sequence[ArrayLike] | dict[str, ArrayLike] | None
_POINTS = {1: 41, 2: 21}  # on each axis of a default grid
_REACH = {1: 3.0, 2: 3.2}  # of such a grid, as the root of twice the profile's fall


class Fitted(Protocol):
    """What inference needs of a `Fit` or `Fits`."""

    is_single: ClassVar[bool]

    @property
    def estimates(self) -> Estimates: ...

    def unchanged_task(self, use: str) -> Task: ...

    @classmethod
    def of(cls, task: Task) -> Self: ...


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Shown):
    """The log-likelihood, with any penalty, on a grid of one or two parameters.

    `loglik` has one axis for each of `labels`, along which that parameter takes the values in
    `grids`. It is -inf outside the model's range and NaN where no maximum was found. `params`
    holds all the parameters in each cell. `better` is the fit at a higher maximum, if one was met.
    """

    labels: tuple[str, ...]
    grids: tuple[np.ndarray, ...]
    loglik: np.ndarray
    params: dict[str, PyTree]
    estimate: tuple[float, ...]
    maximum: float
    reoptimized: bool
    better: Fitted | None = None
    adjustment: np.ndarray | float = 1.0  # of the deviance, for clusters, strata or lags

    @property
    def grid(self) -> np.ndarray | tuple[np.ndarray, ...]:
        """The values of a single parameter, or `grids` for two."""
        return self.grids[0] if len(self.grids) == 1 else self.grids

    @property
    def deviance(self) -> np.ndarray:
        """Twice the fall from the maximum, allowing for any dependence among rows: chi-squared."""
        return 2 * self.adjustment * (self.maximum - self.loglik)

    def cutoff(self, level: float = 0.95) -> float:
        """The `deviance` at the edge of the joint confidence region."""
        z = normal_quantile(level)
        return z**2 if len(self.labels) == 1 else float(-2 * np.log1p(-level))

    def contour(self, level: float = 0.95) -> np.ndarray:
        """Points (count, 2) on the edge of the joint region of two parameters, ordered by angle.

        They are interpolated along the lines of the grid, so a finer grid makes them more exact.
        """
        if len(self.labels) != 2:
            raise InputError('A contour needs two parameters: fit.profile("a", "b").')
        excess = np.sqrt(self.deviance.clip(0)) - np.sqrt(self.cutoff(level))
        excess = np.where(np.isfinite(excess), excess, np.nan)
        mesh, found = np.stack(np.meshgrid(*self.grids, indexing="ij"), axis=-1), []
        for own, at in (excess, mesh), (excess.T, mesh.swapaxes(0, 1)):
            crosses = own[:-1] * own[1:] < 0
            share = own[:-1][crosses] / (own[:-1] - own[1:])[crosses]
            found.append(at[:-1][crosses] + share[:, None] * np.diff(at, axis=0)[crosses])
        points = np.concatenate(found)
        return points[np.argsort(np.arctan2(*(points - self.estimate).T))]

    def to_frame(self, backend: str = "pandas") -> Frame:
        """One row for each cell of the grid."""
        mesh = np.meshgrid(*self.grids, indexing="ij")
        columns = dict(zip(self.labels, mesh, strict=True))
        columns |= {"loglik": self.loglik, "deviance": self.deviance}
        return frame({name: column.ravel() for name, column in columns.items()}, backend)

    def summary(self) -> Summary:
        """Each parameter's estimate and the extent of its grid."""
        rows = [
            [label, *map(number, (estimate, grid[0], grid[-1])), f"{len(grid):,}"]
            for label, estimate, grid in zip(self.labels, self.estimate, self.grids, strict=True)
        ]
        return Summary(
            [] if self.better is None else ["A higher maximum was met: see `better`."],
            "Profile log-likelihood" if self.reoptimized else "Slice of the log-likelihood",
            [("Maximum", number(self.maximum, ".6f"))],
            ["", "Estimate", "Grid from", "to", "Points"],
            rows,
        )


def _require_profile(task: Task, estimates: Estimates) -> None:
    if task.weight_kind == WeightKind.SAMPLING:
        raise InputError(
            "With sampling weights the profile likelihood depends on the weights' scale and has "
            "no chi-squared law. Use Wald intervals or the bootstrap."
        )
    if task.count is None and not estimates.is_maximum[0]:
        raise InputError(NO_MAXIMUM)
    if not estimates.has_information:
        raise InputError("Profiles need the Hessian, which cov=None left out. Refit without it.")


def profile_limits(fit: Fitted, groups: Sequence[Targets], level: float) -> np.ndarray:
    """(datasets, quantities, 2). Where a higher maximum turns up they are NaN, with a warning."""
    task, estimates = fit.unchanged_task("A profile"), fit.estimates
    _require_profile(task, estimates)
    found = [intervals(task, estimates, targets, normal_quantile(level)) for targets in groups]
    limits = np.concatenate([own.limits for own in found], axis=1)
    top = estimates.details()[0].point.value
    is_beaten = np.any([own.best_value > higher_than(top) for own in found], axis=0)
    if task.count is None and is_beaten[0]:
        _offer(fit, task, max(found, key=lambda own: own.best_value[0]).best[0])
    elif is_beaten.any():
        message = (
            "Profiling found a higher maximum for the datasets at positions "
            f"{listing(np.flatnonzero(is_beaten))}, so their limits are NaN. Use more `starts`."
        )
        warn(FitWarning(message))
    elif np.isnan(limits[estimates.is_maximum]).any():
        message = "Some profile limits are NaN: no maximum was found over the other parameters."
        if estimates.errors_kind == Errors.DEPENDENT:
            message += " Or the parameter has no sandwich error, which the profile needs to allow"
            message += " for `cov`."
        warn(FitWarning(message))
    return np.where(is_beaten[:, None, None], np.nan, limits)


def parameter_limits(fit: Fitted, chosen: np.ndarray, level: float) -> np.ndarray:
    """(datasets, natural values, 2), with NaN for the values that were not `chosen`."""
    estimates = fit.estimates
    layout, values = estimates.layout, estimates.brief.values
    limits = np.where(estimates.fixed[:, None], values[..., None], np.full(2, np.nan))
    chosen = np.unique(chosen[~estimates.fixed[chosen]])
    is_coordinate = layout.own_coordinates[chosen] >= 0
    if parts := [part for part in (chosen[is_coordinate], chosen[~is_coordinate]) if part.size]:
        groups = [natural_targets(layout, part) for part in parts]
        limits[:, np.concatenate(parts)] = profile_limits(fit, groups, level)
    return limits


def _offer(fit: Fitted, task: Task, x: np.ndarray) -> Fitted:
    """The fit from the higher point `x`, which a warning announces and carries as `fit`."""
    require_same_function(task)
    estimates, better = fit.estimates, fit.of(task.started_at(x))
    values = zip(estimates.layout.names, better.estimates.brief.values[0], strict=True)
    warning = FitWarning(
        f"Profiling found a higher maximum: the log-likelihood is {better.estimates.loglik[0]:.8g},"
        f" not {estimates.loglik[0]:.8g}, at {listing([f'{n} = {v:.6g}' for n, v in values])}. "
        "This fit's intervals do not hold. Go on with the better fit, which is the `better` of "
        "fit.profile(...) and the `fit` of this warning, or refit from that start."
    )
    warning.fit = better  # type: ignore[attr-defined]
    warn(warning)
    return better


def profile_of(fit: Fitted, labels: Sequence[str], grid: Grid, reoptimize: bool) -> Profile:
    task, estimates = fit.unchanged_task("`profile`"), fit.estimates
    layout, verdict = estimates.layout, estimates.details()[0]
    chosen = layout.elements(labels)
    names = tuple(layout.names[i] for i in chosen)
    if not len(set(names)) == len(names) in _POINTS:
        raise InputError(
            f"`profile` takes one or two different labels, such as {layout.names[0]!r}, but got "
            f"{listing(names) or 'none'}."
        )
    if reoptimize or grid is None or np.isscalar(grid):
        _require_profile(task, estimates)
        if (is_fixed := estimates.fixed[chosen]).any():
            raise InputError(f"{names[is_fixed.argmax()]!r} is fixed: release it first.")
    is_adjusted = reoptimize and estimates.errors_kind == Errors.DEPENDENT
    if is_adjusted and not (estimates.brief.errors[0, chosen] > 0).all():
        raise InputError(
            f"A profile allows for the fit's clusters, strata or lags through the sandwich errors, "
            f'which {listing(names)} must have. Refit with cov="observed" to trust the model.'
        )
    targets, x, top = natural_targets(layout, chosen), verdict.point.x[0], verdict.point.value[0]
    met = [(top, x)]
    if grid is None or np.isscalar(grid):
        found = intervals(task, estimates, targets, _REACH[len(names)])
        met.append((found.best_value[0], found.best[0]))
        grid = _default_axes(estimates, chosen, found.limits[0], grid)
    axes = _checked_axes(grid, names)

    def on_axes(problems: Batch) -> tuple[np.ndarray, np.ndarray]:
        if reoptimize:
            return on_grid(problems, task.context, verdict, targets, axes)
        return sliced(problems, layout, x, chosen, axes)

    with np.errstate(all="ignore"):
        values, points = decided_once(task.batches[0], on_axes)
        natural = np.where(np.isfinite(values).reshape(-1, 1), layout.natural(points), np.nan)
    cell = np.nan_to_num(values, nan=-np.inf).argmax()
    height, best = max([*met, (values.flat[cell], points[cell])], key=lambda pair: pair[0])
    is_beaten = height > higher_than(top) and estimates.is_maximum[0]
    return Profile(
        names,
        axes,
        values,
        layout.nested(natural.reshape(*values.shape, -1)),
        tuple(estimates.brief.values[0, chosen].tolist()),
        float(top),
        reoptimize,
        _offer(fit, task, best) if is_beaten else None,
        _adjustment(estimates, chosen, axes) if is_adjusted else 1.0,
    )


def _adjustment(estimates: Estimates, chosen: np.ndarray, axes: Sequence[np.ndarray]) -> np.ndarray:
    """Chandler and Bate's: in each direction, the fall gets the curvature of the sandwich."""
    assert estimates.cov is not None
    mesh = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    offsets = mesh - estimates.brief.values[0, chosen]
    robust, plain = (
        np.einsum("...i,ij,...j", offsets, np.linalg.pinv(cov[0][np.ix_(chosen, chosen)]), offsets)
        for cov in (estimates.cov, estimates.model_cov)
    )
    return np.divide(robust, plain, out=np.ones_like(plain), where=plain > 0)


def _default_axes(
    estimates: Estimates, chosen: np.ndarray, limits: np.ndarray, count: Grid
) -> list[np.ndarray]:
    count = _POINTS[len(chosen)] if count is None else count
    if not isinstance(count, int | np.integer) or count < 2:
        raise InputError(
            f"`grid` takes values, or a number of points of at least 2, not {count!r}."
        )
    axes = []
    for i, (low, high) in zip(chosen, limits, strict=True):
        value, error = estimates.brief.values[0, i], estimates.brief.errors[0, i]
        # With no limit on a side, show the approach from the other one.
        anchor = next((end for end in (low, high) if np.isfinite(end)), value)
        widest = 10 * (error if error > 0 else max(abs(anchor), 1))
        span = np.nanmin([3 * abs(value - anchor) or np.nan, widest])
        ends = np.where(np.isfinite([low, high]), [low, high], [anchor - span, anchor + span])
        first, last = ends.clip(*estimates.layout.limits[:, i])
        axes.append(np.linspace(first, last, count))
    return axes


def _checked_axes(grid: PyTree, names: tuple[str, ...]) -> tuple[np.ndarray, ...]:
    if isinstance(grid, dict):
        grid = [grid.get(name, ()) for name in names]
    is_bare = len(names) == 1 and (not len(grid) or not np.ndim(grid[0]))
    axes = tuple(np.array(axis, float) for axis in ([grid] if is_bare else grid))
    is_usable = (
        a.ndim == 1 and a.size and np.isfinite(a).all() and (np.diff(a) > 0).all() for a in axes
    )
    if len(axes) != len(names) or not all(is_usable):
        raise InputError(f"`grid` needs finite, increasing values for each of {listing(names)}.")
    return axes
