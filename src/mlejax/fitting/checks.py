"""Refusing, before any solving, what would otherwise give a wrong answer."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from mlejax.data import Dataset
from mlejax.errors import InputError, row_listing
from mlejax.fitting.options import Options
from mlejax.objective.interface import Objective, rows_where
from mlejax.objective.whole import WholeObjective
from mlejax.trace.indices import Index, index_range, indices
from mlejax.trace.likelihood import Likelihood
from mlejax.workflow.results import Locate, original_rows

MOST_DENSE_PARAMETERS = 10_000
_DENSE_COPIES = 14  # of the Hessian that solving and certifying hold at once
_TEST_ROWS = 512
NOWHERE_FINITE = (
    "The log-likelihood is not finite at the start, or at any other point that was tried."
)


def refuse_dense_hessian(size: int) -> None:
    needed = _DENSE_COPIES * 8 * size**2
    has_sysconf = hasattr(os, "sysconf")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if has_sysconf else np.inf
    if size > MOST_DENSE_PARAMETERS or needed > memory:
        raise InputError(
            f"A dense Hessian for {size:,} parameters would need about {needed / 1e9:,.0f} GB of "
            f"memory; the limit is {MOST_DENSE_PARAMETERS:,} parameters, or fewer if memory is "
            'short. Pass solver="lbfgs", cov=None to get estimates without standard errors.'
        )


def uses_of_rows(options: Options) -> list[str]:
    """The options that need one term for each row."""
    uses = [
        name
        for name in ("freq_weights", "sampling_weights", "batch_size")
        if getattr(options, name) is not None
    ]
    uses += ['solver="bhhh"'] * (options.solver == "bhhh")
    return uses + [f"cov={options.cov!r}"] * (options.cov not in ("observed", None))


def require_rows(likelihood: Likelihood, use: str) -> None:
    if not likelihood.terms.samples or likelihood.terms.has_scalars:
        raise InputError(
            f"{use} needs the log-likelihood as one term for each row, but part of it is a scalar "
            "that belongs to no row. Return the terms without summing them, and leave out or "
            "spread over the rows any yield or constraint term."
        )


def require_weights_fit(likelihood: Likelihood, weights: np.ndarray, kind: str | None) -> None:
    rows = [shape[0] for shape in likelihood.terms.shapes]
    if rows != [len(weights)]:
        found = " and ".join(f"{count:,}" for count in rows)
        raise InputError(
            f"There are {len(weights):,} {kind} weights, but the function returns terms for "
            f"{found} rows. Give one weight for each row of a single sample."
        )


def require_independent_rows(
    likelihood: Likelihood,
    dataset: Dataset,
    retrace: Callable[[Dataset], Likelihood],
    x: np.ndarray,
    use: str,
) -> None:
    """Where the trace gave no proof, test whether terms stay the same among other rows."""
    if likelihood.rows is not None:
        return
    refusal = InputError(
        f"{use} needs rows that are independent, but here {likelihood.obstacle}, so leaving out or "
        "repeating a row would change the terms of others. Prepare the rows yourself, or compute "
        "what mixes them (lags, means) beforehand and pass it as data."
    )
    shapes = likelihood.terms.shapes
    if len(shapes) != 1 or shapes[0][0] != row_count(dataset):
        raise refusal
    count, rng = row_count(dataset), np.random.default_rng(0)
    first = np.arange(min(count, _TEST_ROWS))
    # Two halves, so that whichever row decides a maximum is absent from one of them.
    order, half = rng.permutation(first), (len(first) + 1) // 2
    parts = order[:half], order[-half:]
    x = x + 0.01 * rng.random(len(x)) * (x == 0)  # a zero coefficient would hide a lag

    def terms(rows: np.ndarray) -> np.ndarray:
        part = retrace(_some_rows(dataset, rows))
        return next(WholeObjective(part, None, jax.local_devices()[0]).term_blocks(x))

    try:
        before, after = terms(first)[np.concatenate(parts)], np.concatenate([*map(terms, parts)])
    except (InputError, IndexError):
        raise refusal from None
    if before.shape != after.shape or not np.allclose(before, after, rtol=1e-9, atol=1e-12):
        raise refusal


def require_same_function(fitted: Likelihood, retrace: Callable[[], Likelihood]) -> None:
    """Refuse to trace a function again for an old fit, if it is no longer the one `fitted`."""
    # Some traces, such as those with a callback, never equal each other, and so show nothing.
    if not (now := retrace()).computes_as(fitted) and now.computes_as(retrace()):
        raise InputError(
            "The model's function no longer computes what was fitted: a global, a closure or a "
            "helper that it reads has changed. Restore that, or call `fit` for the changed model."
        )


def row_count(dataset: Dataset) -> int:
    leaves = jax.tree.leaves(dataset.unshared)
    return max((leaf.shape[0] for leaf in leaves if leaf.shape), default=0)


def _some_rows(dataset: Dataset, rows: np.ndarray) -> Dataset:
    count = row_count(dataset)

    def some(leaf: Any) -> Any:
        return leaf[rows] if leaf.shape[:1] == (count,) else leaf

    return replace(dataset, arguments=dataset.arguments | jax.tree.map(some, dataset.unshared))


def why_not_splittable(
    likelihood: Likelihood, dataset: Dataset, retrace: Callable[[Dataset], Likelihood]
) -> str:
    """Why the row form of one part of the data might not hold for the rest; empty if it does."""
    if (form := likelihood.rows) is None:
        return likelihood.obstacle
    if any(i >= len(likelihood.labels) for i, _ in form.columns):
        return "the function captures an array that has rows"
    try:
        other = retrace(_some_rows(dataset, np.zeros(3 if form.count != 3 else 5, int))).rows
    except InputError:
        other = None
    if other is None or (other.before_rows.key[1:], other.row.key) != (
        form.before_rows.key[1:],
        form.row.key,
    ):
        return "the function depends on the number of rows"
    return ""


def doubtful_indices(likelihood: Likelihood) -> list[tuple[Index, tuple[float, float] | None]]:
    """The indices that are not known to be in range, each with its range if that is known."""
    program = likelihood.terms.program
    values = {**program.literals, **dict(zip(program.inputs[1:], likelihood.arrays, strict=True))}
    ranges = ((index, index_range(index, values)) for index in indices(program))
    return [
        (index, span) for index, span in ranges if not span or span[0] < 0 or span[1] >= index.size
    ]


def refuse_bad_indices(
    likelihood: Likelihood,
    objective: Objective,
    make_strict: Callable[[], Objective],
    x: np.ndarray,
    kept: np.ndarray | None,
) -> None:
    """An index out of range is refused unless `where` discards what it looks up."""
    if not (doubtful := doubtful_indices(likelihood)):
        return
    strict, first = make_strict(), np.zeros(1, int)
    terms = objective.term_blocks(x), strict.term_blocks(x)
    rows = rows_where(_differ, *terms)
    if not rows.size:
        if not likelihood.terms.has_scalars:
            return
        values = [o.evaluate(x[None], first, "gradient").value[0] for o in (objective, strict)]
        if not _differ(*values):
            return
    raise InputError(index_message(likelihood, doubtful, original_rows(rows, kept)))


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return ~np.isclose(a, b, rtol=1e-9, equal_nan=True)


def index_message(likelihood: Likelihood, doubtful: list, rows: np.ndarray) -> str:
    index, span = min(doubtful, key=lambda found: found[1] is None)
    labels = dict(zip(likelihood.terms.program.inputs[1:], likelihood.labels, strict=False))
    source = f" from {labels[index.slot]!r}" if index.slot in labels else ""
    runs = f"runs from {span[0]:.0f} to {span[1]:.0f}" if span else "goes beyond that"
    return (
        f"An index is out of range{index.op.location()}: the array has {index.size} entries, 0 to "
        f"{index.size - 1}, but the index{source} {runs}"
        f"{f' ({row_listing(rows)})' if len(rows) else ''}. JAX would silently use another entry. "
        "Count codes from 0, or make the array longer."
    )


def start_refusal(objective: Objective, x: np.ndarray, locate: Locate) -> InputError:
    """Why no point was found at which the log-likelihood and its derivatives are finite."""
    bad = rows_where(lambda terms: ~np.isfinite(terms), objective.term_blocks(x))
    if np.isfinite(objective.evaluate(x[None], np.zeros(1, int), "gradient").value[0]):
        return InputError(
            "The log-likelihood is finite at the start, but its derivatives are not, there or "
            "nearby. Look for a square root, power, norm or log that is evaluated at exactly 0, "
            "and keep its argument away from 0 with jnp.where before calling it."
        )
    where = ""
    if bad.size:
        where = (
            f" {bad.size:,} of {objective.rows:,} observations give -inf or NaN "
            f"({row_listing(locate(bad))}). They may lie outside the model's support."
        )
    return InputError(
        f"{NOWHERE_FINITE}{where} "
        "Check the data and the declared bounds, or pass a different `start`."
    )
