"""RMS norm: each kernel instance takes a block of whole rows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from jax.experimental import pallas as pl

from torch_pjrt._kernels.jax_ops import jax_op
from torch_pjrt._kernels.pallas import blocks
from torch_pjrt._runtime import client

_BLOCK_ELEMENTS = 1 << 15


def rms_norm(
    input: torch.Tensor, normalized_shape: Sequence[int], weight: torch.Tensor | None = None, eps: float | None = None
) -> Any:
    shape = tuple(normalized_shape)
    if not client.platform().runs_pallas():
        return NotImplemented
    fits = weight is None or (weight.shape, weight.dtype, weight.device) == (shape, input.dtype, input.device)
    if not (fits and shape and input.shape[-len(shape) :] == shape and input.dtype in blocks.DTYPES and input.numel()):
        return NotImplemented
    width = math.prod(normalized_shape)
    weight = input.new_ones(width) if weight is None else weight.reshape(width)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _normalize_rows(input.reshape(-1, width), weight, eps).view(input.shape)


def _normalized(rows_ref: Any, width: int, eps: float) -> tuple[Array, Array]:
    rows = rows_ref[...].astype(jnp.float32)
    scale = lax.rsqrt(jnp.sum(rows * rows, axis=1, keepdims=True) / width + eps)
    return rows * scale, scale


def _forward_kernel(rows_ref: Any, weight_ref: Any, out_ref: Any, *, width: int, eps: float) -> None:
    normalized, _ = _normalized(rows_ref, width, eps)
    out_ref[...] = (normalized * weight_ref[...].astype(jnp.float32)).astype(out_ref.dtype)


def _backward_kernel(*refs: Any, width: int, eps: float) -> None:
    rows_ref, weight_ref, grad_ref, rows_grad_ref, weight_grad_ref = refs
    normalized, scale = _normalized(rows_ref, width, eps)
    grad = grad_ref[...].astype(jnp.float32)
    weighted = grad * weight_ref[...].astype(jnp.float32)
    along = jnp.sum(weighted * normalized, axis=1, keepdims=True) / width
    rows_grad_ref[...] = (scale * (weighted - normalized * along)).astype(rows_grad_ref.dtype)
    weight_grad_ref[...] = jnp.sum(grad * normalized, axis=0, keepdims=True)


def _in_blocks(rows: Array, fill: float) -> tuple[Array, int]:
    """Return the rows in whole blocks, and how many rows a block has."""
    rows = blocks.widened(rows)
    block = min(blocks.block_for(len(rows)), max(8, _BLOCK_ELEMENTS // rows.shape[1]))
    return blocks.padded(rows, 0, fill, block), block


def _layout(rows: Array) -> tuple[Array, int, pl.BlockSpec, pl.BlockSpec]:
    """Return the rows in whole blocks, how many blocks, and the specs of a block and of the weight."""
    rows, block = _in_blocks(rows, 1)  # with eps=0, a row of zeros would put NaN into the weight's gradient
    width = rows.shape[1]
    specs = pl.BlockSpec((block, width), lambda i: (i, 0)), pl.BlockSpec((1, width), lambda i: (0, 0))
    return rows, len(rows) // block, *specs


def _backward(grad: Array, rows: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    whole, count, block, shared = _layout(rows)
    rows_grad, partial_sums = blocks.launch(
        functools.partial(_backward_kernel, width=len(weight), eps=eps),
        grid=(count,),
        in_specs=[block, shared, block],
        out_specs=[block, pl.BlockSpec((None, 1, whole.shape[1]), lambda i: (i, 0, 0))],
        out_shape=[whole, jax.ShapeDtypeStruct((count, 1, whole.shape[1]), jnp.float32)],
    )(whole, blocks.widened(weight[None]), _in_blocks(grad, 0)[0])
    return blocks.trimmed(rows_grad, rows.shape), partial_sums.sum((0, 1))[: len(weight)].astype(weight.dtype)


@jax_op("torch_pjrt::pallas_rms_norm", backward=_backward)
def _normalize_rows(rows: Array, weight: Array, eps: float) -> Array:
    whole, count, block, shared = _layout(rows)
    kernel = functools.partial(_forward_kernel, width=len(weight), eps=eps)
    call = blocks.launch(kernel, grid=(count,), in_specs=[block, shared], out_specs=block, out_shape=whole)
    return blocks.trimmed(call(whole, blocks.widened(weight[None])), rows.shape)
