"""Convolutions by oneDNN's kernels, with the channels last. The transposes between one layer and the next cancel."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import jax.numpy as jnp
import torch
from jax import Array

from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.spatial.conv_geometry import Convolution
from torch_pjrt._platforms.cpu import library
from torch_pjrt._platforms.cpu.library import Call, View

aten = torch.ops.aten
_CHANNELS_OF_A_REGISTER = 16
_PASSES_OVER_WEIGHTS = 5  # each call copies them twice


class OneDnn(Convolution):
    """It has two or three spatial axes. Operands and results are of one dtype, and sums are in float32."""

    def features(self, image: Array, weight: Array, bias: Array | None = None) -> Array:
        def pieces(image: View, weight: View, *others: View) -> Iterator[Call]:
            *bias, features = others
            for batch, inputs, filters, groups in self._parts(cuts=(True, False, True)):
                # Given a plain tensor, torch would first transpose it with a slow loop.
                packed = Call(aten.to_mkldnn.default, weight[filters])
                yield Call(
                    torch.ops.mkldnn._convolution_pointwise.default,
                    *(_as_torchs(image)[batch, inputs], packed, bias[0][filters] if bias else None),
                    *(self.padding, self.stride, self.dilation, groups, "none", [], ""),
                    into=[_as_torchs(features)[batch, filters]],
                )

        return _run(pieces, [_channels_last(image), weight, *([] if bias is None else [bias])], self.features_shape)

    def image_gradient(self, features: Array, weight: Array) -> Array:
        def pieces(features: View, weight: View, image: View) -> Iterator[Call]:
            for batch, inputs, filters, groups in self._parts(cuts=(True, True, False)):
                target = _as_torchs(image)[batch, inputs]
                operands = _as_torchs(features)[batch, filters], target, self._part(weight, inputs, filters)
                yield self._backward(*operands, groups, [target, None])

        return _run(pieces, [_channels_last(features), weight], self.image_shape)

    def weight_gradient(self, image: Array, features: Array) -> Array:
        def pieces(image: View, features: View, weight: View) -> Iterator[Call]:
            for _, inputs, filters, groups in self._parts(cuts=(False, True, True)):
                target = self._part(weight, inputs, filters)
                operands = _as_torchs(features)[:, filters], _as_torchs(image)[:, inputs], target
                yield self._backward(*operands, groups, [None, target])

        operands = [_channels_last(image), _channels_last(features)]
        return library.run(pieces, operands, [Spec(self.weight_shape, image.dtype)])[0]

    def _backward(self, features: View, image: View, weight: View, groups: int, into: list[View | None]) -> Call:
        """Of the operand whose gradient is wanted, only the layout matters."""
        geometry = (self.stride, self.padding, self.dilation, False, [0] * len(self.stride), groups)
        wanted = [*(each is not None for each in into), False]
        return Call(aten.convolution_backward.default, features, image, weight, None, *geometry, wanted, into=into)

    def _part(self, weight: View, inputs: slice, filters: slice) -> View:
        return weight[filters, inputs] if self.groups == 1 else weight[filters]

    def _parts(self, cuts: tuple[bool, bool, bool]) -> Iterator[tuple[slice, slice, slice, int]]:
        """Yield each piece's images, input channels, filters and number of groups.

        `cuts` says which axes may be cut.
        """
        (batch, inputs, *space), filters = self.image_shape, self.weight_shape[0]
        places, taps = math.prod(self.features_shape[2:]), math.prod(self.weight_shape[2:])

        def parts(grid: tuple[int, ...]) -> list[tuple[slice, slice, slice, int]]:
            if self.groups == 1:
                axes = map(library.cut, (batch, inputs, filters), grid, (1, *[_CHANNELS_OF_A_REGISTER] * 2))
                return [(some, ins, outs, 1) for some, ins, outs in itertools.product(*axes)]
            multiple = max(1, _CHANNELS_OF_A_REGISTER * self.groups // filters)
            groups = library.cut(self.groups, grid[1] * grid[2], multiple)
            return [
                (some, _scaled(each, inputs // self.groups), _scaled(each, filters // self.groups), _length(each))
                for some, each in itertools.product(library.cut(batch, grid[0]), groups)
            ]

        def cost(part: tuple[slice, slice, slice, int]) -> float:
            images, ins, outs = map(_length, part[:3])
            weights = outs * ins // part[3] * taps
            maps = ins * math.prod(space) * (1 if ins == inputs else 3) + outs * places * (1 if outs == filters else 3)
            return library.cost(2 * images * places * weights, images * maps + _PASSES_OVER_WEIGHTS * weights)

        count = library.piece_count(cost(parts((1, 1, 1))[0]))
        grids = (grid for grid in library.grids(count, 3) if all(may or n == 1 for may, n in zip(cuts, grid)))
        return iter(min(map(parts, grids), key=lambda each: max(map(cost, each))))


class OneDnnInOneDimension(Convolution):
    """torch lays only images and volumes out with their channels last."""

    def features(self, image: Array, weight: Array, bias: Array | None = None) -> Array:
        return self._of_one_row().features(image[:, :, None], weight[:, :, None], bias)[:, :, 0]

    def image_gradient(self, features: Array, weight: Array) -> Array:
        return self._of_one_row().image_gradient(features[:, :, None], weight[:, :, None])[:, :, 0]

    def weight_gradient(self, image: Array, features: Array) -> Array:
        return self._of_one_row().weight_gradient(image[:, :, None], features[:, :, None])[:, :, 0]

    def _of_one_row(self) -> OneDnn:
        shapes = (self.image_shape, self.features_shape, self.weight_shape)
        image, features, weight = ((*shape[:2], 1, shape[2]) for shape in shapes)
        stride, padding, dilation = [1, *self.stride], [0, *self.padding], [1, *self.dilation]
        return OneDnn(image, features, weight, stride, padding, dilation, self.groups, self.precision)


def _run(pieces: Callable[..., Iterable[Call]], operands: list[Array], shape: tuple[int, ...]) -> Array:
    (result,) = library.run(pieces, operands, [Spec((shape[0], *shape[2:], shape[1]), operands[0].dtype)])
    return jnp.moveaxis(result, -1, 1)


def _channels_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1)


def _as_torchs(x: View) -> View:
    return x.permute(0, -1, *range(1, len(x.shape) - 1))


def _scaled(part: slice, factor: int) -> slice:
    return slice(part.start * factor, part.stop * factor)


def _length(part: slice) -> int:
    return part.stop - part.start
