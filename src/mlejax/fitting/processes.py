"""Keeping the processes of a distributed fit in agreement. Each holds rows of its own."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import jax
import numpy as np

from mlejax.errors import InputError
from mlejax.fitting.options import Options
from mlejax.fitting.task import Task
from mlejax.objective.processes import PeerFailure, from_all_processes, roll_call, spans_processes
from mlejax.parameters.starts import Start
from mlejax.trace.independence import read_whole


@contextmanager
def failing_together(options: Options) -> Iterator[None]:
    """An error in one process is raised in all, which would otherwise wait for it."""
    if not spans_processes(options.devices or ()):
        yield
        return
    if len({device.process_index for device in options.devices or ()}) < jax.process_count():
        raise InputError("`devices` must belong to this process alone, or include every process.")
    try:
        yield
    except PeerFailure:
        raise
    except Exception as error:
        roll_call(str(error) if isinstance(error, InputError) else repr(error))
        raise
    roll_call()


def agreed_start(task: Task) -> Start:
    """The first process's start, once it is clear that all are fitting the same model."""
    start, layout, likelihood, dataset = task.start, task.layout, task.likelihood, task.data.example
    if not task.holds_some_rows:
        return start
    meaning = repr((layout.names, dataset.levels, dataset.columns, start.held.tolist()))
    if not _is_common(meaning.encode()):
        raise InputError(
            "The processes disagree on the parameters, columns or category levels: this one has "
            f"{layout.names[:20]}. Code the categories the same way in every process."
        )
    tables = (np.asarray(likelihood.arrays[i], float) for i in sorted(read_whole(likelihood)))
    if not _is_common(b"".join(table.tobytes() for table in tables)):
        raise InputError(
            "The processes disagree on data that has no rows, such as a lookup table. Give every "
            "process the same values."
        )
    return replace(start, x=from_all_processes(start.x)[0])


def over_processes(task: Task, count: np.ndarray) -> np.ndarray:
    """The total of a count that each process makes of its own rows."""
    return from_all_processes(count).sum(0) if task.holds_some_rows else count


def _is_common(content: bytes) -> bool:
    return len(set(from_all_processes(zlib.crc32(content)).tolist())) == 1
