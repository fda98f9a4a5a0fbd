"""Raises the device's errors before a save touches its file. Each of these would first empty the old one."""

import contextlib
import io
import pickle
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from torch_pjrt._device import module
from torch_pjrt._private import patches
from torch_pjrt._private.internals import pytree
from torch_pjrt._shim import native

Original = Callable[..., Any]


def install() -> None:
    patches.apply("torch.serialization:save", _save)
    torch.save = torch.serialization.save
    patches.apply("torch.jit:RecursiveScriptModule.save", _save_scripted)
    patches.apply("torch.export:save", _save_exported)
    patches.apply("torch.package:PackageExporter.__init__", _open_package)
    patches.apply("torch.distributed.checkpoint.state_dict_saver:_save_state_dict", _save_state)
    patches.apply("torch.distributed.checkpoint.filesystem:_OverlappingCpuLoader.__init__", _load_to_host)


def _save(original: Original, obj: Any, f: Any, pickle_module: ModuleType = pickle, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(f, io.BytesIO):  # which has nothing to lose, and is how any tensor is pickled
        _require_values(obj, pickle_module)
    return original(obj, f, pickle_module, *args, **kwargs)


def _save_scripted(original: Original, scripted: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    _require_values(scripted.state_dict())
    return original(scripted, *args, **kwargs)


def _save_exported(original: Original, ep: Any, *args: Any, **kwargs: Any) -> Any:
    _require_values(_tensors_in([getattr(ep, name, None) for name in ("state_dict", "constants")]))
    return original(ep, *args, **kwargs)


def _open_package(original: Original, *args: Any, **kwargs: Any) -> Any:
    _require_values(None)
    return original(*args, **kwargs)


def _save_state(original: Original, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    _require_values(_tensors_in(state_dict))
    return original(state_dict, *args, **kwargs)


def _load_to_host(original: Original, loader: Any, resolve: Original, *args: Any, **kwargs: Any) -> None:
    """torch picks this loader wherever CUDA is available, and it moves only CUDA's tensors."""
    original(loader, lambda item: t.cpu() if (t := resolve(item)).is_xla else t, *args, **kwargs)


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _require_values(data: Any, pickle_module: ModuleType = pickle) -> None:
    """Raise this thread's pending error, or that of a tensor in `data` whose op failed, even if raised before."""
    if not module.is_initialized():
        return
    from torch_pjrt._record import recorder

    reason = "a file is about to be saved"
    recorder.raise_all(reason)
    for storage in _storages_in(data, pickle_module):
        if storage.device.type == "xla" and storage.nbytes():
            storage_id = native.locate(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))[0]
            with recorder.lock_of(storage.device.index):
                recorder.padded_value_of(storage_id, storage.device.index, reason)


def _storages_in(data: Any, pickle_module: ModuleType) -> list[torch.UntypedStorage]:
    found = list[torch.UntypedStorage]()

    def persistent_id(_: Any, item: Any) -> int | None:
        if not torch.is_storage(item):
            return None
        found.append(getattr(item, "_untyped_storage", item))
        return len(found)

    finder = type("Finder", (pickle_module.Pickler,), {"persistent_id": persistent_id})
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):  # the save itself will say so
        finder(SimpleNamespace(write=lambda _: None), pickle.HIGHEST_PROTOCOL).dump(data)
    return found
