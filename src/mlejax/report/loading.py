"""From a saved record back to a result, which has every figure but no model and no data."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlejax.data.digest import Digest
from mlejax.diagnose.messages import Problem
from mlejax.diagnose.verdict import KINDS
from mlejax.fitting.estimates import Brief, Estimates
from mlejax.infer.source import without_source
from mlejax.parameters.layout import Layout, Leaf
from mlejax.parameters.transforms import Interval
from mlejax.report.archive import FilePath, Record, read, require_known_version, unreadable
from mlejax.report.fit import Fit
from mlejax.report.fits import Fits
from mlejax.report.mixed import MixedFit, RandomEffect
from mlejax.report.nesting import SavedLayout, filled, key_from_json
from mlejax.report.results import Path
from mlejax.solve.problem import Step


def load(path: FilePath) -> Any:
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


def unpickled(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Fit | Fits:
    """Pickles refer to this function, so it keeps its name and its module."""
    require_known_version(header, "This pickled fit")
    return restored(Record(header, {name: np.asarray(array) for name, array in arrays.items()}))


def restored(record: Record) -> Fit | Fits:
    header = record.header
    problems: dict[int, tuple[Problem, ...]] = defaultdict(tuple)
    for p in header["problems"]:
        problems[p["dataset"]] += (Problem(p["kind"], tuple(p["params"]), p["message"]),)
    common: dict[str, Any] = {
        "title": header["title"],
        "path": Path(header["path"]["name"], header["path"]["reason"]),
        "cov_type": header["cov_type"],
        "_estimates": _estimates(record),
        "_sample": _digest(header["sample"]),
    }
    if header["result"] == "fits":
        unknown = Digest(header["sample"]["weight_kind"])
        return Fits(
            **common,
            keys=_keys(record, "keys"),
            _problems_of=lambda i: problems.get(i, ()),
            _sample_of=lambda i: _digest(header["samples"][i]) if "samples" in header else unknown,
        )
    common |= {"problems": problems[0], "history": _history(record)}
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
        own = super().one(i)
        matrices = {name: matrix[[i]] for name, matrix in self.matrices.items()}
        parts = {name: getattr(own, name) for name in ("brief", "loglik", "nobs", "penalty")}
        return replace(self, matrices=matrices, **parts)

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
        saved_independent=arrays["independent"],
        matrices={key: arrays[key] for key in ("cov", "information", "gradient") if key in arrays},
    )


def _no_details() -> Any:
    raise without_source("This")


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


def _digest(saved: dict[str, Any]) -> Digest:
    return Digest(*(saved[name] for name in Digest._fields))


def _history(record: Record) -> tuple[Step, ...]:
    iterations, logliks, decrements, values = (
        record.arrays[f"history_{field}"].tolist()
        for field in ("iteration", "loglik", "decrement", "values")
    )
    methods = record.header["history_methods"]
    return tuple(map(Step, iterations, logliks, decrements, methods, map(tuple, values)))


def _integration(record: Record) -> dict[str, Any]:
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
        "_find_effects": lambda: effects,
    }


def _keys(record: Record, name: str) -> np.ndarray:
    if name in record.arrays:
        return record.arrays[name]
    return np.fromiter(map(key_from_json, record.header[name]), object)
