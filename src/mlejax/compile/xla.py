"""Dealing with XLA: where code runs, the compiler's options, and making it store values."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.trace.jax_internals import BEFORE_0_12
from mlejax.trace.program import Program
from mlejax.trace.row_rules import ELEMENTWISE

CompilerOptions = tuple[tuple[str, int | str], ...]
_WIDE_VECTORS = ("xla_cpu_prefer_vector_width", 512)  # else it uses half of such a register
_WORTH_STORING = 10  # operations saved
_CHEAP = frozenset(
    """abs add and convert_element_type copy eq ge gt integer_pow is_finite le lt max min mul ne neg
    not or select_n sign square sub""".split()  # noqa: SIM905
)


def compiler_options(platform: str, is_serial: bool) -> CompilerOptions:
    """A kernel `is_serial` if it is brief, or if we keep the cores busy ourselves."""
    options: CompilerOptions = (
        _WIDE_VECTORS,
        ("xla_backend_optimization_level", 1),  # compiles in half the time, and is no slower
        *[("xla_disable_hlo_passes", "cpu-parallel-task-assigner")] * is_serial,
    )
    return options if platform == "cpu" else ()


def safe_options(options: CompilerOptions, program: Program) -> CompilerOptions:
    """Before JAX 0.12, XLA's arctangent gives wrong values in 512-bit vectors."""
    if options and BEFORE_0_12 and any(op.name in ("atan", "atan2") for _, op in program.all_ops()):
        return tuple(option for option in options if option != _WIDE_VECTORS)
    return options


@cache
def host_device() -> jax.Device:
    """This process's CPU, or JAX's first device if the CPU has been switched off."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def platform_of(devices: Sequence[jax.Device]) -> str:
    """The form that code takes on `devices`: "cpu" for the host alone, and else "gpu".

    A second CPU device therefore runs the code of a GPU, which is how tests reach that code.
    """
    return "cpu" if list(devices) == [host_device()] and devices[0].platform == "cpu" else "gpu"


class Compiled:
    """A jitted function. It runs on the host, unless an argument has been put on a device."""

    def __init__(self, function: Callable[..., Any], options: CompilerOptions = ()) -> None:
        self.function, self._options = function, options
        self._jitted = jax.jit(function, compiler_options=dict(options))
        self._bytes: dict[Hashable, int] = {}

    def __call__(self, *arguments: object) -> Any:
        with jax.default_device(host_device()):
            try:
                return self._jitted(*arguments)
            except jax.errors.JaxRuntimeError:
                if not self._options or _are_accepted(self._options):
                    raise
            self._jitted = jax.jit(self.function)  # XLA's options come and go
            return self._jitted(*arguments)

    def working_bytes(self, *arguments: object) -> int:
        """The memory that a call takes besides its arguments, by the compiler's own account."""
        if (key := signature(arguments)) not in self._bytes:
            with jax.default_device(host_device()):
                found = self._jitted.lower(*arguments).compile().memory_analysis()
            self._bytes[key] = found.temp_size_in_bytes + found.output_size_in_bytes if found else 0
        return self._bytes[key]


def signature(arguments: object) -> Hashable:
    leaves, structure = jax.tree.flatten(arguments)
    return structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]


@cache
def _are_accepted(options: CompilerOptions) -> bool:
    """Whether XLA compiles a trivial function with `options`."""
    with suppress(jax.errors.JaxRuntimeError):
        jax.jit(lambda: 0, compiler_options=dict(options)).lower().compile()
        return True
    return False


def with_shared_work_stored(program: Program) -> Program:
    """An unrolled `program` that stores what several of its loops would each compute.

    XLA gives each result a loop of its own, and repeats in it all the cheap arithmetic that
    leads there, however long.
    """
    readers = Counter(slot for op in program.ops for slot in set(op.inputs))
    work: dict[int, int] = {}  # on the way to a slot, and to it alone
    for op in program.ops:
        before = sum(work.get(slot, 0) for slot in set(op.inputs) if readers[slot] == 1)
        work[op.outputs[0]] = before + (1 if op.name in _CHEAP else _WORTH_STORING)
    loops = defaultdict(set, {slot: {slot} for slot in program.outputs})
    ops = []
    for op in reversed(program.ops):
        own = set().union(*(loops[slot] for slot in op.outputs))
        repeated = work[op.outputs[0]] * (len(own) - 1)
        if repeated >= _WORTH_STORING and op.name in ELEMENTWISE:
            own, op = {op.outputs[0]}, op._replace(apply=partial(_storing, op.apply))
        ops.append(op)
        for slot in op.inputs:
            loops[slot] |= own
    return replace(program, ops=tuple(reversed(ops)))


def _storing(apply: Callable[..., jax.Array], *operands: jax.Array, **params: object) -> jax.Array:
    return stored(apply(*operands, **params))


def storer(platform: str) -> Callable[[jax.Array], jax.Array]:
    """`stored`, except on a GPU, where several results share one loop anyway."""
    return (lambda x: x) if platform == "gpu" else stored


def stored(x: jax.Array) -> jax.Array:
    """`x`, computed once in a loop of its own and not again in each that reads it."""
    if x.dtype == bool:
        return _over_one(x.astype(float)) != 0
    return _over_one(x) if x.dtype == np.float64 else x


@jax.jit
def _over_one(x: jax.Array) -> jax.Array:
    """XLA never repeats a division, and this one costs nothing.

    `optimization_barrier` would do, but before JAX 0.12 it is removed too early.
    """
    bits = lax.bitcast_convert_type(x, jnp.int64)
    # To XLA this zero depends on `bits`, and to LLVM after it, it does not.
    zero = lax.shift_right_logical(lax.shift_right_logical(bits, np.int64(63)), np.int64(1))
    return x / lax.bitcast_convert_type(zero | np.float64(1).view(np.int64), jnp.float64)
