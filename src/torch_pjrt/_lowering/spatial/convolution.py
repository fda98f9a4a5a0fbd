"""Convolutions of 1 to 3 dimensions, grouped and transposed, and their gradients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.axes import repeated
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.spatial.conv_geometry import Convolution, with_bias
from torch_pjrt._lowering.table import lowers
from torch_pjrt._runtime import client
from torch_pjrt._runtime.forms import replaceable


@replaceable
def convolver(dtype: np.dtype) -> type[Convolution]:
    return Convolution


def _describe(
    op: Context, image: tuple[int, ...], features: tuple[int, ...], weight: Array, *geometry: Any
) -> Convolution:
    stride, padding, dilation = (repeated(values, weight.ndim - 2) for values in geometry[:3])
    return convolver(weight.dtype)(image, features, weight.shape, stride, padding, dilation, geometry[3], op.precision)


def _at_bounds(conv: Convolution) -> Convolution:
    """A gradient's own padding depends on the sizes. Zeros beyond them add nothing to it, so the bounds will do."""
    image, features = (tuple(map(sizes.bound, shape)) for shape in (conv.image_shape, conv.features_shape))
    return replace(conv, image_shape=image, features_shape=features)


def _image_gradient(conv: Convolution, features: Array, weight: Array) -> Array:
    return sizes.from_bounds(_at_bounds(conv).image_gradient(sizes.to_bounds(features), weight), conv.image_shape)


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
    image, features = (op.shape, x.shape) if transposed else (x.shape, op.shape)
    conv = _describe(op, image, features, weight, stride, padding, dilation, groups)
    if not transposed:
        return convert(conv.features(x, weight, bias), op.dtype)
    if bias is not None and not client.platform().has_fast_halves:  # half precision is rounded once, after the bias
        x, weight = widen(x), widen(weight)
    return convert(with_bias(_image_gradient(conv, x, weight), bias), op.dtype)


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
    image, features = (grad, x) if transposed else (x, grad)
    conv = _describe(op, image.shape, features.shape, weight, stride, padding, dilation, groups)
    gradients = (
        lambda: conv.features(grad, weight) if transposed else _image_gradient(conv, grad, weight),
        lambda: _at_bounds(conv).weight_gradient(sizes.to_bounds(image), sizes.to_bounds(features)),
        lambda: widen(grad).sum([0, *range(2, grad.ndim)]),
    )
    return [spec and convert(gradient(), spec.dtype) for gradient, spec in zip(gradients, op.results)]
