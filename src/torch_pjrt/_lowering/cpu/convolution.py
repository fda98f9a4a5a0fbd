"""Convolutions as matrix products, or as sums of shifted images.

XLA's CPU convolutions transpose their weights on each run, and take a naive loop for small maps.
Here images are laid out as (channels, *space, batch). Then the weights are a matrix as they are
stored, and taking patches copies whole rows. The transposes between one layer and the next cancel.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.cpu.fusion import computed_once
from torch_pjrt._lowering.spatial.conv_geometry import Convolution

MOST_PATCH_BYTES = 128 << 20  # a training step keeps them for the weights' gradient
MOST_TAPS_PER_AXIS = 16
MOST_UNROLLED_TAPS = 49


def fastest_form(conv: Convolution, dtype: np.dtype) -> Convolution:
    if dtype.kind != "f":
        return conv
    taps = math.prod(conv.weight_shape[2:])
    if conv.groups == conv.weight_shape[0] == conv.image_shape[1] and taps <= MOST_UNROLLED_TAPS:
        return _Depthwise(**vars(conv))
    return _Product(**vars(conv)) if _has_small_patches(conv, dtype) else conv


def _has_small_patches(conv: Convolution, dtype: np.dtype) -> bool:
    overlapping = [axis.kernel for axis in _axes(conv) if not axis.tiles]
    windows = math.prod(conv.features_shape) // conv.features_shape[1]
    patch_bytes = windows * conv.groups * math.prod(conv.weight_shape[1:]) * dtype.itemsize
    return not overlapping or (max(overlapping) <= MOST_TAPS_PER_AXIS and patch_bytes <= MOST_PATCH_BYTES)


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
        """The padding that puts a tap's elements back where they lie in the image."""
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
        """The transpose of padding and `unfold`."""
        if self.tiles and self.kernel > 1:
            tiles = lax.collapse(jnp.moveaxis(patches, 1, dim + 1), dim, dim + 2)
            return _pad(tiles, {dim: (-self.margins[0], -self.margins[1], 0)})
        taps = enumerate(jnp.unstack(patches, axis=1))
        return _sum(_pad(tap, {dim: self.spread(place)}) for place, tap in taps)


def _axes(conv: Convolution) -> list[_Axis]:
    sizes = (shape[2:] for shape in (conv.image_shape, conv.features_shape, conv.weight_shape))
    return list(map(_Axis, *sizes, conv.stride, conv.padding, conv.dilation))


def _pad(x: Array, widths: dict[int, tuple[int, int, int]]) -> Array:
    return lax.pad(x, np.zeros((), x.dtype), [widths.get(dim, (0, 0, 0)) for dim in range(x.ndim)])


def _padded(image: Array, axes: list[_Axis], first_dim: int) -> Array:
    return _pad(image, {dim: (*axis.margins, 0) for dim, axis in enumerate(axes, first_dim)})


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


class _Product(Convolution):
    def features(self, image: Array, weight: Array) -> Array:
        product = self._multiply(self._by_group(weight), self._patches(image))
        return jnp.moveaxis(product.reshape(*self.features_shape[1:], -1), -1, 0)

    def image_gradient(self, features: Array, weight: Array) -> Array:
        product = self._multiply(self._by_group(weight).mT, self._by_group(jnp.moveaxis(features, 0, -1)))
        patches = product.reshape(self.image_shape[1], *weight.shape[2:], *features.shape[2:], -1)
        for axis in _axes(self):
            patches = axis.fold(patches, features.ndim - 2)
        return jnp.moveaxis(patches, -1, 0)

    def weight_gradient(self, image: Array, features: Array) -> Array:
        product = self._multiply(self._by_group(jnp.moveaxis(features, 0, -1)), self._patches(image).mT)
        return product.reshape(self.weight_shape)

    def _patches(self, image: Array) -> Array:
        """For each group, a row for each weight of a filter and a column for each window."""
        axes = _axes(self)
        patches = _padded(jnp.moveaxis(image, 0, -1), axes, 1)
        for axis in reversed(axes):
            patches = axis.unfold(patches, len(axes))
        return self._by_group(patches.reshape(self.groups * math.prod(self.weight_shape[1:]), -1))

    def _by_group(self, rows: Array) -> Array:
        return rows.reshape(*[self.groups] * (self.groups > 1), len(rows) // self.groups, -1)

    def _multiply(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision=self.precision)


class _Depthwise(Convolution):
    def features(self, image: Array, weight: Array) -> Array:
        axes = _axes(self)
        return _weighted_taps(_padded(image, axes, 2), [map(axis.tap, range(axis.kernel)) for axis in axes], weight)

    def image_gradient(self, features: Array, weight: Array) -> Array:
        widths, taps = {}, []
        for dim, axis in enumerate(_axes(self), 2):
            reach = (axis.kernel - 1) * axis.dilation
            widths[dim] = (reach - axis.padding, axis.size + axis.padding - axis.span, axis.stride - 1)
            taps.append([slice(start, start + axis.size) for start in range(reach, -1, -axis.dilation)])
        return _weighted_taps(_pad(features, widths), taps, weight)

    def weight_gradient(self, image: Array, features: Array) -> Array:
        form = _Product if _has_small_patches(self, image.dtype) else Convolution
        return form(**vars(self)).weight_gradient(image, features)


def _weighted_taps(x: Array, slices_by_axis: Sequence[Iterable[slice]], weight: Array) -> Array:
    factors = jnp.unstack(weight.reshape(len(weight), -1, *[1] * (weight.ndim - 2)), axis=1)
    taps = (x[(..., *slices)] for slices in itertools.product(*slices_by_axis))
    return computed_once(_sum(tap * factor for tap, factor in zip(taps, factors)))
