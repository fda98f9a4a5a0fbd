"""torch's own kernels that never touch memory: they keep the books, or call dense ops on the indices and values."""

import functools
from typing import Any

from torch_pjrt._device.sparse.table import COMPRESSED, COO, falls_back, overload_of, serves
from torch_pjrt._private import internals

_Key = internals.DispatchKey
_LENDERS = {COO: _Key.SparseCPU, COMPRESSED: _Key.SparseCsrCPU, _Key.XLA: _Key.CPU}
_KEEP_ZEROS = """
    abs asin asinh atan atanh ceil deg2rad erf erfinv expm1 floor frac log1p neg rad2deg round sgn sign sin sinh sqrt
    tan tanh trunc
"""
_IN_ANY_LAYOUT = """
    _to_dense clone copy_ empty.memory_format isinf isnan relu relu_ resize_as_sparse_ sum threshold_backward values
    zero_
"""
_IN_COO = """
    _dimI _dimV _sparse_broadcast_to _sparse_coo_tensor_with_dims
    _sparse_coo_tensor_with_dims_and_tensors any cat copy_sparse_to_sparse_ empty_like indices
    nan_to_num nan_to_num_ nan_to_num.out native_norm native_norm.ScalarOpt_dim_dtype norm.ScalarOpt_dim
    norm.ScalarOpt_dim_dtype permute pow.Tensor_Scalar pow.Tensor_Scalar_out sparse_resize_ sparse_resize_and_clear_
    sum.dim_IntList unsqueeze view_as_complex view_as_real zeros.out
"""
_IN_COMPRESSED = """
    _nnz ccol_indices col_indices crow_indices dense_dim fill_.Scalar resize_ row_indices select.int sparse_dim
"""


def borrow(name: str, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    return internals.call_kernel(overload_of(name), _LENDERS[key], *args, **kwargs)


def borrow_each(names: str, *keys: Any) -> None:
    for name in names.split():
        for key in keys:
            serves(name, [key])(functools.partial(borrow, name, key))


borrow_each(" ".join(f"{name} {name}_ {name}.out" for name in _KEEP_ZEROS.split()), COO, COMPRESSED)
borrow_each(_IN_ANY_LAYOUT, COO, COMPRESSED)
borrow_each(_IN_COO, COO)
borrow_each(_IN_COMPRESSED, COMPRESSED)
falls_back("_conj_physical conj_physical_", [COMPRESSED])
