"""What storages hold. A storage is a mutable cell; the value in it never changes."""

import weakref
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
from jax.sharding import Sharding

from torch_pjrt._lowering import dtypes
from torch_pjrt._runtime import client


class Kind:
    """The shape, dtype and sharding of an array. Interned, so that program keys hash it by identity."""

    __slots__ = ("__weakref__", "dtype", "on_mesh", "shape", "sharding")
    any_on_mesh: ClassVar[bool] = False  # until then, no job is searched for meshes
    _known: ClassVar[weakref.WeakValueDictionary[tuple, "Kind"]] = weakref.WeakValueDictionary()

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, sharding: Sharding | None) -> None:
        self.shape, self.dtype, self.sharding = shape, dtype, sharding
        self.on_mesh = sharding is not None and type(sharding) is not type(client.sharding_of(0))
        Kind.any_on_mesh |= self.on_mesh

    @classmethod
    def of(cls, array: Any, sharding: Sharding | None = None) -> "Kind":
        fields = (array.shape, array.dtype, sharding or array.sharding)
        return cls._known.get(fields) or cls._known.setdefault(fields, cls(*fields))

    def __str__(self) -> str:
        if self.sharding is None:
            return "nothing"
        spec = getattr(self.sharding, "spec", None)
        layout = "" if spec is None else f" sharded as {tuple(spec)}"
        return f"{dtypes.short_name(self.dtype)}[{','.join(map(str, self.shape))}]{layout}"


BLANK = Kind((), np.dtype(np.uint8), None)  # never written, as from torch.empty
POISONED = Kind((), np.dtype(np.uint8), None)  # the result of work that failed


@dataclass(frozen=True, eq=False)
class Failure:
    """An error that is kept, to be raised wherever its victims are read."""

    error_type: type[Exception]
    message: str
    cause: BaseException | None = None

    def exception(self) -> Exception:
        error = self.error_type(self.message)
        error.__cause__ = self.cause
        return error


class Value:
    """One storage's contents. The result of a job is blank until that job has been launched.

    `array` is a NumPy array while an upload waits on the host for its first use. `pinned` says
    that JAX code can also see the array, so that it must never be donated.
    """

    __slots__ = ("array", "failure", "kind", "pinned")

    def __init__(self, array: jax.Array | np.ndarray | None = None, kind: Kind = BLANK, pinned: bool = False) -> None:
        self.array: Any = array
        self.kind = kind
        self.pinned = pinned
        self.failure: Failure | None = None

    def poison(self, failure: Failure) -> None:
        self.array, self.kind, self.failure = None, POISONED, failure


# By the storage's serial number, as of the last cut.
contents: dict[int, Value] = {}
