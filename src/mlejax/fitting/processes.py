"""Keeping the processes of a distributed fit in agreement."""

import zlib
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain

import jax
import numpy as np

from mlejax.arrays import PyTree
from mlejax.data.batch import ManyDatasets
from mlejax.data.records import Ragged
from mlejax.data.table import Shared
from mlejax.errors import InputError, listing
from mlejax.fitting.options import Keywords, Options
from mlejax.fitting.task import Task
from mlejax.objective.processes import (
    all_or_none,
    exchanged,
    from_all_processes,
    is_global,
    spans_processes,
    whole,
)
from mlejax.objective.uploads import fingerprint
from mlejax.parameters.starts import Start
from mlejax.trace.independence import read_whole


def failing_together(options: Options) -> AbstractContextManager[None]:
    if not spans_processes(options.devices or ()):
        return nullcontext()
    if len({device.process_index for device in options.devices or ()}) < jax.process_count():
        raise InputError("`devices` must belong to this process alone, or include every process.")
    return all_or_none()


def with_whole_datasets(data: PyTree, keywords: Keywords) -> tuple[PyTree, Keywords]:
    """For `fit_many`, global arrays become the same host arrays in every process."""
    if jax.process_count() == 1:
        return data, keywords
    found: list[jax.Array] = []

    def own(leaf: PyTree) -> PyTree:
        if isinstance(leaf, Shared):
            return Shared(gathered(leaf.value))
        found.extend(filter(is_global, [leaf]))
        return whole(leaf) if is_global(leaf) else leaf

    def gathered(tree: PyTree) -> PyTree:
        is_concerned = any(is_global(a) or isinstance(a, Shared) for a in jax.tree.leaves(tree))
        return jax.tree.map(own, tree) if is_concerned else tree

    data, keywords = gathered(data), {name: gathered(own) for name, own in keywords.items()}
    if found and keywords.get("devices") is None:
        keywords["devices"] = sorted(found[0].sharding.device_set, key=lambda device: device.id)
    return data, keywords


def divided(task: Task) -> Task:
    """A batch on several processes. If all have the same datasets, each is to solve a share."""
    assert isinstance(task.data, ManyDatasets)
    datasets, likelihood = task.data.datasets, task.likelihood
    arrays = [
        task.start.x,
        task.start.held,
        datasets.bad,
        *likelihood.arrays[len(likelihood.labels) :],
    ]
    arrays += map(np.asarray, likelihood.terms.program.literals.values())
    for leaf in jax.tree.leaves((datasets.stacked.arguments, datasets.stacked.weights)):
        arrays += [leaf.values, leaf.offsets] if isinstance(leaf, Ragged) else [leaf]
    if _is_common(b"".join(fingerprint(np.asarray(array)).tobytes() for array in arrays)):
        return replace(task, is_divided=True)
    keys = Counter(chain(*exchanged([] if datasets.groups is None else datasets.keys.tolist())))
    if split := [key for key, holders in keys.items() if holders > 1]:
        raise InputError(
            f"Several processes hold rows of the groups {listing(split, 3)}, and each would fit "
            "only its own. Give each group's rows to one process, or the whole table to all."
        )
    return task


def agreed_start(task: Task) -> Start:
    """The first process's start, once it is clear that all are fitting the same model."""
    start, layout, likelihood, dataset = task.start, task.layout, task.likelihood, task.data.example
    if not task.holds_some_rows:
        return start
    meaning = repr((layout.names, dataset.levels, dataset.columns, start.held.tolist()))
    if not _is_common(meaning.encode()):
        raise InputError(
            "The processes disagree on the parameters, columns or category levels: this one has "
            f"{layout.names[:20]}. Code the categories the same way in every process."
        )
    if not _is_common(start.x[:, start.held].tobytes()):
        raise InputError("The processes disagree on the values in `fix`. Give each the same.")
    tables = (np.asarray(likelihood.arrays[i], float) for i in sorted(read_whole(likelihood)))
    if not _is_common(b"".join(table.tobytes() for table in tables)):
        raise InputError(
            "The processes disagree on data that has no rows, such as a lookup table. Give every "
            "process the same values."
        )
    return replace(start, x=from_all_processes(start.x)[0])


def over_processes(task: Task, count: np.ndarray) -> np.ndarray:
    """The total of a count that each process makes of its own rows."""
    return from_all_processes(count).sum(0) if task.holds_some_rows else count


def _is_common(content: bytes) -> bool:
    return len(set(from_all_processes(zlib.crc32(content)).tolist())) == 1
