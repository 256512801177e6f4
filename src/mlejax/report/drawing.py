"""What all plots share: making axes, and writing users' labels as they are."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from mlejax.errors import InputError, listing
from mlejax.parameters.layout import Layout

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Panels: TypeAlias = "Axes | np.ndarray | Sequence[Axes] | None"
Entry: TypeAlias = "tuple[Artist, str]"  # of a legend
Style = dict[str, Any]  # keywords for matplotlib

VERBATIM: Style = {"parse_math": False, "usetex": False}  # "$" and "_" are only text
GUIDE: Style = {"color": "0.5", "linewidth": 0.8, "zorder": 1}
_PANELS_ACROSS = 3


def axes_or_new(ax: "Axes | None", size: tuple[float, float] | None = None) -> "Axes":
    return _new_figure(size).add_subplot() if ax is None else ax


def panels_or_new(ax: Panels, count: int) -> np.ndarray:
    """`count` axes in a flat array: those given, or those of a new figure."""
    if ax is None:
        across, down = min(count, _PANELS_ACROSS), -(-count // _PANELS_ACROSS)
        figure = _new_figure(None if count == 1 else (3.6 * across, 2.9 * down))
        ax = [figure.add_subplot(down, across, i + 1) for i in range(count)]
    if len(panels := np.array(ax, object).ravel()) != count:
        raise InputError(f"`ax` must hold one axes for each parameter: {count}, not {len(panels)}.")
    return panels


def _new_figure(size: tuple[float, float] | None) -> "Figure":
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ImportError('Plots need matplotlib: pip install "mlejax[plot]".') from error
    return pyplot.figure(figsize=size, layout="constrained")


def add_legend(ax: "Axes", entries: Sequence[Entry], placement: Style | None = None) -> None:
    handles = [handle for handle, _ in entries]
    # The labels go in afterwards, because matplotlib drops those that start with an underscore.
    legend = ax.legend(handles, [" "] * len(handles), fontsize="small", **placement or {})
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, **VERBATIM)


def percent(level: float) -> str:
    return f"{100 * level:.4g}%"


def position(layout: Layout, label: str) -> int:
    """Where the single value called `label` is among the natural values."""
    if (found := layout.select(label).ravel()).size != 1:
        names = [layout.names[i] for i in found]
        raise InputError(f"{label!r} has several values. Choose one of {listing(names)}.")
    return int(found[0])
