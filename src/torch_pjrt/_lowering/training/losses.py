"""Loss functions and their gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.elementwise import extremes
from torch_pjrt._lowering.elementwise.activations import log_sigmoid
from torch_pjrt._lowering.numbers import Number
from torch_pjrt._lowering.primitives import one_hot, one_hot_matrix
from torch_pjrt._lowering.table import lowers

NONE, MEAN, SUM = range(3)


def reduced(losses: Array, reduction: int) -> Array:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _of_difference(name: str, loss: Callable[..., Array], slope: Callable[..., Array]) -> None:
    def apply(function: Callable[..., Array], op: Context, *operands: Number) -> Array:
        x, target, *options = (widen(operand, op.dtype) for operand in operands)
        return function(x - target, *options)

    @lowers(name, constant=["beta", "delta"])
    def forward(op: Context, x: Array, target: Array, reduction: int, *options: Number) -> Array:
        return convert(reduced(apply(loss, op, x, target, *options), reduction), op.dtype)

    @lowers(f"{name}_backward", constant=["beta", "delta"])
    def backward(op: Context, grad: Array, x: Array, target: Array, reduction: int, *options: Number) -> Array:
        scaled = apply(slope, op, x, target, *options) * widen(grad, op.dtype)
        return convert(scaled / x.size if reduction == MEAN else scaled, op.dtype)


_of_difference("mse_loss", jnp.square, lambda d: 2 * d)
_of_difference(
    "huber_loss",
    lambda d, delta: jnp.where(abs(d) < delta, 0.5 * d * d, delta * (abs(d) - 0.5 * delta)),
    lambda d, delta: jnp.clip(d, -delta, delta),
)
_of_difference(
    "smooth_l1_loss",
    lambda d, beta: jnp.where(abs(d) < beta, 0.5 * d * d / beta, abs(d) - 0.5 * beta),
    lambda d, beta: jnp.where(abs(d) < beta, d / beta, jnp.sign(d)),
)


def _target_weights(target: Array, weight: Array | None, ignored: Array, dtype: np.dtype) -> Array:
    return jnp.where(ignored, 0, jnp.ones((), dtype) if weight is None else convert(weight, dtype)[target])


@lowers("nll_loss_forward nll_loss2d_forward", runtime=["ignore_index"])
def nll_loss(
    op: Context, x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: Array
) -> tuple[Array, Array]:
    x, axis = widen(x), min(1, x.ndim - 1)
    target = target.astype(np.int64).reshape(x.shape[:axis] + x.shape[axis + 1 :])
    ignored = target == ignore_index
    target = op.checked_index(jnp.where(ignored, 0, target), x.shape[axis])
    weights = _target_weights(target, weight, ignored, x.dtype)
    picked = jnp.take_along_axis(x, jnp.expand_dims(target, axis), axis, mode="promise_in_bounds").squeeze(axis)
    losses, total = jnp.where(ignored, 0, -picked * weights), weights.sum()
    if reduction != NONE:
        losses = losses.sum() / total if reduction == MEAN else losses.sum()
    elif x.ndim > 1:
        total = jnp.zeros_like(total)
    return convert(losses, op.dtype), convert(total, op.dtype)


@lowers("nll_loss_backward nll_loss2d_backward", runtime=["ignore_index"])
def nll_loss_backward(
    op: Context, grad: Array, x: Array, target: Array, weight: Any, reduction: int, ignore_index: Array, total: Array
) -> Array:
    grad, axis = widen(grad), min(1, x.ndim - 1)
    target = target.astype(np.int64).reshape(x.shape[:axis] + x.shape[axis + 1 :])
    ignored = target == ignore_index
    slope = -(grad / widen(total) if reduction == MEAN else grad) * _target_weights(target, weight, ignored, grad.dtype)
    wanted = jnp.where(ignored, -1, target).astype(np.int32)
    rows = wanted, slope.reshape(target.shape), x.shape[axis]
    return convert(one_hot_matrix(*rows) if x.ndim == 2 else one_hot(*rows, axis), op.dtype)


@lowers("binary_cross_entropy")
def binary_cross_entropy(op: Context, x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    x, target = widen(x), widen(target).reshape(x.shape)
    op.require((x >= 0) & (x <= 1), RuntimeError, "all elements of input should be between 0 and 1")
    op.require((target >= 0) & (target <= 1), RuntimeError, "all elements of target should be between 0 and 1")
    losses = (target - 1) * jnp.maximum(lax.log1p(-x), -100) - target * jnp.maximum(extremes.log(x), -100)
    return convert(reduced(losses if weight is None else losses * widen(weight), reduction), op.dtype)


@lowers("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    op: Context, grad: Array, x: Array, target: Array, weight: Array | None, reduction: int
) -> Array:
    x, target = widen(x), widen(target).reshape(x.shape)
    slope = widen(grad) * (x - target) / jnp.maximum((1 - x) * x, 1e-12)
    slope = slope if weight is None else slope * widen(weight)
    return convert(slope / x.size if reduction == MEAN else slope, op.dtype)


@lowers("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    op: Context, x: Array, target: Array, weight: Array | None, positive_weight: Array | None, reduction: int
) -> Array:
    x, target = widen(x, op.dtype), widen(target, op.dtype)
    boost = 1 if positive_weight is None else (widen(positive_weight, op.dtype) - 1) * target + 1
    losses = (1 - target) * x - boost * log_sigmoid(x)
    return convert(reduced(losses if weight is None else losses * widen(weight, op.dtype), reduction), op.dtype)


def _hinge(margins: Array, counted: Array) -> Array:
    return jnp.where(counted & (margins > 0), margins, 0)


def _gradient(op: Context, loss: Callable[[Array], Array], grad: Array, x: Array) -> Array:
    value, pullback = jax.vjp(loss, widen(x))
    return convert(pullback(widen(grad).reshape(value.shape))[0], op.dtype)


def _multi_margin(x: Array, target: Array, p: float, margin: Array, weight: Array | None, reduction: int) -> Array:
    x, target = jnp.atleast_2d(x), target.reshape(-1, 1)
    is_target = jnp.arange(x.shape[1]) == target
    hinges = _hinge(convert(margin, x.dtype) - jnp.where(is_target, x, 0).sum(1, keepdims=True) + x, ~is_target)
    hinges = hinges if int(p) == 1 else hinges * hinges
    hinges = hinges if weight is None else hinges * widen(weight).ravel()[target]
    return reduced(hinges.mean(1), reduction)


@lowers("multi_margin_loss", runtime=["margin"])
def multi_margin_loss(op: Context, x: Array, target: Array, *options: Any) -> Array:
    target = op.checked_index(target, jnp.atleast_1d(x).shape[-1], RuntimeError)
    return convert(_multi_margin(widen(x), target, *options), op.dtype).reshape(op.shape)


@lowers("multi_margin_loss_backward", runtime=["margin"])
def multi_margin_loss_backward(op: Context, grad: Array, x: Array, target: Array, *options: Any) -> Array:
    return _gradient(op, lambda x: _multi_margin(x, target, *options), grad, x)


def _multilabel_margin(x: Array, target: Array, reduction: int) -> tuple[Array, Array]:
    """Return the loss, and which classes are targets. A row's targets end at its first -1."""
    x, target = jnp.atleast_2d(x), jnp.atleast_2d(target)
    listed = lax.cummin(target, 1) >= 0
    is_target = (listed[:, :, None] & (target[:, :, None] == jnp.arange(x.shape[1]))).any(1)
    scores = jnp.take_along_axis(x, target, 1, mode="clip")
    hinges = _hinge(1 - scores[:, :, None] + x[:, None, :], listed[:, :, None] & ~is_target[:, None, :])
    return reduced(hinges.sum((1, 2)) / x.shape[1], reduction), is_target


@lowers("multilabel_margin_loss_forward")
def multilabel_margin_loss(op: Context, x: Array, target: Array, reduction: int) -> list[Array]:
    holds = (target >= -1) & (target < jnp.atleast_1d(x).shape[-1])
    op.require(holds, RuntimeError, "target {} is out of range", target)
    results = _multilabel_margin(widen(x), target, reduction)
    return [convert(result, spec.dtype).reshape(spec.shape) for result, spec in zip(results, op.results)]


@lowers("multilabel_margin_loss_backward")
def multilabel_margin_loss_backward(
    op: Context, grad: Array, x: Array, target: Array, reduction: int, _: Array
) -> Array:
    return _gradient(op, lambda x: _multilabel_margin(x, target, reduction)[0], grad, x)
