"""Padded arrays. The padding may hold anything, so whatever looks across an axis fills it first.

An axis that was merged from several, such as batch * length, keeps its padding where it was and remembers
its factors. Splitting it again is then free.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.sizes import varies
from torch_pjrt._shapes.rules import expressions
from torch_pjrt._shapes.rules.expressions import Range

INDEX = np.dtype(np.int32)


class NoRule(Exception):
    """This cannot be computed on padded arrays."""


class Factor(NamedTuple):
    size: Any  # an int, or a symbolic size
    bound: int

    @property
    def is_full(self) -> bool:
        return not varies(self.size) and self.size == self.bound


Axis = tuple[Factor, ...]  # outermost first. With one factor or none it is compact: its padding is all at the end.


def axis_of(factors: Iterable[Factor]) -> Axis:
    merged: list[Factor] = []
    for factor in factors:
        if factor.is_full and merged:
            merged[-1] = Factor(merged[-1].size * factor.size, merged[-1].bound * factor.bound)
        elif factor.bound != 1 or not factor.is_full:
            merged.append(factor)
    return tuple(merged)


def full_axis(size: int) -> Axis:
    return axis_of([Factor(size, size)])


def size_of(axis: Axis) -> Any:
    return axis[0].size if len(axis) == 1 else math.prod(factor.size for factor in axis)


def bound_of(axis: Axis) -> int:
    return math.prod(factor.bound for factor in axis)


def is_full(axis: Axis) -> bool:
    return all(factor.is_full for factor in axis)


@dataclass(frozen=True)
class Padded:
    array: Any
    axes: tuple[Axis, ...]

    @classmethod
    def plain(cls, array: Any) -> "Padded":
        return cls(array, tuple(map(full_axis, np.shape(array))))

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(size_of, self.axes))

    @property
    def dims(self) -> range:
        return range(len(self.axes))

    @property
    def dtype(self) -> Any:
        return self.array.dtype if hasattr(self.array, "dtype") else np.result_type(self.array)

    def with_axis(self, array: Any, dim: int, axis: Axis) -> "Padded":
        return Padded(array, (*self.axes[:dim], axis, *self.axes[dim + 1 :]))


def unused(dtype: np.dtype) -> np.ndarray:
    """Return what new padding holds. Any value would do."""
    return np.zeros((), dtype)


def resized(array: Array, dim: int, length: int) -> Array:
    """Cut short, or with more padding."""
    if length <= array.shape[dim]:
        return array if length == array.shape[dim] else lax.slice_in_dim(array, 0, length, axis=dim)
    widths = [(0, (length - size) * (d == dim), 0) for d, size in enumerate(array.shape)]
    return lax.pad(array, unused(array.dtype), widths)


class Bounds:
    """What is known of the variables while one op is traced, and all that needs their values."""

    def __init__(self, ranges: Mapping[str, Range], scalars: Mapping[str, Array]) -> None:
        self._ranges, self._scalars = ranges, scalars
        self._layouts: dict[Any, Axis] = {}

    def range(self, size: Any) -> Range:
        return expressions.as_range(size, self._ranges)

    def upper(self, size: Any) -> int:
        return self.range(size).high

    def value(self, size: Any) -> Any:
        """Return the size as a number that the program can compute with."""
        if not varies(size):
            return size
        is_wide = max(map(abs, vars(self.range(size)).values())) > np.iinfo(INDEX).max
        scalars = (
            {name: scalar.astype(np.int64) for name, scalar in self._scalars.items()} if is_wide else self._scalars
        )
        return expressions.as_array(size, scalars)

    def prefer(self, axes: Sequence[Axis]) -> None:
        """Have new arrays laid out as one with these axes is, so that the two can meet without a gather."""
        for count in range(1, len(axes) + 1):
            for start in range(len(axes) - count + 1):
                axis = axis_of(itertools.chain(*axes[start : start + count]))
                self._layouts.setdefault(size_of(axis), axis)

    def prefer_like(self, size: Any, other: Any) -> None:
        """Pad a size as another is padded that has the same value."""
        if varies(size) and varies(other):
            self._layouts.setdefault(size, (Factor(size, bound_of(self.axis(other))),))

    def axis(self, size: Any) -> Axis:
        """Return the axis for a new array."""
        if not varies(size):
            return full_axis(size)
        return self._layouts.get(size) or (Factor(size, max(1, self.upper(size))),)

    def compact_axis(self, size: Any) -> Axis:
        return axis_of([Factor(size, bound_of(self.axis(size)))])

    def positions(self, axis: Axis) -> Array:
        """Return the true index of each place. In the padding it means nothing."""
        bounds = [factor.bound for factor in axis] or [1]
        if math.prod(bounds) > np.iinfo(INDEX).max:
            raise NoRule("an axis is too long")
        places = lax.broadcasted_iota(INDEX, bounds, 0)
        for dim, factor in enumerate(axis[1:], 1):
            places = places * self.value(factor.size) + lax.broadcasted_iota(INDEX, bounds, dim)
        return lax.reshape(places, [math.prod(bounds)])

    def is_real(self, axes: Sequence[Axis], dims: Iterable[int]) -> Array | None:
        """Which places are outside the padding of these dimensions. None if all are."""
        shape, masks = list(map(bound_of, axes)), []
        for dim in dims:
            bounds = [factor.bound for factor in axes[dim]]
            for place, factor in enumerate(axes[dim]):
                if not factor.is_full:
                    mask = lax.broadcasted_iota(INDEX, bounds, place) < self.value(factor.size)
                    masks.append(lax.broadcast_in_dim(lax.reshape(mask, [shape[dim]]), shape, [dim]))
        return functools.reduce(lax.bitwise_and, masks) if masks else None

    def filled(self, x: Padded, dims: Iterable[int], fill: Any) -> Padded:
        mask = self.is_real(x.axes, dims)
        if mask is None:
            return x
        return Padded(lax.select(mask, x.array, lax.full(mask.shape, fill, x.dtype)), x.axes)

    def laid_out(self, x: Padded, dim: int, axis: Axis) -> Padded:
        """Return the same elements along `axis`, whose size has the same value."""
        old = x.axes[dim]
        if len(old) <= 1 and len(axis) <= 1:
            return x.with_axis(resized(x.array, dim, bound_of(axis)), dim, axis)
        return x.with_axis(x.array, dim, axis) if old == axis else self.taken(x, dim, self.positions(axis), axis)

    def taken(self, x: Padded, dim: int, positions: Array, axis: Axis) -> Padded:
        """Return the elements at these true indices, as an array along `axis`."""
        places: Any = 0
        stride = 1
        for factor in reversed(x.axes[dim][1:]):
            size = jnp.asarray(self.value(factor.size), positions.dtype)
            places, positions = places + lax.rem(positions, size) * stride, lax.div(positions, size)
            stride *= factor.bound
        return x.with_axis(jnp.take(x.array, places + positions * stride, dim, mode="clip"), dim, axis)

    def like(self, x: Padded, axes: Sequence[Axis]) -> Padded:
        for dim, axis in enumerate(axes):
            x = self.laid_out(x, dim, axis)
        return x

    def compact(self, x: Padded, dims: Iterable[int]) -> Padded:
        for dim in dims:
            if len(x.axes[dim]) > 1:
                x = self.laid_out(x, dim, (Factor(size_of(x.axes[dim]), bound_of(x.axes[dim])),))
        return x

    def matched(self, a: Padded, a_dims: Iterable[int], b: Padded, b_dims: Iterable[int]) -> tuple[Padded, Padded]:
        for a_dim, b_dim in zip(a_dims, b_dims, strict=True):
            axis = _common([a.axes[a_dim], b.axes[b_dim]])
            a, b = self.laid_out(a, a_dim, axis), self.laid_out(b, b_dim, axis)
        return a, b

    def aligned(self, operands: Sequence[Padded], dims: Iterable[int] | None = None) -> list[Padded]:
        """Return the arrays with equal axes, apart from those of size 1 and from scalars."""
        operands = list(operands)
        for dim in range(max(len(x.axes) for x in operands)) if dims is None else dims:
            places = [place for place, x in enumerate(operands) if x.axes and x.axes[dim]]
            axis = _common([operands[place].axes[dim] for place in places])
            for place in places:
                operands[place] = self.laid_out(operands[place], dim, axis)
        return operands


def _common(axes: Sequence[Axis]) -> Axis:
    return min(axes, key=lambda axis: (-len(axis), bound_of(axis)), default=())
