"""The PJRT devices, and the JAX settings under which our own JAX code runs."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding, make_single_device_sharding

from torch_pjrt._private import internals
from torch_pjrt._runtime import peers
from torch_pjrt._runtime.metrics import counts
from torch_pjrt._runtime.platform import Platform, named

_SMALLEST_UNCACHED = 1 << 12  # bytes. Avoiding JAX's cache would slow the read of a loss or a token.


@functools.cache
def devices() -> tuple[Any, ...]:
    if os.environ.get("PJRT_DEVICE", "").upper() == "CPU":  # it keeps a program off the accelerator, as in torch_xla
        prefer_platform("cpu")
    return tuple(jax.local_devices())


def prefer_platform(name: str) -> None:
    """Unless the user has told JAX which to take. On a TPU's host, importing JAX sets "tpu,cpu" by itself."""
    if not os.environ.get("JAX_PLATFORMS") and jax.config.values["jax_platforms"] in (None, "", "tpu,cpu"):
        jax.config.update("jax_platforms", name)


@functools.cache
def platform() -> Platform:
    return named(devices()[0].platform)


@functools.cache
def sharding_of(index: int) -> Sharding:
    return make_single_device_sharding(devices()[index])


@functools.cache
def device_memory() -> int:
    return platform().device_memory(devices()[0])


def total_memory() -> int:
    """Return the bytes that one tensor can take, if it is sharded over every device."""
    return device_memory() * (jax.process_count() if platform().is_host else jax.device_count())


@contextlib.contextmanager
def numerics() -> Iterator[None]:
    """Pin, for this thread only, each JAX setting that would change what a lowering computes."""
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.threefry_partitionable(True),
        jax.disable_jit(False),
    ):
        yield


def put(array: np.ndarray | jax.Array, sharding: Sharding) -> jax.Array:
    """Place `array`, which nobody may change afterwards: on the CPU platform the result can alias it."""
    if type(array) is np.ndarray and type(sharding) is SingleDeviceSharding:  # `device_put` is much slower
        kind = jax.core.ShapedArray(array.shape, array.dtype)
        return internals.batched_device_put(kind, sharding, [array], list(sharding.device_set), enable_x64=True)
    with jax.enable_x64(True), jax.core.eval_context():
        is_local = isinstance(array, np.ndarray) or array.is_fully_addressable
        if is_local and sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        if isinstance(array, jax.Array) and devices_of(array.sharding) == devices_of(sharding):
            peers.require_agreement(devices_of(sharding), "reshard a tensor", (array.aval, sharding))
            return jax.device_put(array, sharding)
        host = to_host(array)  # each process has all of it, and takes its own parts
        return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index or ...])


def to_host(array: Any) -> np.ndarray:
    """Return all of the array. If some of it lies in other processes, they have to ask for it too."""
    if isinstance(array, np.ndarray):
        return np.asarray(array, order="C")
    if type(array.sharding) is not SingleDeviceSharding and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        holders = devices_of(array.sharding)
        peers.require_agreement(holders, "read a tensor that is split between them", array.aval)
        with jax.enable_x64(True), jax.core.eval_context():
            array = jax.device_put(array, NamedSharding(Mesh(np.array(holders), "devices"), PartitionSpec()))
    if array.aval.size * array.dtype.itemsize >= _SMALLEST_UNCACHED:
        # JAX would keep the host's copy for as long as the array lives. Another array over the same buffers gets it.
        with jax.enable_x64(True):
            parts = [shard.data for shard in array.addressable_shards]
            array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)
    return np.asarray(array, order="C")


def devices_of(sharding: Any) -> tuple[Any, ...]:
    """Return the devices, in the order in which a program's partitions get them."""
    return internals.device_assignment(sharding)


def count_upload(nbytes: int) -> None:
    counts.uploads += 1
    counts.uploaded_bytes += nbytes


def count_download(nbytes: int) -> None:
    counts.downloads += 1
    counts.downloaded_bytes += nbytes
