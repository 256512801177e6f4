"""Design matrices from formulas. Formulaic does the algebra; it never decides about rows."""

import ast
import builtins
import math
import re
import threading
import warnings
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from mlejax.data.column import Column, require_aligned, widened
from mlejax.data.learnt import Learnt, learnt_from, syntax_of
from mlejax.errors import InputError, listing

if TYPE_CHECKING:
    import formulaic
    from formulaic import ModelMatrix, ModelSpec
    from formulaic.parser.types import Factor, Term
    from pandas import DataFrame

_ROWWISE = {"C", "I", "Q", "Treatment", "Sum", "Helmert", "Diff", "Poly", "where", "clip", "round"}
_REMEMBERING = {"center", "scale", "standardize", "poly", "bs", "cr", "cs", "cc"}  # their state
_LAGS = ("lag", "shift", "diff", "fillna")
_MOST_COLUMNS = 10_000
_MOST_VALUES = 2**31  # in a design matrix of more than `_MANY_LEVELS` columns: 17 GB
_MANY_LEVELS = 1000


@dataclass(frozen=True)
class Formula:
    text: str
    parsed: "formulaic.Formula"
    variables: tuple[str, ...]  # the table's columns that it reads
    declared: frozenset[str]  # those inside C(...)
    calls: frozenset[str]  # its functions, methods and subscripts
    compared: frozenset[str]  # the columns in comparisons
    # The rest is known once it has met data.
    spec: "ModelSpec | None" = None  # levels and the state of transforms, for new data
    learnt: Learnt = field(default_factory=Learnt)  # values such as ``age.mean()``
    reads_other_rows: bool = False  # even with those fixed, as a rank or a group's mean does
    reads_order: bool = False  # as a lag does
    stand_ins: dict[str, object] = field(default_factory=dict)  # a valid value of each variable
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
        # Formulaic would read a column called `1` as the intercept.
        terms = re.sub(r"`(\d+)`", r"Q('\1')", terms)
        parsed = formulaic.Formula(terms, _parser=formulaic.parser.DefaultFormulaParser())
        nodes = [node for term in parsed for node in _nodes(term)]
    except (formulaic.errors.FormulaicError, SyntaxError, AttributeError) as error:
        raise InputError(
            f"Cannot read the formula {text!r}. Write one sum of terms, with backticks around "
            f"names that have spaces or signs. {str(error).splitlines()[0]}"
        ) from None
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    categorical = [call.args[0] for call in calls if ast.unparse(call.func) == "C" and call.args]
    inside = [node for argument in categorical for node in ast.walk(argument)]
    functions = {ast.unparse(call.func) for call in calls}
    functions |= {ast.unparse(node) for node in nodes if _may_reach_other_rows(node)}
    tests = [n for test in nodes if isinstance(test, ast.Compare) for n in ast.walk(test)]
    declared, compared = (frozenset(_variables(some, names)) for some in (inside, tests))
    return Formula(text, parsed, _variables(nodes, names), declared, frozenset(functions), compared)


def _may_reach_other_rows(node: ast.AST) -> bool:
    """For what is not a call, as in ``x.iloc[0]``, ``x.size`` and ``x @ x``."""
    if isinstance(node, ast.Attribute):
        return ast.unparse(node.value).partition(".")[0] not in ("np", "contr")
    is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult)
    return is_product or isinstance(node, ast.Subscript)


def _nodes(term: "Term") -> Iterator[ast.AST]:
    """The syntax of a term's factors, with every quoted or bare name written as Q("name")."""
    for factor in term.factors:
        yield from ast.walk(syntax_of(factor))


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
    if formula.spec is None:
        formula = _fitted(formula, frame, missing)
    result = _evaluate(formula, formula.spec, frame)
    spec = result.model_spec
    labels = tuple(map(formula.learnt.as_written, spec.column_names))
    if {"1", "Intercept"} <= set(map(str, spec.formula)):
        raise InputError(
            f"The column 'Intercept' has the name that the formula {formula.text!r} gives its "
            'constant. Rename the column, or begin the formula with "~ 0 +".'
        )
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


def _fitted(formula: Formula, frame: "DataFrame", missing: dict[str, np.ndarray]) -> Formula:
    """With all that it learns from these rows fixed, so that new rows are encoded as they are."""
    import formulaic

    _refuse_too_many_columns(formula, frame)
    spec = formulaic.ModelSpec(formula=formula.parsed, na_action="ignore", output="numpy")
    if not mixing_calls(formula):
        return replace(formula, spec=spec)
    # Means, scales and knots come from the rows that are complete and finite.
    flaws = [*missing.values(), np.isinf(frame.select_dtypes("float")).any(axis=1)]
    complete = frame[~np.any(flaws, axis=0)].reset_index(drop=True)
    rewritten, learnt = learnt_from(formula.parsed, complete)
    formula, spec = replace(formula, learnt=learnt), spec.update(formula=rewritten)
    whole = _evaluate(formula, spec, complete)
    formula = replace(formula, spec=spec.update(transform_state=whole.model_spec.transform_state))
    if all(_is_rowwise(call) or call in _REMEMBERING for call in formula.calls):
        return formula

    def differs_on(rows: np.ndarray) -> bool:
        try:
            part = _evaluate(formula, whole.model_spec, complete.iloc[rows].reset_index(drop=True))
        except InputError:
            return True
        return not np.allclose(part, np.asarray(whole)[rows], rtol=1e-9, equal_nan=True)

    shuffled = np.random.default_rng(0).permutation(len(complete))
    reads_order = differs_on(shuffled)
    # A row by itself shows what a sample can hide, such as levels that are numbered afresh.
    samples = shuffled[: 1 + min(len(shuffled) // 2, 20)], *np.argmax(whole, axis=0)[-4:, None]
    reads_others = reads_order or any(map(differs_on, samples))
    return replace(formula, reads_order=reads_order, reads_other_rows=reads_others)


def _refuse_too_many_columns(formula: Formula, frame: "DataFrame") -> None:
    """Count the dummies before any are built."""
    levels = {
        name: len(frame[name].unique())
        for name in formula.variables
        if name in formula.declared or frame[name].dtype == "category"
    }

    def dummies(factor: "Factor") -> int:
        match syntax_of(factor).body:
            case ast.Call(ast.Name("C"), [inner, *_]) | inner:
                names = _variables([inner], levels) if _is_name(inner) else ()
        return levels.get(names[0], 1) if names else 1

    count = sum(math.prod(map(dummies, term.factors)) for term in formula.parsed) if levels else 0
    is_identifier = count > _MANY_LEVELS and max(levels.values()) > 0.9 * len(frame)
    is_huge = count > _MANY_LEVELS and count * len(frame) > _MOST_VALUES
    if count > _MOST_COLUMNS or is_identifier or is_huge:
        name = max(levels, key=levels.__getitem__)
        raise InputError(
            f"The formula {formula.text!r} would make about {count:,} columns for {len(frame):,} "
            f"rows: {name!r} has {levels[name]:,} levels. If that is an identifier, leave it out. "
            "For an effect of each level, pass it as an argument and write effect[codes]."
        )


def _is_name(node: ast.AST) -> bool:
    is_quoted = isinstance(node, ast.Call) and ast.unparse(node.func) == "Q"
    return is_quoted or isinstance(node, ast.Name)


def mixing_calls(formula: Formula) -> list[str]:
    """What the formula calls that is not known to look at one row at a time."""
    return sorted(call for call in formula.calls if not _is_rowwise(call))


def require_formulas_within_groups(formulas: Mapping[str, Formula], use: str) -> None:
    """A formula is built once for the whole table, so a lag would reach across `use`."""
    for formula in formulas.values():
        if formula.reads_order and not any("groupby" in call for call in formula.calls):
            raise InputError(
                f"The formula {formula.text!r} depends on the order of the rows, through "
                f"{listing(mixing_calls(formula))}, so it would reach across the gaps that {use} "
                "leaves between them. Compute that beforehand, and pass it as a column."
            )


def require_formulas_for_new_rows(formulas: Mapping[str, Formula]) -> None:
    """A lag means the same in a new series. A rank or a group's mean would be found anew."""
    for formula in formulas.values():
        calls = mixing_calls(formula)
        if formula.reads_other_rows and not all(call.endswith(_LAGS) for call in calls):
            raise InputError(
                f"The formula {formula.text!r} makes each row depend on the others, through "
                f"{listing(calls)}, so it cannot be applied to other values. Compute that "
                "beforehand, and pass it as a column."
            )


def _is_rowwise(call: str) -> bool:
    """Whether a function called in a formula is known to look at one row at a time."""
    name = re.sub(r"^np\.", "", call)
    return name in _ROWWISE or call.startswith("contr.") or isinstance(vars(np).get(name), np.ufunc)


def _frame(formula: Formula, inputs: dict[str, Column]) -> tuple["DataFrame", dict, dict]:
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
        if not column.is_numeric:
            labels = replace(column, values=values, nulls=None)
            labels = labels.recoded(labels.used_levels())
            values = pd.Categorical.from_codes(labels.values, list(labels.levels))
        else:  # powers of integers would overflow, but as levels they should print as integers
            if values.dtype.kind == "f" and values.itemsize < 8 and name in formula.compared:
                # By way of their decimals, so that a stored 0.1 still equals the formula's 0.1.
                distinct, codes = np.unique(values, return_inverse=True)
                values = distinct.astype(str).astype(np.float64)[codes]
            exact = name in formula.declared or values.dtype == bool
            values = values.astype(widened(values.dtype) if exact else np.float64, copy=False)
        data[name] = values
        stand_ins.setdefault(name, values[0])
    return pd.DataFrame(data, copy=False), missing, stand_ins


# Warning filters belong to the whole process, so threads take turns at changing them.
_filters_lock = threading.RLock()


def _evaluate(
    formula: Formula, spec: "ModelSpec", frame: "DataFrame", **context: object
) -> "ModelMatrix":
    from formulaic.errors import DataMismatchWarning

    # A transform's NaN is reported later, with its rows.
    with _filters_lock, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error", DataMismatchWarning)
        try:
            return spec.get_model_matrix(frame, context=formula.learnt.values | context)
        except DataMismatchWarning as warning:
            raise InputError(
                f"The data has labels that are not levels of the formula {formula.text!r}"
                f"{_new_labels(spec, frame)}. Remove those rows, or give them a known label."
            ) from warning
        except MemoryError:
            raise
        except Exception as error:  # a formula runs any Python
            raise InputError(f"Cannot evaluate the formula {formula.text!r}: {error}") from error


def _new_labels(spec: "ModelSpec", frame: "DataFrame") -> str:
    states = (state for _, state in spec.encoder_state.values())
    known = {label for state in states for label in state.get("categories", ())}
    columns = [frame[name].unique() for name in frame.select_dtypes(exclude="float")]
    new = [repr(x) for own in columns for x in own.tolist() if x not in known]
    return f": {listing(new)}" if new else ""


def level_witnesses(formula: Formula, inputs: dict[str, Column]) -> list[np.ndarray]:
    """For each C(...) in the formula, the first row of each of its levels."""
    import formulaic

    rows = []

    def record(values: np.ndarray, *args: object, **options: object) -> np.ndarray:
        rows.append(np.unique(np.asarray(values), return_index=True)[1])
        return np.zeros(len(values))

    if formula.declared and not any(column.missing_rows().all() for column in inputs.values()):
        frame, missing, _ = _frame(formula, inputs)
        spec = formulaic.ModelSpec(formula=formula.parsed, na_action="ignore", output="sparse")
        _evaluate(formula, spec, frame, C=record)
        rows += [np.argmin(gaps, keepdims=True) for gaps in missing.values()]  # the stand-ins
    return rows
