"""From a model and one dataset to a traced likelihood and a start."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from mlejax.compile.cache import remembered
from mlejax.data import Dataset, require_finite, widened
from mlejax.diagnose.verdict import Context
from mlejax.errors import InputError
from mlejax.fitting.log import Log
from mlejax.fitting.options import Options
from mlejax.parameters.layout import Layout, lay_out
from mlejax.parameters.specification import MASK, Specification, chosen_arguments
from mlejax.parameters.starts import Start, redeclare, settings, starting_point
from mlejax.parameters.transforms import Interval
from mlejax.parameters.trees import map_parameters
from mlejax.report.results import Results
from mlejax.solve.problem import Settings
from mlejax.trace.capture import capture, data_leaves, is_array
from mlejax.trace.likelihood import Likelihood, analyse
from mlejax.trace.purity import fingerprint
from mlejax.workflow.penalties import penalised


class Resumed(NamedTuple):
    """A layout and a start that are already worked out. It serves as the option `start`."""

    layout: Layout
    start: Start

    def at(self, x: np.ndarray) -> "Resumed":
        return Resumed(self.layout, replace(self.start, x=np.array(x, ndmin=2)))


def call_on_data(dataset: Dataset, label: str, function: Callable[..., Any]) -> Any:
    """A start that is a function of the data, which it gets by name as NumPy arrays."""
    names = chosen_arguments(function, dataset.arguments, f"The start function of {label!r}")
    return function(**read_only({name: dataset.arguments[name] for name in names}))


def read_only(arguments: dict[str, Any]) -> dict[str, Any]:
    return jax.tree.map(_protected, arguments)


def _protected(array: Any) -> np.ndarray:
    view = np.asarray(array, widened(array.dtype)).view()
    view.flags.writeable = False
    return view


def declared_start(
    spec: Specification,
    dataset: Dataset,
    options: Options,
    call: Callable[[str, Callable[..., Any]], Any],
    datasets: int | None = None,
) -> tuple[Layout, Start]:
    if isinstance(options.start, Resumed):
        return options.start
    earlier = options.start if isinstance(options.start, Results) else None
    given = {} if earlier else settings("start", options.start, call)
    declared, values = redeclare(spec.declared, given)
    layout = lay_out(declared, dataset.arguments, dataset.columns)
    if earlier:
        values = _carried_over(earlier, layout, datasets)
    return layout, starting_point(layout, values, settings("fix", options.fix, call), datasets)


def _carried_over(earlier: Results, layout: Layout, datasets: int | None) -> dict[str, Any]:
    """The estimates of an `earlier` fit, for the labels that this model shares with it."""
    estimates = earlier._estimates.brief
    if len(estimates.values) not in (1, datasets):
        raise InputError("`start` is a batch of other datasets. Pass one of its fits: fits[i].")
    known = dict(zip(earlier.names, estimates.values.T, strict=True))
    values = {}
    for label, leaf in layout.leaves.items():
        names = leaf.names()
        if not (any if isinstance(leaf.transform, Interval) else all)(n in known for n in names):
            continue
        own = np.tile(leaf.start.ravel(), (len(estimates.values), 1))
        for i, name in enumerate(names):
            own[:, i] = np.where(
                np.isfinite(known.get(name, np.nan)), known.get(name, 0), own[:, i]
            )
        shaped = own.reshape(-1, *leaf.start.shape)
        values[label] = shaped[0] if len(shaped) == 1 else shaped
    return values


def traced(spec: Specification, layout: Layout, dataset: Dataset, options: Options) -> Likelihood:
    function = penalised(spec.function, layout, options)
    try:
        trace = partial(capture, function, layout, dataset.arguments, dataset.shared)
        if (key := _trace_key(spec, layout, dataset, options)) is None:
            return analyse(trace())
        # The cache must not keep the data alive.
        known = remembered(
            key, lambda: (found := analyse(trace())).reading([None] * len(found.labels))
        )
        return known.reading(data_leaves(dataset.arguments))
    except InputError as error:
        if options.missing != "keep":
            require_finite(dataset)  # a missing value turns a column of codes into floats
        if dataset.whole not in (None, "data"):
            raise InputError(
                f"{error}\nNo column is called {dataset.whole!r}, so that argument got all the "
                "data."
            ) from error
        raise


def _trace_key(spec: Specification, layout: Layout, dataset: Dataset, options: Options) -> Any:
    """All that the trace depends on, or None if that is not known."""
    shapes = {
        label: (leaf.start.shape, type(leaf.transform).__name__)
        for label, leaf in layout.leaves.items()
    }
    parameters = map_parameters(lambda label, _: shapes[label], layout.declared)
    data = jax.tree.map(
        lambda a: (a.shape, str(widened(a.dtype))) if is_array(a) else a, dataset.arguments
    )
    known = spec.function, options.penalty, parameters, data, sorted(dataset.shared)
    return fingerprint(known) if jax.config.jax_enable_x64 else None  # type: ignore[attr-defined]


def supplies_mask(spec: Specification, given: Mapping[str, Any]) -> bool:
    """Whether the function takes a `mask` that the user has not given, so that we must."""
    return MASK in spec.data_arguments and MASK not in given


def context_for(
    layout: Layout, likelihood: Likelihood, options: Options, log: Log | None = None
) -> Context:
    limits: dict[str, Any] = {} if options.max_iter is None else {"max_iter": options.max_iter}
    settings = Settings(options.tol, observe=log, **limits)
    return Context(layout, settings, likelihood.has_switches, bool(limits), options.seed)
