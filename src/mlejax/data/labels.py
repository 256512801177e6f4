"""Checks that text which is to become codes or dummies really is a set of labels."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from mlejax.data.column import Column, Content
from mlejax.errors import InputError

_NUMBER = re.compile(
    r"[-+\u2212(<>$€£¥\s]*[.,]?\d[\d.,'\u2019_\s]*([ed][-+]?\d+)?[-%$€£¥)*\s]*", re.IGNORECASE
)
_INTEGER = re.compile(r"-?\d+")
_STARTS_WITH_NUMBER = re.compile(r"\W*\d")
_DATE = re.compile(r"\s*(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/]\d\d?[-/]\d{2,4})([T ].*)?")
_PLACEHOLDER = re.compile(r"\s*([-.?*\u2013]+|n/?a|nan|null|none|missing|-?inf|#.*)\s*", re.I)
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
_MOST_BANDS = 12  # a categorical with no more labels may be ranges, such as "<18" and "3+"
MOST_SHOWN = 20  # labels whose codes a summary can list
_AS_LABELS = "If these are labels, index an array with them, or write C(...) in a formula."

RowNumber = Callable[[int], int]


def require_one_spelling(column: Column, row_number: RowNumber = int) -> None:
    if twins := find_twins(_texts(column)):
        first, second = (_located(column, text, row_number) for text in twins)
        raise InputError(two_spellings(column.name, first, second))


def two_spellings(name: str, first: str, second: str) -> str:
    return (
        f"Two labels of {name} differ only in Unicode form, spaces or case: {first} and {second}. "
        "Spell them alike, or, if they do differ, rename or number them."
    )


def find_twins(labels: Sequence[Hashable]) -> tuple[str, str] | None:
    """Two of the distinct `labels` that a reader would take for the same."""
    spellings: dict[str, str] = {}
    for text in labels:
        if isinstance(text, str):
            plain = text if text.isascii() else _plain_form(text)
            if (twin := spellings.setdefault(" ".join(plain.casefold().split()), text)) != text:
                return twin, text
    return None


def _plain_form(text: str) -> str:
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))


def refuse_misread(column: Column, row_number: RowNumber = int) -> None:
    """Refuse dates, and numbers that were read as text, where nothing shows them to be labels."""
    texts = _texts(column)
    is_dated = column.kind == Content.TEXT and texts and all(map(_DATE.fullmatch, texts))
    if is_dated or column.kind == Content.DATE:
        raise InputError(
            f"There are dates or durations in {column.name}, and their unit is unknown. "
            f"Convert them to numbers, such as days since a chosen date. {_AS_LABELS}"
        )
    numbers = [text for text in texts if _NUMBER.fullmatch(text)]
    marks = [text for text in texts if _PLACEHOLDER.fullmatch(text)]
    if not numbers or 2 * len(numbers) < len(texts) - len(marks):
        return
    untidy = [text for text in numbers if not _INTEGER.fullmatch(text)]
    if column.kind != Content.TEXT:
        has_ranges = len(numbers) + len(marks) < len(texts) or any(t[0] in "<>" for t in untidy)
        if not (marks or untidy) or (has_ranges and len(texts) <= _MOST_BANDS):
            return
    words = [text for text in texts if not _NUMBER.fullmatch(text)]
    unparsable = [text for text in untidy if not re.fullmatch(r"-?\d*\.\d+", text)]
    raise _read_as_text(column, (unparsable or words or untidy or numbers)[0], row_number)


def refuse_gaps_among_numbers(column: Column, row_number: RowNumber = int) -> None:
    """Even as an index, "NA" among numbers is a missing value and not one more label."""
    if column.kind == Content.TEXT and any(map(_PLACEHOLDER.fullmatch, _texts(column))):
        refuse_misread(column, row_number)


def refuse_quantities(column: Column, row_number: RowNumber = int) -> None:
    """Refuse labels whose codes the function would compute with as if they were measurements."""
    refuse_misread(column, row_number)
    texts = _texts(column)
    # Two labels are a dummy, such as "arm 1" and "arm 2", unless they start with a number.
    find = _STARTS_WITH_NUMBER.match if len(texts) <= 2 else _INTEGER.search
    numbered = [text for text in texts if find(text)]
    is_scale = column.kind == Content.ORDERED and len(column.levels) <= MOST_SHOWN
    if numbered and 2 * len(numbered) > len(texts) and not is_scale:
        raise _read_as_text(column, numbered[0], row_number)
    if len(column.levels) > MOST_SHOWN:
        raise InputError(
            f"The function computes with the codes of {column.name}, which has "
            f"{len(column.levels):,} labels, such as {column.levels[0]!r}. Convert it to numbers. "
            + _AS_LABELS
        )


def are_integers(labels: Sequence[Hashable]) -> bool:
    return all(isinstance(label, str) and _INTEGER.fullmatch(label) for label in labels)


def require_numbers(column: Column, advice: str) -> Column:
    """The numbers in `column`. Labels are refused with `advice`."""
    if not (column := column.as_numbers()).is_numeric:
        refuse_misread(column)
        raise InputError(f"Numbers are needed, but {column.name} is {column.kind}. {advice}")
    return column


def _texts(column: Column) -> list[str]:
    levels = () if column.is_numeric else column.used_levels()
    return [level for level in levels if isinstance(level, str)]


def _located(column: Column, label: str, row_number: RowNumber) -> str:
    found = column.values == column.levels.index(label)
    if column.nulls is not None:
        found &= ~column.nulls
    shown = repr(label) if label.isascii() else f"{label!r} ({label!a})"
    return f"{shown} in row {row_number(int(np.nonzero(np.atleast_1d(found))[0][0]))}"


def _read_as_text(column: Column, label: str, row_number: RowNumber) -> InputError:
    return InputError(
        f"The values of {column.name} look like numbers that were read as text, such as "
        f"{_located(column, label, row_number)}. Convert them to numbers without units, or read "
        "the file again with its decimal mark, thousands separator and missing-value marks. "
        + _AS_LABELS
    )
