"""Runs each measurement in a process of its own, so that none inherits caches or memory from another."""

import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")


def in_new_process(function: Callable[..., T], *arguments: Any, **variables: str) -> T:
    """By default every graph goes through XLA, and nothing comes from the disk cache."""
    environment = {"TORCH_PJRT_MODE": "compile", "TORCH_PJRT_CACHE": "off", "TRANSFORMERS_VERBOSITY": "error"}
    with (
        mock.patch.dict(os.environ, environment | variables),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *arguments).result()


def seconds_of(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def median_seconds(function: Callable[[], Any], budget: float = 3.0) -> float:
    times: list[float] = []
    while len(times) < 5 or sum(times) < budget:
        times.append(seconds_of(function))
    return statistics.median(times)


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """As Markdown, a row at a time."""
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
