"""What a benchmark is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Data = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """Flat estimates and errors; a batch has one row a dataset, with NaN errors if unsolved."""

    estimates: np.ndarray
    errors: np.ndarray
    status: np.ndarray | None = None


Run = Callable[[], Answer | Callable[[], Answer]]  # what only rearranges an answer is not timed


def tolerance_for(rows: int) -> float:
    """A peer's stopping tolerance on the mean loss that ends within about 1e-3 standard errors."""
    return 1e-3 / rows**0.5


@dataclass(frozen=True)
class Contender:
    """One way to fit a workload. `prepare` does the imports, and only its result is timed.

    A slow contender may answer for the first few datasets of a batch; its time is then scaled.
    """

    name: str
    prepare: Callable[[Data], Run]
    same_answer: bool = True


@dataclass(frozen=True)
class Workload:
    """Data and its contenders, mlejax first. `size` counts rows, or datasets in a batch."""

    name: str
    title: str
    size: int
    simulate: Callable[[np.random.Generator, int], Data]
    contenders: tuple[Contender, ...]
    audit: Callable[[Data, Answer], str] | None = None
    # For the GPU: where the data may start, "card" or "host", with one table for each.
    placements: tuple[str, ...] = ()


@dataclass(frozen=True)
class Measurement:
    """Seconds and bytes for one contender, or the reason that there are none."""

    contender: str
    answer: Answer | None = None
    first: float | None = None
    warm: float | None = None
    memory: int | None = None
    notes: tuple[str, ...] = ()
    same_answer: bool = True
    placement: str = ""
