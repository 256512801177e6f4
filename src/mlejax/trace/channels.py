"""Finding the few numbers through which the parameters reach each row.

These *channels* are linear predictors ``X @ b``, lookups ``effect[group]`` and plain scalars,
where `b`, `effect` and the scalars may be any functions of the parameters. With few of them,
each row is differentiated in its channels alone, and the Hessian is assembled as X'WX.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from mlejax.trace.program import Op, Program
from mlejax.trace.row_rules import ELEMENTWISE, RESHAPING
from mlejax.trace.rows import RowForm

_FEW = 32  # numbers in a row input that is worth computing beside the rows


class Channel(NamedTuple):
    """A value in the row program whose elements are channels."""

    slot: int
    row_input: int  # the slot that holds its coefficients
    design: int | None = None  # the slot of the row's predictors or index; None for scalars
    axis: int = 0  # of the coefficients that runs along the predictors
    lookup: Op | None = None


@dataclass(frozen=True, eq=False)
class Channels:
    form: RowForm  # in which they were found
    sources: tuple[Channel, ...]
    fixed: tuple[int, ...]  # the row program's inputs that involve no parameter
    row: Program  # (*sources, *those of `fixed` that it reads) -> terms
    designs: Program  # (*fixed) -> the design of each channel that has one

    @cached_property
    def owners(self) -> list[Channel]:
        """For each scalar channel, the entry of `sources` that it is an element of."""
        return [channel for channel in self.sources for _ in range(self.row.size(channel.slot))]

    @cached_property
    def edges(self) -> list[int]:
        """Where each channel's coefficients begin in the vector of all of them, and the end."""
        size = self.row.size
        counts = (size(c.row_input) // (1 if c.lookup else size(c.slot)) for c in self.owners)
        return [0, *accumulate(counts)]

    @cached_property
    def spans(self) -> list[slice]:
        """Of each channel's coefficients, in that vector."""
        return [slice(*ends) for ends in pairwise(self.edges)]

    @property
    def count(self) -> int:
        return len(self.owners)

    @property
    def has_designs(self) -> bool:
        return any(channel.design is not None for channel in self.sources)

    @property
    def others(self) -> tuple[int, ...]:
        """The inputs of `row` that are not channels."""
        return self.row.inputs[len(self.sources) :]

    def widest_use(self, most: int) -> str:
        """Why these channels are too many, naming the operation that brings in most of them."""
        row = self.row
        inputs = [s for s in row.inputs if self.count > most or len(row.shape(s)) > 1]
        widest = max(inputs, key=row.size, default=-1)
        for op in row.ops:
            if widest in op.inputs:
                where, size = f"`{op.name}`{op.location()}", row.size(widest)
                return f"{where} brings {size} numbers into each row other than as X @ b"
        return "the work on each row is too long to unroll"


@lru_cache(64)
def find_channels(form: RowForm) -> Channels:
    row, row_inputs = form.row, form.moving_inputs
    moving = row.downstream(row_inputs)
    sources = [channel for op in row.ops if (channel := _channel(row, op, row_inputs, moving))]
    used = row.section([channel.slot for channel in sources], row.outputs)
    read = {slot for op in used.ops for slot in op.inputs}.union(row.outputs)
    sources += [Channel(slot, slot) for slot in row.inputs if slot in row_inputs and slot in read]
    fixed = tuple(slot for slot in row.inputs if slot not in row_inputs)
    inputs = [channel.slot for channel in sources] + [slot for slot in fixed if slot in read]
    designs = row.section(fixed, [c.design for c in sources if c.design is not None])
    return Channels(form, tuple(sources), fixed, row.section(inputs, row.outputs), designs)


def _channel(row: Program, op: Op, row_inputs: set[int], moving: set[int]) -> Channel | None:
    if op.name == "gather" and op.inputs[0] in row_inputs and op.inputs[1] not in moving:
        return Channel(op.outputs[0], op.inputs[0], op.inputs[1], lookup=op)
    product = row.producers.get(op.inputs[0], op) if op.name == "reduce_sum" else op
    if product.name != ("dot_general" if product is op else "mul"):
        return None
    for side, (design, row_input) in enumerate((product.inputs, product.inputs[::-1])):
        if row_input not in row_inputs or design in moving or len(row.shape(design)) != 2:
            continue
        if product is not op:  # (X * b).sum(1)
            if row.shape(row_input) == row.shape(design) and len(op.params["axes"]) == 1:
                return Channel(op.outputs[0], row_input, design, op.params["axes"][0])
            continue
        summed, batched = op.params["dimension_numbers"]
        if len(summed[0]) == 1 and not batched[0]:
            return Channel(op.outputs[0], row_input, design, summed[1 - side][0])
    return None


def with_earliest_inputs(form: RowForm) -> RowForm:
    """`form` with the arithmetic on small row inputs done in the row, unless that adds channels.

    A normal's sigma, its square and its log are then one channel and not three.
    """
    before_rows, row = form.before_rows, form.row
    moving, size = before_rows.moving, before_rows.size
    coefficients = {s.row_input for s in find_channels(form).sources if s.design is not None}

    def origins(slots: Iterable[int]) -> list[int]:
        wanted = set(slots)
        for op in reversed(before_rows.ops):
            slot, is_arithmetic = op.outputs[0], op.name in ELEMENTWISE or op.name in RESHAPING
            if slot in wanted and is_arithmetic and size(slot) <= _FEW and slot not in coefficients:
                wanted = wanted.union(op.inputs) - {slot}
        return sorted(wanted - before_rows.literals.keys())

    row_inputs = row.inputs[: form.row_inputs]
    earliest = origins(row_inputs)
    own = moving.intersection(row_inputs)
    if sum(map(size, moving.intersection(earliest))) > sum(map(size, own)):
        earliest = sorted({*origins(set(row_inputs) - moving), *own})
    joined = replace(row, ops=before_rows.ops + row.ops)
    row = joined.section([*earliest, *form.column_slots], row.outputs)
    scalars = before_rows.outputs[form.row_inputs :]
    before_rows = before_rows.section(before_rows.inputs, [*earliest, *scalars])
    return replace(form, before_rows=before_rows, row=row, row_inputs=len(earliest))
