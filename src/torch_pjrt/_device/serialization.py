"""Tells torch.save and torch.load about xla storages. The files are those of any other device."""

from typing import Any

import torch


def register() -> None:
    torch.serialization.register_package(27, _tag, _restore)  # the number only orders the backends


def _tag(storage: Any) -> str | None:
    return str(storage.device) if storage.device.type == "xla" else None


def _restore(storage: Any, location: str) -> torch.UntypedStorage | None:
    if not location.startswith("xla"):
        return None
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to(location).untyped_storage()
