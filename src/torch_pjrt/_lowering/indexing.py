"""Gathers and scatters. An index out of range is reported, never clamped in silence."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.axes import along
from torch_pjrt._lowering.context import Op
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.table import lowers

SAFE = "promise_in_bounds"  # for indices that went through Op.checked_index


def _subscript(op: Op, x: Array, indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(
        slice(None) if index is None else op.checked_index(index, size, wraps=True)
        for index, size in zip(indices, x.shape)
    )


def _at_axis(axis: int, index: Array) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


def _elementwise(op: Op, x: Array, axis: int, index: Array) -> tuple[Array, ...]:
    """The subscript of gather and scatter: `index` along `axis`, and each element's own place elsewhere."""
    index = op.checked_index(jnp.atleast_1d(index), x.shape[axis], RuntimeError)
    places = jnp.indices(index.shape, sparse=True)
    return (*places[:axis], index, *places[axis + 1 :])


def _add_at(x: Array, subscript: Any, values: Array) -> Array:
    if x.dtype == bool:
        return x.at[subscript].max(values, mode=SAFE)
    return convert(widen(x).at[subscript].add(widen(values), mode=SAFE), x.dtype)


@lowers("index.Tensor")
def index(op: Op, x: Array, indices: Sequence[Array | None]) -> Array:
    return x.at[_subscript(op, x, indices)].get(mode=SAFE) if x.size else lax.full(op.shape, 0, op.dtype)


@lowers("index_put _index_put_impl_")
def index_put(op: Op, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool, *_: Any) -> Array:
    subscript, values = _subscript(op, x, indices), convert(values, x.dtype)
    return _add_at(x, subscript, values) if accumulate else x.at[subscript].set(values, mode=SAFE)


@lowers("index_select")
def index_select(op: Op, x: Array, dim: int, index: Array) -> Array:
    x, axis = along(x, dim)
    return x.at[_at_axis(axis, op.checked_index(index.ravel(), x.shape[axis]))].get(mode=SAFE).reshape(op.shape)


@lowers("index_copy")
def index_copy(op: Op, x: Array, dim: int, index: Array, source: Array) -> Array:
    x, axis = along(x, dim)
    subscript = _at_axis(axis, op.checked_index(index.ravel(), x.shape[axis]))
    return x.at[subscript].set(source, mode=SAFE).reshape(op.shape)


@lowers("index_add", runtime=["alpha"])
def index_add(op: Op, x: Array, dim: int, index: Array, source: Array, alpha: Array) -> Array:
    x, axis = along(x, dim)
    subscript = _at_axis(axis, op.checked_index(index.ravel(), x.shape[axis]))
    return _add_at(x, subscript, source * convert(alpha, x.dtype)).reshape(op.shape)


@lowers("gather")
def gather(op: Op, x: Array, dim: int, index: Array, _sparse_grad: bool) -> Array:
    if index.size == 0:
        return lax.full(op.shape, 0, op.dtype)
    x, axis = along(x, dim)
    return x.at[_elementwise(op, x, axis, index)].get(mode=SAFE).reshape(op.shape)


def _scatter_parts(op: Op, x: Array, dim: int, index: Array, source: Array) -> tuple[Array, tuple[Array, ...], Array]:
    x, axis = along(x, dim)
    if source.ndim:
        source = source[tuple(map(slice, jnp.atleast_1d(index).shape))]
    return x, _elementwise(op, x, axis, index), convert(source, x.dtype)


@lowers("scatter.src scatter.value", runtime=["value"])
def scatter(op: Op, x: Array, dim: int, index: Array, source: Array) -> Array:
    if index.size == 0:
        return x
    x, subscript, source = _scatter_parts(op, x, dim, index, source)
    return x.at[subscript].set(source, mode=SAFE).reshape(op.shape)


@lowers("scatter_add")
def scatter_add(op: Op, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _add_at(*_scatter_parts(op, x, dim, index, source)).reshape(op.shape) if index.size else x


@lowers("embedding")
def embedding(op: Op, weight: Array, indices: Array, *_: Any) -> Array:
    return weight.at[op.checked_index(indices, weight.shape[0])].get(mode=SAFE)


@lowers("embedding_dense_backward")
def embedding_backward(
    op: Op, grad: Array, indices: Array, count: int, padding_index: int, scale_by_frequency: bool
) -> Array:
    indices, grad = indices.ravel(), widen(grad).reshape(indices.size, op.shape[1])
    if scale_by_frequency:
        grad = grad / jnp.zeros(count, grad.dtype).at[indices].add(1)[indices, None]
    rows = jnp.where(indices == padding_index, count, indices)
    return convert(jnp.zeros(op.shape, grad.dtype).at[rows].add(grad, mode="drop"), op.dtype)


@lowers("nonzero_static")
def nonzero_static(op: Op, x: Array, size: int, fill_value: int) -> Array:
    if x.ndim == 0 or x.size == 0:
        return lax.full(op.shape, fill_value, np.int64)
    return jnp.stack(jnp.nonzero(x, size=size, fill_value=fill_value), 1)
