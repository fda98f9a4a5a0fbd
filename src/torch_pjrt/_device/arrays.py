"""Tensors as JAX arrays and back, without a copy where the layouts agree."""

from typing import Any

import jax
import numpy as np
import torch

from torch_pjrt._execute import executor
from torch_pjrt._execute.state import Queue
from torch_pjrt._execute.values import Failure, Value, value_with
from torch_pjrt._lowering import dtypes
from torch_pjrt._record import recorder
from torch_pjrt._runtime import client
from torch_pjrt._shim import native


def to_array(tensor: torch.Tensor, reason: str) -> jax.Array:
    """Return the tensor's value now. Later writes to the tensor go to another buffer."""
    tensor, dtype = tensor.detach(), dtypes.to_numpy(tensor.dtype)
    sharding = client.sharding_of(tensor.device.index)
    if tensor.numel() == 0:
        return client.put(np.zeros(tensor.shape, dtype), sharding)
    storage_id, nbytes, _ = native.locate(tensor)
    with recorder.lock_of(tensor.device.index):
        if tensor.is_contiguous() and tensor.nbytes == nbytes and not (tensor.is_conj() or tensor.is_neg()):
            value = recorder.value_of(storage_id, tensor.device.index, reason)
            if value.array is not None and (value.type.shape, value.type.dtype) == (tensor.shape, dtype):
                if isinstance(value.array, np.ndarray):
                    value.array = client.put(value.array, value.type.sharding)
                value.is_shared = True
                return value.array
        return to_array(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor), reason)


def from_array(array: jax.Array, index: int) -> torch.Tensor:
    """Return a tensor on xla:`index`, where `array` already is. The array is never donated."""
    tensor = torch.empty(array.shape, dtype=dtypes.to_torch(array.dtype), device=torch.device("xla", index))
    if array.size:
        recorder.assign(native.locate(tensor)[0], index, value_with(array, is_shared=True))
    return tensor


class Promised:
    """A value whose program has been started, for another thread to take. No later program may be given its buffer."""

    def __init__(self, queue: Queue, value: Value) -> None:
        """Hold the device's lock."""
        self._queue, self._value = queue, value
        self.sizes: tuple[int, ...] | None = None  # once it is taken: of the part that counts, if its array is padded
        native.start_reading([value])
        self._may_fail = value.array is None or any(
            each.failure is not None
            or any(flight.program.interface.checks or flight.program.can_fail_unannounced for flight in each.flights)
            for each in queue.state.queues
        )

    @classmethod
    def of(cls, tensor: torch.Tensor, reason: str, is_given_up: bool = False) -> "Promised":
        """Promise a copy of the tensor's value now, or the value itself if its storage is about to let go of it."""
        queue = recorder.current().queue(tensor.device.index)
        with queue.state.lock:
            value = _started(tensor, reason) if is_given_up else None
            found = value and value.type and (value.type.shape or (1,), value.type.dtype)
            if value is None or found != (tensor.shape or (1,), dtypes.to_numpy(tensor.dtype)):
                copy = torch.empty(tensor.shape or (1,), dtype=tensor.dtype, device=tensor.device)
                value = _started(copy.copy_(tensor.detach()), reason)
            assert value is not None
            return cls(queue, value)

    def take(self) -> Any:
        """Return the array, or the Failure that spoiled it."""
        value = self._value
        with self._queue.state.lock:
            if self._may_fail or value.array is None:
                executor.wait_for(Queue(self._queue.state), value)  # as a bystander, who starts no later work
            array, failure, self.sizes = value.array, value.failure, value.type and value.type.sizes
            native.stop_reading([value])
        return failure if isinstance(failure, Failure) and (array is None or not failure.was_raised) else array


def _started(tensor: torch.Tensor, reason: str) -> Value | None:
    me, storage_id = recorder.current(), native.locate(tensor)[0]
    if me.captures or me.tapes[tensor.device.index].find(storage_id) is not None:
        me.cut(reason, tensor.device.index, is_for_collective=True)
    return None if native.writer(storage_id) is not None else native.stored(storage_id)


def dlpack_device(tensor: torch.Tensor) -> Any:
    neighbour: Any = client.put(np.zeros(1, np.uint8), client.sharding_of(tensor.device.index))
    return neighbour.__dlpack_device__()


def export_dlpack(tensor: torch.Tensor, *, copy: bool | None = None, stream: Any = None, **options: Any) -> Any:
    """Return a snapshot: XLA's buffers must not change, and a consumer may write to what it gets."""
    if tensor.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    if copy is False:
        raise BufferError("An xla tensor can only be exported as a copy, but copy=False was given.")
    snapshot: Any = to_array(tensor.clone(memory_format=torch.contiguous_format), "a tensor was exported by DLPack")
    return snapshot.__dlpack__(stream=None if stream == -1 else stream, **options)
