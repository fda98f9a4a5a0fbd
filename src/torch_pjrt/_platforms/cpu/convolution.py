"""The forms that a convolution can take on the CPU platform. `choices` picks one."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.dtypes import convert, is_floating, opmath, widen
from torch_pjrt._lowering.spatial.conv_geometry import Convolution, with_bias
from torch_pjrt._platforms.cpu import choices, library, products
from torch_pjrt._platforms.cpu.fusion import computed_once
from torch_pjrt._platforms.cpu.onednn_convolution import OneDnn, OneDnnInOneDimension


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Array:
    """`lax.conv_general_dilated` in its best form."""
    geometry = (window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers, feature_group_count)
    plain = functools.partial(lax.conv_general_dilated, lhs, rhs, *geometry, batch_group_count, precision)
    is_forward = batch_group_count == 1 and set(lhs_dilation or [1]) == {1} and not isinstance(padding, str)
    if not is_forward or lhs.ndim not in (3, 4, 5) or any(low < 0 for low, _ in padding):
        return plain(preferred_element_type)
    orders = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    image, weight = lax.transpose(lhs, orders.lhs_spec), lax.transpose(rhs, orders.rhs_spec)
    dilation, margins = list(rhs_dilation or [1] * len(padding)), [low for low, _ in padding]

    def features_shape(image: Array, paddings: Iterable[int]) -> tuple[int, ...]:
        axes = zip(image.shape[2:], weight.shape[2:], window_strides, paddings, dilation)
        return len(image), len(weight), *((size + p - (k - 1) * d - 1) // s + 1 for size, k, s, p, d in axes)

    wanted = features_shape(image, map(sum, padding))
    if min(*wanted, lhs.size) < 1 or not is_floating(lhs.dtype):
        return plain(preferred_element_type)
    # The libraries pad both ends alike.
    if any(high > low for low, high in padding):
        image = _pad(image, {dim: (0, max(0, high - low), 0) for dim, (low, high) in enumerate(padding, 2)})
    shapes = image.shape, features_shape(image, (2 * margin for margin in margins)), weight.shape
    conv = Fastest(*shapes, [*window_strides], margins, dilation, feature_group_count, precision)
    dtype = np.dtype(preferred_element_type or lhs.dtype)
    features = lax.slice(conv.features(convert(image, dtype), convert(weight, dtype)), [0] * lhs.ndim, wanted)
    return lax.transpose(convert(features, dtype), np.argsort(orders.out_spec).tolist())


class Fastest(Convolution):
    """Half precision is summed in float32, as accelerators do by themselves."""

    def features(self, image: Array, weight: Array, bias: Array | None = None) -> Array:
        if sizes.varies(*self.image_shape):
            return super().features(widen(image), widen(weight), bias)
        return self._apply("features", self.features_shape, image, weight, bias)

    def image_gradient(self, features: Array, weight: Array) -> Array:
        return self._apply("image_gradient", self.image_shape, features, weight)

    def weight_gradient(self, image: Array, features: Array) -> Array:
        return self._apply("weight_gradient", self.weight_shape, image, features)

    def _apply(self, name: str, shape: tuple[int, ...], *given: Array | None) -> Array:
        operands = [x for x in given if x is not None]
        dtype = operands[0].dtype
        working = dtype if choices.onednn_takes(dtype) and all(x.dtype == dtype for x in operands) else opmath(dtype)

        def compute(form: choices.ConvolutionForm, working: np.dtype, *operands: Array) -> list[Array]:
            kind = OneDnnInOneDimension if form == "onednn" and len(self.stride) == 1 else _FORMS[form]
            return [convert(getattr(kind(**vars(self)), name)(*(convert(x, working) for x in operands)), dtype)]

        portable = functools.partial(compute, choices.without_library(self, dtype), opmath(dtype))
        form = choices.for_convolution(self, working)
        if form in ("xla", "taps"):
            return compute(form, opmath(dtype), *operands)[0]
        working = opmath(dtype) if form == "patches" else working
        return library.either(functools.partial(compute, form, working), portable, operands, [Spec(shape, dtype)])[0]


@dataclass(frozen=True)
class _Axis:
    """How windows lie along one spatial axis."""

    size: int
    count: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def tiles(self) -> bool:
        return self.kernel == 1 or (self.kernel == self.stride and self.dilation == 1)

    @property
    def span(self) -> int:
        """From the first window's start to the last one's."""
        return (self.count - 1) * self.stride + 1

    @property
    def margins(self) -> tuple[int, int]:
        """The padding that makes exactly these windows fit."""
        return self.padding, self.span + (self.kernel - 1) * self.dilation - self.size - self.padding

    def tap(self, place: int) -> slice:
        return slice(place * self.dilation, place * self.dilation + self.span, self.stride)

    def spread(self, place: int) -> tuple[int, int, int]:
        """Return the padding that puts a tap's elements back where they lie in the image."""
        start = place * self.dilation - self.padding
        return start, self.size - start - self.span, self.stride - 1

    def unfold(self, padded: Array, dim: int) -> Array:
        """Dimension `dim` comes to count windows, and a new dimension 1 the places within them."""
        if self.tiles and self.kernel > 1:
            return jnp.moveaxis(
                padded.reshape(*padded.shape[:dim], -1, self.kernel, *padded.shape[dim + 1 :]), dim + 1, 1
            )
        return jnp.stack([padded[(*[slice(None)] * dim, self.tap(place))] for place in range(self.kernel)], 1)

    def fold(self, patches: Array, dim: int) -> Array:
        """Return the transpose of padding and `unfold`."""
        if self.tiles and self.kernel > 1:
            tiles = lax.collapse(jnp.moveaxis(patches, 1, dim + 1), dim, dim + 2)
            return _pad(tiles, {dim: (-self.margins[0], -self.margins[1], 0)})
        taps = enumerate(jnp.unstack(patches, axis=1))
        return _sum(_pad(tap, {dim: self.spread(place)}) for place, tap in taps)


def _axes(conv: Convolution) -> list[_Axis]:
    lengths = (shape[2:] for shape in (conv.image_shape, conv.features_shape, conv.weight_shape))
    return list(map(_Axis, *lengths, conv.stride, conv.padding, conv.dilation))


def _pad(x: Array, widths: dict[int, tuple[int, int, int]]) -> Array:
    return lax.pad(x, np.zeros((), x.dtype), [widths.get(dim, (0, 0, 0)) for dim in range(x.ndim)])


def _padded(image: Array, axes: list[_Axis], first_dim: int) -> Array:
    return _pad(image, {dim: (*axis.margins, 0) for dim, axis in enumerate(axes, first_dim)})


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


class _Pointwise(Convolution):
    """A product with the channels last, as oneDNN's convolutions around it have them."""

    def features(self, image: Array, weight: Array, bias: Array | None = None) -> Array:
        return jnp.moveaxis(self._by_weights(self._centers(image), weight, 1, bias), -1, 1)

    def image_gradient(self, features: Array, weight: Array) -> Array:
        centers = self._by_weights(jnp.moveaxis(features, 1, -1), weight, 0)
        image = _pad(centers, {dim: axis.spread(0) for dim, axis in enumerate(_axes(self), 1)})
        return jnp.moveaxis(image, -1, 1)

    def weight_gradient(self, image: Array, features: Array) -> Array:
        places = tuple(range(image.ndim - 1))
        operands = jnp.moveaxis(features, 1, -1), self._centers(image)
        return products.dot_general(*operands, ((places, places), ((), ())), self.precision).reshape(self.weight_shape)

    def _centers(self, image: Array) -> Array:
        return lax.slice(last := jnp.moveaxis(image, 1, -1), [0] * image.ndim, last.shape, [1, *self.stride, 1])

    def _by_weights(self, x: Array, weight: Array, axis: int, bias: Array | None = None) -> Array:
        numbers = (((x.ndim - 1,), (axis,)), ((), ()))
        return products.dot_general(x, weight.reshape(weight.shape[:2]), numbers, self.precision, bias=bias)


class _Patches(Convolution):
    """A product with images laid out as (channels, *space, batch).

    Then the weights are a matrix as they are stored, and taking patches copies whole rows.
    """

    def features(self, image: Array, weight: Array, bias: Array | None = None) -> Array:
        product = self._multiply(self._by_group(weight), -1, self._patches(image), -2)
        return with_bias(jnp.moveaxis(product.reshape(*self.features_shape[1:], -1), -1, 0), bias)

    def image_gradient(self, features: Array, weight: Array) -> Array:
        product = self._multiply(self._by_group(weight), -2, self._by_group(jnp.moveaxis(features, 0, -1)), -2)
        patches = product.reshape(self.image_shape[1], *weight.shape[2:], *features.shape[2:], -1)
        for axis in _axes(self):
            patches = axis.fold(patches, features.ndim - 2)
        return jnp.moveaxis(patches, -1, 0)

    def weight_gradient(self, image: Array, features: Array) -> Array:
        product = self._multiply(self._by_group(jnp.moveaxis(features, 0, -1)), -1, self._patches(image), -1)
        return product.reshape(self.weight_shape)

    def _patches(self, image: Array) -> Array:
        """Return, for each group, a row for each weight of a filter and a column for each window."""
        axes = _axes(self)
        patches = _padded(jnp.moveaxis(image, 0, -1), axes, 1)
        for axis in reversed(axes):
            patches = axis.unfold(patches, len(axes))
        return self._by_group(patches.reshape(self.groups * math.prod(self.weight_shape[1:]), -1))

    def _by_group(self, rows: Array) -> Array:
        return rows.reshape(*[self.groups] * (self.groups > 1), len(rows) // self.groups, -1)

    def _multiply(self, a: Array, axis_of_a: int, b: Array, axis_of_b: int) -> Array:
        batch = tuple(range(a.ndim - 2))
        numbers = (((a.ndim + axis_of_a,), (b.ndim + axis_of_b,)), (batch, batch))
        return products.dot_general(a, b, numbers, self.precision)


class _Taps(Convolution):
    """A depthwise convolution as a sum of shifted images."""

    def features(self, image: Array, weight: Array, bias: Array | None = None) -> Array:
        axes = _axes(self)
        taps = [map(axis.tap, range(axis.kernel)) for axis in axes]
        return with_bias(_weighted_taps(_padded(image, axes, 2), taps, weight), bias)

    def image_gradient(self, features: Array, weight: Array) -> Array:
        widths, taps = {}, []
        for dim, axis in enumerate(_axes(self), 2):
            reach = (axis.kernel - 1) * axis.dilation
            widths[dim] = (reach - axis.padding, axis.size + axis.padding - axis.span, axis.stride - 1)
            taps.append([slice(start, start + axis.size) for start in range(reach, -1, -axis.dilation)])
        return _weighted_taps(_pad(features, widths), taps, weight)

    def weight_gradient(self, image: Array, features: Array) -> Array:
        form = _Patches if choices.has_small_patches(self, image.dtype) else Convolution
        return form(**vars(self)).weight_gradient(image, features)


def _weighted_taps(x: Array, slices_by_axis: Sequence[Iterable[slice]], weight: Array) -> Array:
    factors = jnp.unstack(weight.reshape(len(weight), -1, *[1] * (weight.ndim - 2)), axis=1)
    taps = (x[(..., *slices)] for slices in itertools.product(*slices_by_axis))
    return computed_once(_sum(tap * factor for tap, factor in zip(taps, factors)))


_FORMS = {"xla": Convolution, "patches": _Patches, "taps": _Taps, "pointwise": _Pointwise, "onednn": OneDnn}
