"""A model that has met its data and passed the checks. `prepare` makes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from mlejax.arrays import PyTree
from mlejax.compile.kernels import operations
from mlejax.compile.tracing import Trace, Tracer
from mlejax.data.checksums import Digest, Watch
from mlejax.data.interface import Data
from mlejax.data.labels import MOST_SHOWN
from mlejax.data.records import WeightKind
from mlejax.data.streamed import StreamedData
from mlejax.data.traced import is_traced
from mlejax.diagnose.verdict import Context
from mlejax.fitting.batches.buckets import Bucket
from mlejax.fitting.options import Keywords, Options
from mlejax.latent.integration import Integration
from mlejax.latent.reml import design_of
from mlejax.objective.choose import Path
from mlejax.objective.devices import default_devices
from mlejax.objective.interface import Objective
from mlejax.objective.processes import Devices, is_global, spans_processes
from mlejax.parameters.layout import Layout
from mlejax.parameters.specification import Specification
from mlejax.parameters.starts import Start
from mlejax.solve.problem import Batch, Settings
from mlejax.trace.jax_internals import DEVICE_CODE
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.outcomes import outcomes

_SMALL_WORK = 2**22  # operations in one pass over the data


class Part(NamedTuple):
    """The datasets that share one objective. A single fit has one part, with one dataset."""

    datasets: np.ndarray
    likelihood: Likelihood
    objective: Objective  # with any penalty
    without_jeffreys: Objective  # the same, unless that is the penalty


@dataclass(frozen=True, eq=False)
class Task:
    spec: Specification
    keywords: Keywords  # as they were given, for a refit
    options: Options  # with any clusters as codes
    data: Data
    layout: Layout
    start: Start
    count: int | None  # of datasets, if this is a batch
    # The user's function, traced at each shape that the data has, the largest last.
    tracer: Tracer
    traces: tuple[Trace, ...]
    integration: Integration | None = None
    buckets: tuple[Bucket, ...] = ()
    is_divided: bool = False  # whether other processes have this same batch, and solve some of it
    rejected: Mapping[int, str] = field(default_factory=dict)  # datasets, with the reason
    # What is maximised. These are filled in last, and never for `estimate`.
    parts: tuple[Part, ...] = ()
    path: Path = field(default=Path(""))
    nobs: np.ndarray = field(default_factory=lambda: np.zeros(0))
    watch: Watch = field(default_factory=lambda: Watch(()))

    @property
    def likelihood(self) -> Likelihood:
        """The user's function on the largest dataset or unit, before any integration."""
        return self.traces[-1].likelihood

    @property
    def weights(self) -> np.ndarray | None:
        """Of the terms of one dataset in memory, which are groups if there is an `integration`."""
        return self.integration.weights if self.integration else self.data.example.weights

    @property
    def weight_kind(self) -> WeightKind | None:
        """Of the terms. Weights that act inside an integral do not count."""
        return None if self.weights is None else self.data.example.weight_kind

    @property
    def weight_scale(self) -> float:
        """Sampling weights multiply the log-likelihood by this, which means nothing."""
        is_scaled = self.weight_kind == WeightKind.SAMPLING
        return float(np.mean(self.weights)) if is_scaled and self.weights is not None else 1.0

    @cached_property
    def devices(self) -> Devices:
        arrays = self.buckets[-1].arrays if self.buckets else self.likelihood.arrays
        on_devices = [a for a in arrays if isinstance(a, jax.Array) and not is_traced(a)]
        return self.options.devices or default_devices(on_devices, self._is_small)

    def _is_small(self) -> bool:
        """Whether the host would be done before a GPU had made up for its delays."""
        program = self.likelihood.terms.program
        work = (operations(program) + sum(map(program.size, program.inputs))) * (self.count or 1)
        needs_device = any(op.name in DEVICE_CODE for _, op in program.all_ops())
        return work < _SMALL_WORK and not needs_device and not isinstance(self.data, StreamedData)

    @property
    def spans_processes(self) -> bool:
        return spans_processes(self.devices)

    @property
    def holds_some_rows(self) -> bool:
        """Whether other processes have rows that this one's trace has not seen."""
        return self.spans_processes and not any(map(is_global, self.likelihood.arrays))

    @property
    def batches(self) -> list[Batch]:
        """For each part, its datasets as problems to solve."""
        box, held = self.layout.box, self.start.held
        return [Batch.within(box, part.objective, held, part.datasets) for part in self.parts]

    @property
    def context(self) -> Context:
        tol, most = self.options.tol, self.options.max_iter
        settings = Settings(tol) if most is None else Settings(tol, most)
        has_switches = any(part.likelihood.has_switches for part in self.parts)
        return Context(self.layout, settings, has_switches, most is not None, self.options.seed)

    @property
    def outcomes(self) -> frozenset[str]:
        """The labels of the data that the likelihood is a density of."""
        likelihood = self.likelihood
        return outcomes(likelihood.terms.program, likelihood.labels, tuple(self.spec.random))

    def digest(self) -> Digest:
        digest = self.data.digest(self.outcomes)
        if self.integration is None or not len(positions := self.integration.coefficients):
            return digest
        design = design_of(self.likelihood, self.data.example, self.layout, positions)
        return digest._replace(reml_design=design)

    @property
    def coding(self) -> dict[str, list[str]]:
        """For each column of a few labels that the function reads: the labels, by their codes."""
        program, levels = self.likelihood.terms.program, self.data.example.levels
        read = program.upstream(program.outputs) if levels else ()
        return {
            label: list(map(str, levels[label]))
            for slot, label in zip(program.inputs[1:], self.likelihood.labels, strict=False)
            if slot in read and 0 < len(levels.get(label, ())) <= MOST_SHOWN
        }

    def started_at(self, x: np.ndarray) -> "Task":
        return replace(self, start=self.start.at(x))

    def with_options(self, **changes: PyTree) -> "Task":
        """For options that bear only on solving or on the errors."""
        return replace(self, options=replace(self.options, **changes))
