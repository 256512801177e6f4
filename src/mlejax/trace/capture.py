"""Tracing the user's function afresh, and wording the ways in which that fails."""

import os
import traceback
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array, PyTree, Shape
from mlejax.data.column import widened
from mlejax.errors import InputError
from mlejax.parameters.layout import Layout
from mlejax.parameters.specification import Function
from mlejax.trace import jax_internals
from mlejax.trace.jax_internals import CONTROL_FLOW, LIBRARY_FOLDERS, Jaxpr, bodies, calls_user_code
from mlejax.trace.program import Builder, Op, Program, flatten

_has_own_bodies: "weakref.WeakSet[Function]" = weakref.WeakSet()

_ADVICE: dict[type | tuple[type, ...], str] = {
    jax.errors.TracerArrayConversionError: (
        "It passes a parameter or data to NumPy or SciPy, which JAX cannot differentiate. Use "
        "jax.numpy and jax.scipy instead: jnp.log for np.log, jax.scipy.stats for scipy.stats, "
        "and jnp.asarray(table)[index] to look up a NumPy array."
    ),
    jax.errors.TracerBoolConversionError: (
        "It uses Python's `if`, `while`, `and`, `or`, `min` or `max` on a parameter or data. "
        "Write jnp.where(condition, a, b), `&`, `|`, jnp.minimum or jnp.maximum instead. To keep "
        "a parameter in range, declare it with mle.positive() or mle.bounded()."
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "It selects rows with a boolean mask, which makes the shape depend on values. Compute "
        "every row and choose with jnp.where(mask, a, b) instead."
    ),
    (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError): (
        "It needs a parameter or data as a plain Python number, as float(), int(), range() and "
        "the math module do. Use jax.numpy instead (jnp.log for math.log), and take sizes from "
        "shapes or pass them as Python integers."
    ),
}


@dataclass(frozen=True, eq=False)
class Capture:
    """A function as a program of the working vector and then `arrays`."""

    program: Program
    arrays: tuple[Array, ...]  # the data's leaves, then the arrays that the function captured
    labels: tuple[str, ...]  # of the data's leaves
    shared: tuple[bool, ...]  # for each of the data's leaves

    @cached_property
    def observed(self) -> list[int]:
        """The input slots that may hold observations."""
        inputs, shape = self.program.inputs[1:], self.program.shape
        given = zip(inputs, self.shared, strict=False)
        if slots := [slot for slot, shared in given if not shared and shape(slot)]:
            return slots
        lengths = {slot: shape(slot)[0] for slot in inputs if shape(slot)}
        longest = max(lengths.values(), default=0)
        return [slot for slot, length in lengths.items() if length == longest]


def capture(
    function: Function, layout: Layout, data: Mapping[str, PyTree], shared: frozenset[str]
) -> Capture:
    """Trace `function` at the shapes of `data`. No value is read and nothing is allocated."""
    if not jax_internals.is_x64_enabled():
        raise InputError(
            "JAX's 64-bit mode has been switched off, and float32 is too coarse for standard "
            'errors. Call jax.config.update("jax_enable_x64", True) before fitting.'
        )
    paths, structure = jax.tree_util.tree_flatten_with_path(dict(data))
    leaves = [leaf for _, leaf in paths]
    traced = [i for i, leaf in enumerate(leaves) if is_array(leaf)]
    labels = tuple(paths[i][0][0].key + jax.tree_util.keystr(paths[i][0][1:]) for i in traced)
    is_shared = tuple(paths[i][0][0].key in shared for i in traced)
    arrays = [leaves[i] for i in traced]

    def flat_function(x: jax.Array, *tracers: jax.Array) -> list[jax.Array]:
        given = dict(zip(traced, tracers, strict=True))
        arguments = jax.tree.unflatten(structure, [given.get(*pair) for pair in enumerate(leaves)])
        return _results(function(**layout.arguments(x), **arguments))

    abstract = [jax.ShapeDtypeStruct(layout.box.shape[1:], np.float64)]
    abstract += [jax.ShapeDtypeStruct(array.shape, widened(array.dtype)) for array in arrays]
    try:
        closed = _trace(function, flat_function, abstract)
    except InputError:
        raise
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        shapes = {label: array.shape for label, array in zip(labels, arrays, strict=True)}
        raise InputError(_explanation(error, shapes, is_shared, layout)) from error
    program, captured = _with_plain_keys(*flatten(closed))
    # JAX puts a wrapper around the NumPy arrays that it captures.
    arrays += [array if isinstance(array, jax.Array) else np.asarray(array) for array in captured]
    return Capture(program, tuple(arrays), labels, is_shared)


def data_leaves(data: Mapping[str, PyTree]) -> list[Array]:
    """The arrays in `data`, in the order in which a program takes them."""
    return list(filter(is_array, jax.tree.leaves(dict(data))))


def is_array(leaf: object) -> bool:
    """Bare integers stay concrete, so that they can serve as sizes."""
    return not isinstance(leaf, np.generic | str)


def _trace(function: Function, flat: Function, abstract: list[jax.ShapeDtypeStruct]) -> Jaxpr:
    if function not in _has_own_bodies:
        closed = jax.make_jaxpr(lambda *arguments: flat(*arguments))(*abstract)
        if not any(_own_bodies(closed, in_library=False)):
            return closed
        _has_own_bodies.add(function)
    with jax_internals.fresh_traces():
        return jax.make_jaxpr(lambda *arguments: flat(*arguments))(*abstract)


def _own_bodies(closed: Jaxpr, in_library: bool) -> Iterator[bool]:
    for eqn in jax_internals.opened(closed)[0].eqns:
        # fori_loop and map wrap the user's body in a function of JAX's own.
        is_control_flow = eqn.primitive.name in CONTROL_FLOW
        for body in bodies(eqn.params):
            yield calls_user_code(body) or (is_control_flow and not in_library)
            yield from _own_bodies(body, in_library=True)


def _with_plain_keys(program: Program, captured: list[Array]) -> tuple[Program, list[Array]]:
    """Take each captured random key as its integers, since later stages handle only numbers."""
    builder, inputs, arrays = Builder.extending(program), list(program.inputs), list(captured)
    for i in range(-len(captured), 0):
        if jnp.issubdtype((key := captured[i]).dtype, jax.dtypes.prng_key):
            arrays[i] = np.asarray(jax.random.key_data(key), np.int64)
            slot, inputs[i] = inputs[i], builder.slot(arrays[i])
            params = {"impl": jax.random.key_impl(key)}
            builder.ops.insert(0, Op("random_wrap", _as_key, params, (inputs[i],), (slot,)))
    return builder.program(inputs, program.outputs), arrays


def _as_key(integers: jax.Array, impl: str) -> jax.Array:
    return jax.random.wrap_key_data(integers.astype(np.uint32), impl=impl)


def _results(returned: object) -> list[jax.Array]:
    parts = list(returned) if isinstance(returned, tuple) else [returned]
    for part in parts:
        is_number = isinstance(part, jax.Array | np.ndarray | np.generic | int | float)
        if not is_number or jnp.iscomplexobj(part):
            found = "complex numbers" if is_number else type(part).__name__
            raise InputError(
                f"The function returned {found}. It must return the log-likelihood: an array "
                "with one term for each observation, a scalar, or a tuple of these."
            )
    return [jnp.asarray(part, np.float64) for part in parts]


def _explanation(
    error: Exception, shapes: dict[str, Shape], shared: tuple[bool, ...], layout: Layout
) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(LIBRARY_FOLDERS)]
    own = [frame for frame in own if "site-packages" not in frame.filename]
    opening = "The function cannot be traced"
    if own:
        opening += f" at {os.path.basename(own[-1].filename)}, line {own[-1].lineno}"
        opening += f": `{own[-1].line}`" if own[-1].line else ""
    # NumPy sometimes wraps JAX's complaint in one of its own.
    for kind, advice in _ADVICE.items():
        if isinstance(error, kind) or isinstance(error.__cause__, kind):
            return f"{opening}. {advice}"
    first_line = str(error).strip().partition("\n")[0]
    message = f"{opening}. {type(error).__name__}: {first_line}"
    if isinstance(error, AttributeError) and isinstance(error.obj, jax.core.Tracer):
        message += (
            "\nParameters and columns reach the function as JAX arrays, not as pandas objects."
        )
    given = zip(shapes.items(), shared, strict=True)
    counts = {label: shape[0] for (label, shape), is_shared in given if shape and not is_shared}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{label!r} has {count} rows" for label, count in counts.items())
        message += (
            f"\nThe data have unequal row counts: {found}. Arguments that describe the same "
            "observations need the same number of rows."
        )
    shapes = {label: leaf.start.shape for label, leaf in layout.leaves.items()} | shapes
    return message + "\nShapes: " + ", ".join(f"{name} {shape}" for name, shape in shapes.items())
