"""The parts of a result as a record of plain values, in the format of docs/saving.md."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version

import numpy as np

from mlejax.data.checksums import Digest
from mlejax.diagnose.messages import Problem
from mlejax.diagnose.verdict import KINDS
from mlejax.fitting.estimates import Estimates
from mlejax.objective.choose import Path
from mlejax.report.archive import FORMAT, VERSION, Json, Record
from mlejax.report.mixed import RandomEffect
from mlejax.report.nesting import key_to_json, nesting_of
from mlejax.solve.problem import Step

_STATUSES, _STATUS_OF_CAUSE = np.unique(KINDS, return_inverse=True)


def common_record(
    title: str, path: Path, estimates: Estimates, digest: Digest, coding: Mapping[str, list[str]]
) -> Record:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": f"mlejax {version('mlejax')}",
        "title": title,
        "path": asdict(path),
        "cov_type": estimates.cov_type,
        "errors_kind": str(estimates.errors_kind),
        "coding": dict(coding),
        "names": list(estimates.layout.names),
        "parameters": [
            {"label": label, "shape": list(leaf.start.shape)}
            for label, leaf in estimates.layout.leaves.items()
        ],
        "nesting": nesting_of(estimates.layout),
        "free_count": estimates.free_count,
        "statuses": _STATUSES.tolist(),
        "sample": digest_to_json(digest),
    }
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
    return Record(header, {name: array for name, array in figures.items() if array is not None})


def digest_to_json(digest: Digest) -> dict[str, Json]:
    kind = digest.weight_kind
    return digest._asdict() | {"weight_kind": kind and str(kind)}


def problems_to_json(of_each: Sequence[Sequence[Problem]]) -> list[dict[str, Json]]:
    return [{"dataset": i, **asdict(p)} for i, problems in enumerate(of_each) for p in problems]


def add_history(record: Record, history: Sequence[Step]) -> None:
    record.header["history_methods"] = [step.method for step in history]
    for field, dtype in [("iteration", np.int64), ("loglik", float), ("decrement", float)]:
        record.arrays[f"history_{field}"] = np.array([getattr(s, field) for s in history], dtype)
    record.arrays["history_values"] = np.array([step.values for step in history], float)


def add_keys(record: Record, name: str, keys: np.ndarray) -> None:
    """NumPy would pickle an array of objects, so those go in the header."""
    if keys.dtype.hasobject:
        record.header[name] = [key_to_json(key) for key in keys]
    else:
        record.arrays[name] = keys


def add_effects(record: Record, effects: Mapping[str, RandomEffect]) -> None:
    for i, effect in enumerate(effects.values()):
        add_keys(record, f"effect_{i}_keys", effect.keys)
        record.arrays[f"effect_{i}_mode"], record.arrays[f"effect_{i}_se"] = effect.mode, effect.se
