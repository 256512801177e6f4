"""Compiled code, kept across fits under keys that describe the whole computation."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from mlejax.evaluate.rewrites import with_absorbing_zeros, with_fast_functions
from mlejax.trace.program import flatten

T = TypeVar("T")
_CAPACITY = 256
_cache: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.RLock()


class Style(NamedTuple):
    """The edits that a kernel gets after it has been differentiated."""

    cure: bool = False
    fast_on: str | None = None  # a platform, if the work repays compiling faster functions


def remembered(key: Hashable, make: Callable[[], T]) -> T:
    """``make()``, computed once for each of the most recently used keys."""
    with _lock:
        value = _cache.pop(key) if key in _cache else make()
        _cache[key] = value
        while len(_cache) > _CAPACITY:
            _cache.popitem(last=False)
        return value


def signature(arguments: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(arguments)
    return structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]


def edited(closed: Any, style: Style) -> tuple[Any, list[Any]]:
    """A differentiated jaxpr as a program in `style`, and the arrays that it captured."""
    program, captured = flatten(closed, keep_rules=False)
    if style.cure:
        program = with_absorbing_zeros(program)
    if style.fast_on:
        program = with_fast_functions(program, style.fast_on)
    return program, captured


def kernel(
    key: Hashable | None,
    trace: Callable[[], Any],
    style: Style,
    combine: Callable[[Sequence[Any]], Any] = tuple,
) -> Callable[..., Any]:
    """The compiled form of the jaxpr that `trace` makes, with its results put through `combine`.

    A `key` must describe that jaxpr completely. Where a user's derivative rule may have
    changed unseen there is none, and the derivatives are traced again to describe themselves.
    """

    def build() -> Callable[..., Any]:
        closed = trace()

        def compiled() -> Callable[..., Any]:
            program, _ = edited(closed, style)
            return jax.jit(lambda *arguments: combine(program(*jax.tree.leaves(arguments))))

        program, captured = flatten(closed, keep_rules=False)
        function = compiled() if key else remembered((program.key, style, combine), compiled)
        return (lambda *arguments: function(*arguments, *captured)) if captured else function

    return remembered((key, style, combine), build) if key else build()


def packed(results: Sequence[Any]) -> jax.Array:
    """All results in one vector, which comes back from the device in one transfer."""
    return jnp.concatenate([jnp.ravel(result) for result in results])
