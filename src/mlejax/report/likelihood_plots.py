"""Plots of the likelihood around a fit, which evaluate it again and so need the data."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mlejax.errors import InputError
from mlejax.fitting.estimates import normal_quantile
from mlejax.report import drawing
from mlejax.report.drawing import GUIDE, VERBATIM, Entry, Panels, Style
from mlejax.report.profiling import profile_of
from mlejax.report.results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CURVE_POINTS, _CONTOUR_POINTS, _SURFACE_POINTS = 41, 25, 48
_STEEP = 30.0  # a fall far beyond any confidence region
_WALD: Style = {"linestyle": "--", "linewidth": 1.2, "color": "C1"}


def plot_profile(fit: Results, *labels: str, level: float = 0.95, ax: Panels = None) -> Panels:
    """Each profile likelihood with its interval, beside the parabola that Wald errors assume.

    `labels` are parameters or single labels; by default, all that are free. For several
    values, `ax` and the result are arrays with one axes for each.
    """
    free = [name for name, held in zip(fit.names, fit.estimates.fixed, strict=True) if not held]
    names = [fit.names[i] for i in fit.estimates.layout.elements(labels or free)]
    intervals = fit.confint(level, "profile", names)
    panels = drawing.panels_or_new(ax, len(names))
    for panel, name in zip(panels, names, strict=True):
        entries = _draw_profile(panel, fit, name, intervals[name], level)
        if panel is panels[0]:
            drawing.add_legend(panel, entries, {"loc": "upper center"})
    return panels[0] if len(panels) == 1 else panels


def _draw_profile(
    ax: "Axes", fit: Results, label: str, interval: np.ndarray, level: float
) -> list[Entry]:
    i, cut = fit.names.index(label), normal_quantile(level) ** 2 / 2
    estimate, error = fit.estimates.brief.values[0, i], fit.estimates.brief.errors[0, i]
    grid = _grid_around(fit, i, interval, _CURVE_POINTS, margin=0.2)
    # An open end is shaded as far as the plot goes.
    ends = np.clip(interval, grid[0], grid[-1])
    (curve,) = ax.plot(grid, _fall(fit, [label], [grid]), color="C0")
    entries: list[Entry] = [(curve, "Profile")]
    if error > 0:
        entries.append((ax.plot(grid, ((grid - estimate) / error) ** 2 / 2, **_WALD)[0], "Wald"))
    if np.isfinite(ends).all():
        band = ax.axvspan(*ends, color="C0", alpha=0.12, linewidth=0)
        entries.append((band, f"{drawing.percent(level)} interval"))
    ax.axhline(cut, **GUIDE)
    ax.set(xlim=grid[[0, -1]], ylim=(-0.04 * cut, 2.2 * cut), ylabel="Fall in log-likelihood")
    ax.set_xlabel(label, **VERBATIM)
    ax.set_title(f"{interval[0]:.4g} to {interval[1]:.4g}", fontsize="medium")
    return entries


def plot_contour(
    fit: Results,
    x: str,
    y: str,
    *,
    levels: Sequence[float] = (0.68, 0.95),
    ax: "Axes | None" = None,
) -> "Axes":
    """Joint confidence regions for two labels from the profile, and the Wald ellipses.

    Each region holds both true values with the probability in `levels`, so it is wider
    than the two separate intervals at that level.
    """
    pair = _pair(fit, x, y)
    labels, levels = [fit.names[i] for i in pair], sorted(set(np.atleast_1d(levels).tolist()))
    for level in levels:
        normal_quantile(level)  # refuses what is not a probability
    falls = -np.log1p(-np.array(levels))  # half the chi-squared quantile, with two degrees
    # The outer contour just spans each parameter's own profile interval at the same fall.
    intervals = fit.confint(math.erf(falls[-1] ** 0.5), "profile", labels)
    grids = [_grid_around(fit, i, intervals[fit.names[i]], _CONTOUR_POINTS, 0.12) for i in pair]
    grids, fall = _refined(grids, _fall(fit, labels, grids))
    root = np.sqrt(np.maximum(fall, 0)).T  # nearly linear, as drawing contours assumes
    ax = drawing.axes_or_new(ax)
    ax.contourf(*grids, root, [0, *falls**0.5], colors="C0", alpha=0.1)
    lines = ax.contour(*grids, root, falls**0.5, colors="C0")
    ax.clabel(lines, fmt=dict(zip(lines.levels, map(drawing.percent, levels), strict=True)))
    entries = [(lines.legend_elements()[0][0], "Profile"), *_draw_ellipses(ax, fit, pair, falls)]
    _finish_plane(ax, fit, pair, entries)
    return ax


def _refined(grids: list[np.ndarray], fall: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """`fall` on a finer grid, by a spline. A thin region would look ragged on the coarse one."""
    from scipy.interpolate import RectBivariateSpline

    if not np.isfinite(fall).all():
        return grids, fall
    # Steep walls are flattened first, or the spline would ripple beside them.
    spline = RectBivariateSpline(*grids, np.arcsinh(fall / _STEEP))
    finer = [np.linspace(grid[0], grid[-1], 8 * len(grid)) for grid in grids]
    return finer, _STEEP * np.sinh(spline(*finer))


def _draw_ellipses(ax: "Axes", fit: Results, pair: list[int], falls: np.ndarray) -> list[Entry]:
    if not (fit.estimates.brief.errors[0, pair] > 0).all():
        return []
    errors, centre = fit.estimates.brief.errors[0, pair], fit.estimates.brief.values[0, pair]
    lag = np.arccos(np.clip(fit.cov[pair[0], pair[1]] / errors.prod(), -1, 1))
    angles = np.linspace(0, 2 * np.pi, 181)[:, None]
    shape = errors * np.cos(angles + np.array([0, lag]))
    lines = [ax.plot(*(centre + np.sqrt(2 * fall) * shape).T, **_WALD)[0] for fall in falls]
    return [(lines[0], "Wald")]


def plot_surface(
    fit: Results, x: str, y: str, *, reoptimize: bool = False, ax: "Axes | None" = None
) -> "Axes":
    """The log-likelihood over two labels, with the steps that the solver took.

    Other parameters stay at their estimates, or with `reoptimize` are maximised at each
    point. The solver moved those too, so its path need not climb this surface.
    """
    pair = _pair(fit, x, y)
    steps = [step.values for step in fit.estimates.history if step.values]
    path = np.array(steps).reshape(-1, len(fit.names))[:, pair]
    spans = np.vstack([path, fit.estimates.wald_limits(0.99)[0, pair].T]).T
    count = _CONTOUR_POINTS if reoptimize else _SURFACE_POINTS
    grids = [_grid_around(fit, i, span, count, 0.15) for i, span in zip(pair, spans, strict=True)]
    fall = np.ma.masked_invalid(_fall(fit, [fit.names[i] for i in pair], grids, reoptimize).T)
    ax = drawing.axes_or_new(ax)
    _draw_surface(ax, grids, fall)
    entries: list[Entry] = []
    if len(path):
        (line,) = ax.plot(*path.T, "o-", color="C1", markersize=3.5, linewidth=1.2)
        (start,) = ax.plot(*path[0], "s", color="C1", markeredgecolor="black")
        entries = [(start, "Start"), (line, "Solver's path")]
    _finish_plane(ax, fit, pair, entries)
    return ax


def _draw_surface(ax: "Axes", grids: Sequence[np.ndarray], fall: np.ma.MaskedArray) -> None:
    from matplotlib.colors import BoundaryNorm

    # Far from the maximum the fall is huge, so each band covers a constant factor.
    highest = max(np.percentile(fall.compressed(), 95), 2.0) if fall.count() else 2.0
    levels = np.unique([0, *(float(f"{level:.1g}") for level in np.geomspace(0.5, highest, 11))])
    norm = BoundaryNorm(levels, 256, extend="max")
    bands = ax.contourf(*grids, fall.clip(0), levels, extend="max", cmap="Blues_r", norm=norm)
    ax.figure.colorbar(bands, ax=ax, ticks=levels, format="%g", label="Fall in log-likelihood")


def _finish_plane(ax: "Axes", fit: Results, pair: list[int], entries: list[Entry]) -> None:
    style: Style = {"color": "white", "markeredgecolor": "black", "markersize": 11}
    (best,) = ax.plot(*fit.estimates.brief.values[0, pair], "*", clip_on=False, **style)
    ax.set_xlabel(fit.names[pair[0]], **VERBATIM)
    ax.set_ylabel(fit.names[pair[1]], **VERBATIM)
    drawing.add_legend(ax, [*entries, (best, "Estimate")])


def _pair(fit: Results, x: str, y: str) -> list[int]:
    pair = [drawing.position(fit.estimates.layout, label) for label in (x, y)]
    if pair[0] == pair[1]:
        raise InputError(f"The two axes need different parameters, but both are {x!r}.")
    return pair


def _grid_around(fit: Results, i: int, span: np.ndarray, count: int, margin: float) -> np.ndarray:
    """Values over the estimate and the finite part of `span`, within the declared range."""
    estimate = fit.estimates.brief.values[0, i]
    known = np.append(span[np.isfinite(span)], estimate)
    width = np.ptp(known) or max(abs(estimate), 1.0)
    margins = np.where([-np.inf in span, np.inf in span], 0.5, margin) * width
    low, high = fit.estimates.layout.limits[:, i]
    first, last = max(known.min() - margins[0], low), min(known.max() + margins[1], high)
    return np.linspace(first, last, count)


def _fall(
    fit: Results, labels: Sequence[str], grids: Sequence[np.ndarray], reoptimize: bool = True
) -> np.ndarray:
    """How far the log-likelihood on the product of `grids` lies below that of the fit."""
    return profile_of(fit, labels, grids, reoptimize).deviance / 2
