"""Convolutions of 1 to 3 dimensions, grouped and transposed, and their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax

from torch_pjrt._lowering.axes import per_channel, repeated
from torch_pjrt._lowering.context import Op
from torch_pjrt._lowering.dtypes import convert, opmath, widen
from torch_pjrt._lowering.table import lowers


@dataclass(frozen=True)
class Convolution:
    """A plain convolution from an image to features. A transposed one is its image gradient."""

    image_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    precision: lax.Precision

    def features(self, image: Array, weight: Array) -> Array:
        return lax.conv_general_dilated(
            image,
            weight,
            self.stride,
            [(pad, pad) for pad in self.padding],
            rhs_dilation=self.dilation,
            feature_group_count=self.groups,
            precision=self.precision,
        )

    def image_gradient(self, features: Array, weight: Array) -> Array:
        image = jax.ShapeDtypeStruct(self.image_shape, features.dtype)
        return jax.linear_transpose(lambda image: self.features(image, weight), image)(features)[0]

    def weight_gradient(self, image: Array, features: Array) -> Array:
        weight = jax.ShapeDtypeStruct(self.weight_shape, features.dtype)
        return jax.linear_transpose(lambda weight: self.features(image, weight), weight)(features)[0]


def _describe(op: Op, image_shape: tuple[int, ...], weight: Array, *geometry: Any) -> Convolution:
    stride, padding, dilation = (repeated(values, weight.ndim - 2) for values in geometry[:3])
    return Convolution(image_shape, weight.shape, stride, padding, dilation, geometry[3], op.precision)


def _operand(op: Op, x: Array) -> Array:
    """Accelerators accumulate half-precision convolutions in float32 by themselves."""
    return widen(x) if op.platform == "cpu" else x


@lowers("convolution _convolution")
def convolution(
    op: Op,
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
    conv = _describe(op, op.shape if transposed else x.shape, weight, stride, padding, dilation, groups)
    y = conv.image_gradient(x, weight) if transposed else conv.features(x, weight)
    if bias is not None:
        y = widen(y) + per_channel(convert(bias, opmath(y.dtype)), y.ndim)
    return convert(y, op.dtype)


@lowers("convolution_backward")
def convolution_backward(
    op: Op,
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
    conv = _describe(op, image.shape, weight, stride, padding, dilation, groups)
    gradients = (
        lambda: conv.features(grad, weight) if transposed else conv.image_gradient(grad, weight),
        lambda: conv.weight_gradient(image, features),
        lambda: widen(grad).sum([0, *range(2, grad.ndim)]),
    )
    return [spec and convert(gradient(), spec.dtype) for gradient, spec in zip(gradients, op.results)]
