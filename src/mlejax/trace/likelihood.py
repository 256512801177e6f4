"""Everything that one trace tells about a likelihood."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlejax.errors import InputError
from mlejax.trace.capture import Capture
from mlejax.trace.indices import strict, with_own_row_lookups
from mlejax.trace.program import CUSTOM_RULES, Op, Program, bodies, flatten, is_library
from mlejax.trace.rows import NoProof, RowForm, prove_rows
from mlejax.trace.substitutes import with_substitutes
from mlejax.trace.terms import Terms, find_terms

_SWITCHES = frozenset(
    """abs argmax argmin ceil clamp cummax cummin floor ge gt le lt max min reduce_max reduce_min
    rem round sign sort top_k""".split()  # noqa: SIM905
)
_LAPACK = ("cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve")
_MOVING_ONLY = frozenset(
    "broadcast_in_dim concatenate gather reshape slice squeeze transpose".split()  # noqa: SIM905
)


@dataclass(frozen=True, eq=False)
class Likelihood:
    terms: Terms
    arrays: tuple[Any, ...]  # the program's inputs after the working vector
    labels: tuple[str, ...]  # of the first arrays, which are the data's leaves
    rows: RowForm | None
    obstacle: str  # why there is no row form

    @property
    def size(self) -> int:
        return self.terms.program.types[self.terms.program.inputs[0]].shape[0]

    @cached_property
    def has_own_rules(self) -> bool:
        """Whether a derivative rule of the user's, which no key can describe, is inside."""
        return any(
            op.name in CUSTOM_RULES and not is_library(op.params["call_jaxpr"])
            for _, op in self.terms.program.all_ops()
        )

    @cached_property
    def has_switches(self) -> bool:
        """Whether a kink or a step may move with the parameters."""
        program = self.terms.program
        moving = {program.inputs[0]}
        for op in program.ops:
            if op.name != "stop_gradient" and not moving.isdisjoint(op.inputs):
                if _switches(op):
                    return True
                moving.update(op.outputs)
        return False

    @cached_property
    def calls_lapack(self) -> bool:
        """XLA can deadlock when such programs run on several threads at once."""
        return any(op.name in _LAPACK for _, op in self.terms.program.all_ops())

    def strict(self) -> "Likelihood":
        """The same likelihood, in which an index that is out of range spoils the terms."""
        terms = replace(self.terms, program=strict(self.terms.program))
        return _with_rows(terms, self.arrays, self.labels)


def analyse(captured: Capture) -> Likelihood:
    _refuse_low_precision(captured.program)
    terms = find_terms(captured)
    first = 1 + len(captured.labels)
    constants = dict(zip(terms.program.inputs[first:], captured.arrays[first - 1 :], strict=True))
    program = with_substitutes(with_own_row_lookups(terms.program, constants))
    terms = replace(terms, program=program)
    return _with_rows(terms, captured.arrays, captured.labels)


def _with_rows(terms: Terms, arrays: tuple[Any, ...], labels: tuple[str, ...]) -> Likelihood:
    try:
        return Likelihood(terms, arrays, labels, prove_rows(terms), "")
    except NoProof as obstacle:
        return Likelihood(terms, arrays, labels, None, str(obstacle))


def _switches(op: Op) -> bool:
    if op.name in CUSTOM_RULES and is_library(body := op.params["call_jaxpr"]):
        # JAX gives smooth functions a rule to hide the branches inside them.
        return body.jaxpr.debug_info.func_src_info.startswith("relu")
    inner = (inner for body in bodies(op) for inner in flatten(body)[0].ops)
    return op.name in _SWITCHES or any(map(_switches, inner))


def _refuse_low_precision(program: Program) -> None:
    """Stored float32 data is fine, since it is widened; float32 arithmetic is not."""
    for owner, op in program.all_ops():
        narrow = [owner.types[slot].dtype for slot in op.outputs]
        narrow = [kind for kind in narrow if str(kind) in ("float32", "float16", "bfloat16")]
        if not narrow or op.name in _MOVING_ONLY:
            continue
        if op.name == "convert_element_type" and owner.types[op.inputs[0]].dtype == np.bool_:
            continue
        raise InputError(
            f"The function computes in {narrow[0]} at `{op.name}`{op.location()}, which is too "
            "coarse for estimates and standard errors. Remove the cast, or convert the array "
            "that it uses with .astype(float). Arrays made with jax.numpy before mlejax was "
            "imported are float32, as are the mean and log of booleans and narrow integers."
        )
