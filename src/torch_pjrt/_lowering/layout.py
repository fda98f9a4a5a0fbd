"""Ops that only move elements: joining, flipping, padding and masking by position."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from torch_pjrt._lowering.axes import along, axes_of
from torch_pjrt._lowering.context import Op
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.table import lowers

lowers("tril")(lambda op, x, diagonal: jnp.tril(x, diagonal))
lowers("triu")(lambda op, x, diagonal: jnp.triu(x, diagonal))
lowers("repeat")(lambda op, x, repeats: jnp.tile(x, repeats))
lowers("flip")(lambda op, x, dims: jnp.flip(x, axes_of(x, dims)) if dims else x)


@lowers("cat")
def cat(op: Op, tensors: Sequence[Array], dim: int) -> Array:
    parts = [convert(tensor, op.dtype) for tensor in tensors if tensor.size]
    return lax.concatenate(parts, dim % len(op.shape)) if parts else lax.full(op.shape, 0, op.dtype)


@lowers("stack _stack")
def stack(op: Op, tensors: Sequence[Array], dim: int) -> Array:
    return jnp.stack([convert(tensor, op.dtype) for tensor in tensors], dim)


@lowers("roll")
def roll(op: Op, x: Array, shifts: Sequence[int], dims: Sequence[int]) -> Array:
    return jnp.roll(x, shifts, dims or None) if x.size > 1 else x


@lowers("constant_pad_nd", runtime=["value"])
def constant_pad(op: Op, x: Array, pad: Sequence[int], value: Array) -> Array:
    widths = [(low, high, 0) for low, high in zip(pad[::2], pad[1::2])]
    return lax.pad(x, convert(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(widths)) + widths[::-1])


@lowers("narrow_copy")
def narrow_copy(op: Op, x: Array, dim: int, start: int, length: int) -> Array:
    start += x.shape[dim] * (start < 0)
    return lax.slice_in_dim(x, start, start + length, axis=dim % x.ndim)


@lowers("unfold_backward")
def unfold_backward(op: Op, grad: Array, _sizes: Sequence[int], dim: int, size: int, step: int) -> Array:
    total, axis = along(widen(jnp.zeros(op.shape, op.dtype)), dim)
    if grad.size == 0:
        return lax.full(op.shape, 0, op.dtype)
    windows = jnp.moveaxis(widen(grad), -1, axis + 1) if op.shape else widen(grad).reshape(1, 1)
    places = step * jnp.arange(windows.shape[axis])[:, None] + jnp.arange(size)
    total = total.at[(*[slice(None)] * axis, places)].add(windows, mode="promise_in_bounds")
    return convert(total, op.dtype).reshape(op.shape)


@lowers("trace")
def trace(op: Op, x: Array) -> Array:
    return convert(widen(convert(jnp.diagonal(x), op.dtype)).sum(), op.dtype)
