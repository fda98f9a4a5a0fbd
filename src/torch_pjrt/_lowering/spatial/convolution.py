"""Convolutions of 1 to 3 dimensions, grouped and transposed, and their gradients."""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from torch_pjrt._lowering.axes import per_channel, repeated
from torch_pjrt._lowering.context import Context, Unsupported
from torch_pjrt._lowering.cpu import convolution as on_cpu
from torch_pjrt._lowering.dtypes import convert, is_inexact, opmath, widen
from torch_pjrt._lowering.spatial.conv_geometry import Convolution
from torch_pjrt._lowering.table import lowers


def _describe(
    op: Context, image: tuple[int, ...], features: tuple[int, ...], weight: Array, *geometry: Any
) -> Convolution:
    if op.platform == "gpu" and not is_inexact(weight.dtype):
        raise Unsupported("cuDNN has no such convolution of integers")
    stride, padding, dilation = (repeated(values, weight.ndim - 2) for values in geometry[:3])
    conv = Convolution(image, features, weight.shape, stride, padding, dilation, geometry[3], op.precision)
    return on_cpu.fastest_form(conv, weight.dtype) if op.platform == "cpu" else conv


def _operand(op: Context, x: Array) -> Array:
    """Accelerators accumulate half-precision convolutions in float32 by themselves."""
    return widen(x) if op.platform == "cpu" else x


@lowers("convolution _convolution")
def convolution(
    op: Context,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
    *_: Any,
) -> Array:
    if x.size == 0 or 0 in op.shape:
        return lax.full(op.shape, 0, op.dtype)
    x, weight = _operand(op, x), _operand(op, weight)
    image, features = (op.shape, x.shape) if transposed else (x.shape, op.shape)
    conv = _describe(op, image, features, weight, stride, padding, dilation, groups)
    y = conv.image_gradient(x, weight) if transposed else conv.features(x, weight)
    if bias is not None:
        y = widen(y) + per_channel(convert(bias, opmath(y.dtype)), y.ndim)
    return convert(y, op.dtype)


@lowers("convolution_backward")
def convolution_backward(
    op: Context,
    grad: Array,
    x: Array,
    weight: Array,
    _bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
    _wanted: Sequence[bool],
) -> list[Array | None]:
    if x.size == 0 or grad.size == 0:
        return [spec and lax.full(spec.shape, 0, spec.dtype) for spec in op.results]
    grad, x, weight = _operand(op, grad), _operand(op, x), _operand(op, weight)
    image, features = (grad, x) if transposed else (x, grad)
    conv = _describe(op, image.shape, features.shape, weight, stride, padding, dilation, groups)
    gradients = (
        lambda: conv.features(grad, weight) if transposed else conv.image_gradient(grad, weight),
        lambda: conv.weight_gradient(image, features),
        lambda: widen(grad).sum([0, *range(2, grad.ndim)]),
    )
    return [spec and convert(gradient(), spec.dtype) for gradient, spec in zip(gradients, op.results)]
