"""Copies to the device, from it, and between devices."""

from typing import Any

import numpy as np
import torch

from torch_pjrt._device.handlers import handles
from torch_pjrt._execute import downloads, host
from torch_pjrt._execute.state import state_of
from torch_pjrt._execute.values import on_host, value_with
from torch_pjrt._ir.views import View
from torch_pjrt._lowering.context import Unsupported
from torch_pjrt._record import recorder
from torch_pjrt._runtime import client, memory
from torch_pjrt._shim import native

# Smaller uploads wait on the host and go with the first program that uses them, which is quicker.
_LARGEST_WAITING = 1 << 16
_LARGEST_WAITING_FOR_PADDING = 1 << 28  # if such arrays have been padded, as the host does that


@handles("copy_")
def copy(target: torch.Tensor, source: Any, non_blocking: bool) -> Any:
    if not isinstance(source, torch.Tensor):
        return NotImplemented
    if source.device == target.device:
        if source.shape != target.shape:  # the dry run of a large call stops short of this error
            shapes = [torch.empty((), device="cpu").expand(tensor.shape) for tensor in (target, source)]
            torch.broadcast_tensors(*shapes)[1].expand(target.shape)
        return NotImplemented
    if target.is_meta:
        return target
    if non_blocking and target.is_cpu and _starts_download(target, source):
        return target
    if not target.is_xla:
        client.platform().copy_on_host(target, host_view(source, "a tensor was copied to the host"))
        return target
    if source.is_xla:
        return target.copy_(_moved(source, target.device))
    me = recorder.current()
    if source.is_cpu and any(downloads.are_due_in(queue, source) for queue in me.queues.values()):
        me.finish_downloads("a copy to the host is copied back")
    if source.is_cpu and source.ndim == 0 and (target.ndim or View.of(target, native.locate(target)[1]).has_offset):
        return NotImplemented  # a number, in effect
    if source.numel() == target.numel() and can_replace(target):
        upload(target, source)
        return target
    staged = torch.empty(source.shape, dtype=source.dtype, device=target.device)
    if source.numel():
        upload(staged, source)
    return target.copy_(staged)


def _starts_download(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Return whether the copy is left for later. As on CUDA, only one into pinned memory is."""
    me, device = recorder.current(), source.device.index
    if me.captures or not source.numel() or source.shape != target.shape or not target.is_pinned():
        return False
    if downloads.are_too_many(queue := me.queue(device)):
        return False
    snapshot, tape = source.clone(), me.tapes[device]
    if recorder.uses_mesh(tape):  # every process would have to read it at the same point
        return False
    with queue.state.lock:
        downloads.add(queue, tape.start + len(tape), snapshot, target)
    return True


def can_replace(tensor: torch.Tensor) -> bool:
    """Return whether new values for `tensor` can simply take the place of its storage's."""
    storage_id, nbytes, _ = native.locate(tensor)
    view = View.of(tensor, nbytes)
    if not view.is_whole or view.extent != view.numel or view.conj or view.neg:
        return False
    device, me = tensor.device.index, recorder.current()
    tapes = [each[device] for each in (me.tapes, *me.captures) if device in each] if me.captures else []
    if any(tape.find(storage_id) is not None for tape in tapes):
        return False
    if (writer := native.writer(storage_id)) is not None and recorder.uses_mesh(writer):
        return False  # it may have been given a sharding
    held = getattr(native.stored(storage_id), "type", None)
    return held is None or (not me.captures and held.sharding == client.sharding_of(device))


def upload(target: torch.Tensor, source: torch.Tensor) -> None:
    """Give a target for which `can_replace` holds the values of a tensor from another kind of device."""
    storage_id, nbytes, _ = native.locate(target)
    view = View.of(target, nbytes)
    staging = torch.empty(nbytes, dtype=torch.uint8, device="cpu")  # a copy: the array may alias it for good
    client.platform().copy_on_host(staging.view(target.dtype).as_strided(target.shape, target.stride()), source)
    try:
        array: Any = staging.numpy().view(view.array_dtype).reshape(view.memory_shape)
    except Unsupported:  # a dtype that XLA lacks can still be stored
        array = staging.numpy()
    sharding = client.sharding_of(target.device.index)
    is_weight = source.requires_grad or target.requires_grad
    may_be_padded = not is_weight and (array.dtype, array.ndim) in state_of(target.device.index).padded_kinds
    largest_waiting = _LARGEST_WAITING_FOR_PADDING if may_be_padded else _LARGEST_WAITING
    if nbytes > largest_waiting and array.dtype != np.uint8:  # bytes wait to be given their real type
        array = client.put(array, sharding)
    client.count_upload(nbytes)
    recorder.assign(storage_id, target.device.index, value_with(array, sharding))
    native.note_contents(storage_id, staging.view(target.dtype), not is_weight)  # a weight's copy would be wasted


def upload_zeros(target: torch.Tensor) -> None:
    """They wait on the host, where they take no memory, so that they can still be given a sharding."""
    storage_id, nbytes, _ = native.locate(target)
    view = View.of(target, nbytes)
    zeros = np.zeros(view.memory_shape, view.array_dtype)
    client.count_upload(nbytes)
    recorder.assign(storage_id, target.device.index, value_with(zeros, client.sharding_of(target.device.index)))


def allocate(target: torch.Tensor) -> None:
    """Give a whole tensor an array with arbitrary contents. On the CPU platform, unused pages take no memory."""
    storage_id, nbytes, _ = native.locate(target)
    view, device = View.of(target, nbytes), target.device.index
    recorder.assign(storage_id, device, value_with(memory.allocator_of(view.memory_shape, view.array_dtype, device)()))


def host_view(tensor: torch.Tensor, reason: str) -> torch.Tensor:
    """Return a CPU tensor with the same values and strides. It may be the device's own memory: do not write to it."""
    if tensor.numel() == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    storage_id, nbytes, offset = native.locate(tensor)
    if is_small_part(tensor, nbytes):
        return host_view(tensor.clone(), reason)
    array = storage_on_host(storage_id, nbytes, tensor.get_device(), reason)
    client.count_download(tensor.nbytes)
    return host.tensor_over(host.bytes_of(array).untyped_storage(), View.of(tensor, nbytes), offset)


def is_small_part(tensor: torch.Tensor, storage_nbytes: int) -> bool:
    """Return whether it is better copied out on the device than read with all of its storage."""
    return storage_nbytes > max(1 << 20, 4 * tensor.nbytes) and not client.platform().is_host


def storage_on_host(storage_id: int, nbytes: int, device: int, reason: str) -> np.ndarray:
    """Return a storage's contents, in any shape and dtype. It may be the device's own memory."""
    recorder.current().finish_downloads(reason)
    recorder.raise_due(reason, but_for=device)
    with recorder.lock_of(device):
        value = recorder.padded_value_of(storage_id, device, reason)
        return np.zeros(nbytes, np.uint8) if value.array is None else on_host(value)


def _moved(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    moved = torch.empty(source.shape, dtype=source.dtype, device=device)
    if source.numel():
        copied = source.clone(memory_format=torch.contiguous_format)
        with recorder.lock_of(source.device.index):
            value = recorder.value_of(native.locate(copied)[0], source.device.index, "a tensor moved between devices")
            array = client.put(value.array, client.sharding_of(device.index))
        # On the CPU platform the two arrays can share memory.
        recorder.assign(native.locate(moved)[0], device.index, value_with(array, is_shared=True))
        native.share_contents(native.locate(copied)[0], native.locate(moved)[0])
    return moved
