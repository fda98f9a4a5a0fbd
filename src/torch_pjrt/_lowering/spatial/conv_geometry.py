"""The shapes of a convolution, and its three maps as XLA's own convolutions."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax
from jax import Array, lax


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
