"""Tasks made from a fitted one: other options, one dataset of a batch, or the bootstrap's draws."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from mlejax.arrays import PyTree
from mlejax.compile.xla import platform_of
from mlejax.data.batch import ManyDatasets
from mlejax.data.datasets import Datasets
from mlejax.data.grouping import dense_codes
from mlejax.data.reading import read_again
from mlejax.data.records import Dataset
from mlejax.data.streamed import StreamedData
from mlejax.fitting.batches.buckets import sort_into_buckets
from mlejax.fitting.batches.compiled import filled
from mlejax.fitting.checks import Use, require, require_same_function, require_supported
from mlejax.fitting.clusters import coded, labels_in
from mlejax.fitting.cov_options import Cluster, checked_kind
from mlejax.fitting.estimates import Estimates
from mlejax.fitting.indices import stray_indices
from mlejax.fitting.objectives import lane_part, with_objectives
from mlejax.fitting.options import Keywords, bears_on_data, split_keywords, with_snapshots
from mlejax.fitting.prepare import prepare_on
from mlejax.fitting.processes import failing_together
from mlejax.fitting.task import Task
from mlejax.objective.lanes import Lanes, SharedRowsForm
from mlejax.parameters.starts import combined_fixes
from mlejax.trace.likelihood import Likelihood

Weights = Callable[[np.ndarray], np.ndarray]  # from the numbers of some draws to (draws, rows)


def changed(task: Task, changes: Keywords) -> Task:
    """The same rows under other keywords. `fix` adds to what was fixed."""
    require_same_function(task)
    changes = with_snapshots(changes)
    if changes.get("fix") is not None:
        changes["fix"] = combined_fixes(task.keywords.get("fix"), changes["fix"])
    keywords = {**task.keywords, **changes}
    options, request = split_keywords(task.spec, keywords)
    given = [value for name, value in changes.items() if bears_on_data(name)]
    stream = task.data.passes.stream if isinstance(task.data, StreamedData) else None
    with failing_together(options):
        require_supported(task.spec, keywords, options, "fit_many" if task.count else "fit", stream)
        data = task.data.again([*given, *labels_in(changes.get("cov"))])
        data = read_again(data, request) if given else data
        return prepare_on(data, task.spec, keywords, options)


def with_cov(task: Task, cov: PyTree) -> Task:
    """For other errors at the same maximum."""
    kind = checked_kind(cov, task.data.example.weight_kind)
    if kind not in ("observed", None):
        require(task, Use("This kind of `cov`"))
    if isinstance(kind, Cluster):
        task = replace(task, data=task.data.again(labels_in(kind)))
    return replace(task.with_options(cov=coded(task, kind)), keywords={**task.keywords, "cov": cov})


def one_of(task: Task, i: int) -> Task:
    """Dataset `i` of a batch, as `fit` would have prepared it."""
    assert isinstance(task.data, ManyDatasets)
    require_same_function(task)
    layout, cov = task.layout, task.options.cov
    values = layout.natural(task.start.x[i if len(task.start.x) > 1 else 0])
    start = {label: values[leaf.positions] for label, leaf in layout.leaves.items()}
    fix = {layout.names[j]: values[j] for j in np.flatnonzero(task.start.fixed)}
    if isinstance(cov, Cluster):
        cov = replace(cov, groups=tuple(dense_codes(codes[i]) for codes in cov.groups))
    own: Keywords = {"start": start, "fix": fix, "cov": cov, "devices": task.options.devices}
    spec, options = replace(task.spec, declared=layout.declared), replace(task.options, **own)
    found = prepare_on(task.data.one(i), spec, {**task.keywords, **own}, options)
    return replace(found, watch=task.watch)


def reweighted(task: Task, estimates: Estimates, weights: Weights, count: int) -> Task:
    """`count` draws, which share the one copy of the data and differ in their `weights`."""
    task, likelihood = _for_draws(task, estimates, count), task.parts[0].likelihood
    rows, platform = likelihood.terms.shapes[0][0], platform_of(task.devices)
    arrays = likelihood.arrays
    if platform == "cpu":  # or each call would copy them
        arrays = jax.device_put(arrays, task.devices[0])

    def supply(draws: np.ndarray, lanes: int) -> Lanes:
        return Lanes(arrays, filled(weights(draws), lanes), np.int64(rows))

    form = SharedRowsForm(likelihood, (False,) * len(arrays), False, rows, platform)
    return replace(task, parts=(lane_part(task, form, supply, np.arange(count), None),))


def simulated(task: Task, estimates: Estimates, drawn: dict[str, PyTree], count: int) -> Task:
    """`count` datasets, in which the stacked arguments that were `drawn` replace the task's own."""
    dataset, weights = task.data.example, task.weights
    stacked = replace(
        dataset,
        arguments=dataset.arguments | drawn,
        shared=frozenset(dataset.arguments.keys() - drawn.keys()),
        weights=None if weights is None else np.broadcast_to(weights, (count, *weights.shape)),
        kept=None,
    )
    datasets = Datasets(np.arange(count), stacked, np.zeros(count, bool))
    data = ManyDatasets(task.data.reader, task.data.request, dataset, datasets)

    def trace(shapes: Dataset) -> Likelihood:
        own = replace(shapes, shared=dataset.shared)  # what all draws share may still have rows
        return task.integration.likelihood(own) if task.integration else task.tracer(own)

    buckets, _ = sort_into_buckets(datasets, task.spec, trace)
    task = with_objectives(replace(_for_draws(task, estimates, count), data=data, buckets=buckets))
    return replace(task, rejected=stray_indices(task, task.start.x))


def _for_draws(task: Task, estimates: Estimates, count: int) -> Task:
    task = task.with_options(solver="auto", batch_size=None, max_iter=None, starts=1, verbose=False)
    return replace(task.started_at(estimates.x), count=count, nobs=np.repeat(task.nobs, count))
