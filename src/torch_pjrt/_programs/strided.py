"""Reads and writes a view of a storage, given only torch's sizes, strides and offset.

A storage's array lists its elements in memory order, in whatever shape it was made with. Most
views are a slice of some reshape of it, transposed and broadcast, which XLA fuses or folds away.
The others (overlapping windows, offsets known only at run time) take a gather or a scatter.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._ir.views import Steps, View, dense_tail
from torch_pjrt._lowering import steering

Offset = int | Array


def read(view: View, storage: Array | None, offset: Offset = 0) -> Array:
    if storage is None or view.numel == 0:
        return lax.full(view.sizes, 0, view.array_dtype)
    elements = reinterpret(storage, view.array_dtype)
    if not view.is_whole:
        elements = _take(elements, view.steps, offset)
    value = lax.transpose(lax.reshape(elements, view.memory_shape), np.argsort(view.order).tolist())
    if value.shape != view.sizes:
        value = lax.broadcast_in_dim(value, view.sizes, range(value.ndim))
    return flip_signs(view, value)


def write(view: View, storage: Array | None, value: Array, offset: Offset = 0, is_zeros: bool = False) -> Array | None:
    """Return the storage's new array. It keeps the old one's shape, so that XLA can reuse the buffer.

    `is_zeros` says that the storage has nothing else, as when the gradient of a slice is made.
    """
    if view.numel == 0:
        return storage
    value = lax.transpose(flip_signs(view, value), view.order)
    if value.shape != view.memory_shape:
        value = lax.slice(value, [0] * value.ndim, view.memory_shape)
    if view.is_whole:
        return value if storage is None or storage.size != value.size else lax.reshape(value, storage.shape)
    length, odd_bytes = divmod(view.storage_nbytes, view.dtype.itemsize)
    elements = lax.full((length,), 0, value.dtype) if storage is None else reinterpret(storage, value.dtype)
    elements = lax.reshape(_put(elements, view.steps, offset, value, is_zeros or storage is None), elements.shape)
    if odd_bytes:
        tail = lax.full((odd_bytes,), 0, np.uint8) if storage is None else _to_bytes(storage)[-odd_bytes:]
        return jnp.concatenate([_to_bytes(elements), tail])
    return elements


def flip_signs(view: View, value: Array) -> Array:
    value = lax.conj(value) if view.conj else value
    return lax.neg(value) if view.neg else value


def reinterpret(storage: Array, dtype: np.dtype) -> Array:
    """Return the same bytes as elements of `dtype`."""
    if storage.dtype == dtype:
        return storage
    if storage.dtype.kind == "c":
        return reinterpret(jnp.stack([storage.real, storage.imag], -1), dtype)
    if storage.dtype == bool:
        return reinterpret(storage.astype(np.uint8), dtype)
    if dtype.kind == "c":
        parts = _groups(reinterpret(storage, np.finfo(dtype).dtype), 2)
        return lax.complex(parts[:, 0], parts[:, 1])
    if dtype.kind == "b":
        return reinterpret(storage, np.dtype(np.uint8)) != 0
    return steering.bitcast(storage, dtype)


def _to_bytes(storage: Array) -> Array:
    return reinterpret(storage, np.dtype(np.uint8)).ravel()


def _groups(array: Array, size: int) -> Array:
    return array.ravel()[: array.size // size * size].reshape(-1, size)


@dataclass
class _Box:
    """A strided slice of the storage, once that is reshaped to `shape`."""

    shape: list[int]
    starts: list[int]
    limits: list[int]
    strides: list[int]


def _as_box(length: int, steps: Steps, offset: int) -> _Box | None:
    box, outer = _Box([], [], [], []), length
    for size, stride in (*steps, (1, 1)):
        unit = math.gcd(stride, outer)
        start, step = offset % outer // unit, stride // unit
        limit = start + (size - 1) * step + 1
        if limit > outer // unit:
            return None
        if outer > unit:
            box.shape.append(outer // unit)
            box.starts.append(start)
            box.limits.append(limit)
            box.strides.append(step)
        outer = unit
    return box


def _window(steps: Steps) -> tuple[int, int]:
    """Return the view's extent, and that rounded up to whole rows of its outermost dimension."""
    span = 1 + sum((size - 1) * stride for size, stride in steps)
    return span, max(span, math.prod(steps[0])) if steps else span


def _runs(steps: Steps, offset: Offset) -> tuple[Array, int]:
    """Return where each unbroken run of the view starts, and how long the runs are."""
    outer = len(steps) - dense_tail(steps)
    starts = jnp.asarray(offset, np.int64)
    for size, stride in steps[:outer]:
        starts = starts[..., None] + lax.iota(np.int64, size) * stride
    return starts.reshape(-1, 1), math.prod(size for size, _ in steps[outer:])


def _take(elements: Array, steps: Steps, offset: Offset) -> Array:
    if isinstance(offset, int):
        if box := _as_box(elements.size, steps, offset):
            return lax.slice(lax.reshape(elements, box.shape), box.starts, box.limits, box.strides)
        span, padded = _window(steps)
        if _as_box(padded, steps, 0):
            return _take(jnp.pad(elements.ravel()[offset : offset + span], (0, padded - span)), steps, 0)
    starts, run = _runs(steps, offset)
    numbers = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
    return lax.gather(elements.ravel(), starts, numbers, (run,), mode="promise_in_bounds")


def _put(elements: Array, steps: Steps, offset: Offset, value: Array, is_zeros: bool) -> Array:
    box = _as_box(elements.size, steps, offset) if isinstance(offset, int) else None
    if box is not None:
        elements = lax.reshape(elements, box.shape)
        patch = lax.reshape(value, [len(range(*bounds)) for bounds in zip(box.starts, box.limits, box.strides)])
        if is_zeros:
            ends = zip(box.starts, box.limits, box.strides, box.shape)
            return lax.pad(patch, np.zeros((), patch.dtype), [(i, size - j, step - 1) for i, j, step, size in ends])
        if any(stride > 1 for stride in box.strides):
            gaps = [(0, 0, stride - 1) for stride in box.strides]
            chosen = lax.pad(lax.full(patch.shape, True), False, gaps)
            spread = lax.pad(patch, np.zeros((), patch.dtype), gaps)
            patch = lax.select(chosen, spread, lax.slice(elements, box.starts, box.limits))
        return steering.updated(elements, patch, box.starts)
    starts, run = _runs(steps, offset)
    if len(starts) == 1:
        return steering.updated(elements.ravel(), value.ravel(), [starts[0, 0]])
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=(1,), inserted_window_dims=(), scatter_dims_to_operand_dims=(0,)
    )
    return lax.scatter(elements.ravel(), starts, value.reshape(-1, run), numbers, mode="promise_in_bounds")
