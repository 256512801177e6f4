"""Sending host data to devices. The latest copies stay there a while, for any fit of that data.

No result holds a copy, and none is trusted for the array that it came from, which may have been
edited: a new fit takes one over only if the contents match.
"""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array, PyTree
from mlejax.compile.xla import Compiled

TRANSFERS = 8  # at once: one thread cannot fill the bus
_IDLE_SECONDS = 10.0
_KEPT_SHARE = 0.7  # of a device's free memory
_SHARED_FROM = 2**18  # bytes; a smaller array is quicker to send than to compare
_WORDS = 2**16  # in each stretch of a fingerprint
_GLANCE = 64  # values that tell most arrays apart at no cost
T = TypeVar("T")
Copies = dict[Hashable, Future[jax.Array]]


class Part(NamedTuple):
    """Arrays that go to one device together."""

    arrays: PyTree
    device: jax.Device


@cache
def transfers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(TRANSFERS, thread_name_prefix="mlejax-transfer")


def ahead(
    function: Callable[..., T], tasks: Iterable[Sequence[object]], lead: int = TRANSFERS
) -> Generator[T, None, None]:
    """``function(*task)`` for each task in order, while the `lead` that follow are under way."""
    pending: deque[Future[T]] = deque()
    try:
        for task in tasks:
            pending.append(transfers().submit(function, *task))
            if len(pending) > lead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def sent(arrays: PyTree, device: jax.Device) -> PyTree:
    return jax.block_until_ready(jax.device_put(arrays, device))


class Upload:
    """`parts` on their devices. Those that do not fit there are sent again for each pass."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, self.name = parts, object()  # the shelf knows it by that, and keeps no data

    def begin(self) -> None:
        shelf.copies_of(self)

    def __iter__(self) -> Iterator[tuple[PyTree, bool]]:
        """Each part's arrays as soon as they have arrived, and whether they are to stay."""
        copies = shelf.copies_of(self)
        for own in copies:
            yield jax.tree.map(Future.result, own), True
        yield from ((own, False) for own in ahead(sent, self.parts[len(copies) :]))
        shelf.used = time.monotonic()


class _Shelf:
    """The copies of one `Upload`, until another comes or they have been idle for a while."""

    def __init__(self) -> None:
        self._lock, self._is_watched, self.used = threading.RLock(), False, 0.0
        self.reset()

    def reset(self) -> None:
        self._share = _KEPT_SHARE
        self._clear()

    def give_way(self) -> None:
        """After an allocation has failed, keep less."""
        self._share *= 0.75
        self._clear()

    def _clear(self) -> None:
        with self._lock:
            self._owner: object = None
            self._copies: Copies = {}
            self._parts: list[PyTree] = []

    def copies_of(self, upload: Upload) -> list[PyTree]:
        """The first of its parts, as many as fit, with a `Future` for each array."""
        with self._lock:
            if self._owner is not upload.name:
                self._take_over(upload)
            self.used = time.monotonic()
            if not self._is_watched:
                self._expire()
            return self._parts

    def _take_over(self, upload: Upload) -> None:
        keyed = [(part, _keys(i, part)) for i, part in enumerate(upload.parts)]
        old = {k: self._copies[k] for _, keys in keyed for k in keys if k in self._copies}
        self._clear()
        room = {part.device: self._share * _free_bytes(part.device) for part in upload.parts}
        taken: Counter[jax.Device] = Counter()
        for part, keys in keyed:
            arrays, structure = jax.tree.flatten(part.arrays)
            pairs = list(zip(keys, arrays, strict=True))
            taken[part.device] += sum(array.nbytes for key, array in pairs if key not in old)
            if taken[part.device] > room[part.device]:
                break
            for key, array in pairs:
                self._copies[key] = transfers().submit(_copy, array, part.device, old.get(key))
            self._parts.append(jax.tree.unflatten(structure, map(self._copies.get, keys)))
        self._owner = upload.name

    def _expire(self) -> None:
        with self._lock:
            left = self.used + _IDLE_SECONDS - time.monotonic()
            self._is_watched = left > 0
            if not self._is_watched:
                return self.reset()
            timer = threading.Timer(left, self._expire)
            timer.daemon = True
            timer.start()


shelf = _Shelf()


def _free_bytes(device: jax.Device) -> float:
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)


def _keys(position: int, part: Part) -> list[Hashable]:
    """For each array, what a copy must share with it to be worth comparing in full."""

    def key(leaf: int, array: Array) -> Hashable:
        if not isinstance(array, np.ndarray) or array.nbytes < _SHARED_FROM or array.itemsize > 8:
            return object()
        glance = array.flat[:: max(1, array.size // _GLANCE) | 1].tobytes()
        return position, leaf, part.device, array.shape, array.dtype, glance

    return [key(*leaf) for leaf in enumerate(jax.tree.leaves(part.arrays))]


def _copy(array: np.ndarray, device: jax.Device, old: Future[jax.Array] | None) -> jax.Array:
    if old is not None and old.exception() is None:
        theirs = _on_device(old.result(), _factors())
        if np.array_equal(fingerprint(array), jax.device_get(theirs)):
            return old.result()
    return sent(array, device)


@cache
def _factors() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 2**64, _WORDS, np.uint64) | np.uint64(1)


def _hashed(values: Array, factors: Array, xp: ModuleType) -> Array:
    """A change to the last axis of `values`, or to its order, is missed at most once in 2**32."""
    words = values.view(f"uint{8 * values.dtype.itemsize}").astype(np.uint64, copy=False)
    mixed = words >> np.uint64(32)  # or else changes of sign could cancel
    mixed ^= words
    return mixed @ factors if xp is np else (mixed * factors).sum(-1)


def fingerprint(array: np.ndarray) -> np.ndarray:
    """A number for each stretch of `array`, which depends on every bit and on its position."""
    flat = np.ravel(array)
    stretches = (flat[first : first + _WORDS] for first in range(0, flat.size, _WORDS))
    return np.array([_hashed(own, _factors()[: len(own)], np) for own in stretches], np.uint64)


@Compiled
def _on_device(array: jax.Array, factors: jax.Array) -> jax.Array:
    padded = jnp.pad(array.ravel(), (0, -array.size % _WORDS))
    return jnp.asarray(_hashed(padded.reshape(-1, _WORDS), factors, jnp))
