"""Keeping the processes of a distributed fit in agreement. Each holds rows of its own."""

import zlib
from collections.abc import Callable
from dataclasses import replace

import jax

from mlejax.data import Dataset
from mlejax.declare.layout import Layout
from mlejax.declare.starts import Start
from mlejax.errors import InputError
from mlejax.evaluate.spread import from_all_processes
from mlejax.trace.likelihood import Likelihood
from mlejax.workflow.checks import why_not_splittable
from mlejax.workflow.options import Options
from mlejax.workflow.paths import spans_processes


def _holds_a_part(likelihood: Likelihood, options: Options) -> bool:
    """Whether the trace saw only this process's rows. A global array shows it all of them."""
    is_global = any(
        isinstance(a, jax.Array) and not a.is_fully_addressable for a in likelihood.arrays
    )
    return spans_processes(options.devices or ()) and not is_global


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
    if obstacle := why_not_splittable(likelihood, dataset, retrace):
        raise InputError(
            f"Rows that are spread over processes must be independent, but {obstacle}. Pass global "
            "arrays from jax.make_array_from_process_local_data, which any function can use."
        )
    meaning = repr((layout.names, dataset.levels, dataset.columns, start.held.tolist()))
    if len(set(from_all_processes(zlib.crc32(meaning.encode())).tolist())) > 1:
        raise InputError(
            "The processes disagree on the parameters, columns or category levels: this one has "
            f"{layout.names[:20]}. Code the categories the same way in every process."
        )
    return replace(start, x=from_all_processes(start.x)[0])


def over_processes(rows: float, likelihood: Likelihood, options: Options) -> float:
    return (
        float(from_all_processes(float(rows)).sum()) if _holds_a_part(likelihood, options) else rows
    )
