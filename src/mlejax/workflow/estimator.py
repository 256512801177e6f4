"""The estimates as a pure JAX function of the data."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.data import Dataset, Request, Shared, bind
from mlejax.declare.layout import Layout, lay_out
from mlejax.declare.starts import redeclare, settings, starting_point
from mlejax.errors import InputError, listing
from mlejax.evaluate.lanes import LaneForm, Lanes
from mlejax.solve.batch import rules_for
from mlejax.solve.lockstep import Status, estimates, lockstep
from mlejax.trace.capture import capture
from mlejax.trace.likelihood import analyse
from mlejax.workflow import checks
from mlejax.workflow.buckets import with_mask
from mlejax.workflow.options import Options, split_keywords
from mlejax.workflow.prepare import supplies_mask
from mlejax.workflow.specification import Specification, chosen_arguments

_OPTIONS = ("start", "fix", "freq_weights", "sampling_weights", "missing", "max_iter", "tol")
_ITERATIONS = 300


def estimate(spec: Specification, data: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    options, request = split_keywords(spec, keywords)
    if others := sorted(keywords.keys() - request.keywords.keys() - set(_OPTIONS)):
        raise InputError(
            f"`estimate` takes the options {listing(_OPTIONS)}, not {others[0]!r}. Use `fit`."
        )
    dataset = _bound(data, request)
    if supplies_mask(spec, dataset.arguments):
        dataset = with_mask(dataset, partial(np.ones, dtype=bool))
    layout, x, held = _start(spec, dataset, options)
    likelihood = analyse(capture(spec.function, layout, dataset.arguments, dataset.shared))
    if dataset.weights is not None:
        checks.require_rows(likelihood, "Weights")
        checks.require_weights_fit(likelihood, dataset.weights, dataset.weight_kind)
    likelihood = likelihood.strict() if checks.doubtful_indices(likelihood) else likelihood
    # Captured arrays may be traced too, so all are passed in. The program keeps none of them.
    arrays = tuple(map(jnp.asarray, likelihood.arrays))
    likelihood = replace(likelihood, arrays=(), rows=None)
    form = LaneForm(likelihood, (False,) * len(arrays), False, 1, jax.default_backend())
    rules = rules_for(*layout.box, held, options.tol, options.max_iter or _ITERATIONS, 0)

    def gradient(x: jax.Array, arrays: Any, weights: Any) -> jax.Array:
        lane = Lanes(arrays, weights, None)
        return (
            jax.jacfwd(lambda x: form.parts(x, lane).total())(x)
            if _has_loops(likelihood)
            else jax.grad(lambda x: form.parts(x, lane).total())(x)
        )

    def solved(
        start: jax.Array, arrays: Any, weights: Any
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        lanes = Lanes(arrays, None if weights is None else weights[None], None)
        state = lockstep(form.derivatives(lanes, 1, True), start[:, None], rules)
        blank = jnp.where(state.status[0] == Status.CERTIFIED, 0.0, jnp.nan)
        return estimates(state)[:, 0] + blank, state.information[..., 0], blank

    maximum = jax.custom_jvp(lambda *arguments: solved(*arguments)[0])

    @maximum.defjvp
    def implicit(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        """The gradient stays zero as the data moves, which says how the maximum must move."""
        x = maximum(*primals)
        moved = jnp.where(held, tangents[0], 0.0)
        _, pull = jax.jvp(gradient, (x, *primals[1:]), (moved, *tangents[1:]))
        differentiate = jax.jacfwd if _has_loops(likelihood) else jax.jacrev
        hessian = differentiate(gradient)(x, *primals[1:])
        hessian = jnp.where(held | held[:, None], -np.eye(len(held)), hessian)
        return x, moved - jnp.linalg.solve(hessian, jnp.where(held, 0.0, pull))

    return layout.arguments(maximum(x, arrays, dataset.weights))


def _has_loops(likelihood: Any) -> bool:
    return any(op.name == "while" for _, op in likelihood.terms.program.all_ops())


def _is_traced(tree: Any) -> bool:
    leaves = jax.tree.leaves(tree.value if isinstance(tree, Shared) else tree)
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def _bound(data: Any, request: Request) -> Dataset:
    """Traced values pass straight through. The rest is bound as `fit` would bind it."""
    table = data if isinstance(data, Mapping) else {}
    given = {name: request.keywords.get(name, name) for name in request.arguments}
    given = {
        name: table.get(value, value) if isinstance(value, str) else value
        for name, value in given.items()
    }
    traced = {
        name: getattr(value, "value", value) if isinstance(value, Shared) else value
        for name, value in given.items()
        if _is_traced(value)
    }
    if _is_traced(data) and not traced and len(request.arguments) == 1:
        traced = dict.fromkeys(request.arguments, data)
    weights = request.sampling_weights if request.freq_weights is None else request.freq_weights
    weights = table.get(weights, weights) if isinstance(weights, str) else weights
    if traced and request.missing == "drop":
        raise InputError('missing="drop" changes the number of rows, which a traced array cannot.')
    rest = replace(
        request,
        arguments={
            name: needed for name, needed in request.arguments.items() if name not in traced
        },
        keywords={name: value for name, value in request.keywords.items() if name not in traced},
        **({"freq_weights": None, "sampling_weights": None} if _is_traced(weights) else {}),
    )
    plain = {name: value for name, value in table.items() if not _is_traced(value)}
    dataset = bind((plain or None) if _is_traced(data) else data, rest)
    arguments = {**dataset.arguments, **jax.tree.map(jnp.asarray, traced)}
    return replace(
        dataset,
        arguments=arguments,
        weights=weights * 1.0 if _is_traced(weights) else dataset.weights,
    )


def _start(
    spec: Specification, dataset: Dataset, options: Options
) -> tuple[Layout, jax.Array, np.ndarray]:
    """The layout, the start and the held coordinates. Starts and fixed values may be traced."""

    def call(label: str, function: Any) -> Any:
        names = chosen_arguments(function, dataset.arguments, f"The start function of {label!r}")
        return function(**{name: dataset.arguments[name] for name in names})

    declared, start = redeclare(
        spec.declared, settings("start", getattr(options.start, "params", options.start), call)
    )
    layout, fix = (
        lay_out(declared, dataset.arguments, dataset.columns),
        settings("fix", options.fix, call),
    )
    traced = {label: value for label, value in (start | fix).items() if _is_traced(value)}
    if traced and not (layout.is_plain and traced.keys() <= layout.leaves.keys()):
        raise InputError(
            "A traced start or fixed value must be a whole real, positive or bounded parameter."
        )
    stand_ins = {label: layout.leaves[label].start for label in traced}
    known = starting_point(
        layout, *({k: stand_ins.get(k, v) for k, v in given.items()} for given in (start, fix))
    )
    x = jnp.asarray(known.x[0])
    for label, value in traced.items():
        x = x.at[layout.leaves[label].coordinates].set(jnp.ravel(value))
    return layout, x, known.held
