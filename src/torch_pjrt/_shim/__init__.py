"""The C++ part of the device, compiled on first import. `native.pyi` lists what it offers."""

import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from torch_pjrt._shim.build import ensure_built


def _load() -> ModuleType:
    if "torch_xla" in sys.modules or "_XLAC" in sys.modules:
        raise ImportError(
            "torch_xla is already loaded, and only one package can provide the xla device. "
            "Remove the import of torch_xla, or uninstall it."
        )
    spec = importlib.util.spec_from_file_location("torch_pjrt_shim", ensure_built())
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from torch_pjrt._shim import native as native
else:
    native = _load()
