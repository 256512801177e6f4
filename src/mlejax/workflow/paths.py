"""Choosing the fastest way of evaluating a likelihood that its trace allows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.data import Dataset, require_finite
from mlejax.evaluate.blocks import BlockObjective
from mlejax.evaluate.devices import default_devices, device_feed
from mlejax.evaluate.feeds import Feed, HostFeed
from mlejax.evaluate.objective import Objective
from mlejax.evaluate.predictors import PredictorObjective
from mlejax.evaluate.row_derivatives import MOST_SCALARS
from mlejax.evaluate.spread import ProcessFeed
from mlejax.evaluate.unrolling import TooLarge
from mlejax.evaluate.whole import WholeObjective
from mlejax.report.results import Path
from mlejax.trace.channels import find_channels
from mlejax.trace.likelihood import Likelihood
from mlejax.workflow.options import Options

_SCANNED_UP_TO = 2**20  # values; more are checked for NaN as they pass through the kernels
_PREDICTORS_FROM = 8192  # rows
_MOST_DENSE_COEFFICIENTS = 5000
_HOST_BLOCK_VALUES = 2**20


def choose_path(
    likelihood: Likelihood, dataset: Dataset, options: Options
) -> tuple[Objective, Path]:
    devices = options.devices or default_devices(likelihood.arrays)
    form = likelihood.rows
    if form is None:
        if options.missing != "keep":
            require_finite(dataset)
        return WholeObjective(likelihood, dataset.weights, devices[0]), Path(
            "general", likelihood.obstacle
        )
    checked = _checked_in_passing(likelihood, dataset, options)
    feed = local_feed(likelihood, row_columns(likelihood), dataset.weights, devices)
    return row_objective(
        likelihood, ProcessFeed(feed) if spans_processes(devices) else feed, checked
    )


def spans_processes(devices: Sequence[Any]) -> bool:
    return len({device.process_index for device in devices}) > 1


def local_feed(
    likelihood: Likelihood,
    columns: Sequence[Any],
    weights: np.ndarray | None,
    devices: Sequence[Any],
    count: int = 0,
) -> Feed:
    """This process's rows. Blocks are sized for `count` rows, if that is given."""
    count, local = (
        count or len(columns[0]),
        [d for d in devices if d.process_index == jax.process_index()],
    )
    is_global = any(isinstance(c, jax.Array) and not c.is_fully_addressable for c in columns)
    if local == jax.local_devices()[:1] and local[0].platform == "cpu" and not is_global:
        rows = host_block_rows(count, columns, likelihood.size)
        return HostFeed(
            [np.asarray(column) for column in columns], weights, rows, likelihood.calls_lapack
        )
    return device_feed(columns, weights, local, count)


def row_columns(likelihood: Likelihood) -> list[Any]:
    """The arrays that have rows, with the row axis first."""
    assert likelihood.rows is not None
    found = [(likelihood.arrays[i], axis) for i, axis in likelihood.rows.columns]
    return [
        (jnp if isinstance(a, jax.Array) else np).moveaxis(a, axis, 0) if axis else a
        for a, axis in found
    ]


def row_objective(
    likelihood: Likelihood, feed: Feed, checked: tuple[bool, ...]
) -> tuple[Objective, Path]:
    assert likelihood.rows is not None
    if feed.count < _PREDICTORS_FROM:
        reason = "there are too few rows for predictors to repay their compilation"
    elif likelihood.size > _MOST_DENSE_COEFFICIENTS:
        reason = "there are too many parameters to assemble X'WX"
    else:
        channels = find_channels(likelihood.rows)
        try:
            objective = PredictorObjective(likelihood, channels, feed, checked)
        except TooLarge:
            reason = channels.widest_use(MOST_SCALARS)
        else:
            has_designs = any(source.design is not None for source in channels.sources)
            return objective, Path("predictors" if has_designs else "scalars")
    return BlockObjective(likelihood, feed, checked), Path("blocks", reason)


def host_block_rows(count: int, columns: Sequence[Any], size: int) -> int:
    """One of a few sizes; for many rows, as many as fit in a core's cache."""
    if count <= 4096:
        return 128 if count <= 256 else 1024
    width = sum(math.prod(column.shape[1:]) for column in columns)
    rows = np.clip(_HOST_BLOCK_VALUES // width, 1024, 4096 if count <= 2**16 else 2**16)
    # Each block returns a whole gradient or Hessian, which must not outweigh its work.
    outputs = size**2 // 16 if size > 2 * width else 0
    return 2 ** int(np.log2(max(rows, min(outputs, 2**18, count))))


def _checked_in_passing(
    likelihood: Likelihood, dataset: Dataset, options: Options
) -> tuple[bool, ...]:
    """Which columns the kernels must check for NaN. The other data is checked here."""
    assert likelihood.rows is not None
    positions = [i for i, _ in likelihood.rows.columns]
    if options.missing == "keep":
        return (False,) * len(positions)
    data = likelihood.arrays[: len(likelihood.labels)]
    plain = {label: i for i, label in enumerate(likelihood.labels) if label in dataset.arguments}
    large = {name for name, i in plain.items() if i in positions and name not in dataset.shared}
    if sum(array.size for array in data) <= _SCANNED_UP_TO:
        large = set()
    require_finite(replace(dataset, shared=dataset.shared | large))
    return tuple(i in {plain[name] for name in large} for i in positions)
