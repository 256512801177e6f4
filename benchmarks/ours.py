"""mlejax as a contender, with default options unless a workload names some."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import mlejax as mle
from benchmarks.models import Likelihood
from benchmarks.workload import Answer, Contender, Data, Run


def model(likelihood: Likelihood) -> Any:
    declarations = {
        name: getattr(mle, kind)(*arguments)
        for name, (kind, *arguments) in likelihood.parameters.items()
    }
    return mle.model(**declarations)(likelihood.terms)


def flatten(values: dict[str, Any], likelihood: Likelihood, *batch: int) -> np.ndarray:
    pieces = [np.reshape(values[name], (*batch, -1)) for name in likelihood.parameters]
    return np.concatenate(pieces, axis=-1)


def fit(
    likelihood: Likelihood, call: Callable[[Any, Data], Any] = lambda model, data: model.fit(**data)
) -> Contender:
    def prepare(data: Data) -> Run:
        declared = model(likelihood)

        def run() -> Answer:
            result = call(declared, data)
            if not result.converged:
                raise RuntimeError(" ".join(problem.message for problem in result.problems))
            return Answer(flatten(result.params, likelihood), flatten(result.se, likelihood))

        return run

    return Contender("mlejax", prepare)


def fit_many(
    likelihood: Likelihood,
    arguments: Callable[[Data], Data] = dict,
    shared: tuple[str, ...] = (),
) -> Contender:
    """`arguments` turns the stored arrays into the keywords of `fit_many`, before the timing."""

    def prepare(data: Data) -> Run:
        declared = model(likelihood)
        keywords = arguments(data) | {name: mle.shared(data[name]) for name in shared}
        table = keywords.pop("data", None)

        def answer(fits: Any) -> Answer:
            flat = (flatten(own, likelihood, len(fits)) for own in (fits.params, fits.se))
            return Answer(*flat, fits.status)

        def run() -> Callable[[], Answer]:
            return partial(answer, declared.fit_many(table, **keywords))

        return run

    return Contender("mlejax", prepare)
