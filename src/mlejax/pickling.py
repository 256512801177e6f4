"""Pickling a model, which has taken the name by which pickle would look up its function."""

import sys
from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any

from mlejax.parameters.specification import Specification


class PicklableModel:
    _spec: Specification

    @cached_property
    def _get_function(self) -> Callable[[], Callable[..., Any]]:
        """A stand-in for the function, with a name that does lead to it.

        pickle saves that name. cloudpickle saves the code where a worker could not import it,
        as in a notebook, which it would not do if the model itself were saved by name.
        """
        function = self._spec.function

        def get_function() -> Callable[..., Any]:
            return function

        get_function.__module__ = function.__module__
        get_function.__qualname__ = f"{function.__qualname__}._get_function"
        return get_function

    def __reduce__(self) -> tuple[Any, ...]:
        function, declared = self._spec.function, self._spec.declared | self._spec.random
        owner = _named_like(function)
        if isinstance(owner, PicklableModel) and owner._spec.function is function:
            return _rebuilt, (type(self), owner._get_function, declared)
        return type(self), (function, declared)


def _named_like(function: Callable[..., Any]) -> Any:
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = getattr(function, "__qualname__", "").split(".")
    return reduce(lambda parent, name: getattr(parent, name, None), names, module)


def _rebuilt(kind: type, get_function: Callable[[], Any], declared: dict[str, Any]) -> Any:
    return kind(get_function(), declared)
