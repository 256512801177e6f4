"""The estimates as a pure JAX function of the data."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import PyTree
from mlejax.compile.tracing import with_mask
from mlejax.data.traced import TracedDataset, is_traced
from mlejax.fitting.indices import doubtful_indices
from mlejax.fitting.task import Task
from mlejax.objective.blocks import poison
from mlejax.objective.lanes import Derivatives, LaneForm, Lanes
from mlejax.solve.lockstep import Rules, Status, lockstep, starting_table
from mlejax.trace.capture import data_leaves
from mlejax.trace.likelihood import Likelihood

_ITERATIONS = 300
_ATTEMPTS = 12
_Attempt = tuple[jax.Array, jax.Array, jax.Array]  # the point, its status, and the attempts so far


def traced_maximum(task: Task) -> dict[str, PyTree]:
    data, options, (start, held) = task.data, task.options, (task.start.traced, task.start.held)
    assert isinstance(data, TracedDataset) and start is not None
    dataset = with_mask(task.spec, replace(data.example, arguments=data.arguments))
    likelihood = task.likelihood.reading(data_leaves(dataset.arguments))
    if not held.all():
        rules = Rules.of(task.layout.box, held, options.tol, options.max_iter or _ITERATIONS)
        # Captured arrays may be traced too, so all are passed in.
        lane = Lanes(tuple(map(jnp.asarray, likelihood.arrays)), data.weights, None)
        start = _maximiser(_single_lane(likelihood), rules, held)(start, lane)
    # A traced value cannot raise, so what `fit` would refuse gives NaN.
    watched = [] if options.missing == "keep" else filter(is_traced, data_leaves(dataset.unshared))
    is_negative = data.weights is not None and (data.weights < 0).any()
    flag = jnp.where(is_negative, jnp.nan, 1.0) + poison(list(watched))
    return task.layout.arguments(start * flag)


def _single_lane(likelihood: Likelihood) -> LaneForm:
    """A form that keeps none of the arrays, and in which a stray index gives NaN.

    The caller decides where it runs, so it is shaped for no one platform.
    """
    if doubtful_indices(likelihood):
        likelihood = likelihood.strict()
    bare = replace(likelihood, arrays=(), rows=None)
    return LaneForm(bare, (False,) * len(likelihood.arrays), False, 1, "any")


def _maximiser(
    form: LaneForm, rules: Rules, held: np.ndarray
) -> Callable[[jax.Array, Lanes], jax.Array]:
    """From a start and the data to the maximum, with derivatives that skip the iterations."""
    # A `while` loop has forward derivatives only.
    has_loop = any(op.name == "while" for _, op in form.likelihood.terms.program.all_ops())
    differentiate = jax.jacfwd if has_loop else jax.jacrev
    gradient = differentiate(lambda x, lane: form.parts(x, lane).total())

    @jax.custom_jvp
    def maximum(start: jax.Array, lane: Lanes) -> jax.Array:
        lanes = lane._replace(weights=None if lane.weights is None else lane.weights[None])
        return _climb(form.derivatives(lanes, 1, True), start, rules)

    @maximum.defjvp
    def implicit(
        primals: tuple[jax.Array, Lanes], tangents: tuple[jax.Array, Lanes]
    ) -> tuple[jax.Array, jax.Array]:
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

    def is_open(carry: _Attempt) -> jax.Array:
        _, status, attempts = carry
        return (status == Status.LEVELLING) & (attempts < _ATTEMPTS)

    def attempt(carry: _Attempt) -> _Attempt:
        x, _, attempts = carry
        lane, _ = lockstep(derivatives, starting_table(x[:, None], xp=jnp), rules, 0, "any")
        return lane.x[:, 0], lane.status[0], attempts + 1

    first = start, jnp.asarray(Status.LEVELLING, float), jnp.zeros((), int)
    x, status, _ = jax.lax.while_loop(is_open, attempt, first)
    return jnp.where(status == Status.CERTIFIED, x, jnp.nan)
