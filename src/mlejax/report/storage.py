"""A result as a record of plain values, in the format that docs/saving.md describes."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np

from mlejax.diagnose.messages import Problem
from mlejax.diagnose.verdict import KINDS
from mlejax.fitting.estimates import Estimates
from mlejax.report.archive import FORMAT, VERSION, Record
from mlejax.report.fit import Fit
from mlejax.report.fits import Fits
from mlejax.report.mixed import MixedFit
from mlejax.report.nesting import key_to_json, nesting_of
from mlejax.solve.problem import Step

_MOST_DIGESTS = 10_000  # of single datasets; more would take longer than fitting them did
_STATUSES, _STATUS_OF_CAUSE = np.unique(KINDS, return_inverse=True)


def record_of(result: Fit | Fits) -> Record:
    estimates = result._estimates
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": f"mlejax {version('mlejax')}",
        "result": "fit" if isinstance(result, Fit) else "fits",
        "title": result.title,
        "path": asdict(result.path),
        "cov_type": result.cov_type,
        "names": list(result.names),
        "parameters": [
            {"label": label, "shape": list(leaf.start.shape)}
            for label, leaf in estimates.layout.leaves.items()
        ],
        "nesting": nesting_of(estimates.layout),
        "free_count": estimates.free_count,
        "statuses": _STATUSES.tolist(),
        "sample": result._sample.digest._asdict(),
    }
    record = Record(header, _figures(estimates))
    if isinstance(result, Fits):
        _add_batch(record, result)
    else:
        header["problems"] = _problems([result.problems])
        _add_history(record, result.history)
    if isinstance(result, MixedFit):
        _add_integration(record, result)
    return record


def _figures(estimates: Estimates) -> dict[str, np.ndarray]:
    brief = estimates.brief
    figures = {
        "values": brief.values,
        "errors": brief.errors,
        "status": _STATUS_OF_CAUSE.astype(np.uint8)[brief.causes],
        "cov": estimates.cov,
        "information": estimates.information,
        "gradient": estimates.gradient,
        "loglik": estimates.loglik,
        "penalty": estimates.penalty,
        "nobs": estimates.nobs.astype(np.float64),
        "nparams": estimates.nparams.astype(np.int64),
        "iterations": brief.iterations.astype(np.int64),
        "fixed": estimates.fixed,
        "independent": estimates.is_independent,
        "limits": estimates.layout.limits,
    }
    return {name: array for name, array in figures.items() if array is not None}


def _problems(of_each: Sequence[Sequence[Problem]]) -> list[dict[str, Any]]:
    return [{"dataset": i, **asdict(p)} for i, problems in enumerate(of_each) for p in problems]


def _add_history(record: Record, history: Sequence[Step]) -> None:
    record.header["history_methods"] = [step.method for step in history]
    for field, dtype in [("iteration", np.int64), ("loglik", float), ("decrement", float)]:
        record.arrays[f"history_{field}"] = np.array([getattr(s, field) for s in history], dtype)
    record.arrays["history_values"] = np.array([step.values for step in history], float)


def _add_batch(record: Record, fits: Fits) -> None:
    record.header["problems"] = _problems(fits.problems)
    _add_keys(record, "keys", fits.keys)
    if len(fits) <= _MOST_DIGESTS:
        record.header["samples"] = [fits._sample_of(i).digest._asdict() for i in range(len(fits))]


def _add_integration(record: Record, fit: MixedFit) -> None:
    record.header["integration"] = {
        "quadrature": None if fit.quadrature is None else int(fit.quadrature),
        "reml": list(fit.reml),
        "groups": {name: int(count) for name, count in fit.groups.items()},
        "effects": list(fit.random_effects),
    }
    for i, effect in enumerate(fit.random_effects.values()):
        _add_keys(record, f"effect_{i}_keys", effect.keys)
        record.arrays[f"effect_{i}_mode"], record.arrays[f"effect_{i}_se"] = effect.mode, effect.se


def _add_keys(record: Record, name: str, keys: np.ndarray) -> None:
    """NumPy would pickle an array of objects, so those go in the header."""
    if keys.dtype.hasobject:
        record.header[name] = [key_to_json(key) for key in keys]
    else:
        record.arrays[name] = keys
