"""Pickling a model, which has taken the name by which pickle would look up its function."""

import sys
from collections.abc import Callable
from functools import cached_property, reduce

from mlejax.arrays import PyTree
from mlejax.parameters.specification import Function, Specification


class PicklableModel:
    spec: Specification

    @cached_property
    def function_getter(self) -> Callable[[], Function]:
        """A stand-in for the function, with a name that does lead to it.

        pickle saves that name. cloudpickle saves the code where a worker could not import it,
        as in a notebook, which it would not do if the model itself were saved by name.
        """
        function = self.spec.function

        def get_function() -> Function:
            return function

        get_function.__module__ = function.__module__
        get_function.__qualname__ = f"{function.__qualname__}.function_getter"
        return get_function

    def __reduce__(self) -> tuple[object, ...]:
        function, declared = self.spec.function, self.spec.declared | self.spec.random
        owner = _named_like(function)
        if isinstance(owner, PicklableModel) and owner.spec.function is function:
            return _rebuilt, (type(self), owner.function_getter, declared)
        return type(self), (function, declared)


def _named_like(function: Function) -> object:
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = getattr(function, "__qualname__", "").split(".")
    return reduce(lambda parent, name: getattr(parent, name, None), names, module)


def _rebuilt(
    kind: type, get_function: Callable[[], Function], declared: dict[str, PyTree]
) -> PicklableModel:
    return kind(get_function(), declared)
