"""Functions of the parameters, such as a penalty or a prediction: traced and differentiated."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import Array, PyTree
from mlejax.compile.cache import Kernel, Style, kernel
from mlejax.compile.derivatives import in_working_mode
from mlejax.data.column import widened
from mlejax.errors import InputError
from mlejax.parameters.layout import Layout
from mlejax.parameters.specification import Function, named_arguments
from mlejax.trace.capture import Capture, capture
from mlejax.trace.jax_internals import Jaxpr

_ABSORBING = Style(absorb_zeros=True)  # so that a branch that `where` discards spoils no derivative


@dataclass(frozen=True, eq=False)
class Quantity:
    """An array that depends on the working vector."""

    captured: Capture

    @property
    def shape(self) -> tuple[int, ...]:
        return self.captured.program.shape(self.captured.program.outputs[0])

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [np.asarray(array, widened(array.dtype)) for array in self.captured.arrays]

    def _flat(self, x: jax.Array, arrays: list[Array]) -> jax.Array:
        return jnp.ravel(self.captured.program(x, *arrays)[0])

    def linearised(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The flat values and their Jacobians at a batch of points."""

        def trace(mode: str) -> Jaxpr:
            def at(x: jax.Array, arrays: list[Array]) -> list[jax.Array]:
                jacobian = jax.jacfwd if mode == "forward" else jax.jacrev
                return [self._flat(x, arrays), jacobian(self._flat)(x, arrays)]

            return jax.make_jaxpr(jax.vmap(at, (0, None)))(x, self._arrays)

        plain = partial(jax.make_jaxpr(self._flat), x[0], self._arrays)
        modes = ("forward", "reverse")[:: 1 if np.prod(self.shape) >= x.shape[1] else -1]
        compiled = kernel(None, lambda: in_working_mode(trace, modes, plain), _ABSORBING)
        values, jacobians = compiled(x, self._arrays)
        return np.asarray(values), np.asarray(jacobians)

    @cached_property
    def _second_order(self) -> Kernel:
        def element(x: jax.Array, i: jax.Array, arrays: list[Array]) -> jax.Array:
            return self._flat(x, arrays)[i]

        def at(*given: Array) -> list[jax.Array]:
            return [*jax.value_and_grad(element)(*given), jax.hessian(element)(*given)]

        program = self.captured.program
        example = np.zeros(program.shape(program.inputs[0])), np.int64(0), self._arrays
        return kernel(None, lambda: jax.make_jaxpr(at)(*example), _ABSORBING)

    def curve(self, x: np.ndarray, i: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        found = [self._second_order(*own, self._arrays) for own in zip(x, i, strict=True)]
        values, gradients, hessians = map(np.array, zip(*found, strict=True))
        return values, gradients, hessians


def wanted_data(function: Function, layout: Layout) -> dict[str, bool]:
    """The arguments of `function` that are not parameters, and whether each is required."""
    if not callable(function):
        raise InputError(
            "Give a function that takes parameters by name, such as `lambda beta: beta[1]`, "
            f"not a {type(function).__name__}."
        )
    return {k: own for k, own in named_arguments(function).items() if k not in layout.declared}


def by_name(function: Function, layout: Layout) -> Callable[..., jax.Array]:
    """`function` as one that is given all the parameters, and returns one array."""
    found = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in found.values())
    unused = set() if takes_all else layout.declared.keys() - found.keys()

    def called(**arguments: PyTree) -> jax.Array:
        result = function(**{k: v for k, v in arguments.items() if k not in unused})
        if isinstance(result, tuple | list):
            if len({np.shape(part) for part in result}) > 1:
                result = jnp.concatenate([jnp.ravel(part) for part in result])
        elif not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
            raise InputError(f"The function must return numbers, not {type(result).__name__}.")
        return jnp.asarray(result, float)

    return called


def quantity(function: Function, layout: Layout, data: Mapping[str, PyTree]) -> Quantity:
    return Quantity(capture(function, layout, data, frozenset()))


def computed(function: Callable[..., object], *arguments: np.ndarray) -> list[np.ndarray]:
    """The results of one call, by code that later fits of the same form share."""
    compiled = kernel(None, lambda: jax.make_jaxpr(function)(*arguments), Style())
    return list(map(np.array, compiled(*arguments)))
