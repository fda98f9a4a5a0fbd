"""Tells torch.save and torch.load about xla storages. The files are those of any other device."""

from collections.abc import Callable
from typing import Any

import torch

from torch_pjrt._private import patches


def register() -> None:
    patches.apply("torch._utils:_get_restore_location", _with_index)
    torch.serialization.register_package(27, _tag, _restore)  # the number only orders the backends


def _with_index(original: Callable[[Any], Any], device: Any) -> Any:
    """A wrapper subclass keeps the device as it is named, and then differs from its own parts."""
    location = original(device)
    return torch.device("xla", torch.xla.current_device()) if str(location) == "xla" else location


def _tag(storage: Any) -> str | None:
    return str(storage.device) if storage.device.type == "xla" else None


def _restore(storage: Any, location: str) -> torch.UntypedStorage | None:
    if not location.startswith("xla"):
        return None
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to(location).untyped_storage()
