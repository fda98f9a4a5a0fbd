"""Rules for gathers and scatters. Indices are held to the true sizes, and those in the padding do nothing."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.sizes import varies
from torch_pjrt._shapes.rules.arrays import Bounds, NoRule, Padded, bound_of, is_full, resized
from torch_pjrt._shapes.rules.interpreter import Site, rule

_Mode = lax.GatherScatterMode
_UNORDERED = {"unique_indices": False, "indices_are_sorted": False}


def _held_within(bounds: Bounds, indices: Array, largest: Sequence[Any], mode: Any) -> Array:
    """Treat indices beyond the true sizes as XLA treats those beyond an array."""
    if mode == _Mode.PROMISE_IN_BOUNDS or not varies(*largest):
        return indices
    limits = jnp.stack([jnp.asarray(bounds.value(size), indices.dtype) for size in largest])
    return jnp.minimum(indices, limits) if mode == _Mode.CLIP else jnp.where(indices > limits, -1, indices)


def _signed(indices: Padded) -> Padded:
    is_fit = indices.dtype in (np.int32, np.int64)
    return indices if is_fit else Padded(jnp.asarray(indices.array).astype(np.int64), indices.axes)


@rule("gather")
def _gather(
    site: Site, x: Padded, indices: Padded, dimension_numbers: Any, slice_sizes: Sequence[Any], mode: Any, **_: Any
) -> Padded:
    bounds, numbers = site.bounds, dimension_numbers
    x, indices = bounds.matched(x, numbers.operand_batching_dims, _signed(indices), numbers.start_indices_batching_dims)
    largest = [x.shape[dim] - slice_sizes[dim] for dim in numbers.start_index_map]
    indices = Padded(_held_within(bounds, indices.array, largest, mode), indices.axes)
    windows, sizes = [], list(slice_sizes)
    for dim in x.dims:
        if dim in numbers.operand_batching_dims:
            continue
        if sizes[dim] == x.shape[dim] and dim not in numbers.start_index_map:
            axis = x.axes[dim]
        else:
            x, axis = bounds.compact(x, [dim]), bounds.compact_axis(sizes[dim])
            if not is_full(axis):  # XLA would move a start whose padding does not fit
                x = x.with_axis(resized(x.array, dim, x.array.shape[dim] + bound_of(axis)), dim, x.axes[dim])
        sizes[dim] = bound_of(axis)
        windows += [] if dim in numbers.collapsed_slice_dims else [axis]
    mode = _Mode.CLIP if mode == _Mode.PROMISE_IN_BOUNDS else mode
    offsets, batches = iter(windows), iter(indices.axes)
    axes = tuple(next(offsets if dim in numbers.offset_dims else batches) for dim in range(len(site.shape)))
    return Padded(site.bind(x, indices, slice_sizes=tuple(sizes), mode=mode, **_UNORDERED), axes)


@rule("scatter scatter-add scatter_add scatter-sub scatter-mul scatter_mul scatter-min scatter_min scatter-max")
def _scatter(
    site: Site, x: Padded, indices: Padded, updates: Padded, dimension_numbers: Any, mode: Any, **_: Any
) -> Any:
    bounds, numbers = site.bounds, dimension_numbers
    indexed, windows = numbers.scatter_dims_to_operand_dims, numbers.update_window_dims
    spanned = [d for d in x.dims if d not in (*numbers.inserted_window_dims, *numbers.operand_batching_dims)]
    extents = dict(zip(spanned, (updates.shape[dim] for dim in windows)))
    x, indices = bounds.matched(
        x, numbers.operand_batching_dims, _signed(indices), numbers.scatter_indices_batching_dims
    )
    x = bounds.compact(x, indexed)
    for dim, axis in zip((dim for dim in updates.dims if dim not in windows), indices.axes):
        updates = bounds.laid_out(updates, dim, axis)
    partial = []
    for dim, own in zip(spanned, windows):
        if extents[dim] == x.shape[dim]:
            updates = bounds.laid_out(updates, own, x.axes[dim])
        else:
            x, updates = bounds.compact(x, [dim]), bounds.compact(updates, [own])
            partial += [(dim, own)] if varies(extents[dim]) else []
    places = _held_within(bounds, indices.array, [x.shape[dim] - extents.get(dim, 1) for dim in indexed], mode)
    if mode == _Mode.CLIP:
        places = jnp.clip(
            places, 0, np.array([x.array.shape[d] - bounds.range(extents.get(d, 1)).low for d in indexed])
        )
    if (is_real := bounds.is_real(indices.axes, indices.dims)) is not None:
        if not indexed:
            raise NoRule("it scatters without indices")
        places = jnp.where(is_real, places, -1)
    shape = x.array.shape
    for dim, own in partial:
        x = Padded(resized(x.array, dim, shape[dim] + updates.array.shape[own]), x.axes)
    if partial:
        updates = _without_effect(site, x, places, updates, spanned, [own for _, own in partial])
    array = site.bind(x, Padded(places, ()), updates, mode=_Mode.FILL_OR_DROP, **_UNORDERED)
    return Padded(lax.slice(array, [0] * len(shape), shape), x.axes)


def _without_effect(
    site: Site, x: Padded, places: Array, updates: Padded, spanned: list[int], dims: list[int]
) -> Padded:
    """Take the effect from windows whose padding would land on real elements."""
    numbers, name = site.params["dimension_numbers"], site.primitive.name
    if name.endswith(("add", "sub", "mul")):
        return site.bounds.filled(updates, dims, int(name.endswith("mul")))
    if places.size > places.shape[-1] or numbers.operand_batching_dims:
        raise NoRule("it scatters many windows whose size varies")
    lengths = dict(zip(spanned, (updates.array.shape[dim] for dim in numbers.update_window_dims)))
    as_gather = lax.GatherDimensionNumbers(
        numbers.update_window_dims, numbers.inserted_window_dims, numbers.scatter_dims_to_operand_dims
    )
    old = lax.gather(x.array, places, as_gather, [lengths.get(dim, 1) for dim in x.dims], mode=_Mode.CLIP)
    return Padded(jnp.where(site.bounds.is_real(updates.axes, dims), updates.array, old), updates.axes)  # type: ignore[arg-type]
