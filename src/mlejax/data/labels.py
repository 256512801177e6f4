"""Checks that text about to become codes or dummies really is a set of labels."""

import re
import unicodedata
from collections.abc import Callable

import numpy as np

from mlejax.data.column import Column
from mlejax.errors import InputError

_NUMBER = re.compile(
    r"[-+\u2212(<>$€£¥\s]*[.,]?\d[\d.,'\u2019_\s]*([ed][-+]?\d+)?[-%$€£¥)*\s]*", re.IGNORECASE
)
_DATE = re.compile(r"\s*(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/]\d\d?[-/]\d{2,4})([T ].*)?")
_PLACEHOLDER = re.compile(r"\s*([-.?*\u2013]+|n/?a|nan|null|none|missing|-?inf|#.*)\s*", re.I)
_AS_LABELS = "If these are labels, make the column categorical, or write C(...) in a formula."

RowNumber = Callable[[int], int]


def require_labels(column: Column, row_number: RowNumber = int, declared: bool = False) -> None:
    """Refuse dates, numbers read as text, and two spellings of one label.

    `declared` says that the user asked for these values to be labels, whatever they look like.
    """
    if column.kind == "number":
        return

    def located(level: object) -> str:
        found = column.values == column.levels.index(level)
        if column.nulls is not None:
            found &= ~column.nulls
        return f"{level!r} in row {row_number(int(np.nonzero(np.atleast_1d(found))[0][0]))}"

    texts = [level for level in column.used_levels() if isinstance(level, str)]
    if not declared:
        dated = column.kind == "text" and texts and all(map(_DATE.fullmatch, texts))
        if dated or column.kind == "date":
            raise InputError(
                f"There are dates or durations in {column.name}, and their unit is unknown. "
                f"Convert them to numbers, such as days since a chosen date. {_AS_LABELS}"
            )
        if (offender := _misread_number(texts, column.kind == "categorical")) is not None:
            raise InputError(
                f"The values of {column.name} look like numbers that were read as text, such as "
                f"{located(offender)}. Convert them to numbers, or read the file again with its "
                f"decimal mark, thousands separator and missing-value marks. {_AS_LABELS}"
            )
    spellings: dict[str, str] = {}
    for text in texts:
        plain = " ".join(unicodedata.normalize("NFC", text).casefold().split())
        if (twin := spellings.setdefault(plain, text)) != text:
            raise InputError(
                f"Two labels of {column.name} differ only in spaces or case: {located(twin)} and "
                f"{located(text)}. Spell them alike, or, if they do differ, rename or number them."
            )


def _misread_number(texts: list[str], categorical: bool) -> str | None:
    """If at least half the labels are numbers, the one most likely to have made them text."""
    numbers = [text for text in texts if _NUMBER.fullmatch(text)]
    if not numbers:
        return None
    marks = [text for text in texts if _PLACEHOLDER.fullmatch(text)]
    untidy = [text for text in numbers if not re.fullmatch(r"-?\d+", text)]
    if 2 * len(numbers) < len(texts) - len(marks) or (categorical and not marks and not untidy):
        return None
    words = [text for text in texts if not _NUMBER.fullmatch(text)]
    unparsable = [text for text in untidy if not re.fullmatch(r"-?\d*\.\d+", text)]
    return (unparsable or words or untidy or numbers)[0]


def require_numbers(column: Column, advice: str) -> Column:
    """`column`, if it holds numbers; labels are refused with `advice`."""
    if column.kind != "number":
        require_labels(column)
        raise InputError(f"Numbers are needed, but {column.name} is {column.kind}. {advice}")
    return column
