"""Ops that only move elements: joining, flipping, padding and masking by position."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.axes import along, axes_of, positions
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.table import lowers

lowers("repeat")(lambda op, x, repeats: jnp.tile(x, repeats))
lowers("flip")(lambda op, x, dims: jnp.flip(x, axes_of(x, dims)) if dims else x)


def _triangle(name: str, is_kept: Callable[[Array, Array], Array]) -> None:
    @lowers(name, runtime=["diagonal"])
    def lower(op: Context, x: Array, diagonal: Array) -> Array:
        rows, columns = positions(x.shape[-2:])
        diagonal = jnp.clip(diagonal, -x.shape[-2], x.shape[-1]).astype(np.int32)
        return jnp.where(is_kept(columns - rows, diagonal), x, jnp.zeros((), x.dtype))


_triangle("tril", jnp.less_equal)
_triangle("triu", jnp.greater_equal)


@lowers("cat")
def cat(op: Context, tensors: Sequence[Array], dim: int) -> Array:
    parts = [convert(tensor, op.dtype) for tensor in tensors if tensor.size]
    return lax.concatenate(parts, dim % len(op.shape)) if parts else lax.full(op.shape, 0, op.dtype)


@lowers("stack _stack")
def stack(op: Context, tensors: Sequence[Array], dim: int) -> Array:
    return jnp.stack([convert(tensor, op.dtype) for tensor in tensors], dim)


@lowers("roll", constant=["shifts"])
def roll(op: Context, x: Array, shifts: Sequence[int | Array], dims: Sequence[int]) -> Array:
    if x.size <= 1:
        return x
    x = x if dims else x.ravel()
    for shift, dim in zip(shifts, dims or [0]):
        x = jnp.roll(x, shift % x.shape[dim], dim)
    return x.reshape(op.shape)


@lowers("constant_pad_nd", runtime=["value"])
def constant_pad(op: Context, x: Array, pad: Sequence[int], value: Array) -> Array:
    widths = [(low, high, 0) for low, high in zip(pad[::2], pad[1::2])]
    return lax.pad(x, convert(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(widths)) + widths[::-1])


@lowers("narrow_copy", runtime=["start"], plans_each_value=True)
def narrow_copy(op: Context, x: Array, dim: int, start: Array, length: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, length, dim % x.ndim)


@lowers("unfold_backward")
def unfold_backward(op: Context, grad: Array, _sizes: Sequence[int], dim: int, size: int, step: int) -> Array:
    total, axis = along(widen(jnp.zeros(op.shape, op.dtype)), dim)
    if grad.size == 0:
        return lax.full(op.shape, 0, op.dtype)
    windows = jnp.moveaxis(widen(grad), -1, axis + 1) if op.shape else widen(grad).reshape(1, 1)
    places = step * jnp.arange(windows.shape[axis])[:, None] + jnp.arange(size)
    total = total.at[(*[slice(None)] * axis, places)].add(windows, mode="promise_in_bounds")
    return convert(total, op.dtype).reshape(op.shape)
