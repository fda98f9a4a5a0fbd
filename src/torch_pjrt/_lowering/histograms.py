"""Histograms."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_pjrt._lowering.context import Op
from torch_pjrt._lowering.division import exact_divide
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.sorting import bisect
from torch_pjrt._lowering.table import lowers

Limits = Sequence[float] | None


def _outer_edges(op: Op, x: Array, limits: Limits, margin: float) -> tuple[Array, Array]:
    """The given limits or else the data's, moved apart by `margin` if they are equal."""
    if limits is None and x.size:
        low, high = x.min(), x.max()
        op.require(jnp.isfinite(low) & jnp.isfinite(high), RuntimeError, "the range of the data is not finite")
    else:
        low, high = (jnp.asarray(limit, x.dtype) for limit in limits or (0, 1))
    return jnp.where(low == high, low - margin, low), jnp.where(low == high, high + margin, high)


def _tally(places: Array, is_counted: Array, count: int, weights: Array | None = None) -> Array:
    amounts = 1 if weights is None else widen(weights).ravel()
    totals = jnp.zeros(count, np.int64 if weights is None else widen(weights).dtype)
    return totals.at[jnp.where(is_counted, places, count)].add(amounts, mode="drop")


@lowers("histc")
def histc(op: Op, x: Array, bins: int, low: float, high: float) -> Array:
    x = x.ravel()
    first, last = _outer_edges(op, x, None if low == high else (low, high), margin=1)
    places = exact_divide((x - first) * bins, last - first).astype(np.int64)
    return convert(_tally(jnp.minimum(places, bins - 1), (x >= first) & (x <= last), bins), op.dtype)


def _columns(x: Array) -> list[Array]:
    return list(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).T)


@lowers("_histogramdd_bin_edges")
def even_edges(op: Op, x: Array, bins: Sequence[int], limits: Limits, *_: Any) -> list[Array]:
    edges = []
    for axis, (column, count) in enumerate(zip(_columns(x), bins)):
        low, high = _outer_edges(op, column, limits and limits[2 * axis : 2 * axis + 2], margin=0.5)
        step, places = exact_divide(high - low, jnp.asarray(count, x.dtype)), jnp.arange(count + 1, dtype=x.dtype)
        edges.append(jnp.where(places < (count + 1) // 2, low + step * places, high - step * (count - places)))
    return edges


@lowers("_histogramdd_from_bin_tensors")
def from_edges(op: Op, x: Array, edges: Sequence[Array], weights: Array | None, density: bool) -> Array:
    places, is_counted = jnp.zeros((), np.int64), jnp.ones((), bool)
    for column, own in zip(_columns(x), edges):
        places = places * (len(own) - 1) + jnp.minimum(bisect(own, column, right=True), len(own) - 1) - 1
        is_counted &= (column >= own[0]) & (column <= own[-1])
    totals = convert(_tally(places, is_counted, math.prod(op.shape), weights), op.dtype).reshape(op.shape)
    if not density:
        return totals
    return functools.reduce(jnp.divide, jnp.ix_(*map(jnp.diff, edges)), totals / totals.sum())


@lowers("_histogramdd_from_bin_cts")
def from_counts(op: Op, x: Array, bins: Sequence[int], limits: Limits, *options: Any) -> Array:
    return from_edges(op, x, even_edges(op, x, bins, limits), *options)


@lowers("histogram.bins_tensor")
def histogram(op: Op, x: Array, edges: Array, *options: Any) -> tuple[Array, Array]:
    return from_edges(op, x.reshape(x.size, 1), [edges], *options), edges


@lowers("histogram.bin_ct")
def even_histogram(op: Op, x: Array, bins: int, limits: Limits, *options: Any) -> tuple[Array, Array]:
    return histogram(op, x, even_edges(op, x.reshape(x.size, 1), [bins], limits)[0], *options)
