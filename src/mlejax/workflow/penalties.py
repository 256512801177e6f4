"""The option `penalty`: a function of the parameters that is added to the log-likelihood."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from mlejax.fitting.options import Options
from mlejax.infer.quantities import by_name, quantity
from mlejax.objective.jeffreys import JeffreysForm
from mlejax.objective.lanes import LaneForm
from mlejax.parameters.layout import Layout
from mlejax.parameters.specification import chosen_arguments
from mlejax.trace.likelihood import Likelihood


def penalised(function: Callable[..., Any], layout: Layout, options: Options) -> Callable[..., Any]:
    """`function` with a penalty function's total as one more result.

    The Jeffreys penalty depends on the weights, so it is added where they are known.
    """
    if not callable(options.penalty):
        return function
    penalty = _total(options.penalty, layout)

    def with_penalty(**arguments: Any) -> tuple[Any, ...]:
        found = function(**arguments)
        extra = penalty(**{name: arguments[name] for name in layout.declared})
        return (*found, extra) if isinstance(found, tuple) else (found, extra)

    return with_penalty


def _total(penalty: Callable[..., Any], layout: Layout) -> Callable[..., Any]:
    chosen_arguments(penalty, layout.declared, "The penalty")
    named = by_name(penalty, layout)
    return lambda **parameters: jnp.sum(named(**parameters))


def unpenalised(likelihood: Likelihood, options: Options) -> Likelihood:
    """A view without the penalty's scalar, for checking that rows account for the rest."""
    if not callable(options.penalty):
        return likelihood
    program = likelihood.terms.program
    program = program.section(program.inputs, program.outputs[:-1])
    return replace(likelihood, terms=replace(likelihood.terms, program=program))


def penalty_values(penalty: Callable[..., Any], layout: Layout, x: np.ndarray) -> np.ndarray:
    return quantity(_total(penalty, layout), layout, {}).linearised(x)[0][:, 0]


def free_coordinates(held: np.ndarray) -> tuple[int, ...]:
    return tuple(np.flatnonzero(~held).tolist())


def lane_form(plain: LaneForm, options: Options, held: np.ndarray) -> LaneForm:
    if options.penalty != "jeffreys":
        return plain
    own = plain.likelihood, plain.is_own, plain.is_checked, plain.rows, plain.platform
    return JeffreysForm(*own, free_coordinates(held))
