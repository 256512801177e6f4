"""A decorated function: which of its arguments are parameters, and which are data."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from mlejax.arrays import PyTree
from mlejax.errors import InputError, listing, suggestion
from mlejax.parameters.declarations import Coefficients, Declaration, Random, numbers
from mlejax.parameters.trees import by_label

Function = Callable[..., PyTree]  # one of the user's, which takes its arguments by name
MASK = "mask"  # the argument that tells a function which of its rows are real, and not padding


@dataclass(frozen=True, eq=False)
class Specification:
    function: Function
    declared: dict[str, PyTree]
    data_arguments: dict[str, bool]  # is each one required?
    random: dict[str, Random] = field(default_factory=dict)  # these are not in `declared`

    @property
    def title(self) -> str:
        return getattr(self.function, "__name__", "a function")


def specify(function: Function, declared: dict[str, PyTree]) -> Specification:
    arguments = named_arguments(function)
    random = {name: given for name, given in declared.items() if isinstance(given, Random)}
    estimated = {name: given for name, given in declared.items() if name not in random}
    parameters = by_label(estimated)
    if not parameters:
        raise InputError(
            "Name the parameters in the decorator: @mle.model(mu=0.0, sigma=mle.positive())."
        )
    for name in declared.keys() - arguments.keys():
        raise InputError(
            f"The decorator declares {name!r}, but the function has no such argument."
            f"{suggestion(name, arguments)} Its arguments are {listing(list(arguments))}."
        )
    data = {k: required and k != MASK for k, required in arguments.items() if k not in declared}
    for label, given in parameters.items():
        if isinstance(given, Random):
            raise InputError(
                f"{label!r} is a random effect inside another parameter. Make it its own argument."
            )
        if isinstance(given, Coefficients) and given.argument not in data:
            raise InputError(
                f"{label!r} is declared as coefficients of {given.argument!r}, which is not a data "
                f"argument of the function.{suggestion(given.argument, data)}"
            )
        if not isinstance(given, Coefficients | Declaration):
            numbers(given, f"The declaration of {label!r}")
    return Specification(function, estimated, data, random)


def named_arguments(function: Function) -> dict[str, bool]:
    """The arguments that can be passed by name, and whether each is required."""
    found = inspect.signature(function).parameters.values()
    if positional := [p.name for p in found if p.kind is p.POSITIONAL_ONLY]:
        raise InputError(f"Arguments are passed by name, so remove the / after {positional[-1]!r}.")
    named = (p for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return {p.name: p.default is p.empty for p in named}


def chosen_arguments(function: Function, known: Mapping[str, PyTree], what: str) -> list[str]:
    """The names among `known` that `function` asks for."""
    wanted = named_arguments(function)
    for name, is_required in wanted.items():
        if is_required and name not in known:
            raise InputError(
                f"{what} takes an argument {name!r}, but arguments are passed by name, from "
                f"{listing(list(known))}.{suggestion(name, known)}"
            )
    return [name for name in wanted if name in known]
