"""What is concluded about each problem in a batch."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from mlejax.objective.interface import Point
from mlejax.parameters.layout import Layout
from mlejax.solve.problem import Settings


class Cause(IntEnum):
    """Why a value has no standard error. Where several apply, the greatest is the status."""

    NONE = 0
    NO_VARIANCE = 1  # in the scores, so that there is no sandwich; only `infer` finds this
    BOUND = 2
    EDGE = 3  # of the support
    SINGULAR = 4  # a single maximum, but with no curvature
    FLAT = 5
    KINK = 6
    DIVERGING = 7
    STALLED = 8
    EXHAUSTED = 9
    POLE = 10  # the value tends to infinity as a log does
    RUNAWAY = 11
    BAD_DATA = 12


KINDS = np.array(
    [
        "ok",
        "rank_deficient",
        *["boundary"] * 2,
        *["unidentified"] * 2,
        "nonsmooth",
        "diverging",
        *["not_converged"] * 2,
        *["unbounded"] * 2,
        "bad_data",
    ]
)


class Verdict(NamedTuple):
    point: Point
    covariance: np.ndarray  # of the working coordinates, zero for those that are not free
    iterations: np.ndarray
    decrement: np.ndarray
    causes: np.ndarray  # for each natural value
    signs: np.ndarray  # which way each natural value at fault is heading
    redundant: np.ndarray  # the number of directions that are not identified
    retreat: np.ndarray  # a point back from infinity, to see which rows change

    @property
    def worst(self) -> np.ndarray:
        return self.causes.max(1)

    @property
    def is_maximum(self) -> np.ndarray:
        """Whether the value is a supremum, so that the values not at fault have errors."""
        return self.worst < Cause.STALLED

    def blame(
        self, i: np.ndarray, named: np.ndarray, cause: Cause, signs: np.ndarray | float = 0
    ) -> None:
        """Record `cause` for the `named` values of problems `i`, unless they have a greater one."""
        row, value = np.nonzero(named & (self.causes[i] < cause))
        self.causes[i[row], value] = cause
        self.signs[i[row], value] = np.broadcast_to(np.sign(signs), named.shape)[row, value]


@dataclass(frozen=True)
class Context:
    """What the diagnosis needs to know besides the objective."""

    layout: Layout
    settings: Settings
    has_switches: bool
    is_capped: bool  # the user chose `max_iter`, so running out is final
    seed: int

    def by_value(self, coordinates: np.ndarray) -> np.ndarray:
        """Per-coordinate entries placed at the natural values that they chiefly set."""
        placed = np.zeros((len(coordinates), len(self.layout.limits[0])), coordinates.dtype)
        placed[:, self.layout.value_of_coordinate] = coordinates
        return placed


def blank_verdict(layout: Layout, point: Point, covariance: np.ndarray) -> Verdict:
    """A verdict that finds no fault."""
    count = len(point.x)
    causes, signs = np.zeros((2, count, len(layout.limits[0])), np.int8)
    iterations, redundant = np.zeros((2, count), int)
    decrement, retreat = np.zeros(count), point.x.copy()
    return Verdict(point, covariance, iterations, decrement, causes, signs, redundant, retreat)
