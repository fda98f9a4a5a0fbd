"""Ops whose result's shape depends on values. They compute on the device and read back only a size.

What depends on that size is written in torch's own ops, which can be replayed when it keeps changing.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_pjrt._device.handlers import handles
from torch_pjrt._device.ops import device_share
from torch_pjrt._ir import operators
from torch_pjrt._lowering.statistics import counting
from torch_pjrt._private import internals
from torch_pjrt._record.probing.hollow_tensors import hollow_dense
from torch_pjrt._record.probing.probe import on_cpu


@handles("equal")
def equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    device_share.require_one_device("equal", a, b)
    return a.shape == b.shape and bool((a == b).all())


@handles("nonzero nonzero.out")
def nonzero(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    found = torch.nonzero_static(x, size=int((x != 0).sum()))
    return device_share.returned(found.mT.contiguous().mT, out)  # torch stores it by columns


@handles("masked_select masked_select.out")
def masked_select(x: torch.Tensor, mask: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    device_share.require_one_device("masked_select", x, mask)
    if out is not None and out.numel() and out.data_ptr() in (x.data_ptr(), mask.data_ptr()):
        raise RuntimeError("masked_select: out and an input refer to a single memory location. Please clone() one.")
    if out is not None and internals.has_internal_overlap(out) == 1:
        raise RuntimeError("masked_select: elements of out refer to a single memory location. Please clone() it.")
    x, mask = torch.broadcast_tensors(x, mask)
    return device_share.returned(x.take(mask.reshape(-1).nonzero().view(-1)), out)


def _unique(name: str, arguments: Sequence[Any], dim: int | None, sort: bool, inverse: bool, counts: bool) -> Any:
    x = arguments[0]
    if x.numel() == 0 or x.is_complex() or (x.ndim == 0 and dim is not None):  # an error, or nothing to compute
        operator = operators.find(name)
        assert operator is not None
        small = hollow_dense([1] * x.ndim if x.numel() else x.shape, x.dtype)
        blanks = on_cpu(operator, [small, *arguments[1:]]).returns
        return [x.new_zeros(blank.shape, dtype=blank.dtype) for blank in blanks]
    slices = x.reshape(-1) if dim is None else x.movedim(dim, 0)
    size, values, places, sizes = device_share.record(name, counting.unique, slices, sort=sort)
    kept = slice(int(size))
    return [
        values[kept].clone(memory_format=torch.contiguous_format).movedim(0, dim or 0),
        places.view(x.shape if dim is None else -1) if inverse else places.new_empty(0),
        sizes[kept].clone() if counts else sizes.new_empty(0),
    ]


@handles("_unique")
def unique(x: torch.Tensor, sort: bool, inverse: bool) -> Any:
    return _unique("_unique", (x, sort, inverse), None, True, inverse, False)[:2]


@handles("_unique2")
def unique_with_counts(x: torch.Tensor, sort: bool, inverse: bool, counts: bool) -> Any:
    return _unique("_unique2", (x, sort, inverse, counts), None, True, inverse, counts)


@handles("unique_dim")
def unique_slices(x: torch.Tensor, dim: int, *flags: bool) -> Any:
    return _unique("unique_dim", (x, dim, *flags), dim, True, True, True)


@handles("unique_dim_consecutive")
def unique_consecutive_slices(x: torch.Tensor, dim: int, *flags: bool) -> Any:
    return _unique("unique_dim_consecutive", (x, dim, *flags), dim, False, True, True)


@handles("unique_consecutive")
def unique_consecutive(x: torch.Tensor, inverse: bool, counts: bool, dim: int | None) -> Any:
    if dim is None or (dim == 0 and x.ndim == 1):
        return _unique("unique_consecutive", (x, inverse, counts, dim), None, False, inverse, counts)
    return unique_consecutive_slices(x, dim, inverse, counts)


@handles("bincount")
def bincount(x: torch.Tensor, weights: torch.Tensor | None, shortest: int) -> torch.Tensor:
    if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        raise NotImplementedError(f"bincount is not implemented for {x.dtype}")
    if shortest < 0:
        raise RuntimeError("minlength should be >= 0")
    if x.shape == (0,):
        return x.new_zeros(shortest, dtype=torch.int64)
    if weights is not None:
        device_share.require_one_device("bincount", x, weights)
    least, most = torch.stack([x.min(), x.max()]).tolist() if x.ndim == 1 else (-1, -1)
    if least < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is not None and weights.shape != x.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(most + 1, shortest)).index_add_(0, x.long(), weights)


@handles("repeat_interleave.Tensor")
def repeat_interleave(repeats: torch.Tensor, size: int | None) -> Any:
    if repeats.ndim != 1:
        raise RuntimeError("repeat_interleave only accept 1D vector as repeat")
    if repeats.dtype not in (torch.int32, torch.int64):
        raise NotImplementedError(f"repeat_interleave: repeats has to be a Long or Int tensor, not {repeats.dtype}")
    if repeats.numel() == 0:
        return torch.empty_like(repeats)
    if size is not None:
        return NotImplemented
    least, size = torch.stack([repeats.min(), repeats.sum()]).tolist()
    if least < 0:
        raise RuntimeError("repeats can not be negative")
    return torch.repeat_interleave(repeats, output_size=size)
