"""Time contenders, each in a process of its own."""

import faulthandler
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

import mlejax as mle
from benchmarks.catalogue import WORKLOADS
from benchmarks.workload import Contender, Data, Measurement, Run, Workload

MOST_REPEATS = 5
ENOUGH_SECONDS = 2.0  # no further repeat starts once the warm calls have taken this long
TOO_SLOW_TO_REPEAT = 20.0
GIVE_UP_SECONDS = 240


def measure(workload: Workload, size: int, only: str) -> list[Measurement]:
    """Measure the contenders whose name contains `only`."""
    names = [contender.name for contender in workload.contenders if only in contender.name]
    if not names:
        return []
    if workload.placements:
        return _in_fresh_process(_measure_on_card, workload.name, size, names)
    with tempfile.TemporaryDirectory() as folder:
        # Simulating elsewhere keeps its temporaries out of every contender's peak memory.
        failure = _in_fresh_process(_save_data, workload.name, size, Path(folder))
        return failure or [
            replace(result, contender=name)
            for name in names
            for result in _in_fresh_process(_measure_alone, workload.name, size, name, Path(folder))
        ]


def _in_fresh_process(job: Callable[..., Any], *arguments: Any) -> Any:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=_exit_if_stuck) as pool:
        try:
            return pool.submit(job, *arguments).result()
        except BrokenProcessPool:
            return [Measurement("all", notes=("failed: the process died or ran out of time",))]


def _exit_if_stuck() -> None:
    faulthandler.dump_traceback_later(GIVE_UP_SECONDS, exit=True)


def _save_data(name: str, size: int, folder: Path) -> None:
    """Save arrays as they are, and an iterator of tables as one Parquet file."""
    for key, value in WORKLOADS[name].simulate(np.random.default_rng(0), size).items():
        if isinstance(value, np.ndarray):
            np.save(folder / key, value)
            continue
        import pyarrow.parquet as pq

        first = next(value)
        with pq.ParquetWriter(folder / f"{key}.parquet", first.schema) as writer:
            writer.write_table(first)
            for table in value:
                writer.write_table(table)


def _measure_alone(name: str, size: int, contender: str, folder: Path) -> list[Measurement]:
    workload = WORKLOADS[name]
    paths = {path.stem: str(path) for path in folder.glob("*.parquet")}
    data = {path.stem: np.load(path) for path in folder.glob("*.npy")} | paths
    [chosen] = [each for each in workload.contenders if each.name == contender]
    result = _attempt(chosen, data, size, _watch_host_memory)
    if result.answer is not None and paths:
        note = f"whole process peaked at {_host_peak() / 1e6:,.0f} MB"
        result = replace(result, notes=(*result.notes, note))
    if result.answer is not None and result.answer.status is not None and workload.audit:
        result = replace(result, notes=(*result.notes, workload.audit(data, result.answer)))
    return [result]


def _measure_on_card(name: str, size: int, contenders: list[str]) -> list[Measurement]:
    """Share one process, since starting a GPU and filling it takes longer than the fits."""
    workload = WORKLOADS[name]
    on_card = jax.block_until_ready(workload.simulate(np.random.default_rng(0), size))
    placed = {"card": on_card, "host": jax.device_get(on_card)}
    return [
        replace(
            _attempt(contender, placed[placement], size, _watch_card_memory(contender)),
            placement=placement,
        )
        for contender in workload.contenders
        if contender.name in contenders
        for placement in workload.placements
    ]


PeakSince = Callable[[], int | None]


def _attempt(
    contender: Contender, data: Data, size: int, watch_memory: Callable[[], PeakSince]
) -> Measurement:
    try:
        run = contender.prepare(data)
        peak = watch_memory()
        result = _time(contender, run, size)
        mle.free_device_memory()
        return replace(result, memory=peak())
    except ModuleNotFoundError as error:
        return Measurement(contender.name, notes=(f"{error.name} is not installed",))
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        return Measurement(contender.name, notes=(f"failed: {type(error).__name__}: {reason}",))


def _time(contender: Contender, run: Run, size: int) -> Measurement:
    warnings.simplefilter("ignore")  # what they warn of shows in the table as unsolved
    began = time.perf_counter()
    answer = run()
    first = time.perf_counter() - began
    answer = answer() if callable(answer) else answer

    repeats: list[float] = []
    while (
        first < TOO_SLOW_TO_REPEAT and len(repeats) < MOST_REPEATS and sum(repeats) < ENOUGH_SECONDS
    ):
        mle.free_device_memory()  # each call from host memory must send the data again
        began = time.perf_counter()
        run()
        repeats.append(time.perf_counter() - began)
    warm = min(repeats, default=first)
    notes = [] if repeats else ["run once, so warm is the first call"]

    done = len(answer.estimates) if answer.estimates.ndim == 2 else size
    if done < size:
        notes.append(f"scaled from {done:,} datasets")
        first += warm * (size / done - 1)
        warm *= size / done
    return Measurement(
        contender.name, answer, first, warm, notes=tuple(notes), same_answer=contender.same_answer
    )


def _host_peak() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _watch_host_memory() -> PeakSince:
    before = psutil.Process().memory_info().rss
    return lambda: _host_peak() - before


def _watch_card_memory(contender: Contender) -> Callable[[], PeakSince]:
    if jax.default_backend() == "cpu":
        return lambda: lambda: None
    return _watch_torch_memory if "PyTorch" in contender.name else _watch_jax_memory


def _watch_jax_memory() -> PeakSince:
    """JAX cannot reset its peak, so one that stays below an earlier peak is unknown."""
    statistics = jax.devices()[0].memory_stats
    before = statistics()

    def peak() -> int | None:
        highest = statistics()["peak_bytes_in_use"]
        return highest - before["bytes_in_use"] if highest > before["peak_bytes_in_use"] else None

    return peak


def _watch_torch_memory() -> PeakSince:
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    def peak() -> int:
        torch.cuda.empty_cache()  # leave the card to the next contender
        return torch.cuda.max_memory_allocated() - before

    return peak
