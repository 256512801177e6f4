"""The specialists: statsmodels, glum, scikit-learn and iminuit. Each is imported when it runs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit, gammaln

from benchmarks.models import PIXEL_X, PIXEL_Y, Likelihood
from benchmarks.workload import Answer, Contender, Data, Run, tolerance_for

Cost = Callable[[np.ndarray], float]


def glm_errors(family: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Errors from X'WX, as symmetric products of blocks that stay in the cache."""

    def errors(X: np.ndarray, beta: np.ndarray) -> np.ndarray:
        information = 0
        for block in np.array_split(X, -(-len(X) // 4096)):
            eta = block @ beta
            weight = np.exp(eta) if family == "poisson" else expit(eta) * expit(-eta)
            weighted = block * np.sqrt(weight)[:, None]
            information += weighted.T @ weighted
        return np.sqrt(np.diag(np.linalg.inv(information)))

    return errors


def glum(family: str) -> Contender:
    def prepare(data: Data) -> Run:
        from glum import GeneralizedLinearRegressor

        def run() -> Answer:
            model = GeneralizedLinearRegressor(
                family=family,
                alpha=0,
                fit_intercept=False,
                gradient_tol=tolerance_for(len(data["y"])),
            )
            beta = model.fit(data["X"], data["y"]).coef_
            return Answer(beta, glm_errors(family)(data["X"], beta))

        return run

    return Contender("glum", prepare)


def scikit_learn(family: str, solver: str) -> Contender:
    def prepare(data: Data) -> Run:
        from sklearn.linear_model import LogisticRegression, PoissonRegressor

        tolerance = tolerance_for(len(data["y"]))
        options = {"solver": solver, "fit_intercept": False, "tol": tolerance, "max_iter": 1000}

        def run() -> Answer:
            if family == "poisson":
                model = PoissonRegressor(alpha=0, **options)
            else:
                model = LogisticRegression(C=np.inf, **options)
            beta = model.fit(data["X"], data["y"]).coef_.ravel()
            return Answer(beta, glm_errors(family)(data["X"], beta))

        return run

    return Contender(f"scikit-learn {solver}", prepare)


def _statsmodels_fit(name: str, **options: Any) -> Callable[[np.ndarray, np.ndarray], Answer]:
    from statsmodels.discrete import discrete_model

    def fit(X: np.ndarray, y: np.ndarray) -> Answer:
        model = getattr(discrete_model, name)(y, X, check_rank=False, hasconst=True)
        result = model.fit(disp=0, maxiter=200, **options)
        valid = result.mle_retvals["converged"] and result.normalized_cov_params is not None
        errors = result.bse if valid else np.full_like(result.params, np.nan)
        return Answer(result.params.ravel(), errors.ravel())

    return fit


def statsmodels(name: str, **options: Any) -> Contender:
    def prepare(data: Data) -> Run:
        fit = _statsmodels_fit(name, **options)
        return lambda: fit(data["X"], data["y"])

    return Contender(f"statsmodels {options['method']}", prepare)


def statsmodels_ordered() -> Contender:
    def prepare(data: Data) -> Run:
        from statsmodels.miscmodels.ordinal_model import OrderedModel

        def run() -> Answer:
            model = OrderedModel(data["y"], data["X"], distr="logit", hasconst=False)
            result = model.fit(method="bfgs", gtol=5e-7, maxiter=200, disp=0)
            # Its thresholds are the first cut and the logs of the gaps.
            first = data["X"].shape[1]
            gaps = np.exp(result.params[first + 1 :])
            cuts = np.cumsum([result.params[first], *gaps])
            jacobian = np.eye(len(result.params))
            jacobian[first:, first:] = np.tri(len(cuts)) * [1, *gaps]
            errors = np.sqrt(np.diag(jacobian @ result.cov_params() @ jacobian.T))
            return Answer(np.append(result.params[:first], cuts), errors)

        return run

    return Contender("statsmodels bfgs", prepare)


def statsmodels_dummies() -> Contender:
    """Poisson with a dummy column for each group. Building the columns is not timed."""

    def prepare(data: Data) -> Run:
        X = np.hstack([data["X"], data["group"][:, None] == np.unique(data["group"])])
        return statsmodels("Poisson", method="newton", tol=2e-3).prepare(data | {"X": X})

    return Contender("statsmodels newton, dummies", prepare)


def _stack(answers: list[Answer]) -> Answer:
    return Answer(*np.stack([(each.estimates, each.errors) for each in answers], axis=1))


def statsmodels_loop(name: str, subset: int, **options: Any) -> Contender:
    def prepare(data: Data) -> Run:
        fit = _statsmodels_fit(name, **options)
        designs = np.broadcast_to(data["X"], (*data["y"].shape, data["X"].shape[-1]))
        return lambda: _stack(list(map(fit, designs[:subset], data["y"][:subset])))

    return Contender("statsmodels loop", prepare)


def _iminuit_fit(likelihood: Likelihood) -> Callable[[Cost], Answer]:
    from iminuit import Minuit

    ranges = {"real": (-np.inf, np.inf), "positive": (0, np.inf), "bounded": (0, 1)}
    start = [declaration[-1] for declaration in likelihood.parameters.values()]
    limits = [ranges[declaration[0]] for declaration in likelihood.parameters.values()]

    def fit(cost: Cost) -> Answer:
        minuit = Minuit(cost, start)
        minuit.errordef = Minuit.LIKELIHOOD
        minuit.limits = limits
        minuit.strategy = 0  # HESSE follows, so MIGRAD needs no Hessian of its own
        minuit.tol = 1e-3  # stops about 1e-3 standard errors from the maximum
        minuit.migrad().hesse()
        # `minuit.errors` is bent by the limits; the covariance is not.
        errors = (
            np.sqrt(np.diag(np.array(minuit.covariance)))
            if minuit.valid
            else np.nan * np.array(start)
        )
        return Answer(np.array(minuit.values), errors)

    return fit


def iminuit_loop(
    likelihood: Likelihood,
    cost: Callable[..., Cost],
    subset: int,
    arguments: Callable[[Data], Data] = dict,
) -> Contender:
    """`cost` takes one dataset by name; `arguments` gives the datasets, before the timing."""

    def prepare(data: Data) -> Run:
        fit = _iminuit_fit(likelihood)
        columns = arguments(data)
        count = min(subset, *map(len, columns.values()))
        datasets = [{name: column[i] for name, column in columns.items()} for i in range(count)]
        return lambda: _stack([fit(cost(**dataset)) for dataset in datasets])

    return Contender("iminuit loop", prepare)


def iminuit_mixture(likelihood: Likelihood) -> Contender:
    def prepare(data: Data) -> Run:
        import numba
        from numba_stats import norm

        fit = _iminuit_fit(likelihood)

        @numba.njit(parallel=True, fastmath=True)
        def cost(values: np.ndarray, y: np.ndarray) -> float:
            share, mu1, mu2, sigma1, sigma2 = values
            total = 0.0
            for index in numba.prange(math.ceil(len(y) / 4096)):
                block = y[index * 4096 : (index + 1) * 4096]
                first, second = norm.pdf(block, mu1, sigma1), norm.pdf(block, mu2, sigma2)
                total -= np.log(share * first + (1 - share) * second).sum()
            return total

        return lambda: fit(lambda values: cost(values, data["y"]))

    return Contender("iminuit, numba-stats", prepare)


# Negative log-likelihoods for the iminuit loops, with what depends on data alone done once.


def weibull_cost(time: np.ndarray, failed: np.ndarray | None = None) -> Cost:
    log_time = np.log(time)
    at_failure = log_time if failed is None else log_time[failed == 1]
    failures, total = len(at_failure), at_failure.sum()

    def cost(values: np.ndarray) -> float:
        shape, log_scale = values[0], np.log(values[1])
        hazard = failures * (np.log(shape) - shape * log_scale) + (shape - 1) * total
        return np.exp(shape * (log_time - log_scale)).sum() - hazard

    return cost


def spot_cost(counts: np.ndarray) -> Cost:
    def cost(values: np.ndarray) -> float:
        amplitude, x0, y0, width, background = values
        squared_distance = (PIXEL_X - x0) ** 2 + (PIXEL_Y - y0) ** 2
        mean = amplitude * np.exp(squared_distance * (-0.5 / width**2)) + background
        return (mean - counts - counts * np.log(mean / floor)).sum()

    floor = np.maximum(counts, 1)  # a cost near zero keeps Minuit's finite differences accurate
    return cost


def signal_and_background_cost(mass: np.ndarray) -> Cost:
    def cost(values: np.ndarray) -> float:
        signal, background, peak, width, decay = values
        bump = signal / (width * math.sqrt(math.tau)) * np.exp(-0.5 * ((mass - peak) / width) ** 2)
        falling = background / (decay * -np.expm1(-1 / decay)) * np.exp(-mass / decay)
        return signal + background - np.log(bump + falling).sum()

    return cost


def gamma_cost(y: np.ndarray) -> Cost:
    total, log_total = y.sum(), np.log(y).sum()

    def cost(values: np.ndarray) -> float:
        shape, scale = values
        normaliser = len(y) * (gammaln(shape) + shape * np.log(scale))
        return normaliser + total / scale - (shape - 1) * log_total

    return cost
