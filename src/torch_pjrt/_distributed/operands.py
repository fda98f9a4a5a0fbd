"""The tensors that a transfer between ranks reads and writes. The caller takes them, and another thread moves data."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from torch_pjrt._device import arrays, sharding
from torch_pjrt._device.ops import transfer
from torch_pjrt._distributed import shards
from torch_pjrt._execute import arrivals
from torch_pjrt._execute.values import Failure, Value, poison
from torch_pjrt._ir.array_types import ArrayType
from torch_pjrt._ir.views import View
from torch_pjrt._programs import strided
from torch_pjrt._record import recorder
from torch_pjrt._runtime import client
from torch_pjrt._shim import native


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape of the tensor's array in a transfer, which needs an axis for the ranks to lie along."""
    return tuple(tensor.shape) or (1,)


def can_replace(tensor: Tensor) -> bool:
    return tensor.is_xla and tensor.is_contiguous() and transfer.can_replace(tensor)


class Source:
    """Values as they were at the time of a call."""

    def __init__(self, held: arrays.Promised | np.ndarray, view: View) -> None:
        self._held: arrays.Promised | np.ndarray | None = held
        self._view = view
        self.dtype = view.array_dtype

    @classmethod
    def of(cls, tensor: Tensor, reason: str, is_replaced: bool = False) -> "Source":
        """With `is_replaced`, the tensor is about to be given new values."""
        view = View.contiguous(shape_of(tensor), tensor.dtype)
        if not tensor.numel():
            return cls(np.empty(view.sizes, view.array_dtype), view)
        if tensor.is_xla:
            return cls(arrays.Promised.of(tensor, reason, is_replaced and can_replace(tensor)), view)
        return cls(shards.to_numpy(tensor.detach().to("cpu", copy=True)), view)

    def take(self) -> np.ndarray | jax.Array | Failure:
        """Return the values in their order, in any shape. Call this once, on any thread."""
        held, self._held = self._held, None
        array: Any = held.take() if isinstance(held, arrays.Promised) else held
        sizes = held.sizes if isinstance(held, arrays.Promised) else None
        is_plain = sizes is None and getattr(array, "dtype", None) == self.dtype and array.size == self._view.numel
        if is_plain or isinstance(array, Failure):
            return array
        with client.numerics():
            return strided.read(self._view, array if sizes is None else array[tuple(map(slice, sizes))])


def expecting(tensor: Tensor) -> Value | Tensor:
    """Return the place for a transfer's result. A storage on the device gets a value that is yet to be filled."""
    if not tensor.is_xla:
        return tensor.detach()
    value = typed(Value(), sharding.view_of(tensor), tensor.device.index)
    with recorder.lock_of(tensor.device.index):
        native.store(native.locate(tensor)[0], value)
    return value


def typed(value: Value, view: View, device: int) -> Value:
    value.type = ArrayType.of(jax.ShapeDtypeStruct(view.sizes or (1,), view.array_dtype), client.sharding_of(device))
    return value


class Targets:
    """Where a transfer's results go. Values are yet to arrive, so ops on them can be recorded at once."""

    def __init__(self, places: Sequence[Value | Tensor]) -> None:
        self._filled: Future[None] = Future()
        self._places = list(places)
        arrivals.expected.update((place, self._filled) for place in places if not isinstance(place, Tensor))

    def fill(self, results: Sequence[Any]) -> None:
        """Fill the targets, given an array for each tensor that is not empty."""
        for place, array in zip(self._places, results, strict=True):
            if isinstance(place, Tensor):
                with torch.inference_mode():
                    place.data.copy_(shards.from_numpy(client.to_host(array)).view(place.shape))
            else:
                where = place.type.sharding
                place.array = array if getattr(array, "sharding", None) == where else client.put(array, where)
        self._release()

    def fail(self, failure: Failure) -> None:
        for place in self._places:
            if not isinstance(place, Tensor):
                poison(place, failure)
        self._release()

    def _release(self) -> None:
        places, self._places = self._places, []
        for place in places:
            if not isinstance(place, Tensor):
                del arrivals.expected[place]
        if not self._filled.done():
            self._filled.set_result(None)
