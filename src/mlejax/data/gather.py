"""Finding each argument's data among the keywords and the table."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np

from mlejax.arrays import PyTree
from mlejax.data.column import Column
from mlejax.data.formula import Formula, parse
from mlejax.data.labels import require_numbers
from mlejax.data.reader import Reader, matrix
from mlejax.data.records import Request, WeightKind
from mlejax.data.table import Shared, Table, require_distinct
from mlejax.errors import InputError, suggestion


@dataclass(frozen=True)
class Inputs:
    """Each argument as a pytree of `Column`s; for a formula, the columns that it reads."""

    arguments: dict[str, PyTree]
    shared: frozenset[str]
    recipes: dict[str, str | list[str]]
    formulas: dict[str, Formula]
    whole: str | None
    weights: Column | None
    weight_kind: WeightKind | None
    kept: np.ndarray | None = None
    offset: int = 0
    length: int = 0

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
            reader.refuse_numbered_columns(value, name)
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
            arguments[name] = matrix(label, {n: reader.column(n, label, marked) for n in value})
        elif "~" in value and value not in names:
            formulas[name] = parse(value, name, names)
            variables = formulas[name].variables
            marked |= {isinstance(reader.named(n), Shared) for n in variables} == {True}
            arguments[name] = {n: reader.column(n, label, marked) for n in variables}
        else:
            marked |= isinstance(reader.named(value), Shared)
            arguments[name] = reader.argument(value, marked)
        if marked:
            common.add(name)
    weights, kind = _weights(reader, request)
    inputs = Inputs(arguments, frozenset(common), recipes, formulas, whole, weights, kind)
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


def _weights(reader: Reader, request: Request) -> tuple[Column | None, WeightKind | None]:
    if request.freq_weights is not None and request.sampling_weights is not None:
        raise InputError("Give freq_weights or sampling_weights, not both.")
    for kind, name in zip(WeightKind, ("freq_weights", "sampling_weights"), strict=True):
        if (value := getattr(request, name)) is not None:
            column = reader.column(value, name, isinstance(value, Shared))
            column = require_numbers(column, "Weights cannot be labels.")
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
