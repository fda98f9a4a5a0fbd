"""Convolutions of 1 to 3 dimensions, grouped and transposed, and their gradients."""

from collections.abc import Iterator, Sequence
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
    features_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    precision: lax.Precision

    def _axes(self) -> Iterator[tuple[int, ...]]:
        """For each spatial axis: the image's size, the features', a window's extent, the stride and the padding."""
        extents = [(kernel - 1) * step + 1 for kernel, step in zip(self.weight_shape[2:], self.dilation)]
        return zip(self.image_shape[2:], self.features_shape[2:], extents, self.stride, self.padding)

    def features(self, image: Array, weight: Array) -> Array:
        return lax.conv_general_dilated(
            image,
            weight,
            self.stride,
            # An output padding as large as the stride would make room for windows that do not exist.
            [(p, min(p, count * s + extent - 1 - size - p)) for size, count, extent, s, p in self._axes()],
            rhs_dilation=self.dilation,
            feature_group_count=self.groups,
            precision=self.precision,
        )

    def image_gradient(self, features: Array, weight: Array) -> Array:
        """Written out, as JAX does not transpose maps of integers."""
        kernel = weight.shape[2:]
        by_group = lax.rev(weight, range(2, weight.ndim)).reshape(self.groups, -1, weight.shape[1], *kernel)
        return lax.conv_general_dilated(
            features,
            by_group.swapaxes(1, 2).reshape(self.image_shape[1], -1, *kernel),
            [1] * len(kernel),
            [(extent - 1 - p, size + p - (count - 1) * s - 1) for size, count, extent, s, p in self._axes()],
            self.stride,
            self.dilation,
            feature_group_count=self.groups,
            precision=self.precision,
        )

    def weight_gradient(self, image: Array, features: Array) -> Array:
        weight = jax.ShapeDtypeStruct(self.weight_shape, features.dtype)
        return jax.linear_transpose(lambda weight: self.features(image, weight), weight)(features)[0]


def _describe(op: Op, image: tuple[int, ...], features: tuple[int, ...], weight: Array, *geometry: Any) -> Convolution:
    stride, padding, dilation = (repeated(values, weight.ndim - 2) for values in geometry[:3])
    return Convolution(image, features, weight.shape, stride, padding, dilation, geometry[3], op.precision)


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
    image, features = (op.shape, x.shape) if transposed else (x.shape, op.shape)
    conv = _describe(op, image, features, weight, stride, padding, dilation, groups)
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
    conv = _describe(op, image.shape, features.shape, weight, stride, padding, dilation, groups)
    gradients = (
        lambda: conv.features(grad, weight) if transposed else conv.image_gradient(grad, weight),
        lambda: conv.weight_gradient(image, features),
        lambda: widen(grad).sum([0, *range(2, grad.ndim)]),
    )
    return [spec and convert(gradient(), spec.dtype) for gradient, spec in zip(gradients, op.results)]
