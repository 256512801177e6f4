"""A flat list of operations, made from a jaxpr, that is easy to analyse, edit and run.

Values live in numbered slots. Nested `jit` calls are inlined, captured arrays become
inputs, and repeated operations are merged.
"""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from mlejax.arrays import Array, Shape
from mlejax.trace import jax_internals
from mlejax.trace.jax_internals import CUSTOM_RULES, Jaxpr, Params, bodies, called_jaxpr, type_of

Arrays = Sequence[Array]
Scalar = np.number | np.bool_
Apply = Callable[..., Any]  # (*operands, **params) -> one result, or a list of them


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype

    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


Typed = Type | Array | jax.ShapeDtypeStruct  # whatever has a shape and a dtype


class Op(NamedTuple):
    name: str
    apply: Apply
    params: Params
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    origin: core.JaxprEqn | None = None  # the equation that says where the user wrote it
    has_effects: bool = False

    def run(self, *operands: ArrayLike) -> Sequence[jax.Array]:
        result = self.apply(*operands, **self.params)
        return result if isinstance(result, list | tuple) else [result]

    def location(self) -> str:
        """The user's line that made this operation, as `` (file, line n)``."""
        return jax_internals.user_line(self.origin) if self.origin else ""


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[int, ...]
    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    types: Mapping[int, Type]
    literals: Mapping[int, Scalar]

    def __call__(self, *arguments: ArrayLike) -> list[jax.Array]:
        values: dict[int, Any] = {**self.literals, **dict(zip(self.inputs, arguments, strict=True))}
        for op in self.ops:
            values.update(zip(op.outputs, op.run(*(values[i] for i in op.inputs)), strict=True))
        return [values[slot] for slot in self.outputs]

    @cached_property
    def producers(self) -> dict[int, Op]:
        return {slot: op for op in self.ops for slot in op.outputs}

    @cached_property
    def moving(self) -> set[int]:
        """The slots that depend on the first input, which holds the parameters."""
        return self.downstream(self.inputs[:1])

    def shape(self, slot: int) -> Shape:
        return self.types[slot].shape

    def size(self, slot: int) -> int:
        return math.prod(self.shape(slot))

    def literal_behind(self, slot: int, through: Container[str]) -> Scalar | None:
        """The literal, if any, that reaches `slot` `through` operations of these names."""
        while (op := self.producers.get(slot)) and op.name in through:
            slot = op.inputs[0]
        return self.literals.get(slot)

    def differentiated(self) -> "Program":
        """Only the operations that derivatives pass through: to analyse, not to run."""
        return replace(self, ops=tuple(op for op in self.ops if op.name != "stop_gradient"))

    def edited(self, edit: Callable[[Op], Op]) -> "Program":
        return replace(self, ops=tuple(map(edit, self.ops)))

    @cached_property
    def key(self) -> tuple[Hashable, ...]:
        """Equal for two programs exactly when they compute the same values the same way."""
        number = {slot: i for i, slot in enumerate(self.inputs)}

        def name(slot: int) -> Hashable:
            return _frozen(self.literals[slot]) if slot in self.literals else number[slot]

        steps = []
        for op in self.ops:
            steps.append((op.name, _frozen_params(op), tuple(map(name, op.inputs))))
            for slot in op.outputs:
                number[slot] = len(number)
        signature = tuple(self.types[slot] for slot in self.inputs)
        return signature, tuple(steps), tuple(map(name, self.outputs))

    def section(self, inputs: Iterable[int], outputs: Iterable[int]) -> "Program":
        """The operations that lead from the slots `inputs` to the slots `outputs`."""
        inputs, outputs = tuple(inputs), tuple(outputs)
        given = set(inputs)
        needed, kept = set(outputs) - given, []
        for op in reversed(self.ops):
            if op.has_effects or not needed.isdisjoint(op.outputs):
                kept.append(op)
                needed.update(slot for slot in op.inputs if slot not in given)
        return replace(self, inputs=inputs, ops=tuple(reversed(kept)), outputs=outputs)

    def downstream(self, sources: Iterable[int]) -> set[int]:
        """The slots that depend on any of `sources`, those included."""
        reached = set(sources)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached

    def upstream(self, targets: Iterable[int]) -> set[int]:
        """The slots that any of `targets` depend on, those included."""
        reached = set(targets)
        for op in reversed(self.ops):
            if not reached.isdisjoint(op.outputs):
                reached.update(op.inputs)
        return reached

    def all_ops(self) -> Iterator[tuple["Program", Op]]:
        """Every operation with its program, those inside loops and branches included."""
        for op in self.ops:
            yield self, op
            for body in bodies(op.params):
                yield from flatten(body)[0].all_ops()


@dataclass
class Builder:
    """Collects the operations of a new program, or adds to those of an old one."""

    ops: list[Op] = field(default_factory=list)
    types: dict[int, Type] = field(default_factory=dict)
    literals: dict[int, Scalar] = field(default_factory=dict)
    captured: dict[int, Array] = field(default_factory=dict)
    seen: dict[Hashable, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def extending(cls, program: Program) -> "Builder":
        return cls(list(program.ops), dict(program.types), dict(program.literals))

    def slot(self, value: Typed) -> int:
        self.types[len(self.types)] = Type(tuple(value.shape), value.dtype)
        return len(self.types) - 1

    def constant(self, value: ArrayLike, aval: Typed) -> int:
        """A literal for a plain scalar; a new input for anything else."""
        is_literal = aval.shape == () and not isinstance(value, jax.Array)
        own: Any = np.asarray(value, aval.dtype)[()] if is_literal else value
        key = _frozen(own) if is_literal else id(own)
        if key not in self.seen:
            self.seen[key] = (self.slot(aval),)
            (self.literals if is_literal else self.captured)[self.seen[key][0]] = own
        return self.seen[key][0]

    def add(self, op: Op, results: Iterable[Typed]) -> tuple[int, ...]:
        """Append `op`, giving it output slots typed like `results`, unless it is there."""
        key = object() if op.has_effects else (op.name, op.inputs, _frozen_params(op))
        if key not in self.seen:
            self.seen[key] = tuple(map(self.slot, results))
            self.ops.append(op._replace(outputs=self.seen[key]))
        return self.seen[key]

    def inline(
        self, closed: Jaxpr, inputs: Sequence[int], keep_rules: bool, caller: core.JaxprEqn | None
    ) -> list[int]:
        jaxpr, consts = jax_internals.opened(closed)
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            slots[var] = self.constant(value, type_of(var))

        def read(var: core.Var | core.Literal) -> int:
            if isinstance(var, core.Literal):
                return self.constant(var.val, type_of(var))
            return slots[var]

        for eqn in jaxpr.eqns:
            name, operands = eqn.primitive.name, tuple(map(read, eqn.invars))
            # JAX caches its own functions' bodies, so only the call site is this user's.
            origin = caller or eqn
            results: Sequence[int]
            if jax_internals.is_plain_call(eqn) or (name in CUSTOM_RULES and not keep_rules):
                body = called_jaxpr(eqn.params)
                call_site = origin if jax_internals.is_library(body) else None
                results = self.inline(body, operands, keep_rules, call_site)
            elif name == "convert_element_type" and (
                eqn.params["new_dtype"] == self.types[operands[0]].dtype
            ):
                results = operands
            else:
                apply = partial(jax_internals.bind, eqn.primitive)
                op = Op(name, apply, eqn.params, operands, (), origin, bool(eqn.effects))
                results = self.add(op, map(type_of, eqn.outvars))
            slots.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def program(self, inputs: Iterable[int], outputs: Iterable[int]) -> Program:
        whole = Program((), tuple(self.ops), (), self.types, self.literals)
        return whole.section(inputs, outputs)


def flatten(closed: Jaxpr, keep_rules: bool = True) -> tuple[Program, list[Array]]:
    """A jaxpr as a program, and the captured arrays, which are the program's last inputs.

    A program that will not be differentiated again can drop custom derivative rules.
    """
    builder = Builder()
    inputs = [builder.slot(type_of(var)) for var in jax_internals.opened(closed)[0].invars]
    outputs = builder.inline(closed, inputs, keep_rules, None)
    return builder.program([*inputs, *builder.captured], outputs), list(builder.captured.values())


def edit_everywhere(program: Program, edit: Callable[[Program, Op], Op]) -> Program:
    """Put each operation, those in loops and branches too, through ``edit(its program, op)``."""

    def edited(value: object) -> object:
        if type(value) is tuple:
            return tuple(map(edited, value))
        if not isinstance(value, core.ClosedJaxpr):
            return value
        inner, captured = flatten(value, keep_rules=False)
        inner = edit_everywhere(inner, edit)
        new = jax.make_jaxpr(lambda *operands: inner(*operands, *captured))(*value.in_avals)
        return value if new.consts else new  # a body cannot take on new constants

    def with_edited_bodies(op: Op) -> Op:
        if op.name not in jax_internals.CONTROL_FLOW:
            return op
        return op._replace(params={name: edited(value) for name, value in op.params.items()})

    outer = program.edited(with_edited_bodies)
    return outer.edited(partial(edit, outer))


def _frozen_params(op: Op) -> Hashable:
    if op.name in CUSTOM_RULES:
        # The rule is a new object at every trace; the function it belongs to stands for it.
        body = called_jaxpr(op.params)
        return jax_internals.function_source(body), _frozen(body)
    return tuple(map(_frozen, op.params.values()))


def _frozen(value: object) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_frozen, value))
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return value.dtype, value.shape, np.asarray(value).tobytes()
    if isinstance(value, Program):
        return value.key
    if isinstance(value, Jaxpr):
        program, captured = flatten(value)
        return program.key, _frozen(captured)
    try:
        hash(value)
    except TypeError:
        return object()  # which equals nothing else
    return value
