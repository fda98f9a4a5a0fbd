"""Has glibc keep the memory that programs free, and runs large programs where they can reuse it."""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from torch_pjrt._runtime import client, settings

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# Outside the main thread, glibc has heaps of 64 MiB, and gives one back as soon as it is empty.
_LARGEST_KEPT_BY_THREADS = 32 << 20
_keeps_freed_memory = False
_launches: list[tuple[Callable[[], Any], Future[Any]]] = []


def keep_freed_memory() -> None:
    """Have glibc keep freed memory. It would hand XLA's buffers back after each run, and fault them in again."""
    global _keeps_freed_memory
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.getenv("GLIBC_TUNABLES", "")
    libc = ctypes.CDLL(None)
    if settings.malloc == "on" and not is_tuned and hasattr(libc, "gnu_get_libc_version"):
        _keeps_freed_memory = bool(libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30))


def release_freed_memory() -> None:
    """What a compile leaves behind lies in other threads' heaps, where no program would reuse it."""
    if _keeps_freed_memory:
        ctypes.CDLL(None).malloc_trim(0)


def prefers_own_thread(allocated_bytes: int) -> bool:
    """Return whether a program that allocates this much gains more from `on_this_thread` than from overlap."""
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
