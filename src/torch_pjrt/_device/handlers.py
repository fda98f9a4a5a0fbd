"""The table of ops that need the host: transfers, and results whose shape depends on values.

A handler takes the op's arguments in the schema's order, as real tensors, and returns the op's
result, or NotImplemented to leave the call to the lowering. A call that it leaves is remembered
by its signature, so the handler must decide by metadata alone.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from torch_pjrt._device import ops

F = TypeVar("F", bound=Callable[..., Any])


Handler = Callable[..., Any]
handlers: dict[str, Handler] = {}


def load_handlers() -> None:
    for module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
        importlib.import_module(module.name)


def handles(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        handlers.update(dict.fromkeys(names.split(), function))
        return function

    return register
