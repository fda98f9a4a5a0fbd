"""Sorting, order statistics and searching. Of equal elements, the earlier one sorts first."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.axes import along
from torch_pjrt._lowering.context import Context, Unsupported
from torch_pjrt._lowering.dtypes import convert, is_floating
from torch_pjrt._lowering.table import lowers


def _order(x: Array, axis: int, descending: bool) -> Array:
    return jnp.argsort(x, axis, stable=True, descending=descending).astype(np.int64)


@lowers("sort.stable")
def sort(op: Context, x: Array, _stable: bool | None, dim: int, descending: bool) -> tuple[Array, Array]:
    x, axis = along(x, dim)
    order = _order(x, axis, descending)
    return jnp.take_along_axis(x, order, axis).reshape(op.shape), order.reshape(op.shape)


@lowers("topk")
def topk(op: Context, x: Array, k: int, dim: int, largest: bool, _sorted: bool) -> tuple[Array, Array]:
    x, axis = along(x, dim)
    if largest and x.dtype == np.float32 and k:
        # XLA ranks a NaN by its sign, and torch ranks every NaN first.
        order = lax.top_k(jnp.where(jnp.isnan(x), np.nan, x), k, axis=axis)[1].astype(np.int64)
    else:
        order = lax.slice_in_dim(_order(x, axis, largest), 0, k, axis=axis)
    return jnp.take_along_axis(x, order, axis).reshape(op.shape), order.reshape(op.shape)


def _picked(op: Context, x: Array, axis: int, rank_of: Callable[[Array], Array | int]) -> list[Array]:
    """Return the value and index at a place in the sorted order, which `rank_of` chooses from the sorted values."""
    if not x.size:
        return [jnp.zeros(*spec) for spec in op.results]
    order = _order(x, axis, descending=False)
    values = jnp.take_along_axis(x, order, axis)
    rank = jnp.broadcast_to(rank_of(values), (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return [jnp.take_along_axis(each, rank, axis).reshape(op.shape) for each in (values, order)[: len(op.results)]]


@lowers("kthvalue", runtime=["k"], plans_each_value=True)
def kthvalue(op: Context, x: Array, k: Array, dim: int, _keepdim: bool) -> list[Array]:
    return _picked(op, *along(x, dim), lambda values: k - 1)


def _median(name: str, skips_nan: bool) -> None:
    @lowers(f"{name} {name}.dim")
    def lower(op: Context, x: Array, dim: int | None = None, _keepdim: bool = False) -> list[Array]:
        if dim is None and not x.size:
            if not is_floating(x.dtype):
                raise Unsupported("the median of no integers is whatever the host makes of NaN")
            return [jnp.full((), np.nan, x.dtype)]
        x, axis = along(x.ravel() if dim is None else x, dim or 0)
        size, numbers = x.shape[axis], (~jnp.isnan(x)).sum(axis, keepdims=True)  # NaNs sort last
        if skips_nan:
            return _picked(op, x, axis, lambda values: (jnp.where(numbers == 0, size, numbers) - 1) // 2)
        return _picked(op, x, axis, lambda values: jnp.where(numbers < size, numbers, (size - 1) // 2))


_median("median", skips_nan=False)
_median("nanmedian", skips_nan=True)


@lowers("mode")
def mode(op: Context, x: Array, dim: int, _keepdim: bool) -> list[Array]:
    x, axis = along(x, dim)

    def end_of_longest_run(values: Array) -> Array:
        places = lax.broadcasted_iota(np.int64, x.shape, axis)
        starts = lax.cummax(jnp.where(values != jnp.roll(values, 1, axis), places, 0), axis)
        return jnp.argmax(places - starts, axis, keepdims=True)

    return _picked(op, x, axis, end_of_longest_run)


def bisect(edges: Array, values: Array, right: bool) -> Array:
    """Searches the last dimension. It probes where torch does, so NaNs and unsorted edges give torch's answers."""
    size = edges.shape[-1]

    def halve(_step: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) >> 1
        edge = edges.at[middle].get(mode="clip") if edges.ndim == 1 else jnp.take_along_axis(edges, middle, -1, "clip")
        goes_left = (edge > values if right else edge >= values) | (low == high)
        return jnp.where(goes_left, low, middle + 1), jnp.where(goes_left, middle, high)

    start = jnp.zeros(values.shape, np.int64)
    return lax.fori_loop(0, sizes.bound(size).bit_length(), halve, (start, start + size))[0] if size else start


@lowers("searchsorted.Tensor searchsorted.Scalar", runtime=["self"])
def searchsorted(
    op: Context,
    edges: Array,
    values: Array,
    _int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    if sorter is not None:
        edges = jnp.take_along_axis(edges, op.checked_index(sorter, edges.shape[-1], RuntimeError), -1)
    found = bisect(convert(edges, op.promoted), convert(values, op.promoted), right or side == "right")
    return convert(found, op.dtype)


@lowers("bucketize.Tensor bucketize.Scalar", runtime=["self"])
def bucketize(op: Context, values: Array, edges: Array, int32: bool, right: bool) -> Array:
    return searchsorted(op, edges, values, int32, right)


@lowers("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor", runtime=["*"])
def isin(op: Context, elements: Array, candidates: Array, _assume_unique: bool, invert: bool) -> Array:
    method = "compare_all" if candidates.size <= 64 else "binary_search"
    return jnp.isin(convert(elements, op.promoted), convert(candidates, op.promoted), invert=invert, method=method)
