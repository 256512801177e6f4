"""Everything that one trace tells about a likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from mlejax.arrays import Array
from mlejax.errors import InputError
from mlejax.trace.capture import Capture
from mlejax.trace.channels import with_earliest_inputs
from mlejax.trace.indices import strict, with_own_row_lookups
from mlejax.trace.jax_internals import CUSTOM_RULES, called_jaxpr, calls_user_code
from mlejax.trace.mistakes import Mean, mean_in
from mlejax.trace.narrow import with_narrow_comparisons
from mlejax.trace.program import Program
from mlejax.trace.row_rules import RESHAPING
from mlejax.trace.rows import NoProof, RowForm, prove_rows
from mlejax.trace.substitutes import with_substitutes
from mlejax.trace.switches import has_switches
from mlejax.trace.terms import Terms, find_terms

_LAPACK = ("cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve")
# JAX's public name, and how many of the first operands are shapes.
_NO_SHAPE_DERIVATIVES = {
    "igamma": ("gammainc", 1),
    "igammac": ("gammaincc", 1),
    "regularized_incomplete_beta": ("betainc", 2),
}
_MOVING_ONLY = (*RESHAPING, "concatenate", "gather", "slice", "transpose")


@dataclass(frozen=True, eq=False)
class Likelihood:
    terms: Terms
    arrays: tuple[Array, ...]  # the program's inputs after the working vector
    labels: tuple[str, ...]  # of the first arrays, which are the data's leaves
    rows: RowForm | None
    obstacle: str  # why there is no row form
    has_penalty: bool = False  # as the last of the scalars
    mean: Mean = Mean.NO

    @property
    def size(self) -> int:
        return self.terms.program.shape(self.terms.program.inputs[0])[0]

    @property
    def has_terms(self) -> bool:
        """Whether all of the likelihood, the penalty apart, is in terms that belong to rows."""
        return 0 < self.terms.samples == len(self.terms.program.outputs) - self.has_penalty

    @property
    def has_own_rules(self) -> bool:
        """Whether a derivative rule of the user's, which no key can describe, is inside."""
        return _traits(self.terms.program)[0]

    @property
    def has_switches(self) -> bool:
        """Whether a kink or a step may move with the parameters."""
        return _traits(self.terms.program)[1]

    @property
    def calls_lapack(self) -> bool:
        """XLA can deadlock when such programs run on several threads at once."""
        return _traits(self.terms.program)[2]

    def reading(self, data: Sequence[Array]) -> "Likelihood":
        """The same likelihood on other `data`, given as its leaves."""
        return replace(self, arrays=(*data, *self.arrays[len(data) :]))

    def computes_as(self, other: "Likelihood") -> bool:
        """Whether the two have the same program and captured the same values."""
        captured = (own.arrays[len(own.labels) :] for own in (self, other))
        return self.terms.program.key == other.terms.program.key and all(
            a is b or np.array_equal(a, b, equal_nan=True) for a, b in zip(*captured, strict=True)
        )

    def strict(self) -> "Likelihood":
        """The same likelihood, in which an index that is out of range spoils the terms."""
        changed = replace(self, terms=replace(self.terms, program=strict(self.terms.program)))
        return changed if self.rows is None else _with_rows(changed)

    def unpenalised(self) -> "Likelihood":
        """The same terms without the penalty, and with no row form."""
        whole = self.terms.program
        kept = whole.outputs[:-1] if self.has_penalty else whole.outputs
        terms = replace(self.terms, program=whole.section(whole.inputs, kept))
        return replace(self, terms=terms, rows=None, has_penalty=False)


@lru_cache(64)
def _traits(program: Program) -> tuple[bool, bool, bool]:
    ops = [op for _, op in program.all_ops()]
    rules = (called_jaxpr(op.params) for op in ops if op.name in CUSTOM_RULES)
    calls_lapack = any(op.name in _LAPACK for op in ops)
    return any(map(calls_user_code, rules)), has_switches(program), calls_lapack


def analyse(captured: Capture, has_penalty: bool = False) -> Likelihood:
    _refuse_low_precision(captured.program)
    _refuse_missing_derivatives(captured.program.differentiated())
    mean = mean_in(captured.program, captured.observed)
    terms = find_terms(with_narrow_comparisons(captured))
    first = 1 + len(captured.labels)
    constants = dict(zip(terms.program.inputs[first:], captured.arrays[first - 1 :], strict=True))
    terms = replace(terms, program=with_substitutes(with_own_row_lookups(terms.program, constants)))
    general = Likelihood(terms, captured.arrays, captured.labels, None, "", has_penalty, mean)
    return _with_rows(general)


def _with_rows(likelihood: Likelihood) -> Likelihood:
    try:
        return replace(likelihood, rows=with_earliest_inputs(prove_rows(likelihood.terms)))
    except NoProof as obstacle:
        return replace(likelihood, rows=None, obstacle=str(obstacle))


def _refuse_missing_derivatives(program: Program) -> None:
    for op in program.ops:
        name, shapes = _NO_SHAPE_DERIVATIVES.get(op.name, ("", 0))
        if not program.moving.isdisjoint(op.inputs[:shapes]):
            raise InputError(
                f"JAX cannot differentiate its `{name}`{op.location()} twice in a shape "
                f"parameter. Use mlejax.stats.{name}, or the distribution from mlejax.stats, "
                "which take the same arguments."
            )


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
