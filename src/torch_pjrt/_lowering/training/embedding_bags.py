"""Bags of embeddings, and the clipping of embeddings to a largest norm."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.numbers import Number
from torch_pjrt._lowering.statistics.reductions import p_norm
from torch_pjrt._lowering.table import lowers

SUM, MEAN, MAX = range(3)


def _bags(indices: Array, offsets: Array, count: int, padding_index: int | Array) -> Array:
    """Return each index's bag. Padding gets `count`, which scatters drop and gathers fill."""
    bags = jnp.zeros(indices.size, np.int32).at[offsets].add(1, mode="drop").cumsum() - 1
    return jnp.where(indices == padding_index, count, bags)


def _rows(table: Array, places: Array) -> Array:
    return (
        table.at[places].get(mode="fill", fill_value=0)
        if table.size
        else jnp.zeros_like(table, shape=(len(places), table.shape[1]))
    )


def _fitted(values: Array, spec: Any) -> Array:
    """The CPU leaves out the side results that its own gradient does not need. Ours needs no more."""
    return convert(values, spec.dtype) if values.shape == spec.shape else jnp.zeros(spec.shape, spec.dtype)


def _check_offsets(op: Context, offsets: Array, indices: Array) -> None:
    op.require(offsets[:1] == 0, RuntimeError, "offsets[0] has to be 0, but got {}", offsets[:1])
    op.require(offsets <= indices.size, RuntimeError, f"offset {{}} is beyond the {indices.size} indices", offsets)
    op.require(offsets[:-1] <= offsets[1:], RuntimeError, "offsets must not decrease, but fall to {}", offsets[1:])


@lowers("_embedding_bag _embedding_bag_forward_only", runtime=["padding_idx"])
def embedding_bag(
    op: Context,
    weight: Array,
    indices: Array,
    offsets: Array,
    _scale_by_frequency: bool,
    mode: int,
    _sparse: bool,
    sample_weights: Array | None,
    _includes_last_offset: bool,
    padding_index: Array,
) -> list[Array]:
    count, indices = op.shape[0], indices.ravel()
    if not op.has_good_indices:
        _check_offsets(op, offsets, indices)
    bags = _bags(indices, offsets, count, padding_index)
    rows = widen(_rows(weight, op.checked_index(indices, len(weight), RuntimeError)))
    sizes = jax.ops.segment_sum(jnp.ones_like(bags), bags, count)
    winners = sizes
    if mode == MAX and rows.size and count:
        places = lax.iota(np.int32, indices.size)[:, None]
        is_first = places == _rows(jax.ops.segment_min(places, bags, count), bags)
        rows = jnp.where(jnp.isnan(rows) & ~is_first, -np.inf, rows)  # in torch, only a bag's first NaN wins
        y = jnp.where(sizes[:, None] > 0, jax.ops.segment_max(rows, bags, count), 0)
        places = jnp.where(rows < _rows(y, bags), indices.size, places)
        winners = indices.at[jax.ops.segment_min(places, bags, count)].get(mode="fill", fill_value=0)
    else:
        y = jax.ops.segment_sum(rows if sample_weights is None else rows * widen(sample_weights)[:, None], bags, count)
        y = y / jnp.maximum(sizes, 1).astype(y.dtype)[:, None] if mode == MEAN else y
    owners = _bags(indices, offsets, count, -1)
    return [convert(y, op.dtype), *map(_fitted, (owners, sizes, winners), op.results[1:])]


@lowers("_embedding_bag_backward", runtime=["padding_idx"])
def embedding_bag_backward(
    op: Context,
    grad: Array,
    indices: Array,
    offsets: Array,
    _owners: Array,
    _sizes: Array,
    winners: Array,
    _rows_count: int,
    scale_by_frequency: bool,
    mode: int,
    _sparse: bool,
    sample_weights: Array | None,
    padding_index: Array,
) -> Array:
    grad, indices = widen(grad), indices.ravel()
    total, bags = jnp.zeros(op.shape, grad.dtype), _bags(indices, offsets, len(grad), padding_index)
    sizes = jax.ops.segment_sum(jnp.ones(bags.shape, grad.dtype), bags, len(grad))[:, None]
    if mode == MAX:
        columns = jnp.arange(op.shape[1])[None]
        return convert(total.at[winners, columns].add(jnp.where(sizes > 0, grad, 0), mode="drop"), op.dtype)
    rows = _rows(grad / jnp.maximum(sizes, 1) if mode == MEAN else grad, bags)
    if sample_weights is not None:
        rows = rows * widen(sample_weights)[:, None]
    total = total.at[indices].add(rows, mode="drop")
    if scale_by_frequency:
        total = total / jnp.maximum(jnp.zeros(len(total), grad.dtype).at[indices].add(1), 1)[:, None]
    return convert(total, op.dtype)


@lowers("_embedding_bag_per_sample_weights_backward", runtime=["padding_idx"])
def sample_weights_backward(
    op: Context,
    grad: Array,
    weight: Array,
    indices: Array,
    offsets: Array,
    _owners: Array,
    _mode: int,
    padding_index: Array,
) -> Array:
    bags = _bags(indices, offsets, len(grad), padding_index)
    return convert((widen(_rows(grad, bags)) * widen(_rows(weight, indices))).sum(1), op.dtype)


@lowers("embedding_renorm_", runtime=["max_norm"], constant=["norm_type"])
def embedding_renorm(op: Context, weight: Array, indices: Array, largest: Array, p: Number) -> Array:
    indices = op.checked_index(indices.ravel(), len(weight), wraps=True)
    rows = widen(_rows(weight, indices))
    norms, largest = p_norm(abs(rows), p, (1,))[:, None], convert(largest, rows.dtype)
    clipped = jnp.where(norms > largest, rows * (largest / (norms + 1e-7)), rows)
    return weight.at[indices].set(convert(clipped, op.dtype), mode="drop")
