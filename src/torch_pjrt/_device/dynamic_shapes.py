"""Ops whose result's shape depends on values. They compute on the device and read back only a size."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_pjrt._device.handlers import handles

Indices = Sequence[torch.Tensor | None]


@handles("equal")
def equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.device != b.device:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {a.device} and {b.device}")
    return a.shape == b.shape and bool((a == b).all())


@handles("nonzero")
def nonzero(x: torch.Tensor) -> torch.Tensor:
    return torch.nonzero_static(x, size=int((x != 0).sum()))


@handles("masked_select")
def masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _need_host(indices: Indices) -> bool:
    return any(index is not None and (_is_mask(index) or (index.is_cpu and index.ndim)) for index in indices)


def _check_masks(x: torch.Tensor, indices: Indices) -> None:
    dim = 0
    for index in indices:
        if index is not None and _is_mask(index) and index.shape != x.shape[dim : dim + index.ndim]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(x.shape)} at index {dim}"
            )
        dim += index.ndim if index is not None and _is_mask(index) else 1


def _as_positions(x: torch.Tensor, indices: Indices) -> list[torch.Tensor | None]:
    _check_masks(x, indices)
    positions: list[torch.Tensor | None] = []
    for index in indices:
        parts = index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
        positions += [part.to(x.device) if part is not None and part.is_cpu else part for part in parts]
    return positions


@handles("index.Tensor")
def index(x: torch.Tensor, indices: Indices) -> Any:
    if not x.is_xla or not _need_host(indices):
        return NotImplemented
    return torch.ops.aten.index(x, _as_positions(x, indices))


@handles("_index_put_impl_ index_put_")
def index_put_(x: torch.Tensor, indices: Indices, values: torch.Tensor, accumulate: bool, *_: Any) -> Any:
    if not x.is_xla or not _need_host(indices):
        return NotImplemented
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    dim, mask = given[0]
    if len(given) == 1 and mask.dtype == torch.bool and values.ndim == 0 and values.dtype == x.dtype:
        _check_masks(x, indices)
        mask = mask.to(x.device).reshape(*mask.shape, *[1] * (x.ndim - dim - mask.ndim))
        return x.copy_(torch.where(mask, x + values if accumulate else values, x))
    return torch.ops.aten.index_put_(x, _as_positions(x, indices), values, accumulate)


@handles("index_put")
def index_put(x: torch.Tensor, indices: Indices, *rest: Any) -> Any:
    return index_put_(x.clone(), indices, *rest) if _need_host(indices) else NotImplemented
