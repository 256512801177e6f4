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
    columns = row_columns(likelihood, likelihood.arrays)
    checked = _checked_in_passing(likelihood, dataset, options)
    feed: Feed
    if len(devices) == 1 and devices[0] == jax.local_devices()[0] and devices[0].platform == "cpu":
        rows = host_block_rows(form.count, columns, likelihood.size)
        feed = HostFeed(
            [np.asarray(column) for column in columns],
            dataset.weights,
            rows,
            likelihood.calls_lapack,
        )
    else:
        feed = device_feed(columns, dataset.weights, devices)
    return row_objective(likelihood, feed, checked)


def row_columns(likelihood: Likelihood, arrays: Sequence[Any]) -> list[Any]:
    """Those of `arrays` that have rows, with the row axis first."""
    assert likelihood.rows is not None
    return [
        (jnp if isinstance(arrays[i], jax.Array) else np).moveaxis(arrays[i], axis, 0)
        if axis
        else arrays[i]
        for i, axis in likelihood.rows.columns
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
