"""Values that a formula computes from all the rows, such as ``age.mean()``, held for new rows.

Formulaic remembers the state of its own transforms, but it runs plain Python afresh on each table.
"""

import ast
import re
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from formulaic import Formula
    from formulaic.parser.types import Factor
    from pandas import DataFrame


@dataclass(frozen=True)
class Learnt:
    values: dict[str, object] = field(default_factory=dict)  # by the names that stand for them
    factors: dict[str, str] = field(default_factory=dict)  # as rewritten -> as the user wrote them

    def as_written(self, label: str) -> str:
        for rewritten, original in self.factors.items():
            label = label.replace(rewritten, original)
        return label


def syntax_of(factor: "Factor") -> ast.Expression:
    """With every quoted or bare name of a column written as Q("name")."""
    code = f"`{factor.expr}`" if factor.eval_method.value == "lookup" else factor.expr
    return ast.parse(re.sub("`(.*?)`", lambda m: f"Q({m[1]!r})", code).strip(), mode="eval")


def learnt_from(formula: "Formula", frame: "DataFrame") -> tuple["Formula", Learnt]:
    """`formula` with a name in place of each summary of `frame`, and the values of those names."""
    from formulaic.formula import SimpleFormula
    from formulaic.parser.types import Factor, Term

    holder = _Holder(frame)

    def rewritten(factor: Factor) -> Factor:
        count = len(holder.names)
        code = ast.unparse(holder.visit(syntax_of(factor)))
        if len(holder.names) == count:
            return factor
        holder.learnt.factors[code] = factor.expr
        return Factor(code, eval_method="python")

    terms = [Term(map(rewritten, term.factors)) for term in formula]
    return SimpleFormula(terms, _ordering="none"), holder.learnt


class _Holder(ast.NodeTransformer):
    """Replaces each expression that reads columns and gives numbers, but not one for each row."""

    def __init__(self, frame: "DataFrame") -> None:
        from formulaic.transforms import TRANSFORMS

        self.frame, self.learnt, self.names = frame, Learnt(), list[str]()
        self.scope = {**TRANSFORMS, **dict(frame.items()), "Q": frame.__getitem__}
        self.known: dict[str, str] = {}

    def visit(self, node: ast.AST) -> ast.AST:
        is_summary = isinstance(node, ast.Call | ast.Subscript | ast.Attribute | ast.BinOp)
        if is_summary and self._reads_columns(node):
            code = ast.unparse(node)
            if code in self.known or self._hold(code):
                self.names.append(self.known[code])
                return ast.Name(self.known[code])
        return self.generic_visit(node)

    def _reads_columns(self, node: ast.AST) -> bool:
        names = (n.id for n in ast.walk(node) if isinstance(n, ast.Name))
        return any(name == "Q" or name in self.frame for name in names)

    def _hold(self, code: str) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                value = eval(code, self.scope)  # as formulaic is about to
        except Exception:  # formulaic reports it
            return False
        is_numbers = isinstance(value, int | float | np.generic) or (
            hasattr(value, "__array__") and np.shape(value)[:1] != (len(self.frame),)
        )
        if is_numbers:
            self.known[code] = f"learnt_{len(self.known)}_"
            self.learnt.values[self.known[code]] = value
        return is_numbers
