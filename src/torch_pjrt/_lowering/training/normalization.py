"""Batch, layer and group normalization."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_pjrt._lowering.axes import per_channel
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.numbers import Number
from torch_pjrt._lowering.sealing import rounded
from torch_pjrt._lowering.sizes import varies
from torch_pjrt._lowering.statistics.reductions import center_of
from torch_pjrt._lowering.table import lowers

Axes = tuple[int, ...]


def _moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    mean = center_of(x, axes)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def _inverse_std(variance: Array, eps: Number) -> Array:
    return lax.rsqrt(variance + convert(eps, variance.dtype))


def _affine(y: Array, weight: Array | None, bias: Array | None) -> Array:
    y = y if weight is None else y * convert(weight, y.dtype)
    return y if bias is None else y + convert(bias, y.dtype)


def _normalized(y: Array, weight: Array | None, bias: Array | None) -> Array:
    """Without a bias it ends in a product, which only some of its readers would round."""
    return rounded(_affine(y, weight, None)) if bias is None else _affine(y, weight, bias)


def _input_gradient(scaled_grad: Array, normalized: Array, inverse_std: Array, axes: Axes) -> Array:
    along_output = normalized * (scaled_grad * normalized).mean(axes, keepdims=True)
    return (scaled_grad - scaled_grad.mean(axes, keepdims=True) - along_output) * inverse_std


def _as_results(op: Context, *values: Array) -> list[Array | None]:
    return [spec and convert(value, spec.dtype).reshape(spec.shape) for value, spec in zip(values, op.results)]


def _channels(values: Array | None, like: Array) -> Any:
    return None if values is None else per_channel(convert(values, like.dtype), like.ndim)


@lowers("native_layer_norm", constant=["eps"])
def layer_norm(
    op: Context, x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: Number
) -> list[Array | None]:
    x = rounded(widen(x))
    mean, variance = _moments(x, tuple(range(x.ndim - len(shape), x.ndim)))
    inverse_std = _inverse_std(variance, eps)
    return _as_results(op, _normalized((x - mean) * inverse_std, weight, bias), mean, inverse_std)


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    op: Context,
    grad: Array,
    x: Array,
    shape: Sequence[int],
    mean: Array,
    inverse_std: Array,
    weight: Array | None,
    *_: Any,
) -> list[Array | None]:
    grad, x, inverse_std = widen(grad), widen(x), widen(inverse_std)
    rows, features = tuple(range(x.ndim - len(shape))), tuple(range(x.ndim - len(shape), x.ndim))
    normalized = (x - widen(mean)) * inverse_std
    for_input = _input_gradient(_affine(grad, weight, None), normalized, inverse_std, features)
    return _as_results(op, for_input, (grad * normalized).sum(rows), grad.sum(rows))


def _updated_statistics(arguments: Mapping[str, Any]) -> list[str]:
    return ["running_mean", "running_var"] if arguments["training"] else []


@lowers("native_batch_norm", runtime=["momentum"], constant=["eps"], also_writes=_updated_statistics)
def batch_norm(
    op: Context,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: Array,
    eps: Number,
) -> list[Array | None]:
    x = widen(x)
    if training:
        x = rounded(x)
        mean, variance = _moments(x, (0, *range(2, x.ndim)))
    else:
        mean, variance = _channels(running_mean, x), _channels(running_var, x)
    inverse_std = _inverse_std(variance, eps)
    y = _normalized(x - mean, _affine(inverse_std, _channels(weight, x), None), _channels(bias, x))
    if not training:
        return _as_results(op, y, *(jnp.zeros(spec.shape) for spec in op.results[1:]))
    count = jnp.asarray(x.shape[0] * math.prod(x.shape[2:]), x.dtype)
    updates = [
        convert(momentum, x.dtype) * observed.ravel() + convert(1 - momentum, x.dtype) * widen(running)
        for running, observed in ((running_mean, mean), (running_var, variance * (count / (count - 1))))
        if running is not None
    ]
    return _as_results(op, *updates, y, mean, inverse_std)


@lowers("native_batch_norm_backward", constant=["eps"])
def batch_norm_backward(
    op: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    saved_mean: Array | None,
    saved_inverse_std: Array | None,
    training: bool,
    eps: Number,
    _wanted: Sequence[bool],
) -> list[Array | None]:
    grad, x, axes = widen(grad), widen(x), (0, *range(2, x.ndim))
    mean = _channels(saved_mean if training else running_mean, x)
    inverse_std = _channels(saved_inverse_std, x) if training else _inverse_std(_channels(running_var, x), eps)
    normalized, scale = (x - mean) * inverse_std, _affine(inverse_std, _channels(weight, x), None)
    for_input = _input_gradient(grad, normalized, scale, axes) if training else grad * scale
    return _as_results(op, for_input, (grad * normalized).sum(axes), grad.sum(axes))


def _area(x: Array, stated: int) -> int:
    """An area that varies is stated as a variable of its own, which JAX cannot relate to the sides."""
    return math.prod(x.shape[2:]) if varies(stated) else stated


@lowers("native_group_norm", constant=["eps"])
def group_norm(
    op: Context, x: Array, weight: Array | None, bias: Array | None, n: int, c: int, area: int, groups: int, eps: Number
) -> list[Array | None]:
    grouped = rounded(widen(x)).reshape(n, groups, c // groups * _area(x, area))
    mean, variance = _moments(grouped, (2,))
    inverse_std = _inverse_std(variance, eps)
    y = ((grouped - mean) * inverse_std).reshape(x.shape)
    return _as_results(op, _normalized(y, _channels(weight, y), _channels(bias, y)), mean, inverse_std)


@lowers("native_group_norm_backward")
def group_norm_backward(
    op: Context,
    grad: Array,
    x: Array,
    mean: Array,
    inverse_std: Array,
    weight: Array | None,
    n: int,
    c: int,
    area: int,
    groups: int,
    _wanted: Sequence[bool],
) -> list[Array | None]:
    by_group, by_channel = (n, groups, c // groups * _area(x, area)), (n, c, _area(x, area))
    grad, inverse_std = widen(grad).reshape(by_channel), widen(inverse_std)[..., None]
    normalized = (widen(x).reshape(by_group) - widen(mean)[..., None]) * inverse_std
    scaled_grad = _affine(grad, _channels(weight, grad), None).reshape(by_group)
    for_input = _input_gradient(scaled_grad, normalized, inverse_std, (2,))
    return _as_results(op, for_input, (grad * normalized.reshape(by_channel)).sum((0, 2)), grad.sum((0, 2)))
