"""Solving the bootstrap's draws as one batch."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from mlejax.data import Dataset, Datasets
from mlejax.errors import InputError, listing
from mlejax.fitting import checks
from mlejax.fitting.batches.compiled import LaneObjective, filled
from mlejax.fitting.batches.solving import compiled_rules, solve_datasets
from mlejax.fitting.batches.tally import Tally
from mlejax.fitting.log import Progress
from mlejax.fitting.options import Options
from mlejax.fitting.prepare import Resumed, context_for, read_only, traced
from mlejax.infer.bootstrap import Draws, Weights, generator
from mlejax.objective.devices import default_devices
from mlejax.objective.lanes import Lanes
from mlejax.objective.shared_rows import SharedRowsForm
from mlejax.objective.threads import serial_blas
from mlejax.parameters.specification import Specification, chosen_arguments
from mlejax.trace.likelihood import Likelihood
from mlejax.workflow.penalties import lane_form, unpenalised
from mlejax.workflow.together import solve_together

_SIMULATED_VALUES = 2**24  # that are held at once
_USE = "Resampling rows"


def _from_estimate(options: Options, resumed: Resumed) -> Options:
    settled: dict[str, Any] = {"solver": "auto", "batch_size": None, "max_iter": None, "cov": None}
    return replace(options, start=resumed, starts=1, verbose=False, **settled)


def reweighted(
    spec: Specification,
    dataset: Dataset,
    options: Options,
    resumed: Resumed,
    likelihood: Likelihood,
    x: np.ndarray,
    weights_for: Callable[[int], Weights],
    count: int,
) -> Draws:
    """The estimates under `count` sets of weights. All draws share the one copy of the data."""
    resumed = resumed.at(x)
    (layout, start), options = resumed, _from_estimate(options, resumed)
    rows = _independent_rows(spec, dataset, options, resumed, likelihood)
    devices = options.devices or default_devices(likelihood.arrays)
    weights, arrays = weights_for(rows), jax.device_put(likelihood.arrays, devices[0])

    def supply(draws: np.ndarray, lanes: int) -> Lanes:
        return Lanes(arrays, filled(weights(draws), lanes), np.int64(rows))

    form = SharedRowsForm(likelihood, (False,) * len(arrays), False, rows, devices[0].platform)
    rules = compiled_rules(layout, start.held, options)
    objective = LaneObjective(lane_form(form, options, start.held), supply, count, devices, rules)
    tally = Tally(layout, count, lambda draws: np.zeros(len(draws), bool))
    context = context_for(layout, likelihood, options)
    bar = Progress(options.progress, spec.title, " draws", count)
    with np.errstate(all="ignore"), serial_blas, bar as progress:
        solve_datasets(objective, np.arange(count), start, options, context, tally, progress)
        return Draws(layout.natural(tally.x.copy()), tally.causes.max(1))


def _independent_rows(
    spec: Specification,
    dataset: Dataset,
    options: Options,
    resumed: Resumed,
    likelihood: Likelihood,
) -> int:
    """The number of rows, once it is clear that they can be drawn one by one."""
    retrace = partial(traced, spec, resumed.layout, options=options)
    try:
        checks.require_rows(unpenalised(likelihood, options), _USE)
        checks.require_independent_rows(likelihood, dataset, retrace, resumed.start.x[0], _USE)
        if likelihood.terms.samples > 1:
            raise InputError(f"{_USE} needs one sample, but the function returns several.")
    except InputError as error:
        raise InputError(f"{error} Or bootstrap from a model, with `simulate`.") from None
    return likelihood.terms.shapes[0][0]


def simulated(
    spec: Specification,
    dataset: Dataset,
    options: Options,
    resumed: Resumed,
    x: np.ndarray,
    simulate: Callable[..., Any],
    count: int,
    seed: int,
) -> Draws:
    """The estimates on `count` datasets in which `simulate` has replaced some arguments."""
    if not callable(simulate):
        raise InputError("`simulate` must be a function of `rng`, the parameters and the data.")
    layout, options = resumed.layout, _from_estimate(options, resumed.at(x))
    parameters = layout.nested(layout.natural(x[0]))
    known = {**dataset.arguments, **parameters, "rng": None, "key": None}
    wanted = chosen_arguments(simulate, known, "`simulate`")
    given = read_only(dataset.arguments) | parameters

    def draw(number: int) -> dict[str, Any]:
        own: dict[str, Any] = {"rng": generator(seed, number)}
        if "key" in wanted and "key" not in given:
            own["key"] = jax.random.fold_in(jax.random.key(seed), number)
        return _checked(simulate(**{name: (own | given)[name] for name in wanted}), dataset)

    step = max(1, _SIMULATED_VALUES // sum(leaf.size for leaf in jax.tree.leaves(draw(0))))
    found = []
    for numbers in np.array_split(np.arange(count), -(-count // step)):
        stacked = jax.tree.map(lambda *each: np.stack(each), *map(draw, numbers.tolist()))
        tally = solve_together(spec, _datasets(dataset, stacked, len(numbers)), options).tally
        with np.errstate(all="ignore"):
            found.append((layout.natural(tally.x.copy()), tally.causes.max(1)))
    return Draws(*map(np.concatenate, zip(*found, strict=True)))


def _checked(drawn: Any, dataset: Dataset) -> dict[str, Any]:
    if not isinstance(drawn, Mapping) or not drawn or drawn.keys() - dataset.arguments.keys():
        raise InputError(
            "`simulate` must return a dict with new values for some of the data arguments, "
            f"which are {listing(list(dataset.arguments))}."
        )
    for name, tree in drawn.items():
        new, old = (jax.tree.map(np.shape, own) for own in (tree, dataset.arguments[name]))
        if new != old:
            raise InputError(f"`simulate` gave {name!r} the shape {new}, but the data has {old}.")
    return jax.tree.map(np.asarray, dict(drawn))


def _datasets(dataset: Dataset, stacked: dict[str, Any], count: int) -> Datasets:
    weights = dataset.weights
    return Datasets(
        np.arange(count),
        dataset.arguments | stacked,
        frozenset(dataset.arguments.keys() - stacked.keys()),
        dataset.columns,
        dataset.levels,
        None if weights is None else np.broadcast_to(weights, (count, *weights.shape)),
        dataset.weight_kind,
        np.zeros(count, bool),
    )
