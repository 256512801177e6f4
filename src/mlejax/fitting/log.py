"""The iteration log and the progress bar."""

import sys
import time
from typing import TYPE_CHECKING

import numpy as np

from mlejax.parameters.layout import Layout
from mlejax.solve.problem import Step

if TYPE_CHECKING:
    from tqdm import tqdm

_QUIET_SECONDS = 2.0
_MOST_VALUES = 1000  # that are kept for every step


class Progress:
    """A bar that, unless it was asked for, appears only on long work that someone is watching."""

    def __init__(
        self, wanted: bool | None, description: str, unit: str, total: int | None = None
    ) -> None:
        is_watched = getattr(sys.stderr, "isatty", bool)() or "ipykernel" in sys.modules
        delay = 0.0 if wanted else _QUIET_SECONDS if wanted is None and is_watched else np.inf
        self._due = time.monotonic() + delay
        self._style = {"desc": description, "unit": unit, "total": total, "leave": False}
        self._bar: tqdm | None = None
        self._done = 0

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        if self._bar is None and time.monotonic() >= self._due:
            from tqdm import tqdm

            self._bar = tqdm(initial=self._done - count, **self._style)
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()


class Log:
    """Collects the solvers' steps, and prints them as they come if `verbose`."""

    def __init__(self, verbose: bool, progress: Progress, layout: Layout) -> None:
        self.verbose, self.progress, self.layout = verbose, progress, layout
        self.steps: list[Step] = []
        self._last: Step | None = None

    def __call__(
        self, x: np.ndarray, value: float, decrement: float, method: str, step: int | None
    ) -> None:
        if step is None:
            is_handover = self._last is not None and self._last.method != method
            step = self._last.iteration + (not is_handover) if self._last else 0
        is_kept = self.layout.limits.shape[1] <= _MOST_VALUES
        values = tuple(self.layout.natural(x).tolist()) if is_kept else ()
        self._last = Step(step, value, decrement, method, values)
        has_value = not np.isnan(value)  # a pass for the gradient alone has none
        if has_value:
            self.steps.append(self._last)
        self.progress.advance(note=f"log-likelihood {value:.10g}" if has_value else "")
        if self.verbose:
            height = f"  log likelihood = {value:.6f}" if has_value else ""
            distance = "" if np.isnan(decrement) else f"  distance = {abs(decrement) ** 0.5:.2g} SE"
            print(f"Iteration {step}:{height}{distance}  ({method})", flush=True)
