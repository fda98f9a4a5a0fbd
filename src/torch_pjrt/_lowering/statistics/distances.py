"""Distances between rows."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert
from torch_pjrt._lowering.numbers import Number, by_value
from torch_pjrt._lowering.statistics.reductions import p_norm
from torch_pjrt._lowering.table import lowers

_MOST_DIFFERENCES = 1 << 22


def _length(differences: Array, p: Number) -> Array:
    sizes = abs(differences)
    return by_value(p, {0: lambda: jnp.sign(sizes).sum(-1)}, lambda: p_norm(sizes, p, (sizes.ndim - 1,)))


def _slopes(differences: Array, distances: Array, p: Number) -> Array:
    """Return the derivatives of `_length`, which torch takes to be zero wherever there are none."""
    sizes, signs, distances = abs(differences), jnp.sign(differences), distances[..., None]

    def general() -> Array:
        return jnp.where((distances == 0) | (sizes == 0), 0, signs * (sizes / distances) ** convert(p - 1, sizes.dtype))

    return by_value(
        p, {0: lambda: signs * 0, 1: lambda: signs, math.inf: lambda: signs * (sizes == distances)}, general
    )


def _for_each_row(function: Callable[..., Array], a: Array, b: Array, *others: Array) -> Array:
    """`function` of one row's differences from all of `b`, and of that row of `others`.

    In blocks, since XLA may keep all the differences in memory before it reduces them.
    """
    per_row = math.prod(jnp.broadcast_shapes((*a.shape[:-2], 1, 1), b.shape))
    rows = [jnp.moveaxis(x, -2, 0) for x in (a, *others)]
    block = max(1, _MOST_DIFFERENCES // max(1, per_row))
    results = lax.map(lambda row: function(row[0][..., None, :] - b, *row[1:]), rows, batch_size=block)
    return jnp.moveaxis(results, 0, -2)


@lowers("_cdist_forward", constant=["p"])
def cdist(op: Context, a: Array, b: Array, p: Number, *_: Any) -> Array:
    if 0 in op.shape:
        return jnp.zeros(op.shape, op.dtype)
    return _for_each_row(lambda differences: _length(differences, p), a, b)


@lowers("_cdist_backward", constant=["p"])
def cdist_backward(op: Context, grad: Array, a: Array, b: Array, p: Number, distances: Array) -> Array:
    def pull(differences: Array, weights: Array, lengths: Array) -> Array:
        return (weights[..., None] * _slopes(differences, lengths, p)).sum(-2)

    if grad.size == 0 or a.size == 0:
        return jnp.zeros(op.shape, op.dtype)
    return _for_each_row(pull, a, b, grad, distances).reshape(op.shape)


@lowers("_pdist_forward", constant=["p"])
def pdist(op: Context, x: Array, p: Number) -> Array:
    square = cdist(op, x, x, p)
    return square[jnp.triu_indices(len(x), 1)] if square.size else square


@lowers("_pdist_backward", constant=["p"])
def pdist_backward(op: Context, grad: Array, x: Array, p: Number, distances: Array) -> Array:
    def square(condensed: Array) -> Array:
        upper = jnp.zeros((len(x), len(x)), x.dtype).at[jnp.triu_indices(len(x), 1)].set(condensed)
        return upper + upper.T

    return cdist_backward(op, square(grad), x, x, p, square(distances))
