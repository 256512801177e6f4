"""Whether a trace made on some of the rows holds for any others, however many there are."""

from collections.abc import Callable, Collection

from mlejax.data import Dataset
from mlejax.fitting import checks
from mlejax.trace.capture import data_leaves
from mlejax.trace.likelihood import Likelihood


def read_whole(likelihood: Likelihood) -> set[int]:
    """The positions of the arrays that a row form reads other than a row at a time."""
    form = likelihood.rows
    assert form is not None
    read = form.before_rows.upstream(form.before_rows.outputs)
    return {
        i for i, slot in zip(form.tables, form.before_rows.inputs[1:], strict=True) if slot in read
    }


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


def why_not_in_pieces(
    likelihood: Likelihood, piece: Dataset, retrace: Callable[[Dataset], Likelihood]
) -> str:
    """Why the trace of one `piece` of the data might not hold for the rest; empty if it does."""
    own = {name: tree for name, tree in piece.arguments.items() if name not in piece.shared}
    rows = (checks.row_count(piece),)
    with_rows = {id(leaf) for leaf in data_leaves(own) if leaf.shape[:1] == rows}
    split = [i for i, leaf in enumerate(data_leaves(piece.arguments)) if id(leaf) in with_rows]
    return split_obstacle(likelihood, split) or checks.why_not_splittable(
        likelihood, piece, retrace
    )
