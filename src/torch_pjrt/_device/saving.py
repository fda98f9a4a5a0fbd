"""Raises the device's errors before a save touches its file. Each of these would first empty the old one."""

import contextlib
import pickle
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from torch_pjrt._device import module, patches
from torch_pjrt._shim import native


def install() -> None:
    patches.wrap(torch.serialization, "save", _saving("obj", _pickled_storages))
    torch.save = torch.serialization.save
    patches.wrap(torch.jit.RecursiveScriptModule, "save", _saving("self", _state_storages))
    patches.after_import("torch.export", _patch_export)
    patches.after_import("torch.package", _patch_package)
    patches.after_import("torch.distributed.checkpoint.state_dict_saver", _patch_checkpoints)


def _patch_export(export: ModuleType) -> None:
    patches.wrap(
        export, "save", _saving("ep", lambda program, _: _storages_in([program.state_dict, program.constants]))
    )


def _patch_package(package: ModuleType) -> None:
    patches.wrap(package.PackageExporter, "__init__", _saving("self", lambda *_: []))


def _patch_checkpoints(saver: ModuleType) -> None:
    patches.wrap(saver, "_save_state_dict", _saving("state_dict", lambda state, _: _storages_in(state)))


def _saving(name: str, storages_of: Callable[[Any, dict[str, Any]], list[Any]]) -> Callable[..., Any]:
    """`name` is that of the first argument, which `storages_of` gets with the keywords."""

    def save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if module.is_initialized() and (args or name in kwargs):
            _require_values(storages_of(args[0] if args else kwargs[name], kwargs))
        return original(*args, **kwargs)

    return save


def _require_values(storages: list[torch.UntypedStorage]) -> None:
    """Raise this thread's pending error, or that of a storage whose op failed, which may have been raised before."""
    from torch_pjrt._record import recorder

    reason = "a file is about to be saved"
    recorder.raise_all(reason)
    for storage in storages:
        if storage.device.type == "xla" and storage.nbytes():
            storage_id = native.locate(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))[0]
            with recorder.lock_of(storage.device.index):
                recorder.padded_value_of(storage_id, storage.device.index, reason)


def _pickled_storages(data: Any, options: dict[str, Any]) -> list[torch.UntypedStorage]:
    found = list[torch.UntypedStorage]()

    def persistent_id(_: Any, item: Any) -> int | None:
        if not torch.is_storage(item):
            return None
        found.append(getattr(item, "_untyped_storage", item))
        return len(found)

    finder = type("Finder", (options.get("pickle_module", pickle).Pickler,), {"persistent_id": persistent_id})
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):  # the save itself will say so
        finder(SimpleNamespace(write=lambda _: None), pickle.HIGHEST_PROTOCOL).dump(data)
    return found


def _state_storages(scripted: torch.nn.Module, _: Any) -> list[torch.UntypedStorage]:
    return _storages_in(scripted.state_dict())


def _storages_in(tree: Any) -> list[torch.UntypedStorage]:
    leaves = torch.utils._pytree.tree_leaves(tree)
    return _pickled_storages([leaf for leaf in leaves if isinstance(leaf, torch.Tensor)], {})
