"""Functions of the parameters: tracing the user's, and differentiating them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.compile.cache import Style, kernel
from mlejax.compile.derivatives import in_working_mode
from mlejax.data import Dataset, Request, Stream, bind, widened
from mlejax.data.table import as_table
from mlejax.errors import InputError, listing, suggestion
from mlejax.fitting.estimates import Estimates
from mlejax.infer.source import Given
from mlejax.parameters.layout import Layout
from mlejax.trace.capture import Capture, capture

_DIFFERENCE = 1e-6

# From points (B, k) and positions (B,) to those elements' values, gradients and Hessians.
Curve = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


@dataclass(frozen=True, eq=False)
class Quantity:
    """An array that depends on the working vector."""

    captured: Capture

    @property
    def shape(self) -> tuple[int, ...]:
        program = self.captured.program
        return program.types[program.outputs[0]].shape

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [np.asarray(array, widened(array.dtype)) for array in self.captured.arrays]

    def _flat(self, x: jax.Array, arrays: list[Any]) -> jax.Array:
        return jnp.ravel(self.captured.program(x, *arrays)[0])

    def linearised(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The flat values and their Jacobians at a batch of points."""

        def trace(mode: str) -> Any:
            def at(x: jax.Array, arrays: list[Any]) -> list[jax.Array]:
                jacobian = jax.jacfwd if mode == "forward" else jax.jacrev
                return [self._flat(x, arrays), jacobian(self._flat)(x, arrays)]

            return jax.make_jaxpr(jax.vmap(at, (0, None)))(x, self._arrays)

        modes = ("forward", "reverse")[:: 1 if np.prod(self.shape) >= x.shape[1] else -1]
        # Absorbing zeros keep a branch that `where` discards from spoiling the derivatives.
        compiled = kernel(None, lambda: in_working_mode(trace, modes), Style(absorb_zeros=True))
        values, jacobians = compiled(x, self._arrays)
        return np.asarray(values), np.asarray(jacobians)

    @cached_property
    def _second_order(self) -> Callable[..., Any]:
        def element(x: jax.Array, i: jax.Array, arrays: list[Any]) -> jax.Array:
            return self._flat(x, arrays)[i]

        def at(*given: Any) -> list[jax.Array]:
            return [*jax.value_and_grad(element)(*given), jax.hessian(element)(*given)]

        program = self.captured.program
        example = np.zeros(program.types[program.inputs[0]].shape), np.int64(0), self._arrays
        return kernel(None, lambda: jax.make_jaxpr(at)(*example), Style(absorb_zeros=True))

    def curve(self, x: np.ndarray, i: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        found = [self._second_order(*own, self._arrays) for own in zip(x, i, strict=True)]
        values, gradients, hessians = map(np.array, zip(*found, strict=True))
        return values, gradients, hessians


def natural_curve(layout: Layout) -> Curve:
    """The natural values as a `Curve`. The Hessian only steers, so differences will do."""

    def curve(x: np.ndarray, i: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        each, size = np.arange(len(x)), x.shape[1]
        gradient = layout.jacobian(x)[each, i]
        steps = _DIFFERENCE * np.maximum(np.abs(x), 1e-3)
        steps = np.where(x + steps > layout.box[1], -steps, steps)
        hessian = np.zeros((len(x), size, size))
        for j in np.flatnonzero(gradient.any(0)):
            moved = layout.jacobian(x + steps * np.eye(size)[j])[each, i]
            hessian[:, j] = (moved - gradient) / steps[:, [j]]
        return layout.natural(x)[each, i], gradient, hessian

    return curve


def wanted_data(function: Callable[..., Any], layout: Layout) -> dict[str, bool]:
    """The arguments of `function` that are not parameters, and whether each is required."""
    if not callable(function):
        raise InputError(
            "Give a function that takes parameters by name, such as `lambda beta: beta[1]`, "
            f"not a {type(function).__name__}."
        )
    found = inspect.signature(function).parameters.values()
    named = (p for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return {p.name: p.default is p.empty for p in named if p.name not in layout.declared}


def by_name(function: Callable[..., Any], layout: Layout) -> Callable[..., jax.Array]:
    """`function` as one that is given all the parameters, and returns one array."""
    found = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in found.values())
    unused = set() if takes_all else layout.declared.keys() - found.keys()

    def called(**arguments: Any) -> jax.Array:
        result = function(**{k: v for k, v in arguments.items() if k not in unused})
        if isinstance(result, tuple | list):
            if len({np.shape(part) for part in result}) > 1:
                result = jnp.concatenate([jnp.ravel(part) for part in result])
        elif not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
            raise InputError(f"The function must return numbers, not {type(result).__name__}.")
        return jnp.asarray(result, float)

    return called


def quantity(function: Callable[..., Any], layout: Layout, data: Mapping[str, Any]) -> Quantity:
    return Quantity(capture(function, layout, data, frozenset()))


def data_for(
    wanted: dict[str, bool],
    layout: Layout,
    fitted: Callable[[], Given],
    data: Any,
    keywords: Mapping[str, Any],
) -> dict[str, Any]:
    """The `wanted` arguments: from `keywords`, then new `data`, or else the fitted data."""
    for name in keywords.keys() - wanted.keys():
        raise InputError(f"The function has no data argument {name!r}.{suggestion(name, wanted)}")
    if not wanted or not (keywords or any(wanted.values()) or data is not None):
        return {}
    if isinstance(data, Stream):
        raise InputError("Predictions need a table in memory. Pass the stream's rows in parts.")
    given = fitted()
    known = given.dataset
    if data is None and isinstance(given.data, Stream) and wanted.keys() - keywords.keys():
        raise InputError("The fit was made on a stream, so pass a table of the rows to use.")
    reused = known.arguments.keys() if data is None else known.shared - known.recipes.keys()
    old = {name: known.arguments[name] for name in (wanted.keys() & reused) - keywords.keys()}
    rest = {name: required for name, required in wanted.items() if name not in old}
    if data is not None:
        return old | bind(data, Request(rest, keywords, "keep"), known).arguments
    return old | _beside_fitted(rest, layout, given, keywords).arguments


def _beside_fitted(
    wanted: dict[str, bool], layout: Layout, given: Given, keywords: Mapping[str, Any]
) -> Dataset:
    """Keywords, and other columns of the fitted table, for the rows that were fitted."""
    table = None if isinstance(given.data, Stream) else as_table(given.data)
    columns = {name: name for name in wanted if table is not None and name in table.names}
    for name in wanted.keys() - keywords.keys() - columns.keys():
        if wanted[name]:
            known = [*layout.declared, *given.dataset.arguments]
            raise InputError(
                f"The function takes {name!r}, but arguments are passed by name, from "
                f"{listing(known)}.{suggestion(name, known)} Or give {name}=... as a keyword."
            )
    request = Request(wanted, {**columns, **keywords}, "keep")
    found = bind(None if table is None else given.data, request, given.dataset)
    if (kept := given.dataset.kept) is None:
        return found
    shorter = {n: jax.tree.map(lambda a: a[kept], found.arguments[n]) for n in found.recipes}
    return replace(found, arguments=found.arguments | shorter)


def working_covariance(estimates: Estimates) -> tuple[np.ndarray, np.ndarray]:
    """The covariance with zeros for the coordinates that have no error, and which those are."""
    covariance = estimates.cov if estimates.layout.is_plain else estimates.details()[1]
    if covariance is None:
        size = estimates.x.shape[1]
        return np.zeros((1, size, size)), np.ones(estimates.x.shape, bool)
    is_blank = np.isnan(estimates.brief.errors)[:, estimates.layout.value_of_coordinate]
    return np.where(is_blank[:, None] | is_blank[:, :, None], 0.0, covariance), is_blank


@dataclass(frozen=True, eq=False)
class Delta:
    """Values that are linear in the estimates, near enough. Every array has the datasets first."""

    values: np.ndarray  # (datasets, values)
    jacobian: np.ndarray
    estimates: Estimates

    @cached_property
    def _spread(self) -> tuple[np.ndarray, np.ndarray]:
        """The Jacobian times the covariance, NaN for values that rest on a faulty estimate."""
        covariance, is_blank = working_covariance(self.estimates)
        is_fixed = self.estimates.fixed[self.estimates.layout.value_of_coordinate]
        jacobian = np.where(is_fixed, 0.0, self.jacobian)
        is_spoiled = ((jacobian != 0) & is_blank[:, None]).any(2, keepdims=True)
        with np.errstate(all="ignore"):
            return np.where(is_spoiled, np.nan, jacobian @ covariance), jacobian

    @cached_property
    def errors(self) -> np.ndarray:
        variances = np.einsum("bik,bik->bi", *self._spread)
        return np.where(np.isnan(self.values), np.nan, np.sqrt(variances.clip(0)))

    @cached_property
    def cov(self) -> np.ndarray:
        spread, jacobian = self._spread
        one_way = spread @ jacobian.swapaxes(1, 2)
        return (one_way + one_way.swapaxes(1, 2)) / 2
