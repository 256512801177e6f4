"""Exact derivatives of a weighted sum of terms, in whichever mode the function supports."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array
from mlejax.errors import InputError
from mlejax.trace import jax_internals
from mlejax.trace.jax_internals import Jaxpr, primitive_names

_TANGENT_ELEMENTS = 2**23  # the most that one array may hold over all directions at once
_DIFFERENCE = 1e-4  # of a standard error
_FIRST_DIFFERENCE = 1e-6  # relative; the step that estimates that standard error
_NO_SHAPE_DERIVATIVES = ("igamma", "igammac", "regularized_incomplete_beta")
T = TypeVar("T")
U = TypeVar("U")


class Kind(StrEnum):
    """What an evaluation computes. A matrix comes after the value and the gradient."""

    TERMS = "terms"  # each row's term, and nothing else
    GRADIENT = "gradient"  # the value and the gradient
    SLOPE = "slope"  # the same, but the value may be skipped
    HESSIAN = "hessian"
    OUTER = "outer"  # the weighted sum of the outer products of the rows' scores
    OUTER_SQUARED = "outer squared"  # the same with the weights squared
    SCORES = "scores"  # one table, with each row's weight before its unweighted score


_FROM_SCORES = (Kind.OUTER, Kind.OUTER_SQUARED, Kind.SCORES)
_MODES = {
    Kind.TERMS: ("plain",),
    Kind.GRADIENT: ("reverse", "forward"),
    Kind.HESSIAN: ("reverse", "forward", "reverse twice", "differences"),
    **dict.fromkeys(_FROM_SCORES, ("forward", "reverse twice")),
}


class Parts(NamedTuple):
    """What a summand returns: the log-likelihood is ``weights @ terms + scalar``."""

    terms: jax.Array
    weights: Array | None
    scalar: jax.Array

    def total(self) -> jax.Array:
        if self.weights is None:
            return self.terms.sum() + self.scalar
        return jnp.where(self.weights != 0, self.weights * self.terms, 0.0).sum() + self.scalar


Summand = Callable[..., Parts]  # (x, *arrays)
AtPoint = Callable[[jax.Array], Parts]
Axes = Sequence[object] | None  # of a batch in each argument, as `jax.vmap` takes them
Basis = np.ndarray | None  # columns to differentiate along; None for the coordinates
Directional = Callable[[jax.Array], tuple[T, U]]  # -> (the same for all directions, its own)


def in_working_mode(
    make: Callable[[str], T], modes: Sequence[str], plain: Callable[[], Jaxpr] | None = None
) -> T:
    """``make(mode)`` for the first mode that can be traced. Nothing is compiled.

    If none can, the advice follows from the operations in the `plain`, undifferentiated jaxpr.
    """
    failures = []
    for mode in modes:
        try:
            return make(mode)
        except InputError:
            raise
        except (TypeError, ValueError, NotImplementedError) as error:
            failures.append(error)
    reason = str(failures[0]).strip().splitlines()[0]
    message = f"JAX cannot differentiate the function twice: {reason}\n{_advice(plain)}"
    raise InputError(message) from failures[0]


def _advice(plain: Callable[[], Jaxpr] | None) -> str:
    with suppress(TypeError, ValueError, NotImplementedError):
        names = primitive_names(plain()) if plain else set()
        if names >= {"while", "custom_vjp_call"}:
            return (
                "A while_loop needs forward mode and a custom_vjp needs reverse mode, so they "
                "cannot be combined: use scan for the loop, or custom_jvp for the rule."
            )
        if not names.isdisjoint(_NO_SHAPE_DERIVATIVES):
            return "Use gammainc, betainc or the distribution from mlejax.stats."
    return "Rewrite that part with other functions, or give it a rule with jax.custom_jvp."


def traced_derivatives(
    summand: Summand, kind: Kind, width: int, arguments: Sequence[object], lanes: Axes = None
) -> Jaxpr:
    """A jaxpr from ``(x, basis, *arrays)`` to the value, gradient and matrix of `kind`.

    `width` is the size of the summand's largest array, which limits the directions in flight.
    `lanes` gives the arguments' batch axes, if there is a batch.
    """
    at_once = max(1, _TANGENT_ELEMENTS // max(width, 1))

    def trace(mode: str, kind: Kind = kind) -> Jaxpr:
        def function(x: jax.Array, basis: jax.Array, *arrays: object) -> list[jax.Array]:
            return _derivatives(lambda x: summand(x, *arrays), kind, mode, at_once, x, basis)

        return jax.make_jaxpr(jax.vmap(function, lanes) if lanes else function)(*arguments)

    return in_working_mode(trace, _MODES[kind], partial(trace, "plain", Kind.TERMS))


def _derivatives(
    at: AtPoint, kind: Kind, mode: str, at_once: int, x: jax.Array, basis: jax.Array
) -> list[jax.Array]:
    if kind == Kind.TERMS:
        return [at(x).terms]
    if kind in _FROM_SCORES:
        return _from_scores(kind, *_scores(at, x, mode, at_once))

    def total(x: jax.Array) -> jax.Array:
        return at(x).total()

    def first(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        if mode != "forward":
            return jax.value_and_grad(total)(x)
        return _along(at_once, lambda v: jax.jvp(total, (x,), (v,)), jnp.eye(len(x)))

    if kind == Kind.GRADIENT:
        return list(first(x))
    if mode == "reverse twice":
        (value, gradient), pull_back = jax.vjp(first, x)
        slopes = gradient @ basis
        rows = _along(at_once, lambda v: ((), pull_back((0.0, v))[0]), basis.T)[1]
    elif mode == "differences":
        value, gradient = first(x)
        slopes, rows = gradient @ basis, _differenced(first, x, basis.T)
    else:
        # Forward-mode slopes share one rounding of the residuals, which weak directions need.
        (value, _), (slopes, rows) = _along(at_once, lambda v: jax.jvp(first, (x,), (v,)), basis.T)
    return [value, slopes, rows @ basis]


def _along(at_once: int, function: Directional[T, U], directions: jax.Array) -> tuple[T, U]:
    """Map `function` over `directions`, so many `at_once`."""
    if at_once >= len(directions):
        return jax.vmap(function, out_axes=(None, 0))(directions)
    own = jax.lax.map(lambda v: function(v)[1], directions, batch_size=at_once)
    return function(directions[0])[0], own


def _scores(at: AtPoint, x: jax.Array, mode: str, at_once: int) -> tuple[Parts, jax.Array]:
    """The gradient of each term, and then that of the scalar."""

    def terms(x: jax.Array) -> jax.Array:
        parts = at(x)
        return jnp.append(parts.terms, parts.scalar)

    axes = jnp.eye(len(x))
    if mode == "forward":
        columns: jax.Array = _along(at_once, lambda v: jax.jvp(terms, (x,), (v,)), axes)[1]
    else:  # a pull-back is linear, so pulling it back in turn pushes forward
        values, pull_back = jax.vjp(terms, x)
        _, push_forward = jax.vjp(pull_back, jnp.ones_like(values))
        columns = _along(at_once, lambda v: ((), push_forward((v,))[0]), axes)[1]
    return at(x), columns.T


def _from_scores(kind: Kind, parts: Parts, gradients: jax.Array) -> list[jax.Array]:
    weights = jnp.ones(len(parts.terms)) if parts.weights is None else parts.weights
    scores = jnp.where(weights[:, None] != 0, gradients[:-1], 0.0)
    if kind == Kind.SCORES:
        return [jnp.column_stack([weights, scores])]
    outer = (scores.T * (weights if kind == Kind.OUTER else weights**2)) @ scores
    return [parts.total(), weights @ scores + gradients[-1], outer]


def _differenced(
    first: Callable[[jax.Array], Sequence[jax.Array]], x: jax.Array, directions: jax.Array
) -> jax.Array:
    """Central differences of the gradient, for a derivative rule that calls out of JAX."""
    if primitive_names(jax.make_jaxpr(first)(x)).isdisjoint(jax_internals.CALLBACKS):
        raise TypeError("only a gradient that comes from a callback is differenced")

    def row(direction: jax.Array) -> jax.Array:
        def difference(step: jax.Array) -> jax.Array:
            return (first(x + step * direction)[1] - first(x - step * direction)[1]) / (2 * step)

        size = jnp.abs(direction)
        along_x = size @ jnp.abs(x)
        rough = _FIRST_DIFFERENCE * jnp.where(along_x > 0, along_x / (size @ size), 1.0)
        fitted = _DIFFERENCE / jnp.sqrt(jnp.abs(difference(rough) @ direction))
        return difference(jnp.where(fitted < 100 * rough, fitted, 100 * rough))

    return jax.lax.map(row, directions)
