"""Sorting and searching."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.axes import along
from torch_pjrt._lowering.context import Op
from torch_pjrt._lowering.dtypes import convert
from torch_pjrt._lowering.table import lowers


def _order(x: Array, axis: int, descending: bool) -> Array:
    return jnp.argsort(x, axis, stable=True, descending=descending).astype(np.int64)


@lowers("sort.stable")
def sort(op: Op, x: Array, _stable: bool | None, dim: int, descending: bool) -> tuple[Array, Array]:
    x, axis = along(x, dim)
    order = _order(x, axis, descending)
    return jnp.take_along_axis(x, order, axis).reshape(op.shape), order.reshape(op.shape)


@lowers("topk")
def topk(op: Op, x: Array, k: int, dim: int, largest: bool, _sorted: bool) -> tuple[Array, Array]:
    x, axis = along(x, dim)
    if largest and x.dtype == np.float32 and k:
        # XLA ranks a NaN by its sign, and torch ranks every NaN first.
        order = lax.top_k(jnp.where(jnp.isnan(x), np.nan, x), k, axis=axis)[1].astype(np.int64)
    else:
        order = lax.slice_in_dim(_order(x, axis, largest), 0, k, axis=axis)
    return jnp.take_along_axis(x, order, axis).reshape(op.shape), order.reshape(op.shape)


@lowers("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor", runtime=["*"])
def isin(op: Op, elements: Array, candidates: Array, _assume_unique: bool, invert: bool) -> Array:
    method = "compare_all" if candidates.size <= 64 else "binary_search"
    return jnp.isin(convert(elements, op.promoted), convert(candidates, op.promoted), invert=invert, method=method)
