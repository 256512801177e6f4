"""Spreading work over the cores. Compiled code and NumPy both release the interpreter lock."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

_NAME = "mlejax-worker"
T = TypeVar("T")
U = TypeVar("U")


def cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), thread_name_prefix=_NAME)


def in_parallel(function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
    """``map(function, items)``, a few items ahead: memory is bounded and Ctrl-C is prompt."""
    if len(items) == 1 or threading.current_thread().name.startswith(_NAME):
        yield from map(function, items)
        return
    pending: deque[Future[U]] = deque()
    handling = np.geterr()  # NumPy keeps this for each thread

    def task(item: T) -> U:
        with np.errstate(**handling):
            return function(item)

    try:
        for item in items:
            pending.append(_pool(os.getpid()).submit(task, item))
            if len(pending) > 4 * cores():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _SerialBlas:
    """While any fit is inside this context, BLAS uses one thread for each call.

    Its own threads would compete with ours, and they spin for a while after every call.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._limits = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limits.enter_context(_blas().limit(limits=1))
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limits.close()


serial_blas = _SerialBlas()
