"""Activation functions, softmax, and their gradients."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.axes import axes_of
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.elementwise.extremes import exp
from torch_pjrt._lowering.elementwise.pointwise import arithmetic, pointwise
from torch_pjrt._lowering.sealing import rounded, sealed
from torch_pjrt._lowering.table import lowers

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + lax.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x)))
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


def _silu_backward(grad: Array, x: Array) -> Array:
    sigmoid = lax.logistic(x)
    return grad * sigmoid * (1 + x * (1 - sigmoid))


def _gelu_backward(grad: Array, x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        inner = lax.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))
        slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
        return grad * (0.5 * (1 + inner) + 0.5 * x * (1 - inner * inner) * slope)
    density = lax.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + lax.erf(x * math.sqrt(0.5))) + x * density)


def _elu(x: Array, alpha: Array, scale: Array, input_scale: Array) -> Array:
    return jnp.where(x < 0, lax.expm1(x * input_scale) * (alpha * scale), x * scale)


def _elu_backward(grad: Array, alpha: Array, scale: Array, input_scale: Array, is_result: bool, x: Array) -> Array:
    below = x + alpha * scale if is_result else alpha * scale * lax.exp(x * input_scale)
    return grad * jnp.where(x <= 0, input_scale * below, scale)


def _softplus(x: Array, beta: Array, threshold: Array) -> Array:
    return jnp.where(x * beta > threshold, x, lax.log1p(exp(x * beta)) / beta)


def _softplus_backward(grad: Array, x: Array, beta: Array, threshold: Array) -> Array:
    return jnp.where(x * beta > threshold, grad, grad * lax.logistic(x * beta))


def log_sigmoid(x: Array) -> Array:
    return jnp.minimum(x, 0) - lax.log1p(exp(-abs(x)))


pointwise("relu", lambda x: jnp.maximum(x, 0))
pointwise("threshold", lambda x, threshold, value: jnp.where(x <= threshold, value, x))
pointwise("threshold_backward", lambda grad, x, threshold: jnp.where(x <= threshold, 0, grad))
pointwise("leaky_relu", lambda x, slope: jnp.where(x > 0, x, x * slope))
pointwise("leaky_relu_backward", lambda grad, x, slope, _: jnp.where(x > 0, grad, grad * slope))
pointwise("hardtanh", lambda x, low, high: jnp.minimum(jnp.maximum(x, low), high))
pointwise("hardtanh_backward", lambda grad, x, low, high: jnp.where((x <= low) | (x >= high), 0, grad))
arithmetic("sigmoid", lax.logistic)
pointwise("sigmoid_backward", lambda grad, y: grad * jnp.conj((1 - y) * y))
pointwise("tanh_backward", lambda grad, y: grad * jnp.conj(1 - y * y))
pointwise("silu", lambda x: rounded(x * lax.logistic(x)))
pointwise("silu_backward", _silu_backward)
pointwise("gelu", lambda x, approximate: rounded(gelu(x, approximate)))
pointwise("gelu_backward", _gelu_backward)
pointwise("elu", _elu)
pointwise("elu_backward", _elu_backward)
pointwise("softplus", _softplus)
pointwise("softplus_backward", _softplus_backward)
pointwise("softshrink", lambda x, width: jnp.where(abs(x) <= width, 0, x - jnp.sign(x) * width))
pointwise("log_sigmoid_backward", lambda grad, x, _buffer: grad * lax.logistic(-x))


@lowers("hardshrink_backward softshrink_backward", runtime=["*"])
def shrink_backward(op: Context, grad: Array, x: Array, width: Array) -> Array:
    return jnp.where(abs(x) <= convert(width, x.dtype), 0, convert(grad, op.dtype))


lowers("hardshrink", runtime=["*"])(lambda op, x, width: shrink_backward(op, x, x, width))


@lowers("log_sigmoid_forward")
def log_sigmoid_forward(op: Context, x: Array) -> tuple[Array, Array]:
    return convert(log_sigmoid(widen(x)), op.dtype), convert(lax.exp(-abs(widen(x))), op.dtype)


@lowers("glu")
def glu(op: Context, x: Array, dim: int) -> Array:
    value, gate = jnp.split(widen(x), 2, dim)
    return convert(value * lax.logistic(gate), op.dtype)


@lowers("glu_backward")
def glu_backward(op: Context, grad: Array, x: Array, dim: int) -> Array:
    value, gate = jnp.split(widen(x), 2, dim)
    opening = lax.logistic(gate)
    passed = widen(grad) * opening
    return convert(jnp.concatenate([passed, passed * value * (1 - opening)], dim), op.dtype)


@lowers("glu_jvp")
def glu_jvp(op: Context, _y: Array, x: Array, tangent: Array, dim: int) -> Array:
    return jax.jvp(lambda x: glu(op, x, dim), [x], [tangent])[1]


@lowers("glu_backward_jvp")
def glu_backward_jvp(
    op: Context, _result: Array, grad: Array, x: Array, grad_tangent: Array, tangent: Array, dim: int
) -> Array:
    return jax.jvp(lambda grad, x: glu_backward(op, grad, x, dim), [grad, x], [grad_tangent, tangent])[1]


@lowers("rrelu_with_noise rrelu_with_noise.out", runtime=["*"], plans_each_value=True)
def rrelu(
    op: Context, x: Array, noise: Array, low: Array, high: Array, training: bool, _generator: None
) -> list[Array]:
    if not training:
        return [noise, convert(jnp.where(x > 0, x, widen(x) * widen((low + high) / 2, x.dtype)), x.dtype)]
    slopes = jnp.where(x <= 0, jax.random.uniform(op.key(), x.shape, widen(x).dtype, low, high), 1)
    return [convert(slopes, noise.dtype), convert(widen(x) * slopes, x.dtype)]


lowers("rrelu_with_noise_", runtime=["*"], plans_each_value=True)(lambda *arguments: rrelu(*arguments)[::-1])


def _shifted(x: Array, axes: tuple[int, ...]) -> Array:
    x = rounded(x)
    return x - jnp.max(x, axes, keepdims=True, initial=-np.inf)


@lowers("_softmax")
def softmax(op: Context, x: Array, dim: int, _half_to_float: bool) -> Array:
    exponentials = exp(_shifted(widen(x), axes_of(x, dim)))
    return convert(sealed(exponentials / exponentials.sum(axes_of(x, dim), keepdims=True)), op.dtype)


@lowers("_safe_softmax")
def safe_softmax(op: Context, x: Array, dim: int, _dtype: object) -> Array:
    """Attention's softmax: a row that is masked out entirely gives zeros."""
    x, axes = rounded(widen(convert(x, op.dtype))), axes_of(x, dim)
    largest = jnp.max(x, axes, keepdims=True, initial=-np.inf)
    exponentials = exp(x - jnp.where(largest == -np.inf, 0, largest))
    total = exponentials.sum(axes, keepdims=True)
    return convert(exponentials / jnp.where(total == 0, 1, total), op.dtype)


@lowers("_log_softmax")
def log_softmax(op: Context, x: Array, dim: int, _half_to_float: bool) -> Array:
    shifted = _shifted(widen(x), axes_of(x, dim))
    return convert(shifted - lax.log(lax.exp(shifted).sum(axes_of(x, dim), keepdims=True)), op.dtype)


@lowers("_softmax_backward_data")
def softmax_backward(op: Context, grad: Array, y: Array, dim: int, _input_dtype: object) -> Array:
    grad, y = widen(grad), widen(y)
    return convert(y * (grad - (grad * y).sum(axes_of(y, dim), keepdims=True)), op.dtype)


@lowers("_log_softmax_backward_data")
def log_softmax_backward(op: Context, grad: Array, y: Array, dim: int, _input_dtype: object) -> Array:
    grad, y = widen(grad), widen(y)
    return convert(grad - exp(y) * grad.sum(axes_of(y, dim), keepdims=True), op.dtype)


@lowers("_masked_softmax")
def masked_softmax(op: Context, x: Array, hidden: Array, dim: int | None, mask_type: int | None) -> Array:
    if mask_type == 1 and hidden.ndim == 2 and x.ndim == 4:  # a padding mask, by batch and key
        hidden = hidden[:, None, None, :]
    return softmax(op, jnp.where(hidden, -np.inf, x), -1 if dim is None else dim, False)


@lowers("_masked_softmax_backward")
def masked_softmax_backward(op: Context, grad: Array, y: Array, hidden: Array, dim: int | None) -> Array:
    grad, y = jnp.where(hidden, 0, grad), jnp.where(hidden, 0, y)
    return softmax_backward(op, grad, y, -1 if dim is None else dim, None)
