"""Makes the device `torch.accelerator`'s. torch's C++ leaves XLA out, so its Python bindings are replaced."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torch_pjrt._device import module
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._private import patches
from torch_pjrt._shim import native


def use_as_accelerator() -> bool:
    """Have `torch.accelerator` mean the xla device, unless another accelerator is available. Return whether it does."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is not None:
        return found.type == "xla"
    patches.apply("torch._C:_get_accelerator", _in_place_of(_device))
    for name, function in _FUNCTIONS.items():
        patches.apply(f"torch._C:_accelerator_{name}", _in_place_of(function))
    if not native.become_accelerator():
        patches.warn_missing("getAccelerator, by which a bare index means the device")
    torch.accelerator.Graph = module.XLAGraph
    torch.get_device_module.cache_clear()
    torch.Stream, torch.Event = _on_xla_by_default(torch.Stream), _on_xla_by_default(torch.Event)  # type: ignore[misc]
    return True


def _in_place_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return hidden_from_dynamo(lambda _original, *args, **kwargs: function(*args, **kwargs))


def _device(check: bool = False) -> torch.device:
    return torch.device("xla")


def _set_device(index: int) -> None:
    if index >= 0:
        module.set_device(index)


def _exchange_device(index: int) -> int:
    previous = module.current_device()
    _set_device(index)
    return previous


def _refuse(name: str, *_: Any) -> NoReturn:
    raise NotImplementedError(f"The xla device has no torch.accelerator.{name}.")


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "getAccelerator": _device,
    "getDeviceIndex": module.current_device,
    "setDeviceIndex": _set_device,
    "exchangeDevice": _exchange_device,
    "maybeExchangeDevice": _exchange_device,
    "getStream": module.current_stream,
    "setStream": module.set_stream,
    "synchronizeDevice": lambda index: module.synchronize(index if module.is_initialized() else None),
    "isAllocatorInitialized": module.is_initialized,
    "emptyCache": module.empty_cache,
    "getDeviceStats": module.memory_stats,
    "getMemoryInfo": module.mem_get_info,
    "resetPeakStats": module.reset_peak_memory_stats,
    "resetAccumulatedStats": module.reset_accumulated_memory_stats,
    "getDeviceCapability": functools.partial(_refuse, "get_device_capability"),
}


def _on_xla_by_default(original: Any) -> Any:
    """Return a stand-in for `torch.Stream` or `torch.Event`, which ask C++ what no device, or a bare index, means."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            if len(args) == 3 or "stream_id" in kwargs:  # an existing stream, by its ids
                return original(*args, **kwargs)
            device = args[0] if args else kwargs.pop("device", None)
            if device is None or isinstance(device, int):
                device = torch.device("xla", device)
            is_xla_stream = issubclass(module.Stream, original) and torch.device(device).type == "xla"
            return (module.Stream if is_xla_stream else original)(device, *args[1:], **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return cls.__subclasscheck__(type(instance))

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, original) if cls is stand_in else super().__subclasscheck__(subclass)

    stand_in = StandIn(original.__name__, (original,), {"__module__": "torch", "__doc__": original.__doc__})
    return stand_in
