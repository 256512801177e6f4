"""Rewriting a program on tiny arrays as a program on single numbers.

Run on whole columns, the result is purely elementwise, which compilers fuse and vectorise.
On the way the zeros of a sparse Hessian vanish and its two triangles become one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from mlejax.arrays import Array, PyTree, Shape
from mlejax.trace.program import Apply, Builder, Op, Program, Type, flatten
from mlejax.trace.row_rules import ELEMENTWISE

LARGEST_UNROLLED = 32  # elements of an input; a larger one can only be looked up in
_MOST_OPERATIONS = 40_000
_BINARY = {
    "add": lax.add,
    "mul": lax.mul,
    "div": lax.div,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
}
_REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul"}
_REDUCTIONS |= {f"reduce_{name}": name for name in ("max", "min", "and", "or")}
_NEUTRAL_LAST = (("sub", 0), ("div", 1))  # x - 0 and x / 1 are x
_ABSORBING_FIRST = (("neg", 0), ("div", 0))  # -0 and 0 / x are 0
Slots = np.ndarray | int  # one for each element of an array, or one for the whole of a table
AxisPair = tuple[Sequence[int], Sequence[int]]  # of the left and the right operand


class TooLarge(Exception):
    """The program is better left on arrays."""


def _broadcast(
    x: np.ndarray, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: object
) -> np.ndarray:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, added), shape)


def _slice(
    x: np.ndarray, start_indices: Shape, limit_indices: Shape, strides: Shape | None, **_: object
) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(
    x: np.ndarray, fill: np.ndarray, padding_config: Sequence[Shape], **_: object
) -> np.ndarray:
    if np.min(padding_config) < 0:
        raise TooLarge
    low, high, gaps = np.transpose(padding_config)
    places = [low[axis] + np.arange(size) * (gaps[axis] + 1) for axis, size in enumerate(x.shape)]
    padded = np.full([at[-1] + 1 + after for at, after in zip(places, high, strict=True)], fill)
    padded[np.ix_(*places)] = x
    return padded


# These only rearrange elements, so NumPy can do them on the elements' slot numbers.
REARRANGEMENTS: dict[str, Callable[..., np.ndarray | list[np.ndarray]]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "copy": lambda x: x,
    "pad": _pad,
    "reshape": lambda x, new_sizes, dimensions, **_: np.transpose(
        x, dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "stop_gradient": lambda x: x,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}


def unrolled(program: Program, constants: Mapping[int, np.ndarray]) -> Program:
    """`program` from the elements of its inputs to the elements of its outputs.

    The inputs in `constants` are folded in. Output 0 is kept exact to the last bit.
    """
    graph = _Graph()
    slots: dict[int, Slots] = {}
    inputs: list[int] = []
    for slot, value in {**program.literals, **constants}.items():
        number = partial(graph.number, dtype=program.types[slot].dtype)
        slots[slot] = _each(number, np.asarray(value))
    for slot in program.inputs:
        shape, dtype = program.types[slot]
        if slot in constants:
            continue
        if math.prod(shape) > LARGEST_UNROLLED:
            slots[slot] = graph.slot(program.types[slot])
        else:
            slots[slot] = _each(lambda _, dtype=dtype: graph.slot(Type((), dtype)), np.empty(shape))
        inputs.extend(np.ravel(slots[slot]).tolist())
    exact = program.upstream(program.outputs[:1])
    for op in program.ops:
        graph.is_exact = op.outputs[0] in exact
        results = graph.unroll(op, [slots[slot] for slot in op.inputs], program)
        slots.update(zip(op.outputs, map(np.asarray, results), strict=True))
        if len(graph.ops) > _MOST_OPERATIONS:
            raise TooLarge
    outputs = [slot for out in program.outputs for slot in np.ravel(slots[out]).tolist()]
    return graph.program(inputs, outputs)


def _each(function: Callable[..., int], *arrays: np.ndarray) -> np.ndarray:
    arrays = np.broadcast_arrays(*arrays)
    found = list(map(function, *(array.ravel().tolist() for array in arrays)))
    return np.array(found, int).reshape(arrays[0].shape)


class _Graph(Builder):
    is_exact = True

    def number(self, value: ArrayLike, dtype: DTypeLike) -> int:
        return self.constant(value, Type((), np.dtype(dtype)))

    def unroll(self, op: Op, operands: list[Slots], program: Program) -> Sequence[np.ndarray]:
        shape, dtype = program.types[op.outputs[0]]
        arrays = [operand for operand in operands if not isinstance(operand, int)]
        if len(arrays) < len(operands):
            if op.name != "gather":
                raise TooLarge
        elif op.name in REARRANGEMENTS:
            result = REARRANGEMENTS[op.name](*operands, **op.params)
            return result if isinstance(result, list) else [result]
        elif op.name in ELEMENTWISE:
            return [_each(lambda *slots: self.elementwise(op, slots, dtype), *arrays)]
        elif op.name == "iota":
            counts = np.indices(shape)[op.params["dimension"]]
            return [_each(partial(self.number, dtype=dtype), counts)]
        elif op.name in _REDUCTIONS:
            axes = op.params["axes"]
            terms = np.moveaxis(arrays[0], axes, range(len(axes))).reshape(-1, *shape)
            return [reduce(partial(_each, partial(self.binary, _REDUCTIONS[op.name])), terms)]
        elif op.name == "dot_general" and all(program.types[s].dtype == dtype for s in op.inputs):
            return [self.dot(arrays[0], arrays[1], *op.params["dimension_numbers"]).reshape(shape)]
        return self.opaque(op, operands, [program.types[slot] for slot in op.outputs])

    def dot(
        self, left: np.ndarray, right: np.ndarray, summed: AxisPair, batched: AxisPair
    ) -> np.ndarray:
        def arranged(x: np.ndarray, side: int) -> np.ndarray:
            first = [*summed[side], *batched[side]]
            sizes = [math.prod(x.shape[axis] for axis in axes[side]) for axes in (summed, batched)]
            return np.moveaxis(x, first, range(len(first))).reshape(*sizes, -1)

        multiply = partial(self.binary, "mul")
        products = _each(multiply, arranged(left, 0)[..., None], arranged(right, 1)[..., None, :])
        return np.asarray(reduce(partial(_each, partial(self.binary, "add")), products))

    def binary(self, name: str, a: int, b: int) -> int:
        return self.elementwise(Op(name, _BINARY[name], {}, (), ()), (a, b), self.types[a].dtype)

    def elementwise(self, op: Op, slots: Sequence[int], dtype: np.dtype) -> int:
        name = "add" if op.name == "add_any" else op.name
        values = [self.literals.get(slot) for slot in slots]
        a, b = slots[0], slots[-1]
        if name in ("add", "mul"):
            neutral = name == "mul"
            if neutral in values:
                return a if values[1] == neutral else b
            if name == "mul" and 0 in values:
                return self.number(0, dtype)
            op, slots = Op(name, _BINARY[name], {}, (), ()), sorted(slots)
        elif (name, values[-1]) in _NEUTRAL_LAST or (name, values[0]) in _ABSORBING_FIRST:
            return a
        elif name == "select_n" and (values[0] is not None or len(set(slots[1:])) == 1):
            return slots[1 + int(values[0] or 0)]
        elif name == "convert_element_type" and values[0] is not None:
            return self.number(values[0], dtype)
        elif not self.is_exact and dtype == np.float64:
            # Derivatives divide by the same thing many times, and division is slow.
            if name == "div" and values[0] != 1:
                return self.binary("mul", a, self.binary("div", self.number(1, dtype), b))
            if name == "integer_pow" and op.params["y"] < 0:
                inverse = self.binary("div", self.number(1, dtype), a)
                return reduce(partial(self.binary, "mul"), [inverse] * -op.params["y"])
        if name == "div" and dtype == np.float64:
            op = Op(name, lax.div, {}, (), ())
        return self.add(op._replace(inputs=tuple(slots)), [Type((), dtype)])[0]

    def opaque(self, op: Op, operands: list[Slots], results: list[Type]) -> list[np.ndarray]:
        """Keep `op` on arrays, packing its operands and unpacking its results."""
        shapes = tuple(None if isinstance(operand, int) else operand.shape for operand in operands)
        inputs = tuple(slot for operand in operands for slot in np.ravel(operand).tolist())
        name, params = f"packed {op.name}", {**op.params, "packing": shapes}
        packed = op._replace(name=name, apply=partial(_packed, op), params=params, inputs=inputs)
        scalars = [Type((), dtype) for shape, dtype in results for _ in np.ndindex(shape)]
        slots = iter(self.add(packed, scalars))
        return [_each(lambda _: next(slots), np.empty(shape)) for shape, _ in results]


def _packed(
    op: Op, *elements: jax.Array, packing: Sequence[Shape | None], **params: object
) -> list[jax.Array]:
    """Run `op` at every position in the broadcast `elements`. A packing of None is a table."""
    supply = iter(elements)
    groups = [([next(supply) for _ in np.ndindex(shape or ())], shape) for shape in packing]
    small = [e for group, shape in groups if shape is not None for e in group]
    batch = jnp.broadcast_shapes(*map(jnp.shape, small))

    def stacked(group: list[jax.Array], shape: Shape) -> jax.Array:
        return jnp.stack([jnp.broadcast_to(e, batch) for e in group], -1).reshape(-1, *shape)

    operands = [group[0] if shape is None else stacked(group, shape) for group, shape in groups]
    axes = [None if shape is None else 0 for shape in packing]
    results = jax.vmap(op._replace(params=params).run, axes)(*operands)
    return [column.reshape(batch) for own in results for column in own.reshape(len(own), -1).T]


def on_columns(program: Program, *values: ArrayLike) -> list[jax.Array]:
    """Run an unrolled program on arrays of equal rank that broadcast against each other."""

    def broadcasting(op: Op) -> Op:
        if op.name not in ("select_n", "clamp"):
            return op
        return op._replace(apply=lambda *xs, **named: op.apply(*jnp.broadcast_arrays(*xs), **named))

    return program.edited(broadcasting)(*values)


def in_lanes(function: Apply, *arguments: PyTree) -> list[jax.Array]:
    """The rows of the results of `function`, computed as if for one lane at a time.

    Arguments and results are small, with lanes on their last axis if they have any axes.
    """
    one = jax.tree.map(lambda a: np.zeros((*np.shape(a)[:-1], 1)[: np.ndim(a)], a.dtype), arguments)
    program, captured = flatten(jax.make_jaxpr(function)(*one), keep_rules=False)
    constants = dict(zip(program.inputs[::-1], map(np.asarray, captured[::-1]), strict=False))
    leaves = jax.tree.leaves(arguments)
    rows = [row for a in leaves for row in (a.reshape(-1, a.shape[-1]) if a.ndim else [a])]
    return list(jnp.broadcast_arrays(*on_columns(unrolled(program, constants), *rows)))


def elements(array: Array, batch_axes: int) -> list[Array]:
    """The inputs that `array` supplies to an unrolled program. Its first axes are the batch."""
    is_table = math.prod(array.shape[batch_axes:]) > LARGEST_UNROLLED
    if is_table and batch_axes:
        raise TooLarge
    if is_table or array.ndim == batch_axes:
        return [array]
    return list(jnp.unstack(jnp.reshape(array, (*array.shape[:batch_axes], -1)), axis=-1))
