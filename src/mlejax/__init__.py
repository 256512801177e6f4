"""Maximum likelihood on JAX. Importing mlejax switches JAX to 64-bit arithmetic."""

import jax

from mlejax import stats
from mlejax.caching import cache_compilations
from mlejax.data.sources import stream
from mlejax.data.table import shared
from mlejax.decorator import Model, model
from mlejax.diagnose.messages import Problem
from mlejax.errors import FitWarning, InputError
from mlejax.fitting.cov_options import cluster, hac, robust, survey
from mlejax.objective.memory import free_device_memory
from mlejax.parameters.declarations import (
    bounded,
    coefficients,
    correlation,
    covariance,
    ordered,
    positive,
    random,
    real,
    simplex,
)
from mlejax.report.comparing import compare, lr_test, vuong_test
from mlejax.report.estimate_plots import plot_coefficients
from mlejax.report.fit import Fit, MixedFit
from mlejax.report.fits import Fits
from mlejax.report.loading import load
from mlejax.report.mixed import RandomEffect

jax.config.update("jax_enable_x64", True)

__all__ = [
    "Fit",
    "FitWarning",
    "Fits",
    "InputError",
    "MixedFit",
    "Model",
    "Problem",
    "RandomEffect",
    "bounded",
    "cache_compilations",
    "cluster",
    "coefficients",
    "compare",
    "correlation",
    "covariance",
    "free_device_memory",
    "hac",
    "load",
    "lr_test",
    "model",
    "ordered",
    "plot_coefficients",
    "positive",
    "random",
    "real",
    "robust",
    "shared",
    "simplex",
    "stats",
    "stream",
    "survey",
    "vuong_test",
]
