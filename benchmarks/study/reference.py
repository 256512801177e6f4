"""The independent answer: SciPy in standard units from the true values, then Newton polishing.

JAX supplies the derivatives; mlejax has no part in it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from benchmarks.study.cases import SIZES, Case
from benchmarks.study.families import FAMILIES, Family
from benchmarks.study.likelihoods import WITH_JAX, WITH_NUMPY

PERTURBED_STARTS = 2
# In standard units, a point this far out or this near a bound is rounding noise, not a maximum.
FARTHEST, NEAREST = 1e5, 1e-6


@dataclass(frozen=True)
class Maximum:
    """Estimates and errors in the case's random units; the log-likelihood in standard units."""

    estimates: np.ndarray
    errors: np.ndarray
    loglik: float


def loglik(case: Case, standard: np.ndarray) -> float:
    return WITH_NUMPY[case.name](**case.family.unpack(standard), **case.standard_data).sum()


@np.errstate(all="ignore")
def best_maximum(case: Case) -> Maximum | None:
    """The highest regular maximum, or None if the best fit is on a bound or at infinity."""
    family, rng = case.family, np.random.default_rng(case.seed)
    truth = _to_free(family, case.truth)
    starts = [truth, _to_free(family, family.start)]
    starts += list(rng.normal(truth, 0.5, (PERTURBED_STARTS, len(truth))))
    ends = [_climb(case, start) for start in starts]
    maxima = [maximum for end in ends if (maximum := polish(case, end))]
    best = max(maxima, key=lambda maximum: maximum.loglik, default=None)
    if best and not family.unbounded:
        credible = [end for end in ends if _is_inside(family, end)]  # others are noisy
        if any(loglik(case, end) > best.loglik + 1e-4 for end in credible):
            return None
    return best


def polish(case: Case, standard: np.ndarray) -> Maximum | None:
    """The regular maximum that plain Newton steps reach from nearby, if they settle on one.

    Towards infinity the steps never shrink, and towards a bound they cross it.
    """
    derivatives = _derivatives(case)
    for _ in range(12):
        value, gradient, hessian = derivatives(standard)
        finite = np.isfinite(value) and np.isfinite(hessian).all()
        if not (finite and _is_inside(case.family, standard)):
            return None
        curvatures, axes = np.linalg.eigh(-hessian)
        if curvatures[0] < FARTHEST**-2:
            return None
        root = axes / np.sqrt(curvatures)  # of the covariance
        step = root @ (gradient @ root)
        standard = standard + step
        if gradient @ step < 1e-10 and np.all(np.abs(step) < 1e-5 * (1 + np.abs(standard))):
            errors = np.linalg.norm(case.matrix @ root, axis=1)
            return Maximum(case.matrix @ standard + case.shift, errors, float(value))
    return None


def _is_inside(family: Family, standard: np.ndarray) -> bool:
    return bool(
        np.all(np.abs(standard) < FARTHEST)
        and np.all(standard[~family.has_domain("real")] > NEAREST)
        and np.all(standard[family.has_domain("share")] < 1 - NEAREST)
    )


def _to_free(family: Family, standard: np.ndarray) -> np.ndarray:
    domains = [family.has_domain("positive"), family.has_domain("share")]
    return np.select(domains, [np.log(standard), logit(standard)], standard)


def _climb(case: Case, start: np.ndarray) -> np.ndarray:
    """Trust-region Newton, with positive parameters as logs and shares as logits."""
    positive, share = case.family.has_domain("positive"), case.family.has_domain("share")
    derivatives = _derivatives(case)

    def to_standard(free: Any) -> np.ndarray:
        return np.where(positive, np.exp(free), np.where(share, expit(free), free))

    @lru_cache(maxsize=2)
    def loss(*free: float) -> tuple[float, np.ndarray, np.ndarray]:
        point = to_standard(free)
        slope = np.where(positive, point, np.where(share, point * (1 - point), 1))
        bend = slope * np.where(share, 1 - 2 * point, positive)
        value, gradient, hessian = derivatives(point)
        hessian = hessian * np.outer(slope, slope) + np.diag(gradient * bend)
        if not np.isfinite(value + (hessian**2).sum()):
            return np.inf, np.zeros(len(free)), np.eye(len(free))
        return -value, -gradient * slope, -hessian

    result = minimize(
        lambda free: loss(*free)[:2],
        start,
        jac=True,
        hess=lambda free: loss(*free)[2],
        method="trust-exact",
        options={"gtol": 1e-5, "maxiter": 80},
    )
    return to_standard(result.x)


def _derivatives(case: Case) -> Callable[[np.ndarray], Any]:
    """Rows are repeated at zero weight up to the largest size, so a family compiles once."""
    positions, rows = np.arange(max(SIZES)), len(case.data["y"])
    padded = {key: column[positions % rows] for key, column in case.standard_data.items()}
    arguments = jax.device_put((padded, positions < rows))
    return lambda standard: tuple(map(np.asarray, _compiled(case.name)(standard, *arguments)))


@cache
def _compiled(name: str) -> Callable[..., Any]:
    def total(flat: Any, data: Any, real_row: Any) -> Any:
        return jnp.sum(WITH_JAX[name](**FAMILIES[name].unpack(flat), **data), where=real_row)

    return jax.jit(lambda *at: (*jax.value_and_grad(total)(*at), jax.hessian(total)(*at)))
