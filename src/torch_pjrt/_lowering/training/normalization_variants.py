"""Weight normalization, and the other names of batch normalization, which torch.compile's graphs use."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.table import lowerings, lowers
from torch_pjrt._lowering.training.normalization import batch_norm, batch_norm_backward

Results = list[Array | None]


def _reserve(op: Context, position: int) -> Array:
    """cuDNN's workspace, which is empty everywhere else."""
    return jnp.zeros(*op.results[position])


@lowers("_native_batch_norm_legit _native_batch_norm_legit.out", runtime=["momentum"], constant=["eps"])
def updating(
    op: Context, x: Array, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *options: Any
) -> Results:
    """Return the running statistics, whether or not they changed, and then the three results."""
    if training:
        return batch_norm(op, x, weight, bias, mean, var, True, *options)
    return [mean, var, *batch_norm(replace(op, results=op.results[2:]), x, weight, bias, mean, var, False, *options)]


@lowers("_native_batch_norm_legit_functional", runtime=["momentum"], constant=["eps"])
def returning_updates(op: Context, *arguments: Any) -> Results:
    mean, var, *results = updating(replace(op, results=op.results[-2:] + op.results[:3]), *arguments)
    return [*results, mean, var]


@lowers("_native_batch_norm_legit.no_stats", runtime=["momentum"], constant=["eps"])
def without_statistics(op: Context, x: Array, weight: Any, bias: Any, *options: Any) -> Results:
    return batch_norm(op, x, weight, bias, None, None, *options)


@lowers("_native_batch_norm_legit_no_training", runtime=["momentum"], constant=["eps"])
def evaluating(op: Context, x: Array, weight: Any, bias: Any, mean: Any, var: Any, *options: Any) -> Results:
    return batch_norm(op, x, weight, bias, mean, var, False, *options)


@lowers("_batch_norm_no_update", runtime=["momentum"], constant=["eps"])
def evaluating_with_reserve(op: Context, *arguments: Any) -> Results:
    return [*evaluating(replace(op, results=op.results[:3]), *arguments), _reserve(op, 3)]


@lowers("_batch_norm_with_update _batch_norm_with_update.out", runtime=["momentum"], constant=["eps"])
def updating_with_reserve(op: Context, *arguments: Any) -> Results:
    return [*updating(replace(op, results=op.results[:5]), *arguments[:5], True, *arguments[5:]), _reserve(op, 5)]


@lowers("_batch_norm_with_update_functional", runtime=["momentum"], constant=["eps"])
def returning_updates_with_reserve(op: Context, *arguments: Any) -> Results:
    results = returning_updates(op, *arguments[:5], True, *arguments[5:])
    return [*results[:3], _reserve(op, 3), *results[3:]]


lowerings["native_batch_norm.out"] = lowerings["native_batch_norm"]
lowers("batch_norm_backward", constant=["eps"])(lambda op, *arguments: batch_norm_backward(op, *arguments[:-1]))


def _other_axes(x: Array, dim: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis != dim % x.ndim)


@lowers("_weight_norm_interface")
def weight_norm(op: Context, direction: Array, length: Array, dim: int) -> tuple[Array, Array]:
    direction, norm_spec = widen(direction), op.results[1]
    norm = lax.sqrt(jnp.square(direction).sum(_other_axes(direction, dim), keepdims=True))
    weight = direction * (widen(length).reshape(norm.shape) / norm)
    return convert(weight, op.dtype), convert(norm, norm_spec.dtype).reshape(norm_spec.shape)


@lowers("_weight_norm_interface_backward")
def weight_norm_backward(
    op: Context, grad: Array, direction: Array, length: Array, norm: Array, dim: int
) -> list[Array]:
    grad, direction = widen(grad), widen(direction)
    overlap = (grad * direction).sum(_other_axes(direction, dim), keepdims=True)
    length, norm = (widen(each).reshape(overlap.shape) for each in (length, norm))
    gradients = length / norm * (grad - direction * (overlap / (norm * norm))), overlap / norm
    return [convert(gradient, spec.dtype).reshape(spec.shape) for gradient, spec in zip(gradients, op.results)]
