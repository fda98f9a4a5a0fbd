"""Sparse COO tensors, as far as sparse gradients need them. Their indices and values are ordinary xla tensors.

A step keeps its shapes and reads nothing on the host, because duplicate indices are left in. Only `coalesce()`
has to ask how many distinct ones there are.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device import guards
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._private import internals, patches

# torch's kernels for these never touch memory: they keep the books, or call dense ops on the indices and values.
_BORROWED = """
    _coalesced_ _dimI _dimV _indices _nnz _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _values
    dense_dim indices is_coalesced sparse_dim values
    clone copy_ copy_sparse_to_sparse_ empty.memory_format empty_like resize_as_sparse_ sparse_resize_
    sparse_resize_and_clear_ zero_
    _to_dense abs any isinf isnan native_norm native_norm.ScalarOpt_dim_dtype neg neg.out neg_ norm.ScalarOpt_dim
    norm.ScalarOpt_dim_dtype pow.Tensor_Scalar pow.Tensor_Scalar_out sqrt sum
""".split()  # noqa: SIM905

_kernels = torch.library.Library("aten", "IMPL")
is_used = False


def install() -> None:
    kernels: dict[str, Callable[..., Any]] = {name: functools.partial(_borrow, name) for name in _BORROWED}
    kernels |= {"_coalesce": _coalesce, "_to_copy": _to_copy, "sparse_mask": _sparse_mask}
    arithmetic: dict[str, Callable[..., Tensor]] = {"add": _add, "sub": _sub, "mul": _mul, "div": _div}
    for name, function in arithmetic.items():
        kernels |= {f"{name}.Tensor": function, f"{name}_.Tensor": functools.partial(_in_place, function)}
    kernels["add_.Tensor"] = _add_in_place
    for name, kernel in kernels.items():
        _kernels.m.impl(name, internals.DispatchKey.SparseXLA, functools.partial(_serve, kernel), False)
    patches.apply("torch.optim._functional:sparse_adam", _sparse_adam)


@hidden_from_dynamo
def _serve(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global is_used
    is_used = True
    return kernel(*args, **kwargs)


def _borrow(name: str, *args: Any, **kwargs: Any) -> Any:
    base, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, base), overload or "default")
    return internals.call_kernel(operator, internals.DispatchKey.SparseCPU, *args, **kwargs)


def _made_of(indices: Tensor, values: Tensor, shape: Any, is_coalesced: bool = False) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False, is_coalesced=is_coalesced)


def _with_values(sparse: Tensor, values: Tensor) -> Tensor:
    return _made_of(sparse._indices().clone(), values, sparse.shape, sparse.is_coalesced())


def _to_copy(x: Tensor, *, dtype: Any = None, layout: Any = None, device: Any = None, **_options: Any) -> Tensor:
    if not x.is_sparse or layout not in (None, torch.sparse_coo):
        guards.refuse("aten::_to_copy", "sparse")
    indices, values = x._indices().to(device, copy=True), x._values().to(device, dtype, copy=True)
    return _made_of(indices, values, x.shape, x.is_coalesced())


def _sorted_runs(sparse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sorted indices, the number of each one's run of equal ones, and the runs' sums, padded with zeros."""
    keys = sparse._indices().new_zeros(sparse._nnz())
    for size, row in zip(sparse.shape, sparse._indices()):
        keys = keys * size + row
    keys, order = keys.sort(stable=True)
    runs = (keys.diff(prepend=keys[:1]) != 0).cumsum(0)
    values = sparse._values()
    return sparse._indices()[:, order], runs, torch.zeros_like(values).index_add_(0, runs, values[order])


def _coalesce(sparse: Tensor) -> Tensor:
    if sparse._nnz() < 2:
        return sparse.clone()._coalesced_(True)
    indices, runs, sums = _sorted_runs(sparse)
    count = int(runs[-1]) + 1
    distinct = torch.zeros_like(indices).index_copy_(1, runs, indices)
    return _made_of(distinct[:, :count].clone(), sums[:count].clone(), sparse.shape, is_coalesced=True)


def _require_alike(name: str, x: Tensor, y: Any) -> None:
    if not isinstance(y, Tensor) or x.shape != y.shape:
        found = list(y.shape) if isinstance(y, Tensor) else "a number"
        raise RuntimeError(f"{name}: a sparse operand takes another of its shape, but got {list(x.shape)} and {found}")
    if x.device != y.device:
        raise RuntimeError(f"{name}: Expected all tensors to be on the same device, but got {x.device} and {y.device}")


def _sparse_mask(dense: Tensor, mask: Tensor) -> Tensor:
    _require_alike("sparse_mask", dense, mask)
    if dense.is_sparse or not mask.sparse_dim():
        guards.refuse("aten::sparse_mask", "sparse")
    return _with_values(mask, dense[tuple(mask._indices())])


def _add(x: Tensor, y: Tensor, alpha: Any = 1) -> Tensor:
    _require_alike("add", x, y)
    dtype = torch.promote_types(x.dtype, y.dtype)
    if not x.is_sparse:
        return _add_in_place(x.to(dtype, copy=True), y, alpha)
    if not y.is_sparse:  # as SGD with Nesterov's momentum does, once its buffer is dense
        return _add(_times(y, alpha), x)
    if x.sparse_dim() != y.sparse_dim() and x._nnz() and y._nnz():
        raise RuntimeError(f"add: the operands have {x.sparse_dim()} and {y.sparse_dim()} sparse dimensions")
    if not (x._nnz() and y._nnz()):
        return (x if x._nnz() else _times(y, alpha)).to(dtype, copy=True)
    values = torch.cat([x._values(), _times(y._values(), alpha)])
    total = _made_of(torch.cat([x._indices(), y._indices()], 1), values, x.shape)
    return total.coalesce() if total._nnz() > total.numel() else total  # or a sum in a loop would grow for good


def _add_in_place(x: Tensor, y: Tensor, alpha: Any = 1) -> Tensor:
    if x.is_sparse:
        return _in_place(_add, x, y, alpha=alpha)
    _require_alike("add", x, y)
    values = _times(y._values(), alpha)
    _require_castable(values, x)
    if not y.sparse_dim():
        return x.add_(values.sum(0, dtype=x.dtype))
    return x.index_put_(tuple(y._indices()), values.to(x.dtype), accumulate=True)


def _times(x: Tensor, alpha: Any) -> Tensor:
    return x if alpha == 1 else x * alpha


def _sub(x: Tensor, y: Tensor, alpha: Any = 1) -> Tensor:
    return _add(x, y, -alpha)


def _scaled(name: str, sparse: Any, factor: Any) -> Tensor:
    if not getattr(sparse, "is_sparse", False) or (isinstance(factor, Tensor) and (factor.is_sparse or factor.ndim)):
        guards.refuse(f"aten::{name}", "sparse")
    return _with_values(sparse, getattr(torch, name)(sparse._values(), factor))


def _mul(x: Any, y: Any) -> Tensor:
    return _scaled("mul", x, y) if getattr(x, "is_sparse", False) else _scaled("mul", y, x)


_div = functools.partial(_scaled, "div")


def _in_place(function: Callable[..., Tensor], x: Tensor, y: Any, **options: Any) -> Tensor:
    result = function(x, y, **options)
    _require_castable(result, x)
    if result.layout != x.layout:
        raise RuntimeError(f"A result of layout {result.layout} cannot be written to a tensor of layout {x.layout}.")
    return x.copy_(result)


def _require_castable(result: Tensor, target: Tensor) -> None:
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")


def _sparse_adam(original: Callable[..., None], *lists: list[Any], **options: Any) -> None:
    """torch's step coalesces, and builds tensors with `grad.new`, which does not know the device."""
    if not lists or not any(parameter.is_xla for parameter in lists[0]):
        return original(*lists, **options)
    for entry in zip(*lists):
        if entry[0].is_xla:
            _adam_on_rows(*entry, **options)
        else:
            original(*([each] for each in entry), **options)
    return None


def _adam_on_rows(
    parameter: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    step: int,
    *,
    eps: float,
    beta1: float,
    beta2: float,
    lr: Any,
    maximize: bool,
) -> None:
    """Each duplicate of a row gets the row's whole gradient. So it does not matter which of them is written back."""
    if not grad._nnz():
        return
    indices, runs, sums = _sorted_runs(grad)
    rows, summed = tuple(indices), -sums[runs] if maximize else sums[runs]
    new_mean, new_square = mean[rows].lerp(summed, 1 - beta1), square[rows].lerp(summed * summed, 1 - beta2)
    rate = lr * (1 - beta2**step) ** 0.5 / (1 - beta1**step)
    mean[rows], square[rows] = new_mean, new_square
    parameter[rows] = parameter[rows] - rate * (new_mean / (new_square.sqrt() + eps))


def make_momentum_dense(optimizer: torch.optim.Optimizer) -> None:
    """SGD's sparse buffer gains entries in each step, and each step would then be compiled anew."""
    if is_used and isinstance(optimizer, torch.optim.SGD):
        for state in optimizer.state.values():
            buffer = state.get("momentum_buffer")
            if buffer is not None and buffer.is_sparse and buffer.is_xla:
                state["momentum_buffer"] = buffer.to_dense()
