"""The result of a fit with random effects, REML or grouped observations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from mlejax.fitting.estimates import Estimates
from mlejax.infer.source import Origin
from mlejax.report.fit import Fit
from mlejax.report.summary import Summary


class RandomEffect(NamedTuple):
    """One random effect's groups, on the standard normal scale that the function sees.

    `mode` is the most probable value given the data and the estimates. `se` comes from the
    curvature there, and leaves out the uncertainty of the estimates.
    """

    keys: np.ndarray
    mode: np.ndarray  # (groups,) or (groups, size)
    se: np.ndarray


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixedFit(Fit):
    """A `Fit` whose likelihood was integrated, or summed by group.

    `quadrature` is the number of points used for each random effect (1 for Laplace, None
    without any), `reml` holds the labels that were integrated out, and `groups` counts the
    groups of each random effect.
    """

    quadrature: int | None
    reml: tuple[str, ...]
    groups: dict[str, int]
    _find_effects: Callable[[], dict[str, RandomEffect]]

    @cached_property
    def random_effects(self) -> dict[str, RandomEffect]:
        """The conditional modes and their errors, by the name of the random effect."""
        return self._find_effects()

    @property
    def converged(self) -> Any:
        is_inaccurate = any(problem.kind == "not_converged" for problem in self.problems)
        return super().converged and not is_inaccurate

    def _with_covariance(self, origin: Origin, kind: Any, asked: Any) -> Self:
        fit = super()._with_covariance(origin, kind, asked)
        return replace(fit, _estimates=with_conditional_errors(fit._estimates, self.reml))

    def summary(self, level: float = 0.95) -> Summary:
        plain = super().summary(level)
        facts = [(f"Groups of {name}", f"{count:,}") for name, count in self.groups.items()]
        if self.quadrature:
            method = "Laplace" if self.quadrature == 1 else f"{self.quadrature} adaptive points"
            facts.append(("Integration", method))
        title = f"REML fit of {self.title}" if self.reml else plain.title
        return replace(plain, title=title, facts=[*plain.facts, *facts])


def with_conditional_errors(estimates: Estimates, reml: tuple[str, ...]) -> Estimates:
    """REML's coefficients get their covariance given the other parameters: inv(X' inv(V) X)."""
    verdict, covariance = estimates.details()
    if covariance is None or not reml or not estimates.is_maximum[0]:
        return estimates
    own = np.flatnonzero(
        np.isin(estimates.layout.names, reml)[estimates.layout.value_of_coordinate]
    )
    covariance, block = covariance.copy(), np.ix_(np.zeros(1, int), own, own)
    covariance[:, own], covariance[:, :, own] = 0.0, 0.0
    covariance[block] = np.linalg.inv(verdict.point.information[block])
    return estimates.with_covariance(covariance)
