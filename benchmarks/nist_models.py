"""The NIST StRD nonlinear regression problems, as normal likelihoods."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import mlejax as mle

Mean = Callable[[jax.Array, jax.Array], jax.Array]


@dataclass(frozen=True)
class Problem:
    """Fit with ``model.fit(data, start={"b": start})`` for each of `starts`."""

    name: str
    model: "mle.Model"
    data: dict[str, np.ndarray]
    starts: tuple[np.ndarray, np.ndarray]
    certified: np.ndarray
    certified_sigma: float  # sqrt(RSS / n), the maximum-likelihood value


def _saturation(b: jax.Array, x: jax.Array) -> jax.Array:
    return b[0] * (1 - jnp.exp(-b[1] * x))


def _damped_hyperbola(b: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.exp(-b[0] * x) / (b[1] + b[2] * x)


def _three_decays(b: jax.Array, x: jax.Array) -> jax.Array:
    return b[0] * jnp.exp(-b[1] * x) + b[2] * jnp.exp(-b[3] * x) + b[4] * jnp.exp(-b[5] * x)


def _two_peaks_on_a_decay(b: jax.Array, x: jax.Array) -> jax.Array:
    first = b[2] * jnp.exp(-((x - b[3]) ** 2) / b[4] ** 2)
    second = b[5] * jnp.exp(-((x - b[6]) ** 2) / b[7] ** 2)
    return b[0] * jnp.exp(-b[1] * x) + first + second


def _cubic_ratio(b: jax.Array, x: jax.Array) -> jax.Array:
    numerator = b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3
    return numerator / (1 + b[4] * x + b[5] * x**2 + b[6] * x**3)


def _three_cycles(b: jax.Array, x: jax.Array) -> jax.Array:
    angle = 2 * jnp.pi * x
    cycles = [(12.0, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])]
    return b[0] + sum(
        cosine * jnp.cos(angle / period) + sine * jnp.sin(angle / period)
        for period, cosine, sine in cycles
    )


MEANS: dict[str, Mean] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _damped_hyperbola,
    "Chwirut2": _damped_hyperbola,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _three_cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _two_peaks_on_a_decay,
    "Gauss2": _two_peaks_on_a_decay,
    "Gauss3": _two_peaks_on_a_decay,
    "Hahn1": _cubic_ratio,
    "Kirby2": lambda b, x: (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2),
    "Lanczos1": _three_decays,
    "Lanczos2": _three_decays,
    "Lanczos3": _three_decays,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * jnp.exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / jnp.pi,
    "Thurber": _cubic_ratio,
}


def problems(folder: str | Path) -> list[Problem]:
    """The problems whose ``.dat`` files `folder` holds, in order of name."""
    paths = (Path(folder) / f"{name}.dat" for name in MEANS)
    return [_read_problem(path) for path in paths if path.exists()]


def _read_problem(path: Path) -> Problem:
    text = path.read_text()
    # A parameter's line holds two starts, the certified value and its standard deviation.
    first, second, certified, _ = np.loadtxt(re.findall(r"^ *b\d+ *=(.*)$", text, re.M)).T
    (residual_sum,) = re.findall(r"Residual Sum of Squares: *(\S+)", text)
    # The last "Data:" line names the columns, response first.
    table = np.loadtxt(text.rpartition("\nData:")[2].splitlines()[1:])
    y = np.log(table[:, 0]) if path.stem == "Nelson" else table[:, 0]
    return Problem(
        name=path.stem,
        model=_normal_model(MEANS[path.stem], first),
        data={"x": table[:, 1:].squeeze(), "y": y},
        starts=(first, second),
        certified=certified,
        certified_sigma=float(np.sqrt(float(residual_sum) / len(y))),
    )


def _normal_model(mean: Mean, start: np.ndarray) -> "mle.Model":
    @mle.model(b=start, sigma=mle.positive(1.0))
    def regression(b: jax.Array, sigma: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return norm.logpdf(y, mean(b, x), sigma)

    return regression
