"""The C++ part of the device, compiled on first import. `native.pyi` lists what it offers."""

import importlib.util
import sys
import warnings
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from torch_pjrt._shim.build import ensure_built

NEWEST_TESTED_TORCH = (2, 14)  # by .ci/versions


def note_untested_torch() -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED_TORCH:
        newest = ".".join(map(str, NEWEST_TESTED_TORCH))
        warnings.warn(
            f"torch_pjrt is tested up to torch {newest}, and this is {torch.__version__}. It uses private parts of "
            "torch, so upgrade torch-pjrt if something fails.",
            stacklevel=1,
        )


def _load() -> ModuleType:
    if "torch_xla" in sys.modules or "_XLAC" in sys.modules:
        raise ImportError(
            "torch_xla is already loaded, and only one package can provide the xla device. "
            "Remove the import of torch_xla, or uninstall it."
        )
    note_untested_torch()
    spec = importlib.util.spec_from_file_location("torch_pjrt_shim", ensure_built())
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from torch_pjrt._shim import native as native
else:
    native = _load()
