"""Makes sure of a program's memory before its launch. One that runs out has already been given its donated inputs."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from torch_pjrt._runtime import client
from torch_pjrt._runtime.forms import replaceable

SMALLEST_CHECKED = 16 << 20
_SMALLEST_REHEARSED = 1 << 20


@dataclass
class Needs:
    """The memory of one run, in bytes on each device."""

    temporary: int = 0
    allocated: int = 0  # those, and the results that take over no input's buffer
    total: int = 0  # all that, and the arguments
    buffers: tuple[int, ...] = ()  # the large ones that make up `allocated`
    rehearsed_beside: int = -1  # the most bytes that were in use when those could be allocated

    @classmethod
    def of(cls, compiled: jax.stages.Compiled, donations: int) -> "Needs":
        """The program's first `donations` results take over the buffers of inputs."""
        usage = compiled.memory_analysis()
        if usage is None:
            return cls()
        allocated = usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
        results = compiled.out_info[donations:] if allocated >= SMALLEST_CHECKED else []
        sizes = [math.prod(each.sharding.shard_shape(each.shape)) * each.dtype.itemsize for each in results]
        buffers = tuple(size for size in (usage.temp_size_in_bytes, *sizes) if size >= _SMALLEST_REHEARSED)
        return cls(usage.temp_size_in_bytes, allocated, allocated + usage.argument_size_in_bytes, buffers)


def require_fit(needs: Needs) -> None:
    """Refuse a program that can never run."""
    if needs.total > client.device_memory():
        raise torch.OutOfMemoryError(
            f"xla out of memory: it needs {needs.total >> 20} MiB, and a device has {client.device_memory() >> 20} MiB."
        )


def is_free(needs: Needs, devices: list[Any]) -> bool:
    """Return whether each of these devices can allocate what the program needs now."""
    return needs.allocated < SMALLEST_CHECKED or has_room(needs, devices)


@replaceable
def has_room(needs: Needs, devices: list[Any]) -> bool:
    reports = [_report_of(device) for device in devices]
    in_use = max(report.get("bytes_in_use", 0) for report in reports)
    room = min(report.get("bytes_limit", 1 << 62) for report in reports) - in_use
    if needs.allocated > room:
        return False
    # The room may be in small pieces, or in another process's hands. Only an allocation shows that, and the pool
    # then keeps what it got. It waits for the device, so a steady step with room to spare goes without.
    if in_use <= needs.rehearsed_beside and 2 * needs.allocated <= room:
        return True
    if not _can_allocate(needs.buffers, devices):
        return False
    needs.rehearsed_beside = max(needs.rehearsed_beside, in_use + _SMALLEST_REHEARSED)
    return True


@replaceable
def free_bytes(device: Any) -> int:
    report = _report_of(device)
    return report.get("bytes_limit", 1 << 62) - report.get("bytes_in_use", 0)


def pool_bytes(device: Any) -> int:
    """Return what the plugin has taken from the hardware, for arrays in use and for later ones."""
    report = _report_of(device)
    return max(report.get("pool_bytes", 0), report.get("bytes_in_use", 0) + report.get("bytes_reserved", 0))


def _report_of(device: Any) -> dict[str, int]:
    return device.memory_stats() or {}


def _can_allocate(sizes: tuple[int, ...], devices: list[Any]) -> bool:
    try:
        with jax.core.eval_context():
            buffers = jax.block_until_ready(_allocator(sizes, tuple(sorted(devices, key=lambda each: each.id)))())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return False
    for buffer in buffers:
        buffer.delete()
    return True


@functools.lru_cache(maxsize=256)
def _allocator(sizes: tuple[int, ...], devices: tuple[Any, ...]) -> Any:
    """Return a program that allocates these buffers on each device. It has no kernels."""
    everywhere = NamedSharding(Mesh(np.array(devices), "devices"), PartitionSpec())
    return jax.jit(lambda: [lax.empty((size,), np.uint8) for size in sizes], out_shardings=everywhere)


@replaceable
def unwritten(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    return lax.empty(shape, dtype)


@functools.lru_cache(maxsize=16)
def allocator_of(shape: tuple[int, ...], dtype: np.dtype, device: int) -> jax.stages.Compiled:
    """Return a program that gives such an array, and writes nothing to it."""
    with client.numerics():
        return jax.jit(lambda: unwritten(shape, dtype), out_shardings=client.sharding_of(device)).lower().compile()


@replaceable
def is_short_of_mappings() -> bool:
    """Return whether the process must drop programs, to have memory mappings left for new ones."""
    return False
