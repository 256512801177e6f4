"""Setting up a fit on a stream."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mlejax.data import Dataset, StreamedData
from mlejax.errors import InputError
from mlejax.evaluate.devices import default_devices
from mlejax.evaluate.objective import Objective
from mlejax.evaluate.spread import Chunk, ChunkedObjective, ProcessFeed, StreamFeed
from mlejax.evaluate.whole import WholeObjective
from mlejax.report.results import Path
from mlejax.trace.capture import data_leaves
from mlejax.trace.likelihood import Likelihood
from mlejax.workflow import checks
from mlejax.workflow.options import Options
from mlejax.workflow.paths import local_feed, row_columns, row_objective, spans_processes
from mlejax.workflow.results import counted_rows


def stream_path(
    likelihood: Likelihood,
    source: StreamedData,
    options: Options,
    retrace: Callable[[Dataset], Likelihood],
    x: np.ndarray,
) -> tuple[Objective, Path, float]:
    """The objective, how it is evaluated, and the number of rows after weighting."""
    devices, first = options.devices or default_devices(()), source.first
    counts: list[float] = []
    doubtful: list[Likelihood] = []

    def on(chunk: Dataset) -> Likelihood:
        leaves = data_leaves(chunk.arguments)
        return replace(likelihood, arrays=(*leaves, *likelihood.arrays[len(leaves) :]))

    def surveyed() -> Iterator[Dataset]:
        is_first_pass = not counts
        for chunk in source.chunks():
            if is_first_pass:
                counts.append(counted_rows(chunk, checks.row_count(chunk)))
                if not doubtful and checks.doubtful_indices(on(chunk)):
                    doubtful.append(on(chunk))
            yield chunk

    if obstacle := checks.why_not_splittable(likelihood, first, retrace):
        if not options.independent_rows or spans_processes(devices):
            raise InputError(
                f"A stream is read in pieces, so its rows must be independent, but {obstacle}. If "
                "each term does depend on its own row alone, pass independent_rows=True."
            )
        checks.require_rows(likelihood, "A stream")
        checks.require_independent_rows(
            replace(likelihood, rows=None, obstacle=obstacle), first, retrace, x, "A stream"
        )

        def build(edit: Callable[[Likelihood], Likelihood]) -> tuple[Objective, Path]:
            def parts() -> Iterator[Objective]:
                return (
                    WholeObjective(edit(retrace(chunk)), chunk.weights, devices[0])
                    for chunk in surveyed()
                )

            return ChunkedObjective(parts), Path("general", obstacle)
    else:

        def chunks() -> Iterator[Chunk]:
            return ((row_columns(on(chunk)), chunk.weights) for chunk in surveyed())

        feed_for = partial(
            local_feed, likelihood, devices=devices, count=max(checks.row_count(first), 2**13)
        )
        feed: Any = StreamFeed(chunks, feed_for, chunks())
        feed = ProcessFeed(feed) if spans_processes(devices) else feed

        def build(edit: Callable[[Likelihood], Likelihood]) -> tuple[Objective, Path]:
            return row_objective(edit(likelihood), feed, (False,) * len(row_columns(likelihood)))

    objective, path = build(lambda same: same)
    if doubtful:
        checks.refuse_bad_indices(
            doubtful[0], objective, lambda: build(Likelihood.strict)[0], x, None
        )
    return objective, path, sum(counts)
