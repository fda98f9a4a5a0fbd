"""Max pooling over windows that are not evenly spaced, and unpooling."""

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
from torch_pjrt._lowering.spatial.pooling import adaptive_windows
from torch_pjrt._lowering.table import lowers


def _by_plane(x: Array, rank: int) -> Array:
    return x.reshape(math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:]))


def _window_maxima(op: Context, x: Array, windows: Sequence[Any]) -> tuple[Array, Array]:
    """`windows` has, for each pooled axis, the places that each output covers: (planes or 1, outputs, taps)."""
    if 0 in op.shape:
        return lax.full(op.shape, 0, op.dtype), lax.full(op.shape, 0, np.int64)
    places = jnp.zeros((1, 1, 1), np.int32)
    for size, window in zip(x.shape[-len(windows) :], windows):
        places = places[:, :, None, :, None] * size + window.astype(np.int32)[:, None, :, None, :]
        places = places.reshape(len(places), places.shape[1] * places.shape[2], -1)
    values = jnp.take_along_axis(_by_plane(x, len(windows)), places.reshape(len(places), -1), 1, mode="clip")
    values = values.reshape(-1, *places.shape[1:])
    # As on the CPU, the first maximum wins, but the last NaN.
    largest, last_nan = values.max(2, keepdims=True), jnp.where(values != values, places, -1).max(2)
    first = jnp.where(values == largest, places, np.iinfo(np.int32).max).min(2)
    maxima = jnp.where(last_nan >= 0, np.nan, largest[..., 0])
    return maxima.reshape(op.shape), jnp.where(last_nan >= 0, last_nan, first).astype(np.int64).reshape(op.shape)


def _adaptive_window(size: int, count: int) -> Array:
    """A shorter window repeats its last place."""
    places, _, ends = adaptive_windows(size, count)
    return jnp.minimum(places, ends - 1)[None]


def _fractional_window(op: Context, samples: Array, size: int, kernel: int, count: int) -> Array:
    step = np.asarray(size - kernel, samples.dtype) / np.asarray(max(count - 1, 1), samples.dtype)
    outputs, samples = np.arange(count), samples[:, None]
    starts = ((outputs.astype(samples.dtype) + samples) * step).astype(np.int32) - (samples * step).astype(np.int32)
    starts = op.checked_index(jnp.where(outputs == count - 1, size - kernel, starts), size - kernel + 1, RuntimeError)
    return starts[..., None] + jnp.arange(kernel)[None, None]


def _register(rank: int) -> None:
    @lowers(f"adaptive_max_pool{rank}d")
    def adaptive(op: Context, x: Array, _counts: Sequence[int]) -> tuple[Array, Array]:
        return _window_maxima(op, x, list(map(_adaptive_window, x.shape[-rank:], op.shape[-rank:])))

    @lowers(f"fractional_max_pool{rank}d")
    def fractional(op: Context, x: Array, kernel: Sequence[int], _counts: Any, samples: Array) -> tuple[Array, Array]:
        samples = samples.reshape(-1, rank)[: math.prod(x.shape[:-rank])].T
        each = zip(samples[::-1] if rank == 2 else samples, x.shape[-rank:], repeated(kernel, rank), op.shape[-rank:])
        return _window_maxima(op, x, [_fractional_window(op, *axis) for axis in each])

    @lowers(f"adaptive_max_pool{rank}d_backward fractional_max_pool{rank}d_backward")
    def backward(op: Context, grad: Array, x: Array, *rest: Any) -> Array:
        add = jax.vmap(lambda plane, places, values: plane.at[places].add(values, mode="drop"))
        planes = (_by_plane(each, rank) for each in (jnp.zeros_like(widen(x)), rest[-1], widen(grad)))
        return convert(add(*planes), op.dtype).reshape(op.shape)

    @lowers(f"max_unpool{rank}d")
    def unpool(op: Context, x: Array, indices: Array, *_: Any) -> Array:
        planes = _by_plane(lax.full(op.shape, 0, op.dtype), rank)
        places = op.checked_index(_by_plane(indices, rank), planes.shape[1], RuntimeError)
        put = jax.vmap(lambda plane, places, values: plane.at[places].set(values, mode="drop"))
        return put(planes, places, _by_plane(x, rank)).reshape(op.shape)


_register(2)
_register(3)
