"""Independent rows with few channels: differentiate in those, then assemble X'WX.

Let c be all the channels' coefficients, which are any function of the parameters. The blocks
give the gradient g and Hessian H in c, and `chain` takes those to the parameters.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from mlejax.arrays import Array
from mlejax.compile.cache import Combine, Kernel, Style, kernel, packed, remembered
from mlejax.compile.chain import Jacobian, affine, chain_rule, unless_identity
from mlejax.compile.derivatives import Basis, Kind
from mlejax.compile.kernels import HEAVY, operations
from mlejax.compile.rewrites import with_fast_functions
from mlejax.compile.row_terms import MOST_SCALARS, channel_derivatives, pairs
from mlejax.compile.unrolling import LARGEST_UNROLLED, TooLarge
from mlejax.compile.xla import compiler_options, signature, with_shared_work_stored
from mlejax.errors import InputError
from mlejax.objective import channel_sums
from mlejax.objective.blocks import BlockObjective, row_key
from mlejax.objective.channel_sums import (
    TILED_BLOCK,
    Pass,
    blas_sums,
    factored_scores,
    row_slopes,
    tiled_sums,
)
from mlejax.objective.device_sums import DevicePass, KernelFor
from mlejax.objective.feeds import Feed, HostFeed
from mlejax.objective.interface import Scores
from mlejax.trace.channels import Channels
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.program import Apply, Program


class PredictorObjective(BlockObjective):
    """Raises `TooLarge` if the channels are too many. A basis takes the plain blocks' path."""

    def __init__(
        self, likelihood: Likelihood, channels: Channels, feed: Feed, checked: tuple[bool, ...]
    ) -> None:
        super().__init__(likelihood, feed, checked)
        self.channels = channels
        widths = [channels.row.size(slot) for slot in channels.others if slot in self.form.row_axes]
        if max(widths, default=0) > LARGEST_UNROLLED or not 0 < channels.count <= MOST_SCALARS:
            raise TooLarge
        self._programs: dict[tuple[Kind, str], Program] = {}
        self._made: dict[Hashable, Kernel] = {}
        self._passes: dict[Hashable, Callable[[np.ndarray], Array]] = {}
        width = sum(size for size in np.diff(channels.edges) if size <= 1000)
        on_row = operations(channels.row) * (1 + channels.count)
        self.cost = feed.count * (on_row + width * (4 + width / 16))
        self.row_program(Kind.HESSIAN)

        try:
            self._affine = found = affine(channels, self.tables, self._chain_at_zero)
            self.fixed_inputs = found.fixed_inputs if found else self._chain_at_zero()[5:]
        except InputError:  # a rule that calls out of JAX, which the blocks can difference
            raise TooLarge from None

    def sample(self, count: int, rng: np.random.Generator) -> Self:
        part = super().sample(count, rng)
        part._passes = {}  # ours go over all the rows
        return part

    def score_blocks(self, x: np.ndarray) -> Iterator[Scores]:
        """Left as slopes times the user's own matrices, where every design is one of those."""
        row, unchecked = self.row_program(Kind.GRADIENT), (False,) * len(self.checked)
        plan = Pass(self.channels, row, unchecked, Kind.GRADIENT, self.feed.block_rows)
        if not plan.has_plain_designs or not isinstance(self.feed, HostFeed):
            return super().score_blocks(x)
        slopes = self.compiled(("slopes", plan.size), partial(row_slopes, plan), self.absorbs_zeros)
        place = self.coefficients(x, self.absorbs_zeros)
        return factored_scores(plan, self.feed, partial(slopes, self.fixed_inputs), *place)

    def row_program(self, kind: Kind) -> Program:
        if (name := (kind, self.feed.platform)) not in self._programs:
            key = row_key(self.likelihood, "row derivatives", *name)
            make = partial(_row_program, self.channels, *name)
            self._programs[name] = remembered(key, make) if key else make()
        return self._programs[name]

    def _kernel_maker(self, absorb_zeros: bool, platform: str, combine: Combine) -> KernelFor:
        """Kernels by name. In one fit, the name fixes the shapes of the arguments."""
        made, key = self._made, row_key(self.likelihood, "predictors", self.checked, platform)
        style = Style(absorb_zeros, options=compiler_options(platform, is_serial=True))

        # It has no `self`, whose data a cycle would keep alive.
        def kernel_for(name: Hashable, function: Apply, arguments: Sequence[object]) -> Kernel:
            if (own := (name, absorb_zeros, platform)) not in made:
                trace = partial(jax.make_jaxpr(function), *arguments)
                made[own] = kernel(key and (key, name, signature(arguments)), trace, style, combine)
            return made[own]

        return kernel_for

    def compiled(
        self, name: Hashable, function: Apply, absorb_zeros: bool, combine: Combine = tuple
    ) -> Callable[..., Any]:
        """`function`, compiled for the host at its first call."""
        kernel_for = self._kernel_maker(absorb_zeros, "cpu", combine)
        return lambda *arguments: kernel_for(name, function, arguments)(*arguments)

    def _chain(self, x: np.ndarray, slopes: np.ndarray, absorb_zeros: bool) -> list[np.ndarray]:
        function = self.compiled("chain", partial(chain_rule, self.channels), absorb_zeros)
        share = np.float64(self.feed.count / self.all_rows)
        return list(map(np.asarray, function(x, slopes, share, self.tables)))

    def _chain_at_zero(self) -> list[np.ndarray]:
        return self._chain(np.zeros(self.likelihood.size), np.zeros(self.channels.edges[-1]), False)

    def coefficients(self, x: np.ndarray, absorb_zeros: bool) -> tuple[np.ndarray, Jacobian]:
        """c, and its Jacobian unless that is the identity."""
        if self._affine:
            offset, jacobian, _ = self._affine
            return offset + (x if jacobian is None else jacobian @ x), jacobian
        coefficients, jacobian, *_ = self._chain(x, np.zeros(self.channels.edges[-1]), absorb_zeros)
        return coefficients, unless_identity(jacobian)

    def sums(
        self, kind: Kind, x: np.ndarray, datasets: np.ndarray, basis: Basis, absorb_zeros: bool
    ) -> np.ndarray:
        if basis is not None:
            return super().sums(kind, x, datasets, basis, absorb_zeros)
        if kind == Kind.GRADIENT and self.cost < HEAVY:
            kind = Kind.HESSIAN  # cheaper than compiling again
        if (kind, absorb_zeros) not in self._passes:
            self._passes[kind, absorb_zeros] = self._pass(kind, absorb_zeros)
        one_pass = self._passes[kind, absorb_zeros]
        places = [self.coefficients(point, absorb_zeros) for point in x]
        # Where a pass is one call, each begins before the one before has been waited for.
        found = [one_pass(coefficients) for coefficients, _ in places]
        each = zip(x, (jacobian for _, jacobian in places), map(np.asarray, found), strict=True)
        return np.array([self._chained(kind, absorb_zeros, *own) for own in each])

    def _pass(self, kind: Kind, absorb_zeros: bool) -> Callable[[np.ndarray], Array]:
        """A function from c to the sums over all the blocks."""
        feed, row = self.feed, self.row_program(kind if kind == Kind.HESSIAN else Kind.GRADIENT)
        plan = Pass(self.channels, row, self.checked, kind, feed.block_rows)
        row_inputs = self.fixed_inputs
        if feed.platform != "cpu":
            plan = replace(plan, by_roots=kind not in (Kind.GRADIENT, Kind.SLOPE))
            return DevicePass(
                plan, feed, row_inputs, self._kernel_maker(absorb_zeros, "gpu", packed)
            )
        if isinstance(feed, HostFeed) and channel_sums.suits_blas(plan, feed.columns):
            if 4 * feed.count <= plan.size:  # this route cannot skip padding, but compiles quickly
                feed = feed.in_blocks_of(max(1024, 1 << (feed.count - 1).bit_length()))
                plan = replace(plan, size=feed.block_rows)
            middle = partial(channel_sums.weighted_rows, plan)
            rows = self.compiled(("rows", kind, plan.size), middle, absorb_zeros)
            return lambda c: feed.total(partial(blas_sums, plan, partial(rows, row_inputs), c))
        if isinstance(feed, HostFeed) and feed.block_rows < TILED_BLOCK:
            feed, plan = feed.in_blocks_of(TILED_BLOCK), replace(plan, size=TILED_BLOCK)
        block_sums = self.compiled(
            (kind, plan.size), partial(tiled_sums, plan), absorb_zeros, packed
        )
        return lambda c: feed.total(partial(block_sums, c, row_inputs), plan.tile)

    def _chained(
        self, kind: Kind, absorb_zeros: bool, x: np.ndarray, jacobian: Jacobian, sums: np.ndarray
    ) -> np.ndarray:
        size = self.channels.edges[-1]
        value, gradient, hessian = np.zeros(()), sums[1 : 1 + size], np.zeros(())
        if not self._affine:
            value, gradient, hessian = self._chain(x, gradient, absorb_zeros)[2:5]
        elif jacobian is not None:
            gradient = gradient @ jacobian
        if kind in (Kind.GRADIENT, Kind.SLOPE):
            return np.concatenate([[sums[0] + value], gradient])
        matrix = _symmetric(sums[1 + size :], self.channels.spans)
        matrix = matrix if jacobian is None else jacobian.T @ matrix @ jacobian
        matrix = matrix + hessian if kind == Kind.HESSIAN else matrix
        return np.concatenate([[sums[0] + value], gradient, matrix.ravel()])


def _row_program(channels: Channels, kind: Kind, platform: str) -> Program:
    program = with_fast_functions(channel_derivatives(channels, kind), platform)
    return with_shared_work_stored(program) if platform == "cpu" else program


def _symmetric(entries: np.ndarray, spans: Sequence[slice]) -> np.ndarray:
    """The matrix whose blocks on and above the diagonal are listed in `entries`."""
    matrix, used = np.empty((spans[-1].stop,) * 2), 0
    for i, j in pairs(len(spans)):
        block = matrix[spans[i], spans[j]]
        part = entries[used : used + block.size].reshape(block.shape)
        matrix[spans[j], spans[i]], block[...] = part.T, part
        used += part.size
    return matrix
