"""Giving a checked task what the solvers work on: an objective for each part of its data."""

from dataclasses import replace
from functools import partial

import numpy as np

from mlejax.compile.xla import platform_of
from mlejax.data.streamed import StreamedData
from mlejax.data.validity import require_finite
from mlejax.errors import InputError
from mlejax.fitting.batches.buckets import Bucket
from mlejax.fitting.batches.compiled import LaneObjective, Supply, as_index, compiled_rules
from mlejax.fitting.points import rules_for
from mlejax.fitting.processes import over_processes
from mlejax.fitting.task import Part, Task
from mlejax.objective.choose import Path, in_memory, on_stream
from mlejax.objective.interface import Objective
from mlejax.objective.jeffreys import JeffreysForm, JeffreysObjective
from mlejax.objective.lanes import LaneForm
from mlejax.objective.processes import local_devices
from mlejax.objective.whole import WholeObjective
from mlejax.trace.rows import NoProof


def with_objectives(task: Task) -> Task:
    if task.integration and not task.integration.rules:
        task = replace(task, integration=replace(task.integration, rules=rules_for(task)))
    try:
        return _for_batch(task) if task.buckets else _for_one(task)
    except NoProof as obstacle:
        return without_row_form(task, obstacle)


def without_row_form(task: Task, obstacle: NoProof) -> Task:
    """JAX's derivative rules are read only when they are needed, and one may mix rows."""
    if isinstance(task.data, StreamedData) or any(b.lengths is not None for b in task.buckets):
        raise InputError(f"These rows must be proved independent, but {obstacle}.") from None
    general = partial(replace, rows=None, obstacle=str(obstacle))
    traces = tuple(trace._replace(likelihood=general(trace.likelihood)) for trace in task.traces)
    buckets = tuple(replace(own, likelihood=general(own.likelihood)) for own in task.buckets)
    return with_objectives(replace(task, traces=traces, buckets=buckets))


def _for_one(task: Task) -> Task:
    data, likelihood, is_checked = task.data, task.likelihood, task.options.missing != "keep"
    nobs = data.nobs(np.array([likelihood.terms.count]))
    plain: Objective
    if integration := task.integration:
        if is_checked:
            require_finite(data.example)
        likelihood, path = integration.likelihood(data.example), integration.path
        plain = WholeObjective(likelihood, task.weights, local_devices(task.devices)[0])
        nobs = np.array([integration.nobs(data.example)])
    elif isinstance(data, StreamedData):
        plain, path = on_stream(likelihood, data, task.tracer, task.devices)
    else:
        plain, path = in_memory(likelihood, data.example, task.devices, is_checked)
    objective = plain
    if task.options.penalty == "jeffreys":
        objective = JeffreysObjective(likelihood, task.weights, task.devices[0], _free(task))
        path = Path("general", "the Jeffreys penalty involves all the rows at once")
    part = Part(np.zeros(1, int), likelihood, objective, plain)
    return replace(task, parts=(part,), path=path, nobs=np.round(over_processes(task, nobs)))


def _for_batch(task: Task) -> Task:
    terms = np.zeros(task.count or 0)
    for bucket in task.buckets:
        terms[as_index(bucket.datasets)] = bucket.nobs
    kind = "independent rows" if task.likelihood.rows else "whole datasets"
    parts = tuple(bucket_part(task, bucket) for bucket in task.buckets)
    path = Path(f"lanes of {kind}", task.likelihood.obstacle)
    nobs = task.data.nobs(terms)
    return replace(task, parts=parts, path=path, nobs=np.round(nobs, out=nobs))


def bucket_part(task: Task, bucket: Bucket) -> Part:
    is_checked, platform = task.options.missing != "keep", platform_of(task.devices)
    form = LaneForm(bucket.likelihood, bucket.is_own, is_checked, bucket.rows, platform)
    return lane_part(task, form, bucket.supply, bucket.datasets, bucket.lengths)


def lane_part(
    task: Task, form: LaneForm, supply: Supply, datasets: np.ndarray, lengths: np.ndarray | None
) -> Part:
    rules = compiled_rules(task.layout, task.start.held, task.options)
    objective = partial(
        LaneObjective,
        supply=supply,
        count=len(datasets),
        devices=task.devices,
        lengths=lengths,
    )
    if task.options.penalty != "jeffreys":
        return Part(datasets, form.likelihood, plain := objective(form, rules=rules), plain)
    own = form.likelihood, form.is_own, form.is_checked, form.rows, form.platform
    penalised = objective(JeffreysForm(*own, _free(task)), rules=rules)
    return Part(datasets, form.likelihood, penalised, objective(form))


def _free(task: Task) -> tuple[int, ...]:
    return tuple(np.flatnonzero(~task.start.held).tolist())
