"""Sums, elementwise products and masks. A sum keeps duplicate indices, so that its size is known without a read."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device.sparse import entries
from torch_pjrt._device.sparse.entries import has_entries, is_dense, values_of, with_values
from torch_pjrt._device.sparse.table import COMPRESSED, COO, serves


def _require_alike(name: str, x: Tensor, y: Any) -> None:
    if not isinstance(y, Tensor) or x.shape != y.shape:
        found = list(y.shape) if isinstance(y, Tensor) else "a number"
        raise RuntimeError(f"{name}: a sparse operand takes another of its shape, but got {list(x.shape)} and {found}")
    if x.device != y.device:
        raise RuntimeError(f"{name}: Expected all tensors to be on the same device, but got {x.device} and {y.device}")


def _require_castable(result: Tensor, target: Tensor) -> None:
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")


@serves("sparse_mask")
def _sparse_mask(x: Tensor, mask: Tensor) -> Any:
    if not (has_entries(mask) and mask.sparse_dim()):
        return NotImplemented
    _require_alike("sparse_mask", x, mask)
    if is_dense(x):
        return with_values(mask, x[entries.indices_of(mask)])
    if not has_entries(x) or x.dense_dim() != mask.dense_dim():
        return NotImplemented
    return with_values(mask, _values_at(x.to_sparse(), entries.keys_of(mask)))


def _values_at(x: Tensor, keys: Tensor) -> Tensor:
    if not x._nnz():
        return x._values().new_zeros(*keys.shape, *x._values().shape[1:])
    found = entries.runs_of(x)
    places = torch.searchsorted(found.keys, keys).clamp(0, x._nnz() - 1)
    is_absent = (found.keys[places] != keys).view(*keys.shape, *[1] * x.dense_dim())
    return found.sums[found.runs[places]].masked_fill_(is_absent, 0)


@serves("add.Tensor")
def _add(x: Tensor, y: Tensor, alpha: Any = 1) -> Any:
    _require_alike("add", x, y)
    dtype = torch.promote_types(x.dtype, y.dtype)
    if is_dense(x):
        return _add_in_place(x.to(dtype, copy=True), y, alpha)
    if is_dense(y):  # as SGD with Nesterov's momentum does, once its buffer is dense
        return _add(_times(y, alpha), x)
    if x.layout != y.layout or not has_entries(x):
        return NotImplemented
    if not x.is_sparse:
        return _add_compressed(x, y, alpha)
    if x.sparse_dim() != y.sparse_dim() and x._nnz() and y._nnz():
        raise RuntimeError(f"add: the operands have {x.sparse_dim()} and {y.sparse_dim()} sparse dimensions")
    if not (x._nnz() and y._nnz()):
        return (x if x._nnz() else _times(y, alpha)).to(dtype, copy=True)
    values = torch.cat([x._values(), _times(y._values(), alpha)])
    total = entries.coo(torch.cat([x._indices(), y._indices()], 1), values, x.shape)
    return total.coalesce() if total._nnz() > total.numel() else total  # or a sum in a loop would grow for good


def _add_compressed(x: Tensor, y: Tensor, alpha: Any) -> Any:
    if x.ndim != 2:
        return NotImplemented
    total = _add(x.to_sparse(), y.to_sparse(), alpha).to_sparse(layout=x.layout)
    offsets, plain = (each.to(entries.stored_indices(x)[0].dtype) for each in entries.stored_indices(total))
    return entries.compressed(offsets, plain, total.values(), x.shape, x.layout)


@serves("add_.Tensor")
def _add_in_place(x: Tensor, y: Tensor, alpha: Any = 1) -> Any:
    if not is_dense(x):
        return _in_place(_add, x, y, alpha=alpha)
    _require_alike("add", x, y)
    if not has_entries(y):
        return NotImplemented
    values = _times(values_of(y), alpha)
    _require_castable(values, x)
    if not y.sparse_dim():
        return x.add_(values.sum(0, dtype=x.dtype))
    return x.index_put_(entries.indices_of(y), values.to(x.dtype), accumulate=True)


def _times(x: Tensor, alpha: Any) -> Tensor:
    return x if alpha == 1 else x * alpha


@serves("sub.Tensor", [COO])
def _sub(x: Tensor, y: Tensor, alpha: Any = 1) -> Any:
    return _add(x, y, -alpha)


def _is_number(x: Any) -> bool:
    return not isinstance(x, Tensor) or (is_dense(x) and not x.ndim)


def _spans(sparse: Tensor, dense: Tensor) -> bool:
    """Return whether `dense` is on the same device, and broadcasts to the other's shape."""
    sizes = zip(dense.shape[::-1], sparse.shape[::-1])
    return dense.device == sparse.device and dense.ndim <= sparse.ndim and all(a in (1, b) for a, b in sizes)


@serves("mul.Tensor")
@serves("mul.Scalar", [COMPRESSED])
def _mul(x: Any, y: Any) -> Any:
    x, y = (x, y) if has_entries(x) else (y, x)
    if has_entries(x) and _is_number(y):
        return with_values(x, values_of(x) * y)
    if has_entries(x) and is_dense(y) and x.sparse_dim() and _spans(x, y):
        return with_values(x, values_of(x) * y.expand(x.shape)[entries.indices_of(x)])
    return NotImplemented


@serves("div.Tensor", [COO])
def _div(x: Any, y: Any) -> Any:
    return with_values(x, x._values() / y) if has_entries(x) and _is_number(y) else NotImplemented


def _in_place(function: Callable[..., Any], x: Tensor, y: Any, **options: Any) -> Any:
    if (result := function(x, y, **options)) is NotImplemented:
        return NotImplemented
    _require_castable(result, x)
    if result.layout != x.layout:
        raise RuntimeError(f"A result of layout {result.layout} cannot be written to a tensor of layout {x.layout}.")
    return entries.assign(x, result)


serves("sub_.Tensor", [COO])(functools.partial(_in_place, _sub))
serves("div_.Tensor", [COO])(functools.partial(_in_place, _div))
serves("mul_.Tensor")(functools.partial(_in_place, _mul))
serves("mul_.Scalar", [COMPRESSED])(functools.partial(_in_place, _mul))
