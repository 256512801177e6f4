"""The Jeffreys penalty: half the log determinant of the observed information."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.compile.derivatives import Parts, Summand
from mlejax.compile.kernels import Kernels
from mlejax.objective.feeds import RowWeights
from mlejax.objective.lanes import Derivatives, LaneForm, Lanes
from mlejax.objective.whole import WholeObjective
from mlejax.trace.likelihood import Likelihood


def with_jeffreys(summand: Summand, free: tuple[int, ...], x: jax.Array, *arrays: object) -> Parts:
    """`summand` plus the penalty in the `free` coordinates; NaN where it is not concave."""
    chosen = np.array(free, int)
    hessian = jax.hessian(lambda x: summand(x, *arrays).total())(x)
    parts = summand(x, *arrays)
    return parts._replace(scalar=parts.scalar + _log_det(-hessian[chosen][:, chosen]) / 2)


def _log_det(matrix: jax.Array) -> jax.Array:
    """By elimination, since LAPACK may not be called from several threads at once."""

    def eliminate(rest: jax.Array, unit: jax.Array) -> tuple[jax.Array, jax.Array]:
        column = rest @ unit
        pivot = column @ unit
        return rest - jnp.outer(column, column) / pivot, jnp.log(pivot)

    return jax.lax.scan(eliminate, matrix, jnp.eye(len(matrix)))[1].sum()


class JeffreysObjective(WholeObjective):
    """The penalty is no sum over rows, so it takes the whole data in one call."""

    def __init__(
        self, likelihood: Likelihood, weights: RowWeights, device: jax.Device, free: tuple[int, ...]
    ) -> None:
        super().__init__(likelihood, weights, device)
        plain, size = self.kernels, likelihood.size
        self.cost *= size
        summand = partial(with_jeffreys, plain.summand, free)
        key = plain.key and (plain.key, "jeffreys", free)
        self.kernels = Kernels(summand, key, plain.width * size, self.cost, plain.platform)


@dataclass(frozen=True, eq=False)
class JeffreysForm(LaneForm):
    free: tuple[int, ...]

    @cached_property
    def key(self) -> Hashable:
        plain = super().key
        return plain and (plain, "jeffreys", self.free)

    @cached_property
    def width(self) -> int:
        return super().width * self.likelihood.size

    def parts(self, x: jax.Array, lane: Lanes) -> Parts:
        return with_jeffreys(super().parts, self.free, x, lane)

    def derivatives(self, lanes: Lanes, count: int, absorb_zeros: bool) -> Derivatives:
        return self._by_vmap(lanes, count, absorb_zeros)
