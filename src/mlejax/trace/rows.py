"""Proving that rows are independent, and deriving the program of a single row.

The proof runs backwards from the terms. Each operation either shows which of its operands
carry the same rows, or stops the proof. It succeeds if no value that has rows is ever
needed whole, and no parameter has rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from mlejax.arrays import Array
from mlejax.trace.jax_internals import called_jaxpr, function_source, is_library
from mlejax.trace.program import Op, Program, Type, flatten
from mlejax.trace.row_rules import RULES, one_row
from mlejax.trace.terms import Terms

_DERIVATIVE_ORDERS = 2
Values = Sequence[jax.Array]


class NoProof(Exception):
    """Says which operation, on which of the user's lines, may mix rows."""


@dataclass(frozen=True, eq=False)
class RowForm:
    """The likelihood as ``sum(row(*row_inputs, *one row of data)) + sum(scalars)``."""

    count: int
    before_rows: Program  # (x, *arrays without rows) -> (*row_inputs, *scalars)
    row: Program  # (*row_inputs, *arrays with rows) -> terms; every row axis has length 1
    row_axes: Mapping[int, int]  # of the slots in `row`
    row_inputs: int
    tables: tuple[int, ...]  # positions of the arrays without rows
    columns: tuple[tuple[int, int], ...]  # position and row axis of each array with rows

    @property
    def moving_inputs(self) -> set[int]:
        """The slots of the row inputs that depend on the parameters."""
        return self.before_rows.moving.intersection(self.row.inputs[: self.row_inputs])

    @property
    def column_slots(self) -> tuple[int, ...]:
        return self.row.inputs[self.row_inputs :]

    @property
    def width(self) -> int:
        """The numbers in one row of the data."""
        return sum(map(self.row.size, self.column_slots))

    def shaped(self, values: Sequence[Array]) -> list[jax.Array]:
        """One row of each column, with its row axis put back."""
        return list(map(jnp.reshape, values, [self.row.shape(s) for s in self.column_slots]))

    def row_term(self, row_inputs: Sequence[Array], values: Sequence[Array]) -> jax.Array:
        """The total of one row's terms."""
        results = self.row(*row_inputs, *self.shaped(values))
        return jnp.concatenate([jnp.ravel(result) for result in results]).sum()


def prove_rows(terms: Terms) -> RowForm:
    """The row form of `terms`. Raises `NoProof` where rows may depend on each other."""
    program = terms.program
    counts = {shape[0] for shape in terms.shapes}
    if len(counts) != 1:
        reason = "the samples differ in length" if counts else "the result is not a sum over rows"
        raise NoProof(reason)
    samples, scalars = program.outputs[: terms.samples], program.outputs[terms.samples :]
    row, axes = _single_row(program, dict.fromkeys(samples, 0), scalars, _DERIVATIVE_ORDERS)
    x, *arrays = program.inputs
    if x in axes:
        raise NoProof("there is a parameter for each row")
    columns = [slot for slot in arrays if slot in axes]
    if not columns:
        raise NoProof("the terms do not come from rows of data")
    tables = [slot for slot in arrays if slot not in axes]
    return RowForm(
        count=counts.pop(),
        before_rows=program.section([x, *tables], [*row.inputs, *scalars]),
        row=replace(row, inputs=(*row.inputs, *columns), outputs=samples),
        row_axes=axes,
        row_inputs=len(row.inputs),
        tables=tuple(map(arrays.index, tables)),
        columns=tuple((arrays.index(slot), axes[slot]) for slot in columns),
    )


def _single_row(
    program: Program, demanded: Mapping[int, int], also_needed: Sequence[int], orders: int
) -> tuple[Program, dict[int, int]]:
    """The operations on rows for one row, with their other operands as inputs; and the row axes."""
    axes, ops = dict(demanded), []
    row_inputs: dict[int, Op] = {}
    whole: dict[int, Op | None] = dict.fromkeys(also_needed)
    for op in reversed(program.ops):
        if op.has_effects:
            raise _obstacle(op, "has a side effect")
        wanted = {axes[slot] for slot in op.outputs if slot in axes}
        if not wanted:
            whole.update(dict.fromkeys(op.inputs, op))
            continue
        if op.name == "custom_jvp_call":
            # What only the derivative rule reads, or nothing does, follows arrays of its shape.
            like = {program.shape(slot): axes[slot] for slot in op.outputs if slot in axes}
            guesses = [like.get(program.shape(slot)) for slot in (*op.inputs, *op.outputs)]
            results = list(map(axes.get, op.outputs, guesses[len(op.inputs) :]))
            new, sources = _custom_rule(op, results, guesses, orders)
        else:
            new, sources = _by_rule(program, op, wanted)
            axes.update(dict.fromkeys(op.outputs, wanted.pop()))
        ops.append(new)
        for slot, axis in zip(op.inputs, sources, strict=True):
            if axis is None:
                whole[slot] = row_inputs[slot] = op
            elif axes.setdefault(slot, axis) != axis:
                raise _obstacle(op, "pairs each row with the others")
    for slot in sorted(whole.keys() & axes.keys()):
        raise _obstacle(whole[slot] or program.producers[slot], "reads all rows at once")
    types = dict(program.types)
    for slot, axis in axes.items():
        types[slot] = Type(one_row(types[slot].shape, axis), types[slot].dtype)
    inputs = tuple(slot for slot in reversed(row_inputs) if slot not in program.literals)
    return Program(inputs, tuple(reversed(ops)), (), types, program.literals), axes


def _by_rule(program: Program, op: Op, wanted: set[int]) -> tuple[Op, Sequence[int | None]]:
    if op.name not in RULES:
        raise _obstacle(op, "is not known to keep rows apart")
    shapes = [program.shape(slot) for slot in op.inputs]
    out = program.shape(op.outputs[0])
    found = RULES[op.name](op, shapes, out, min(wanted)) if len(wanted) == 1 else None
    if found is None:
        raise _obstacle(op, "mixes rows or depends on their position")
    sources, changes = found
    return op._replace(params={**op.params, **changes}), sources


def _obstacle(op: Op, reason: str) -> NoProof:
    return NoProof(f"`{op.name}`{op.location()} {reason}")


def _inner_row(
    program: Program, output_axes: Sequence[int | None], orders: int
) -> tuple[Program, list[int | None]]:
    """A called program for one row, and the row axes of its inputs."""
    pairs = list(zip(program.outputs, output_axes, strict=True))
    demanded = {slot: axis for slot, axis in pairs if axis is not None}
    whole = [slot for slot, axis in pairs if axis is None]
    row, axes = _single_row(program, demanded, whole, orders)
    rewritten = {op.outputs: op for op in row.ops}
    single = replace(program, types=row.types).edited(lambda op: rewritten.get(op.outputs, op))
    return single, [axes.get(slot) for slot in program.inputs]


def _custom_rule(
    op: Op, output_axes: list[int | None], guesses: list[int | None], orders: int
) -> tuple[Op, Sequence[int | None]]:
    """A function with its own derivative rule, for one row. The rule needs a proof too."""
    original = called_jaxpr(op.params)
    body, captured = flatten(original)
    if captured:
        raise _obstacle(op, "captures an array")
    single, sources = _inner_row(body, output_axes, orders)
    read = body.upstream(body.outputs)
    sources = [sources[i] if slot in read else guesses[i] for i, slot in enumerate(body.inputs)]
    types = [body.types[slot] for slot in body.inputs]

    def derivative(moving: list[int]) -> Callable[..., list[jax.Array]]:
        program, constants = _traced_rule(op, types, moving)
        rule, axes = _inner_row(program, output_axes * 2, orders - 1)
        expected = [*sources, *(sources[i] for i in moving), *[None] * len(constants)]
        used = rule.upstream(rule.outputs)
        if any(s in used and a != b for s, a, b in zip(rule.inputs, axes, expected, strict=True)):
            raise _obstacle(op, "has a derivative rule that mixes rows")
        return lambda *operands: rule(*operands, *constants)

    if orders > 0 and not is_library(original):
        floats = [i for i, kind in enumerate(types) if jnp.issubdtype(kind.dtype, jnp.floating)]
        derivative(floats[op.params["num_consts"] :])

    def apply(*operands: jax.Array, body: Program, source: str) -> Values:
        function: jax.custom_jvp[Values] = jax.custom_jvp(body.__call__)

        def rule(primals: Values, tangents: Values) -> tuple[Values, Values]:
            moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
            results = derivative(moving)(*primals, *(tangents[i] for i in moving))
            return results[: len(op.outputs)], results[len(op.outputs) :]

        function.defjvp(rule, symbolic_zeros=True)
        return function(*operands)

    params = {"body": single, "source": function_source(original)}
    return op._replace(name="custom_row", apply=apply, params=params), sources


def _traced_rule(op: Op, types: list[Type], moving: list[int]) -> tuple[Program, list[Array]]:
    """``(*operands, *tangents of the moving ones) -> (*results, *their tangents)``."""

    def forward(*inputs: jax.Array) -> list[jax.Array]:
        operands, tangents = inputs[: len(types)], inputs[len(types) :]

        def call(*moved: jax.Array) -> Sequence[jax.Array]:
            given = dict(zip(moving, moved, strict=True))
            return op.run(*(given.get(i, operand) for i, operand in enumerate(operands)))

        results, slopes = jax.jvp(call, tuple(operands[i] for i in moving), tangents)
        return [*results, *slopes]

    abstract = [kind.abstract() for kind in (*types, *(types[i] for i in moving))]
    return flatten(jax.make_jaxpr(forward)(*abstract))
