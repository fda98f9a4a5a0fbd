"""Products of a sparse matrix and a dense one. Each entry picks a row of the dense one, and adds it to a result's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device.sparse import entries
from torch_pjrt._device.sparse.entries import has_entries, is_dense, values_of
from torch_pjrt._device.sparse.table import COMPRESSED, serves

_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "amax", "max": "amax", "amin": "amin", "min": "amin"}


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _agree(*tensors: Tensor) -> bool:
    return len({(x.dtype, x.device) for x in tensors}) == 1 and tensors[0].dtype != torch.bool


def _can_multiply(a: Tensor, b: Tensor, ndim: int = 2) -> bool:
    return a.ndim == b.ndim == ndim and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2] and _agree(a, b)


def _is_matrix(x: Tensor) -> bool:
    return has_entries(x) and not x.dense_dim()


def _scaled_rows(dense: Tensor, picked: Tensor, values: Tensor) -> Tensor:
    return _widened(dense.index_select(0, picked)) * _widened(values).unsqueeze(1)


def _summed(terms: Tensor, rows: Tensor, count: int) -> Tensor:
    return terms.new_zeros(count, terms.shape[1]).index_add_(0, rows, terms)


def _product(a: Tensor, b: Tensor) -> Tensor | None:
    """Return it before it is rounded to half precision, or None unless just one of the two is sparse."""
    if not _can_multiply(a, b):
        return None
    if _is_matrix(a) and is_dense(b):
        rows, columns = entries.indices_of(a)
        return _summed(_scaled_rows(b, columns, values_of(a)), rows, a.shape[0])
    if is_dense(a) and _is_matrix(b):
        rows, columns = entries.indices_of(b)
        return _summed(_scaled_rows(a.mT, rows, values_of(b)), columns, b.shape[1]).mT.contiguous()
    return None


def _mixed(start: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """With a `beta` of 0, even a NaN in `start` is ignored."""
    product = product if alpha == 1 else product * alpha
    return (product if beta == 0 else product.add(start.expand_as(product), alpha=beta)).to(start.dtype)


@serves("mm")
def _mm(a: Tensor, b: Tensor) -> Any:
    return NotImplemented if (product := _product(a, b)) is None else product.to(a.dtype)


@serves("addmm")
def _addmm(start: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _product(a, b) if is_dense(start) and _agree(start, a) else None
    return NotImplemented if product is None else _mixed(start, product, beta, alpha)


@serves("mv")
def _mv(a: Tensor, vector: Tensor) -> Any:
    product = _product(a, vector.unsqueeze(1)) if is_dense(vector) and vector.ndim == 1 else None
    return NotImplemented if product is None else product.squeeze(1).to(a.dtype)


@serves("addmv")
def _addmv(start: Tensor, a: Tensor, vector: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _mv(a, vector) if is_dense(start) and _agree(start, a) else NotImplemented
    return product if product is NotImplemented else _mixed(start, product, beta, alpha)


@serves("bmm")
def _bmm(a: Tensor, b: Tensor) -> Any:
    if not (_is_matrix(a) and is_dense(b) and _can_multiply(a, b, 3)):
        return NotImplemented
    batches, rows, columns = entries.indices_of(a)
    terms = _widened(b[batches, columns]) * _widened(values_of(a)).unsqueeze(-1)
    return terms.new_zeros(*a.shape[:2], b.shape[2]).index_put_((batches, rows), terms, accumulate=True).to(a.dtype)


@serves("sparse_sampled_addmm", [COMPRESSED])
def _sampled_addmm(mask: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """The product of two dense matrices at the mask's entries only. It is also the gradient of a CSR matrix."""
    is_valid = is_dense(a) and is_dense(b) and _can_multiply(a, b, max(a.ndim, 2)) and _agree(mask, a)
    if not (is_valid and mask.layout == torch.sparse_csr and _is_matrix(mask)):
        return NotImplemented
    shape = (*a.shape[:-1], b.shape[-1])
    if mask.shape not in (shape, shape[-2:]):
        return NotImplemented
    *batches, rows, columns = entries.indices_of(mask)
    left, right = (_widened(x[..., *batches, at, :]) for x, at in ((a, rows), (b.mT, columns)))
    values = _mixed(mask.values(), (left * right).sum(-1), beta, alpha)
    return entries.with_values(mask, values, shape[: a.ndim - mask.ndim])


def _into(function: Callable[..., Any], *args: Any, out: Tensor, **options: Any) -> Any:
    result = function(*args, **options)
    fits = result is not NotImplemented and result.layout == out.layout and _agree(result, out)
    return entries.assign(out, result) if fits else NotImplemented


serves("mm.out")(functools.partial(_into, _mm))
serves("addmm.out")(functools.partial(_into, _addmm))
serves("addmv.out")(functools.partial(_into, _addmv))
serves("bmm.out")(functools.partial(_into, _bmm))
serves("sparse_sampled_addmm.out", [COMPRESSED])(functools.partial(_into, _sampled_addmm))


@serves("_sparse_mm_reduce_impl", [COMPRESSED])
def _reduced(a: Tensor, b: Tensor, reduction: str) -> Any:
    """Also return, for the gradient of a maximum or a minimum, which entry gave each element."""
    is_valid = a.layout == torch.sparse_csr and _is_matrix(a) and is_dense(b) and _can_multiply(a, b)
    if not (is_valid and a.is_floating_point() and reduction in _REDUCTIONS):
        return NotImplemented
    rows, columns = entries.indices_of(a)
    terms, winners = _scaled_rows(b, columns, a.values()), rows.new_empty(0)
    if reduction in ("sum", "mean"):
        return _averaged(_summed(terms, rows, a.shape[0]), a, reduction).to(a.dtype), winners
    targets = rows.unsqueeze(1).expand_as(terms)
    result = terms.new_zeros(a.shape[0], b.shape[1])
    result.scatter_reduce_(0, targets, terms, _REDUCTIONS[reduction], include_self=False)
    candidates = torch.where((terms == result.index_select(0, rows)) | terms.isnan(), _places(rows), len(rows))
    winners = rows.new_full(result.shape, len(rows)).scatter_reduce_(0, targets, candidates, "amin")
    return result.to(a.dtype), winners


def _places(rows: Tensor) -> Tensor:
    return torch.arange(len(rows), device=rows.device).unsqueeze(1)


def _averaged(x: Tensor, a: Tensor, reduction: str) -> Tensor:
    return x / a.crow_indices().diff().clamp(min=1).unsqueeze(1) if reduction == "mean" else x


@serves("_sparse_mm_reduce_impl_backward", [COMPRESSED])
def _reduced_backward(a: Tensor, grad: Tensor, b: Tensor, reduction: str, winners: Tensor, wanted: list[bool]) -> Any:
    rows, columns = entries.indices_of(a)
    shares = _averaged(_widened(grad), a, reduction).index_select(0, rows)
    if reduction not in ("sum", "mean"):
        shares = shares.masked_fill(winners.index_select(0, rows) != _places(rows), 0)
    grad_a = grad_b = None
    if wanted[0]:
        grad_a = entries.with_values(a, (shares * b.index_select(0, columns)).sum(1).to(a.dtype))
    if wanted[1]:
        grad_b = _summed(shares * a.values().unsqueeze(1), columns, b.shape[0]).to(b.dtype)
    return grad_a, grad_b
