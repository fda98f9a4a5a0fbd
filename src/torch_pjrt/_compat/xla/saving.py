"""`xla_model.save`: one process writes a file whose tensors load on the CPU."""

import contextvars
import os
from typing import Any

import torch

from torch_pjrt._compat.xla import world

_is_saving = contextvars.ContextVar("is_saving", default=False)

# Tagging the storages, where copying would not, keeps tied weights tied and reaches into any object.
torch.serialization.register_package(
    9, lambda storage: "cpu" if _is_saving.get() and storage.device.type == "xla" else None, lambda *_: None
)


def save(data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False) -> None:
    writes = not master_only or world.is_master_ordinal(local=not global_master)
    if writes or world.is_spmd():  # every process helps to gather a sharded tensor
        token = _is_saving.set(True)
        try:
            torch.save(data, file_or_path if writes else os.devnull)
        finally:
            _is_saving.reset(token)
