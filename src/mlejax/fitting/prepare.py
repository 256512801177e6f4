"""The one way from a model, data and keywords to a `Task`: read, trace, check, then compile."""

from dataclasses import replace

from mlejax.arrays import PyTree
from mlejax.compile.tracing import Trace, Tracer, with_mask
from mlejax.data.batch import ManyDatasets
from mlejax.data.checksums import Watch
from mlejax.data.codes import codings_for
from mlejax.data.interface import Data, OneDataset
from mlejax.data.reading import Method, read
from mlejax.data.single import FILL_OR_DROP
from mlejax.data.validity import require_finite
from mlejax.errors import InputError
from mlejax.fitting.batches.buckets import sort_into_buckets
from mlejax.fitting.checks import check_before, require_supported
from mlejax.fitting.clusters import coded
from mlejax.fitting.indices import stray_indices
from mlejax.fitting.objectives import with_objectives
from mlejax.fitting.options import Keywords, Options, group_keys, split_keywords, with_snapshots
from mlejax.fitting.processes import agreed_start, divided, failing_together, with_whole_datasets
from mlejax.fitting.starts import declared_start
from mlejax.fitting.task import Task
from mlejax.latent.integration import integration_of
from mlejax.latent.reml import integrated_positions
from mlejax.objective.processes import local_devices, spans_processes
from mlejax.parameters.specification import Specification
from mlejax.trace.usage import usages


def prepare(
    spec: Specification, data: PyTree, keywords: Keywords, method: Method, by: PyTree = None
) -> Task:
    if method == "fit_many":
        data, keywords = with_whole_datasets(data, keywords)
    keywords = with_snapshots(keywords)
    options, request = split_keywords(spec, keywords)
    with failing_together(options):
        require_supported(spec, keywords, options, method, data)
        return prepare_on(read(data, request, method, by), spec, keywords, options)


def prepare_on(data: Data, spec: Specification, keywords: Keywords, options: Options) -> Task:
    """For `data` that has been read."""
    if data.count is not None and spans_processes(devices := options.devices or ()):
        local = replace(options, devices=tuple(local_devices(devices)))
        return divided(prepare_on(data, spec, keywords, local))
    task = _traced(data, spec, keywords, options)
    # Only the trace can say what labels are to become, and a stream is surveyed in those terms.
    if data.example.levels:
        uses = usages(task.likelihood, data.example.levels)
        if codings := codings_for(data.example, uses):
            data = data.recoded(codings)
    if (data := data.surveyed()) is not task.data:
        task = _traced(data, spec, keywords, options)
    check_before(task)
    if data.is_traced:
        return task
    task = replace(task, start=agreed_start(task)).with_options(cov=coded(task, options.cov))
    task = with_objectives(task)
    captured = task.likelihood.arrays[len(task.likelihood.labels) :]
    rejected = {**task.rejected, **stray_indices(task, task.start.x)}
    return replace(task, rejected=rejected, watch=Watch([*data.reader.views, *captured]))


def _traced(data: Data, spec: Specification, keywords: Keywords, options: Options) -> Task:
    """The task as far as the traces of the user's function."""
    layout, start = declared_start(spec, data, options)
    tracer = Tracer(spec, layout, options.penalty if callable(options.penalty) else None)
    task = Task(spec, keywords, options, data, layout, start, data.count, tracer, ())
    if isinstance(data, ManyDatasets):
        buckets, misfits = sort_into_buckets(data.datasets, spec, tracer)
        traces = tuple(Trace(bucket.likelihood, bucket.shapes) for bucket in buckets)
        return replace(task, traces=traces, buckets=buckets, rejected=misfits)
    try:
        if not spec.random and not options.integrates:
            dataset = with_mask(spec, data.example)
            return replace(task, traces=(Trace(tracer(dataset), dataset),))
        assert isinstance(data, OneDataset)
        keys = group_keys(spec, keywords)
        groupings = {name: data.grouping(keys[name], "group", FILL_OR_DROP) for name in keys}
        coefficients = integrated_positions(options.reml, layout, start.fixed)
        found = integration_of(tracer, data.example, groupings, coefficients)
    except InputError:
        if options.missing != "keep":
            require_finite(data.example)  # a missing value turns a column of codes into floats
        raise
    traces = found.observations.traces
    return replace(task, tracer=found.conditional.tracer, traces=traces, integration=found)
