"""What storages hold. A storage is a mutable cell; the value in it never changes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torch_pjrt._ir.array_types import POISONED, ArrayType
from torch_pjrt._runtime import client
from torch_pjrt._shapes.shardings import carried_over
from torch_pjrt._shim import native

Value = native.Value


@dataclass(eq=False)
class Failure:
    """An error that is kept, to be raised wherever a value that depends on it is read."""

    error_type: type[Exception]
    message: str
    cause: BaseException | None = None
    was_raised: bool = False

    def exception(self, note: str = "") -> Exception:
        self.was_raised = True
        error = self.error_type(self.message + note)
        error.__cause__ = self.cause
        return error


def value_with(array: Any, sharding: Any = None, is_shared: bool = False) -> Value:
    value = Value()
    value.array, value.type, value.is_shared = array, ArrayType.of(array, sharding), is_shared
    return value


def blank(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return zeros, aligned as torch does it, so that the CPU platform can use them where they are."""
    zeros = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device="cpu").numpy()
    zeros.fill(0)  # torch would wake OpenMP's threads, which then spin
    return zeros.view(dtype).reshape(shape)


def on_host(value: Value) -> np.ndarray:
    """Return its array, without any padding."""
    array, sizes = client.to_host(value.array), value.type.sizes
    return array if sizes is None else array[tuple(map(slice, sizes))]


def without_padding(value: Value) -> Value:
    """Return the value, trimmed on the host. On the device, each size would compile."""
    if value.array is None or value.type.sizes is None:
        return value
    sizes, trimmed = value.type.sizes, on_host(value).copy()
    client.count_download(value.array.nbytes)
    client.count_upload(trimmed.nbytes)
    return value_with(client.put(trimmed, carried_over(value.type.sharding, sizes, sizes, sizes)))


def poison(value: Value, failure: Failure) -> Value:
    value.array, value.type, value.failure = None, POISONED, failure
    return value
