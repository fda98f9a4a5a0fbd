"""ATen ops as JAX functions: arrays in, arrays out. The modules in its subfolders fill `table`."""

import importlib
import pkgutil

from torch_pjrt._lowering import table


def load_families() -> None:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    table.shipped.update((lowering, name) for name, lowering in table.lowerings.items())
