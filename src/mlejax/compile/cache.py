"""Compiled code, kept across fits under keys that describe the whole computation."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from mlejax.arrays import Array
from mlejax.compile.rewrites import with_absorbing_zeros, with_fast_functions
from mlejax.compile.xla import Compiled, CompilerOptions, safe_options
from mlejax.trace.jax_internals import Jaxpr
from mlejax.trace.program import Program, flatten

T = TypeVar("T")
Combine = Callable[[Sequence[jax.Array]], object]
_CAPACITY = 256
_cache: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.RLock()


class Style(NamedTuple):
    """The edits that a kernel gets after it has been differentiated, and how it is compiled."""

    absorb_zeros: bool = False
    fast_on: str | None = None  # a platform, if the work repays compiling all the faster functions
    options: CompilerOptions = ()


@dataclass(frozen=True)
class Kernel:
    """Compiled code, with any last arguments that its trace captured."""

    compiled: Compiled
    captured: Sequence[Array] = ()

    def __call__(self, *arguments: object) -> Any:
        return self.compiled(*arguments, *self.captured)

    def working_bytes(self, *arguments: object) -> int:
        return self.compiled.working_bytes(*arguments, *self.captured)


def remembered(key: Hashable, make: Callable[[], T]) -> T:
    """``make()``, computed once for each of the most recently used keys."""
    with _lock:
        value = _cache.pop(key) if key in _cache else make()
        _cache[key] = value
        while len(_cache) > _CAPACITY:
            _cache.popitem(last=False)
        return value


def restyled(program: Program, style: Style) -> Program:
    if style.absorb_zeros:
        program = with_absorbing_zeros(program)
    return with_fast_functions(program, style.fast_on) if style.fast_on else program


def kernel(
    key: Hashable | None, trace: Callable[[], Jaxpr], style: Style, combine: Combine = tuple
) -> Kernel:
    """The compiled form of the jaxpr that `trace` makes, with its results put through `combine`.

    A `key` must describe that jaxpr completely. Where a user's derivative rule may have
    changed unseen there is none, and the derivatives are traced again to describe themselves.
    """

    def compiled(program: Program, *constants: Array) -> Compiled:
        program = restyled(program, style)
        shapes = [program.shape(slot) for slot in program.inputs]

        def run(*given: object) -> object:
            arrays = [*jax.tree.leaves(given), *constants]
            assert list(map(jnp.shape, arrays)) == shapes, "a kernel is right at one shape only"
            return combine(program(*arrays))

        return Compiled(run, safe_options(style.options, program))

    def build() -> Kernel:
        program, captured = flatten(trace(), keep_rules=False)
        if key:
            return Kernel(compiled(program, *captured))
        shared = remembered((program.key, style, combine), lambda: compiled(program))
        return Kernel(shared, captured)

    return remembered((key, style, combine), build) if key else build()


def packed(results: Sequence[jax.Array]) -> jax.Array:
    """All results in one vector, which comes back from the device in one transfer."""
    return jnp.concatenate([jnp.ravel(result) for result in results])


packed_lanes: Combine = jax.vmap(packed)
