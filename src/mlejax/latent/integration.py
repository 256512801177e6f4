"""Turning a function with random effects, ``reml=`` or ``unit=`` into an ordinary likelihood.

With one grouping its terms are the groups. Otherwise it is a single total.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.arrays import PyTree
from mlejax.compile.quantities import computed
from mlejax.compile.tracing import Tracer, with_penalty
from mlejax.data.grouping import Grouping
from mlejax.data.records import Dataset, WeightKind
from mlejax.errors import InputError
from mlejax.latent.conditional import Conditional, Observations, rows_of, units_of
from mlejax.latent.marginal import Factor, Marginal, factors_of
from mlejax.objective.choose import Path
from mlejax.parameters.specification import Specification
from mlejax.parameters.trees import by_label
from mlejax.trace.capture import capture
from mlejax.trace.likelihood import Likelihood
from mlejax.trace.terms import Terms

UNIT = "unit="  # among the names of the groupings; no random effect can be called this


@dataclass(frozen=True, eq=False)
class Integration:
    tracer: Tracer  # has the layout and the penalty of the result
    conditional: Conditional
    observations: Observations
    groupings: Mapping[str, Grouping]  # of the rows: by random effect, and for `UNIT`
    factors: list[Factor]
    coefficients: np.ndarray  # the positions of the natural values that REML integrates out
    terms: Grouping | None  # the rows, by the term that they are in; None for a total
    weights: np.ndarray | None  # of those terms
    repeats: np.ndarray | None  # of the observations, inside the integral
    rules: tuple[int, ...] = ()  # the quadrature points in use, then the finer rules to try

    @property
    def units(self) -> Grouping | None:
        return self.groupings.get(UNIT)

    @property
    def path(self) -> Path:
        if not self.factors:
            return Path("restricted" if self.terms is None else "units")
        return Path("laplace" if self.rules[0] == 1 else "quadrature")

    def marginal(self, dataset: Dataset, is_strict: bool = False) -> Marginal:
        evaluate, count = self.observations.reading(dataset, is_strict), self.observations.count
        return Marginal(evaluate, count, self.factors, self.coefficients, self.repeats)

    def likelihood(self, dataset: Dataset) -> Likelihood:
        """A program of the parameters and the data. The groupings are constants in it."""
        layout, penalty = self.tracer.layout, self.tracer.penalty

        def function(**arguments: PyTree) -> tuple[jax.Array, ...]:
            values = by_label({name: arguments[name] for name in layout.declared})
            theta = jnp.concatenate([jnp.ravel(values[label]) for label in layout.leaves])
            given = replace(dataset, arguments={k: arguments[k] for k in dataset.arguments})
            terms, scalar = self.marginal(given).loglik(theta, self.rules[0])
            if self.terms is None:
                return (scalar,)
            return (terms, scalar) if self.observations.has_scalars else (terms,)

        traced = with_penalty(function, layout, penalty)
        found = capture(traced, layout, dataset.arguments, dataset.shared)
        terms = Terms(found.program, *((1, self.terms.count) if self.terms else (0, np.nan)))
        obstacle = "its terms are groups"
        return Likelihood(terms, found.arrays, found.labels, None, obstacle, penalty is not None)

    def nobs(self, dataset: Dataset) -> float:
        """The units if there are any, or else the function's terms."""
        if (units := self.units) is None:
            return self.observations.traces[-1].likelihood.terms.count * dataset.mean_count
        weights = None if dataset.weights is None else dataset.weights[units.order[units.starts]]
        return units.count * replace(dataset, weights=weights).mean_count

    def effects(self, dataset: Dataset, theta: np.ndarray) -> dict[str, tuple[np.ndarray, ...]]:
        """Each effect's keys, conditional modes and their errors, at the natural values `theta`."""
        if not self.factors:
            return {}
        modes, variances = computed(lambda theta: self.marginal(dataset).modes(theta), theta)
        both, found, first = np.stack([modes, np.sqrt(variances)]), {}, 0
        both.flags.writeable = False
        for factor in self.factors:
            for name, size in factor.effects.items():
                last = first + (size or 1) * factor.grouping.count
                own, first = both[:, first:last], last
                own = own if size is None else own.reshape(2, size, -1).swapaxes(1, 2)
                found[name] = self.groupings[name].keys, *own
        return found

    def why_not_finite(self) -> str:
        if len(self.coefficients):
            return "REML also needs a unique maximum in its coefficients. Are columns collinear?"
        if self.terms is None:
            return "The likelihood must be finite where all the random effects are zero."
        return "Here the rows that are counted are the groups, in the sorted order of their labels."


def integration_of(
    tracer: Tracer, dataset: Dataset, groupings: Mapping[str, Grouping], coefficients: np.ndarray
) -> Integration:
    for name, grouping in groupings.items():
        if len(grouping.codes) != dataset.rows:
            raise InputError(
                f"The groups of `{name}` need one label for each of the {dataset.rows:,} rows, but "
                f"have {len(grouping.codes):,}."
            )
    units, factors = groupings.get(UNIT), _factors(tracer.spec, groupings)
    if not factors and not units and not len(coefficients):
        raise InputError(
            "There is nothing to integrate: `quadrature` needs an effect declared with "
            "mle.random, and `reml` a parameter that is not fixed."
        )
    terms = None
    if len(factors) < 2 and not len(coefficients):
        terms = groupings[next(iter(factors[0].effects))] if factors else units
    finest = factors[0].grouping if factors else None
    repeats, weights = _split_weights(dataset, units, finest, terms)
    effects = {name: size for factor in factors for name, size in factor.effects.items()}
    conditional = Conditional.of(tracer.spec, tracer.layout, effects)
    if units:
        observations = units_of(conditional, dataset, units)
    else:
        trace = conditional.trace(dataset)
        order = finest.interleaving() if finest and trace.likelihood.rows else None
        observations = rows_of(conditional, trace, order)
        if order is not None:
            repeats = None if repeats is None else repeats[order]
            ordered = [Grouping(f.grouping.codes[order], f.grouping.count) for f in factors]
            factors = [replace(f, grouping=own) for f, own in zip(factors, ordered, strict=True)]
    return Integration(
        tracer, conditional, observations, groupings, factors, coefficients, terms, weights, repeats
    )


def _factors(spec: Specification, groupings: Mapping[str, Grouping]) -> list[Factor]:
    """The random effects, as groupings of the observations."""
    own = {name: groupings[name] for name in spec.random}
    if units := groupings.get(UNIT):
        why = "`unit` makes that group one observation"
        for name, grouping in own.items():
            codes = units.common(grouping.codes, f"The level of the random effect {name!r}", why)
            own[name] = Grouping(codes, grouping.count)
    return factors_of(own, {name: effect.size for name, effect in spec.random.items()})


def _split_weights(
    dataset: Dataset, units: Grouping | None, finest: Grouping | None, terms: Grouping | None
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The weights of the observations inside the integral, or else of the terms outside it.

    `finest` groups the observations by the largest random factor.
    """
    if (weights := dataset.weights) is None:
        return None, None
    if len(weights) != dataset.rows:
        raise InputError(f"There are {len(weights):,} weights for {dataset.rows:,} rows.")
    # A repeated unit is a new one, so it cannot share an effect that is the unit's own.
    repeats_groups = units and (not finest or finest.count == units.count)
    if terms and (dataset.weight_kind == WeightKind.SAMPLING or repeats_groups):
        return None, terms.common(weights, "The weight", "it is the weight of the group")
    if repeats_groups and finest:
        raise InputError(
            "`freq_weights` cannot repeat units that have random effects of their own when there "
            "are other factors or `reml`. Repeat their rows under new labels."
        )
    if units:
        weights = units.common(weights, "The weight", "it is the weight of the unit")
    return weights, None
