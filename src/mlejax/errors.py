"""The exception and the warning that users meet, and the phrases their messages share."""

import difflib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack

import numpy as np


class InputError(ValueError):
    """A faulty function, table or option. The message names it and says what to do."""


class FitWarning(UserWarning):
    """A fit has problems. `Fit.problems` holds the same messages as records."""


def warn(warning: FitWarning) -> None:
    """Point `warning` at the user's own line, however deep in the package it arose."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    depth = len(list(takewhile(lambda name: name.partition(".")[0] == "mlejax", modules)))
    warnings.warn(warning, stacklevel=depth + 1)


def listing(items: Sequence[object] | np.ndarray, limit: int = 10) -> str:
    """``a, b, c``, cut short as ``a, b and 7 more``."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def row_listing(rows: Sequence[int] | np.ndarray) -> str:
    """``rows 4, 9, 17, counted from 0``."""
    return f"{'row' if len(rows) == 1 else 'rows'} {listing(rows)}, counted from 0"


def suggestion(name: str, known: Iterable[str]) -> str:
    """`` Did you mean 'x'?`` for the nearest known name, or nothing if none is near."""
    by_folded = {option.strip().casefold(): option for option in known}
    close = difflib.get_close_matches(name.strip().casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""


@contextmanager
def reading(what: str, advice: str = "") -> Iterator[None]:
    """Report whatever a table library raises as a fault in `what`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()}"
        raise InputError(f"Cannot read {what}. {advice} {cause}".replace(".  ", ". ", 1)) from error


def changed_in_place(use: str) -> InputError:
    return InputError(
        f"{use} reads the fitted data again, but it has been changed in place since the fit, "
        "which keeps no copy. Fit again, or change a copy of the data."
    )
