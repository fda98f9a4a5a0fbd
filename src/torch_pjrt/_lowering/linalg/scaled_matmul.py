"""Products of quantized matrices. A scale is for a whole matrix, for a row, or for a block of it."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_pjrt._lowering.context import Context, Unsupported
from torch_pjrt._lowering.dtypes import FLOAT32, convert, widen
from torch_pjrt._lowering.linalg.matmul import product
from torch_pjrt._lowering.linalg.narrow import Narrow, widened_from
from torch_pjrt._lowering.table import lowers

BFLOAT16 = np.dtype(jnp.bfloat16)  # holds every float8 and int8 exactly
TENSOR, ROW, BLOCK_1X16, BLOCK_1X32, BLOCK_1X128, BLOCK_128X128 = range(6)  # torch.nn.functional.ScalingType


def _check(a: Array, b: Array, bias: Array | None) -> None:
    """The CPU has no scales for blocks, so these ops are planned by the meta kernels, which leave this out."""
    if a.shape[1] != b.shape[0]:
        raise RuntimeError(f"_scaled_mm: the shapes cannot be multiplied: {list(a.shape)} and {list(b.shape)}")
    if bias is not None and bias.size != b.shape[1]:
        raise RuntimeError(f"_scaled_mm: expected a bias of {b.shape[1]} elements, got {bias.size}")


def _unswizzled(scales: Array, rows: int) -> Array:
    """cuBLAS wants tiles of 128 by 4 scales, in which rows that are 32 apart lie side by side."""
    bands = -(-rows // 128)
    return scales.reshape(bands, -1, 32, 4, 4).transpose(0, 3, 2, 1, 4).reshape(bands * 128, -1)


def _dequantized(x: Array, scales: Array, recipe: int) -> Array:
    """The rows of `x` are contracted. `scales` has a row for each block of them, and may be padded."""
    height, width = {BLOCK_1X32: (1, 32), BLOCK_1X128: (1, 128), BLOCK_128X128: (128, 128)}[recipe]
    if x.size == 0:
        return widen(x)
    scales = _unswizzled(widen(scales), len(x)) if recipe == BLOCK_1X32 else scales
    each = scales.repeat(height, 0).repeat(width, 1)[: x.shape[0], : x.shape[1]]
    if each.shape != x.shape:
        raise RuntimeError(f"_scaled_mm: {list(scales.shape)} scales do not cover a matrix of {list(x.shape)}")
    return widen(x) * each


def _widened(weight: Array, dtype: np.dtype) -> Array:
    return widened_from(convert(weight, dtype), Narrow(weight))


def _product(
    op: Context, a: Array, b: Array, scales: Sequence[Array], recipes: Sequence[int], bias: Array | None
) -> Array:
    _check(a, b, bias)
    if BLOCK_1X16 in recipes:
        raise Unsupported("blocks of 16 are for 4-bit floats")
    if recipes[0] in (TENSOR, ROW):
        total = product(op, convert(a, BFLOAT16), _widened(b.T, BFLOAT16).T)  # torch wants `b` by columns
        total = total * (scales[0].reshape(-1, 1) * scales[1].reshape(1, -1))
    else:
        total = product(op, _dequantized(a, scales[0], recipes[0]), _dequantized(b.T, scales[1], recipes[1]).T)
    return convert(total if bias is None else total + convert(bias, FLOAT32).ravel(), op.dtype)


def _recipe_of(scales: Array, rows: int) -> int:
    if scales.dtype != FLOAT32:
        return BLOCK_1X32 if scales.dtype == jnp.float8_e8m0fnu else BLOCK_1X16
    return BLOCK_1X128 if len(scales) == rows else BLOCK_128X128


@lowers("_scaled_mm", needs_real_data=True)
def scaled_mm(
    op: Context, a: Array, b: Array, for_a: Array, for_b: Array, bias: Array | None, for_result: Array | None, *_: Any
) -> Array:
    if for_result is not None and op.dtype.itemsize == 1:
        raise Unsupported("torch's kernels disagree on whether scale_result multiplies, divides or does nothing")
    if for_a.size == for_b.size == 1 or (for_a.shape, for_b.shape) == ((len(a), 1), (1, b.shape[1])):
        return _product(op, a, b, (for_a, for_b), (ROW, ROW), bias)
    for_b = for_b.T if for_b.dtype == FLOAT32 else for_b
    return _product(op, a, b, (for_a, for_b), (_recipe_of(for_a, len(a)), _recipe_of(for_b, b.shape[1])), bias)


@lowers("_scaled_mm_v2", needs_real_data=True)
def scaled_mm_by_recipe(op: Context, a: Array, b: Array, *options: Any) -> Array:
    for_a, recipes_a, _, for_b, recipes_b, _, bias, _dtype, contracted, _ = options
    if [dim % 2 for dim in contracted] not in ([], [1, 0]):
        raise Unsupported("it contracts other dimensions than a matrix product does")
    recipes = recipes_a[0], recipes_b[0]
    scales = [each.T if recipe == BLOCK_128X128 else each for each, recipe in zip((for_a[0], for_b[0]), recipes)]
    return _product(op, a, b, scales, recipes, bias)


@lowers("_weight_int8pack_mm")
def int8_weights(op: Context, x: Array, weight: Array, scales: Array) -> Array:
    return convert(product(op, x, _widened(weight, x.dtype).T) * convert(scales, FLOAT32), op.dtype)
