"""Makes sure of a program's memory before its launch. One that runs out has already been given its donated inputs."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from torch_pjrt._runtime import client, tuning

SMALLEST_CHECKED = 16 << 20
_CGROUP = Path("/sys/fs/cgroup")


class Needs(NamedTuple):
    """Of one run, in bytes on each device."""

    temporary: int
    allocated: int  # those, and the results that take over no input's buffer
    total: int  # all that, and the arguments

    @classmethod
    def of(cls, compiled: jax.stages.Compiled) -> "Needs":
        usage = compiled.memory_analysis()
        if usage is None:
            return cls(0, 0, 0)
        allocated = usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
        return cls(usage.temp_size_in_bytes, allocated, allocated + usage.argument_size_in_bytes)


def require_fit(needs: Needs) -> None:
    """Refuse a program that can never run."""
    if needs.total > client.device_memory():
        raise torch.OutOfMemoryError(
            f"xla out of memory: it needs {needs.total >> 20} MiB, and a device has {client.device_memory() >> 20} MiB."
        )


def is_free(nbytes: int, devices: list[Any]) -> bool:
    """Whether each of these devices can allocate this much now."""
    if client.platform() != "cpu":
        reports = [device.memory_stats() or {} for device in devices]
        return all(nbytes + report.get("bytes_in_use", 0) <= report.get("bytes_limit", 1 << 62) for report in reports)
    nbytes *= len(devices)
    try:
        np.empty(nbytes, np.uint8)  # finds the process's own limits. Its pages are never touched.
    except MemoryError:
        return False
    if nbytes <= _free_on_host():
        return True
    tuning.release_freed_memory()
    return nbytes <= _free_on_host()


def is_short_of_mappings() -> bool:
    """Return whether over half are used. Each kernel for the CPU takes three, and XLA aborts if there are none."""
    return 2 * Path("/proc/self/maps").read_bytes().count(b"\n") > int(Path("/proc/sys/vm/max_map_count").read_text())


def _free_on_host() -> int:
    """Linux grants more than it has, and then kills the process that uses it."""
    free = _figures(Path("/proc/meminfo"))["MemAvailable:"] << 10
    with contextlib.suppress(OSError, ValueError):  # there is no container, or it has no limit
        room = int((_CGROUP / "memory.max").read_text()) - int((_CGROUP / "memory.current").read_text())
        free = min(free, room + _figures(_CGROUP / "memory.stat")["file"])
    return free


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
