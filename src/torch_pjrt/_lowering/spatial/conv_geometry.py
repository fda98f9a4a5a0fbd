"""The shapes of a convolution, and its three maps as XLA's own convolutions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import jax
from jax import Array, lax

from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.axes import per_channel
from torch_pjrt._lowering.dtypes import convert, opmath, widen


def with_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else widen(y) + per_channel(convert(bias, opmath(y.dtype)), y.ndim)


@dataclass(frozen=True)
class Convolution:
    """A plain convolution from an image to features. A transposed one is its image gradient.

    Its maps may give a wider dtype than they get.
    """

    image_shape: tuple[int, ...]
    features_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    precision: lax.Precision

    @property
    def windows(self) -> int:
        return self.features_shape[0] * math.prod(self.features_shape[2:])

    @property
    def is_pointwise(self) -> bool:
        return self.groups == math.prod(self.weight_shape[2:]) == 1 and not any(self.padding)

    @property
    def has_every_window(self) -> bool:
        """An output padding as large as the stride makes room for windows that do not exist."""
        return all(count == (size + 2 * p - extent) // s + 1 for size, count, extent, s, p in self._axes())

    def _axes(self) -> Iterator[tuple[int, ...]]:
        """Yield each spatial axis's image size, features' size, window extent, stride and padding."""
        extents = [(kernel - 1) * step + 1 for kernel, step in zip(self.weight_shape[2:], self.dilation)]
        return zip(self.image_shape[2:], self.features_shape[2:], extents, self.stride, self.padding)

    def _margins(self) -> Iterator[tuple[int, int]]:
        """Yield the padding that gives as many windows as there are features. It is even wherever that will do."""
        for size, count, extent, s, p in self._axes():
            least = (count - 1) * s + extent - size - p
            yield p, p if sizes.varies(size, count) else min(max(p, least), least + s - 1)

    def features(self, image: Array, weight: Array, bias: Array | None = None) -> Array:
        y = lax.conv_general_dilated(
            image,
            weight,
            self.stride,
            list(self._margins()),
            rhs_dilation=self.dilation,
            feature_group_count=self.groups,
            precision=self.precision,
        )
        return with_bias(sizes.from_bounds(y, self.features_shape), bias)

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
