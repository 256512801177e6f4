"""Whether a trace that was made on some rows holds for any others, however many there are."""

from collections.abc import Callable, Collection, Hashable

from mlejax.data.records import Dataset
from mlejax.errors import InputError
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.rows import RowForm

Retrace = Callable[[Dataset], Likelihood]
_OTHER_SIZES = (1009, 1013)  # primes, which no constant in a function is likely to equal


def read_whole(likelihood: Likelihood) -> set[int]:
    """The positions of the arrays that a row form reads other than a row at a time."""
    form = likelihood.rows
    assert form is not None
    read = form.before_rows.upstream(form.before_rows.outputs)
    tables = zip(form.tables, form.before_rows.inputs[1:], strict=True)
    return {i for i, slot in tables if slot in read}


def split_obstacle(likelihood: Likelihood, split: Collection[int]) -> str:
    """Why the arrays at the positions `split` cannot be cut into pieces; empty if they can."""
    if likelihood.rows is None:
        return likelihood.obstacle
    if whole := read_whole(likelihood).intersection(split):
        return f"the function reads all of {likelihood.labels[min(whole)]!r} at once"
    for i, axis in likelihood.rows.columns:
        if i >= len(likelihood.labels):
            return "the function captures an array that has rows"
        if axis or i not in split:
            return f"the terms follow an axis of {likelihood.labels[i]!r} that is not split"
    return ""


def size_free_key(form: RowForm) -> Hashable:
    """Equal at two numbers of rows if the function does not depend on that number."""
    return form.before_rows.key[1:], form.row.key  # the former without the shapes of its inputs


def at_another_size(dataset: Dataset, retrace: Retrace) -> Likelihood | None:
    """None if the function takes only the number of rows that it has."""
    try:
        return retrace(dataset.resized(next(n for n in _OTHER_SIZES if n != dataset.rows)))
    except InputError:
        return None


def counts_rows(likelihood: Likelihood, dataset: Dataset, retrace: Retrace) -> bool:
    """Whether independent rows have terms that depend on how many there are."""
    if likelihood.rows is None or dataset.rows < 2:  # one row looks like broadcasting
        return False
    other = at_another_size(dataset, retrace)
    if other is None or other.rows is None:
        return False
    return size_free_key(other.rows) != size_free_key(likelihood.rows)


def why_not_in_pieces(likelihood: Likelihood, piece: Dataset, retrace: Retrace) -> str:
    """Why the trace of one `piece` of the data might not hold for the rest; empty if it does."""
    with_rows = piece.with_rows
    split = [i for i, label in enumerate(likelihood.labels) if label in with_rows]
    if obstacle := split_obstacle(likelihood, split):
        return obstacle
    other = at_another_size(piece, retrace)
    forms = likelihood.rows, other and other.rows
    is_same = len({form and size_free_key(form) for form in forms}) == 1
    return "" if is_same else "the function depends on the number of rows"
