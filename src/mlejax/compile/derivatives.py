"""Exact derivatives of a weighted sum of terms, in whichever mode the function supports."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mlejax.errors import InputError

_TANGENT_ELEMENTS = 2**23  # the most that one array may hold over all directions at once
_DIFFERENCE = 1e-4  # of a standard error


class Parts(NamedTuple):
    """What a summand returns: the log-likelihood is ``weights @ terms + scalar``."""

    terms: jax.Array
    weights: jax.Array | None
    scalar: jax.Array

    def total(self) -> jax.Array:
        if self.weights is None:
            return self.terms.sum() + self.scalar
        return jnp.where(self.weights != 0, self.weights * self.terms, 0.0).sum() + self.scalar


Summand = Callable[..., Parts]  # (x, *arrays)
AtPoint = Callable[[jax.Array], Parts]


def in_working_mode(make: Callable[[str], Any], modes: Sequence[str]) -> Any:
    """``make(mode)`` for the first mode that can be traced. Nothing is compiled."""
    failures = []
    for mode in modes:
        try:
            return make(mode)
        except InputError:
            raise
        except (TypeError, ValueError, NotImplementedError) as error:
            failures.append(error)
    reason = str(failures[0]).strip().splitlines()[0]
    if "igamma" in reason or "Betainc" in reason:
        advice = "Use gammainc, betainc or the distribution from mlejax.stats."
    elif isinstance(failures[0], NotImplementedError) or "not support" in reason:
        advice = "Rewrite that part with other functions, or give it a rule with jax.custom_jvp."
    else:
        advice = (
            "A while_loop needs forward mode and a custom_vjp needs reverse mode, so they cannot "
            "be combined: use scan for the loop, or custom_jvp for the rule."
        )
    raise InputError(f"JAX cannot differentiate the function twice: {reason}\n{advice}") from (
        failures[0]
    )


def traced_derivatives(
    summand: Summand, kind: str, width: int, arguments: Sequence[Any], lanes: Any = None
) -> Any:
    """A jaxpr from ``(x, basis, *arrays)`` to the value, gradient and matrix of `kind`.

    `width` is the size of the summand's largest array, which limits the directions in flight.
    `lanes` gives the arguments' batch axes, if there is a batch.
    """

    def trace(mode: str) -> Any:
        function = partial(derivatives, summand, kind, mode, width)
        return jax.make_jaxpr(jax.vmap(function, lanes) if lanes else function)(*arguments)

    return in_working_mode(trace, MODES[kind])


def derivatives(
    summand: Summand, kind: str, mode: str, width: int, x: Any, basis: Any, *arrays: Any
) -> list[jax.Array]:
    def at(x: jax.Array) -> Parts:
        return summand(x, *arrays)

    along = partial(_for_each_direction, max(1, _TANGENT_ELEMENTS // max(width, 1)))
    if kind == "terms":
        return [at(x).terms]
    if kind in ("outer", "outer squared", "scores"):
        return _from_scores(kind, *_scores(at, x, mode, along))

    def total(x: jax.Array) -> jax.Array:
        return at(x).total()

    def first(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        if mode != "forward":
            return jax.value_and_grad(total)(x)
        return along(lambda v: jax.jvp(total, (x,), (v,)), jnp.eye(len(x)))

    if kind == "gradient":
        return list(first(x))
    if mode == "reverse twice":
        (value, gradient), pull_back = jax.vjp(first, x)
        slopes, rows = gradient @ basis, along(lambda v: ((), pull_back((0.0, v))[0]), basis.T)[1]
    elif mode == "differences":
        value, gradient = first(x)
        slopes, rows = gradient @ basis, _differenced(first, x, basis.T)
    else:
        # Forward-mode slopes share one rounding of the residuals, which weak directions need.
        (value, _), (slopes, rows) = along(lambda v: jax.jvp(first, (x,), (v,)), basis.T)
    return [value, slopes, rows @ basis]


MODES = {
    "terms": ("plain",),
    "gradient": ("reverse", "forward"),
    "hessian": ("reverse", "forward", "reverse twice", "differences"),
    "outer": ("forward", "reverse twice"),
    "outer squared": ("forward", "reverse twice"),
    "scores": ("forward", "reverse twice"),
}


def _for_each_direction(at_once: int, function: Callable[..., Any], directions: Any) -> Any:
    """Map a function that returns (the same for all directions, its own) over `directions`."""
    if at_once >= len(directions):
        return jax.vmap(function, out_axes=(None, 0))(directions)
    own = jax.lax.map(lambda v: function(v)[1], directions, batch_size=at_once)
    return function(directions[0])[0], own


def _scores(at: AtPoint, x: jax.Array, mode: str, along: Callable[..., Any]) -> tuple[Parts, Any]:
    """The gradient of each term, and then that of the scalar."""

    def terms(x: jax.Array) -> jax.Array:
        parts = at(x)
        return jnp.append(parts.terms, parts.scalar)

    if mode == "forward":
        _, columns = along(lambda v: jax.jvp(terms, (x,), (v,)), jnp.eye(len(x)))
    else:  # a pull-back is linear, so pulling it back in turn pushes forward
        values, pull_back = jax.vjp(terms, x)
        _, push_forward = jax.vjp(pull_back, jnp.ones_like(values))
        _, columns = along(lambda v: ((), push_forward((v,))[0]), jnp.eye(len(x)))
    return at(x), columns.T


def _from_scores(kind: str, parts: Parts, gradients: jax.Array) -> list[jax.Array]:
    """The kind "scores" is one table, with each row's weight before its unweighted score."""
    weights = jnp.ones(len(parts.terms)) if parts.weights is None else parts.weights
    scores = jnp.where(weights[:, None] != 0, gradients[:-1], 0.0)
    if kind == "scores":
        return [jnp.column_stack([weights, scores])]
    outer = (scores.T * (weights if kind == "outer" else weights**2)) @ scores
    return [parts.total(), weights @ scores + gradients[-1], outer]


def _differenced(first: Callable[..., Any], x: Any, directions: Any) -> jax.Array:
    """Central differences of the gradient, for a derivative rule that calls out of JAX."""
    if "callback" not in str(jax.make_jaxpr(first)(x)):
        raise TypeError("only a gradient that comes from a callback is differenced")

    def row(direction: jax.Array) -> jax.Array:
        def difference(step: jax.Array) -> jax.Array:
            return (first(x + step * direction)[1] - first(x - step * direction)[1]) / (2 * step)

        size = jnp.abs(direction)
        rough = 1e-6 * jnp.where(size @ jnp.abs(x) > 0, size @ jnp.abs(x) / (size @ size), 1.0)
        fitted = _DIFFERENCE / jnp.sqrt(jnp.abs(difference(rough) @ direction))
        return difference(jnp.where(fitted < 100 * rough, fitted, 100 * rough))

    return jax.lax.map(row, directions)
