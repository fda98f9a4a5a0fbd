"""PyTorch's `xla` device on any PJRT plugin. Import this package, then use `tensor.to("xla")`."""

import importlib as _importlib
import typing as _typing

import torch as _torch

from torch_pjrt import _platforms
from torch_pjrt._compat import libraries as _libraries
from torch_pjrt._compiler import registration as _compile_registration
from torch_pjrt._compiler.explanations import explain
from torch_pjrt._device import install as _install
from torch_pjrt._device import module as _module
from torch_pjrt._device.accelerator import use_as_accelerator
from torch_pjrt._distributed import registration as _distributed_registration
from torch_pjrt._kernels import opcheck as _opcheck
from torch_pjrt._runtime import settings as _settings
from torch_pjrt._runtime.metrics import metrics, reset_metrics

if _typing.TYPE_CHECKING:
    from torch_pjrt._compiler.exporting import export, stablehlo
    from torch_pjrt._compiler.preparation import prepare
    from torch_pjrt._compiler.regions import compile, get_custom_compile_options, set_custom_compile_options
    from torch_pjrt._kernels.interop import from_jax, to_jax
    from torch_pjrt._kernels.jax_calls import call_jax
    from torch_pjrt._kernels.jax_ops import jax_op
    from torch_pjrt._kernels.torch_calls import call_torch

# These need JAX, which is imported only when one of them, or the device, is first used.
_LAZY_FUNCTIONS = {
    "_compiler.regions": ["compile", "get_custom_compile_options", "set_custom_compile_options"],
    "_compiler.exporting": ["export", "stablehlo"],
    "_compiler.preparation": ["prepare"],
    "_kernels.interop": ["from_jax", "to_jax"],
    "_kernels.jax_calls": ["call_jax"],
    "_kernels.jax_ops": ["jax_op"],
    "_kernels.torch_calls": ["call_torch"],
}
_LAZY_MODULES = ["compat", "overrides", "spmd"]

__all__ = [
    "call_jax",
    "call_torch",
    "compile",
    "device",
    "explain",
    "export",
    "from_jax",
    "get_custom_compile_options",
    "jax_op",
    "metrics",
    "prepare",
    "reset_metrics",
    "set_custom_compile_options",
    "stablehlo",
    "sync",
    "to_jax",
    "use_as_accelerator",
]

_platforms.register()
_install.install()
_compile_registration.install()
_distributed_registration.install()
_libraries.install()
_opcheck.install()
if _settings.autoloads:
    use_as_accelerator()


def device(index: int | None = None) -> _torch.device:
    """Return the xla device with this index, by default the current one."""
    return _torch.device("xla", _module._index(index))


def sync(wait: bool = False) -> None:
    """Start all pending work. With `wait`, return only when it is done. No program needs this to be correct."""
    _module._sync("torch_pjrt.sync() was called", wait)


def __getattr__(name: str) -> _typing.Any:
    if name in _LAZY_MODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    for module, names in _LAZY_FUNCTIONS.items():
        if name in names:
            globals()[name] = getattr(_importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
