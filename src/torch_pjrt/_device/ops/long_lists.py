"""Joins a long list of tensors in stages. XLA's time for one op grows with the square of its operands."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_pjrt._device.handlers import handles

MOST_OPERANDS = 64


@handles("cat cat.out")
def cat(tensors: Sequence[torch.Tensor], dim: int, out: torch.Tensor | None = None) -> Any:
    if len(tensors) <= 2 * MOST_OPERANDS:
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    groups = (tensors[start : start + MOST_OPERANDS] for start in range(0, len(tensors), MOST_OPERANDS))
    joined = [torch.cat([tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in g], dim) for g in groups]
    return torch.cat(joined, dim, out=out)


@handles("stack stack.out")
def stack(tensors: Sequence[torch.Tensor], dim: int, out: torch.Tensor | None = None) -> Any:
    if len(tensors) <= 2 * MOST_OPERANDS or any(tensor.shape != tensors[0].shape for tensor in tensors):
        return NotImplemented
    return cat([tensor.unsqueeze(dim) for tensor in tensors], dim, out)
