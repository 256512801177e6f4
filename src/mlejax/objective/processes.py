"""Rows that are spread over several processes."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeGuard, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from mlejax.arrays import Array
from mlejax.errors import InputError
from mlejax.objective.feeds import Block, BlockSum, Feed

Devices = Sequence[jax.Device]
T = TypeVar("T")
_is_watching = ContextVar("is_watching", default=False)


def is_global(array: object) -> TypeGuard[jax.Array]:
    """Whether this is a JAX array that several processes hold between them."""
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def local_devices(devices: Devices) -> list[jax.Device]:
    return [device for device in devices if device.process_index == jax.process_index()]


def spans_processes(devices: Devices) -> bool:
    return len({device.process_index for device in devices}) > 1


class PeerFailure(InputError):
    """Another process of a distributed fit has raised an error."""


def _gathered(value: ArrayLike) -> np.ndarray:
    from jax.experimental.multihost_utils import process_allgather

    return np.asarray(process_allgather(np.asarray(value)))


def roll_call(failure: str = "") -> None:
    """Tell the others of this process's `failure`, or else raise any of theirs.

    Every exchange starts with this, so a process that fails need not know what the others are
    waiting for.
    """
    message = failure.encode()
    lengths = _gathered(len(message))
    if lengths.any():
        messages = _gathered(np.frombuffer(message.ljust(lengths.max()), np.uint8))
        if not failure:
            peer = np.flatnonzero(lengths)[0]
            raise PeerFailure(f"In process {peer}: {messages[peer].tobytes().decode().strip()}")


@contextmanager
def all_or_none() -> Iterator[None]:
    """An error in one process is raised in all, which would otherwise wait for it."""
    if _is_watching.get():
        yield
        return
    token = _is_watching.set(True)
    try:
        yield
    except PeerFailure:
        raise
    except Exception as error:
        roll_call(str(error) if isinstance(error, InputError) else repr(error))
        raise
    finally:
        _is_watching.reset(token)
    roll_call()


def from_all_processes(value: ArrayLike) -> np.ndarray:
    """Every process's `value`, stacked. All of them must call this together."""
    roll_call()
    return _gathered(value)


def exchanged(message: T) -> list[T]:
    """The same for anything that can be pickled."""
    content = pickle.dumps(message)
    room = 1 << int(from_all_processes(len(content)).max()).bit_length()  # few sizes to compile
    found = _gathered(np.frombuffer(content.ljust(room), np.uint8))
    return [pickle.loads(own.tobytes()) for own in found]


def whole(array: Array) -> np.ndarray:
    """All of `array`. If it `is_global`, all processes must call this together."""
    from jax.experimental.multihost_utils import process_allgather

    return np.asarray(process_allgather(array, tiled=True) if is_global(array) else array)


class ProcessFeed(Feed):
    """This process's rows, with totals over all processes."""

    def __init__(self, local: Feed) -> None:
        self.local, self.block_rows, self.platform = local, local.block_rows, local.platform
        self.count = int(from_all_processes(local.count).sum())

    def blocks(self) -> Iterator[Block]:
        return self.local.blocks()

    def total(self, function: BlockSum, tile: int = 0) -> np.ndarray:
        return from_all_processes(self.local.total(function, tile)).sum(0)

    def sample(self, count: int, rng: np.random.Generator, to_host: bool = False) -> Feed:
        # Processes draw unequal numbers of rows, and `rng` must stay the same in all of them.
        own = np.random.default_rng(rng.integers(2**63))
        share = max(1, count * self.local.count // self.count)
        return ProcessFeed(self.local.sample(share, own, to_host))
