"""The families: their parameters, and how to draw data in standard units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit
from scipy.stats import genextreme

COLUMNS = 3  # an intercept and two covariates


@dataclass(frozen=True)
class Parameter:
    truth: tuple[float, float]  # the true value is uniform between these
    domain: str = "real"  # or "positive", or "share" for the unit interval
    # How it follows a change of units: as the response's "location", "scale" or "log scale",
    # as a "dose", or not at all.
    follows: str = ""
    start: float = 0.0


@dataclass(frozen=True)
class Family:
    parameters: dict[str, Parameter]  # `beta` has an element a column; the rest are scalars
    # From a generator, the row count, and by name the true values, `eta` and `dose`, to the
    # response, or to the response and whether it was observed.
    draw: Callable[..., Any]
    unbounded: bool = False  # whether the likelihood has degenerate spikes, which never count

    @property
    def elements(self) -> list[Parameter]:
        return [
            parameter
            for name, parameter in self.parameters.items()
            for _ in range(COLUMNS if name == "beta" else 1)
        ]

    @property
    def start(self) -> np.ndarray:
        return np.array([element.start for element in self.elements])

    def has_domain(self, domain: str) -> np.ndarray:
        return np.array([element.domain == domain for element in self.elements])

    def unpack(self, flat: Any) -> dict[str, Any]:
        """Flat values by name. `beta` always comes first."""
        if "beta" not in self.parameters:
            return dict(zip(self.parameters, flat, strict=True))
        return dict(zip(self.parameters, [flat[:COLUMNS], *flat[COLUMNS:]], strict=True))


def _positive(low: float, high: float, follows: str = "") -> Parameter:
    return Parameter((low, high), "positive", follows, start=1.0)


def _share(low: float, high: float) -> Parameter:
    return Parameter((low, high), "share", start=0.5)


def _draw_weibull(rng, n, eta, shape, **_):
    life, end = np.exp(eta) * rng.weibull(shape, n), np.exp(eta.mean()) * rng.uniform(0.5, 4, n)
    return np.minimum(life, end), life < end


def _draw_tobit(rng, n, eta, sigma, **_):
    latent = rng.normal(eta, sigma)
    return np.maximum(latent, 0), latent > 0


def _draw_beta(rng, n, eta, precision, **_):
    return rng.beta(precision * expit(eta), precision * expit(-eta)).clip(1e-12, 1 - 1e-12)


def _draw_mixture(rng, n, share, mu1, mu2, sigma1, sigma2, **_):
    first = rng.random(n) < share
    return rng.normal(np.where(first, mu1, mu2), np.where(first, sigma1, sigma2))


SLOPES = Parameter((-1, 1))
STEEP = Parameter((-2.5, 2.5))  # so that some small binary samples are separated
LOCATION = Parameter((-1, 1), follows="location")
LOG_SCALE = Parameter((-1, 1), follows="log scale")
SCALE = _positive(0.5, 1.5, "scale")

FAMILIES = {
    "normal": Family(
        {"beta": LOCATION, "sigma": SCALE}, lambda rng, n, eta, sigma, **_: rng.normal(eta, sigma)
    ),
    "logit": Family({"beta": STEEP}, lambda rng, n, eta, **_: rng.logistic(eta) > 0),
    "probit": Family({"beta": STEEP}, lambda rng, n, eta, **_: rng.normal(eta) > 0),
    "poisson": Family({"beta": SLOPES}, lambda rng, n, eta, **_: rng.poisson(np.exp(eta))),
    "negative_binomial": Family(
        {"beta": SLOPES, "alpha": _positive(0.05, 1.5)},
        lambda rng, n, eta, alpha, **_: rng.poisson(np.exp(eta) * rng.gamma(1 / alpha, alpha, n)),
    ),
    "zero_inflated_poisson": Family(
        {"beta": SLOPES, "share": _share(0.1, 0.5)},
        lambda rng, n, eta, share, **_: rng.poisson(np.exp(eta)) * (rng.random(n) > share),
    ),
    "gamma": Family(
        {"beta": LOG_SCALE, "shape": _positive(0.5, 10)},
        lambda rng, n, eta, shape, **_: rng.gamma(shape, np.exp(eta) / shape),
    ),
    "weibull": Family({"beta": LOG_SCALE, "shape": _positive(0.6, 4)}, _draw_weibull),
    "tobit": Family({"beta": LOCATION, "sigma": SCALE}, _draw_tobit),
    "beta_regression": Family({"beta": SLOPES, "precision": _positive(5, 50)}, _draw_beta),
    "student_t": Family(
        {"beta": LOCATION, "sigma": SCALE, "df": _positive(2, 8)},
        lambda rng, n, eta, sigma, df, **_: eta + sigma * rng.standard_t(df, n),
        unbounded=True,
    ),
    "cauchy": Family(
        {"mu": LOCATION, "sigma": SCALE},
        lambda rng, n, mu, sigma, **_: mu + sigma * rng.standard_cauchy(n),
    ),
    "gev": Family(
        # The formula is 0/0 at a shape of zero, so the usual start is 0.1.
        {"mu": LOCATION, "sigma": SCALE, "xi": Parameter((-0.3, 0.4), start=0.1)},
        lambda rng, n, mu, sigma, xi, **_: genextreme.rvs(-xi, mu, sigma, n, random_state=rng),
        unbounded=True,
    ),
    "mixture": Family(
        {
            "share": _share(0.3, 0.7),
            "mu1": Parameter((-3, -2), follows="location"),
            "mu2": Parameter((2, 3), follows="location", start=1.0),
            "sigma1": _positive(0.6, 1.2, "scale"),
            "sigma2": _positive(0.6, 1.2, "scale"),
        },
        _draw_mixture,
        unbounded=True,
    ),
    "michaelis_menten": Family(
        {
            "vmax": _positive(1, 3, "scale"),
            "km": _positive(0.3, 3, "dose"),
            "sigma": _positive(0.05, 0.3, "scale"),
        },
        lambda rng, n, vmax, km, sigma, dose, **_: rng.normal(vmax * dose / (km + dose), sigma),
    ),
}
