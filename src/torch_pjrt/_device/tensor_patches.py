"""The patches by which torch's tensors, storages, optimizers and checkpointing take the device as one of their own."""

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.utils.dlpack

from torch_pjrt._device import module
from torch_pjrt._private import patches
from torch_pjrt._shim import native


def install() -> None:
    patches.apply("torch.random:_seed_custom_device", _seed_xla_too)
    # They list "xla" among the devices that have no real storages, and would lose what tensors share.
    patches.rename_literal("torch:Tensor._reduce_ex_internal", "xla", "torch_xla")
    patches.rename_literal("torch:Tensor.__deepcopy__", "xla", "torch_xla")
    for owner in ("torch.utils._foreach_utils", "torch.optim.*"):
        for kind in ("foreach", "fused"):
            patches.apply(f"{owner}:_get_{kind}_kernels_supported_devices", lambda original: [*original(), "xla"])
    patches.apply("torch.optim.*:_get_capturable_supported_devices", _capturable_devices)
    patches.apply("torch:Tensor.type", _convert_to_named_type, _BuiltinMethod)
    patches.apply("torch.utils.dlpack:from_dlpack", _import_dlpack)
    torch.from_dlpack = torch.utils.dlpack.from_dlpack
    patches.apply("torch:Tensor.__dlpack__", _export_dlpack)
    patches.apply("torch:Tensor.__dlpack_device__", _dlpack_device)
    patches.apply("torch:UntypedStorage.__new__", _new_storage, staticmethod)
    patches.apply("torch:UntypedStorage.resize_", _resize_storage)
    patches.apply("torch:UntypedStorage.byteswap", _refuse_byteswap)
    patches.apply("torch.utils.checkpoint:_recomputation_hook.__enter__", _cut_before_recomputing)
    patches.apply("torch.utils.checkpoint:CheckpointFunction.backward", _cut_before_recomputing, staticmethod)


class _BuiltinMethod:
    """A patch that passes for the C method that it wraps. Dynamo would fail to trace into it, on every device."""

    def __init__(self, patched: Any) -> None:
        self._patched, self.__wrapped__, self.__doc__ = patched, patched.__wrapped__, patched.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._patched(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self._patched, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:  # `__torch_function__` may have a table from before the patch
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return getattr, (torch.Tensor, self.__name__)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)


def _seed_xla_too(original: Callable[[int], None], seed: int) -> None:
    if not native.forked():
        module.manual_seed_all(seed)
    original(seed)


def _capturable_devices(original: Callable[..., list[str]], supports_xla: bool = True) -> list[str]:
    """torch leaves "xla" out wherever torch_xla lacks the ops."""
    return original(True)


def _convert_to_named_type(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
    """torch gives out names such as "torch.xla.HalfTensor", but does not take them back."""
    name = args[0] if args else options.get("dtype")
    if not (isinstance(name, str) and name.rpartition(".")[0] == "torch.xla"):
        return original(tensor, *args, **options)
    try:
        dtype = original(torch.empty(0, device="cpu"), name.replace(".xla", "")).dtype
    except ValueError:
        raise ValueError(f"invalid type: {name!r}") from None
    options.pop("dtype", None)
    return tensor.to(tensor.device if tensor.is_xla else "xla", dtype, *args[1:], **options)


def _import_dlpack(original: Callable[..., Any], ext_tensor: Any, **options: Any) -> Any:
    """DLPack has no name for the device, so the values come by way of their own."""
    device, copy = options.get("device"), options.get("copy")
    if not (_is_xla(device) and hasattr(ext_tensor, "__dlpack__")):
        return original(ext_tensor, **options)
    device = torch.device("xla", module._index(device))
    is_tensor = isinstance(ext_tensor, torch.Tensor)
    if copy is False and not (is_tensor and ext_tensor.device == device):
        raise ValueError(f"from_dlpack cannot move these values to {device} without a copy, but copy=False was given.")
    if is_tensor and ext_tensor.is_xla and not ext_tensor.requires_grad:
        return ext_tensor.detach().to(device, copy=bool(copy))
    if isinstance(ext_tensor, sys.modules["jax"].Array):  # it may be on hardware that this torch was not built for
        from torch_pjrt._device import arrays
        from torch_pjrt._runtime import client

        return arrays.from_array(client.put(ext_tensor, client.sharding_of(device.index)), device.index)
    return original(ext_tensor, **{**options, "device": None, "copy": None}).to(device)


def _is_xla(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == "xla"


def _export_dlpack(original: Callable[..., Any], tensor: torch.Tensor, **options: Any) -> Any:
    if not tensor.is_xla:
        return original(tensor, **options)
    from torch_pjrt._device import arrays

    return arrays.export_dlpack(tensor, **options)


def _dlpack_device(original: Callable[..., Any], tensor: torch.Tensor) -> Any:
    if not tensor.is_xla:
        return original(tensor)
    from torch_pjrt._device import arrays

    return arrays.dlpack_device(tensor)


def _new_storage(original: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if not _is_xla(device):
        return original(cls, *args, **kwargs)
    if args and not isinstance(args[0], int):
        return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
    return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(original: Callable[..., Any], storage: torch.UntypedStorage, size: int) -> Any:
    if storage.device.type != "xla":
        return original(storage, size)
    native.resize_storage(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
    return storage


def _refuse_byteswap(original: Callable[..., Any], storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    if storage.device.type == "xla":
        raise NotImplementedError("byteswap needs a storage's memory. Swap a copy on the CPU.")
    return original(storage, dtype)


def _cut_before_recomputing(original: Callable[..., Any], *args: Any) -> Any:
    """In one program, XLA would merge the recomputation with the forward pass, and keep every activation."""
    if module.is_initialized():
        from torch_pjrt._record import recorder

        recorder.keep_apart("activation checkpointing recomputes a block")
    return original(*args)
