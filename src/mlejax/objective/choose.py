"""Choosing the fastest way of evaluating a likelihood that its trace allows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array
from mlejax.compile.row_terms import MOST_SCALARS
from mlejax.compile.tracing import Tracer, with_mask
from mlejax.compile.unrolling import TooLarge
from mlejax.compile.xla import platform_of
from mlejax.data.records import Dataset
from mlejax.data.streamed import StreamedData
from mlejax.data.validity import require_finite
from mlejax.objective import processes
from mlejax.objective.blocks import BlockObjective
from mlejax.objective.devices import UploadFeed, device_feed, row_shards
from mlejax.objective.feeds import Feed, HostFeed, RowWeights
from mlejax.objective.interface import Objective
from mlejax.objective.predictors import PredictorObjective
from mlejax.objective.processes import Devices, is_global, local_devices
from mlejax.objective.streams import ChunkedObjective, StreamFeed
from mlejax.objective.whole import WholeObjective
from mlejax.trace.capture import data_leaves
from mlejax.trace.channels import find_channels
from mlejax.trace.independence import why_not_in_pieces
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.program import Arrays

_SCANNED_UP_TO = 2**20  # values; more are checked for NaN as they pass through the kernels
_MOST_DENSE_COEFFICIENTS = 5000
_HOST_BLOCK_VALUES = 2**20


@dataclass(frozen=True)
class Path:
    """How the likelihood was evaluated, and why no faster way was open."""

    name: str
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.name}, because {self.reason}" if self.reason else self.name


def in_memory(
    likelihood: Likelihood, dataset: Dataset, devices: Devices, is_checked: bool
) -> tuple[Objective, Path]:
    """If the data `is_checked`, a NaN in it is refused here or makes the value NaN."""
    if likelihood.rows is None:
        if is_checked:
            require_finite(dataset)
        objective = WholeObjective(likelihood, dataset.weights, local_devices(devices)[0])
        return objective, Path("general", likelihood.obstacle)
    checked, columns = _checked_in_passing(likelihood, dataset, is_checked), row_columns(likelihood)
    largest = max(columns, key=np.size)
    if is_global(largest) and largest.is_fully_replicated:  # each process has all of the rows
        columns, devices = list(map(np.asarray, columns)), local_devices(devices)
    feed = local_feed(likelihood, columns, dataset.weights, devices)
    if isinstance(feed, UploadFeed):
        feed.upload.begin()  # while derivatives are traced and the pilot runs
    return row_objective(likelihood, feed, devices, checked)


def on_stream(
    likelihood: Likelihood, stream: StreamedData, tracer: Tracer, devices: Devices
) -> tuple[Objective, Path]:
    """`likelihood` reads the stream's `example`."""
    if obstacle := why_not_in_pieces(likelihood, with_mask(tracer.spec, stream.example), tracer):
        return _chunked(likelihood, stream, tracer, devices[0]), Path("general", obstacle)

    def feed_for(chunk: Dataset) -> Feed:
        own = likelihood.reading(data_leaves(with_mask(tracer.spec, chunk).arguments))
        return local_feed(likelihood, row_columns(own), chunk.weights, devices, stream.part_rows)

    example, rows = feed_for(stream.example), stream.totals.rows
    feed = StreamFeed(lambda: map(feed_for, stream.parts()), example, rows)
    is_checked = (False,) * len(row_columns(likelihood))  # the reader has looked for NaN
    return row_objective(likelihood, feed, devices, is_checked)


def _chunked(
    likelihood: Likelihood, stream: StreamedData, tracer: Tracer, device: jax.Device
) -> Objective:
    """The general path on each chunk, with any penalty in the first."""
    made: dict[tuple[int, bool], tuple[Likelihood, WholeObjective]] = {}  # they hold the kernels

    def parts() -> Iterator[Objective]:
        for number, chunk in enumerate(stream.parts()):
            if (key := (chunk.rows, number == 0)) not in made:
                traced = tracer(chunk) if number == 0 else tracer(chunk).unpenalised()
                made[key] = traced, WholeObjective(traced, chunk.weights, device)
            traced, part = made[key]
            arrays = traced.reading(data_leaves(with_mask(tracer.spec, chunk).arguments)).arrays
            yield part.reading(arrays, chunk.weights)

    sample, rows = WholeObjective(likelihood, stream.example.weights, device), stream.totals.rows
    return ChunkedObjective(parts, rows, sample.cost * rows / sample.rows)


def local_feed(
    likelihood: Likelihood, columns: Arrays, weights: RowWeights, devices: Devices, count: int = 0
) -> Feed:
    """This process's rows. Blocks are sized for `count` rows, if that is given."""
    count, local = count or len(columns[0]), local_devices(devices)
    if platform_of(local) != "cpu":
        return device_feed(columns, weights, local, count)
    if is_global(largest := max(columns, key=np.size)):
        [(columns, shard_weights)] = row_shards(largest, columns, weights)
        weights = None if shard_weights is None else np.asarray(shard_weights)
    order: Any = "C" if count <= 2**13 else None  # a copy is then cheaper than another route
    own = [np.asarray(column, order=order) for column in columns]
    rows = host_block_rows(count, own, likelihood.size)
    return HostFeed(own, weights, rows, likelihood.calls_lapack)


def row_columns(likelihood: Likelihood) -> list[Array]:
    """The arrays that have rows, with the row axis first."""
    assert likelihood.rows is not None
    found = [(likelihood.arrays[i], axis) for i, axis in likelihood.rows.columns]
    return [
        (jnp if isinstance(a, jax.Array) else np).moveaxis(a, axis, 0) if axis else a
        for a, axis in found
    ]


def row_objective(
    likelihood: Likelihood, local: Feed, devices: Devices, checked: tuple[bool, ...]
) -> tuple[Objective, Path]:
    assert likelihood.rows is not None
    feed = processes.ProcessFeed(local) if processes.spans_processes(devices) else local
    if likelihood.size > _MOST_DENSE_COEFFICIENTS:
        reason = "there are too many parameters to assemble X'WX"
    else:
        channels = find_channels(likelihood.rows)
        try:
            objective = PredictorObjective(likelihood, channels, feed, checked)
        except TooLarge:
            reason = channels.widest_use(MOST_SCALARS)
        else:
            return objective, Path("predictors" if channels.has_designs else "scalars")
    return BlockObjective(likelihood, feed, checked), Path("blocks", reason)


def host_block_rows(count: int, columns: Arrays, size: int) -> int:
    """One of a few sizes; for many rows, as many as fit in a core's cache."""
    if count <= 4096:
        return 128 if count <= 256 else 1024
    width = sum(math.prod(column.shape[1:]) for column in columns)
    rows = np.clip(_HOST_BLOCK_VALUES // width, 1024, 8192 if count <= 2**16 else 2**16)
    # Each block returns a whole gradient or Hessian, which must not outweigh its work.
    outputs = size**2 // 16 if size > 2 * width else 0
    return 2 ** int(np.log2(max(rows, min(outputs, 2**18, count))))


def _checked_in_passing(
    likelihood: Likelihood, dataset: Dataset, is_checked: bool
) -> tuple[bool, ...]:
    """Which columns the kernels must check for NaN. The other data is checked here."""
    assert likelihood.rows is not None
    positions = [i for i, _ in likelihood.rows.columns]
    if not is_checked:
        return (False,) * len(positions)
    data = likelihood.arrays[: len(likelihood.labels)]
    plain = {label: i for i, label in enumerate(likelihood.labels) if label in dataset.arguments}
    large = {name for name, i in plain.items() if i in positions and name not in dataset.shared}
    if sum(array.size for array in data) <= _SCANNED_UP_TO:
        large = set()
    require_finite(replace(dataset, shared=dataset.shared | large))
    return tuple(i in {plain[name] for name in large} for i in positions)
