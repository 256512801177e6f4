"""Fitting a model with random effects, ``reml=`` or ``unit=``.

These only build another objective: the model's function becomes a marginal likelihood with
one row for each group, and that is fitted like any other.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from mlejax.data import Dataset, Request
from mlejax.data.digest import Sample
from mlejax.data.grouping import Grouping
from mlejax.errors import InputError
from mlejax.fitting import checks
from mlejax.fitting.cov_options import Cluster
from mlejax.fitting.options import Options
from mlejax.fitting.points import check_points, computed, fit_with_enough_points
from mlejax.fitting.prepare import Resumed, call_on_data, declared_start
from mlejax.infer.source import Given, Source, usable, watch
from mlejax.latent.conditional import Tracer, rows_of, units_of
from mlejax.latent.marginal import Factor, Marginal, factors_of
from mlejax.latent.reml import (
    design_of,
    integrated_positions,
)
from mlejax.parameters.specification import Specification
from mlejax.report.fit import Fit
from mlejax.report.mixed import MixedFit, RandomEffect, with_conditional_errors
from mlejax.report.results import Path
from mlejax.workflow import single
from mlejax.workflow.clusters import coded
from mlejax.workflow.derived import Derived, group_dataset
from mlejax.workflow.grouped_data import (
    UNIT,
    GroupedData,
    bind_grouped,
    by_group,
    clusters_by_group,
    split_weights,
)
from mlejax.workflow.results import counted_rows, observed_sample

_OPTIONS = ("unit", "quadrature", "reml")


def is_needed(spec: Specification, keywords: Mapping[str, Any]) -> bool:
    given = (keywords.get(name) for name in _OPTIONS)
    return bool(spec.random) or any(value is not None and value is not False for value in given)


def refuse(spec: Specification, keywords: Mapping[str, Any], method: str) -> None:
    if is_needed(spec, keywords):
        raise InputError(
            f"`{method}` does not take random effects, `unit`, `quadrature` or `reml`. "
            "Call `fit` on each dataset."
        )


@dataclass(frozen=True, eq=False)
class _Plan:
    """How a call of `fit` was turned into a derived model."""

    spec: Specification
    data: Any
    keywords: Mapping[str, Any]
    bound: GroupedData
    tracer: Tracer
    derived: Derived
    terms: Grouping | None  # the rows, by the term of the derived model that they are in


def fit(
    spec: Specification, data: Any, keywords: Mapping[str, Any], earlier: Request | None = None
) -> MixedFit:
    bound, options = bind_grouped(spec, data, keywords, earlier)
    dataset = bound.dataset
    layout, start = declared_start(spec, dataset, options, partial(call_on_data, dataset))
    theta = layout.natural(start.x[0])
    coefficients = integrated_positions(options.reml, layout, start.fixed)
    factors = _factors(spec, bound)
    terms = _terms(bound, factors, len(coefficients) > 0, options)
    repeats, weights = split_weights(bound, factors[0].grouping if factors else None, terms)
    effects = {name: size for factor in factors for name, size in factor.effects.items()}
    tracer = Tracer(spec, layout, replace(options, penalty=None), effects, theta)
    marginal = _marginal(tracer, bound, factors, coefficients, repeats)
    check_points(options.quadrature, marginal)
    groups = group_dataset(terms.count if terms else 1, weights, dataset.weight_kind)
    plan = _Plan(
        spec, data, keywords, bound, tracer, Derived(spec.title, layout, marginal, groups), terms
    )
    inner = replace(
        options,
        start=Resumed(layout, start),
        cov=_coded(plan, options.cov) if isinstance(options.cov, Cluster) else options.cov,
        freq_weights=None if weights is None else options.freq_weights,
        missing="keep",
    )
    try:
        return _finished(plan, *fit_with_enough_points(plan.derived, inner))
    except InputError as error:
        if not str(error).startswith(checks.NOWHERE_FINITE):
            raise
        raise InputError(f"{error}\n{_why_not_finite(marginal)}") from None


def _why_not_finite(marginal: Marginal) -> str:
    if len(marginal.coefficients):
        return "REML also needs a unique maximum in its coefficients. Are columns collinear?"
    if marginal.is_total:
        return "The likelihood must be finite where all the random effects are zero."
    return "Here the rows that are counted are the groups, in the sorted order of their labels."


def _factors(spec: Specification, bound: GroupedData) -> list[Factor]:
    """The random effects, as groupings of the observations."""
    groupings = {name: bound.groupings[name] for name in spec.random}
    if units := bound.groupings.get(UNIT):
        for name, own in groupings.items():
            why = "`unit` makes that group one observation"
            codes = by_group(units, own.codes, f"The level of the random effect {name!r}", why)
            groupings[name] = Grouping(codes, own.count)
    return factors_of(groupings, {name: effect.size for name, effect in spec.random.items()})


def _terms(
    bound: GroupedData, factors: list[Factor], is_restricted: bool, options: Options
) -> Grouping | None:
    """None where the marginal likelihood is a total."""
    if options.batch_size is not None:
        raise InputError("`batch_size` cannot be combined with random effects, `unit` or `reml`.")
    if options.penalty == "jeffreys" and (factors or is_restricted):
        raise InputError('penalty="jeffreys" cannot be combined with random effects or `reml`.')
    if len(factors) < 2 and not is_restricted:
        name = next(iter(factors[0].effects)) if factors else UNIT
        if name not in bound.groupings:
            raise InputError(
                "There is nothing to integrate: `quadrature` needs an effect declared with "
                "mle.random, and `reml` a parameter that is not fixed."
            )
        return bound.groupings[name]
    for use in checks.uses_of_rows(replace(options, freq_weights=None)):
        _refuse_terms(use)
    return None


def _refuse_terms(use: str) -> NoReturn:
    raise InputError(
        f"{use} needs one term for each group, but with nested or crossed effects or with "
        "`reml` the likelihood does not split into groups."
    )


def _marginal(
    tracer: Tracer,
    bound: GroupedData,
    factors: list[Factor],
    coefficients: np.ndarray,
    repeats: np.ndarray | None,
) -> Marginal:
    if units := bound.groupings.get(UNIT):
        return Marginal(units_of(tracer, bound.dataset, units), factors, coefficients, repeats)
    if (order := factors[0].grouping.interleaving() if factors else None) is not None:
        repeats = None if repeats is None else repeats[order]
        factors = [
            replace(factor, grouping=replace(factor.grouping, codes=factor.grouping.codes[order]))
            for factor in factors
        ]
    return Marginal(rows_of(tracer, bound.dataset, order), factors, coefficients, repeats)


def _coded(plan: _Plan, cov: Cluster) -> Cluster:
    return clusters_by_group(plan.terms, coded(plan.data, plan.bound.dataset, cov))


def _finished(plan: _Plan, fit: Fit, points: int) -> MixedFit:
    """The `fit` of the derived model, as a fit of the user's."""
    marginal, bound = plan.derived.marginal, plan.bound
    reml = tuple(fit.names[i] for i in marginal.coefficients)
    estimates = with_conditional_errors(fit._estimates, reml)
    source, theta = _source(plan, fit._origin("A fit"), points), estimates.brief.values[0]

    def find_effects() -> dict[str, RandomEffect]:
        usable(source, "`random_effects`")
        return _effects(marginal, bound.keys, theta)

    members: dict[str, Any] = {field.name: getattr(fit, field.name) for field in fields(Fit)}
    members |= {
        "path": _path(marginal, points),
        "_estimates": replace(estimates, nobs=np.array([_count(plan)], float)),
        "_sample": _sample(plan.derived, bound.dataset),
        "_source": source,
    }
    return MixedFit(
        **members,
        quadrature=points if marginal.factors else None,
        reml=reml,
        groups={name: bound.groupings[name].count for name in plan.spec.random},
        _find_effects=find_effects,
    )


def _source(plan: _Plan, inner: Source, points: int) -> Source:
    """Later inference works on the groups, but is asked for in terms of the user's rows."""
    dataset = plan.bound.dataset

    def refit(**changes: Any) -> Fit:
        keywords = {**plan.keywords, **changes}
        run = fit if is_needed(plan.spec, keywords) else single.fit
        return run(plan.spec, plan.data, keywords, plan.bound.request)

    def simulated(*_: Any) -> NoReturn:
        raise InputError(
            "`simulate` cannot be combined with random effects, `unit` or `reml`. Leave it out "
            "to resample the groups, or call `fit` on each simulated dataset."
        )

    return replace(
        inner,
        is_intact=watch(dataset.arguments, dataset.weights),
        require_same_function=plan.tracer.require_same_function,
        refit=refit,
        require_rows=inner.require_rows if plan.terms else _refuse_terms,
        given=Given(plan.data, plan.bound.request, dataset),
        coded=partial(_coded, plan),
        restart=lambda x, cov: _finished(plan, inner.restart(x, cov), points),
        reweighted=inner.reweighted if plan.terms else lambda *_: _refuse_terms("The bootstrap"),
        simulated=simulated,
    )


def _count(plan: _Plan) -> float:
    """The observations: units if there are any, or else the function's terms."""
    dataset = plan.bound.dataset
    if units := plan.bound.groupings.get(UNIT):
        weights = None if dataset.weights is None else units.common(dataset.weights)
        return counted_rows(replace(dataset, weights=weights), units.count)
    count = plan.derived.marginal.observations.likelihood.terms.count
    rows = max(1, checks.row_count(dataset))
    return np.round(count / rows * counted_rows(dataset, rows))


def _sample(derived: Derived, dataset: Dataset) -> Sample:
    sample, marginal = observed_sample(dataset), derived.marginal
    if not len(marginal.coefficients):
        return sample
    likelihood = marginal.observations.likelihood
    design = design_of(likelihood, dataset, derived.layout, marginal.coefficients)
    return replace(sample, reml_design=design)


def _path(marginal: Marginal, points: int) -> Path:
    if not marginal.factors:
        return Path("restricted" if marginal.is_total else "units")
    return Path("laplace" if points == 1 else "quadrature")


def _effects(
    marginal: Marginal, keys: Mapping[str, np.ndarray], theta: np.ndarray
) -> dict[str, RandomEffect]:
    if not marginal.factors:
        return {}
    modes, variances = computed(marginal.modes, theta)
    both, found, first = np.stack([modes, np.sqrt(variances)]), {}, 0
    both.flags.writeable = False
    for factor in marginal.factors:
        for name, size in factor.effects.items():
            last = first + (size or 1) * factor.grouping.count
            own, first = both[:, first:last], last
            own = own if size is None else own.reshape(2, size, -1).swapaxes(1, 2)
            found[name] = RandomEffect(keys[name], *own)
    return found
