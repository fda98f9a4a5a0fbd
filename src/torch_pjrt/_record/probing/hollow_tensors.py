"""Hollow tensors: CPU tensors that have sizes and strides but no memory, and raise when their data is touched."""

from collections.abc import Sequence

import torch

from torch_pjrt._shim import native

TOUCHED = "torch_pjrt: a kernel needs the data of a tensor that has none"
_STORAGE_BYTES = 1 << 62  # so that no resize allocates


def hollow(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return native.call_operator("torch_pjrt::hollow", "", [sizes, strides, dtype, _STORAGE_BYTES, TOUCHED])[0]


def hollow_like(tensor: torch.Tensor) -> torch.Tensor:
    return hollow(tensor.shape, tensor.stride(), tensor.dtype)


def hollow_dense(sizes: Sequence[int], dtype: torch.dtype, layout: torch.memory_format | None = None) -> torch.Tensor:
    return hollow((0,), (1,), dtype).resize_(sizes, memory_format=layout)


def is_hollow(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and tensor.untyped_storage().nbytes() == _STORAGE_BYTES
