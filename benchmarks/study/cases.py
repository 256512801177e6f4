"""One seeded problem, in standard units and in the random units that the contenders get."""

import inspect
import zlib
from dataclasses import dataclass

import numpy as np

from benchmarks.study.families import COLUMNS, FAMILIES, Family
from benchmarks.study.likelihoods import WITH_NUMPY

SIZES = (30, 200, 1000)


@dataclass(frozen=True)
class Case:
    """Parameters in the random units are exactly `matrix @ standard + shift`."""

    name: str
    seed: int
    data: dict[str, np.ndarray]
    standard_data: dict[str, np.ndarray]
    truth: np.ndarray  # in standard units
    matrix: np.ndarray
    shift: np.ndarray

    @property
    def family(self) -> Family:
        return FAMILIES[self.name]

    def to_standard(self, estimates: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.matrix, estimates - self.shift)


def make_case(name: str, seed: int) -> Case:
    rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
    family, rows = FAMILIES[name], SIZES[seed % len(SIZES)]
    truth = np.array([rng.uniform(*element.truth) for element in family.elements])
    standard = _draw_data(rng, family, truth, rows)

    column_units = np.diag([1, *(_unit(rng) for _ in range(1, COLUMNS))])
    column_units[0, 1:] = [_offset(rng) * unit for unit in np.diag(column_units)[1:]]
    follows = np.array([element.follows for element in family.elements])
    unit = _unit(rng) if np.isin(follows, ["scale", "log scale"]).any() else 1.0
    offset = _offset(rng) if "location" in follows else 0.0
    dose_unit = _unit(rng)
    data = standard | {
        "X": standard["X"] @ column_units,
        "y": unit * (standard["y"] + offset),
        "dose": dose_unit * standard["dose"],
    }

    factors = {"location": unit, "scale": unit, "dose": dose_unit}
    shifts = {"location": unit * offset, "log scale": np.log(unit)}
    matrix = np.diag([factors.get(role, 1.0) for role in follows])
    shift = np.array([shifts.get(role, 0.0) for role in follows])
    if "beta" in family.parameters:
        shift[1:COLUMNS] = 0  # the intercept absorbs it
        matrix[:COLUMNS, :COLUMNS] = np.linalg.solve(column_units, matrix[:COLUMNS, :COLUMNS])

    used = [key for key in inspect.signature(WITH_NUMPY[name]).parameters if key in data]
    data, standard = ({key: table[key] for key in used} for table in (data, standard))
    return Case(name, seed, data, standard, truth, matrix, shift)


def _draw_data(
    rng: np.random.Generator, family: Family, truth: np.ndarray, rows: int
) -> dict[str, np.ndarray]:
    X = rng.standard_normal((rows, COLUMNS))
    X += rng.uniform(0, 1) * X[:, :1]
    X[:, 0] = 1
    dose = rng.lognormal(0, 1, rows)
    values = family.unpack(truth)
    drawn = family.draw(
        rng, rows, eta=X @ values.get("beta", np.zeros(COLUMNS)), dose=dose, **values
    )
    y, observed = drawn if isinstance(drawn, tuple) else (drawn, np.ones(rows))
    return {"X": X, "dose": dose, "y": y.astype(float), "observed": observed.astype(float)}


def _unit(rng: np.random.Generator) -> float:
    return 10 ** rng.uniform(-6, 6)


def _offset(rng: np.random.Generator) -> float:
    """In standard units: none half of the time, otherwise from 1 to 10,000 either way."""
    return rng.choice([-1, 0, 0, 1]) * 10 ** rng.uniform(0, 4)
