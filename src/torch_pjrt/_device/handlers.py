"""The table of ops that need the host: transfers, and results whose shape depends on values.

A handler takes the op's arguments in the schema's order, as real tensors, and returns the op's
result, or NotImplemented to leave the call to the lowering. A call that it leaves is remembered
by its signature, so the handler must decide by metadata alone, unless it asks for `every_call`.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Handler:
    function: Callable[..., Any]
    every_call: bool


handlers: dict[str, Handler] = {}
_MODULES = ["batch_statistics", "dynamic_shapes", "layouts", "linalg", "sequences", "steps", "subscripts", "transfer"]


def load_handlers() -> None:
    for name in _MODULES:
        importlib.import_module(f"{__package__}.{name}")


def handles(names: str, every_call: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        handlers.update(dict.fromkeys(names.split(), Handler(function, every_call)))
        return function

    return register
