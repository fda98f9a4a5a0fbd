"""`torch.xla`: what `torch.cuda` is to CUDA."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._device.graphs import XLAGraph, graph, is_current_stream_capturing
from torch_pjrt._device.memory import (
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
)
from torch_pjrt._device.streams import Device as _Device
from torch_pjrt._device.streams import Event, Stream, StreamContext, current_stream, default_stream, set_stream, stream
from torch_pjrt._device.streams import after_start as _after_start
from torch_pjrt._device.streams import index_of as _index
from torch_pjrt._shim import native

__all__ = [
    "Event",
    "Stream",
    "StreamContext",
    "XLAGraph",
    "current_device",
    "current_stream",
    "default_generators",  # noqa: F822 (see __getattr__)
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "graph",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]


def __getattr__(name: str) -> Any:
    if name == "default_generators":
        return tuple(native.default_generator(index) for index in range(device_count()))
    if name == "_initialized":  # activation checkpointing replays dropout only if this is true
        return is_initialized()
    raise AttributeError(f"module 'torch.xla' has no attribute {name!r}")


def is_available() -> bool:
    """Always true: JAX has at least the CPU platform."""
    return True


def is_initialized() -> bool:
    return native.device_count() > 0 and not native.forked()


def _is_in_bad_fork() -> bool:
    return native.forked()


def device_count() -> int:
    if not native.device_count():
        _index(None)
    return native.device_count()


def current_device() -> int:
    return native.current_device()


def set_device(device: _Device) -> None:
    rank = _local_rank()
    if native.device_count() or rank is None or str(device) not in (str(rank), f"xla:{rank}"):
        native.set_device(_index(device))
    else:  # scripts do this before init_process_group, which has to be what starts the device
        _after_start.append(lambda: set_device(device))


def _local_rank() -> int | None:
    rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or ""
    return int(rank) if rank.isdecimal() else None


class device:
    """A context in which "xla" means the given device."""

    def __init__(self, device: _Device) -> None:
        self.index = _index(device)

    def __enter__(self) -> None:
        self.previous = current_device()
        native.set_device(self.index)

    def __exit__(self, *exception: object) -> None:
        native.set_device(self.previous)


@dataclass(frozen=True)
class _DeviceProperties:
    name: str
    platform: str  # "CPU", "CUDA", "TPU" or another plugin's name
    total_memory: int  # the bytes that XLA may use


def get_device_properties(device: _Device = None) -> _DeviceProperties:
    index = _index(device)
    from torch_pjrt._runtime import client

    return _DeviceProperties(client.devices()[index].device_kind, client.platform().name, client.device_memory())


def get_device_name(device: _Device = None) -> str:
    return get_device_properties(device).name


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Return whether bfloat16 works, which it always does, or else whether the hardware multiplies in it."""
    if including_emulation:
        return True
    index = _index(None)
    from torch_pjrt._runtime import client

    capability = getattr(client.devices()[index], "compute_capability", "8.0")  # only NVIDIA's GPUs have a number
    return client.platform().has_fast_halves and not capability.startswith(("5.", "6.", "7."))


@hidden_from_dynamo
def _sync(reason: str, wait: bool) -> None:
    if native.device_count():
        _index(None)  # raises in a forked child
        from torch_pjrt._record import recorder

        recorder.sync(reason, wait)


def synchronize(device: _Device = None) -> None:
    """Run this thread's pending work, on every device, and wait for it."""
    if device is not None:
        _index(device)
    _sync("torch.xla.synchronize() was called", wait=True)


def manual_seed(seed: int) -> None:
    native.default_generator(current_device()).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    native.seed_all(torch.Generator().manual_seed(int(seed)).initial_seed())


def initial_seed() -> int:
    return native.default_generator(current_device()).initial_seed()


def get_rng_state(device: _Device = "xla") -> torch.Tensor:
    return native.default_generator(_index(device)).get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = "xla") -> None:
    if not isinstance(new_state, torch.Tensor):
        raise TypeError(f"A generator's state is a tensor of bytes, but got {type(new_state).__name__}.")
    native.default_generator(_index(device)).set_state(new_state.cpu())  # torch.load may have moved it


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


@hidden_from_dynamo
def empty_cache() -> None:
    """Give back the buffers of dead tensors now, and not at the next cut."""
    if is_initialized():
        from torch_pjrt._record import recorder

        recorder.current().finish()
        native.release_dead()
