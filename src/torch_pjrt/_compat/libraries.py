"""What other libraries need in order to accept the device. Each patch waits for its library's import."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch_pjrt._device.patches import after_import, wrap


def install() -> None:
    after_import("transformers.integrations.hub_kernels", _allow_hub_kernels)


def _allow_hub_kernels(hub_kernels: ModuleType) -> None:
    """transformers looks for hub kernels in `.train()`, and the lookup raises on a device name that it lacks."""

    def kernelize(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if getattr(device, "type", device) == "xla":
            return model  # there are none for XLA, which fuses the plain layers itself
        return original(model, *args, **kwargs)

    if hasattr(hub_kernels, "_kernels_kernelize"):
        wrap(hub_kernels, "_kernels_kernelize", kernelize)
