"""The general path: the whole data in one call. It needs no proof and is always right."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array
from mlejax.compile.derivatives import Basis, Kind, Parts
from mlejax.compile.kernels import Kernels, operations, widen, widest
from mlejax.compile.xla import platform_of
from mlejax.objective.feeds import RowWeights
from mlejax.objective.interface import Objective
from mlejax.objective.processes import is_global, whole
from mlejax.objective.uploads import Part, Upload
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.program import Arrays
from mlejax.trace.terms import Terms


def whole_parts(terms: Terms, x: jax.Array, *arrays: Array) -> Parts:
    """The summand of the whole data. One more array than the program takes is the weights."""
    count = len(terms.program.inputs) - 1
    results = terms.program(x, *map(widen, arrays[:count]))
    rows = [sample.sum(tuple(range(1, sample.ndim))) for sample in results[: terms.samples]]
    scalar = sum(results[terms.samples :], jnp.zeros(()))
    return Parts(jnp.concatenate([*rows, jnp.zeros(0)]), (*arrays[count:], None)[0], scalar)


def _placed(arrays: Arrays, weights: RowWeights, device: jax.Device) -> Callable[[], Arrays]:
    """A function that gives the arrays where they are to be used, with any weights last."""
    given = (*arrays, *([] if weights is None else [weights]))
    # An array that is spread over devices stays so, and the compiler divides the work.
    if any(isinstance(a, jax.Array) and len(a.sharding.device_set) > 1 for a in given):
        return lambda: given
    if platform_of([device]) == "cpu":
        copies = jax.device_put(given, device)
        return lambda: copies
    upload = Upload([Part(given, device)])
    return lambda: next(iter(upload))[0]


class WholeObjective(Objective):
    def __init__(self, likelihood: Likelihood, weights: RowWeights, device: jax.Device) -> None:
        self.rows = max(1, sum(shape[0] for shape in likelihood.terms.shapes))
        self.device, self.spans_processes = device, any(map(is_global, likelihood.arrays))
        self._arrays = _placed(likelihood.arrays, weights, device)
        terms, size = likelihood.terms, likelihood.size
        key = None if likelihood.has_own_rules else ("whole", terms.program.key, terms.samples)
        self.cost = max(1, operations(terms.program)) * (1 + size)
        # With few parameters no matrix product gains from taking directions together, and on
        # many rows the huge temporaries cost more in page faults than the arithmetic does.
        width = widest(terms.program) * (8 if size <= 10 else 1)
        platform = platform_of([device])
        self.kernels = Kernels(partial(whole_parts, terms), key, width, self.cost, platform)

    def reading(self, arrays: Arrays, weights: RowWeights) -> Self:
        """The same function of other data, with the same shapes."""
        other = copy(self)
        other._arrays = _placed(arrays, weights, self.device)
        return other

    def sums(
        self, kind: Kind, x: np.ndarray, datasets: np.ndarray, basis: Basis, absorb_zeros: bool
    ) -> np.ndarray:
        calls = zip(x, [None] * len(x) if basis is None else basis, strict=True)
        arrays = self._arrays()
        return np.array([self.kernels(kind, absorb_zeros, *call, *arrays) for call in calls])

    def term_blocks(self, x: np.ndarray, dataset: int = 0) -> Iterator[np.ndarray]:
        yield whole(self.kernels(Kind.TERMS, False, x, None, *self._arrays()))
