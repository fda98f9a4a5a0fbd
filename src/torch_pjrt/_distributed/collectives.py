"""XLA's collectives between one device of each rank.

Each is a program of its own, and not a node on the tape: ranks may cut their tapes differently.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from torch_pjrt._device import arrays
from torch_pjrt._distributed import shards
from torch_pjrt._record import recorder
from torch_pjrt._runtime import client, executables, watchdog
from torch_pjrt._runtime.metrics import counts

_AXIS = "ranks"
_UNSIGNED = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}
_FOLDS: dict[str, Any] = {
    "SUM": jnp.add,
    "AVG": jnp.add,
    "PRODUCT": jnp.multiply,
    "MIN": jnp.minimum,
    "MAX": jnp.maximum,
    "BAND": jnp.bitwise_and,
    "BOR": jnp.bitwise_or,
    "BXOR": jnp.bitwise_xor,
}


def check_reduction(name: str, dtype: torch.dtype) -> None:
    is_inexact = dtype.is_floating_point or dtype.is_complex
    if name not in _FOLDS:
        raise NotImplementedError(f'The backend "xla" has no ReduceOp.{name}.')
    if is_inexact if name.startswith("B") else name == "AVG" and not is_inexact:
        raise TypeError(f"ReduceOp.{name} cannot reduce tensors of {dtype}.")


def _sum(collective: Callable[[Array], Array], x: Array, name: str) -> Array:
    total = collective(x)
    return total / lax.axis_size(_AXIS) if name == "AVG" else total


def all_reduce(x: Array, name: str) -> Array:
    if name in ("SUM", "AVG") and x.dtype != np.bool_:
        return _sum(lambda x: lax.psum(x, _AXIS), x, name)
    # XLA has no collective for some of the others, and its minimum and maximum can lose NaN.
    return functools.reduce(_FOLDS[name], jnp.split(all_gather(x), lax.axis_size(_AXIS)))


def reduce_scatter(x: Array, name: str) -> Array:
    if name in ("SUM", "AVG") and x.dtype != np.bool_:
        return _sum(lambda x: lax.psum_scatter(x, _AXIS, tiled=True), x, name)
    return functools.reduce(_FOLDS[name], jnp.split(all_to_all(x), lax.axis_size(_AXIS)))


def all_gather(x: Array, _: None = None) -> Array:
    return lax.all_gather(x, _AXIS, tiled=True)


def all_to_all(x: Array, _: None = None) -> Array:
    return lax.all_to_all(x, _AXIS, 0, 0, tiled=True)


def permute(x: Array, pairs: tuple[tuple[int, int], ...]) -> Array:
    return lax.ppermute(x, _AXIS, pairs)


def broadcast(x: Array, root: int) -> Array:
    """A sum of the root's bits and zeros, as a sum of numbers would turn -0.0 into 0.0."""
    if x.dtype.kind == "c":
        return lax.complex(broadcast(x.real, root), broadcast(x.imag, root))
    if x.dtype == np.bool_:
        return broadcast(x.astype(np.uint8), root) != 0
    bits = lax.bitcast_convert_type(x, _UNSIGNED[x.dtype.itemsize])
    return lax.bitcast_convert_type(lax.psum(jnp.where(lax.axis_index(_AXIS) == root, bits, 0), _AXIS), x.dtype)


class Ranks:
    """The devices of a process group, in the order of its ranks."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._sharding = NamedSharding(Mesh(np.array(devices), _AXIS), PartitionSpec(_AXIS))
        self._processes = [device.process_index for device in devices]

    def run(self, collective: Callable[..., Array], tensor: torch.Tensor, option: Any = None) -> torch.Tensor:
        """Apply `collective` to each rank's flattened tensor, and wait. The result is flat, and where `tensor` is."""
        if tensor.numel() == 0:
            return tensor.new_empty(0)
        with recorder.lock_of(tensor.device.index if tensor.is_xla else 0), client.numerics():
            if tensor.is_xla:
                local = shards.peek(tensor, "a collective was called", in_order=True)[0]
            else:
                local = shards.to_numpy(tensor.detach().to("cpu", copy=True))  # type: ignore[assignment]
            local = client.put(local if local.ndim else local[None], client.sharding_of(0))
            shape = (local.shape[0] * self._sharding.num_devices, *local.shape[1:])
            whole = jax.make_array_from_single_device_arrays(shape, self._sharding, [local])
            program = _program(collective, option, shape, local.dtype, self._sharding)
            try:
                with watchdog.waiting_for(self._processes):
                    result = program(whole).addressable_data(0).block_until_ready()
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                raise torch.distributed.DistBackendError(
                    f"{collective.__name__} failed. Another rank may have died, or called another collective: {error}"
                ) from error
            counts.executions += 1
            if not tensor.is_xla:
                return shards.from_numpy(np.asarray(result))
            index = tensor.device.index
            return arrays.from_array(client.put(result, client.sharding_of(index)), index)


@functools.lru_cache(maxsize=256)
def _program(
    collective: Callable[..., Array], option: Any, shape: tuple[int, ...], dtype: np.dtype, sharding: NamedSharding
) -> jax.stages.Compiled:
    each = jax.shard_map(
        lambda x: collective(x.ravel(), option),
        mesh=sharding.mesh,
        in_specs=sharding.spec,
        out_specs=sharding.spec,
        check_vma=False,
    )
    lowered = jax.jit(each).lower(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))
    return executables.compile_lowered(lowered, sharding)
