"""How much of the host's memory is free."""

import contextlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from torch_pjrt._platforms.cpu import allocator
from torch_pjrt._runtime.memory import Needs

_CGROUP = Path("/sys/fs/cgroup")


def total() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def has_room(needs: Needs, devices: list[Any]) -> bool:
    nbytes = needs.allocated * len(devices)
    try:
        np.empty(nbytes, np.uint8)  # finds the process's own limits. Its pages are never touched.
    except MemoryError:
        return False
    if nbytes <= free_on_host():
        return True
    allocator.release_freed_memory()
    return nbytes <= free_on_host()


def is_short_of_mappings() -> bool:
    """Return whether over half are used. Each kernel for the CPU takes three, and XLA aborts if there are none."""
    return 2 * Path("/proc/self/maps").read_bytes().count(b"\n") > int(Path("/proc/sys/vm/max_map_count").read_text())


def free_on_host() -> int:
    """Linux grants more than it has, and then kills the process that uses it."""
    free = _figures(Path("/proc/meminfo"))["MemAvailable:"] << 10
    with contextlib.suppress(OSError, ValueError):  # there is no container, or it has no limit
        room = int((_CGROUP / "memory.max").read_text()) - int((_CGROUP / "memory.current").read_text())
        free = min(free, room + _figures(_CGROUP / "memory.stat")["file"])
    return free


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
