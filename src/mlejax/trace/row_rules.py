"""For each operation, how an output's row axis comes from its operands.

A rule gets an operation, the shapes of its operands, the shape of its output and the
output's row axis. If each output row depends only on the same row of the operands, it
returns their row axes (None for an operand that every row sees whole) and the parameters
that change for a single row. Otherwise, and for any operation not listed, there is no proof.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from mlejax.arrays import Shape
from mlejax.trace.program import Op

RowAxes = tuple[Sequence[int | None], dict[str, Shape]] | None
Rule = Callable[[Op, list[Shape], Shape, int], RowAxes]

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp complex conj convert_element_type copy copy_p cos cosh digamma div eq erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le lgamma log
    log1p log2 logistic lt max min mul ne neg nextafter not or polygamma pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor zeta
    acospi asinpi atan2pi atanpi bitcast_convert_type cospi fmuladd le_to lt_to one_minus_square
    polynomial sinpi tanpi""".split()  # noqa: SIM905
)
RESHAPING = ("broadcast_in_dim", "reshape", "squeeze")
RECASTING = (*RESHAPING, "convert_element_type")  # the same values in another shape or type
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or")
_CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")


def one_row(shape: Sequence[int], axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _without(count: int, removed: Sequence[int]) -> list[int]:
    return [axis for axis in range(count) if axis not in removed]


def _elementwise(op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    if any(len(shape) not in (0, len(out)) for shape in shapes):
        return None
    return [axis if shape and shape[axis] == out[axis] else None for shape in shapes], {}


def _broadcast(op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    placed = tuple(op.params["broadcast_dimensions"])
    source = placed.index(axis) if axis in placed else None
    if source is not None and shapes[0][source] != out[axis]:
        source = None
    return [source], {"shape": one_row(out, axis)}


def _iota(op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    return None if op.params["dimension"] == axis else ([], {"shape": one_row(out, axis)})


def _reshape(op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    for source, size in enumerate(shapes[0] if op.params["dimensions"] is None else ()):
        if size == out[axis] and math.prod(shapes[0][:source]) == math.prod(out[:axis]):
            return [source], {"new_sizes": one_row(out, axis)}
    return None


def _dropping(parameter: str, op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    return [_without(len(shapes[0]), np.ravel(op.params[parameter]).tolist())[axis]], {}


def _along(parameter: str, op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    return None if axis in np.ravel(op.params[parameter]) else ([axis] * len(shapes), {})


def _stack(op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    new = op.params["axis"]
    return None if axis == new else ([axis - (axis > new)] * len(shapes), {})


def _transpose(op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    return [op.params["permutation"][axis]], {}


def _slice(op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    if shapes[0][axis] != out[axis]:
        return None
    return [axis], {"limit_indices": one_row(op.params["limit_indices"], axis)}


def _dynamic_slice(op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    if shapes[0][axis] != out[axis]:
        return None
    return [axis] + [None] * (len(shapes) - 1), {"slice_sizes": one_row(out, axis)}


def _pad(op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    return None if any(op.params["padding_config"][axis]) else ([axis, None], {})


def _dot(op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    summed, batched = op.params["dimension_numbers"]
    left, right = (_without(len(shapes[i]), [*summed[i], *batched[i]]) for i in (0, 1))
    sources: list[tuple[int | None, int | None]] = list(zip(*batched, strict=True))
    sources += [(own, None) for own in left] + [(None, own) for own in right]
    return sources[axis], {}


def _triangular_solve(op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    if axis < len(out) - 2:
        return [axis, axis], {}
    return ([None, axis], {}) if axis == len(out) - 2 + op.params["left_side"] else None


def _cholesky(op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    return ([axis], {}) if axis < len(out) - 2 else None


def _gather(op: Op, shapes: list[Shape], out: Shape, axis: int) -> RowAxes:
    numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))  # noqa: B905
    if axis not in numbers.offset_dims:  # rows come from the indices
        source = _without(len(out), numbers.offset_dims).index(axis)
        return [paired.get(source), source], {}
    sliced = _without(len(sizes), [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    source = sliced[numbers.offset_dims.index(axis)]
    if sizes[source] != shapes[0][source] or source in numbers.start_index_map:
        return None
    return [source, None], {"slice_sizes": one_row(sizes, source)}


RULES: dict[str, Rule] = {
    **dict.fromkeys((*ELEMENTWISE, "elementwise"), _elementwise),
    **dict.fromkeys((*_REDUCTIONS, "argmax", "argmin"), partial(_dropping, "axes")),
    **dict.fromkeys((*_CUMULATIVE, "split"), partial(_along, "axis")),
    **dict.fromkeys(("concatenate", "sort"), partial(_along, "dimension")),
    "broadcast_in_dim": _broadcast,
    "cholesky": _cholesky,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "own_row_lookup": lambda *_: ([0, 0], {}),
    "pad": _pad,
    "reshape": _reshape,
    "rev": partial(_along, "dimensions"),
    "slice": _slice,
    "squeeze": partial(_dropping, "dimensions"),
    "stack": _stack,
    "transpose": _transpose,
    "triangular_solve": _triangular_solve,
    "unstack": partial(_dropping, "axis"),
}
