"""Finding the observations' terms in what the function returns, even inside a total."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.errors import InputError
from mlejax.trace.capture import Capture
from mlejax.trace.mistakes import crossed_rows
from mlejax.trace.program import Builder, Op, Program, Type

_ARITHMETIC: dict[str, Callable[..., jax.Array]] = {
    "add": jnp.add,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "neg": jnp.negative,
}


@dataclass(frozen=True, eq=False)
class Terms:
    """The likelihood as the sum of everything in `program`'s outputs."""

    program: Program  # outputs: one array for each sample, rows first, then the scalars
    samples: int
    count: float  # of observations; NaN where a total hides them

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [self.program.shape(slot) for slot in self.program.outputs[: self.samples]]

    @property
    def has_scalars(self) -> bool:
        return len(self.program.outputs) > self.samples


class _Piece(NamedTuple):
    """A part of a total: the sum of `slot`, put through `factors`."""

    slot: int
    factors: tuple[tuple[str, int | None], ...]  # ("mul", slot), ("div", slot) or ("neg", None)


def find_terms(captured: Capture) -> Terms:
    """Split the results into samples and scalars, refusing a mean or a stray broadcast."""
    program, builder = captured.program, Builder.extending(captured.program)
    observed, data_shapes = captured.observed, {array.shape for array in captured.arrays}
    from_rows = program.downstream(observed)
    row_counts = {program.shape(slot)[0] for slot in observed}
    rows = crossed_rows(program, observed)
    if rows and (rows, rows) not in data_shapes:
        raise _stray_shape(captured, (rows, rows))
    samples, scalars, count = [], [], 0.0
    for output in program.outputs:
        if program.shape(output) == (1,) and 1 not in row_counts:  # as from keepdims
            for piece in _pieces(program, builder, _Piece(output, ()), from_rows, row_counts):
                if math.prod(shape := builder.types[piece.slot].shape) > 1:
                    _refuse_faulty_total(captured, piece, shape)
                    count = math.nan
        if shape := program.shape(output):
            if len(shape) > 1 and shape not in data_shapes:
                raise _stray_shape(captured, shape)
            samples.append(output)
            count += math.prod(shape)
            continue
        if output not in from_rows:
            scalars.append(output)
            continue
        by_length: dict[int, list[int]] = {}
        for piece in _pieces(program, builder, _Piece(output, ()), from_rows, row_counts):
            shape = builder.types[piece.slot].shape
            _refuse_faulty_total(captured, piece, shape)
            slot = _scaled(builder, piece)
            if shape:
                by_length.setdefault(shape[0], []).append(slot)
            else:
                scalars.append(slot)
                count = math.nan
        for slots in by_length.values():
            samples.append(_joined(builder, slots, data_shapes))
            count += math.prod(builder.types[samples[-1]].shape)
            if not _share_data(builder.program(program.inputs, slots), observed):
                count = math.nan  # the same rows, or two samples of equal size?
    whole = builder.program(program.inputs, [*samples, *scalars])
    return Terms(whole, len(samples), count or math.nan)


def _pieces(
    program: Program, builder: Builder, piece: _Piece, from_rows: set[int], row_counts: set[int]
) -> Iterator[_Piece]:
    """Take a total apart for as long as it is linear in sums over rows."""
    op = program.producers.get(piece.slot)
    own = program.shape(piece.slot)
    is_scalar = not own or (own == (1,) and 1 not in row_counts)
    if op is None or piece.slot not in from_rows or not is_scalar:
        yield piece
        return

    def inside(slot: int, *factors: tuple[str, int | None]) -> Iterator[_Piece]:
        inner = _Piece(slot, (*factors, *piece.factors))
        return _pieces(program, builder, inner, from_rows, row_counts)

    first, last = op.inputs[0], op.inputs[-1]
    shape = program.shape(first)
    has_rows = bool(shape) and shape[0] in row_counts
    if op.name in ("add", "sub"):
        yield from inside(first)
        yield from inside(last, *([("neg", None)] if op.name == "sub" else []))
    elif op.name == "broadcast_in_dim":
        yield from inside(first)
    elif op.name == "neg":
        yield from inside(first, ("neg", None))
    elif op.name in ("mul", "div") and last not in from_rows:
        yield from inside(first, (op.name, last))
    elif op.name == "mul" and first not in from_rows:
        yield from inside(last, ("mul", first))
    elif op.name == "reduce_sum" and has_rows:
        yield _Piece(first, piece.factors)
    elif op.name == "dot_general" and has_rows and len(shape) == 1:
        yield _Piece(_arithmetic(builder, "mul", first, last), piece.factors)
    else:
        yield piece


def _arithmetic(builder: Builder, name: str, *operands: int) -> int:
    result = Type(builder.types[operands[0]].shape, np.dtype(np.float64))
    return builder.add(Op(name, _ARITHMETIC[name], {}, operands, ()), [result])[0]


def _scaled(builder: Builder, piece: _Piece) -> int:
    slot = piece.slot
    for name, factor in piece.factors:
        slot = _arithmetic(builder, name, slot, *([] if factor is None else [factor]))
    return slot


def _joined(builder: Builder, slots: list[int], data_shapes: set[tuple[int, ...]]) -> int:
    """One array of terms from several that have the same rows."""
    shapes = {builder.types[slot].shape for slot in slots}
    keep_axes = len(shapes) == 1 and shapes <= data_shapes

    def by_row(slot: int) -> int:
        shape, dtype = builder.types[slot]
        if len(shape) == 1 or keep_axes:
            return slot
        axes = {"axes": tuple(range(1, len(shape)))}
        row_sums = Op("reduce_sum", lambda x, axes: x.sum(axes), axes, (slot,), ())
        return builder.add(row_sums, [Type(shape[:1], dtype)])[0]

    return reduce(partial(_arithmetic, builder, "add"), map(by_row, slots))


def _share_data(parts: Program, observed: list[int]) -> bool:
    """Whether the outputs of `parts` are all tied together by the arrays that they read."""
    sources = [parts.upstream([slot]).intersection(observed) for slot in parts.outputs]
    tied = set(sources[0])
    for _ in sources:
        tied.update(*(other for other in sources if other & tied))
    return all(other & tied for other in sources)


def _refuse_faulty_total(captured: Capture, piece: _Piece, shape: tuple[int, ...]) -> None:
    count, is_square = math.prod(shape), len(shape) == 2 and shape[0] == shape[1] > 1
    is_stray = is_square and all(array.shape != shape for array in captured.arrays)
    if is_stray and _columns(captured, shape[0]):
        raise _stray_shape(captured, shape)
    if _is_mean(captured, piece, count):
        raise mean_refusal(count)


def mean_refusal(count: int) -> InputError:
    return InputError(
        f"The function returns the mean of the terms: one number where {count} terms were "
        "expected, or each divided by a count. That would make every standard error "
        f"sqrt({count}) = {count**0.5:.3g} times too large. Return the terms themselves, without "
        "that division or jnp.mean. If the mean is an integral over simulated points, pass those "
        "points with mle.shared()."
    )


def _is_mean(captured: Capture, piece: _Piece, count: int) -> bool:
    """Whether a sum of `count` terms is divided by `count`, and never multiplied back."""
    program = captured.program
    from_data = program.downstream(program.inputs[1:])
    factor, divisors, has_parameter = 1.0, [], False
    for name, slot in piece.factors:
        if slot in from_data:
            return False
        if slot is not None and slot in program.literals:
            size = abs(float(program.literals[slot]))
            factor *= size if name == "mul" or size == 0 else 1 / size
            divisors += [size] * (name == "div")
        elif slot is not None:
            has_parameter = True
    # With two rows, a factor of a half is more likely to come from a normal density.
    if not has_parameter and math.isclose(factor * count, 1.0):
        return count > 2 or (count == 2 and count in divisors)
    # A mean square inside a normal density, as in ``-mean(r**2) / (2 * s**2)``.
    is_one_sample = len({program.shape(slot)[0] for slot in captured.observed}) == 1
    first = [(name, program.literals.get(slot or -1)) for name, slot in piece.factors[:1]]
    is_divided_first = count > 4 and first == [("div", count)]
    is_plain = any(math.isclose(factor * count, share) for share in (1.0, 0.5))
    return is_one_sample and is_divided_first and is_plain


def _columns(captured: Capture, rows: int) -> list[str]:
    """The names of whatever has the shape of a single column and so may broadcast."""
    names = [*map(repr, captured.labels), *["a captured array"] * len(captured.arrays)]
    found = [n for n, a in zip(names, captured.arrays, strict=False) if a.shape == (rows, 1)]
    products = [op.outputs[0] for op in captured.program.ops if op.name == "dot_general"]
    return found + ["a matrix product" for s in products if captured.program.shape(s) == (rows, 1)]


def _stray_shape(captured: Capture, shape: tuple[int, ...]) -> InputError:
    advice = "Return one term for each observation: sum over the other axes if they belong to it."
    if shape == shape[:1] * 2:
        advice = (
            "Each row of some data meets every row of other data, as x[:, None] does beside a "
            "vector. Remove the extra axis, or mark data that has no rows with mle.shared."
        )
    if columns := _columns(captured, shape[0]):
        advice = (
            f"{' and '.join(columns)} has shape {(shape[0], 1)}, and a column broadcasts against "
            "a vector. Flatten it with .ravel()."
        )
    return InputError(f"The terms have shape {shape}, which none of the data has. {advice}")
