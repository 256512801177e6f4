"""Finding the few numbers through which the parameters reach each row.

These *channels* are linear predictors ``X @ b``, lookups ``effect[group]`` and plain scalars,
where `b`, `effect` and the scalars may be any functions of the parameters. With few of them,
each row is differentiated in its channels alone, and the Hessian is assembled as X'WX.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from mlejax.trace.program import Op, Program
from mlejax.trace.row_rules import ELEMENTWISE
from mlejax.trace.rows import RowForm

_RESHAPING = ("broadcast_in_dim", "reshape", "squeeze")
_FEW = 32  # numbers in a link that is worth computing beside the rows


class Channel(NamedTuple):
    """A value in the row program whose elements are channels."""

    slot: int
    link: int  # the slot that holds its coefficients
    design: int | None = None  # the slot of the row's predictors or index; None for scalars
    axis: int = 0  # of the coefficients that runs along the predictors
    lookup: Op | None = None


@dataclass(frozen=True, eq=False)
class Channels:
    sources: tuple[Channel, ...]
    fixed: tuple[int, ...]  # the row program's inputs that involve no parameter
    row: Program  # (*sources, *those of `fixed` that it reads) -> terms
    designs: Program  # (*fixed) -> the design of each source that has one

    @cached_property
    def owners(self) -> list[Channel]:
        """The source of each channel."""
        return [source for source in self.sources for _ in range(self._size(source.slot))]

    @cached_property
    def edges(self) -> list[int]:
        """Where each channel's coefficients begin in the vector of all of them, and the end."""
        counts = (
            self._size(s.link) // (1 if s.lookup else self._size(s.slot)) for s in self.owners
        )
        return [0, *accumulate(counts)]

    @property
    def count(self) -> int:
        return sum(self._size(source.slot) for source in self.sources)

    def _size(self, slot: int) -> int:
        return math.prod(self.row.types[slot].shape)

    def widest_use(self, most: int) -> str:
        """Why these channels are too many, naming the operation that brings in most of them."""
        types = self.row.types
        inputs = [
            slot for slot in self.row.inputs if self.count > most or len(types[slot].shape) > 1
        ]
        widest = max(inputs, key=lambda slot: math.prod(types[slot].shape), default=None)
        for op in self.row.ops:
            if widest in op.inputs:
                size = math.prod(types[widest].shape)
                where = f"`{op.name}`{op.location()}"
                return f"{where} brings {size} numbers into each row other than as X @ b"
        return "the work on each row is too long to unroll"


@lru_cache(64)
def find_channels(form: RowForm) -> Channels:
    row = form.row
    row_inputs = form.moving_inputs
    moving = row.downstream(row_inputs)
    found = (_source(form, op, row_inputs, moving) for op in row.ops)
    sources = [source for source in found if source]
    used = row.section([source.slot for source in sources], row.outputs)
    read = {slot for op in used.ops for slot in op.inputs}.union(row.outputs)
    sources += [Channel(link, link) for link in row.inputs if link in row_inputs and link in read]
    fixed = [slot for slot in row.inputs if slot not in row_inputs]
    inputs = [source.slot for source in sources] + [slot for slot in fixed if slot in read]
    designs = [source.design for source in sources if source.design is not None]
    return Channels(
        tuple(sources), tuple(fixed), row.section(inputs, row.outputs), row.section(fixed, designs)
    )


def _source(form: RowForm, op: Op, row_inputs: set[int], moving: set[int]) -> Channel | None:
    types, product = form.row.types, op
    if op.name == "gather" and op.inputs[0] in row_inputs and op.inputs[1] not in moving:
        return Channel(op.outputs[0], op.inputs[0], op.inputs[1], lookup=op)
    if op.name == "reduce_sum" and op.inputs[0] in form.row.producers:
        product = form.row.producers[op.inputs[0]]
    if product.name != ("dot_general" if product is op else "mul"):
        return None
    for side in (0, 1):
        design, link = product.inputs[side], product.inputs[1 - side]
        if link not in row_inputs or design in moving or len(types[design].shape) != 2:
            continue
        if product is not op:  # (X * b).sum(1)
            if types[link].shape == types[design].shape and len(op.params["axes"]) == 1:
                return Channel(op.outputs[0], link, design, op.params["axes"][0])
            continue
        summed, batched = op.params["dimension_numbers"]
        if len(summed[0]) == 1 and not batched[0]:
            return Channel(op.outputs[0], link, design, summed[1 - side][0])
    return None


def with_earliest_inputs(form: RowForm) -> RowForm:
    """`form` with the arithmetic on small row inputs done in the row, unless that adds channels.

    A normal's sigma, its square and its log are then one channel and not three.
    """
    before_rows, row = form.before_rows, form.row
    moving = before_rows.downstream(before_rows.inputs[:1])
    coefficients = {s.link for s in find_channels(form).sources if s.design is not None}

    def size(slot: int) -> int:
        return math.prod(before_rows.types[slot].shape)

    def origins(slots: Iterable[int]) -> list[int]:
        wanted = set(slots)
        for op in reversed(before_rows.ops):
            slot, is_arithmetic = op.outputs[0], op.name in ELEMENTWISE or op.name in _RESHAPING
            if slot in wanted and is_arithmetic and size(slot) <= _FEW and slot not in coefficients:
                wanted = wanted.union(op.inputs) - {slot}
        return sorted(wanted - before_rows.literals.keys())

    row_inputs = row.inputs[: form.row_inputs]
    earliest = origins(row_inputs)
    if sum(map(size, moving.intersection(earliest))) > sum(
        map(size, moving.intersection(row_inputs))
    ):
        earliest = sorted({*origins(set(row_inputs) - moving), *moving.intersection(row_inputs)})
    joined = replace(row, ops=before_rows.ops + row.ops)
    return replace(
        form,
        before_rows=before_rows.section(
            before_rows.inputs, [*earliest, *before_rows.outputs[form.row_inputs :]]
        ),
        row=joined.section([*earliest, *row.inputs[form.row_inputs :]], row.outputs),
        row_inputs=len(earliest),
    )
