"""A marginal likelihood as an ordinary model, whose rows are the groups."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.data import Dataset
from mlejax.data.grouping import lookup
from mlejax.latent.marginal import Marginal
from mlejax.parameters.layout import Layout
from mlejax.parameters.specification import Specification
from mlejax.parameters.trees import by_label

_GROUP = "group number"  # no parameter can have this name


@dataclass(frozen=True, eq=False)
class Derived:
    title: str
    layout: Layout
    marginal: Marginal
    dataset: Dataset

    def specification(self, points: int) -> Specification:
        marginal, labels = self.marginal, list(self.layout.leaves)

        def function(**arguments: Any) -> Any:
            values = by_label({name: arguments[name] for name in self.layout.declared})
            theta = jnp.concatenate([jnp.ravel(values[label]) for label in labels])
            terms, scalar = marginal.loglik(theta, points)
            if marginal.is_total:
                return scalar
            # Without the barrier this would pass for a lookup that can be done in blocks of
            # rows, and each block would integrate all the groups again.
            terms = jax.lax.optimization_barrier(lookup(terms, arguments[_GROUP]))
            return (terms, scalar) if marginal.observations.has_scalars else terms

        function.__name__ = self.title
        return Specification(function, self.layout.declared, {_GROUP: True})


def group_dataset(count: int, weights: np.ndarray | None, kind: str | None) -> Dataset:
    kind = None if weights is None else kind
    return Dataset({_GROUP: np.arange(count)}, weights=weights, weight_kind=kind)
