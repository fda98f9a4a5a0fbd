"""Gathers and scatters. An index out of range is reported, never clamped in silence."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.axes import along, positions
from torch_pjrt._lowering.context import PASSED, Context, Unsupported
from torch_pjrt._lowering.dtypes import convert, is_inexact, widen
from torch_pjrt._lowering.table import lowers

SAFE = "promise_in_bounds"  # for indices that went through Context.checked_index
_METHODS = {"sum": "add", "add": "add", "mean": "add", "prod": "multiply", "multiply": "multiply"}
_METHODS |= {"amax": "max", "amin": "min"}


def _subscript(op: Context, x: Array, indices: Sequence[Array | None]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype.kind != "i" for index in indices):
        raise Unsupported("a mask is among its indices")
    return tuple(
        slice(None) if index is None else op.checked_index(index, size, wraps=True)
        for index, size in zip(indices, x.shape)
    )


def _slices(op: Context, x: Array, dim: int, index: Array, wraps: bool = False) -> tuple[Array, tuple[Any, ...]]:
    """`x` with at least one dimension, and the subscript of whole slices of it."""
    x, axis = along(x, dim)
    return x, (*[slice(None)] * axis, op.checked_index(index.ravel(), x.shape[axis], wraps=wraps))


def _elementwise(op: Context, x: Array, axis: int, index: Array) -> tuple[Array, ...]:
    """Return the subscript of gather and scatter: `index` along `axis`, and each element's own place elsewhere."""
    index = op.checked_index(jnp.atleast_1d(index), x.shape[axis], RuntimeError)
    places = positions(index.shape)
    return (*places[:axis], index, *places[axis + 1 :])


def _held_back(op: Context, x: Array, subscript: tuple[Any, ...]) -> tuple[tuple[Any, ...], str]:
    """Return the subscript and the mode of a write in place. One that must not be made falls outside `x`."""
    if op.may_write is None:
        return subscript, SAFE
    is_made = functools.reduce(jnp.logical_and, [code == PASSED for code in op.codes], op.may_write)
    places = zip(subscript, x.shape)
    return tuple(at if isinstance(at, slice) else jnp.where(is_made, at, size) for at, size in places), "drop"


def combine_at(x: Array, subscript: Any, values: Array, reduction: str = "sum", mode: str = SAFE) -> Array:
    method = _METHODS[reduction]
    if x.dtype == bool:
        method = {"add": "max", "multiply": "min"}.get(method, method)
    return convert(getattr(widen(x).at[subscript], method)(widen(values), mode=mode), x.dtype)


def neutral(reduction: str, dtype: np.dtype) -> Any:
    """Return the value that leaves the reduction's result as it is."""
    if reduction not in ("amax", "amin"):
        return int(_METHODS[reduction] == "multiply")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if reduction == "amax" else np.iinfo(dtype).max
    return reduction == "amin" if dtype.kind == "b" else np.inf if reduction == "amin" else -np.inf


def _reduce_at(x: Array, subscript: Any, values: Array, reduction: str, include_self: bool) -> Array:
    reduction = {"max": "amax", "min": "amin"}.get(reduction, reduction)
    start = widen(x)
    if not include_self:
        start = start.at[subscript].set(jnp.asarray(neutral(reduction, x.dtype), start.dtype), mode=SAFE)
    totals = combine_at(start, subscript, widen(values), reduction)
    if reduction == "mean":
        counts = jnp.maximum(jnp.full(x.shape, int(include_self), np.int64).at[subscript].add(1, mode=SAFE), 1)
        totals = totals / counts.astype(totals.dtype) if is_inexact(x.dtype) else totals // counts
    return convert(totals, x.dtype)


@lowers("index.Tensor")
def index(op: Context, x: Array, indices: Sequence[Array | None]) -> Array:
    return x.at[_subscript(op, x, indices)].get(mode=SAFE) if x.size else lax.full(op.shape, 0, op.dtype)


@lowers("index_put _index_put_impl_", holds_back=True)
def index_put(
    op: Context, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool, *_: Any
) -> Array:
    if x.size == 0:
        return x
    (subscript, mode), values = _held_back(op, x, _subscript(op, x, indices)), convert(values, x.dtype)
    return combine_at(x, subscript, values, mode=mode) if accumulate else x.at[subscript].set(values, mode=mode)


@lowers("index_select")
def index_select(op: Context, x: Array, dim: int, index: Array) -> Array:
    x, subscript = _slices(op, x, dim, index)
    return x.at[subscript].get(mode=SAFE).reshape(op.shape) if x.size else lax.full(op.shape, 0, op.dtype)


@lowers("index_copy", holds_back=True)
def index_copy(op: Context, x: Array, dim: int, index: Array, source: Array) -> Array:
    x, subscript = _slices(op, x, dim, index)
    subscript, mode = _held_back(op, x, subscript)
    return x.at[subscript].set(source, mode=mode).reshape(op.shape)


@lowers("index_add", runtime=["alpha"])
def index_add(op: Context, x: Array, dim: int, index: Array, source: Array, alpha: Array) -> Array:
    x, subscript = _slices(op, x, dim, index)
    return combine_at(x, subscript, source * convert(alpha, x.dtype)).reshape(op.shape)


@lowers("index_fill.int_Scalar index_fill.int_Tensor", runtime=["*"])
def index_fill(op: Context, x: Array, dim: int, index: Array, value: Array) -> Array:
    x, subscript = _slices(op, x, dim, index, wraps=True)
    return x.at[subscript].set(convert(value, x.dtype), mode=SAFE).reshape(op.shape)


@lowers("index_reduce")
def index_reduce(
    op: Context, x: Array, dim: int, index: Array, source: Array, reduction: str, include_self: bool
) -> Array:
    return _reduce_at(*_slices(op, x, dim, index), source, reduction, include_self).reshape(op.shape)


@lowers("take")
def take(op: Context, x: Array, index: Array) -> Array:
    if index.size == 0:
        return lax.full(op.shape, 0, op.dtype)
    return x.ravel().at[op.checked_index(index, x.size, wraps=True)].get(mode=SAFE)


@lowers("put")
def put(op: Context, x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    return index_put(op, x.ravel(), [index.ravel()], source.ravel(), accumulate).reshape(op.shape)


@lowers("gather")
def gather(op: Context, x: Array, dim: int, index: Array, _sparse_grad: bool) -> Array:
    if index.size == 0:
        return lax.full(op.shape, 0, op.dtype)
    x, axis = along(x, dim)
    return x.at[_elementwise(op, x, axis, index)].get(mode=SAFE).reshape(op.shape)


def _scatter_parts(
    op: Context, x: Array, dim: int, index: Array, source: Array
) -> tuple[Array, tuple[Array, ...], Array]:
    x, axis = along(x, dim)
    if source.ndim:
        source = source[tuple(map(slice, jnp.atleast_1d(index).shape))]
    return x, _elementwise(op, x, axis, index), convert(source, x.dtype)


@lowers("scatter.src scatter.value", runtime=["value"])
def scatter(op: Context, x: Array, dim: int, index: Array, source: Array) -> Array:
    if index.size == 0:
        return x
    x, subscript, source = _scatter_parts(op, x, dim, index, source)
    return x.at[subscript].set(source, mode=SAFE).reshape(op.shape)


@lowers("scatter_add")
def scatter_add(op: Context, x: Array, dim: int, index: Array, source: Array) -> Array:
    return combine_at(*_scatter_parts(op, x, dim, index, source)).reshape(op.shape) if index.size else x


@lowers("scatter_reduce.two scatter.reduce scatter.value_reduce", runtime=["value"])
def scatter_reduce(
    op: Context, x: Array, dim: int, index: Array, source: Array, reduction: str, include_self: bool = True
) -> Array:
    if index.size == 0:
        return x
    return _reduce_at(*_scatter_parts(op, x, dim, index, source), reduction, include_self).reshape(op.shape)


@lowers("embedding", runtime=["padding_idx"])
def embedding(op: Context, weight: Array, indices: Array, *_: Any) -> Array:
    return weight.at[op.checked_index(indices, weight.shape[0])].get(mode=SAFE)


@lowers("embedding_dense_backward", runtime=["padding_idx"])
def embedding_backward(
    op: Context, grad: Array, indices: Array, count: int, padding_index: Array, scale_by_frequency: bool
) -> Array:
    indices, grad = indices.ravel(), widen(grad).reshape(indices.size, op.shape[1])
    if scale_by_frequency:
        grad = grad / jnp.zeros(count, grad.dtype).at[indices].add(1)[indices, None]
    rows = jnp.where(indices == padding_index, count, indices)
    return convert(jnp.zeros(op.shape, grad.dtype).at[rows].add(grad, mode="drop"), op.dtype)
