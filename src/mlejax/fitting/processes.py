"""Keeping the processes of a distributed fit in agreement. Each holds rows of its own."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import jax
import numpy as np

from mlejax.data import Dataset
from mlejax.data.formula import is_rowwise
from mlejax.errors import InputError, listing
from mlejax.fitting.options import Options
from mlejax.objective.choose import is_global, spans_processes
from mlejax.objective.streams import PeerFailure, from_all_processes, roll_call
from mlejax.parameters.layout import Layout
from mlejax.parameters.starts import Start
from mlejax.trace.likelihood import Likelihood
from mlejax.workflow.splitting import read_whole, why_not_in_pieces


@contextmanager
def failing_together(options: Options) -> Iterator[None]:
    """An error in one process is raised in all, which would otherwise wait for it."""
    if not spans_processes(options.devices or ()):
        yield
        return
    if len({device.process_index for device in options.devices}) < jax.process_count():
        raise InputError("`devices` must belong to this process alone, or include every process.")
    try:
        yield
    except PeerFailure:
        raise
    except Exception as error:
        roll_call(str(error) if isinstance(error, InputError) else repr(error))
        raise
    roll_call()


def agreed_start(
    start: Start,
    layout: Layout,
    likelihood: Likelihood,
    dataset: Dataset,
    options: Options,
    retrace: Callable[[Dataset], Likelihood],
) -> Start:
    """The first process's start, once it is clear that all are fitting the same model."""
    if not _holds_a_part(likelihood, options):
        return start
    if obstacle := why_not_in_pieces(likelihood, dataset, retrace) or _mixing_formula(dataset):
        raise InputError(
            f"Rows that are spread over processes must be independent, but {obstacle}. Pass global "
            "arrays from jax.make_array_from_process_local_data, which any function can use."
        )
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


def over_processes(rows: float, likelihood: Likelihood, options: Options) -> float:
    """The total of a count that each process makes of the rows that its trace saw."""
    if not _holds_a_part(likelihood, options):
        return rows
    return float(from_all_processes(float(rows)).sum())


def _holds_a_part(likelihood: Likelihood, options: Options) -> bool:
    """Whether the trace saw only this process's rows. A global array shows it all of them."""
    return spans_processes(options.devices or ()) and not any(map(is_global, likelihood.arrays))


def _mixing_formula(dataset: Dataset) -> str:
    calls = {call for formula in dataset.formulas.values() for call in formula.calls}
    mixing = sorted(call for call in calls if not is_rowwise(call))
    return f"a formula calls {listing(mixing)}, which may depend on other rows" if mixing else ""


def _is_common(content: bytes) -> bool:
    return len(set(from_all_processes(zlib.crc32(content)).tolist())) == 1
