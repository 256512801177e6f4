"""A pass of `channel_sums` over blocks that are on devices."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mlejax.arrays import Array
from mlejax.compile.cache import Kernel
from mlejax.compile.derivatives import Kind
from mlejax.compile.designs import summed
from mlejax.objective.channel_sums import Pass, block_sums
from mlejax.objective.feeds import Block, Feed
from mlejax.objective.memory import room_on
from mlejax.objective.windows import on_each_device, window, window_rows
from mlejax.trace.program import Apply, Arrays

KernelFor = Callable[[Hashable, Apply, Sequence[object]], Kernel]  # (name, function, arguments)


def window_sums(
    plan: Pass, coefficients: jax.Array, fixed_inputs: Arrays, block: Block
) -> Sequence[ArrayLike]:
    sums = partial(block_sums, plan, False, coefficients, fixed_inputs)
    if (count := -(-len(block.first) // plan.size)) == 1:
        return sums(block)
    return summed(lambda i: sums(window(block, i * plan.size, plan.size, jnp)), 0, count)


@dataclass(eq=False)
class DevicePass:
    """A function from the channels' coefficients to their sums, in one call for each block."""

    plan: Pass
    feed: Feed
    fixed_inputs: Arrays
    kernel_for: KernelFor
    _sizes: dict[tuple[int, float, bool], int] = field(default_factory=dict, init=False)

    def __call__(self, coefficients: np.ndarray) -> np.ndarray:
        inputs = on_each_device(self.fixed_inputs)
        sums = self.feed.total(partial(self._on_block, coefficients, inputs))
        if not self.plan.by_roots:
            return sums
        if sums[-1] > 0:  # some rows curve one way and some the other
            self.plan = replace(self.plan, by_roots=False)
            return self(coefficients)
        return sums[:-1]

    def _on_block(
        self, coefficients: np.ndarray, inputs: Callable[[jax.Device], Arrays], block: Block
    ) -> Array:
        device, length = block.first.device, len(block.first)
        arguments = coefficients, inputs(device), block

        def kernel(size: int) -> Kernel:
            name = self.plan.kind, size, length, self.plan.by_roots
            sums = partial(window_sums, replace(self.plan, size=size))
            return self.kernel_for(name, sums, arguments)

        def working_bytes(size: int) -> int:
            return kernel(size).working_bytes(*arguments)

        if (key := (length, room := room_on([device]), self.plan.by_roots)) not in self._sizes:
            self._sizes[key] = window_rows(block, _row_bytes(self.plan), working_bytes, room)
        return kernel(self._sizes[key])(*arguments)


def _row_bytes(plan: Pass) -> float:
    """A few values for each channel, and for a matrix the scaled copies of the designs."""
    channels = plan.channels
    if plan.kind in (Kind.GRADIENT, Kind.SLOPE):
        return 8 * (1 + 2 * channels.count)
    copies = channels.count if plan.by_roots else 1 + channels.count
    return 8 * (2 + channels.count * (3 + channels.count) + copies * channels.form.width)
