"""Indexing by masks and by tensors on the host. Reading under a mask needs its count, but writing does not."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_pjrt._device.handlers import handles
from torch_pjrt._device.ops import device_share
from torch_pjrt._lowering.movement import masks

Indices = Sequence[torch.Tensor | None]


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _need_preparing(x: torch.Tensor, indices: Indices) -> bool:
    return x.is_xla and any(_is_mask(i) or (i.is_cpu and i.ndim) for i in indices if i is not None)


def _check(x: torch.Tensor, indices: Indices) -> None:
    dim = 0
    for index in indices:
        if index is not None and not index.is_cpu:
            device_share.require_one_device("index", x, index)
        if index is not None and index.dtype not in (torch.bool, torch.uint8, torch.int32, torch.int64):
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
        if index is not None and _is_mask(index) and index.shape != x.shape[dim : dim + index.ndim]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(x.shape)} at index {dim}"
            )
        dim += index.ndim if index is not None and _is_mask(index) else 1
    if dim > x.ndim:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim} (got {dim})")


def _as_positions(x: torch.Tensor, indices: Indices) -> list[torch.Tensor | None]:
    positions: list[torch.Tensor | None] = []
    for index in indices:
        parts = index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
        positions += [None if part is None else part.to(x.device) for part in parts]
    return positions


@handles("index.Tensor index.Tensor_out")
def index(x: torch.Tensor, indices: Indices, out: torch.Tensor | None = None) -> Any:
    if not _need_preparing(x, indices):
        return NotImplemented
    _check(x, indices)
    return device_share.returned(torch.ops.aten.index(x, _as_positions(x, indices)), out)


@handles("index_put")
def index_put(x: torch.Tensor, indices: Indices, *rest: Any) -> Any:
    return index_put_(x.clone(), indices, *rest) if _need_preparing(x, indices) else NotImplemented


@handles("_index_put_impl_ index_put_")
def index_put_(x: torch.Tensor, indices: Indices, values: torch.Tensor, accumulate: bool, *_: Any) -> Any:
    if not _need_preparing(x, indices):
        return NotImplemented
    _check(x, indices)
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if not any(map(_is_mask, given)) or any(_is_mask(index) and index.ndim == 0 for index in given):
        return torch.ops.aten.index_put_(x, _as_positions(x, indices), values, accumulate)
    given = [index.to(x.device, torch.bool if _is_mask(index) else None) for index in given]
    if values.ndim or not values.is_cpu:
        device_share.require_one_device("index_put", x, values)
    if len(given) == 1 and values.numel() == 1 and not accumulate:
        return x.masked_fill_(_aligned(given[0], dims[0], x), values.reshape(()))
    if values.dtype != x.dtype:
        raise RuntimeError(
            f"Index put requires the source and destination dtypes match, got {x.dtype} for the destination "
            f"and {values.dtype} for the source."
        )
    if len(given) == 1:
        return _assign_under(given[0], dims[0], x, values, accumulate)
    present = tuple(index is not None for index in indices)
    (updated,) = device_share.record(
        "index_put", masks.assign, x, values, *given, present=present, accumulate=accumulate
    )
    return x.copy_(updated)


def _aligned(mask: torch.Tensor, dim: int, x: torch.Tensor) -> torch.Tensor:
    """Return a mask that starts at `dim`, shaped to broadcast against `x`."""
    return mask.view(*mask.shape, *[1] * (x.ndim - dim - mask.ndim))


def _assign_under(mask: torch.Tensor, dim: int, x: torch.Tensor, values: torch.Tensor, accumulate: bool) -> Any:
    before, after = x.shape[:dim], x.shape[dim + mask.ndim :]
    count = values.shape[-1 - len(after)] if values.ndim > len(after) else 1
    if count == 1:  # the same values for each element, however many there are
        values = values.expand(*before, 1, *after).view(*before, *[1] * mask.ndim, *after)
        return x.copy_(torch.where(_aligned(mask, dim, x), x + values if accumulate else values, x))
    # The values say what the count must be. It is a run-time number, as it changes with each batch.
    mask = device_share.record_alike("index_put", masks.with_count, mask, torch.tensor(count, device="cpu"))
    positions = torch.nonzero_static(mask, size=count).unbind(1)
    return torch.ops.aten.index_put_(x, [*[None] * dim, *positions], values, accumulate)
