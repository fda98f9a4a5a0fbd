"""A view of a storage: torch's sizes and strides, and what follows from them."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from torch_pjrt._lowering import dtypes

Steps = tuple[tuple[int, int], ...]
# How a view lies in its storage: it has all of it, or is a strided slice of some reshape of it, or neither.
WHOLE, BOXED, SCATTERED = range(3)


@dataclass(frozen=True)
class View:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    storage_nbytes: int
    conj: bool = False
    neg: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor, storage_nbytes: int) -> "View":
        return _shared(
            tuple(tensor.shape), tensor.stride(), tensor.dtype, storage_nbytes, tensor.is_conj(), tensor.is_neg()
        )

    @classmethod
    def fresh(cls, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> "View":
        """Return the view that `torch.empty_strided` gives."""
        return _shared(sizes, strides, dtype, extent(sizes, strides) * dtype.itemsize, False, False)

    @classmethod
    def contiguous(cls, sizes: tuple[int, ...], dtype: torch.dtype) -> "View":
        return cls.fresh(sizes, tuple([math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]), dtype)

    def __str__(self) -> str:
        return f"{dtypes.short_name(self.array_dtype)}[{','.join(map(str, self.sizes))}]"

    @cached_property
    def array_dtype(self) -> np.dtype:
        return dtypes.to_numpy(self.dtype)

    @cached_property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @cached_property
    def extent(self) -> int:
        return extent(self.sizes, self.strides)

    @cached_property
    def has_offset(self) -> bool:
        """Whether the view can lie at more than one place in its storage."""
        return self.numel > 0 and self.extent * self.dtype.itemsize != self.storage_nbytes

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The dimensions, outermost in memory first."""
        return tuple(sorted(range(len(self.sizes)), key=lambda d: -self.strides[d]))

    @cached_property
    def memory_shape(self) -> tuple[int, ...]:
        """The sizes in memory order, with each broadcast dimension counted once."""
        return tuple(self.sizes[d] if self.strides[d] or not self.sizes[d] else 1 for d in self.order)

    @cached_property
    def moving(self) -> tuple[int, ...]:
        """The dimensions that move through memory, outermost first."""
        return tuple([d for d in self.order if self.sizes[d] > 1 and self.strides[d]])

    @cached_property
    def steps(self) -> Steps:
        """The (size, stride) of each of those."""
        return tuple([(self.sizes[d], self.strides[d]) for d in self.moving])

    @cached_property
    def is_whole(self) -> bool:
        """Whether the view reaches every element of its storage, and no element by two paths."""
        return not self.has_offset and self.numel > 0 and dense_tail(self.steps) == len(self.steps)

    @cached_property
    def reach(self) -> int:
        if self.is_whole or self.numel == 0:
            return WHOLE
        dims, steps = self._box
        return BOXED if fits_in_box(dims, [*(size for size, _ in self.steps), 1], steps, 0) else SCATTERED

    @cached_property
    def _box(self) -> tuple[list[int], list[int]]:
        dims, steps, outer = [], [], self.storage_nbytes // self.dtype.itemsize
        for _, stride in (*self.steps, (1, 1)):
            unit = math.gcd(stride, outer)
            dims.append(outer // unit)
            steps.append(stride // unit)
            outer = unit
        return dims, steps

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        """Its sizes; then its box's dimensions and its steps in those, or its storage's length and its strides."""
        if self.reach == SCATTERED:
            return (*self.sizes, self.storage_nbytes // self.dtype.itemsize, *(stride for _, stride in self.steps))
        return self.sizes if self.reach == WHOLE else (*self.sizes, *self._box[0], *self._box[1])

    @cached_property
    def pattern(self) -> Hashable:
        """With its `numbers`, all that decides which elements it has."""
        small = tuple([min(number, 2) for number in self.numbers])
        return small, self.moving if self.numel else (), self.reach, self.has_offset, self.dtype, self.conj, self.neg

    @cached_property
    def layout(self) -> Hashable | None:
        """What it shares with the views that torch treats alike, or None if it is empty or overlaps itself."""
        if not self.numel or len({stride for _, stride in self.steps}) < len(self.steps):
            return None
        return self.pattern, ranks_of(self.strides), dense_tail(self.steps)

    def box(self, numbers: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Return the dimensions, sizes and steps of its slice, from anything that stands for its `numbers`."""
        start, count = len(self.sizes), len(self.moving) + 1
        steps = numbers[start + count :]
        return numbers[start : start + count], (*(numbers[dim] for dim in self.moving), steps[-1]), steps

    def storage_shape(self, numbers: Sequence[Any]) -> Sequence[Any]:
        """Return the shape in which it sees its storage."""
        if self.reach == WHOLE:
            return [numbers[dim] for dim in self.moving]
        return self.box(numbers)[0] if self.reach == BOXED else [numbers[len(self.sizes)]]


_shared = lru_cache(maxsize=4096)(View)  # so that what follows from a view is worked out once


def fits_in_box(dims: Sequence[int], sizes: Sequence[int], steps: Sequence[int], offset: int) -> bool:
    for dim, size, step in zip(dims[::-1], sizes[::-1], steps[::-1], strict=True):
        offset, start = divmod(offset, dim)
        if start + (size - 1) * step >= dim:
            return False
    return True


def extent(sizes: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Return how many elements lie between a view's first and its last, both included."""
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))


def ranks_of(numbers: Sequence[int]) -> tuple[int, ...]:
    """Return which of them are larger than which, and which are 0 or 1."""
    return tuple(map(sorted({0, 1, *numbers}).index, numbers))


def dense_tail(steps: Steps) -> int:
    """Return how many of the innermost dimensions together form one unbroken run."""
    run = 1
    for count, (size, stride) in enumerate(reversed(steps)):
        if stride != run:
            return count
        run *= size
    return len(steps)
