"""Compare the answers, and print the figures as Markdown."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from benchmarks.workload import Answer, Measurement

TOLERANCE = 2e-3  # in standard errors for estimates, relative for errors
PACKAGES = (
    "mlejax jax numpy scipy optimistix statsmodels glum scikit-learn iminuit numba-stats torch"
)


def describe_machine(with_card: bool) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    hardware = [
        names[0] if names else platform.machine(),
        f"{os.cpu_count()} cores",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
    ]
    if with_card:
        hardware.append(f"JAX device: {jax.devices()[0].device_kind}")
    installed = {package.name: package.version for package in metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in PACKAGES.split() if name in installed]
    return f"{', '.join(hardware)}. Python {platform.python_version()}, {', '.join(versions)}."


def solved(answer: Answer) -> np.ndarray:
    return np.isfinite(np.atleast_2d(answer.estimates + answer.errors)).all(axis=1)


def agreement(answer: Answer, reference: Answer) -> str:
    """The largest gaps between two answers, over the datasets that both solved."""
    count = min(len(solved(answer)), len(solved(reference)))
    both = solved(answer)[:count] & solved(reference)[:count]
    if not both.any():
        return "**nothing to compare**"
    estimates, errors, expected, expected_errors = (
        np.atleast_2d(values)[:count][both]
        for values in (answer.estimates, answer.errors, reference.estimates, reference.errors)
    )
    distance = (np.abs(estimates - expected) / expected_errors).max(axis=1)
    error_gap = np.abs(errors / expected_errors - 1).max(axis=1)
    gaps = f"{distance.max():.0e} SE, errors {error_gap.max():.0e}"
    differing = np.sum(np.maximum(distance, error_gap) > TOLERANCE)
    if not differing:
        return f"yes ({gaps})"
    if count == 1:
        return f"**no** ({gaps})"
    return f"**{differing:,} of {both.sum():,} differ** (up to {gaps})"


def records(results: list[Measurement], size: int) -> list[dict[str, Any]]:
    """One record a contender, measured against the first that answered: mlejax, unless it fails."""
    baseline = next((result for result in results if result.answer is not None), None)
    rows = []
    for result in results:
        ratio, agrees, notes = None, "", list(result.notes)
        if result.answer is not None:
            ratio = result.warm / baseline.warm
            if result is baseline:
                agrees = "baseline"
            elif result.same_answer:
                agrees = agreement(result.answer, baseline.answer)
            done = solved(result.answer)
            if result.answer.estimates.ndim == 2:
                notes.insert(0, f"{size / result.warm:,.0f} fits/s")
            if not done.all():
                notes.append(f"**{np.sum(~done):,} of {len(done):,} without errors**")
        rows.append(
            {
                "contender": result.contender,
                "first_s": result.first,
                "warm_s": result.warm,
                "memory_mb": None if result.memory is None else result.memory / 1e6,
                "ratio": ratio,
                "agrees": agrees,
                "notes": "; ".join(notes),
            }
        )
    return rows


def table(rows: list[dict[str, Any]]) -> str:
    formats = {"first_s": ",.2f", "warm_s": ",.3f", "memory_mb": ",.0f", "ratio": ",.1f"}
    lines = [
        "| | First call, s | Warm, s | Peak above data, MB | Warm ratio | Agrees | Notes |",
        "|---|--:|--:|--:|--:|---|---|",
    ]
    for row in rows:
        cells = (
            "" if value is None else format(value, formats.get(key, ""))
            for key, value in row.items()
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
