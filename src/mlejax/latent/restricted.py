"""Restricted likelihoods: some coefficients are integrated out under a flat prior."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.data.grouping import lookup
from mlejax.latent.crossed import Eliminated
from mlejax.latent.factors import Damping, Large, damped, large
from mlejax.latent.modes import Curvature, Expansion, Integrand, expanded, peak, slopes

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
