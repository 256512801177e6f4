"""One integral for each group, by Laplace or adaptive Gauss-Hermite quadrature."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from mlejax.data.grouping import Grouping
from mlejax.latent.factors import Damping, Small, small
from mlejax.latent.modes import Expansion, Peak, expanded, peak, slopes

# (parameters, effects of shape (size, terms)) -> the terms, each depending on its own effects
Conditional = Callable[[jax.Array, jax.Array], jax.Array]
_VALUES_AT_ONCE = 2**18  # with more terms times nodes, the nodes take turns


@dataclass(frozen=True, eq=False)
class ByGroup:
    """Each group's log-likelihood plus the log density of its standard normal effects."""

    conditional: Conditional
    grouping: Grouping
    theta: jax.Array

    def value(self, u: jax.Array) -> jax.Array:
        terms = self.conditional(self.theta, self.grouping.spread(u))
        return self.grouping.total(terms) - (u * u).sum(0) / 2

    def gradient(self, u: jax.Array) -> jax.Array:
        return self.grouping.total(slopes(self._shifted(u), len(u))) - u

    def expansion(self, u: jax.Array) -> Expansion[jax.Array]:
        value, gradient, curvature = map(self.grouping.total, expanded(self._shifted(u), len(u)))
        prior = jnp.eye(len(u))[..., None]
        return Expansion(value - (u * u).sum(0) / 2, gradient - u, curvature + prior)

    def factor(
        self, curvature: jax.Array, damping: Damping = None, same: Small | None = None
    ) -> Small:
        return small(curvature, damping)

    def _shifted(self, u: jax.Array) -> Callable[[jax.Array], jax.Array]:
        effects = self.grouping.spread(u)
        return lambda shift: self.conditional(self.theta, effects + shift[:, None])


def group_peaks(
    conditional: Conditional, grouping: Grouping, size: int, theta: jax.Array
) -> Peak[Small]:
    return peak(partial(ByGroup, conditional, grouping), theta, jnp.zeros((size, grouping.count)))


def group_integrals(
    conditional: Conditional, grouping: Grouping, size: int, points: int, theta: jax.Array
) -> jax.Array:
    """Each group's marginal log-likelihood, with `points` nodes for each of `size` effects."""
    top = group_peaks(conditional, grouping, size, theta)
    if points == 1:
        return top.laplace()
    integrand = ByGroup(conditional, grouping, theta)

    def at(node: jax.Array) -> jax.Array:
        return integrand.value(top.mode + top.factor.backward(node))

    nodes, log_weights = hermite_rule(points, size)
    if len(nodes) * len(grouping.codes) <= _VALUES_AT_ONCE:
        values = jax.vmap(at)(jnp.asarray(nodes))
    else:
        values = jax.lax.map(jax.checkpoint(at), nodes)
    # Nothing exceeds the mode's value, so it is a safe scale for the exponentials.
    scale = jax.lax.stop_gradient(top.value)
    shares = jnp.exp(values - scale + log_weights[:, None])
    return scale + jnp.log(shares.sum(0)) - top.factor.half_log_det()


def hermite_rule(points: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A product rule's nodes, and the logs of its weights over the standard normal kernel."""
    nodes, weights = scipy.special.roots_hermitenorm(points)
    log_weights = np.log(weights / weights.sum()) + nodes**2 / 2
    chosen = np.array(list(product(range(points), repeat=size)))
    return nodes[chosen], log_weights[chosen].sum(1)


def is_curved(
    conditional: Conditional, grouping: Grouping, theta: jax.Array, u: jax.Array
) -> jax.Array:
    """Whether the integrands' Hessians at `u` and at 0 differ, so that Laplace is not exact."""
    integrand = ByGroup(conditional, grouping, theta)
    there, here = jax.vmap(lambda at: integrand.expansion(at).curvature)(jnp.stack([u, 0 * u]))
    return ~(jnp.abs(there - here) <= 1e-10 * jnp.abs(here).max((0, 1))).all()
