"""Finding each argument's data among the keywords and the table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from narwhals import dependencies as installed

from mlejax.data.column import Column, concatenate, side_by_side
from mlejax.data.convert import to_column
from mlejax.data.formula import Formula, parse
from mlejax.data.labels import require_numbers
from mlejax.data.records import Request, Shared
from mlejax.data.table import Table, as_table, require_distinct
from mlejax.errors import InputError, suggestion


@dataclass(frozen=True)
class Inputs:
    """Each argument as a pytree of `Column`s; for a formula, the columns that it reads."""

    arguments: dict[str, Any]
    shared: frozenset[str]
    recipes: dict[str, Any]
    formulas: dict[str, Formula]
    whole: str | None
    weights: Column | None
    weight_kind: str | None
    kept: np.ndarray | None = None
    offset: int = 0

    def columns(self) -> list[Column]:
        """Everything that is not shared, the weights included."""
        own = [tree for name, tree in self.arguments.items() if name not in self.shared]
        return jax.tree.leaves([own, self.weights])

    def map(self, change: Callable[[Column], Column]) -> "Inputs":
        """With `change` applied to each of `columns`."""
        arguments = {
            name: tree if name in self.shared else jax.tree.map(change, tree)
            for name, tree in self.arguments.items()
        }
        return replace(self, arguments=arguments, weights=jax.tree.map(change, self.weights))


@dataclass
class Reader:
    """Converts values and table columns, noting which were read and their pandas indexes."""

    data: Any
    stacked: bool = False  # arrays have a leading dataset axis, and lists hold datasets
    used: dict[str, Any] = field(default_factory=dict)
    indexes: dict[int, tuple[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.table = as_table(self.data.value if isinstance(self.data, Shared) else self.data)

    def require_rows(self) -> None:
        if self.table is not None and self.table.length == 0:
            raise InputError("The table is empty: it has no rows.")

    def named(self, name: str) -> Any:
        """The table's column as it is stored."""
        if self.table is None:
            raise InputError(
                f"{name!r} names a column, but no table was given. Pass the table as the first "
                "argument, or, if this is data, give it as a NumPy array."
            )
        if name not in self.used:
            self.used[name] = self.table[name]
        return self.used[name]

    def column(self, value: Any, name: str, shared: bool = False) -> Column:
        """One array, from a value or a column name."""
        if isinstance(value, str):
            value, name = self.named(value), f"column {value!r}"
        if isinstance(value, Shared):
            if not shared:
                raise InputError(f"mle.shared must wrap a whole argument, not only {name}.")
            value = value.value
        if type(value) is np.ndarray and value.dtype.names is None:
            return to_column(value, name)
        if self.stacked and not shared and _holds_datasets(value):
            parts = [self.column(part, name, shared=True) for part in value]
            if all(part.values.ndim for part in parts):
                offsets = np.cumsum([0, *(len(part.values) for part in parts)])
                return replace(concatenate(parts), offsets=offsets)
            value = [part.filled() for part in parts]
        if not shared:
            self._note_index(value, name)
        if (table := as_table(value)) is not None:
            return _matrix(name, {n: to_column(table[n], f"column {n!r}") for n in table.names})
        return to_column(value, name)

    def tree(self, value: Any, name: str, shared: bool) -> Any:
        """A pytree of arrays, in which a list of numbers or labels counts as an array."""

        def is_array(node: Any) -> bool:
            return _is_listed(node) or (self.stacked and not shared and _holds_datasets(node))

        def leaf(path: Any, node: Any) -> Column:
            where = f"{jax.tree_util.keystr(path)} of {name}" if path else name
            return to_column(node, where) if type(node) is str else self.column(node, where, shared)

        if isinstance(value, np.ndarray):
            return leaf((), value)
        value = dict(value) if isinstance(value, Mapping) else value
        return jax.tree.map_with_path(leaf, value, is_leaf=is_array)

    def lists_columns(self, value: Any) -> bool:
        """Whether a list of text names columns. Labels of rows give themselves away by repeats."""
        if installed.is_pandas_index(value) and value.dtype.kind == "O":
            value = list(value)
        if not isinstance(value, list | tuple) or not value:
            return False
        return all(isinstance(item, str) for item in value) and (
            len(set(value)) == len(value)
            or (self.table is not None and set(value) <= set(self.table.names))
        )

    def _note_index(self, value: Any, name: str) -> None:
        if installed.is_pandas_series(value) or installed.is_pandas_dataframe(value):
            other, index = self.indexes.setdefault(len(value), (name, value.index))
            if not index.equals(value.index):
                raise InputError(
                    f"The pandas indexes of {other} and {name} disagree, so it is unclear which "
                    "rows belong together. Align them with .reindex, or pass .to_numpy() to match "
                    "rows by position."
                )


def gather(reader: Reader, request: Request) -> Inputs:
    """The data of every argument that is required or given, and the weights."""
    table = reader.table
    names = table.names if table is not None else {}
    whole = _whole_argument(reader, request)
    arguments, recipes, formulas, common = {}, {}, {}, set()
    for name, required in request.arguments.items():
        label = f"argument {name!r}"
        if name in request.keywords:
            value = request.keywords[name]
        elif name == whole:
            value = reader.data
        elif name in names:
            value = name
        elif required:
            raise _not_given(name, table)
        else:
            continue
        marked = isinstance(value, Shared)
        value = value.value if marked else value
        from_table = name != whole and (isinstance(value, str) or reader.lists_columns(value))
        if from_table:
            recipes[name] = value if isinstance(value, str) else list(value)
            marked |= isinstance(reader.data, Shared)
        if name == whole and table is not None:
            arguments[name] = reader.tree({n: reader.named(n) for n in names}, label, marked)
        elif not from_table:
            arguments[name] = reader.tree(value, label, marked)
        elif not isinstance(value, str):
            require_distinct(list(value), f"The list for {label}")
            marked |= all(isinstance(reader.named(n), Shared) for n in value)
            arguments[name] = _matrix(label, {n: reader.column(n, label, marked) for n in value})
        elif "~" in value and value not in names:
            formulas[name] = parse(value, name, names)
            variables = formulas[name].variables
            marked |= {isinstance(reader.named(n), Shared) for n in variables} == {True}
            arguments[name] = {n: reader.column(n, label, marked) for n in variables}
        else:
            stored = reader.named(value)
            if isinstance(stored, Shared):
                stored, marked = stored.value, True
            arguments[name] = reader.tree(stored, f"column {value!r}", marked)
        if marked:
            common.add(name)
    inputs = Inputs(
        arguments, frozenset(common), recipes, formulas, whole, *_weights(reader, request)
    )
    for name, formula in formulas.items():
        if not formula.variables:
            arguments[name] = {"": _row_counter(reader, inputs, formula)}
    return inputs


def _whole_argument(reader: Reader, request: Request) -> str | None:
    """The argument, if any, that takes all of the positional data."""
    if reader.data is None:
        return None
    names = reader.table.names if reader.table is not None else {}
    left = [n for n in request.arguments if n not in request.keywords and n not in names]
    if "data" in left:
        return "data"
    needed = [name for name in left if request.arguments[name]]
    if reader.table is None:
        if len(needed or left) != 1:
            raise InputError(
                f"It is unclear which argument the positional {type(reader.data).__name__} is for. "
                "Pass a table or a dict, or give each array by keyword."
            )
        return (needed or left)[0]
    # A name close to a column's is a misspelling, not a wish for the whole table.
    alone = len(needed) == 1 == sum(request.arguments.values())
    return needed[0] if alone and not suggestion(needed[0], names) else None


def _not_given(name: str, table: Table | None) -> InputError:
    message = f'No data was given for the argument {name!r}: pass {name}=array or {name}="column".'
    return InputError(message if table is None else f"{message} {table.lacks(name)}")


def _weights(reader: Reader, request: Request) -> tuple[Column | None, str | None]:
    if request.freq_weights is not None and request.sampling_weights is not None:
        raise InputError("Give freq_weights or sampling_weights, not both.")
    for kind, name in ("frequency", "freq_weights"), ("sampling", "sampling_weights"):
        if (value := getattr(request, name)) is not None:
            column = reader.column(value, name, isinstance(value, Shared))
            require_numbers(column, "Weights cannot be labels.")
            return replace(column, values=np.asarray(column.values, np.float64)), kind
    return None, None


def _row_counter(reader: Reader, inputs: Inputs, formula: Formula) -> Column:
    """A blank column that gives its rows to a formula with no variables, such as ``~ 1``."""
    if reader.table is not None and reader.table.length is not None:
        return Column("the table", np.zeros(reader.table.length, bool))
    for column in inputs.columns():
        if column.values.ndim:
            axes = 2 if reader.stacked and column.offsets is None else 1
            blank = np.zeros(column.values.shape[:axes], bool)
            return Column(column.name, blank, offsets=column.offsets)
    raise InputError(f"The formula {formula.text!r} needs a table to take its rows from.")


def _matrix(name: str, parts: dict[str, Column]) -> Column:
    if not parts:
        raise InputError(f"The table given as {name} is empty: it has no columns.")
    for label, column in parts.items():
        require_numbers(column, f'For dummies, use a formula such as "~ C({label})".')
    return side_by_side(name, parts)


def _is_listed(node: Any) -> bool:
    """Whether `node` is a list of plain values, or a list of equally long such lists."""
    if type(node) not in (list, tuple):
        return False
    if node and type(node) is list and isinstance(node[0], list | tuple):
        return all(_is_listed(row) and len(row) == len(node[0]) for row in node)
    nested = (list, tuple, Mapping, Shared)
    return not any(
        issubclass(kind, nested)
        or (hasattr(kind, "__array__") and not issubclass(kind, np.generic))
        for kind in set(map(type, node))
    )


def _holds_datasets(node: Any) -> bool:
    return isinstance(node, list) and not _is_listed(node)
