"""Design matrices from formulas. Formulaic does the algebra; it never decides about rows."""

import ast
import builtins
import re
import threading
import warnings
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from mlejax.data.column import Column, require_aligned, widened
from mlejax.errors import InputError

_ROWWISE = {"C", "I", "Q", "Treatment", "Sum", "Helmert", "Diff", "Poly", "where", "clip", "round"}


@dataclass(frozen=True)
class Formula:
    text: str
    parsed: Any
    variables: tuple[str, ...]  # the table's columns that it reads
    declared: frozenset[str]  # those inside C(...)
    calls: frozenset[str]  # the functions that it calls
    # The rest is known once it has met data.
    spec: Any = None  # levels and the state of transforms, for new data
    stand_ins: dict[str, Any] = field(default_factory=dict)  # a valid value of each variable
    gaps: tuple[tuple[str, ...], ...] = ()  # per matrix column, its variables with missing values


def parse(text: str, argument: str, names: Container[str]) -> Formula:
    """Read ``"~ a + b"``, given the names of the table's columns."""
    response, _, terms = (part.strip() for part in text.partition("~"))
    if response:
        raise InputError(
            f"The formula {text!r} has a left side, but each argument is given by its own "
            f'keyword. Write y="{response}", {argument}="~ {terms}", with your name for y.'
        )
    if find_spec("formulaic") is None:
        raise InputError('Formulas need formulaic: pip install "mlejax[formula]".')
    import formulaic

    try:
        parsed: Any = formulaic.Formula(terms, _parser=formulaic.parser.DefaultFormulaParser())
        nodes = [node for term in parsed for node in _nodes(term)]
    except (formulaic.errors.FormulaicError, SyntaxError, AttributeError) as error:
        raise InputError(
            f"Cannot read the formula {text!r}. Write one sum of terms, with backticks around "
            f"names that have spaces or signs. {str(error).splitlines()[0]}"
        ) from None
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    inside = [
        n for c in calls if ast.unparse(c.func) == "C" and c.args for n in ast.walk(c.args[0])
    ]
    functions = frozenset(ast.unparse(call.func) for call in calls)
    variables = _variables(nodes, names)
    return Formula(text, parsed, variables, frozenset(_variables(inside, names)), functions)


def _nodes(term: Any) -> Iterator[ast.AST]:
    """The syntax of a term's factors, with every quoted or bare name written as Q("name")."""
    for factor in term.factors:
        code = f"`{factor.expr}`" if factor.eval_method.value == "lookup" else factor.expr
        yield from ast.walk(ast.parse(re.sub("`(.*?)`", lambda m: f"Q({m[1]!r})", code).strip()))


def _variables(nodes: list[ast.AST], names: Container[str]) -> tuple[str, ...]:
    from formulaic.transforms import TRANSFORMS

    functions = {node.func for node in nodes if isinstance(node, ast.Call)}
    found = []
    for node in nodes:
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                found.append(name)
            case ast.Name(name) if node not in functions:
                if name in names or not (name in TRANSFORMS or hasattr(builtins, name)):
                    found.append(name)
    return tuple(dict.fromkeys(found))


def design(formula: Formula, inputs: dict[str, Column]) -> tuple[Column, Formula]:
    """The design matrix, with NaN wherever an input is missing, and the fitted formula."""
    first = next(iter(inputs.values()))
    frame, missing, stand_ins = _frame(formula, inputs)
    spec = formula.spec
    if spec is None:
        import formulaic

        spec = formulaic.ModelSpec(formula=formula.parsed, na_action="ignore", output="numpy")
        if not all(map(is_rowwise, formula.calls)):
            # Means, scales and knots come from the rows that are complete and finite.
            flaws = [*missing.values(), np.isinf(frame.select_dtypes("float")).any(axis=1)]
            if (flawed := np.any(flaws, axis=0)).any():
                state = _evaluate(formula, spec, frame[~flawed]).model_spec.transform_state
                spec = spec.update(transform_state=state)
    result = _evaluate(formula, spec, frame)
    spec, labels = result.model_spec, tuple(result.model_spec.column_names)
    if not labels:
        raise InputError(f"The formula {formula.text!r} gives no columns. Add a term to it.")
    matrix = np.asarray(result, np.float64)
    gaps: list[tuple[str, ...]] = [()] * len(labels)
    for term, positions in spec.term_indices.items() if missing else ():
        for name in _variables(list(_nodes(term)), inputs):
            for position in positions if name in missing else ():
                matrix[missing[name], position] = np.nan
                gaps[position] += (name,)
    matrix = matrix.reshape(*first.values.shape, len(labels))
    column = Column(f"formula {formula.text!r}", matrix, labels=labels, offsets=first.offsets)
    return column, replace(formula, spec=spec, stand_ins=stand_ins, gaps=tuple(gaps))


def is_rowwise(call: str) -> bool:
    """Whether a function called in a formula is known to look at one row at a time."""
    name = re.sub(r"^np\.", "", call)
    return name in _ROWWISE or call.startswith("contr.") or isinstance(vars(np).get(name), np.ufunc)


def _frame(formula: Formula, inputs: dict[str, Column]) -> tuple[Any, dict, dict]:
    """The inputs with stand-ins in their gaps, since formulaic codes a missing label as zeros."""
    import pandas as pd

    require_aligned(f"the formula {formula.text!r}", list(inputs.values()))
    data, missing, stand_ins = {}, {}, dict(formula.stand_ins)
    for name, column in inputs.items():
        column = replace(column, values=np.asarray(column.values)).reshape((-1,))
        gaps, values = column.missing_rows(), column.values
        if gaps.all():
            if name not in stand_ins:
                raise InputError(f"Every value of {column.name} is missing.")
            data[name], missing[name] = pd.Series([stand_ins[name]] * len(gaps)), gaps
            continue
        if gaps.any():
            values, missing[name] = np.where(gaps, values[np.argmin(gaps)], values), gaps
        if column.kind != "number":
            labels = replace(column, values=values, nulls=None)
            labels = labels.recoded(labels.used_levels())
            values = pd.Categorical.from_codes(labels.values, list(labels.levels))
        else:  # powers of integers would overflow, but as levels they should print as integers
            exact = name in formula.declared or values.dtype == bool
            values = values.astype(widened(values.dtype) if exact else np.float64, copy=False)
        data[name] = values
        stand_ins.setdefault(name, values[0])
    return pd.DataFrame(data, copy=False), missing, stand_ins


# Warning filters belong to the whole process, so threads take turns at changing them.
_filters_lock = threading.RLock()


def _evaluate(formula: Formula, spec: Any, frame: Any, **context: Any) -> Any:
    from formulaic.errors import DataMismatchWarning, FormulaicError

    # A transform's NaN is reported later, with its rows.
    with _filters_lock, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error", DataMismatchWarning)
        try:
            return spec.get_model_matrix(frame, context=context)
        except DataMismatchWarning as warning:
            unknown = str(warning).partition("): ")[2].partition(". They")[0]
            raise InputError(
                f"The data has labels that are not levels of the formula {formula.text!r}: "
                f"{unknown}. Remove those rows, or give them a known label."
            ) from None
        except (FormulaicError, ValueError, TypeError) as error:
            raise InputError(f"Cannot evaluate the formula {formula.text!r}: {error}") from error


def level_witnesses(formula: Formula, inputs: dict[str, Column]) -> list[np.ndarray]:
    """For each C(...) in the formula, the first row of each of its levels."""
    import formulaic

    rows = []

    def record(values: Any, *args: Any, **options: Any) -> np.ndarray:
        rows.append(np.unique(np.asarray(values), return_index=True)[1])
        return np.zeros(len(values))

    if formula.declared and not any(column.missing_rows().all() for column in inputs.values()):
        frame, missing, _ = _frame(formula, inputs)
        spec = formulaic.ModelSpec(formula=formula.parsed, na_action="ignore", output="sparse")
        _evaluate(formula, spec, frame, C=record)
        rows += [np.argmin(gaps, keepdims=True) for gaps in missing.values()]  # the stand-ins
    return rows
