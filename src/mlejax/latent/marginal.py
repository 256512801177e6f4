"""The likelihood that remains when effects and coefficients have been integrated out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.data.grouping import Grouping, lookup
from mlejax.errors import InputError
from mlejax.latent.conditional import Evaluate, Evaluated
from mlejax.latent.crossed import MOST_DENSE, Crossed, Eliminated, Structure, structure
from mlejax.latent.factors import Damping, Large, damped, large
from mlejax.latent.modes import Curvature, Expansion, Integrand, Peak, expanded, peak, slopes
from mlejax.latent.quadrature import group_integrals, group_peaks

Dense = TypeVar("Dense", Large, Eliminated)  # factors whose last coordinates may be coefficients


@dataclass(frozen=True, eq=False)
class Whole:
    """A log-likelihood of any form as a function of its coefficients: a batch of one."""

    total: Callable[[jax.Array], jax.Array]

    def gradient(self, u: jax.Array) -> jax.Array:
        return slopes(lambda shift: self.total(u[:, 0] + shift), len(u))[:, None]

    def expansion(self, u: jax.Array) -> Expansion[jax.Array]:
        value, gradient, curvature = expanded(lambda shift: self.total(u[:, 0] + shift), len(u))
        return Expansion(value[None], gradient[:, None], curvature)

    def factor(
        self, curvature: jax.Array, damping: Damping = None, same: Large | None = None
    ) -> Large:
        return large(damped(curvature, damping), same)


def with_coefficients(theta: jax.Array, positions: np.ndarray, values: jax.Array) -> jax.Array:
    if not len(positions):
        return theta
    source = np.arange(len(theta))
    source[positions] = len(theta) + np.arange(len(positions))
    return lookup(jnp.concatenate([theta, values]), source)


def restricted_loglik(
    at: Callable[[jax.Array], Integrand[Curvature, Dense]],
    effects: int,
    positions: np.ndarray,
    theta: jax.Array,
) -> jax.Array:
    """The integral over `effects` coordinates and then the coefficients at `positions`.

    That does not depend on the coefficients' values in `theta`. Subtracting half their squared
    distance from the mode, in standard errors, changes neither the maximum nor the profile of
    any other parameter, and lets them be estimated, labelled and profiled like the rest.
    """
    given = lookup(theta, positions)
    top = peak(at, theta, jnp.concatenate([jnp.zeros(effects), given])[:, None])
    distance = top.factor.last_distance(given - top.mode[effects:, 0])
    return top.laplace()[0] + (len(positions) * np.log(2 * np.pi) - distance) / 2


@dataclass(frozen=True, eq=False)
class Factor:
    """The random effects that share one grouping."""

    grouping: Grouping
    effects: dict[str, int | None]  # their declared sizes

    @property
    def size(self) -> int:
        return sum(size or 1 for size in self.effects.values())


def factors_of(groupings: Mapping[str, Grouping], sizes: Mapping[str, int | None]) -> list[Factor]:
    """The effects by their groupings, with the factor that has most values first."""
    factors: list[Factor] = []
    for name, size in sizes.items():
        own = groupings[name]
        if same := [f for f in factors if np.array_equal(f.grouping.codes, own.codes)]:
            same[0].effects[name] = size
        else:
            factors.append(Factor(own, {name: size}))
    factors.sort(key=lambda factor: -factor.size * factor.grouping.count)
    if (rest := sum(factor.size * factor.grouping.count for factor in factors[1:])) > MOST_DENSE:
        raise InputError(
            f"Apart from {next(iter(factors[0].effects))!r}, which has most, the random effects "
            f"have {rest:,} values. These are treated as one dense matrix, and the limit is "
            f"{MOST_DENSE:,}. Merge or drop levels, or leave out a factor."
        )
    return factors


@dataclass(frozen=True, eq=False)
class Marginal:
    evaluate: Evaluate
    count: int  # of observations
    factors: list[Factor]  # which group the observations, in the order that they are evaluated
    coefficients: np.ndarray  # the positions of the natural values that REML integrates out
    repeats: np.ndarray | None  # how often each observation counts inside the integral

    def loglik(self, theta: jax.Array, points: int) -> Evaluated:
        """The groups' terms and a scalar, at the natural values `theta`."""
        if len(self.factors) > 1 or len(self.coefficients):  # one number, with no terms
            return jnp.zeros(0), self._total(theta)
        terms, scalar = self.without_effects(theta)
        if self.factors:
            (only,) = self.factors
            terms = group_integrals(self.conditional, only.grouping, only.size, points, theta)
        return terms, scalar

    def conditional(self, theta: jax.Array, effects: jax.Array) -> jax.Array:
        return self._parts(theta, effects)[0]

    def modes(self, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The effects' modes and variances: factor by factor, and in each effect by effect."""
        if len(self.factors) == 1:
            (only,) = self.factors
            top = group_peaks(self.conditional, only.grouping, only.size, theta)
            return top.mode.ravel(), top.factor.variances().ravel()
        joint = self._joint_peak(theta)
        return joint.mode.ravel(), joint.factor.variances().ravel()

    def _joint_peak(self, theta: jax.Array) -> Peak[Eliminated]:
        """In all the effects, with the coefficients where they are."""
        layout = self._structure(0)
        at = partial(self._crossed, layout, self.coefficients[:0])
        return peak(at, theta, jnp.zeros((layout.coordinates, 1)))

    def _total(self, theta: jax.Array) -> jax.Array:
        if not self.factors:
            return restricted_loglik(self._whole, 0, self.coefficients, theta)
        if not len(self.coefficients):
            return self._joint_peak(theta).laplace()[0]
        layout = self._structure(len(self.coefficients))
        at = partial(self._crossed, layout, self.coefficients)
        return restricted_loglik(at, layout.coordinates - layout.flat, self.coefficients, theta)

    def _whole(self, theta: jax.Array) -> Whole:
        def total(values: jax.Array) -> jax.Array:
            moved = with_coefficients(theta, self.coefficients, values)
            terms, scalar = self.without_effects(moved)
            return terms.sum() + scalar

        return Whole(total)

    def _crossed(self, layout: Structure, positions: np.ndarray, theta: jax.Array) -> Crossed:
        def terms(values: jax.Array, effects: jax.Array) -> jax.Array:
            terms, scalar = self._parts(with_coefficients(theta, positions, values), effects)
            return terms + scalar / len(terms)

        return Crossed(layout, terms)

    def _parts(self, theta: jax.Array, effects: jax.Array) -> Evaluated:
        terms, scalar = self.evaluate(theta, effects)
        if self.repeats is not None:
            terms = jnp.where(self.repeats != 0, self.repeats * terms, 0.0)
        return terms, scalar

    def without_effects(self, theta: jax.Array) -> Evaluated:
        """The observations' terms and the scalar, with every effect at zero."""
        size = sum(factor.size for factor in self.factors)
        return self._parts(theta, jnp.zeros((size, self.count)))

    def _structure(self, flat: int) -> Structure:
        return structure([(factor.grouping, factor.size) for factor in self.factors], flat)
