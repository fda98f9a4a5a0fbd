"""Ops that rearrange an image's pixels: padding from its edges, patches and shuffles."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.axes import repeated
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.sizes import from_bounds
from torch_pjrt._lowering.spatial.taps import Taps
from torch_pjrt._lowering.table import lowers


def _padding(name: str, mode: str) -> None:
    def pad(x: Array, padding: Sequence[int]) -> Array:
        widths = np.zeros((x.ndim, 2), int)
        widths[x.ndim - len(padding) // 2 :] = np.reshape(padding, (-1, 2))[::-1]
        crops = [(low, high, 0) for low, high in np.minimum(widths, 0).tolist()]
        return lax.pad(jnp.pad(x, np.maximum(widths, 0), mode), np.zeros((), x.dtype), crops)

    @lowers(name)
    def forward(op: Context, x: Array, padding: Sequence[int]) -> Array:
        return pad(x, padding) if x.size else lax.full(op.shape, 0, op.dtype)

    @lowers(f"{name}_backward")
    def backward(op: Context, grad: Array, x: Array, padding: Sequence[int]) -> Array:
        if x.size == 0:
            return x
        padded, pullback = jax.vjp(lambda x: pad(x, padding), widen(x))
        return convert(pullback(from_bounds(widen(grad), padded.shape))[0], op.dtype)


for _rank in (1, 2, 3):
    _padding(f"reflection_pad{_rank}d", "reflect")
    _padding(f"replication_pad{_rank}d", "edge")


def _patch_places(sizes: Sequence[int], *geometry: Sequence[int]) -> list[np.ndarray]:
    """Return, for rows and for columns, the pixel at each place of the kernel in each patch."""
    places = []
    for size, kernel, dilation, pad, stride in zip(sizes, *(repeated(values, 2) for values in geometry)):
        starts = np.arange(-pad, size + pad - dilation * (kernel - 1), stride)
        places.append(np.arange(kernel)[:, None] * dilation + starts)
    return places


@lowers("im2col")
def unfold(op: Context, x: Array, *geometry: Sequence[int]) -> Array:
    rows, columns = _patch_places(x.shape[-2:], *geometry)
    patches = Taps.picking(x.shape[-1], columns)(Taps.picking(x.shape[-2], rows)(x, -2), -1)
    return patches.reshape(*x.shape[:-2], *rows.shape, *columns.shape).swapaxes(-3, -2).reshape(op.shape)


@lowers("col2im")
def fold(op: Context, patches: Array, _size: Sequence[int], *geometry: Sequence[int]) -> Array:
    *planes, height, width = op.shape
    rows, columns = _patch_places((height, width), *geometry)
    x = widen(patches).reshape(*planes, len(rows), len(columns), rows.shape[1], columns.shape[1])
    x = x.swapaxes(-3, -2).reshape(*planes, rows.size, columns.size)
    x = Taps.picking(height, rows).transposed()(x, -2)
    return convert(Taps.picking(width, columns).transposed()(x, -1), op.dtype)


def _permuted(op: Context, x: Array, sizes: Sequence[Any], order: Sequence[int]) -> Array:
    return x.reshape(sizes).transpose(order).reshape(op.shape)


@lowers("pixel_shuffle")
def pixel_shuffle(op: Context, x: Array, factor: int) -> Array:
    return _permuted(op, x, (math.prod(op.shape[:-2]), factor, factor, *x.shape[-2:]), (0, 3, 1, 4, 2))


@lowers("pixel_unshuffle")
def pixel_unshuffle(op: Context, x: Array, factor: int) -> Array:
    if x.size == 0:
        return lax.full(op.shape, 0, op.dtype)
    height, width = op.shape[-2:]
    x = from_bounds(x, (*x.shape[:-2], height * factor, width * factor))
    return _permuted(op, x, (math.prod(x.shape[:-2]), height, factor, width, factor), (0, 2, 4, 1, 3))


@lowers("channel_shuffle")
def channel_shuffle(op: Context, x: Array, groups: int) -> Array:
    return _permuted(op, x, (len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:])), (0, 2, 1, 3))
