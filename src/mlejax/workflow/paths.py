"""Choosing the fastest way of evaluating a likelihood that its trace allows."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from mlejax.data import Dataset, require_finite
from mlejax.evaluate.blocks import BlockObjective
from mlejax.evaluate.feeds import HostFeed
from mlejax.evaluate.objective import Objective
from mlejax.evaluate.whole import WholeObjective
from mlejax.report.results import Path
from mlejax.trace.likelihood import Likelihood
from mlejax.workflow.options import Options


def choose_path(
    likelihood: Likelihood, dataset: Dataset, options: Options
) -> tuple[Objective, Path]:
    device = options.devices[0] if options.devices else jax.local_devices()[0]
    form = likelihood.rows
    if options.missing != "keep":
        require_finite(dataset)
    if form is None:
        return WholeObjective(likelihood, dataset.weights, device), Path(
            "general", likelihood.obstacle
        )
    columns = [np.moveaxis(np.asarray(likelihood.arrays[i]), axis, 0) for i, axis in form.columns]
    rows = 128 if form.count <= 256 else 1024 if form.count <= 4096 else 4096
    feed = HostFeed(columns, dataset.weights, rows)
    return BlockObjective(likelihood, feed, (False,) * len(columns), device.platform), Path(
        "blocks"
    )
