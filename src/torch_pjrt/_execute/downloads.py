"""Copies to the host that do not wait. Each is made once the work before it is settled. Hold the device's lock."""

from typing import Any

import numpy as np
import torch

from torch_pjrt._execute import host
from torch_pjrt._execute.state import Download, Queue
from torch_pjrt._execute.values import Value, on_host
from torch_pjrt._ir.array_types import POISONED
from torch_pjrt._ir.views import View
from torch_pjrt._runtime import client
from torch_pjrt._shim import native

MOST_PENDING, MOST_PENDING_BYTES = 256, 128 << 20


def add(queue: Queue, position: int, snapshot: torch.Tensor, target: torch.Tensor) -> None:
    """`snapshot` has a storage of its own, and the last of this many recorded nodes has made it."""
    storage = target.untyped_storage()
    place = View.of(target, storage.nbytes()), int(target.storage_offset())
    queue.downloads.append(Download(position, snapshot, storage, *place))


def are_too_many(queue: Queue) -> bool:
    pending = queue.downloads
    return len(pending) >= MOST_PENDING or sum(each.snapshot.nbytes for each in pending) > MOST_PENDING_BYTES


def are_due_in(queue: Queue, tensor: torch.Tensor) -> bool:
    """Return whether a copy into this host tensor's storage is pending."""
    return any(each.storage is tensor.untyped_storage() for each in queue.downloads)


def start(queue: Queue) -> None:
    """Have the arrays of launched programs sent as soon as they are ready."""
    for each in queue.downloads:
        array: Any = getattr(native.stored(native.locate(each.snapshot)[0]), "array", None)
        if hasattr(array, "copy_to_host_async"):
            array.copy_to_host_async()


def deliver(queue: Queue) -> None:
    """Fill the targets of those whose programs have been settled."""
    while queue.downloads and not queue.jobs:
        position, snapshot, storage, view, offset = queue.downloads[0]
        storage_id, nbytes, _ = native.locate(snapshot)
        if native.writer(storage_id) is not None or (queue.flights and queue.flights[0].job.cut.start < position):
            return
        queue.downloads.popleft()
        value = native.stored(storage_id) or Value()
        if value.type is POISONED:
            value.failure.was_raised &= value.failure is queue.failure  # a target that stays blank must be noticed
            queue.fail(value.failure, position)
            continue
        client.count_download(nbytes)
        arrived = host.bytes_of(np.zeros(nbytes, np.uint8) if value.array is None else on_host(value))
        source = host.tensor_over(arrived.untyped_storage(), View.of(snapshot, nbytes), 0)
        client.platform().copy_on_host(host.tensor_over(storage, view, offset), source)
