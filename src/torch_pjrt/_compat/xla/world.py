"""The processes of a torch_xla job. Each is one replica, unless the script has called `use_spmd`.

They are no group of torch.distributed's, since the script may want to start the default one itself.
"""

import functools
import os
import sys
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TextIO

import torch.distributed as dist

from torch_pjrt._private import internals
from torch_pjrt._runtime import platform

launch_store: dist.Store | None = None  # in the processes that `launch` started
_is_spmd = False


def use_spmd(auto: bool = False) -> None:
    global _is_spmd
    if auto:
        raise NotImplementedError("There is no automatic sharding. Use torch_pjrt.spmd.shard_module.")
    _is_spmd = True


def is_spmd() -> bool:
    return _is_spmd or os.environ.get("XLA_USE_SPMD") == "1"


def process_index() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def local_ordinal() -> int:
    return int(os.environ.get("LOCAL_RANK", process_index()))


def local_process_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", process_count()))


def global_ordinal() -> int:
    return 0 if is_spmd() else process_index()


def world_size() -> int:
    return 1 if is_spmd() else process_count()


get_ordinal, get_local_ordinal, xrt_world_size = global_ordinal, local_ordinal, world_size


def is_master_ordinal(local: bool = True) -> bool:
    return (local_ordinal() if local else process_index()) == 0


def master_print(*values: Any, fd: TextIO | None = None, local: bool = False, flush: bool = False) -> None:
    if is_master_ordinal(local):
        print(*values, file=fd or sys.stdout, flush=flush)


def rendezvous_handler(timeout: timedelta = dist.default_pg_timeout) -> Iterator[tuple[dist.Store, int, int]]:
    """Serve `init_method="xla://"`."""
    yield dist.PrefixStore("default", _store(timeout)), process_index(), process_count()


def _store(timeout: timedelta) -> dist.Store:
    if launch_store is not None:
        return launch_store
    if dist.is_initialized():
        return internals.get_default_store()
    return dist.HashStore() if process_count() == 1 else next(dist.rendezvous("env://", timeout=timeout))[0]


def start() -> list[Any]:
    """Start the device, together with the job's other processes. Returns a device of each."""
    return _start(process_index(), process_count())


@functools.cache
def _start(rank: int, size: int) -> list[Any]:
    from torch_pjrt._distributed import cluster
    from torch_pjrt._runtime import client

    for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
        if os.environ.get(name, "0") != "0":
            warnings.warn(f"{name} has no effect. Use model.bfloat16(), or torch.autocast.", stacklevel=4)
    wanted = os.environ.get("PJRT_DEVICE", "").upper()
    if wanted:
        client.prefer_platform(wanted.lower())
    timeout = dist.default_pg_timeout
    devices = cluster.connect(dist.PrefixStore("torch_xla", _store(timeout)), rank, size, timeout)
    if wanted and wanted != device_type_of(devices[rank]):
        raise RuntimeError(f"PJRT_DEVICE is {wanted}, but JAX runs on {devices[rank].platform}. Check JAX_PLATFORMS.")
    return devices


def device_type_of(device: Any) -> str:
    return platform.named(device.platform).name
