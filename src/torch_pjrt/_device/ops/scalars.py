"""Reads of one number: `item()`, `if tensor:` and the like."""

from typing import Any

import torch

from torch_pjrt._device.handlers import handles
from torch_pjrt._device.ops import transfer
from torch_pjrt._execute import host
from torch_pjrt._ir.views import View
from torch_pjrt._record import recorder
from torch_pjrt._runtime import client, source
from torch_pjrt._runtime.metrics import counts
from torch_pjrt._shim import native

_REASON = "a value was read on the host"


@handles("_local_scalar_dense")
def item(tensor: torch.Tensor) -> Any:
    if (known := _from_mirror(tensor)) is not None:
        return known
    storage_id, nbytes, offset = native.locate(tensor)
    if tensor.numel() != 1 or transfer.is_small_part(tensor, nbytes):
        return transfer.host_view(tensor, _REASON).item()
    array, view = transfer.storage_on_host(storage_id, nbytes, tensor.get_device(), _REASON), View.of(tensor, nbytes)
    client.count_download(tensor.itemsize)
    if array.dtype.kind in "bif" and not view.neg and array.dtype == view.array_dtype:
        return array.item(offset)
    return host.tensor_over(host.bytes_of(array).untyped_storage(), view, offset).item()


def _from_mirror(tensor: torch.Tensor) -> Any:
    """Return the number if the host knows it (`integers.py`), so that the read need not wait for the device."""
    if native.mirrored_item(tensor) is None or (me := recorder.current()).captures:
        return None
    me.finish_downloads(_REASON)
    recorder.raise_due(_REASON)
    if (known := native.mirrored_item(tensor)) is not None:  # a failure may have come to light
        counts.host_answers += 1
        _end_turn(me, tensor.get_device())
    return known


def _end_turn(me: recorder.Recorder, device: int) -> None:
    """Start the pending work if this read has been made on the same tape before, or its loop would be unrolled."""
    tape, site = me.tape(device), source.call_site()
    start, sites = me.answered.get(device, (None, set()))
    if start == tape.start and site in sites:
        recorder.automatic_cut("a loop has come back to a read that the host answers")
    me.answered[device] = tape.start, {site, *(sites if start == tape.start else ())}
