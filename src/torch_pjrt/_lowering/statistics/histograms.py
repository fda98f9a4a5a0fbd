"""Histograms."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, is_inexact, widen
from torch_pjrt._lowering.elementwise.division import exact_divide
from torch_pjrt._lowering.numbers import Number
from torch_pjrt._lowering.statistics.sorting import bisect
from torch_pjrt._lowering.table import lowers

Limits = Sequence[Number] | None


def _range_of(op: Context, x: Array, is_used: bool | Array = True) -> tuple[Array, Array]:
    low, high = (x.min(), x.max()) if x.size else (convert(0, x.dtype), convert(1, x.dtype))
    is_finite = jnp.isfinite(low) & jnp.isfinite(high)
    op.require(is_finite | jnp.logical_not(is_used), RuntimeError, "the range of the data is not finite")
    return low, high


def _apart(low: Array, high: Array, margin: float) -> tuple[Array, Array]:
    return jnp.where(low == high, low - margin, low), jnp.where(low == high, high + margin, high)


def _outer_edges(op: Context, x: Array, limits: Limits) -> tuple[Array, Array]:
    if limits is None:
        return _apart(*_range_of(op, x), margin=0.5)
    low, high = limits
    op.require(jnp.less_equal(low, high), RuntimeError, "min should not exceed max")
    return _apart(convert(low, x.dtype), convert(high, x.dtype), margin=0.5)


def _tally(places: Array, is_counted: Array, count: int, weights: Array | None = None) -> Array:
    amounts = 1 if weights is None else widen(weights).ravel()
    totals = jnp.zeros(count, np.int64 if weights is None else widen(weights).dtype)
    return totals.at[jnp.where(is_counted, places, count)].add(amounts, mode="drop")


@lowers("histc", constant=["min", "max"], plans_each_value=True)
def histc(op: Context, x: Array, bins: int, low: Number, high: Number) -> Array:
    x = x.ravel() if is_inexact(x.dtype) else x.ravel().astype(np.int64)
    first, last = convert(low, x.dtype), convert(high, x.dtype)
    least, greatest = _range_of(op, x, is_used=first == last)
    first, last = _apart(jnp.where(first == last, least, first), jnp.where(first == last, greatest, last), margin=1)
    places = (exact_divide if is_inexact(x.dtype) else lax.div)((x - first) * bins, last - first).astype(np.int64)
    return convert(_tally(jnp.minimum(places, bins - 1), (x >= first) & (x <= last), bins), op.dtype)


def _columns(x: Array) -> list[Array]:
    return list(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).T)


@lowers("_histogramdd_bin_edges", constant=["range"])
def even_edges(op: Context, x: Array, bins: Sequence[int], limits: Limits, *_: Any) -> list[Array]:
    edges = []
    for axis, (column, count) in enumerate(zip(_columns(x), bins)):
        low, high = _outer_edges(op, column, limits and limits[2 * axis : 2 * axis + 2])
        step, places = exact_divide(high - low, jnp.asarray(count, x.dtype)), jnp.arange(count + 1, dtype=x.dtype)
        edges.append(jnp.where(places < (count + 1) // 2, low + step * places, high - step * (count - places)))
    return edges


@lowers("_histogramdd_from_bin_tensors")
def from_edges(op: Context, x: Array, edges: Sequence[Array], weights: Array | None, density: bool) -> Array:
    places, is_counted = jnp.zeros((), np.int64), jnp.ones((), bool)
    for column, own in zip(_columns(x), edges):
        places = places * (len(own) - 1) + jnp.minimum(bisect(own, column, right=True), len(own) - 1) - 1
        is_counted &= (column >= own[0]) & (column <= own[-1])
    totals = convert(_tally(places, is_counted, math.prod(op.shape), weights), op.dtype).reshape(op.shape)
    if not density:
        return totals
    return functools.reduce(jnp.divide, jnp.ix_(*map(jnp.diff, edges)), totals / totals.sum())


@lowers("_histogramdd_from_bin_cts", constant=["range"])
def from_counts(op: Context, x: Array, bins: Sequence[int], limits: Limits, *options: Any) -> Array:
    return from_edges(op, x, even_edges(op, x, bins, limits), *options)


@lowers("histogram.bins_tensor")
def histogram(op: Context, x: Array, edges: Array, *options: Any) -> tuple[Array, Array]:
    return from_edges(op, x.reshape(x.size, 1), [edges], *options), edges


@lowers("histogram.bin_ct", constant=["range"])
def even_histogram(op: Context, x: Array, bins: int, limits: Limits, *options: Any) -> tuple[Array, Array]:
    return histogram(op, x, even_edges(op, x.reshape(x.size, 1), [bins], limits)[0], *options)
