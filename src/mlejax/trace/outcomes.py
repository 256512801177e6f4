"""Telling a likelihood's covariates from its outcomes, by how each first meets the parameters.

Two likelihoods can be compared only if they are densities of the same outcomes. An array counts
as one unless it is multiplied by a coefficient, looks one up, is added as an offset, or is part
of a fitted value that is subtracted from other data.
"""

from collections import defaultdict
from functools import lru_cache

from mlejax.trace.narrow import REARRANGING
from mlejax.trace.program import Op, Program

_LINEAR = REARRANGING | {"add", "sub", "neg", "reduce_sum", "select_n"}
_PRODUCTS = ("mul", "dot_general")


@lru_cache(64)
def outcomes(program: Program, labels: tuple[str, ...], effects: tuple[str, ...]) -> frozenset[str]:
    """`labels` are those of the program's first arrays. `effects` among them act as parameters."""
    given = dict(zip(program.inputs[1:], labels, strict=False))
    moving = program.downstream([program.inputs[0], *(s for s in given if given[s] in effects)])
    observed = {slot: frozenset([label]) for slot, label in given.items() if label not in effects}
    reads = defaultdict(frozenset[str], observed)
    readers: defaultdict[int, list[Op]] = defaultdict(list)
    in_terms = set(program.outputs)  # the values that enter the likelihood linearly
    for op in reversed(program.ops):
        for slot in op.inputs:
            readers[slot].append(op)
        if op.name in _LINEAR and not in_terms.isdisjoint(op.outputs):
            in_terms.update(op.inputs)
    found, predictors = set[str](), set[str]()
    for op in program.ops:
        data = frozenset().union(*(reads[slot] for slot in op.inputs if slot not in moving))
        fitted = frozenset().union(*(reads[slot] for slot in op.inputs if slot in moving))
        reads.update(dict.fromkeys(op.outputs, data | fitted))
        if not data or moving.isdisjoint(op.inputs):
            continue
        is_inside = in_terms.isdisjoint(op.outputs)
        # A time is also multiplied by a rate, but then is raised to a power or is itself a term.
        is_scaled = any(reader.name in ("pow", "log") for reader in readers[op.outputs[0]])
        has_coefficient = op.name in _PRODUCTS and not fitted and not is_scaled
        if op.name == "sub" and is_inside:
            predictors |= fitted - data
        if op.name != "gather" and not (is_inside and (has_coefficient or op.name == "add")):
            found |= data
    return frozenset(found - predictors)
