"""Resizing: nearest, linear, cubic and antialiased. Each is a map along one axis after another."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import FLOAT32, convert, opmath, widen
from torch_pjrt._lowering.elementwise.division import exact_divide
from torch_pjrt._lowering.sizes import varies
from torch_pjrt._lowering.spatial.taps import Taps, VaryingTaps
from torch_pjrt._lowering.table import lowers

FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class Axis:
    """One resized dimension. Positions are rounded to `dtype`, as that decides which pixels the CPU reads."""

    size: int
    count: int
    factor: float | None
    align_corners: bool
    dtype: np.dtype

    @property
    def varies(self) -> bool:
        return varies(self.size, self.count)

    def _ratio(self, above: int, below: int) -> Any:
        if self.varies:
            return exact_divide(*(jnp.asarray(each).astype(self.dtype) for each in (above, below)))
        return self.dtype.type(above) / self.dtype.type(below)

    @property
    def step(self) -> Any:
        """The distance between two outputs, in input pixels."""
        number = self.dtype.type
        if self.align_corners:
            return self._ratio(self.size - 1, self.count - 1) if self.count > 1 else number(0)
        return number(1 / self.factor) if self.factor and self.factor > 0 else self._ratio(self.size, self.count)

    @property
    def outputs(self) -> Any:
        return jnp.arange(self.count).astype(self.dtype) if self.varies else np.arange(self.count, dtype=self.dtype)

    @property
    def positions(self) -> Any:
        return self.step * self.outputs if self.align_corners else self.step * (self.outputs + 0.5) - 0.5

    def around(self, positions: Any, offsets: Sequence[int], kernel: Callable[[Any], Any]) -> Any:
        if self.varies:
            last = jnp.asarray(self.size - 1).astype(np.int32)
            below = jnp.minimum(jnp.floor(positions).astype(np.int32), last)
            fractions = jnp.clip(positions - below.astype(self.dtype), 0, 1)
            return VaryingTaps(self.size, [(jnp.clip(below + k, 0, last), kernel(fractions - k)) for k in offsets])
        below = np.minimum(np.floor(positions), self.size - 1)[:, None]
        weights = kernel(np.clip(positions[:, None] - below, 0, 1) - np.asarray(offsets, self.dtype))
        return Taps(self.size, np.clip(below.astype(int) + offsets, 0, self.size - 1), weights)


def triangle(distance: Any) -> Any:
    return (1 - abs(distance)).clip(min=0)


def cubic_near(x: Any, a: float = -0.75) -> Any:
    """Keys's cubic kernel at a distance of up to 1."""
    return ((a + 2) * x - (a + 3)) * x * x + 1


def cubic_far(x: Any, a: float = -0.75) -> Any:
    """Keys's cubic kernel at a distance from 1 to 2."""
    return ((x - 5) * x + 8) * x * a - 4 * a


def _cubic(distance: Any, a: float = -0.75) -> Any:
    x, where = abs(distance), distance.__array_namespace__().where
    return where(x < 1, cubic_near(x, a), where(x < 2, cubic_far(x, a), 0))


def _lanczos(distance: np.ndarray) -> np.ndarray:
    return np.where(abs(distance) < 3, np.sinc(distance) * np.sinc(distance / 3), 0)


def _unchanged(axis: Axis) -> Taps:
    return Taps.picking(axis.size, np.arange(axis.size))


def _linear(axis: Axis) -> Any:
    if axis.size == axis.count and not axis.varies:
        return _unchanged(axis)
    if not axis.varies:
        return axis.around(axis.positions.clip(min=0), (0, 1), triangle)
    is_same = jnp.asarray(axis.size) == jnp.asarray(axis.count)
    positions = jnp.where(is_same, axis.outputs, axis.positions.clip(min=0))
    below, (places, weights) = axis.around(positions, (0, 1), triangle).taps
    return VaryingTaps(axis.size, [below, (jnp.where(is_same, -1, places), weights)])


def _bicubic(axis: Axis) -> Taps:
    return axis.around(axis.positions, (-1, 0, 1, 2), _cubic)


def _antialiased(kernel: Callable[[np.ndarray], np.ndarray], radius: int, axis: Axis) -> Taps:
    if axis.size == axis.count:
        return _unchanged(axis)
    stretch, centers = max(axis.step, 1), axis.step * (axis.outputs[:, None] + 0.5)
    starts = np.maximum((centers - radius * stretch + 0.5).astype(int), 0)
    ends = np.minimum((centers + radius * stretch + 0.5).astype(int), axis.size)
    places = starts + np.arange((ends - starts).max(initial=1))
    weights = np.where(places < ends, kernel((places.astype(axis.dtype) - centers + 0.5) / stretch), 0)
    totals = weights.sum(1, keepdims=True)
    return Taps(axis.size, np.where(places < ends, places, -1), weights / np.where(totals == 0, 1, totals))


def _resize_bytes(x: Array, taps: Taps, axis: int) -> Array:
    """The CPU resizes uint8 images with 16-bit fixed-point weights, and rounds after each axis."""
    if taps.weights is None or len(taps.places) == taps.size:
        return x
    same = taps.places[:, :, None] == taps.places[:, None]  # at an edge, several taps are rounded as one
    weights = np.where(same.argmax(2) == np.arange(same.shape[1]), (same * taps.weights[:, None]).sum(2), 0)
    bits = next((bits for bits in range(22) if int(0.5 + weights.max() * (2 << bits)) >= 1 << 15), 22)
    weights = np.trunc(weights * (1 << bits) + np.copysign(0.5, weights))
    total = Taps(taps.size, taps.places, weights)(x.astype(np.int32), axis)
    return jnp.clip((total + (1 << bits >> 1)) >> bits, 0, 255).astype(np.uint8)


def _transposed(op: Context, grad: Array, maps: Sequence[Taps]) -> Array:
    grad = widen(grad)
    for axis, taps in enumerate(maps, 2):
        grad = taps.transposed()(grad, axis)
    return convert(grad, op.dtype)


def _weighted(name: str, taps_for: Callable[[Axis], Taps]) -> None:
    def maps(sizes: Sequence[int], counts: Sequence[int], dtype: np.dtype, align: bool, *factors: Any) -> list[Taps]:
        return [taps_for(Axis(*each, align, dtype)) for each in zip(sizes[2:], counts, factors)]

    @lowers(name)
    def forward(op: Context, x: Array, counts: Sequence[int], *options: Any) -> Array:
        is_bytes = x.dtype == np.uint8
        each = maps(x.shape, counts, FLOAT64 if is_bytes else opmath(x.dtype), *options)
        x = widen(x)
        for axis, taps in reversed(list(enumerate(each, 2))):
            x = _resize_bytes(x, taps, axis) if is_bytes else taps(x, axis)
        return convert(x, op.dtype)

    @lowers(f"{name}_backward")
    def backward(op: Context, grad: Array, counts: Sequence[int], sizes: Sequence[int], *options: Any) -> Array:
        return _transposed(op, grad, maps(sizes, counts, opmath(grad.dtype), *options))


def _nearest(name: str, offset: float) -> None:
    def places_of(size: int, count: int, factor: float | None, dtype: np.dtype) -> Any:
        axis = Axis(size, count, factor, False, dtype)
        return ((axis.outputs + offset) * axis.step).astype(FLOAT32).astype(np.int32)

    def taps_for(size: int, count: int, factor: float | None, dtype: np.dtype, snaps: Any) -> Any:
        xp: Any = jnp if varies(size, count) or isinstance(snaps, Array) else np
        inputs, outputs = xp.asarray(size), xp.asarray(count)
        places = places_of(size, count, factor, dtype)
        if dtype != FLOAT32:
            places = xp.where(snaps, places_of(size, count, factor, FLOAT32), places)
        if offset == 0 and factor is not None:
            is_ignored = snaps & ((outputs == inputs) | (outputs == 2 * inputs))
            places = xp.where(is_ignored, places_of(size, count, None, FLOAT32), places)
        places = xp.minimum(places, (inputs - 1).astype(np.int32))
        return Taps.picking(size, places) if xp is np else VaryingTaps(size, [(places, None)])

    @lowers(name)
    def forward(op: Context, x: Array, counts: Sequence[int], *factors: float | None) -> Array:
        # For gradients and small images, the CPU ignores a factor that rounds to the same or twice the size.
        snaps = len(counts) == 2 and (jnp.asarray(sum(counts)) if varies(*counts) else sum(counts)) <= 128
        dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
        for axis, each in enumerate(zip(x.shape[2:], counts, factors), 2):
            x = taps_for(*each, dtype, snaps)(x, axis)
        return x

    @lowers(f"{name}_backward")
    def backward(
        op: Context, grad: Array, counts: Sequence[int], sizes: Sequence[int], *factors: float | None
    ) -> Array:
        return _transposed(op, grad, [taps_for(*each, FLOAT32, True) for each in zip(sizes[2:], counts, factors)])


for _rank in (1, 2, 3):
    _nearest(f"upsample_nearest{_rank}d", 0)
    _nearest(f"_upsample_nearest_exact{_rank}d", 0.5)
_weighted("upsample_linear1d", _linear)
_weighted("upsample_bilinear2d", _linear)
_weighted("upsample_trilinear3d", _linear)
_weighted("upsample_bicubic2d", _bicubic)
_weighted("_upsample_bilinear2d_aa", functools.partial(_antialiased, triangle, 1))
_weighted("_upsample_bicubic2d_aa", functools.partial(_antialiased, lambda x: _cubic(x, -0.5), 2))
_weighted("_upsample_lanczos2d_aa", functools.partial(_antialiased, _lanczos, 3))
