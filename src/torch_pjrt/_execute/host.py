"""Sees an array that is on the host as a CPU tensor, without a copy."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from torch_pjrt._ir.views import View
from torch_pjrt._private import internals


def bytes_of(array: Any) -> torch.Tensor:
    """It may be the device's own memory, so do not write to it."""
    host = np.ascontiguousarray(array)
    # JAX marks the array read-only, of which torch would warn.
    interface = {"shape": (host.nbytes,), "typestr": "|u1", "data": (host.ctypes.data, False), "version": 3}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=host)))


def tensor_over(storage: torch.UntypedStorage, view: View, offset: int) -> torch.Tensor:
    tensor = torch.empty(0, dtype=view.dtype, device="cpu").set_(storage, offset, view.sizes, view.strides)
    internals.set_conj(tensor, view.conj)
    internals.set_neg(tensor, view.neg)
    return tensor
