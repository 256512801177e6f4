"""A device's memory: how much a kernel may take, and what to do when there is too little."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from mlejax.objective.uploads import shelf
from mlejax.trace.jax_internals import is_out_of_memory

T = TypeVar("T")
_MOST_WORKING_BYTES = 1.9e9  # enough for a window to outweigh its launches
_WORKING_SHARE = 1 / 8  # of a smaller device
_RETRIES, _SHRINKAGE = 4, 4
_LEAST_SAVING = 0.25  # of a kernel's memory, for which a smaller size is worth having
_failures = 0  # of allocations in this process, whose memory all fits share


def room_on(devices: Sequence[jax.Device]) -> float:
    """The bytes that one kernel may take besides its data."""
    limit = min((device.memory_stats() or {}).get("bytes_limit", math.inf) for device in devices)
    return min(_MOST_WORKING_BYTES, _WORKING_SHARE * limit) / _SHRINKAGE**_failures


def fitting_size(size: int, working_bytes: Callable[[int], int], room: float) -> int:
    """`size` rows or lanes, halved until the kernel that is compiled for them fits the `room`."""
    needed = working_bytes(size)
    while needed > room and size > 1:
        smaller = max(1, size >> math.ceil(math.log2(needed / room)))
        if (less := working_bytes(smaller)) > (1 - _LEAST_SAVING) * needed:
            break  # the parameters take the memory, not the rows
        size, needed = smaller, less
    return size


def retried(work: Callable[[], T]) -> T:
    """``work()``. If a device runs out of memory, it begins again with less `room_on` each."""
    global _failures
    before = _failures
    while True:
        try:
            return work()
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if _failures >= before + _RETRIES:
                _failures = before  # shrinking did not help, and should not slow other fits
                raise
        _failures += 1
        shelf.give_way()


def free_device_memory() -> None:
    """Release at once the copy of the data that the last fit left on a GPU.

    That copy serves further fits of the same data, and goes by itself after ten seconds without
    use. Results stay usable: whatever needs the data sends it again.
    """
    global _failures
    _failures = 0
    shelf.reset()
