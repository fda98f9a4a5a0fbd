"""Activation functions, softmax, and their gradients."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.axes import axes_of
from torch_pjrt._lowering.context import Op
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.pointwise import pointwise
from torch_pjrt._lowering.table import lowers

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + lax.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x)))
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


def _gelu_backward(grad: Array, x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        inner = lax.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))
        slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
        return grad * (0.5 * (1 + inner) + 0.5 * x * (1 - inner * inner) * slope)
    density = lax.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + lax.erf(x * math.sqrt(0.5))) + x * density)


pointwise("relu", lambda x: jnp.maximum(x, 0))
pointwise("threshold", lambda x, threshold, value: jnp.where(x <= threshold, value, x))
pointwise("threshold_backward", lambda grad, x, threshold: jnp.where(x <= threshold, 0, grad))
pointwise("leaky_relu", lambda x, slope: jnp.where(x > 0, x, x * slope))
pointwise("leaky_relu_backward", lambda grad, x, slope, _: jnp.where(x > 0, grad, grad * slope))
pointwise("hardtanh", lambda x, low, high: jnp.minimum(jnp.maximum(x, low), high))
pointwise("hardtanh_backward", lambda grad, x, low, high: jnp.where((x <= low) | (x >= high), 0, grad))
pointwise("sigmoid", lax.logistic)
pointwise("sigmoid_backward", lambda grad, y: grad * jnp.conj((1 - y) * y))
pointwise("tanh_backward", lambda grad, y: grad * jnp.conj(1 - y * y))
pointwise("silu", lambda x: x * lax.logistic(x))
pointwise("gelu", _gelu)
pointwise("gelu_backward", _gelu_backward)


def _shifted(x: Array, axes: tuple[int, ...]) -> Array:
    return x - jnp.max(x, axes, keepdims=True, initial=-np.inf)


@lowers("_softmax")
def softmax(op: Op, x: Array, dim: int, _half_to_float: bool) -> Array:
    exponentials = lax.exp(_shifted(widen(x), axes_of(x, dim)))
    return convert(exponentials / exponentials.sum(axes_of(x, dim), keepdims=True), op.dtype)


@lowers("_safe_softmax")
def safe_softmax(op: Op, x: Array, dim: int, _dtype: object) -> Array:
    """Attention's softmax: a row that is masked out entirely gives zeros."""
    x, axes = widen(convert(x, op.dtype)), axes_of(x, dim)
    largest = jnp.max(x, axes, keepdims=True, initial=-np.inf)
    exponentials = lax.exp(x - jnp.where(largest == -np.inf, 0, largest))
    total = exponentials.sum(axes, keepdims=True)
    return convert(exponentials / jnp.where(total == 0, 1, total), op.dtype)


@lowers("_log_softmax")
def log_softmax(op: Op, x: Array, dim: int, _half_to_float: bool) -> Array:
    shifted = _shifted(widen(x), axes_of(x, dim))
    return convert(shifted - lax.log(lax.exp(shifted).sum(axes_of(x, dim), keepdims=True)), op.dtype)


@lowers("_softmax_backward_data")
def softmax_backward(op: Op, grad: Array, y: Array, dim: int, _input_dtype: object) -> Array:
    grad, y = widen(grad), widen(y)
    return convert(y * (grad - (grad * y).sum(axes_of(y, dim), keepdims=True)), op.dtype)


@lowers("_log_softmax_backward_data")
def log_softmax_backward(op: Op, grad: Array, y: Array, dim: int, _input_dtype: object) -> Array:
    grad, y = widen(grad), widen(y)
    return convert(grad - lax.exp(y) * grad.sum(axes_of(y, dim), keepdims=True), op.dtype)
