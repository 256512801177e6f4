"""The modes of a batch of integrands, with exact first and second derivatives."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp

from mlejax.latent.factors import Damping

_MOST_STEPS = 200
_SETTLED = 1e-9  # a Newton step of this squared length leaves an error of about this size
_TRUSTED = 1e-6  # the gain from a shorter step may be lost in the value's rounding
_LEAST_DAMPING = 1e-3  # below this it is dropped


class Factor(Protocol):
    """The Cholesky factors of a batch of matrices."""

    def solve(self, b: jax.Array) -> jax.Array: ...

    def half_log_det(self) -> jax.Array: ...


T = TypeVar("T")
Curvature = TypeVar("Curvature")  # minus the Hessian, in the form that suits an integrand
F = TypeVar("F", bound=Factor)


class Expansion(NamedTuple, Generic[Curvature]):
    value: jax.Array  # (batch,)
    gradient: jax.Array  # (coordinates, batch)
    curvature: Curvature


class Integrand(Protocol[Curvature, F]):
    """The logarithms of a batch of functions to integrate. Points are (coordinates, batch)."""

    def gradient(self, u: jax.Array) -> jax.Array: ...

    def expansion(self, u: jax.Array) -> Expansion[Curvature]: ...

    def factor(self, curvature: Curvature, damping: Damping = None, same: F | None = None) -> F:
        """`same` is an earlier factor of this curvature, which carries no derivatives."""


def slopes(shifted: Callable[[jax.Array], jax.Array], size: int) -> jax.Array:
    """The derivatives at 0 of `shifted`, a function of `size` numbers, on a new first axis.

    Terms that each depend on their own effects can all be shifted at once, so a few
    forward passes give every term's derivatives.
    """
    return _forward(shifted, jnp.zeros(size))[1]


def expanded(shifted: Callable[[jax.Array], jax.Array], size: int) -> Expansion[jax.Array]:
    """Like `slopes`, with the value and minus the second derivatives."""
    (value, first), (_, second) = _forward(lambda t: _forward(shifted, t), jnp.zeros(size))
    return Expansion(value, first, -second)


def _forward(function: Callable[[jax.Array], T], t: jax.Array) -> tuple[T, T]:
    return jax.vmap(lambda v: jax.jvp(function, (t,), (v,)), out_axes=(None, 0))(jnp.eye(len(t)))


class Peak(NamedTuple, Generic[F]):
    mode: jax.Array
    value: jax.Array
    factor: F

    def laplace(self) -> jax.Array:
        """The log of the integral, less ``log(2 pi) / 2`` for each coordinate."""
        return self.value - self.factor.half_log_det()


def peak(
    at: Callable[[jax.Array], Integrand[Curvature, F]], theta: jax.Array, start: jax.Array
) -> Peak[F]:
    """The maximum of each of the integrands ``at(theta)``; NaN where none is found.

    The search is hidden from differentiation. Each later step with the mode's own Hessian
    leaves the point where it is and makes one more order of its derivatives in `theta` exact,
    as the implicit function theorem gives them.
    """
    frozen, integrand = at(jax.lax.stop_gradient(theta)), at(theta)
    # Inside a jit of ours, the loop is not taken for the user's, which would be traced twice.
    mode, curvature = jax.jit(lambda u: _search(frozen, u))(jax.lax.stop_gradient(start))
    factor = frozen.factor(curvature)
    for _ in range(2):
        mode = mode + factor.solve(integrand.gradient(mode))
    value, _, curvature = integrand.expansion(mode)
    return Peak(mode, value, integrand.factor(curvature, same=factor))


class _Search(NamedTuple, Generic[Curvature]):
    point: jax.Array
    here: Expansion[Curvature]
    damping: jax.Array
    is_done: jax.Array
    steps: jax.Array


def _search(integrand: Integrand[Curvature, F], start: jax.Array) -> tuple[jax.Array, Curvature]:
    """Newton's method, damped where a step fails or the integrand is not log-concave."""
    # One trace serves both the shapes and the loop, whose first pass evaluates the start.
    expansion = jax.jit(integrand.expansion, inline=True)

    def advance(old: _Search[Curvature]) -> _Search[Curvature]:
        is_first = old.steps == 0
        step = integrand.factor(old.here.curvature, old.damping).solve(old.here.gradient)
        step = jnp.where(is_first, 0.0, step)
        length = (step * old.here.gradient).sum(0)
        trial = expansion(old.point + step)
        is_finite = jnp.isfinite(trial.value + trial.gradient.sum(0))
        is_better = is_finite & ((trial.value >= old.here.value) | (length < _TRUSTED))
        point, here = jax.tree.map(
            lambda new, kept: jnp.where(is_better & ~old.is_done, new, kept),
            (old.point + step, trial),
            (old.point, old.here),
        )
        eased = jnp.where(old.damping > _LEAST_DAMPING, old.damping / 5, 0.0)
        damping = jnp.where(is_better, eased, jnp.maximum(4 * old.damping, 0.25))
        has_arrived = is_better & (old.damping == 0) & (length < _SETTLED)
        is_done = old.is_done | jnp.where(is_first, ~is_finite, has_arrived)
        return _Search(point, here, damping, is_done, old.steps + 1)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(expansion, start))
    first = _Search(start, blank, blank.value, blank.value != 0, jnp.zeros((), int))
    last = jax.lax.while_loop(lambda s: ~s.is_done.all() & (s.steps < _MOST_STEPS), advance, first)
    return jnp.where(last.is_done, last.point, jnp.nan), last.here.curvature
