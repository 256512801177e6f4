"""A summary that prints as text in a terminal and as HTML in a notebook."""

import math
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from itertools import cycle

import numpy as np

_WIDTH = 88
_MOST_ROWS = 200
_LEFT, _RIGHT = 'style="text-align:left"', 'style="text-align:right"'
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " ", "\r": " "}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # the end of a row would read these as its options
)


@dataclass(frozen=True, repr=False)
class Summary:
    """Notices, then a title, facts and a table whose first column is text."""

    notices: Sequence[str]
    title: str
    facts: Sequence[tuple[str, str]]
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    footer: int = 0  # how many of the last rows are set apart by a rule
    footnotes: Sequence[str] = ()

    def __repr__(self) -> str:
        fill = partial(textwrap.fill, width=_WIDTH, subsequent_indent="  ")
        lines = [fill(notice, break_on_hyphens=False) + "\n" for notice in self.notices]
        table = _aligned([self.header, *self.rows], left=(0,))
        rule = "-" * max(map(len, table))
        facts, footnotes = _aligned(self._fact_rows(), left=(0, 1, 2, 3)), map(fill, self.footnotes)
        return "\n".join([*lines, self.title, *facts, *self._ruled(table, rule), *footnotes])

    def _ruled(self, table: list[str], rule: str) -> list[str]:
        end = len(table) - self.footer
        footer = [*table[end:], rule] if self.footer else []
        return [rule, table[0], rule, *table[1:end], rule, *footer]

    def to_latex(self) -> str:
        """The table as a ``tabular`` that needs no package, and then the notices."""
        rows = ([cell.translate(_LATEX) for cell in row] for row in [self.header, *self.rows])
        table = self._ruled([" & ".join(row) + r" \\" for row in rows], r"\hline")
        opening = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}"
        notices = ["\n" + notice.translate(_LATEX) for notice in (*self.notices, *self.footnotes)]
        return "\n".join([opening, *table, r"\end{tabular}", *notices])

    def __contains__(self, text: str) -> bool:
        return text in repr(self)

    def _fact_rows(self) -> list[list[str]]:
        half = (len(self.facts) + 1) // 2
        second = [*self.facts[half:], ("", "")]
        return [[*a, *b] for a, b in zip(self.facts[:half], second, strict=False)]

    def _repr_html_(self) -> str:
        # No colours but a border, so that light and dark themes both read well.
        box = "border-left:4px solid #d9822b;padding:2px 10px;margin:6px 0;max-width:52em"
        prose = (re.sub(r"`([^`]+)`", r"<code>\1</code>", _html(notice)) for notice in self.notices)
        notices = "".join(f'<div style="{box}">{text}</div>' for text in prose)
        facts = "".join(_html_row(row, ["th", "td"], _LEFT) for row in self._fact_rows())
        footnotes = "".join(f"<p>{_html(note)}</p>" for note in self.footnotes)
        body = "".join(_html_row(row, ["td"]) for row in self.rows)
        return (
            f"<div>{notices}<p><b>{_html(self.title)}</b></p><table>{facts}</table>"
            f"<table><thead>{_html_row(self.header, ['th'])}</thead>"
            f"<tbody>{body}</tbody></table>{footnotes}</div>"
        )


class Shown:
    """A result that prints as its summary."""

    def summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def _html(text: str) -> str:
    # Notebooks read a pair of dollar signs as mathematics unless they are in separate elements.
    return escape(text).replace("$", "<span>$</span>")


def _html_row(cells: Sequence[str], tags: Sequence[str], side: str = _RIGHT) -> str:
    """The cells take the `tags` in turn, and all but the first are aligned to `side`."""
    styled = zip(cells, cycle(tags), [_LEFT] + [side] * len(cells))
    return f"<tr>{''.join(f'<{tag} {s}>{_html(cell)}</{tag}>' for cell, tag, s in styled)}</tr>"


def _aligned(rows: Sequence[Sequence[str]], left: tuple[int, ...]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if i in left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def number(value: float, style: str = ".7g") -> str:
    return "." if np.isnan(value) else format(value, style)


def shown_rows(count: int, row: Callable[[int], list[str]]) -> list[list[str]]:
    """The `row` at each position. A long table is cut short by one that stands for the others."""
    if count <= _MOST_ROWS:
        return [row(i) for i in range(count)]
    rows = [row(i) for i in range(_MOST_ROWS // 4)]
    return [*rows, [f"({count - len(rows):,} more)"] + [""] * (len(rows[0]) - 1)]


def wald_columns(
    values: np.ndarray, errors: np.ndarray, limits: np.ndarray, can_be_zero: np.ndarray | bool
) -> dict[str, np.ndarray]:
    """The columns of a coefficient table. There is no z test against the end of a range."""
    z = values / np.where((errors > 0) & can_be_zero, errors, np.nan)
    p = np.vectorize(math.erfc, [float])(np.abs(z) / math.sqrt(2))
    lower, upper = limits.T
    return {"estimate": values, "se": errors, "z": z, "pvalue": p, "lower": lower, "upper": upper}


def header(level: float) -> list[str]:
    return ["", "Estimate", "Std. error", "z", "P>|z|", f"[{100 * level:g}% conf.", "interval]"]


def figures(row: np.ndarray) -> list[str]:
    """One row of the `wald_columns` as text."""
    return list(map(number, row, (".7g", ".7g", ".2f", ".3f", ".7g", ".7g")))
