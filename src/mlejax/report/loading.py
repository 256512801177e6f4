"""From a saved record back to a result, which has every figure but no model and no data."""

import copyreg
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn

import numpy as np

from mlejax.data.checksums import Digest
from mlejax.diagnose.messages import Problem
from mlejax.diagnose.verdict import KINDS
from mlejax.fitting.estimates import Brief, Errors, Estimates
from mlejax.infer.covariance import inverse
from mlejax.objective.choose import Path
from mlejax.parameters.layout import Layout, Leaf
from mlejax.parameters.transforms import Interval
from mlejax.report.archive import FilePath, Json, Record, read, require_known_version, unreadable
from mlejax.report.fit import Fit, MixedFit
from mlejax.report.fits import Fits
from mlejax.report.mixed import RandomEffect
from mlejax.report.nesting import SavedLayout, filled, key_from_json
from mlejax.report.results import Results, without_data
from mlejax.solve.problem import Step


def load(path: FilePath) -> Fit | Fits:
    """The `Fit` or `Fits` that `save` wrote to `path`. Loading runs no code from the file.

    The result prints, compares, gives Wald intervals and serves as `start`. It holds neither
    the model nor the data, so profiles, refits and the like raise `InputError`, as does a
    file that is truncated or comes from a newer version.
    """
    record = read(path)
    try:
        return restored(record)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise unreadable(path, repr(error)) from error


def unpickled(header: dict[str, Json], arrays: dict[str, np.ndarray]) -> Fit | Fits:
    """Pickles refer to this function, so it keeps its name and its module."""
    require_known_version(header, "This pickled fit")
    return restored(Record(header, {name: np.asarray(array) for name, array in arrays.items()}))


def _reduced(result: Results) -> tuple[Callable[..., Results], tuple[Json, ...]]:
    """A pickle holds what a saved file does: compiled code and data stay behind."""
    return unpickled, tuple(result.record())


for _kind in Fit, MixedFit, Fits:
    copyreg.pickle(_kind, _reduced)


def restored(record: Record) -> Fit | Fits:
    header = record.header
    problems: dict[int, tuple[Problem, ...]] = defaultdict(tuple)
    for p in header["problems"]:
        problems[p["dataset"]] += (Problem(p["kind"], tuple(p["params"]), p["message"]),)
    common: dict[str, Json] = {
        "title": header["title"],
        "path": Path(header["path"]["name"], header["path"]["reason"]),
        "estimates": replace(_estimates(record), notes=dict(problems)),
        "coding": header.get("coding", {}),
        "known_digest": _digest(header["sample"]),
    }
    if header["result"] == "fits":
        digests = tuple(map(_digest, header.get("samples", ())))
        return Fits(**common, keys=_keys(record, "keys"), known_digests=digests)
    common["estimates"] = replace(common["estimates"], history=_history(record))
    common["problems"] = problems[0]
    return MixedFit(**common, **_integration(record)) if "integration" in header else Fit(**common)


def _layout(record: Record) -> Layout:
    leaves, first = {}, 0
    for parameter in record.header["parameters"]:
        label, shape = parameter["label"], parameter["shape"]
        own = slice(first, first + math.prod(shape))
        lower, upper = record.arrays["limits"][:, own]
        leaves[label] = Leaf(label, lower.reshape(shape), Interval(lower, upper), None, own, own)
        first = own.stop
    names, nesting = tuple(record.header["names"]), record.header["nesting"]
    return SavedLayout(filled(nesting, dict.fromkeys(leaves, 0.0)), leaves, names, nesting)


@dataclass(frozen=True, eq=False)
class _SavedEstimates(Estimates):
    """The matrices are read as they were saved, where a fresh fit works them out."""

    matrices: dict[str, np.ndarray]
    saved_independent: np.ndarray

    def one(self, i: int) -> Estimates:
        matrices = {name: matrix[[i]] for name, matrix in self.matrices.items()}
        return Estimates.one(replace(self, matrices=matrices), i)

    @property
    def model_cov(self) -> np.ndarray:
        if self.information is None or not self.is_independent.all():
            raise without_data("This test")
        return inverse(self.information, self.brief.errors > 0)

    @property
    def is_independent(self) -> np.ndarray:
        return self.saved_independent

    @cached_property
    def cov(self) -> np.ndarray | None:
        return self.matrices.get("cov")

    @cached_property
    def information(self) -> np.ndarray | None:
        return self.matrices.get("information")

    @cached_property
    def gradient(self) -> np.ndarray:
        return self.matrices["gradient"]


def _estimates(record: Record) -> Estimates:
    header, arrays = record
    _check_shapes(record)
    causes = np.array([KINDS.tolist().index(status) for status in header["statuses"]], np.int8)
    brief = Brief(
        values=arrays["values"],
        errors=arrays["errors"],
        causes=causes[arrays["status"]],
        iterations=arrays["iterations"],
        redundant=header["free_count"] - arrays["nparams"],
    )
    return _SavedEstimates(
        layout=_layout(record),
        brief=brief,
        details=_no_details,
        fixed=arrays["fixed"],
        free_count=header["free_count"],
        loglik=arrays["loglik"],
        nobs=arrays["nobs"],
        penalty=arrays.get("penalty"),
        cov_type=header["cov_type"],
        errors_kind=_errors_kind(header),
        saved_independent=arrays["independent"],
        matrices={key: arrays[key] for key in ("cov", "information", "gradient") if key in arrays},
    )


def _errors_kind(header: dict[str, Json]) -> Errors:
    """A file without that entry has the kind in the first word of its `cov_type`."""
    by_word = {"not": "none", "observed": "observed", "outer": "opg", "sandwich,": "robust"}
    kind = header.get("errors_kind") or by_word.get(header["cov_type"].split()[0], "dependent")
    return Errors(kind)


def _no_details() -> NoReturn:
    raise without_data("This")


def _check_shapes(record: Record) -> None:
    count, size = len(record.arrays["loglik"]), len(record.header["names"])
    shapes = {
        (count,): ["nobs", "nparams", "iterations"],
        (size,): ["fixed", "independent"],
        (2, size): ["limits"],
        (count, size): ["values", "errors", "status", "gradient"],
        (count, size, size): record.arrays.keys() & {"cov", "information"},
    }
    for shape, names in shapes.items():
        for name in names:
            if record.arrays[name].shape != shape:
                raise ValueError(f"{name} should have shape {shape}")


def _digest(saved: dict[str, Json]) -> Digest:
    return Digest(**{name: saved[name] for name in saved.keys() & Digest._fields})


def _history(record: Record) -> tuple[Step, ...]:
    iterations, logliks, decrements, values = (
        record.arrays[f"history_{field}"].tolist()
        for field in ("iteration", "loglik", "decrement", "values")
    )
    methods = record.header["history_methods"]
    return tuple(map(Step, iterations, logliks, decrements, methods, map(tuple, values)))


def _integration(record: Record) -> dict[str, Json]:
    saved, arrays = record.header["integration"], record.arrays
    effects = {
        name: RandomEffect(
            _keys(record, f"effect_{i}_keys"), arrays[f"effect_{i}_mode"], arrays[f"effect_{i}_se"]
        )
        for i, name in enumerate(saved["effects"])
    }
    return {
        "quadrature": saved["quadrature"],
        "reml": tuple(saved["reml"]),
        "groups": saved["groups"],
        "known_effects": effects,
    }


def _keys(record: Record, name: str) -> np.ndarray:
    if name in record.arrays:
        return record.arrays[name]
    return np.fromiter(map(key_from_json, record.header[name]), object)
