"""Two slips that leave a function valid JAX: a mean for a sum, and rows paired with all others."""

import math
from collections.abc import Collection, Iterator
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from mlejax.trace.program import Op, Program
from mlejax.trace.row_rules import RECASTING

_KEEPS_VALUES = frozenset((*RECASTING, "copy", "stop_gradient"))
_LINEAR = _KEEPS_VALUES | {"add", "sub", "neg", "reduce_sum", "select_n", "concatenate", "slice"}
_FEWEST_TELLING = 30  # rows; a smaller count is as likely to be some other constant
_LARGE = 10  # a multiplier that may stand for a count, such as the size of a population


class Mean(IntEnum):
    """Whether every part of the likelihood is divided by the number of rows or by a total."""

    NO = 0
    PERHAPS = 1  # as in ``(y - mu)**2 / 100`` on 100 rows
    YES = 2


class _Part(NamedTuple):
    """A value that enters the likelihood linearly."""

    slot: int
    power: int  # of the number of rows, in the factors on its way there
    is_one_of_several: bool  # the parts were added up before that factor was applied


class _Linear:
    """Follows a likelihood back from its results for as long as it is linear."""

    def __init__(self, program: Program, observed: Collection[int]) -> None:
        self.program, self.from_rows = program, program.downstream(observed)
        self.counts = {program.shape(slot)[0] for slot in observed} - {0, 1}
        self.smooth = {program.inputs[0]}  # what has a slope in the parameters
        for op in program.ops:
            if not self.smooth.isdisjoint(op.inputs):
                self.smooth.update(s for s in op.outputs if program.types[s].dtype == np.float64)
        # A mean may also be over fewer terms than rows, over groups, or over a matrix of terms.
        sums = [op for op in program.ops if op.name == "reduce_sum"]
        summed = [op.inputs[0] for op in sums if not program.shape(op.outputs[0])]
        terms = self.smooth & self.from_rows & {*program.outputs, *summed}
        self.counts |= {size for size in map(program.size, terms) if size >= _LARGE}
        self.power = cache(self._power)

    def parts(self) -> Iterator[_Part]:
        pending, seen = [_Part(slot, 0, False) for slot in self.program.outputs], set[_Part]()
        while pending:
            part = pending.pop()
            if part in seen or part.slot not in self.smooth or part.slot not in self.from_rows:
                continue
            seen.add(part)
            op = self.program.producers[part.slot]
            moving = [slot for slot in op.inputs if slot in self.smooth]
            if op.name in _LINEAR:
                is_sum = part.is_one_of_several or (part.power < 0 and op.name in ("add", "sub"))
                pending += [_Part(slot, part.power, is_sum) for slot in moving]
            elif op.name in ("mul", "dot_general", "div") and (by := self._scaling(op)) is not None:
                pending += [part._replace(slot=s, power=part.power + by) for s in moving]
            else:
                yield part

    def _scaling(self, op: Op) -> int | None:
        """The power of the factor that `op` applies; None if that depends on the parameters."""
        last = op.inputs[1]
        if op.name == "div":
            return None if last in self.smooth else -self.power(last)
        factors = [slot for slot in op.inputs if slot not in self.smooth]
        return self._as_multiplier(factors[0]) if factors else None

    def _as_multiplier(self, slot: int) -> int:
        is_given = slot in self.program.inputs and not self.program.shape(slot)
        is_large = abs(float(self.program.literals.get(slot, 0))) >= _LARGE
        return 1 if is_given or is_large else self.power(slot)

    def _power(self, slot: int) -> int:
        """How a value that is no function of the parameters grows with the number of rows."""
        if slot in self.program.literals:
            size = abs(float(self.program.literals[slot]))
            if any(math.isclose(size * count, 1) for count in self.counts):
                return -1
            return int(size > 1 and not self.counts.isdisjoint((size, size + 1)))
        op = self.program.producers.get(slot)
        if op is None or not op.inputs:
            return 0
        shape = self.program.shape(op.inputs[0])
        match op.name:
            case "reduce_sum":
                is_over_rows = any(shape[axis] in self.counts for axis in op.params["axes"])
                return self.power(op.inputs[0]) + is_over_rows
            case "mul":
                return sum(map(self._as_multiplier, op.inputs))
            case "div" if op.inputs[1] in self.program.literals and self.power(op.inputs[0]) > 0:
                return 0  # a total over its degrees of freedom, however they were counted
            case "div":
                return self._as_multiplier(op.inputs[0]) - self.power(op.inputs[1])
            case "integer_pow":
                return self.power(op.inputs[0]) * op.params["y"]
            case "add" | "sub" | "max" | "select_n" if not math.prod(shape) > 1:
                return max(map(self.power, op.inputs))
            case name if name in _KEEPS_VALUES or name == "neg":
                return self.power(op.inputs[0])
        return 0


def mean_in(program: Program, observed: Collection[int]) -> Mean:
    """`observed` are the inputs that have rows."""
    linear = _Linear(program, observed)
    parts = list(linear.parts())
    if not parts or any(part.power >= 0 for part in parts):
        return Mean.NO
    is_telling = max(linear.counts, default=0) >= _FEWEST_TELLING
    return Mean.YES if is_telling and all(p.is_one_of_several for p in parts) else Mean.PERHAPS


def crossed_rows(program: Program, observed: Collection[int]) -> int | None:
    """The n of any n x n terms in which the rows of some data meet all the rows of other data.

    A pairwise likelihood is not among these, since it has the same data along both axes.
    """
    for op in program.ops:
        if len(op.inputs) != 2 or op.name == "dot_general":
            continue
        left, right = map(program.shape, op.inputs)
        if not (len(left) == 2 and min(left) == 1 < max(left) and right == left[::-1]):
            continue
        down, across = (program.upstream([slot]).intersection(observed) for slot in op.inputs)
        square, reached = program.shape(op.outputs[0]), program.downstream(op.outputs)
        if down and across and down.isdisjoint(across):
            parts = _Linear(program, observed).parts()
            if any(part.slot in reached and program.shape(part.slot) == square for part in parts):
                return square[0]
    return None
