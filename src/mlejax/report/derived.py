"""Functions of the parameters, with their errors and intervals."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlejax.errors import InputError, listing
from mlejax.fitting.estimates import Estimates, wald_limits
from mlejax.infer.margins import average_effects, chosen, variables_of
from mlejax.infer.profiles import Targets
from mlejax.infer.quantities import Delta, by_name, data_for, quantity, wanted_data
from mlejax.infer.source import Origin, Source
from mlejax.parameters.layout import Layout
from mlejax.report.frames import frame
from mlejax.report.labels import Names, listed
from mlejax.report.profiling import profile_limits
from mlejax.report.summary import Shown, Summary, figures, header, shown_rows, wald_columns


@dataclass(frozen=True, eq=False, repr=False)
class Derived(Shown):
    """An array of derived values, with errors by the delta method.

    An error is NaN if the value depends on a parameter that has none.
    """

    title: str
    _delta: Delta
    _shape: tuple[int, ...]  # with the datasets first, for `Fits`
    _profile: Callable[[float], np.ndarray] | None
    _labels: Sequence[str] | None = None

    @property
    def value(self) -> Any:
        return self._delta.values.reshape(self._shape).copy()[()]

    @property
    def se(self) -> Any:
        return self._delta.errors.reshape(self._shape).copy()[()]

    @property
    def cov(self) -> np.ndarray:
        """The covariance of the flattened values."""
        cov = self._delta.cov
        return (cov[0] if len(cov) == 1 else cov).copy()

    @property
    def names(self) -> tuple[str, ...]:
        """Labels of the flattened values."""
        places = (
            f"[{','.join(map(str, at))}]" if at else "value" for at in np.ndindex(self._shape)
        )
        return tuple(self._labels or places)

    def confint(self, level: float = 0.95, method: str = "wald") -> np.ndarray:
        """Intervals shaped like `value`, with a last axis of (lower, upper).

        "wald" is symmetric. "profile" follows the likelihood, so it respects the quantity's
        range and skewness, but it takes a search for each value.
        """
        methods = ["wald", "profile"] if self._profile else ["wald"]
        if method not in methods:
            raise InputError(f"`method` must be one of {listing(methods)}, not {method!r}.")
        if self._profile and method == "profile":
            return self._profile(level).reshape(*self._shape, 2)
        return wald_limits(self._delta.values, self._delta.errors, level).reshape(*self._shape, 2)

    def _columns(self, level: float) -> dict[str, np.ndarray]:
        values, errors = self._delta.values.ravel(), self._delta.errors.ravel()
        return wald_columns(values, errors, wald_limits(values, errors, level))

    def to_frame(self, level: float = 0.95, backend: str = "pandas") -> Any:
        """One row for each value."""
        return frame({"name": list(self.names), **self._columns(level)}, backend, index="name")

    def summary(self, level: float = 0.95) -> Summary:
        table, names = np.stack(list(self._columns(level).values()), axis=1), self.names
        shown, more = shown_rows(len(table))
        rows = [[names[i], *figures(table[i])] for i in shown] + [[c] + [""] * 6 for c in more]
        return Summary([], self.title, [], header(level), rows)


def derived(
    estimates: Estimates,
    origin: Callable[[], Origin],
    is_single: bool,
    function: Callable[..., Any],
    data: Any,
    keywords: Mapping[str, Any],
) -> Derived:
    layout, x = estimates.layout, estimates.x
    wanted = wanted_data(function, layout)
    if not is_single and data is None and any(wanted[n] for n in wanted.keys() - keywords.keys()):
        raise InputError(
            f"The function takes {listing(list(wanted))}. For many fits pass the rows to predict "
            "at, or use fits[i].derive for one dataset's own rows."
        )
    arguments = data_for(wanted, layout, lambda: origin().given, data, keywords)
    own = quantity(by_name(function, layout), layout, arguments)
    delta = Delta(*own.linearised(x), estimates)

    def profile(level: float) -> np.ndarray:
        count = delta.values.shape[1]
        targets = Targets(np.arange(count), own.curve, np.outer([-1, 1], np.full(count, np.inf)))
        return profile_limits(origin(), estimates, [targets], level)

    shape = own.shape if is_single else (len(x), *own.shape)
    labels = _parameter_labels(function, layout, shape) if is_single and not arguments else None
    return Derived("Derived quantities (delta method)", delta, shape, profile, labels)


def _parameter_labels(
    function: Callable[..., Any], layout: Layout, shape: tuple[int, ...]
) -> Sequence[str] | None:
    """The labels of the one parameter that `function` takes, if the result has its shape."""
    taken = [name for name in inspect.signature(function).parameters if name in layout.declared]
    leaf = layout.leaves.get(taken[0]) if len(taken) == 1 else None
    return layout.names[leaf.elements] if leaf and leaf.start.shape == shape else None


def margins_of(
    source: Source,
    estimates: Estimates,
    function: Callable[..., Any],
    data: Any,
    columns: Names,
    slopes: Names,
    at: Mapping[str, Any],
) -> Derived:
    layout, given = estimates.layout, source.given
    arguments = data_for(wanted_data(function, layout), layout, lambda: given, data, {})
    arguments, variables = variables_of(given, data, arguments, at)
    chosen(variables, forced := listed(slopes or ()), "slopes")
    variables = variables if columns is None else chosen(variables, listed(columns), "columns")
    if not variables:
        raise InputError(
            "`margins` needs a function of data that varies, such as "
            "lambda beta, X: jax.nn.sigmoid(X @ beta)."
        )
    weights, x = given.dataset.weights if data is None else None, estimates.x
    labels, values, jacobian = average_effects(
        by_name(function, layout), layout, x, arguments, weights, variables, forced
    )
    delta = Delta(values, jacobian, estimates)
    return Derived("Average marginal effects", delta, (len(labels),), None, labels)
