"""Finding an index that is out of range, for which JAX would silently use another entry.

It is allowed where `where` discards what it looks up, so the function is run twice: as it is,
and in a form in which such a lookup spoils the result.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from mlejax.compile.derivatives import Kind
from mlejax.compile.quantities import computed
from mlejax.data.datasets import all_values
from mlejax.data.records import Dataset
from mlejax.data.streamed import StreamedData
from mlejax.errors import InputError, row_listing
from mlejax.fitting.objectives import bucket_part
from mlejax.fitting.task import Task
from mlejax.latent.integration import Integration
from mlejax.objective.choose import in_memory
from mlejax.objective.interface import rows_where
from mlejax.objective.processes import local_devices
from mlejax.trace.capture import data_leaves
from mlejax.trace.indices import Index, index_range, indices
from mlejax.trace.likelihood import Likelihood

Doubtful = list[tuple[Index, tuple[float, float] | None]]  # each with its range, if that is known


def stray_indices(task: Task, x: np.ndarray) -> dict[int, str]:
    """The datasets of a batch that use such an index at `x`, each with a message.

    If that is all of them, or if there is only one dataset, the message is raised.
    """
    if task.count is not None:
        return _in_batch(task, x)
    whole = _on_all_values(task)
    if not (doubtful := doubtful_indices(whole)):
        return {}
    if task.integration:
        found = [_in_integral(task.integration, task.data.example, task.layout.natural(x[0]))]
    else:
        found = [_in_rows(task, dataset, x[0]) for dataset in task.data.parts()]
    if spoiled := [rows for rows in found if rows is not None]:
        raise InputError(_message(whole, doubtful, np.concatenate(spoiled)))
    return {}


def _on_all_values(task: Task) -> Likelihood:
    """A likelihood whose arrays span the range of the data, whatever their shapes."""
    likelihood, data = task.likelihood, task.data
    if isinstance(data, StreamedData):
        pairs = zip(likelihood.labels, likelihood.arrays, strict=False)
        return likelihood.reading([data.totals.extremes.get(label, a) for label, a in pairs])
    if task.integration:
        dataset = task.integration.conditional.completed(data.example)
        return likelihood.reading(data_leaves(dataset.arguments))
    return likelihood


def _in_rows(task: Task, dataset: Dataset, x: np.ndarray) -> np.ndarray | None:
    """The rows that are spoiled, which are none if only a scalar is. None if nothing is."""
    likelihood = task.likelihood if dataset is task.data.example else task.tracer(dataset)
    strict = likelihood.strict()
    if strict.rows is None:  # the two must give their terms alike
        likelihood = replace(likelihood, rows=None)
    devices = local_devices(task.devices) if task.holds_some_rows else task.devices
    both = [in_memory(own, dataset, devices, False)[0] for own in (likelihood, strict)]
    rows = rows_where(_differ, *(objective.term_blocks(x) for objective in both))
    if not rows.size and likelihood.terms.has_scalars:
        values = (own.evaluate(x[None], np.zeros(1, int), Kind.GRADIENT).value for own in both)
        return rows if _differ(*values).any() else None
    return dataset.locate(rows) if rows.size else None


def _in_integral(integration: Integration, data: Dataset, theta: np.ndarray) -> np.ndarray | None:
    def both(theta: jnp.ndarray) -> list[jnp.ndarray]:
        marginals = (integration.marginal(data, is_strict) for is_strict in (False, True))
        return [jnp.append(*own.without_effects(theta)) for own in marginals]

    return np.zeros(0, int) if _differ(*computed(both, theta)).any() else None


def _in_batch(task: Task, x: np.ndarray) -> dict[int, str]:
    found: dict[int, str] = {}
    for bucket, part in zip(task.buckets, task.parts, strict=False):
        values = tuple(np.ones(1) if a is None else all_values(a) for a in bucket.arrays)
        whole = replace(bucket.likelihood, arrays=values)
        if not (doubtful := doubtful_indices(whole)):
            continue
        own = x[bucket.datasets] if len(x) > 1 else np.repeat(x, len(bucket.datasets), axis=0)
        strict = bucket_part(task, replace(bucket, likelihood=bucket.likelihood.strict()))
        objectives = part.without_jeffreys, strict.without_jeffreys
        both = (each.evaluate(own, bucket.datasets, Kind.GRADIENT).value for each in objectives)
        message = _message(whole, doubtful, np.zeros(0))
        found |= dict.fromkeys(bucket.datasets[_differ(*both)].tolist(), message)
    if found and len(found) == sum(len(bucket.datasets) for bucket in task.buckets):
        raise InputError(next(iter(found.values())))
    return found


def doubtful_indices(likelihood: Likelihood) -> Doubtful:
    """The indices that are not known to be in range, each with its range if that is known."""
    program = likelihood.terms.program
    values = {**program.literals, **dict(zip(program.inputs[1:], likelihood.arrays, strict=True))}
    ranges = ((index, index_range(index, values)) for index in indices(program))
    return [(own, span) for own, span in ranges if not span or span[0] < 0 or span[1] >= own.size]


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return ~np.isclose(a, b, rtol=1e-9, equal_nan=True)


def _message(likelihood: Likelihood, doubtful: Doubtful, rows: np.ndarray) -> str:
    index, span = min(doubtful, key=lambda found: found[1] is None)
    labels = dict(zip(likelihood.terms.program.inputs[1:], likelihood.labels, strict=False))
    source = f" from {labels[index.slot]!r}" if index.slot in labels else ""
    runs = f"runs from {span[0]:.0f} to {span[1]:.0f}" if span else "goes beyond that"
    return (
        f"An index is out of range{index.op.location()}: the array has {index.size} entries, 0 to "
        f"{index.size - 1}, but the index{source} {runs}"
        f"{f' ({row_listing(rows)})' if len(rows) else ''}. JAX would silently use another entry. "
        "Count codes from 0, or make the array longer."
    )
