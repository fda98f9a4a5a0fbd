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
from torch_pjrt._lowering import dtypes
from torch_pjrt._record import recorder
from torch_pjrt._runtime import client
from torch_pjrt._shim import native


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape of the tensor's array in a transfer, which needs an axis for the ranks to lie along."""
    return tuple(tensor.shape) or (1,)


def can_replace(tensor: Tensor) -> bool:
    return tensor.is_xla and tensor.is_contiguous() and transfer.can_replace(tensor)


class Source:
    """A tensor's values at the time of the call. With `is_replaced`, the tensor is about to be given new ones."""

    def __init__(self, tensor: Tensor, reason: str, is_replaced: bool = False) -> None:
        self.shape, self.dtype = shape_of(tensor), dtypes.to_numpy(tensor.dtype)
        self._held: arrays.Promised | np.ndarray | None
        if tensor.is_xla and tensor.numel():
            self._held = arrays.Promised(tensor, reason, is_replaced and can_replace(tensor))
        else:
            on_host = tensor.detach().to("cpu", copy=True) if tensor.numel() else None
            self._held = np.empty(self.shape, self.dtype) if on_host is None else shards.to_numpy(on_host)

    def take(self) -> np.ndarray | jax.Array | Failure:
        """Return the values. Call this once, on any thread."""
        held, self._held = self._held, None
        array: Any = held.take() if isinstance(held, arrays.Promised) else held
        if isinstance(array, Failure) or array.shape == self.shape:
            return array
        with jax.enable_x64(True):
            return array[tuple(map(slice, self.shape))] if array.ndim else array[None]  # it may be padded


class Targets:
    """Those on the device get values that are yet to arrive, so ops on them can be recorded at once."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._filled: Future[None] = Future()
        self._places: list[Value | Tensor] = []
        for tensor in tensors:
            if tensor.numel():
                self._places.append(self._expect(tensor) if tensor.is_xla else tensor.detach())

    def _expect(self, tensor: Tensor) -> Value:
        value, spec = Value(), jax.ShapeDtypeStruct(shape_of(tensor), sharding.view_of(tensor).array_dtype)
        value.type = ArrayType.of(spec, client.sharding_of(tensor.device.index))
        arrivals.expected[value] = self._filled
        with recorder.lock_of(tensor.device.index):
            native.store(native.locate(tensor)[0], value)
        return value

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
