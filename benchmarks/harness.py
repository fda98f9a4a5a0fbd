"""Runs each measurement in a process of its own, so that none inherits caches or memory from another."""

import ctypes
import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")
# Every graph goes through XLA, and nothing comes from the disk cache.
DEFAULTS = {"TORCH_PJRT_MODE": "compile", "TORCH_PJRT_CACHE": "off", "TRANSFORMERS_VERBOSITY": "error"}
PAUSE = 0.03  # seconds, in which the threads of the runner before stop spinning


def in_new_process(function: Callable[..., T], *arguments: Any, **variables: str) -> T:
    with (
        mock.patch.dict(os.environ, DEFAULTS | variables),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *arguments).result()


def resident_process(imported: list[str], **variables: str) -> ProcessPoolExecutor:
    """It keeps its state between calls. It starts with the modules in `imported`, which are loaded once for all."""
    multiprocessing.set_forkserver_preload(imported)
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), _set_variables, (DEFAULTS | variables,))


def _set_variables(variables: dict[str, str]) -> None:
    os.environ.update(variables)


def in_turns(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each timer's seconds in each round. Every round starts with another, so that drift falls on all alike."""
    names, times = list(timers), {name: list[float]() for name in timers}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            time.sleep(PAUSE)
            times[name].append(timers[name]())
    return times


def ratios(baseline: Sequence[float], times: Sequence[float]) -> list[float]:
    return [theirs / ours for theirs, ours in zip(baseline, times, strict=True)]


def with_spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def seconds_of(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def median_seconds(function: Callable[[], Any], budget: float = 3.0, fewest: int = 5) -> float:
    times: list[float] = []
    while len(times) < fewest or sum(times) < budget:
        times.append(seconds_of(function))
    return statistics.median(times)


def keep_freed_memory() -> None:
    """The allocator settings that the device makes. Importing the package for them would add to a peer's memory."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(mmap_max, 0)
    ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """As Markdown, a row at a time."""
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
