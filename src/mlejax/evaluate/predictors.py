"""Independent rows with few channels: differentiate in those, then assemble X'WX.

Let c be all the channels' coefficients, which are any function of the parameters. The blocks
give the gradient g and Hessian H in c, and one small kernel applies the chain rule.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.evaluate.blocks import BlockObjective, row_key
from mlejax.evaluate.channel_sums import Pass, blas_sums, compiled_sums, suits_blas, weighted_rows
from mlejax.evaluate.compiling import Style, kernel, packed, remembered, signature
from mlejax.evaluate.derivatives import in_working_mode
from mlejax.evaluate.devices import ResidentFeed
from mlejax.evaluate.feeds import Feed, HostFeed
from mlejax.evaluate.kernels import HEAVY, operations
from mlejax.evaluate.row_derivatives import (
    MOST_SCALARS,
    pairs,
)
from mlejax.evaluate.row_terms import channel_derivatives
from mlejax.evaluate.unrolling import LARGEST_UNROLLED, TooLarge
from mlejax.evaluate.whole import widen
from mlejax.trace.channels import Channels, Source
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.program import Program
from mlejax.trace.rows import RowForm


class PredictorObjective(BlockObjective):
    """Raises `TooLarge` if the channels are too many. A basis takes the plain blocks' path."""

    def __init__(
        self, likelihood: Likelihood, channels: Channels, feed: Feed, checked: tuple[bool, ...]
    ) -> None:
        super().__init__(likelihood, feed, checked)
        self.channels = channels
        wide = [
            slot
            for slot in channels.row.inputs[len(channels.sources) :]
            if slot in self.form.row_axes
            and math.prod(channels.row.types[slot].shape) > LARGEST_UNROLLED
        ]
        if wide or not 0 < channels.count <= MOST_SCALARS:
            raise TooLarge
        self._programs: dict[str, Program] = {}
        self._made: dict[Any, Callable[..., Any]] = {}
        width = sum(size for size in np.diff(channels.edges) if size <= 1000)
        self.cost = feed.count * (
            operations(channels.row) * (1 + channels.count) + width * (4 + width / 16)
        )
        self.row_program("hessian")

    def row_program(self, order: str) -> Program:
        if order not in self._programs:
            key = row_key(self.likelihood, "row derivatives", order)
            make = partial(channel_derivatives, self.channels, order)
            self._programs[order] = remembered(key, make) if key else make()
        return self._programs[order]

    def call_compiled(
        self, name: Any, function: Callable[..., Any], style: Style, combine: Any, *arguments: Any
    ) -> Any:
        """`function` compiled and called. Within one fit, `name` fixes the arguments' shapes."""
        if (name, style) not in self._made:
            key = row_key(self.likelihood, "predictors", self.checked, name, signature(arguments))
            self._made[name, style] = kernel(
                key, lambda: jax.make_jaxpr(function)(*arguments), style, combine
            )
        return self._made[name, style](*arguments)

    def chain(self, x: np.ndarray, slopes: np.ndarray, cure: bool) -> list[np.ndarray]:
        share = np.float64(self.feed.count / self.all_rows)
        function = partial(chain_rule, self.form, self.channels)
        results = self.call_compiled(
            "chain", function, Style(cure), tuple, x, slopes, share, self.tables
        )
        return [np.asarray(result) for result in results]

    @cached_property
    def fixed_links(self) -> list[np.ndarray]:
        return self.chain(np.zeros(self.likelihood.size), np.zeros(self.channels.edges[-1]), False)[
            5:
        ]

    def sample(self, count: int, rng: np.random.Generator) -> Self:
        part = super().sample(count, rng)
        feed = part.feed
        if isinstance(feed, HostFeed) and 4 * feed.count <= feed.block_rows:
            plan = Pass(
                self.form, self.channels, self.row_program("hessian"), self.checked, "hessian", 0
            )
            if suits_blas(
                plan, feed.columns
            ):  # that route cannot skip padding, but compiles quickly
                part.feed = HostFeed(feed.columns, feed.weights, feed.count, feed.in_turn)
        return part

    def sums(
        self, kind: str, x: np.ndarray, datasets: np.ndarray, basis: np.ndarray | None, cure: bool
    ) -> np.ndarray:
        if basis is not None:
            return super().sums(kind, x, datasets, basis, cure)
        if kind == "gradient" and self.cost < HEAVY:
            kind = "hessian"  # cheaper than compiling again
        return np.array([self._at(kind, cure, point) for point in x])

    def _at(self, kind: str, cure: bool, x: np.ndarray) -> np.ndarray:
        size, feed = self.channels.edges[-1], self.feed
        coefficients, jacobian, *_ = self.chain(x, np.zeros(size), cure)
        row = self.row_program("hessian" if kind == "hessian" else "gradient")
        plan = Pass(self.form, self.channels, row, self.checked, kind, feed.block_rows)
        style, name = (
            Style(cure, feed.platform),
            (kind, feed.block_rows, isinstance(feed, ResidentFeed) and feed.count),
        )
        if isinstance(feed, HostFeed) and suits_blas(plan, feed.columns):
            rows = partial(
                self.call_compiled, ("rows", name), partial(weighted_rows, plan), style, tuple
            )
            sums = feed.total(partial(blas_sums, plan, rows, coefficients, self.fixed_links))
        else:
            function = partial(compiled_sums, plan, feed.platform == "cpu")
            block_sums = partial(self.call_compiled, name, function, style, packed)
            sums = feed.total(partial(block_sums, coefficients, self.fixed_links), lend=True)
        _, _, value, gradient, hessian = self.chain(x, sums[1 : 1 + size], cure)[:5]
        if kind in ("gradient", "slope"):
            return np.concatenate([[sums[0] + value], gradient])
        matrix = _symmetric(sums[1 + size :], self.channels.edges)
        if not np.array_equal(jacobian, np.eye(len(x))):
            matrix = jacobian.T @ matrix @ jacobian
        return np.concatenate(
            [[sums[0] + value], gradient, (matrix + hessian * (kind == "hessian")).ravel()]
        )


def _symmetric(entries: np.ndarray, edges: Sequence[int]) -> np.ndarray:
    """The matrix whose blocks on and above the diagonal are listed in `entries`."""
    sizes = np.diff(edges)
    matrix, used = np.empty((edges[-1], edges[-1])), 0
    for i, j in pairs(len(sizes)):
        part = entries[used : used + sizes[i] * sizes[j]].reshape(sizes[i], sizes[j])
        matrix[edges[j] : edges[j + 1], edges[i] : edges[i + 1]] = part.T
        matrix[edges[i] : edges[i + 1], edges[j] : edges[j + 1]] = part
        used += part.size
    return matrix


def chain_rule(
    form: RowForm,
    channels: Channels,
    x: jax.Array,
    slopes: jax.Array,
    share: Any,
    tables: Sequence[Any],
) -> list[Any]:
    """c and its Jacobian; then the scalars' value, and two derivatives of them plus g'c."""

    def prelude(x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, list[Any]]]:
        results = form.prelude(x, *map(widen, tables))
        links = dict(zip(form.row.inputs[: form.links], results, strict=False))
        parts = [_coefficients(channels, source, links[source.link]) for source in channels.sources]
        scalar = share * sum(results[form.links :], jnp.zeros(()))
        fixed = [links[slot] for slot in channels.fixed if slot in links]
        return jnp.concatenate(parts), (scalar, fixed)

    def combined(x: jax.Array) -> jax.Array:
        coefficients, (scalar, _) = prelude(x)
        return slopes @ coefficients + scalar

    def derivatives(mode: str) -> list[Any]:
        inner, outer = (
            {"r": jax.jacrev, "f": jax.jacfwd}[mode[0]],
            {"r": jax.jacrev, "f": jax.jacfwd}[mode[1]],
        )
        return [outer(lambda x: prelude(x)[0])(x), inner(combined)(x), outer(inner(combined))(x)]

    jacobian, gradient, hessian = in_working_mode(derivatives, ("rf", "ff", "rr"))
    coefficients, (scalar, fixed) = prelude(x)
    return [coefficients, jacobian, scalar, gradient, hessian, *fixed]


def _coefficients(channels: Channels, source: Source, link: jax.Array) -> jax.Array:
    if source.lookup:
        return jnp.tile(link.ravel(), math.prod(channels.row.types[source.slot].shape))
    return link.ravel() if source.design is None else jnp.moveaxis(link, source.axis, -1).ravel()
