"""Tensors as JAX arrays and back, without a copy where the layouts agree."""

from typing import Any

import jax
import numpy as np
import torch

from torch_pjrt._execute.values import value_with
from torch_pjrt._lowering import dtypes
from torch_pjrt._record import recorder
from torch_pjrt._runtime import client
from torch_pjrt._shim import native


def to_array(tensor: torch.Tensor, reason: str) -> jax.Array:
    """The tensor's value now. Later writes to the tensor go to another buffer."""
    tensor, dtype = tensor.detach(), dtypes.to_numpy(tensor.dtype)
    sharding = client.sharding_of(tensor.device.index)
    if tensor.numel() == 0:
        return client.put(np.zeros(tensor.shape, dtype), sharding)
    storage_id, nbytes, _ = native.locate(tensor)
    with recorder.lock_of(tensor.device.index):
        if tensor.is_contiguous() and tensor.nbytes == nbytes and not (tensor.is_conj() or tensor.is_neg()):
            value = recorder.value_of(storage_id, tensor.device.index, reason)
            if value.array is not None and (value.type.shape, value.type.dtype) == (tensor.shape, dtype):
                if isinstance(value.array, np.ndarray):
                    value.array = client.put(value.array, value.type.sharding)
                value.pinned = True
                return value.array
        return to_array(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor), reason)


def from_array(array: jax.Array, index: int) -> torch.Tensor:
    """A tensor on xla:`index`, where `array` already is. The array is never donated."""
    tensor = torch.empty(array.shape, dtype=dtypes.to_torch(array.dtype), device=torch.device("xla", index))
    if array.size:
        recorder.assign(native.locate(tensor)[0], index, value_with(array, pinned=True))
    return tensor


def dlpack_device(tensor: torch.Tensor) -> Any:
    neighbour: Any = client.put(np.zeros(1, np.uint8), client.sharding_of(tensor.device.index))
    return neighbour.__dlpack_device__()


def export_dlpack(tensor: torch.Tensor, *, copy: bool | None = None, stream: Any = None, **options: Any) -> Any:
    """A snapshot: XLA's buffers must not change, and a consumer may write to what it gets."""
    if tensor.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    if copy is False:
        raise BufferError("An xla tensor can only be exported as a copy, but copy=False was given.")
    snapshot: Any = to_array(tensor.clone(memory_format=torch.contiguous_format), "a tensor was exported by DLPack")
    return snapshot.__dlpack__(stream=None if stream == -1 else stream, **options)
