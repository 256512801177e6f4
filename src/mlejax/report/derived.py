"""Functions of the parameters, with their errors and intervals."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlejax.arrays import PyTree, Shape
from mlejax.compile.quantities import by_name, quantity, wanted_data
from mlejax.errors import InputError, listing, suggestion
from mlejax.fitting.estimates import wald_limits
from mlejax.infer.delta import Curve, Delta
from mlejax.infer.margins import average_effects, chosen, variables_of
from mlejax.infer.predictions import prediction
from mlejax.infer.profiles import Targets
from mlejax.parameters.layout import Labels, Layout, listed
from mlejax.parameters.specification import Function
from mlejax.report.frames import Frame, frame
from mlejax.report.profiling import Fitted, profile_limits
from mlejax.report.summary import Shown, Summary, figures, header, shown_rows, wald_columns

_Columns = Mapping[str, PyTree]  # of data, by name


@dataclass(frozen=True, eq=False, repr=False)
class Derived(Shown):
    """An array of derived values, with errors by the delta method.

    An error is NaN if the value depends on a parameter that has none.
    """

    title: str
    delta: Delta
    _shape: Shape  # with the datasets first, for `Fits`
    _profiled: tuple[Fitted, Curve] | None  # the fit, and the values as a function
    _labels: Sequence[str] | None = None

    @property
    def value(self) -> np.ndarray:
        return self.delta.values.reshape(self._shape).copy()[()]

    @property
    def se(self) -> np.ndarray:
        return self.delta.errors.reshape(self._shape).copy()[()]

    @property
    def cov(self) -> np.ndarray:
        """The covariance of the flattened values."""
        cov = self.delta.cov
        return (cov[0] if len(cov) == 1 else cov).copy()

    @property
    def names(self) -> tuple[str, ...]:
        """Labels of the flattened values."""
        indices = np.ndindex(self._shape)
        places = (f"[{','.join(map(str, at))}]" if at else "value" for at in indices)
        return tuple(self._labels or places)

    def confint(self, level: float = 0.95, method: str = "wald") -> np.ndarray:
        """Intervals shaped like `value`, with a last axis of (lower, upper).

        "wald" is symmetric. "profile" follows the likelihood, so it respects the quantity's
        range and skewness, but it takes a search for each value.
        """
        methods = ["wald", "profile"] if self._profiled else ["wald"]
        if method not in methods:
            raise InputError(f"`method` must be one of {listing(methods)}, not {method!r}.")
        if self._profiled and method == "profile":
            (fit, curve), count = self._profiled, self.delta.values.shape[1]
            targets = Targets(np.arange(count), curve, np.outer([-1, 1], np.full(count, np.inf)))
            return profile_limits(fit, [targets], level).reshape(*self._shape, 2)
        return wald_limits(self.delta.values, self.delta.errors, level).reshape(*self._shape, 2)

    def _columns(self, level: float) -> dict[str, np.ndarray]:
        values, errors = self.delta.values.ravel(), self.delta.errors.ravel()
        return wald_columns(values, errors, wald_limits(values, errors, level), can_be_zero=True)

    def to_frame(self, level: float = 0.95, backend: str = "pandas") -> Frame:
        """One row for each value."""
        return frame({"name": list(self.names), **self._columns(level)}, backend, index="name")

    def summary(self, level: float = 0.95) -> Summary:
        table, names = np.stack(list(self._columns(level).values()), axis=1), self.names
        rows = shown_rows(len(table), lambda i: [names[i], *figures(table[i])])
        return Summary([], self.title, [], header(level), rows)


def derived(fit: Fitted, function: Function, data: PyTree, keywords: _Columns) -> Derived:
    estimates, layout = fit.estimates, fit.estimates.layout
    wanted, named, arguments = wanted_data(function, layout), by_name(function, layout), {}
    for name in keywords.keys() - wanted.keys():
        raise InputError(f"The function has no data argument {name!r}.{suggestion(name, wanted)}")
    lacks_data = data is None and any(wanted[name] for name in wanted.keys() - keywords.keys())
    if lacks_data and not fit.is_single:
        raise InputError(
            f"The function takes {listing(list(wanted))}. For many fits pass the rows to predict "
            "at, or use fits[i].derive for one dataset's own rows."
        )
    if wanted and (keywords or any(wanted.values()) or data is not None):
        predicted = prediction(fit.unchanged_task("This use of `derive`"), function, data, keywords)
        named, arguments = predicted.function, predicted.dataset.arguments
    own = quantity(named, layout, arguments)
    shape = own.shape if fit.is_single else (len(estimates.x), *own.shape)
    labels = _parameter_labels(function, layout, shape) if fit.is_single and not arguments else None
    delta = Delta(*own.linearised(estimates.x), estimates)
    return Derived("Derived quantities (delta method)", delta, shape, (fit, own.curve), labels)


def _parameter_labels(function: Function, layout: Layout, shape: Shape) -> Sequence[str] | None:
    """The labels of the one parameter that `function` takes, if the result has its shape."""
    taken = [name for name in inspect.signature(function).parameters if name in layout.declared]
    leaf = layout.leaves.get(taken[0]) if len(taken) == 1 else None
    return layout.names[leaf.elements] if leaf and leaf.start.shape == shape else None


def margins_of(
    fit: Fitted, fn: Function, data: PyTree, columns: Labels, slopes: Labels, at: _Columns
) -> Derived:
    task, estimates = fit.unchanged_task("`margins`"), fit.estimates
    predicted, variables = variables_of(task, prediction(task, fn, data, {}), at)
    chosen(variables, forced := listed(slopes or ()), "slopes")
    variables = variables if columns is None else chosen(variables, listed(columns), "columns")
    if not variables:
        raise InputError(
            "`margins` needs a function of data that varies, such as "
            "lambda beta, X: jax.nn.sigmoid(X @ beta)."
        )
    labels, values, jacobian = average_effects(task, estimates.x, predicted, variables, forced)
    delta = Delta(values, jacobian, estimates)
    return Derived("Average marginal effects", delta, (len(labels),), None, labels)
