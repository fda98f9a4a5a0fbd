"""Makes `import torch_xla` work, for the script and its child processes but not for its libraries."""

import functools
import importlib
import importlib.abc
import multiprocessing.spawn
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch.distributed as dist

from torch_pjrt._compat import libraries
from torch_pjrt._compat.xla import names
from torch_pjrt._private.patches import apply, wrap

_VERSION = "2.9.0"  # the release whose interface we follow


def install() -> None:
    """Serve the commonly used names of torch_xla from this package. Call it before importing torch_xla."""
    if any(isinstance(finder, _Importer) for finder in sys.meta_path):
        return
    if "torch_xla" in sys.modules:
        raise RuntimeError("The real torch_xla is imported already. Call torch_pjrt.compat.install() in its place.")
    # Where torch_xla can be imported, torch would leave CUDA's autocast and GradScaler on without CUDA.
    apply("torch.cuda.amp.common:find_spec", lambda original, name: None if name == "torch_xla" else original(name))
    libraries.stand_in_for_torch_xla()
    sys.meta_path.insert(0, _Importer())
    dist.register_rendezvous_handler("xla", lambda *_, **options: _file("world").rendezvous_handler(**options))
    wrap(multiprocessing.spawn, "get_preparation_data", lambda original, name: {**original(name), "xla": _Install()})


class _Install:
    """A spawned child unpickles this before it imports the script again."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return install, ()


def _file(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in names.MODULES or name in names.EMPTY_MODULES:
            return ModuleSpec(name, self, is_package=True)  # so that `from name import lacking` comes here too
        if name.startswith("torch_xla."):
            raise ModuleNotFoundError(names.explain_missing(name), name="torch_xla")
        return None

    def exec_module(self, module: ModuleType) -> None:
        files = {name: file for file, found in names.MODULES.get(module.__name__, {}).items() for name in found.split()}
        vars(module).update(__getattr__=functools.partial(_look_up, module, files), __all__=list(files))
        if module.__name__ == "torch_xla":
            vars(module)["__version__"] = _VERSION


def _look_up(module: ModuleType, files: dict[str, str], name: str) -> Any:
    """Find a name at its first use, so that imports do not load JAX before a script has set its variables."""
    path = f"{module.__name__}.{name}"
    if name in files:
        return vars(module).setdefault(name, getattr(_file(files[name]), name))
    if path in names.MODULES or path in names.EMPTY_MODULES:
        return importlib.import_module(path)
    raise AttributeError(names.explain_missing(path))
