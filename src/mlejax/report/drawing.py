"""What all plots share: making axes, and writing users' labels as they are."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mlejax.errors import InputError, listing, suggestion

if TYPE_CHECKING:
    from matplotlib.axes import Axes

VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}  # "$" and "_" are only text
GUIDE: dict[str, Any] = {"color": "0.5", "linewidth": 0.8, "zorder": 1}
_PANELS_ACROSS = 3


def axes_or_new(ax: "Axes | None", size: tuple[float, float] | None = None) -> "Axes":
    return _new_figure(size).add_subplot() if ax is None else ax


def panels_or_new(ax: Any, count: int) -> np.ndarray:
    """`count` axes in a flat array: those given, or those of a new figure."""
    if ax is None:
        across, down = min(count, _PANELS_ACROSS), -(-count // _PANELS_ACROSS)
        figure = _new_figure(None if count == 1 else (3.6 * across, 2.9 * down))
        ax = [figure.add_subplot(down, across, i + 1) for i in range(count)]
    if len(panels := np.ravel(ax)) != count:
        raise InputError(f"`ax` must hold one axes for each parameter: {count}, not {len(panels)}.")
    return panels


def _new_figure(size: tuple[float, float] | None) -> Any:
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ImportError('Plots need matplotlib: pip install "mlejax[plot]".') from error
    return pyplot.figure(figsize=size, layout="constrained")


def add_legend(ax: "Axes", entries: Sequence[tuple[Any, str]], **placement: Any) -> None:
    handles = [handle for handle, _ in entries]
    # The labels go in afterwards, because matplotlib drops those that start with an underscore.
    legend = ax.legend(handles, [" "] * len(handles), fontsize="small", **placement)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, **VERBATIM)


def percent(level: float) -> str:
    return f"{100 * level:.4g}%"


def chosen_labels(names: Sequence[str], wanted: str | Sequence[str] | None) -> list[str]:
    """The flat labels that are `wanted`, by themselves or by the name of their parameter."""
    if wanted is None:
        return list(names)
    chosen = []
    for name in [wanted] if isinstance(wanted, str) else wanted:
        parts = [label for label in names if label.startswith((f"{name}[", f"{name}."))]
        if name not in names and not parts:
            raise InputError(f"{name!r} is not a parameter.{suggestion(str(name), names)}")
        chosen += [name] if name in names else parts
    return chosen


def position(names: Sequence[str], label: str) -> int:
    """Where the single value called `label` is among `names`."""
    if len(labels := chosen_labels(names, label)) != 1:
        raise InputError(f"{label!r} has several values. Choose one of {listing(labels)}.")
    return names.index(labels[0])
