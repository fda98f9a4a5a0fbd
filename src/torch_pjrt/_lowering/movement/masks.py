"""Ops that address the elements under a mask. Each has a static shape, so that none needs the host."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert
from torch_pjrt._lowering.movement.indexing import SAFE, combine_at
from torch_pjrt._lowering.table import lowers

_WRONG_COUNT = "shape mismatch: the values cannot be broadcast to the {} elements that the mask selects"


def _ranks(mask: Array) -> Array:
    """Return, for each true element of the flattened mask, how many come before it."""
    return jnp.cumsum(mask.ravel(), dtype=np.int64) - 1


def compact(values: Array, mask: Array, size: int) -> Array:
    """Return the first `size` of `values` that lie under `mask`, padded with zeros."""
    places = jnp.where(mask.ravel(), _ranks(mask), size)
    return jnp.zeros(size, values.dtype).at[places].set(values.ravel(), mode="drop")


def _coordinates(mask: Array, size: int) -> Sequence[Array]:
    flat = compact(lax.iota(np.int64, mask.size), mask, size)
    return [flat // max(1, math.prod(mask.shape[axis + 1 :])) % max(1, n) for axis, n in enumerate(mask.shape)]


@lowers("nonzero_static", runtime=["fill_value"])
def nonzero_static(op: Context, x: Array, size: int, fill_value: Array) -> Array:
    if x.ndim == 0 or x.size == 0 or size == 0:
        return lax.full(op.shape, fill_value, np.int64)
    is_found = jnp.arange(size) < jnp.count_nonzero(x)
    return jnp.where(is_found[:, None], jnp.stack(_coordinates(x != 0, size), 1), fill_value)


@lowers("masked_scatter")
def masked_scatter(op: Context, x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    count = mask.sum()
    op.require(count <= source.size, RuntimeError, f"the mask selects {{}} elements, source has {source.size}", count)
    if source.size == 0 or x.size == 0:
        return x
    return jnp.where(mask, source.ravel().at[_ranks(mask)].get(mode="clip").reshape(x.shape), x)


@lowers("masked_scatter_backward", needs_real_data=True)
def masked_scatter_backward(op: Context, grad: Array, mask: Array, sizes: Sequence[int]) -> Array:
    grad, mask = jnp.broadcast_arrays(grad, mask)
    return compact(grad, mask, math.prod(sizes)).reshape(sizes)


def with_count(op: Context, mask: Array, count: Array) -> list[Array]:
    """`mask`, which has to select `count` elements."""
    op.require(mask.sum() == count, RuntimeError, _WRONG_COUNT, mask.sum())
    return [mask]


def assign(
    op: Context, x: Array, values: Array, *given: Array, present: tuple[bool, ...], accumulate: bool
) -> list[Array]:
    """`index_put` with a mask among several indices. `present` is false for each dimension that is taken whole.

    If the values or the other indices say how many elements the masks must select, that is checked
    when the program runs. Otherwise there is room for as many as they could, and the rest is dropped.
    """
    remaining = iter(given)
    indices = [next(remaining) if is_present else None for is_present in present]
    masks = [index for index in given if index.dtype == bool]
    before, after = _whole_dimensions(x, indices)
    try:
        *leading, length = np.broadcast_shapes((1,), *(index.shape for index in given if index.dtype != bool))
    except ValueError:
        raise IndexError("shape mismatch: indexing tensors could not be broadcast together") from None
    is_set_by_indices = length != 1
    if not is_set_by_indices and values.ndim > len(after):
        length = values.shape[-1 - len(after)]
    values = _fitted(convert(values, x.dtype), (*before, *leading, length, *after))
    counts = jnp.stack([mask.sum() for mask in masks])
    common = length if is_set_by_indices else jnp.where(counts.min() == 0, 0, counts.max())
    message = "shape mismatch: a mask selects {} elements, which cannot be broadcast with the other indices"
    op.require((counts == 1) | (counts == common), IndexError, message, counts)
    if length != 1 and not is_set_by_indices:
        op.require(jnp.equal(common, length), RuntimeError, _WRONG_COUNT, common)
    room = max(mask.size for mask in masks) if length == 1 else length
    if x.size == 0 or room == 0:
        return [x]
    subscript = _padded_subscript(op, x, indices, jnp.arange(room) < common)
    if accumulate:
        return [combine_at(x, subscript, values, mode="drop")]
    return [x.at[subscript].set(values, mode="drop")]


def _whole_dimensions(x: Array, indices: Sequence[Array | None]) -> tuple[Sequence[int], Sequence[int]]:
    """Return the sizes that come before and after the indexed ones in `x[indices]`."""
    is_indexed: list[bool] = []
    for index in indices:
        is_indexed += [index is not None] * (index.ndim if index is not None and index.dtype == bool else 1)
    axes = np.flatnonzero(is_indexed)
    whole = [size for axis, size in enumerate(x.shape) if axis not in axes]
    split = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return whole[:split], whole[split:]


def _fitted(values: Array, shape: tuple[int, ...]) -> Array:
    if values.ndim > len(shape) or any(a not in (1, b) for a, b in zip(values.shape[::-1], shape[::-1])):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to indexing result "
            f"of shape {list(shape)}"
        )
    return jnp.broadcast_to(values, shape)


def _padded_subscript(op: Context, x: Array, indices: Sequence[Array | None], is_used: Array) -> tuple[Any, ...]:
    subscript: list[Any] = []
    for index in indices:
        if index is None:
            subscript.append(slice(None))
        elif index.dtype == bool:
            places = jnp.where(index.sum() == 1, 0, jnp.arange(is_used.size))
            for coordinates, size in zip(_coordinates(index, is_used.size), index.shape):
                subscript.append(jnp.where(is_used, coordinates.at[places].get(mode=SAFE), size))
        else:
            subscript.append(op.checked_index(jnp.where(is_used, index, 0), x.shape[len(subscript)], wraps=True))
    return tuple(subscript)
