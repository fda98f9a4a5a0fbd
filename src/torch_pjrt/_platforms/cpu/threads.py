"""Shares the cores between XLA's threads, OpenMP's and those of other processes."""

import contextlib
import os
from collections.abc import Iterator

import torch

from torch_pjrt._shim import native

_SMALLEST_SHARED_PROGRAM = 1 << 20  # bytes. A smaller one is not worth starting those threads again.
_LARGEST_COPIED_ALONE = 32 << 20  # more takes one thread longer than the others would spin
_THREADS_VARIABLE = "PJRT_NPROC"
_share: list[int] | None = None  # the cores that fall to this process, if others may use the same ones


def count() -> int:
    """Return how many threads XLA's CPU client has, which reads the same variables."""
    chosen = os.environ.get(_THREADS_VARIABLE, os.environ.get("NPROC", ""))
    return max(1, int(chosen) if chosen.isdecimal() else len(os.sched_getaffinity(0) if _share is None else _share))


@contextlib.contextmanager
def sharing_cores(place: int, processes: int) -> Iterator[None]:
    """Make the CPU client in here. Processes that each took every core would spin and wait on each other's."""
    global _share
    cores, is_chosen = sorted(os.sched_getaffinity(0)), _THREADS_VARIABLE in os.environ
    if processes > 1 and not is_chosen:
        _share = cores[place * (size := len(cores) // processes) :][:size]
    os.environ.setdefault(_THREADS_VARIABLE, str(count()))
    try:
        yield
    finally:
        if not is_chosen:
            del os.environ[_THREADS_VARIABLE]


def keep_to_share() -> None:
    """Linux pulls ranks that wake each other onto one core. OpenMP's threads must fit, as they spin for each other."""
    if _share is not None and max(torch.get_num_threads(), count()) <= len(_share):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError):  # it may have ended, or a sandbox may forbid this
                os.sched_setaffinity(int(thread), _share)


def copy_on_host(target: torch.Tensor, source: torch.Tensor) -> None:
    """After a copy, OpenMP's threads spin for many milliseconds, on the cores that a program is about to need."""
    if target.is_cpu and source.is_cpu and target.nbytes <= _LARGEST_COPIED_ALONE:
        torch.ops.torch_pjrt.copy_alone.default(target, source)
    else:
        target.copy_(source)


def make_room_for(allocated_bytes: int) -> None:
    """The user's CPU ops, such as those that made a batch, leave OpenMP's threads spinning too."""
    if allocated_bytes >= _SMALLEST_SHARED_PROGRAM:
        native.rest_openmp()
