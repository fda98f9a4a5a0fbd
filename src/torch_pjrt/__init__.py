"""PyTorch's `xla` device on any PJRT plugin. Import this package, then use `tensor.to("xla")`."""

import torch as _torch

from torch_pjrt._compat import libraries as _libraries
from torch_pjrt._device import install as _install
from torch_pjrt._device import module as _module
from torch_pjrt._runtime import settings as _settings  # noqa: F401 (a bad variable fails the import)
from torch_pjrt._runtime.metrics import metrics, reset_metrics

__all__ = ["device", "metrics", "reset_metrics", "sync"]

_install.install()
_libraries.install()


def device(index: int | None = None) -> _torch.device:
    """The xla device with this index, by default the current one."""
    return _torch.device("xla", _module._index(index))


def sync(wait: bool = False) -> None:
    """Start all pending work. With `wait`, return only when it is done. No program needs this to be correct."""
    _module._sync("torch_pjrt.sync() was called", wait)
