"""The decorator, and the model that it makes."""

import functools
from collections.abc import Callable
from typing import TypeVar

from mlejax.arrays import PyTree
from mlejax.errors import FitWarning, InputError, warn
from mlejax.fitting.prepare import prepare
from mlejax.fitting.traced import traced_maximum
from mlejax.parameters.specification import Function, specify
from mlejax.pickling import PicklableModel
from mlejax.report.fit import Fit
from mlejax.report.fits import Fits

Result = TypeVar("Result", Fit, Fits)


class Model(PicklableModel):
    """A log-likelihood with declared parameters. It can still be called like its function."""

    def __init__(self, function: Function, declared: dict[str, PyTree]) -> None:
        self.spec = specify(function, declared)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *arguments: PyTree, **keywords: PyTree) -> PyTree:
        return self.spec.function(*arguments, **keywords)

    def __repr__(self) -> str:
        parameters, data = map(", ".join, (self.spec.declared, self.spec.data_arguments))
        return f"<mlejax model {self.spec.title}: parameters {parameters}; data {data or 'none'}>"

    def fit(self, data: PyTree = None, /, **keywords: PyTree) -> Fit:
        """Maximise the likelihood on one dataset.

        `data` is a mapping, a pandas, Polars or Arrow table, or a `stream`; its columns are
        matched to the data arguments by name. A keyword named after a data argument gives it
        directly, as an array, a column name, a list of column names or a ``"~ formula"``.
        The other keywords are options:

        start, fix
            Values by parameter or by label (``"beta[age]"``). A start may also be a new
            declaration or a function of the data, and `start` may be an earlier fit.
        solver
            "auto", "newton", "bhhh", "lbfgs", or an optax optimizer (with `batch_size`
            for minibatches).
        starts, seed
            "auto" looks for a higher maximum where that is cheap; or give a number of starts.
        cov
            "observed" (the default), "opg", "robust" (the default with sampling weights),
            `robust(factor)`, `cluster(*groups)`, `hac(lags)`,
            `survey(strata=, population=, psu=)`, or None for no standard errors.
        penalty
            A log prior to add: a function that takes parameters by name, or "jeffreys".
            `loglik` leaves it out; errors and profiles include it.
        freq_weights, sampling_weights
            Counts of repeated rows, or inverse probabilities of being sampled.
        missing
            "raise", "drop" or "keep".
        unit
            A grouping column. The function sees one group's rows at a time, and the group is
            the observation.
        quadrature
            Points for each random effect; 1 is Laplace. By default, enough that more would
            not move the estimates.
        reml
            The names of the coefficients to integrate out for REML.
        devices, max_iter, tol, verbose, progress
            Where and how long to run, and what to show meanwhile.

        Raises `InputError` for a faulty function, table or option. Issues one `FitWarning`
        if the result has `problems`.
        """
        return _announced(Fit.of(prepare(self.spec, data, keywords, "fit")))

    def fit_many(self, data: PyTree = None, /, by: PyTree = None, **keywords: PyTree) -> Fits:
        """Fit each of many datasets, as one batch.

        The datasets come as arrays with a leading dataset axis, as lists of arrays of unequal
        length, or as one long table that `by` splits into groups. `shared` marks data that is
        common to all. The options are those of `fit`, except that one start is the default;
        a `start` or `fix` value with one more axis than its parameter has an entry for each
        dataset. A dataset that cannot be fitted gets a `status` and disturbs no other.
        """
        return _announced(Fits.of(prepare(self.spec, data, keywords, "fit_many", by)))

    def estimate(self, data: PyTree = None, /, **keywords: PyTree) -> dict[str, PyTree]:
        """The estimates as a pure JAX function of the data, for use under `jit`, `vmap` and `grad`.

        Derivatives in the data come from the implicit function theorem. The result is NaN
        unless Newton's method reaches a regular maximum; `fit` says why. Of the options it
        takes `start`, `fix`, the weights, `missing`, `max_iter` and `tol`.
        """
        return traced_maximum(prepare(self.spec, data, keywords, "estimate"))


def _announced(result: Result) -> Result:
    if notice := result.notice():
        warn(FitWarning(notice))
    return result


def model(*misplaced: PyTree, **parameters: PyTree) -> Callable[[Function], Model]:
    """Declare the parameters of a log-likelihood. Its other arguments are data.

    Each declaration is a starting value, a constraint such as `positive()`, `coefficients`
    of a data matrix, a pytree of these, or a `random` effect. The function returns one
    term for each observation, a scalar, or a tuple of these, which are all added up.

    Examples
    --------
    >>> import numpy as np, mlejax as mle
    >>> from jax.scipy.stats import poisson
    >>> @mle.model(rate=mle.positive())
    ... def counts(rate, y):
    ...     return poisson.logpmf(y, rate)
    >>> fit = counts.fit(y=np.array([1, 2, 3, 6]))
    >>> print(f"{fit.params['rate']:.3f} {fit.se['rate']:.3f}")  # the mean, and sqrt(3 / 4)
    3.000 0.866
    """
    if misplaced:
        raise InputError(
            "Name the parameters in the decorator: @mle.model(mu=0.0, sigma=mle.positive())."
        )
    return functools.partial(Model, declared=parameters)
