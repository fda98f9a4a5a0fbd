"""Ops whose result's shape depends on values. They compute on the device and read back only a size."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_pjrt._device import staging
from torch_pjrt._device.handlers import handles
from torch_pjrt._lowering import counting, masks
from torch_pjrt._trace import operators
from torch_pjrt._trace.probe import probe

Indices = Sequence[torch.Tensor | None]


def _require_one_device(name: str, a: torch.Tensor, b: torch.Tensor) -> None:
    if a.device != b.device:
        raise RuntimeError(f"{name}: Expected all tensors to be on the same device, found {a.device} and {b.device}")


def _returned(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    return result if out is None else staging.write_out(out, result)


@handles("equal")
def equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    _require_one_device("equal", a, b)
    return a.shape == b.shape and bool((a == b).all())


@handles("nonzero nonzero.out")
def nonzero(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return _returned(torch.nonzero_static(x, size=int((x != 0).sum())), out)


@handles("masked_select masked_select.out")
def masked_select(x: torch.Tensor, mask: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    _require_one_device("masked_select", x, mask)
    x, mask = torch.broadcast_tensors(x, mask)
    return _returned(x.take(mask.reshape(-1).nonzero().view(-1)), out)


def _unique(name: str, arguments: Sequence[Any], dim: int | None, sort: bool, inverse: bool, counts: bool) -> Any:
    x = arguments[0]
    if x.numel() == 0 or x.is_complex() or (x.ndim == 0 and dim is not None):  # an error, or nothing to compute
        operator = operators.find(name)
        assert operator is not None
        return [x.new_zeros(blank.shape, dtype=blank.dtype) for blank in probe(operator, arguments).returns]
    slices = x.reshape(-1) if dim is None else x.movedim(dim, 0)
    size, values, places, sizes = staging.record(name, counting.unique, slices, sort=sort)
    kept = slice(int(size))
    return [
        values[kept].movedim(0, dim or 0).clone(memory_format=torch.contiguous_format),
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
        _require_one_device("bincount", x, weights)
    least, most = torch.stack([x.min(), x.max()]).tolist() if x.ndim == 1 else (-1, -1)
    if least < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is not None and weights.shape != x.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    tensors = [x] if weights is None else [x, weights]
    return staging.record("bincount", counting.bincount, *tensors, size=max(most + 1, shortest))[0]


@handles("repeat_interleave.Tensor")
def repeat_interleave(repeats: torch.Tensor, size: int | None) -> torch.Tensor:
    if repeats.ndim != 1:
        raise RuntimeError("repeat_interleave only accept 1D vector as repeat")
    if repeats.dtype not in (torch.int32, torch.int64):
        raise NotImplementedError(f"repeat_interleave: repeats has to be a Long or Int tensor, not {repeats.dtype}")
    if repeats.numel() == 0:
        return torch.empty_like(repeats)
    least, size = torch.stack([repeats.min(), repeats.sum()]).tolist() if size is None else (size, size)
    if least < 0:
        raise RuntimeError("repeats can not be negative")
    return staging.record("repeat_interleave", counting.repeat_interleave, repeats, size=size)[0]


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
    if dim > x.ndim:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim} (got {dim})")


def _as_positions(x: torch.Tensor, indices: Indices) -> list[torch.Tensor | None]:
    _check_masks(x, indices)
    positions: list[torch.Tensor | None] = []
    for index in indices:
        parts = index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
        positions += [part.to(x.device) if part is not None and part.is_cpu else part for part in parts]
    return positions


@handles("index.Tensor index.Tensor_out")
def index(x: torch.Tensor, indices: Indices, out: torch.Tensor | None = None) -> Any:
    if not x.is_xla or not _need_host(indices):
        return NotImplemented
    return _returned(torch.ops.aten.index(x, _as_positions(x, indices)), out)


@handles("_index_put_impl_ index_put_")
def index_put_(x: torch.Tensor, indices: Indices, values: torch.Tensor, accumulate: bool, *_: Any) -> Any:
    if not x.is_xla or not _need_host(indices):
        return NotImplemented
    found = [index for index in indices if index is not None and _is_mask(index)]
    if not found or any(mask.ndim == 0 for mask in found):
        return torch.ops.aten.index_put_(x, _as_positions(x, indices), values, accumulate)
    _check_masks(x, indices)
    given = [index.to(x.device, torch.bool if _is_mask(index) else None) for index in indices if index is not None]
    if any(index.dtype not in (torch.bool, torch.int32, torch.int64) for index in given):
        raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    is_fill = values.numel() == 1 and len(given) == 1 and not accumulate
    if values.dtype != x.dtype and not is_fill:
        raise RuntimeError(
            f"Index put requires the source and destination dtypes match, got {x.dtype} for the destination "
            f"and {values.dtype} for the source."
        )
    if is_fill:
        after = x.ndim - given[0].ndim - next(dim for dim, index in enumerate(indices) if index is not None)
        return x.masked_fill_(given[0].view(*given[0].shape, *[1] * after), values.reshape(()))
    if values.ndim or not values.is_cpu:
        _require_one_device("index_put", x, values)
    present = tuple(index is not None for index in indices)
    (updated,) = staging.record("index_put", masks.assign, x, values, *given, present=present, accumulate=accumulate)
    return x.copy_(updated)


@handles("index_put")
def index_put(x: torch.Tensor, indices: Indices, *rest: Any) -> Any:
    return index_put_(x.clone(), indices, *rest) if _need_host(indices) else NotImplemented
