"""Choosing the fastest way of evaluating a likelihood that its trace allows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.compile.row_derivatives import MOST_SCALARS
from mlejax.compile.unrolling import TooLarge
from mlejax.data import Dataset, require_finite
from mlejax.fitting import checks
from mlejax.fitting.options import Options
from mlejax.objective.blocks import BlockObjective
from mlejax.objective.devices import default_devices, device_feed
from mlejax.objective.feeds import Feed, HostFeed
from mlejax.objective.interface import Objective
from mlejax.objective.predictors import PredictorObjective
from mlejax.objective.streams import ProcessFeed
from mlejax.objective.whole import WholeObjective
from mlejax.report.results import Path
from mlejax.trace.channels import find_channels
from mlejax.trace.likelihood import Likelihood

_SCANNED_UP_TO = 2**20  # values; more are checked for NaN as they pass through the kernels
_MOST_DENSE_COEFFICIENTS = 5000
_HOST_BLOCK_VALUES = 2**20


def choose_path(
    likelihood: Likelihood, dataset: Dataset, options: Options
) -> tuple[Objective, Path]:
    """The objective for data in memory, and how it is evaluated."""
    devices = options.devices or default_devices(likelihood.arrays)
    if likelihood.rows is None:
        if options.missing != "keep":
            require_finite(dataset)
        objective = WholeObjective(likelihood, dataset.weights, local_devices(devices)[0])
        return objective, Path("general", likelihood.obstacle)
    checked, columns = _checked_in_passing(likelihood, dataset, options), row_columns(likelihood)
    largest = max(columns, key=np.size)
    if is_global(largest) and largest.is_fully_replicated:  # each process has all of the rows
        columns, devices = list(map(np.asarray, columns)), local_devices(devices)
    feed = local_feed(likelihood, columns, dataset.weights, devices)
    feed = ProcessFeed(feed) if spans_processes(devices) else feed
    return row_objective(likelihood, feed, checked)


def refuse_stray_indices(
    likelihood: Likelihood,
    dataset: Dataset,
    options: Options,
    x: np.ndarray,
    objective: Objective | None = None,
) -> None:
    """Refuse an index that is out of range in these rows, with no help from other processes."""
    if not checks.doubtful_indices(likelihood):
        return
    if spans_processes(options.devices or ()) and not any(map(is_global, likelihood.arrays)):
        options, objective = replace(options, devices=local_devices(options.devices)), None
    strict = likelihood.strict()
    if strict.rows is None or likelihood.rows is None:  # the two must give their terms alike
        likelihood, strict = replace(likelihood, rows=None), replace(strict, rows=None)
        objective = None
    plain = objective or choose_path(likelihood, dataset, options)[0]
    checks.refuse_bad_indices(
        likelihood, plain, lambda: choose_path(strict, dataset, options)[0], x, dataset.kept
    )


def is_global(array: Any) -> bool:
    """Whether this is a JAX array that several processes hold between them."""
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def local_devices(devices: Sequence[Any]) -> list[Any]:
    return [device for device in devices if device.process_index == jax.process_index()]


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
    count, local = count or len(columns[0]), local_devices(devices)
    is_host = local == jax.local_devices()[:1] and local[0].platform == "cpu"
    if is_host and not any(map(is_global, columns)):
        rows = host_block_rows(count, columns, likelihood.size)
        order: Any = "C" if count <= 2**13 else None  # a copy is then cheaper than another route
        own = [np.asarray(column, order=order) for column in columns]
        return HostFeed(own, weights, rows, likelihood.calls_lapack)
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
    if likelihood.size > _MOST_DENSE_COEFFICIENTS:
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
    rows = np.clip(_HOST_BLOCK_VALUES // width, 1024, 8192 if count <= 2**16 else 2**16)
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
