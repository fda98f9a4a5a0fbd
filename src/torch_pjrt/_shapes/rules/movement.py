"""Rules for primitives that make arrays, or only move their elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pjrt._lowering import steering
from torch_pjrt._lowering.sizes import varies
from torch_pjrt._shapes.rules.arrays import (
    INDEX,
    Axis,
    Bounds,
    Factor,
    NoRule,
    Padded,
    axis_of,
    bound_of,
    full_axis,
    is_full,
    resized,
    size_of,
)
from torch_pjrt._shapes.rules.interpreter import Site, rule


def _regrouped(x: Padded, axes: Sequence[Axis]) -> Padded:
    return Padded(lax.reshape(x.array, list(map(bound_of, axes))), tuple(axes))


def _quotient(size: Any, divisor: Any) -> Any:
    """Return the quotient, or None unless it is exact for every value."""
    if varies(divisor) and not varies(size):
        return None
    quotient, remainder = divmod(size, divisor)
    return None if varies(remainder) or remainder else quotient


def _split(axis: Axis, shape: Sequence[Any]) -> list[Axis] | None:
    """Return the axes of `shape`, if the padding can stay where it is."""
    factors, axes = list(axis), []
    for size in reversed(shape[1:]):
        own: list[Factor] = []
        while varies(size) or size != 1:
            if not factors:
                return None
            factor = factors.pop()
            if (rest := _quotient(size, factor.size)) is not None:
                own, size = [factor, *own], rest
            elif not varies(size) and factor.bound % size == 0 and (rest := _quotient(factor.size, size)) is not None:
                factors.append(Factor(rest, factor.bound // size))
                own, size = [Factor(size, size), *own], 1
            else:
                return None
        axes.append(axis_of(own))
    return [axis_of(factors), *reversed(axes)] if not shape or size_of(axis_of(factors)) == shape[0] else None


def reshape(bounds: Bounds, x: Padded, shape: Sequence[Any]) -> Padded:
    if not shape or any(not varies(size) and size == 0 for size in shape):
        axes = list(map(bounds.axis, shape))
        return _regrouped(Padded(resized(x.array.ravel(), 0, math.prod(map(bound_of, axes))), ()), axes)
    if (found := _split(axis_of(itertools.chain(*x.axes)), shape)) is not None:
        return _regrouped(x, found)
    # Gather only across the axes that change.
    most = min(len(shape), len(x.axes)) - 1
    before = next((dim for dim in range(most) if x.shape[dim] != shape[dim]), max(most, 0))
    after = next((dim for dim in range(most - before) if x.shape[~dim] != shape[~dim]), max(most - before, 0))
    head, tail = x.axes[:before], x.axes[len(x.axes) - after :]
    middle = list(map(bounds.axis, shape[before : len(shape) - after]))
    x = _regrouped(x, [*head, axis_of(itertools.chain(*x.axes[before : len(x.axes) - after])), *tail])
    return _regrouped(bounds.laid_out(x, before, axis_of(itertools.chain(*middle))), [*head, *middle, *tail])


def transpose(x: Padded, order: Sequence[int]) -> Padded:
    return Padded(lax.transpose(x.array, order), tuple(x.axes[dim] for dim in order))


def broadcast(bounds: Bounds, x: Padded, shape: Sequence[Any], dims: Sequence[int]) -> Padded:
    given = dict(zip(dims, x.axes))
    axes = tuple(given.get(dim) or bounds.axis(size) for dim, size in enumerate(shape))
    return Padded(lax.broadcast_in_dim(x.array, list(map(bound_of, axes)), dims), axes)


def narrow(bounds: Bounds, x: Padded, dim: int, start: Any, size: Any, step: Any = 1) -> Padded:
    """`start` is a number, or a scalar of the program. All that is asked for lies within the axis."""
    axis, is_fixed = bounds.compact_axis(size), isinstance(start, int | np.integer)
    if is_fixed and start == 0 and step == 1 and size == x.shape[dim]:
        return x
    length = bound_of(axis)
    if len(x.axes[dim]) > 1 or varies(step) or not (is_fixed or (step == 1 and is_full(axis))):
        axis = bounds.axis(size)
        return bounds.taken(x, dim, jnp.asarray(start, INDEX) + bounds.positions(axis) * bounds.value(step), axis)
    if not is_fixed:
        return x.with_axis(lax.dynamic_slice_in_dim(x.array, start, length, dim), dim, axis)
    limit = start + max(0, (length - 1) * step + 1)
    array = resized(x.array, dim, max(limit, x.array.shape[dim]))
    return x.with_axis(lax.slice_in_dim(array, start, limit, step, dim), dim, axis)


def placed(bounds: Bounds, x: Padded, update: Padded, starts: Sequence[Any]) -> Padded:
    """`x` with `update` written at `starts`, where it fits."""
    partial = [dim for dim in x.dims if update.shape[dim] != x.shape[dim]]
    whole = [dim for dim in x.dims if dim not in partial]
    x, update = bounds.matched(bounds.compact(x, partial), whole, bounds.compact(update, partial), whole)
    starts = [jnp.asarray(starts[dim] if dim in partial else 0, INDEX) for dim in x.dims]
    array, patch = x.array, update.array
    for dim in partial:  # XLA would move a start whose padding does not fit
        array = resized(array, dim, array.shape[dim] + patch.shape[dim] * (not is_full(update.axes[dim])))
    if (is_real := bounds.is_real(update.axes, partial)) is not None:
        patch = lax.select(is_real, patch, lax.dynamic_slice(array, starts, patch.shape))
    return Padded(lax.slice(steering.updated(array, patch, starts), [0] * array.ndim, x.array.shape), x.axes)


def padded_along(bounds: Bounds, x: Padded, dim: int, fill: Any, low: Any, gap: int, size: Any) -> Padded:
    """Do what `lax.pad` does on one axis, which ends with this size."""
    x, axis = bounds.filled(bounds.compact(x, [dim]), [dim], fill), bounds.compact_axis(size)
    spread = max(0, (x.array.shape[dim] - 1) * (gap + 1) + 1)
    shifts = bounds.range(low)
    high = max(0, bound_of(axis) - shifts.low - spread)
    widths = [(shifts.high, high, gap) if d == dim else (0, 0, 0) for d in x.dims]
    array = lax.pad(x.array, jnp.asarray(fill, x.dtype), widths)
    if varies(low):
        array = lax.dynamic_slice_in_dim(array, shifts.high - bounds.value(low), bound_of(axis), dim)
    return x.with_axis(resized(array, dim, bound_of(axis)), dim, axis)


def concatenate(bounds: Bounds, parts: Sequence[Padded], dim: int) -> Padded:
    parts = bounds.aligned(parts, [d for d in parts[0].dims if d != dim])
    parts = [bounds.compact(part, [dim]) for part in parts]
    axis = bounds.compact_axis(sum(part.shape[dim] for part in parts))
    count = next((place + 1 for place, part in enumerate(parts) if not is_full(part.axes[dim])), len(parts))
    array, start = (
        lax.concatenate([part.array for part in parts[:count]], dim),
        sum(p.shape[dim] for p in parts[:count]),
    )
    room = max((part.array.shape[dim] for part in parts[count:] if not is_full(part.axes[dim])), default=0)
    array = resized(array, dim, bound_of(axis) + room)
    for part in parts[count:]:  # each covers the padding of the one before
        place = bounds.value(start)
        array = steering.updated(array, part.array, [place * (each == dim) for each in range(array.ndim)])
        start += part.shape[dim]
    return parts[0].with_axis(resized(array, dim, bound_of(axis)), dim, axis)


@rule("reshape")
def _reshape(site: Site, x: Padded, dimensions: Sequence[int] | None, **_: Any) -> Padded:
    return reshape(site.bounds, x if dimensions is None else transpose(x, dimensions), site.shape)


@rule("squeeze")
def _squeeze(site: Site, x: Padded, dimensions: Sequence[int]) -> Padded:
    return Padded(site.bind(x), tuple(axis for dim, axis in enumerate(x.axes) if dim not in dimensions))


rule("transpose")(lambda site, x, permutation: transpose(x, permutation))
rule("concatenate")(lambda site, *parts, dimension: concatenate(site.bounds, parts, dimension))


@rule("broadcast_in_dim")
def _broadcast(site: Site, x: Padded, broadcast_dimensions: Sequence[int], **_: Any) -> Padded:
    return broadcast(site.bounds, x, site.shape, broadcast_dimensions)


@rule("iota")
def _iota(site: Site, dtype: np.dtype, dimension: int, **_: Any) -> Padded:
    axis = site.bounds.axis(site.shape[dimension])
    return broadcast(site.bounds, Padded(site.bounds.positions(axis).astype(dtype), (axis,)), site.shape, [dimension])


@rule("dim_as_value")
def _size_as_value(site: Site, dim: Any) -> Padded:
    return Padded.plain(lax.convert_element_type(site.bounds.value(dim), site.results[0].dtype))


@rule("slice")
def _slice(site: Site, x: Padded, start_indices: Sequence[Any], strides: Sequence[Any] | None, **_: Any) -> Padded:
    for dim, (start, size) in enumerate(zip(start_indices, site.shape)):
        x = narrow(site.bounds, x, dim, site.bounds.value(start), size, strides[dim] if strides else 1)
    return x


def _clamped(bounds: Bounds, starts: Sequence[Padded], shape: Sequence[Any], window: Sequence[Any]) -> list[Any]:
    return [
        0 if size == part else jnp.clip(start.array, 0, bounds.value(size - part)).astype(INDEX)
        for start, size, part in zip(starts, shape, window, strict=True)
    ]


@rule("dynamic_slice")
def _dynamic_slice(site: Site, x: Padded, *starts: Padded, **_: Any) -> Padded:
    for dim, start in enumerate(_clamped(site.bounds, starts, x.shape, site.shape)):
        x = narrow(site.bounds, x, dim, start, site.shape[dim])
    return x


@rule("dynamic_update_slice")
def _dynamic_update_slice(site: Site, x: Padded, update: Padded, *starts: Padded) -> Padded:
    return placed(site.bounds, x, update, _clamped(site.bounds, starts, x.shape, update.shape))


@rule("split")
def _split_along(site: Site, x: Padded, sizes: Sequence[Any], axis: int) -> list[Padded]:
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(site.bounds, x, axis, site.bounds.value(start), size) for start, size in zip(starts, sizes)]


@rule("stack")
def _stack(site: Site, *parts: Padded, axis: int) -> Padded:
    aligned = site.bounds.aligned(parts)
    return Padded(site.bind(*aligned), (*aligned[0].axes[:axis], full_axis(len(parts)), *aligned[0].axes[axis:]))


@rule("unstack")
def _unstack(site: Site, x: Padded, axis: int) -> list[Padded]:
    return [Padded(array, (*x.axes[:axis], *x.axes[axis + 1 :])) for array in site.bind(x)]


@rule("tile")
def _tile(site: Site, x: Padded, reps: Sequence[Any]) -> Padded:
    shape = list(itertools.chain(*zip(reps, x.shape, strict=True)))
    return reshape(site.bounds, broadcast(site.bounds, x, shape, range(1, len(shape), 2)), site.shape)


@rule("pad")
def _pad(site: Site, x: Padded, fill: Padded, padding_config: Sequence[tuple[Any, Any, Any]]) -> Padded:
    for dim, (low, high, gap) in enumerate(padding_config):
        if varies(gap):
            raise NoRule("the gaps of a padding vary")
        if (low, high, gap) != (0, 0, 0):
            x = padded_along(site.bounds, x, dim, fill.array, low, gap, site.shape[dim])
    return x


@rule("rev")
def _reverse(site: Site, x: Padded, dimensions: Sequence[int]) -> Padded:
    bounds = site.bounds
    for dim in dimensions:
        axis = x.axes[dim]
        if is_full(axis):
            x = Padded(lax.rev(x.array, [dim]), x.axes)
        else:
            x = bounds.taken(x, dim, bounds.value(size_of(axis) - 1) - bounds.positions(axis), axis)
    return x


@rule("to_bounds")
def _to_bounds(site: Site, x: Padded, shape: Sequence[int], fill: Any) -> Padded:
    x = site.bounds.like(x, [axis_of([Factor(size, bound)]) for size, bound in zip(x.shape, shape)])
    return Padded.plain((x if fill is None else site.bounds.filled(x, x.dims, fill)).array)


@rule("from_bounds")
def _from_bounds(site: Site, x: Padded, shape: Sequence[Any]) -> Padded:
    for dim, size in enumerate(shape):
        if size != x.shape[dim]:
            x = site.bounds.laid_out(x, dim, site.bounds.compact_axis(size))
    return x


@rule("extended")
def _extended(site: Site, x: Padded, shape: Sequence[Any]) -> Padded:
    for dim, size in enumerate(shape):
        if size != x.shape[dim]:
            x = padded_along(site.bounds, x, dim, 0, 0, 0, size)
    return x


@rule("random_bits")
def _random_bits(site: Site, key: Padded, order: Any = None, **_: Any) -> Padded:
    """The nth number does not depend on the shape."""
    if key.axes:
        raise NoRule("it draws from many keys")
    if len(site.results) > 1 or order is not None:  # from jax 0.12
        raise NoRule("it draws several streams, or in another order")
    flat = site.bounds.compact_axis(math.prod(site.shape))
    bits = jax.random.bits(key.array, (bound_of(flat),), site.results[0].dtype)
    return reshape(site.bounds, Padded(bits, (flat,)), site.shape)
