"""The shape, dtype and sharding of the array that holds a storage's contents."""

import math
import weakref
from typing import Any, ClassVar

import numpy as np
from jax.sharding import Sharding

from torch_pjrt._lowering import dtypes
from torch_pjrt._runtime import client


class ArrayType:
    """Types are interned, so that a program's key hashes it by identity. A storage that was never written has None."""

    __slots__ = ("__weakref__", "dtype", "has_held", "nbytes", "on_mesh", "shape", "sharding", "sizes", "whole")
    _known: ClassVar[weakref.WeakValueDictionary[tuple, "ArrayType"]] = weakref.WeakValueDictionary()

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, sharding: Sharding | None) -> None:
        self.shape, self.dtype, self.sharding = shape, dtype, sharding
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.sizes: tuple[int, ...] | None = None  # if the array is padded, the shape of the part that counts
        self.whole: ArrayType | None = None  # and then its type if all of it did
        self.has_held = False  # whether it has been the whole of a padded type, as a bucket's arrays are
        self.on_mesh = sharding is not None and type(sharding) is not type(client.sharding_of(0))

    @classmethod
    def of(cls, array: Any, sharding: Sharding | None = None) -> "ArrayType":
        fields = (array.shape, array.dtype, sharding or array.sharding)
        return cls._known.get(fields) or cls._known.setdefault(fields, cls(*fields))

    def holding(self, sizes: tuple[int, ...] | None) -> "ArrayType":
        """Return the type of such an array, of which only the leading part with these sizes counts."""
        whole = self.whole or self
        if sizes is None or sizes == self.shape:
            return whole
        if (known := self._known.get((whole, sizes))) is not None:
            return known
        padded = ArrayType(self.shape, self.dtype, self.sharding)
        padded.sizes, padded.whole, whole.has_held = sizes, whole, True
        return self._known.setdefault((whole, sizes), padded)

    def __str__(self) -> str:
        if self.sharding is None:
            return "a failed result"
        spec = getattr(self.sharding, "spec", None)
        layout = "" if spec is None else f" sharded as {tuple(spec)}"
        shapes = [f"[{','.join(map(str, shape))}]" for shape in (self.sizes, self.shape) if shape is not None]
        return f"{dtypes.short_name(self.dtype)}{' padded to '.join(shapes)}{layout}"


POISONED = ArrayType((), np.dtype(np.uint8), None)  # the result of work that failed
InputTypes = tuple[ArrayType | None, ...]
