"""A summand's compiled derivatives, and the measures of work that shape them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache, partial

import jax
import numpy as np

from mlejax.arrays import Array
from mlejax.compile.cache import Kernel, Style, kernel, packed, packed_lanes
from mlejax.compile.derivatives import Axes, Basis, Kind, Summand, traced_derivatives
from mlejax.compile.xla import compiler_options, signature
from mlejax.data.column import widened
from mlejax.trace.jax_internals import bodies
from mlejax.trace.program import Program, flatten

HEAVY = 2e7  # above this cost, more compilation pays for itself
_ASSUMED_LOOP_LENGTH = 30


@lru_cache(64)
def operations(program: Program) -> float:
    """A rough count of the arithmetic in one run of `program`."""
    total = 0.0
    for op in program.ops:
        flattened = (flatten(body)[0] for body in bodies(op.params))
        inner = [op.params["body"]] if "body" in op.params else flattened
        repeats = op.params.get("length", _ASSUMED_LOOP_LENGTH if op.name == "while" else 1)
        largest = max(map(program.size, op.outputs), default=1)
        total += largest + repeats * sum(map(operations, inner))
    return total


def widest(program: Program) -> int:
    """The size of the largest array that `program` computes."""
    return max((program.size(slot) for op in program.ops for slot in op.outputs), default=1)


@dataclass(eq=False)
class Kernels:
    """Compiles each kind of derivative when it is first called for."""

    summand: Summand
    key: Hashable | None
    width: int
    cost: float
    platform: str
    lanes: Axes = None
    _made: dict[Hashable, Kernel] = field(default_factory=dict, init=False)
    _has_hessian: bool = field(default=False, init=False)

    def __call__(
        self, kind: Kind, absorb_zeros: bool, x: np.ndarray, basis: Basis, *arrays: object
    ) -> jax.Array:
        """The packed results of `kind`. More may follow them."""
        own, arguments = self._for(kind, absorb_zeros, x, basis, *arrays)
        return own(*arguments)

    def working_bytes(
        self, kind: Kind, absorb_zeros: bool, x: np.ndarray, basis: Basis, *arrays: object
    ) -> int:
        own, arguments = self._for(kind, absorb_zeros, x, basis, *arrays)
        return own.working_bytes(*arguments)

    def _for(
        self, kind: Kind, absorb_zeros: bool, x: np.ndarray, basis: Basis, *arrays: object
    ) -> tuple[Kernel, tuple[object, ...]]:
        kind = Kind.GRADIENT if kind == Kind.SLOPE else kind
        if kind == Kind.GRADIENT and self._has_hessian and self.cost <= HEAVY:
            kind = Kind.HESSIAN  # cheaper than compiling again
        if basis is None:
            basis = np.eye(x.shape[-1] if kind == Kind.HESSIAN else 0)
            basis = np.broadcast_to(basis, (*x.shape[:-1], *basis.shape))
        name = (kind, absorb_zeros, signature((x, basis, arrays)))
        if name not in self._made:
            given, is_heavy = (x, basis, *arrays), self.cost > HEAVY
            trace = partial(traced_derivatives, self.summand, kind, self.width, given, self.lanes)
            options = compiler_options(self.platform, is_serial=not is_heavy)
            style = Style(absorb_zeros, self.platform if is_heavy else "any", options)
            combine = packed_lanes if self.lanes else packed
            self._made[name] = kernel(self.key and (self.key, name), trace, style, combine)
            self._has_hessian |= kind == Kind.HESSIAN
        return self._made[name], (x, basis, *arrays)


def widen(array: Array) -> Array:
    return array.astype(widened(array.dtype))
