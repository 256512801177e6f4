"""Plots of what a result holds. They need no data, so they work on loaded fits too."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from mlejax.diagnose.verdict import KINDS
from mlejax.errors import InputError
from mlejax.parameters.layout import Labels, listed
from mlejax.report.drawing import GUIDE, VERBATIM, Entry, Style, add_legend, axes_or_new, percent
from mlejax.report.results import Results

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_MOST_ROWS = 50  # of datasets with an interval each; more are shown as a histogram
_MARKERS = "osD^vP"


def plot_coefficients(
    *fits: Results,
    names: Sequence[str] | None = None,
    params: Labels = None,
    level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """Estimates with their Wald intervals: a row for each label, and a colour for each fit.

    `names` are for the legend, and `params` picks parameters or single labels. A hollow marker
    is a value that is fixed or has no error; an estimate at infinity is left out.
    """
    if not fits or not all(isinstance(fit, Results) and fit.is_single for fit in fits):
        raise InputError("Pass one or more results of `fit`: plot_coefficients(first, second).")
    if names is None:
        names = [f"{i + 1}: {fit.title}" for i, fit in enumerate(fits)]
    if len(names) != len(fits):
        raise InputError(f"There are {len(fits)} fits, but {len(names)} `names`.")
    labels = _labels_among(fits, params)
    ax = _with_rows(ax, labels, len(fits))
    handles = []
    for k, fit in enumerate(fits):
        rows = np.array([i for i, label in enumerate(labels) if label in fit.names], int)
        own = (0, [fit.names.index(labels[i]) for i in rows])
        offset = 0.6 * (k - (len(fits) - 1) / 2) / len(fits)
        handles.append(_draw_intervals(ax, rows + offset, fit, own, level, k))
    ax.axvline(0, **GUIDE)
    ax.set_xlabel(f"Estimate and {percent(level)} interval", **VERBATIM)
    if len(fits) > 1:
        entries = list(zip(handles, map(str, names), strict=True))
        above = {"loc": "lower left", "bbox_to_anchor": (0, 1), "frameon": False}
        add_legend(ax, entries, above | {"ncols": min(len(fits), 3)})
    return ax


def _labels_among(fits: Sequence[Results], params: Labels) -> list[str]:
    """Each of `params` needs to be in only one of the fits."""
    if params is None:
        return list(dict.fromkeys(name for fit in fits for name in fit.names))
    found: list[str] = []
    for label in listed(params):
        own: list[str] = []
        for fit in fits:
            with suppress(InputError):
                own += [fit.names[i] for i in fit.estimates.layout.elements(label)]
        found += own or [fits[0].names[i] for i in fits[0].estimates.layout.elements(label)]
    return list(dict.fromkeys(found))


def _with_rows(ax: "Axes | None", labels: Sequence[str], per_row: int = 1) -> "Axes":
    ax = axes_or_new(ax, (6.4, min(1.4 + len(labels) * (0.12 + 0.1 * per_row), 30)))
    ax.set_yticks(range(len(labels)), labels, **VERBATIM)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    return ax


def _draw_intervals(
    ax: "Axes",
    rows: np.ndarray,
    result: Results,
    own: tuple[int | slice, int | list[int]],
    level: float,
    style: int,
) -> "Artist":
    """The values at the index `own` (datasets, labels), each on its row."""
    brief, colour, marker = result.estimates.brief, f"C{style}", _MARKERS[style % len(_MARKERS)]
    statuses, has_error = KINDS[brief.causes[own]], brief.errors[own] > 0
    is_finite = ~np.isin(statuses, ["diverging", "unbounded", "bad_data"])
    values, hollow = brief.values[own], is_finite & ~has_error
    lower, upper = result.estimates.wald_limits(level)[own][has_error].T
    ax.hlines(rows[has_error], lower, upper, color=colour)
    (solid,) = ax.plot(values[has_error], rows[has_error], marker, color=colour, markersize=5)
    ax.plot(values[hollow], rows[hollow], marker, color=colour, markersize=5, fillstyle="none")
    for row, status in zip(rows[~is_finite], statuses[~is_finite], strict=True):
        where: Style = {"transform": ax.get_yaxis_transform(), "ha": "right", "va": "center"}
        ax.text(0.99, row, status.replace("_", " "), color=colour, fontsize="small", **where)
    return solid


def plot_estimates(
    fits: Results, keys: np.ndarray, i: int, level: float, truth: float | None, ax: "Axes | None"
) -> "Axes":
    if len(keys) <= _MOST_ROWS:
        ax = _with_rows(ax, [str(key) for key in keys])
        _draw_intervals(ax, np.arange(len(keys)), fits, (slice(None), i), level, 0)
        ax.set_xlabel(f"{fits.names[i]}, with {percent(level)} intervals", **VERBATIM)
        entries = []
    else:
        ax = axes_or_new(ax)
        entries = _draw_histogram(ax, fits, i)
    if truth is not None:
        entries.append((ax.axvline(truth, color="C3", linewidth=1), "True value"))
    if entries:
        add_legend(ax, entries)
    return ax


def _draw_histogram(ax: "Axes", fits: Results, i: int) -> list[Entry]:
    estimates = fits.estimates
    is_valid = estimates.has_value[:, i]
    values, errors = estimates.brief.values[is_valid, i], estimates.brief.errors[is_valid, i]
    counts, edges = np.histogram(values, int(np.clip(len(values) ** 0.5, 10, 60)))
    bars = ax.stairs(counts, edges, fill=True, color="C0", alpha=0.6)
    entries: list[Entry] = [(bars, f"{len(values):,} estimates of {len(is_valid):,}")]
    if (errors > 0).any():
        z, error = np.linspace(-4, 4, 161), np.nanmedian(errors)
        heights = len(values) * (edges[1] - edges[0]) * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
        (curve,) = ax.plot(np.median(values) + error * z, heights / error, "--", color="C1")
        entries.append((curve, "Normal, with the median error"))
    ax.set_ymargin(0.3)  # room for the legend
    ax.set_xlabel(fits.names[i], **VERBATIM)
    ax.set_ylabel("Datasets")
    return entries


def plot_convergence(fit: Results, *, ax: "Axes | None" = None) -> "Axes":
    """How far each step in `history` was below the best one, on a log scale."""
    if not fit.estimates.history:
        raise InputError("This fit has no `history`, as a batch keeps none. Use `fit` to get one.")
    iterations, heights, methods = (
        np.array([getattr(step, field) for step in fit.estimates.history])
        for field in ("iteration", "loglik", "method")
    )
    top = np.max(heights, initial=-np.inf, where=np.isfinite(heights))
    rounding = 10.0 ** np.ceil(np.log10(20 * np.spacing(max(abs(top), 1.0))))
    ax = axes_or_new(ax)
    entries = []
    for method in dict.fromkeys(methods.tolist()):
        gaps = np.where(methods == method, top - heights, np.nan)
        (line,) = ax.plot(iterations, gaps, "o-", markersize=4 if len(heights) < 60 else 1.5)
        entries.append((line, method))
    ax.set_yscale("symlog", linthresh=rounding)  # a log scale that has room for the final 0
    ax.set_ylim(bottom=-rounding / 2)
    ax.yaxis.get_major_locator().set_params(numticks=8)  # type: ignore[call-arg]
    ax.locator_params(axis="x", integer=True)
    ax.set_xlabel("Iteration" if fit.converged else "Iteration (not converged)")
    ax.set_ylabel("Log-likelihood below the best step")
    add_legend(ax, entries)
    return ax
