"""grid_sample in two and three dimensions."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.spatial.interpolation import cubic_far, cubic_near
from torch_pjrt._lowering.table import lowers

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


def _padded(position: Array, size: int, padding: int, align_corners: bool) -> Array:
    if padding == ZEROS:
        return position
    if padding == REFLECTION and size > 1:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        within = jnp.fmod(abs(position - low), 2 * span)
        position = jnp.where(within < span, within, 2 * span - within) + low
    # Not a clip: on the border itself the gradient is zero, and NaN reads the first pixel.
    return jnp.where(position > 0, jnp.where(position < size - 1, position, size - 1), 0)


def _taps(coordinate: Array, size: int, mode: int, padding: int, align_corners: bool) -> tuple[Array, Array]:
    """Return the pixels to read and their weights, as (N, taps, points), for (N, points) coordinates along one axis."""
    coordinate = coordinate[:, None] + 1
    position = coordinate * ((size - 1) / 2) if align_corners else coordinate * (size / 2) - 0.5
    if mode != CUBIC:
        position = _padded(position, size, padding, align_corners)
    if mode == NEAREST:
        return jnp.round(position), jnp.ones_like(position)
    below = lax.floor(position)
    t = position - below
    if mode == LINEAR:
        return jnp.concatenate([below, below + 1], 1), jnp.concatenate([1 - t, t], 1)
    pixels = _padded(below + np.arange(-1, 3, dtype=below.dtype)[:, None], size, padding, align_corners)
    return pixels, jnp.concatenate([cubic_far(t + 1), cubic_near(t), cubic_near(1 - t), cubic_far(2 - t)], 1)


def _sample(x: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> Array:
    (batch, channels, *sizes), points = x.shape, math.prod(grid.shape[1:-1])
    coordinates = grid.reshape(batch, points, len(sizes))
    places, weights = jnp.zeros((batch, 1, points), np.int32), jnp.ones((batch, 1, points), x.dtype)
    inside = jnp.ones((batch, 1, points), bool)
    for axis, size in enumerate(sizes):  # a grid lists the last axis first
        pixels, factors = _taps(coordinates[..., -1 - axis], size, mode, padding, align_corners)
        holds = (pixels >= 0) & (pixels < size)
        pixels = jnp.where(holds, pixels, 0).astype(np.int32)
        shape = (batch, places.shape[1] * pixels.shape[1], points)
        places = (places[:, :, None] * size + pixels[:, None]).reshape(shape)
        weights = (weights[:, :, None] * factors[:, None]).reshape(shape)
        inside = (inside[:, :, None] & holds[:, None]).reshape(shape)
    planes = x.reshape(batch, channels, math.prod(sizes))
    values = jax.vmap(lambda planes, places: planes.at[:, places].get(mode="promise_in_bounds"))(planes, places)
    terms = jnp.where(inside[:, None], values, 0) * weights[:, None]
    return terms.sum(2).reshape(batch, channels, *grid.shape[1:-1])


@lowers("grid_sampler_2d grid_sampler_3d")
def grid_sample(op: Context, x: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> Array:
    return convert(_sample(widen(x), widen(grid), mode, padding, align_corners), op.dtype)


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(
    op: Context,
    grad: Array,
    x: Array,
    grid: Array,
    mode: int,
    padding: int,
    align_corners: bool,
    _wanted: Sequence[bool],
) -> list[Array | None]:
    _, pullback = jax.vjp(lambda x, grid: _sample(x, grid, mode, padding, align_corners), widen(x), widen(grid))
    return [spec and convert(gradient, spec.dtype) for gradient, spec in zip(pullback(widen(grad)), op.results)]
