"""Setting up a fit on a stream."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from mlejax.data import Dataset, StreamedData
from mlejax.data.chunks import chunk_rows, recut
from mlejax.data.digest import Digest, digest_of_parts
from mlejax.errors import InputError
from mlejax.fitting import checks
from mlejax.fitting.batches.buckets import with_mask
from mlejax.fitting.options import Options
from mlejax.objective.choose import (
    local_feed,
    refuse_stray_indices,
    row_columns,
    row_objective,
    spans_processes,
)
from mlejax.objective.devices import default_devices
from mlejax.objective.feeds import Feed
from mlejax.objective.interface import Objective
from mlejax.objective.streams import Chunk, ChunkedObjective, ProcessFeed, StreamFeed
from mlejax.objective.whole import WholeObjective
from mlejax.parameters.specification import MASK
from mlejax.report.results import Path
from mlejax.trace.capture import data_leaves
from mlejax.trace.likelihood import Likelihood
from mlejax.workflow.results import counted_rows, observed_sample, original_rows
from mlejax.workflow.splitting import why_not_in_pieces

_PROBE_ROWS = 512  # on which the function is examined

Retrace = Callable[[Dataset], Likelihood]
Traced = tuple[Likelihood, Dataset]  # a chunk, and the likelihood that reads its arrays


def stream_path(
    likelihood: Likelihood, source: StreamedData, options: Options, retrace: Retrace, x: np.ndarray
) -> tuple[Objective, Path, float, Digest]:
    """The objective, how it is evaluated, the number of rows after weighting, and their digest."""
    devices, rows = options.devices or default_devices(()), chunk_rows(source.first)
    chunks = partial(_chunks, source, MASK in likelihood.labels)
    probe = next(chunks(_PROBE_ROWS))
    if checks.row_count(source.first) == 1:  # an axis of length 1 looks like broadcasting
        likelihood = retrace(probe)
    if obstacle := why_not_in_pieces(likelihood, probe, retrace):
        _require_declared_independent(obstacle, probe, options, retrace, x)
    traces: dict[int, Likelihood] = {}
    counts: list[float] = []
    checksums: list[list[int]] = []

    def at_own_size(chunk: Dataset) -> Likelihood:
        if (count := checks.row_count(chunk)) not in traces:  # a whole chunk, or the last one
            traces[count] = retrace(chunk)
        own = _reading(traces[count], chunk)
        return replace(own, rows=None) if obstacle else own

    def one_pass() -> Iterator[Traced]:
        for chunk in chunks(rows):
            yield at_own_size(chunk) if obstacle else _reading(likelihood, chunk), chunk

    def first_pass() -> Iterator[Traced]:
        for own, chunk in one_pass():
            if checks.doubtful_indices(own):
                refuse_stray_indices(at_own_size(chunk), chunk, options, x)
            counts.append(counted_rows(chunk, checks.row_count(chunk)))
            read = {name: chunk.arguments[name] for name in source.first.arguments}  # no mask
            checksums.append(observed_sample(replace(chunk, arguments=read)).checksums())
            yield own, chunk

    if obstacle:
        part = partial(_whole_chunk, {}, devices[0])
        objective: Objective = ChunkedObjective(
            lambda: map(part, one_pass()), map(part, first_pass())
        )
        path = Path("general", obstacle)
    else:
        feed = _row_feed(likelihood, one_pass, first_pass(), devices)
        is_checked = (False,) * len(row_columns(likelihood))  # the reader has looked for NaN
        objective, path = row_objective(likelihood, feed, is_checked)
    return objective, path, sum(counts), digest_of_parts(checksums, source.first.weight_kind)


def stream_rows(source: StreamedData, rows: np.ndarray) -> np.ndarray:
    """Positions among the fitted rows, as positions in the stream. This takes one pass."""
    found, first = rows.copy(), 0
    for chunk in source.chunks():
        inside = (rows >= first) & (rows < first + checks.row_count(chunk))
        found[inside] = chunk.offset + original_rows(rows[inside] - first, chunk.kept)
        first += checks.row_count(chunk)
    return found


def _chunks(source: StreamedData, takes_mask: bool, rows: int) -> Iterator[Dataset]:
    needs_mask = takes_mask and MASK not in source.first.arguments
    for chunk in recut(source.chunks(), rows):
        yield with_mask(chunk, partial(np.ones, dtype=bool)) if needs_mask else chunk


def _reading(likelihood: Likelihood, chunk: Dataset) -> Likelihood:
    return likelihood.reading(data_leaves(chunk.arguments))


def _require_declared_independent(
    obstacle: str, probe: Dataset, options: Options, retrace: Retrace, x: np.ndarray
) -> None:
    if not options.independent_rows:
        raise InputError(
            f"A stream is read in pieces, so its rows must be independent, but {obstacle}. If "
            "each term does depend on its own row alone, pass independent_rows=True."
        )
    unproved = replace(retrace(probe), rows=None, obstacle=obstacle)
    checks.require_rows(unproved, "A stream")
    checks.require_independent_rows(unproved, probe, retrace, x, "A stream")


def _row_feed(
    likelihood: Likelihood,
    one_pass: Callable[[], Iterator[Traced]],
    first_pass: Iterator[Traced],
    devices: Sequence[Any],
) -> Feed:
    def columns(chunks: Iterator[Traced]) -> Iterator[Chunk]:
        return ((row_columns(own), chunk.weights) for own, chunk in chunks)

    feed_for = partial(local_feed, likelihood, devices=devices)
    feed = StreamFeed(lambda: columns(one_pass()), feed_for, columns(first_pass))
    return ProcessFeed(feed) if spans_processes(devices) else feed


def _whole_chunk(made: dict[int, WholeObjective], device: Any, traced: Traced) -> Objective:
    """The general path on one chunk. Chunks of one length share the kernels in `made`."""
    likelihood, chunk = traced
    if (count := checks.row_count(chunk)) not in made:
        made[count] = WholeObjective(likelihood, chunk.weights, device)
    part = copy(made[count])
    weights = () if chunk.weights is None else (chunk.weights,)
    part.arrays = jax.device_put((*likelihood.arrays, *weights), device)
    return part
