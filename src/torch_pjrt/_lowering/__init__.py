"""ATen ops as JAX functions: arrays in, arrays out. Each module is one family, and fills `table`."""

import importlib
import pkgutil


def load_families() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
