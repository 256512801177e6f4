"""Whether the function uses a column of codes as an index or as a number."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mlejax.data.codes import Usage
from mlejax.trace.capture import Capture
from mlejax.trace.jax_internals import Jaxpr, bodies, wraps_negatives
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.narrow import COMPARISONS, REARRANGING
from mlejax.trace.program import Op, Program, flatten
from mlejax.trace.row_rules import ELEMENTWISE

_LOOKUPS = ("gather", "dynamic_slice", "dynamic_update_slice", "own_row_lookup")
_SHIFTS = ("add", "sub", "max", "min", "clamp", "select_n", "pad")  # which keep codes as codes


class _Codes(NamedTuple):
    """A value that is made from the codes of one leaf."""

    label: str
    axis: int | None = 0  # its place in an index of several parts; None if mixed with other values


class _Uses:
    def __init__(self) -> None:
        self.computed_with, self.compared = set[str](), set[str]()
        self.partners = defaultdict[str, set[str]](set)  # compared with each other
        # By an array and its shape: the codes that index it.
        self.lookups = defaultdict[tuple, set[_Codes]](set)


def usages(traced: Capture | Likelihood, labels: Collection[str]) -> dict[str, Usage]:
    """For the leaves of the data that have these `labels`."""
    program, uses = traced.program if isinstance(traced, Capture) else traced.terms.program, _Uses()
    given = zip(program.inputs[1:], traced.labels, strict=False)
    captured = list(zip(program.inputs[1:], traced.arrays, strict=True))[len(traced.labels) :]
    ranges = {
        slot
        for slot, array in captured
        if isinstance(array, np.ndarray) and np.array_equal(array.ravel(), np.arange(array.size))
    }
    sources = {slot: {_Codes(name)} for slot, name in given if name in labels}
    left = _follow(program, sources, ranges, uses)
    uses.computed_with.update(codes.label for own in left for codes in own)
    neighbours = defaultdict[str, set[tuple[str, int]]](set)
    lengths: dict[str, int] = {}
    for (*_, shape), indices in uses.lookups.items():
        for label, axis in indices:
            if shape and not axis:
                lengths[label] = min(lengths.get(label, shape[0]), min(shape))
        for one, other in ((a, b) for a in indices for b in indices if a.label != b.label):
            if one.axis == other.axis:
                uses.partners[one.label].add(other.label)
            elif len(set(shape)) == 1:
                neighbours[one.label].add((other.label, shape[0]))
    return {
        k: Usage(
            k in uses.computed_with,
            k in uses.compared,
            frozenset(uses.partners[k]),
            frozenset(neighbours[k]),
            lengths.get(k, 0),
        )
        for k in labels
    }


def _follow(
    program: Program, given: Mapping[int, set[_Codes]], ranges: set[int], uses: _Uses
) -> list[set[_Codes]]:
    """Note each use of the `given` codes, and return those that reach each output.

    `ranges` are the slots that hold 0, 1, 2..., as `one_hot` compares its codes with.
    """
    held: defaultdict[int, set[_Codes]] = defaultdict(set, given)
    for op in program.ops:
        if op.name == "iota" or (op.name in REARRANGING and op.inputs[0] in ranges):
            ranges = ranges.union(op.outputs)
        operands = [held[slot] for slot in op.inputs]
        if not any(operands):
            continue
        if op.name in COMPARISONS:
            _note_comparison(program, op, operands, ranges, uses)
        elif inner := bodies(op.params) if not op.name.startswith("scatter") else ():
            for body in inner:
                for slot, codes in zip(op.outputs, _inside(body, operands, uses), strict=False):
                    held[slot] |= codes
        else:
            passed = _passed_on(program, op, operands, uses)
            held.update({slot: set(passed) for slot in op.outputs})
    return [held[slot] for slot in program.outputs]


def _inside(body: Jaxpr, operands: list[set[_Codes]], uses: _Uses) -> list[set[_Codes]]:
    inner, captured = flatten(body)
    inputs = inner.inputs[: len(inner.inputs) - len(captured)]
    given = dict(zip(reversed(inputs), reversed(operands), strict=False))
    return _follow(inner, {slot: set(codes) for slot, codes in given.items()}, set(), uses)


def _note_comparison(
    program: Program, op: Op, operands: list[set[_Codes]], ranges: set[int], uses: _Uses
) -> None:
    first, second = operands
    if first and second:
        for one, other in ((first, second), (second, first)):
            for codes in one:
                uses.partners[codes.label].update(partner.label for partner in other)
    elif op.name in ("eq", "ne") and not ranges.isdisjoint(op.inputs):
        table = next(slot for slot in op.inputs if slot in ranges)
        uses.lookups[id(program), table, ()] |= {c for c in first | second if c.axis is not None}
    elif not _wraps_index(program, op):
        uses.compared.update(codes.label for codes in first | second)


def _wraps_index(program: Program, test: Op) -> bool:
    """Every lookup compares its index with 0, to count a negative one from the end."""
    readers = (op for op in program.ops if test.outputs[0] in op.inputs)
    is_wrap = (wraps_negatives(op, program.producers, program.literals) for op in readers)
    return test.name == "lt" and program.literals.get(test.inputs[1]) == 0 and all(is_wrap)


def _passed_on(program: Program, op: Op, operands: list[set[_Codes]], uses: _Uses) -> set[_Codes]:
    """The codes that the result of `op` still holds."""
    everything = set().union(*operands)
    if op.name in _LOOKUPS or op.name.startswith("scatter"):
        shape = program.shape(op.inputs[0])
        has_updates = op.name.startswith("scatter") or op.name == "dynamic_update_slice"
        updates = operands.pop(2 if op.name.startswith("scatter") else 1) if has_updates else set()
        for table in _sources(program, op.inputs[0]):
            for axis, codes in enumerate(operands[1:]):
                indices = {c._replace(axis=c.axis + axis) for c in codes if c.axis is not None}
                uses.lookups[id(program), table, shape] |= indices
        return operands[0] | updates
    if op.name == "concatenate" and all(program.shape(s)[-1] == 1 for s in op.inputs):
        return {c._replace(axis=axis) for axis, codes in enumerate(operands) for c in codes}
    if op.name == "select_n":
        return set().union(*operands[1:])
    is_shift = op.name in _SHIFTS and sum(s not in program.literals for s in op.inputs) == 1
    if op.name in REARRANGING or is_shift:
        return everything
    if all(program.types[slot].dtype.kind in "iu" for slot in op.outputs):  # as in ``a * 3 + b``
        return {codes._replace(axis=None) for codes in everything}
    if op.name != "is_finite":
        uses.computed_with.update(codes.label for codes in everything)
    return set()


def _sources(program: Program, slot: int) -> Iterator[int]:
    """An array, and those of its shape that it is an elementwise function of."""
    pending, seen, shape = [slot], set[int](), program.shape(slot)
    while pending:
        if (slot := pending.pop()) not in seen:
            seen.add(slot)
            yield slot
            if (op := program.producers.get(slot)) and op.name in ELEMENTWISE:
                pending += [own for own in op.inputs if program.shape(own) == shape]
