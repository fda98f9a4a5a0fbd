"""Distances between rows. XLA fuses the differences into their reduction."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from torch_pjrt._lowering.context import Op
from torch_pjrt._lowering.table import lowers


def _length(differences: Array, p: float) -> Array:
    sizes = abs(differences)
    if p == 0:
        return jnp.sign(sizes).sum(-1)
    if math.isinf(p):
        return sizes.max(-1, initial=0)
    return jnp.sqrt((sizes * sizes).sum(-1)) if p == 2 else (sizes**p).sum(-1) ** (1 / p)


def _slopes(differences: Array, distances: Array, p: float) -> Array:
    """The derivatives of `_length`, which torch takes to be zero wherever there are none."""
    sizes, signs, distances = abs(differences), jnp.sign(differences), distances[..., None]
    if p in (0, 1):
        return signs * p
    if math.isinf(p):
        return signs * (sizes == distances)
    return jnp.where((distances == 0) | (sizes == 0), 0, signs * (sizes / distances) ** (p - 1))


def _differences(a: Array, b: Array) -> Array:
    return a[..., :, None, :] - b[..., None, :, :]


@lowers("_cdist_forward")
def cdist(op: Op, a: Array, b: Array, p: float, *_: Any) -> Array:
    return _length(_differences(a, b), p)


@lowers("_cdist_backward")
def cdist_backward(op: Op, grad: Array, a: Array, b: Array, p: float, distances: Array) -> Array:
    return (grad[..., None] * _slopes(_differences(a, b), distances, p)).sum(-2).reshape(op.shape)


@lowers("_pdist_forward")
def pdist(op: Op, x: Array, p: float) -> Array:
    return cdist(op, x, x, p)[jnp.triu_indices(len(x), 1)] if len(x) > 1 else jnp.zeros(op.shape, op.dtype)


@lowers("_pdist_backward")
def pdist_backward(op: Op, grad: Array, x: Array, p: float, distances: Array) -> Array:
    def square(condensed: Array) -> Array:
        upper = jnp.zeros((len(x), len(x)), x.dtype).at[jnp.triu_indices(len(x), 1)].set(condensed)
        return upper + upper.T

    return cdist_backward(op, square(grad), x, x, p, square(distances))
