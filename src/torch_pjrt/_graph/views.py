"""A view of a storage: torch's sizes and strides, and what follows from them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from torch_pjrt._lowering import dtypes

Steps = tuple[tuple[int, int], ...]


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
        return cls(
            tuple(tensor.shape), tensor.stride(), tensor.dtype, storage_nbytes, tensor.is_conj(), tensor.is_neg()
        )

    @classmethod
    def fresh(cls, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> "View":
        """The view that `torch.empty_strided` gives."""
        return cls(sizes, strides, dtype, extent(sizes, strides) * dtype.itemsize)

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
    def steps(self) -> Steps:
        """The (size, stride) of each dimension that moves through memory, outermost first."""
        return tuple((self.sizes[d], self.strides[d]) for d in self.order if self.sizes[d] > 1 and self.strides[d])

    @cached_property
    def is_whole(self) -> bool:
        """Whether the view reaches every element of its storage, and no element by two paths."""
        return not self.has_offset and self.numel > 0 and dense_tail(self.steps) == len(self.steps)


def extent(sizes: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements lie between a view's first and its last, both included."""
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))


def dense_tail(steps: Steps) -> int:
    """How many of the innermost dimensions together form one unbroken run."""
    run = 1
    for count, (size, stride) in enumerate(reversed(steps)):
        if stride != run:
            return count
        run *= size
    return len(steps)
