"""How users declare parameters: a start, which gives the shape, and a constraint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Number

import numpy as np
from numpy.typing import ArrayLike

from mlejax.arrays import PyTree
from mlejax.errors import InputError
from mlejax.parameters import transforms


@dataclass(frozen=True, eq=False)
class Declaration:
    """A parameter of known shape."""

    start: np.ndarray
    transform: transforms.Transform


@dataclass(frozen=True, eq=False)
class Coefficients:
    """A parameter that takes its shape and labels from a data argument."""

    argument: str
    size: int | None
    start: np.ndarray


@dataclass(frozen=True, eq=False)
class Random:
    """Standard normal values, one set for each group, that are integrated out."""

    by: PyTree
    size: int | None


def random(by: PyTree, size: int | None = None) -> Random:
    """Independent standard normal values for each group, which are integrated out.

    `by` names the column of groups; a list of names groups by their combinations. The function
    gets each row's own values, with shape ``(rows,)`` or ``(rows, size)``, and scales them
    itself: ``sd * u``, or ``u @ cholesky.T`` for correlated effects.
    """
    if by is None or isinstance(by, Number):
        raise InputError('`random` takes the name of the column of groups: random(by="herd").')
    if size is not None and (not isinstance(size, Integral) or size < 1):
        raise InputError(f"The `size` of a random effect must be a positive integer, not {size!r}.")
    return Random(by, size)


def real(start: ArrayLike = 0.0) -> Declaration:
    """An unconstrained parameter. An array `start` gives its shape."""
    return bounded(-np.inf, np.inf, start)


def positive(start: ArrayLike = 1.0) -> Declaration:
    """A parameter that may not be negative, such as a scale, a rate or a variance."""
    return bounded(0.0, np.inf, start)


def bounded(lower: ArrayLike, upper: ArrayLike, start: ArrayLike | None = None) -> Declaration:
    """A parameter between `lower` and `upper`, either of which may be infinite.

    It starts midway by default, or 1 inside its only finite bound.
    """
    low, high = numbers(lower, "`lower`"), numbers(upper, "`upper`")
    given = numbers(0.0 if start is None else start, "`start`")
    try:
        low, high, given = np.broadcast_arrays(low, high, given)
    except ValueError:
        raise InputError(
            f"The bounds and start have shapes {low.shape}, {high.shape} and {given.shape}. "
            "Give each as one number or in the shape of the parameter."
        ) from None
    if not (low < high).all():
        raise InputError(
            f"The lower bound {lower!s} must be below the upper bound {upper!s}. "
            "To hold a parameter at one value, pass `fix=` to `fit`."
        )
    if start is None:
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        left = np.where(has_low, low, np.where(has_high, high - 2, 0.0))
        given = (left + np.where(has_high, high, np.where(has_low, low + 2, 0.0))) / 2
    return Declaration(given.copy(), transforms.Interval(low.flatten(), high.flatten()))


def simplex(start: int | ArrayLike) -> Declaration:
    """Probabilities that sum to 1. `start` is their values, or how many there are."""
    values = _sized(start, "simplex", 1, lambda size: np.full(size, 1 / size))
    return Declaration(values, transforms.Simplex(len(values)))


def ordered(start: int | ArrayLike) -> Declaration:
    """Increasing values, such as cut points. `start` is the values, or how many there are."""
    values = _sized(start, "ordered", 1, lambda size: np.arange(size) - (size - 1) / 2)
    return Declaration(values, transforms.Ordered(len(values)))


def covariance(start: int | ArrayLike) -> Declaration:
    """A covariance matrix. `start` is the matrix, or its number of rows."""
    values = _sized(start, "covariance", 2, np.eye)
    return Declaration(values, transforms.Covariance(len(values)))


def correlation(start: int | ArrayLike) -> Declaration:
    """A correlation matrix. `start` is the matrix, or its number of rows."""
    values = _sized(start, "correlation", 2, np.eye)
    return Declaration(values, transforms.Correlation(len(values)))


def coefficients(argument: str, size: int | None = None, start: ArrayLike = 0.0) -> Coefficients:
    """One coefficient for each column of the data argument named `argument`.

    The shape is ``(columns,)``, or ``(columns, size)`` if `size` is given, so that
    ``X @ beta`` works either way. The columns' names label the estimates.
    """
    if not isinstance(argument, str):
        raise InputError('`coefficients` takes the name of a data argument: coefficients("X").')
    if size is not None and (not isinstance(size, Integral) or size < 1):
        raise InputError(f"The `size` of coefficients must be a positive integer, not {size!r}.")
    return Coefficients(argument, size, numbers(start, "`start`"))


def for_columns(declared: Coefficients, name: str, data: Mapping[str, PyTree]) -> Declaration:
    """The declaration that `declared` stands for, given one dataset."""
    matrix: tuple[int, ...] = getattr(data.get(declared.argument), "shape", ())
    if len(matrix) < 2:
        raise InputError(
            f"{name!r} has one coefficient for each column of {declared.argument!r}, which must "
            f"be a matrix but has shape {matrix}. Pass a list of column names, a formula, or "
            "a two-dimensional array such as x[:, None]."
        )
    shape = matrix[-1:] if declared.size is None else (matrix[-1], declared.size)
    if declared.start.shape not in ((), shape):
        raise InputError(
            f"The start of {name!r} has shape {declared.start.shape}, but the columns of "
            f"{declared.argument!r} call for {shape}. Give one number, or that shape."
        )
    return real(np.broadcast_to(declared.start, shape))


def numbers(value: object, what: str) -> np.ndarray:
    """`value` as a float64 array."""
    try:
        return np.asarray(value).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise InputError(f"{what} must be a number or an array of them, not {value!r}.") from None


def _sized(
    start: int | ArrayLike, kind: str, ndim: int, default: Callable[[int], np.ndarray]
) -> np.ndarray:
    if isinstance(start, Integral) and int(start) >= 1:
        return default(int(start))
    values = numbers(start, "`start`")
    if values.ndim != ndim or len(set(values.shape)) != 1 or values.size == 0:
        form = "vector" if ndim == 1 else "square matrix"
        raise InputError(f"`{kind}` takes a positive integer size or a {form}, not {start!r}.")
    return values
