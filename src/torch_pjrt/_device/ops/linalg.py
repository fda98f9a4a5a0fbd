"""Linear algebra that needs the host: to raise at the call, as torch does, or to learn a result's shape."""

import functools
from typing import Any

import torch

from torch_pjrt._device.handlers import handles
from torch_pjrt._device.ops import device_share
from torch_pjrt._ir import operators
from torch_pjrt._ir.operators import Operator
from torch_pjrt._lowering.linalg import solvers

aten = torch.ops.aten


def _check_afterwards(operator: Operator, *arguments: Any) -> Any:
    position = operator.argument_names.index("check_errors")
    if not arguments[position]:
        return NotImplemented
    results = operator([*arguments[:position], False, *arguments[position + 1 :]])
    name = "torch.linalg." + operator.base.partition("linalg_")[2]
    aten._linalg_check_errors(results[-1], name, is_matrix=arguments[0].ndim == 2)
    return results


for _base in ["linalg_cholesky_ex", "linalg_inv_ex", "linalg_lu_factor_ex", "linalg_ldl_factor_ex", "_linalg_solve_ex"]:
    for _form in operators.forms_of(f"aten::{_base}"):
        handles(_form.short_name)(functools.partial(_check_afterwards, _form))


@handles("cholesky cholesky.out")
def cholesky(x: torch.Tensor, upper: bool, out: torch.Tensor | None = None) -> torch.Tensor:
    factor, info = torch.linalg.cholesky_ex(x, upper=upper)
    aten._linalg_check_errors(info, "cholesky", is_matrix=x.ndim == 2)
    return device_share.returned(factor, out)


@functools.cache
def _factors_transpose(operator: Operator) -> bool:
    """Return whether torch saves a copy by factoring a contiguous real matrix's transpose.

    Its gradient relies on that.
    """
    upper = torch.ones(2, 2, dtype=torch.float32, device="cpu").triu()
    return bool(operator([upper])[-2][1, 0])


def _determinant(operator: Operator, functional: Operator, x: torch.Tensor, *outs: torch.Tensor) -> Any:
    is_plain = x.ndim >= 2 and x.shape[-2] == x.shape[-1] and x.is_contiguous() and not x.mT.is_contiguous()
    if is_plain and not x.is_complex() and _factors_transpose(functional):
        return operator([x.mT, *outs])
    return NotImplemented


for _base in ("_linalg_det", "_linalg_slogdet"):
    for _form in operators.forms_of(f"aten::{_base}"):
        handles(_form.short_name)(functools.partial(_determinant, _form, _form.functional or _form))


@handles("linalg_lstsq linalg_lstsq.out")
def least_squares(a: torch.Tensor, b: torch.Tensor, cutoff: float | None, driver: str | None, *outs: Any) -> Any:
    device_share.require_one_device("linalg.lstsq", a, b)
    driver = (driver or "gelsy").lower()
    layouts = _check_least_squares(tuple(a.shape), a.dtype, tuple(b.shape), b.dtype, driver)
    if a.numel() == 0 or b.numel() == 0:
        results = [torch.zeros(shape, dtype=dtype, device=a.device) for shape, dtype in layouts]
    else:
        results = _least_squares(a, b, cutoff, driver)
    return [device_share.returned(result, out) for out, result in zip(outs, results)] if outs else results


@functools.lru_cache(maxsize=256)
def _check_least_squares(a_shape: Any, a_dtype: torch.dtype, b_shape: Any, b_dtype: torch.dtype, driver: str) -> Any:
    """Raise what the CPU would, or give its results' shapes and dtypes for zeros.

    It only compares sizes with each other, so their ranks can stand for them.
    """
    sizes = sorted({0, 1, *a_shape, *b_shape})
    a, b = (
        torch.zeros([sizes.index(size) for size in shape], dtype=dtype, device="cpu")
        for shape, dtype in ((a_shape, a_dtype), (b_shape, b_dtype))
    )
    refuses_zeros = driver == "gels" and a.numel() and b.numel()
    results = torch.linalg.lstsq(a, b, driver="gelsy" if refuses_zeros else driver)
    return [([sizes[rank] for rank in result.shape], result.dtype) for result in results]


def _least_squares(a: torch.Tensor, b: torch.Tensor, cutoff: float | None, driver: str) -> list[torch.Tensor]:
    rows, columns = a.shape[-2:]
    is_vector = solvers.holds_vectors(a, b)
    b = b.unsqueeze(-1) if is_vector else b
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    residuals, rank, values = (a.new_empty(0, dtype=t) for t in (a.dtype.to_real(), torch.int64, a.dtype.to_real()))
    if driver == "gels":
        (solution,) = device_share.record("linalg_lstsq", solvers.least_squares_by_qr, a, b)
    else:
        epsilon = torch.finfo(a.dtype).eps
        cutoff = epsilon * max(rows, columns) if cutoff is None else epsilon if cutoff < 0 else cutoff
        solution, rank, found = device_share.record("linalg_lstsq", solvers.least_squares_by_svd, a, b, cutoff=cutoff)
        values = values if driver == "gelsy" else found
    if rows > columns and driver != "gelsy" and (driver == "gels" or bool((rank == columns).all())):
        residuals = (a @ solution - b).abs().square().sum(-2)
    by_columns = solution.mT.contiguous()  # as LAPACK leaves it
    return [(by_columns.squeeze(-2) if is_vector else by_columns.mT).clone(), residuals, rank, values]
