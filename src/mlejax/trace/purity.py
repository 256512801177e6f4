"""Proving that tracing a function again would give the same program.

The proof lists everything that the function's code can read besides its arguments. It is denied
by default: anything whose state cannot be written down in full, such as an object, a random
generator or a file, leaves no proof, and the function is then traced on every fit.
"""

import builtins
import dis
import math
import sys
from collections.abc import Hashable
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType

import jax
import numpy as np

from mlejax import stats

_LARGEST = 2**16  # values in an array that is compared in full on every fit
_LONGEST = 256  # items in a list, tuple or dict
_PLAIN = (bool, int, str, type(None), type(...), range)
_CONTAINERS = (tuple, list, dict)  # but not their subclasses, which may hold more
_PURE = frozenset(
    id(getattr(module, name))
    for module, names in (
        (builtins, "abs all any bool dict enumerate float int isinstance len list map max min"),
        (builtins, "range reversed round slice sorted sum tuple zip AssertionError ValueError"),
        (np, "arange array asarray diag eye float64 full int64 linspace ones tri zeros"),
        (math, " ".join(name for name in dir(math) if not name.startswith("_"))),
    )
    for name in names.split()
)
# Instructions that change or fetch something outside the function's own variables.
_UNSAFE = ("IMPORT_", "STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR", "LOAD_BUILD")
_READS_FILES = ("load", "fromfile")  # in jax.numpy


class _NoProof(Exception):
    pass


class _Same:
    """Equal only for the very same object, which it keeps alive so that no other takes its id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def fingerprint(value: object) -> Hashable | None:
    """A key that differs whenever `value`, or a function in it, could act differently."""
    try:
        return (_described(value, ()),)
    except (_NoProof, RecursionError):
        return None


def _described(value: object, callers: tuple[object, ...]) -> Hashable:
    kind: type = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is float or isinstance(value, np.number | np.bool_):
        return kind, repr(value)  # which tells -0.0 from 0.0, and equates NaN with itself
    if isinstance(value, tuple | list | dict) and kind in _CONTAINERS and len(value) <= _LONGEST:
        items = value.items() if isinstance(value, dict) else value
        return kind, *(_described(item, callers) for item in items)
    if type(value) is np.ndarray and value.size <= _LARGEST and value.dtype.kind in "biuf":
        return _Same(value), value.shape, value.dtype, value.tobytes()
    is_traced = isinstance(value, jax.core.Tracer)
    if isinstance(value, jax.Array) and not is_traced and value.size <= _LARGEST:
        return _Same(value)
    if type(value) is partial:
        return kind, _described((value.func, value.args, value.keywords), callers)
    if id(value) in _PURE or _is_library(value):
        return _Same(value)
    if type(value) is FunctionType:
        return _Same(value) if value in callers else _function(value, (*callers, value))
    raise _NoProof


def _is_library(value: object) -> bool:
    """Whether `value` is part of JAX, NumPy's ufuncs or `mlejax.stats`, and holds nothing else."""
    if isinstance(value, np.ufunc):
        return any("O" not in signature for signature in value.types)  # unlike `frompyfunc`'s
    if isinstance(value, ModuleType):
        return value.__name__.startswith(("jax.numpy", "jax.scipy", "jax.nn", "mlejax.stats"))
    module_name, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not isinstance(module_name, str) or not module_name.startswith(("jax.", "mlejax.stats")):
        return False
    if name in _READS_FILES:
        return False
    # What JAX or `stats` has wrapped around a user's function is no attribute of theirs.
    own = getattr(sys.modules.get(module_name), str(name), None)
    return value is own or any(value is public for public in vars(stats).values())


def _function(function: FunctionType, callers: tuple[object, ...]) -> Hashable:
    code, cells = function.__code__, function.__closure__ or ()
    try:
        enclosed = dict(zip(code.co_freevars, (cell.cell_contents for cell in cells), strict=True))
    except ValueError:  # a variable that is not set yet
        raise _NoProof from None
    if vars(function).keys() - {"__wrapped__"}:  # attributes are state too
        raise _NoProof
    found: list[object] = [function.__defaults__, function.__kwdefaults__]
    for load, name, *attributes in _reads(code):
        scopes = (function.__globals__, vars(builtins)) if load == "LOAD_GLOBAL" else (enclosed,)
        # What is in no scope is a variable of the function's own, or is never reached.
        value = next((scope[name] for scope in scopes if name in scope), ...)
        for attribute in attributes:
            value = getattr(value, attribute, None) if isinstance(value, ModuleType) else value
        found.append(value)
    return _Same(code), *(_described(value, callers) for value in found)


@lru_cache(256)
def _reads(code: CodeType) -> tuple[tuple[str, ...], ...]:
    """For each outer name that `code` loads: the instruction, it, and the attributes after."""
    reads: list[list[str]] = []
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        is_attribute = name in ("LOAD_ATTR", "LOAD_METHOD")
        if name.startswith(_UNSAFE) or (is_attribute and argument.startswith(("_", *_READS_FILES))):
            raise _NoProof
        if name in ("LOAD_GLOBAL", "LOAD_DEREF"):
            reads.append(chain := [name, argument])
        elif is_attribute:
            chain.append(argument)
        elif name != "EXTENDED_ARG":
            chain = []
    inner = (read for c in code.co_consts if isinstance(c, CodeType) for read in _reads(c))
    return tuple(dict.fromkeys([*map(tuple, reads), *inner]))
