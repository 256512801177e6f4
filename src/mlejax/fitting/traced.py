"""The estimates as a pure JAX function of the data."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.data import Dataset
from mlejax.errors import InputError, listing
from mlejax.fitting import checks
from mlejax.fitting.batches.buckets import with_mask
from mlejax.fitting.options import Options, split_keywords
from mlejax.fitting.prepare import supplies_mask
from mlejax.objective.blocks import poison
from mlejax.objective.lanes import Derivatives, LaneForm, Lanes
from mlejax.parameters.specification import Specification
from mlejax.solve.lockstep import Rules, Status, lockstep, starting_table
from mlejax.trace.capture import capture, data_leaves
from mlejax.trace.likelihood import Likelihood, analyse
from mlejax.workflow.traced_inputs import bind_traced, is_traced, traced_start

_OPTIONS = ("start", "fix", "freq_weights", "sampling_weights", "missing", "max_iter", "tol")
_ITERATIONS = 300
_ATTEMPTS = 12


def estimate(spec: Specification, data: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    options, request = split_keywords(spec, keywords)
    if others := sorted(keywords.keys() - request.keywords.keys() - set(_OPTIONS)):
        raise InputError(
            f"`estimate` takes the options {listing(_OPTIONS)}, not {others[0]!r}. Use `fit`."
        )
    dataset = bind_traced(data, request)
    if supplies_mask(spec, dataset.arguments):
        dataset = with_mask(dataset, partial(np.ones, dtype=bool))
    layout, start, held = traced_start(spec, dataset, options)
    likelihood = analyse(capture(spec.function, layout, dataset.arguments, dataset.shared))
    if dataset.weights is not None:
        checks.require_rows(likelihood, "A weighted estimate")
        checks.require_weights_fit(likelihood, dataset.weights, dataset.weight_kind)
    if dataset.kept is not None and likelihood.rows is None:
        raise InputError(f'missing="drop" needs independent rows, but {likelihood.obstacle}.')
    rules = Rules.of(layout.box, held, options.tol, options.max_iter or _ITERATIONS)
    # Captured arrays may be traced too, so all are passed in.
    lane = Lanes(tuple(map(jnp.asarray, likelihood.arrays)), dataset.weights, None)
    x = _maximiser(_single_lane(likelihood), rules, held)(start, lane)
    return layout.arguments(x * _one_or_nan(dataset, options))


def _single_lane(likelihood: Likelihood) -> LaneForm:
    """A form that keeps none of the arrays, and in which a stray index gives NaN.

    The caller decides where it runs, so it is shaped for no one platform.
    """
    if checks.doubtful_indices(likelihood):
        likelihood = likelihood.strict()
    bare = replace(likelihood, arrays=(), rows=None)
    return LaneForm(bare, (False,) * len(likelihood.arrays), False, 1, "any")


def _one_or_nan(dataset: Dataset, options: Options) -> jax.Array:
    """NaN for the data that `fit` would refuse, since a traced value cannot raise."""
    own = {name: tree for name, tree in dataset.arguments.items() if name not in dataset.shared}
    watched = [] if options.missing == "keep" else filter(is_traced, data_leaves(own))
    is_negative = dataset.weights is not None and (dataset.weights < 0).any()
    return jnp.where(is_negative, jnp.nan, 1.0) + poison(list(watched))


def _maximiser(
    form: LaneForm, rules: Rules, held: np.ndarray
) -> Callable[[jax.Array, Lanes], jax.Array]:
    """From a start and the data to the maximum, with derivatives that skip the iterations."""
    # A `while` loop has forward derivatives only.
    has_loop = any(op.name == "while" for _, op in form.likelihood.terms.program.all_ops())
    differentiate: Any = jax.jacfwd if has_loop else jax.jacrev
    gradient = differentiate(lambda x, lane: form.parts(x, lane).total())

    @jax.custom_jvp
    def maximum(start: jax.Array, lane: Lanes) -> jax.Array:
        lanes = lane._replace(weights=None if lane.weights is None else lane.weights[None])
        return _climb(form.derivatives(lanes, 1, True), start, rules)

    @maximum.defjvp
    def implicit(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        """The gradient stays zero as the data moves, which says how the maximum must move."""
        x, lane = maximum(*primals), primals[1]
        moved = jnp.where(held, tangents[0], 0.0)
        _, pull = jax.jvp(gradient, (x, lane), (moved, tangents[1]))
        hessian = differentiate(gradient)(x, lane)
        hessian = jnp.where(held | held[:, None], -np.eye(len(held)), hessian)
        change = moved - jnp.linalg.solve(hessian, jnp.where(held, 0.0, pull))
        return x, change * jnp.where(jnp.isnan(x), jnp.nan, 1.0)

    return maximum


def _climb(derivatives: Derivatives, start: jax.Array, rules: Rules) -> jax.Array:
    """The certified maximum, or NaN.

    The solver stops at the first sign of levelling off, which a lucky long step also gives.
    Starting again from there tells the two apart.
    """

    def is_open(carry: Any) -> jax.Array:
        _, status, attempts = carry
        return (status == Status.LEVELLING) & (attempts < _ATTEMPTS)

    def attempt(carry: Any) -> Any:
        x, _, attempts = carry
        lane, _ = lockstep(derivatives, starting_table(x[:, None], xp=jnp), rules, 0, False)
        return lane.x[:, 0], lane.status[0], attempts + 1

    x, status, _ = jax.lax.while_loop(is_open, attempt, (start, float(Status.LEVELLING), 0))
    return jnp.where(status == Status.CERTIFIED, x, jnp.nan)
