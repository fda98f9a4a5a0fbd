"""Sparse tensors to and from other devices, dtypes and layouts. Only a new count of entries is read on the host."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device.sparse import entries
from torch_pjrt._device.sparse.borrowed import borrow, borrow_each
from torch_pjrt._device.sparse.table import COMPRESSED, COO, falls_back, overload_of, serves
from torch_pjrt._private import internals

_DENSE, _COMPOSITE = internals.DispatchKey.XLA, internals.DispatchKey.CompositeExplicitAutograd
_ABOVE_AND_BELOW_AUTOGRAD = (internals.DispatchKey.AutogradXLA, _DENSE)


@serves("_to_copy")
def _to_copy(x: Tensor, *, dtype: Any = None, layout: Any = None, device: Any = None, **_options: Any) -> Tensor:
    if layout not in (None, x.layout):
        raise RuntimeError(f"to() cannot change the layout {x.layout} to {layout}. Use to_sparse() or to_dense().")
    return entries.with_values(x, entries.values_of(x).to(device, dtype, copy=True))


@serves("empty_like", [COMPRESSED])
def _empty_like(x: Tensor, *, dtype: Any = None, layout: Any = None, device: Any = None, **_options: Any) -> Tensor:
    options = {"dtype": dtype or x.dtype, "device": device or x.device}
    if layout == torch.strided:
        return torch.empty(x.shape, **options)
    if layout not in (None, x.layout):
        raise RuntimeError(f"empty_like cannot change the layout {x.layout} to {layout}.")
    return entries.with_values(x, torch.empty(x.values().shape, **options))


@serves("zeros_like", [COMPRESSED])
def _zeros_like(x: Tensor, *, dtype: Any = None, layout: Any = None, device: Any = None, **_options: Any) -> Any:
    if layout not in (None, x.layout) or not entries.has_entries(x):
        return NotImplemented
    return _empty_like(x, dtype=dtype, device=device).zero_()


@serves("transpose.int", [COO])
def _transpose(x: Tensor, first: int, second: int) -> Tensor:
    """Each product's gradient needs it, and torch's own swaps the indices in five ops."""
    if x.ndim == x.sparse_dim() == 2 and x._nnz() and sorted([first, second]) in ([0, 1], [-2, -1], [-1, 0], [-2, 1]):
        return entries.coo(x._indices().flip(0), x._values().clone(), x.shape[::-1])
    return internals.call_kernel(overload_of("transpose.int"), _COMPOSITE, x, first, second)


borrow_each("_to_sparse _to_sparse.sparse_dim _to_sparse_csr _to_sparse_csc", _DENSE)
borrow_each("_to_sparse.sparse_dim", COO, COMPRESSED)


@serves("_to_sparse")
def _to_layout(x: Tensor, *, layout: Any = None, blocksize: Any = None, dense_dim: int | None = None) -> Any:
    if blocksize or dense_dim is not None:
        return NotImplemented
    if layout in (None, torch.sparse_coo) and not x.is_sparse:
        return borrow("_to_sparse", COMPRESSED, x)
    is_matrix = entries.has_entries(x) and x.sparse_dim() == x.ndim - x.dense_dim() == 2
    if layout not in (torch.sparse_csr, torch.sparse_csc) or not is_matrix:
        return NotImplemented
    by_rows, index_dtype = layout == torch.sparse_csr, entries.stored_indices(x)[0].dtype
    ordered = (x.to_sparse() if by_rows else x.to_sparse().transpose(0, 1)).coalesce()
    owners, plain = ordered._indices()
    offsets, plain = _offsets(owners, len(ordered)).to(index_dtype), plain.to(index_dtype, copy=True)
    return entries.compressed(offsets, plain, ordered._values(), x.shape, layout)


serves("_to_sparse_csr")(lambda x, dense_dim=None: _to_layout(x, layout=torch.sparse_csr, dense_dim=dense_dim))
serves("_to_sparse_csc")(lambda x, dense_dim=None: _to_layout(x, layout=torch.sparse_csc, dense_dim=dense_dim))


def _compressed(layout: torch.layout, *members: Any, **options: Any) -> Tensor:
    return torch.ops.aten._sparse_compressed_tensor_unsafe(*members, **options | {"layout": layout})


for _kind in ("csr", "csc", "bsr", "bsc"):
    _make = functools.partial(_compressed, getattr(torch, f"sparse_{_kind}"))
    serves(f"_sparse_{_kind}_tensor_unsafe", [internals.DispatchKey.AutogradXLA, COMPRESSED])(_make)
    falls_back(f"_validate_sparse_{_kind}_tensor_args", _ABOVE_AND_BELOW_AUTOGRAD)
falls_back("_validate_sparse_compressed_tensor_args", _ABOVE_AND_BELOW_AUTOGRAD)


@serves("_coalesce", [COO])
def _coalesce(x: Tensor) -> Tensor:
    if x._nnz() < 2:
        return x.clone()._coalesced_(True)
    found = entries.runs_of(x)
    count = int(found.runs[-1]) + 1
    distinct = torch.zeros_like(x._indices()).index_copy_(1, found.runs, x._indices()[:, found.order])
    return entries.coo(distinct[:, :count].clone(), found.sums[:count].clone(), x.shape, is_coalesced=True)


@serves("_convert_indices_from_coo_to_csr", [_DENSE])
def _offsets(rows: Tensor, size: int, *, out_int32: bool = False) -> Any:
    if rows.ndim != 1 or rows.is_floating_point():
        return NotImplemented
    return torch.searchsorted(rows.contiguous(), torch.arange(size + 1, device=rows.device), out_int32=out_int32)


@serves("_convert_indices_from_csr_to_coo", [_DENSE])
def _coordinates(offsets: Tensor, plain: Tensor, *, out_int32: bool = False, transpose: bool = False) -> Any:
    if not (offsets.ndim and plain.ndim) or offsets.shape[:-1] != plain.shape[:-1] or offsets.is_floating_point():
        return NotImplemented
    own = [entries.owners_of(offsets, plain.shape[-1]), plain.long()][:: -1 if transpose else 1]
    indices = torch.broadcast_tensors(*entries.batch_indices(plain), *own)
    return torch.stack(indices).flatten(1).to(torch.int32 if out_int32 else torch.int64)
