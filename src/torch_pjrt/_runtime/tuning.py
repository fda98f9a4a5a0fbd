"""Process and compiler settings that suit one platform only. Others get XLA's own defaults.

`_lowering/cpu` holds the lowerings that do. docs/performance.md gives the reasons.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
import torch

from torch_pjrt._runtime import client, settings

LIBRARY_CALL = "torch_pjrt_library_call"  # the shim's entry for programs, and its name in them
SUBNORMALS_CALL = "torch_pjrt_keep_subnormals"
may_call_libraries = ContextVar("may_call_libraries", default=False)

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# Outside the main thread, glibc has heaps of 64 MiB, and gives one back as soon as it is empty.
_LARGEST_KEPT_BY_THREADS = 32 << 20
_LARGEST_COPIED_ALONE = 32 << 20  # more takes one thread longer than the others would spin
_THREADS_VARIABLE = "PJRT_NPROC"
_processes_on_these_cores = 1
_keeps_freed_memory = False
_launches: list[tuple[Callable[[], Any], Future[Any]]] = []


def prepare_process(platform: str) -> None:
    """Have glibc keep freed memory. It would hand XLA's buffers back after each run, and fault them in again."""
    global _keeps_freed_memory
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.getenv("GLIBC_TUNABLES", "")
    libc = ctypes.CDLL(None)
    if platform == "cpu" and settings.malloc == "on" and not is_tuned and hasattr(libc, "gnu_get_libc_version"):
        _keeps_freed_memory = bool(libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30))


def threads() -> int:
    """How many XLA's CPU client has, which reads the same variables."""
    chosen = os.environ.get(_THREADS_VARIABLE, os.environ.get("NPROC", ""))
    return max(1, int(chosen) if chosen.isdecimal() else len(os.sched_getaffinity(0)) // _processes_on_these_cores)


@contextlib.contextmanager
def sharing_cores(processes: int) -> Iterator[None]:
    """Make the CPU client in here. Processes that each took every core would spin and wait on each other's."""
    global _processes_on_these_cores
    _processes_on_these_cores, is_chosen = processes, _THREADS_VARIABLE in os.environ
    os.environ.setdefault(_THREADS_VARIABLE, str(threads()))
    try:
        yield
    finally:
        if not is_chosen:
            del os.environ[_THREADS_VARIABLE]


def release_freed_memory() -> None:
    """What a compile leaves behind lies in other threads' heaps, where no program would reuse it."""
    if _keeps_freed_memory:
        ctypes.CDLL(None).malloc_trim(0)


def copy_on_host(target: torch.Tensor, source: torch.Tensor) -> None:
    """After a copy, OpenMP's threads spin for many milliseconds, on the cores that a program is about to need."""
    if client.platform() == "cpu" and target.is_cpu and source.is_cpu and target.nbytes <= _LARGEST_COPIED_ALONE:
        torch.ops.torch_pjrt.copy_alone.default(target, source)
    else:
        target.copy_(source)


@contextlib.contextmanager
def lowering_for(devices: Sequence[Any]) -> Iterator[None]:
    """Only a program that this package runs, on one device, may call torch's kernels: XLA cannot shard such calls."""
    token = may_call_libraries.set(len(devices) == 1 and client.platform() == "cpu")
    try:
        yield
    finally:
        may_call_libraries.reset(token)


def work_of_recording(platform: str) -> int:
    """About how many elements a device reads and writes while the host deals with one tensor of a step."""
    return 25_000 if platform == "cpu" else 2_500_000  # the second is an estimate, from 1 TB/s and 10 µs


def work_of_copying(platform: str, elements: int) -> int:
    """In the same unit: of taking an array through the host, where it is padded."""
    return 4 * work_of_recording(platform) + elements * (2 if platform == "cpu" else 200)


def prefers_own_thread(allocated_bytes: int) -> bool:
    """Whether a program on one device that allocates this much gains more from `on_this_thread` than from overlap."""
    return _keeps_freed_memory and allocated_bytes > _LARGEST_KEPT_BY_THREADS


def on_this_thread(launch: Callable[[], Any]) -> Any:
    """Run a program to its end here, where its buffers come from memory that glibc kept. Hold the device's lock.

    PJRT's CPU client runs a program on the caller's thread if a host callback launches it. Nothing else serves:
    its one switch holds for the whole client, which the user's JAX code shares, and it takes no allocator.
    """
    outcome: Future[Any] = Future()
    _launches.append((launch, outcome))
    _callback_program()().block_until_ready()
    return outcome.result()


@functools.cache
def _callback_program() -> jax.stages.Compiled:
    def run_launch() -> np.ndarray:
        launch, outcome = _launches.pop()
        try:
            outcome.set_result(launch())
        except BaseException as error:
            outcome.set_exception(error)
        return np.zeros((), bool)

    def program() -> jax.Array:
        return jax.pure_callback(run_launch, jax.ShapeDtypeStruct((), bool))

    with client.numerics():
        return jax.jit(program, out_shardings=client.sharding_of(0)).lower().compile()
