"""Process and compiler settings that suit one platform only. Others get XLA's own defaults."""

import ctypes
import os

from torch_pjrt._runtime import settings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8


def prepare_process(platform: str) -> None:
    """Have glibc keep freed memory. It would hand XLA's buffers back after each run, and fault them in again."""
    users_choice = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get(
        "GLIBC_TUNABLES", ""
    )
    libc = ctypes.CDLL(None)
    if platform == "cpu" and settings.malloc == "on" and not users_choice and hasattr(libc, "gnu_get_libc_version"):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def compile_options(platform: str) -> dict[str, bool | int | float | str]:
    if platform != "cpu":
        return {}
    return {
        "xla_cpu_use_fusion_emitters": False,  # compiles a third faster, and runs no slower
        "xla_cpu_enable_fast_min_max": False,  # or maximum and minimum lose NaN
    }
