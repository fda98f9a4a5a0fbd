"""Reads and writes a view of a padded storage. `strided.py` does the same for exact ones."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._ir.views import BOXED, WHOLE, View
from torch_pjrt._programs import strided
from torch_pjrt._shapes.rules import movement
from torch_pjrt._shapes.rules.arrays import INDEX, Bounds, Factor, NoRule, Padded, axis_of, bound_of, full_axis


class SizedView(NamedTuple):
    """A view like `example`, with symbolic sizes for its `numbers`."""

    example: View
    numbers: tuple[Any, ...]
    offset: int | Array

    @property
    def sizes(self) -> tuple[Any, ...]:
        return self.numbers[: len(self.example.sizes)]

    @property
    def moving_sizes(self) -> list[Any]:
        return [self.numbers[dim] for dim in self.example.moving]


def read(bounds: Bounds, view: SizedView, storage: Padded | None) -> Padded:
    example = view.example
    if storage is None or example.numel == 0:
        return movement.broadcast(bounds, Padded.plain(np.zeros((), example.array_dtype)), view.sizes, ())
    x = movement.reshape(bounds, as_dtype(storage, example.array_dtype), example.storage_shape(view.numbers))
    if example.reach == BOXED:
        for dim, (start, size, step) in enumerate(_window(bounds, view)):
            x = movement.narrow(bounds, x, dim, start, size, step)
    elif example.reach != WHOLE:
        places = _places(bounds, view)
        x = Padded(bounds.taken(x, 0, places.array.ravel(), ()).array.reshape(places.array.shape), places.axes)
    x = movement.transpose(movement.reshape(bounds, x, view.moving_sizes), np.argsort(example.moving).tolist())
    x = movement.broadcast(bounds, x, view.sizes, sorted(example.moving))
    return Padded(strided.flip_signs(example, x.array), x.axes)


def write(bounds: Bounds, view: SizedView, storage: Padded, value: Padded) -> Padded:
    """Return the storage's new contents, in its layout."""
    example = view.example
    if example.numel == 0:
        return storage
    for dim in value.dims:
        value = value if dim in example.moving else movement.narrow(bounds, value, dim, 0, 1)
    order = [*example.moving, *(dim for dim in value.dims if dim not in example.moving)]
    value = movement.transpose(Padded(strided.flip_signs(example, value.array), value.axes), order)
    old = as_dtype(storage, example.array_dtype)
    if example.reach != WHOLE:
        x = movement.reshape(bounds, old, example.storage_shape(view.numbers))
        value = (_write_box if example.reach == BOXED else _scatter)(bounds, view, x, value)
    written = bounds.like(movement.reshape(bounds, value, old.shape), old.axes)
    return Padded(strided.reinterpret(written.array, storage.dtype).reshape(storage.array.shape), storage.axes)


def as_dtype(storage: Padded, dtype: np.dtype) -> Padded:
    """Return the same bytes. The last axis takes up the difference."""
    if storage.dtype == dtype:
        return storage
    *outer, last = storage.axes or [()]
    *factors, inner = last or [Factor(1, 1)]
    (size, rest), (bound, odd) = (divmod(each * storage.dtype.itemsize, dtype.itemsize) for each in inner)
    if rest != 0 or odd:
        raise NoRule("a storage is viewed as a wider dtype")
    axes = (*outer, axis_of([*factors, Factor(size, bound)]))
    return Padded(strided.reinterpret(storage.array, dtype).reshape(list(map(bound_of, axes))), axes)


def _window(bounds: Bounds, view: SizedView) -> list[tuple[Any, Any, Any]]:
    """Return the start, size and step of the view in each dimension of its box."""
    dims, sizes, steps = view.example.box(view.numbers)
    window = []
    for place, (dim, size, step) in enumerate(zip(dims, sizes, steps)):
        unit = math.prod(dims[place + 1 :])
        start: Any
        if size == dim or (isinstance(view.offset, int) and view.offset < bounds.range(unit).low):
            start = 0
        elif isinstance(view.offset, int) and (place == 0 or view.offset < bounds.range(unit * dim).low):
            start = view.offset // bounds.value(unit)
        else:
            start = view.offset // bounds.value(unit) % bounds.value(dim)
        window.append((start, size, step))
    return window


def _write_box(bounds: Bounds, view: SizedView, x: Padded, value: Padded) -> Padded:
    starts, sizes, steps = zip(*_window(bounds, view))
    value = movement.reshape(bounds, value, sizes)
    if all(step == 1 for step in steps):
        return movement.placed(bounds, x, value, starts)
    is_chosen = jnp.ones((), bool)
    for dim, (start, size, step) in enumerate(zip(starts, sizes, steps)):
        source, rest = divmod(bounds.positions(x.axes[dim]) - jnp.asarray(start, INDEX), bounds.value(step))
        inside = (source >= 0) & (source < bounds.value(size)) & (rest == 0)
        is_chosen &= lax.broadcast_in_dim(inside, x.array.shape, [dim])
        value = bounds.taken(value, dim, source, x.axes[dim])
    return Padded(lax.select(is_chosen, value.array, x.array), x.axes)


def _places(bounds: Bounds, view: SizedView) -> Padded:
    """Return where each element of the view is among those of the storage."""
    axes = tuple(map(bounds.axis, view.moving_sizes))
    places = lax.full(list(map(bound_of, axes)), view.offset, INDEX)
    for dim, (axis, stride) in enumerate(zip(axes, view.numbers[len(view.sizes) + 1 :], strict=True)):
        places += lax.broadcast_in_dim(bounds.positions(axis) * bounds.value(stride), places.shape, [dim])
    return Padded(places, axes)


def _scatter(bounds: Bounds, view: SizedView, x: Padded, value: Padded) -> Padded:
    x, places = bounds.compact(x, [0]), _places(bounds, view)
    value = bounds.like(movement.reshape(bounds, value, view.moving_sizes), places.axes)
    places = bounds.filled(places, places.dims, bound_of(x.axes[0] or full_axis(1)))
    return Padded(x.array.at[places.array].set(value.array, mode="drop"), x.axes)
