"""The lowerings of `pjrt::attention` and its backward op: a library's kernel where one serves, or else plain XLA.

All forms give and take the same statistics, so the two passes need not choose alike.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.attention import blockwise
from torch_pjrt._lowering.attention.masking import Masking
from torch_pjrt._lowering.attention.tiles import Attention, Saved
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import opmath


def _in_xla(op: Context, query: Array, key: Array, masking: Masking, scale: float | None) -> Attention:
    rule = masking if blockwise.is_one_tile(op.platform, query.shape[2], key.shape[2]) else masking.at_bounds()
    if scale is not None:
        return Attention(op, rule, scale)
    width = query.shape[3]
    return Attention(
        op, rule, (jnp.asarray(width).astype(opmath(query.dtype)) if sizes.varies(width) else width) ** -0.5
    )


def forward(op: Context, query: Array, key: Array, value: Array, *options: Any) -> list[Array]:
    *masking, scale, _allows_library = options
    return blockwise.forward(_in_xla(op, query, key, Masking(*masking), scale), query, key, value)[0]


def backward(op: Context, query: Array, key: Array, value: Array, *options: Any) -> list[Array]:
    *masking, scale, _allows_library, grad, results, mask_needs_grad = options
    attention = _in_xla(op, query, key, Masking(*masking), scale)
    return blockwise.backward(attention, Saved.of(query, grad, *results), key, value, masking[:mask_needs_grad])
