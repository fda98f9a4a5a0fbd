"""The kernels for sparse tensors, by dispatch key. A call that none serves falls back to the CPU.

A kernel gets the arguments as Python passes them. It returns NotImplemented to leave the call to the CPU, which also
has the error for a bad one.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from torch_pjrt._device import module
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._private import internals
from torch_pjrt._shim import native

F = TypeVar("F", bound=Callable[..., Any])

COO, COMPRESSED = internals.DispatchKey.SparseXLA, internals.DispatchKey.SparseCsrXLA
_kernels: dict[tuple[str, Any], Callable[..., Any] | None] = {}
_library, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
is_used = False


def serves(names: str, keys: Sequence[Any] = (COO, COMPRESSED)) -> Callable[[F], F]:
    def add(function: F) -> F:
        _kernels.update({(name, key): function for name in names.split() for key in keys})
        return function

    return add


def falls_back(names: str, keys: Sequence[Any]) -> None:
    """For ops that would otherwise run a composite kernel, which does not serve these tensors."""
    _kernels.update({(name, key): None for name in names.split() for key in keys})


@functools.cache
def overload_of(name: str) -> internals.OpOverload:
    base, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


def register() -> None:
    for (name, key), kernel in _kernels.items():
        _library.m.impl(name, key, functools.partial(_serve, name, kernel), False)
    for key in (COO, COMPRESSED):
        _fallbacks.m.fallback(key, _fall_back, False)


@hidden_from_dynamo
def _serve(name: str, kernel: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    global is_used
    is_used = True
    has_choice = native.device_count() != 1
    guard = module.device(_device_of([kwargs.get("device"), *args])) if has_choice else contextlib.nullcontext()
    with internals.DisableAutocast(), guard:
        result = NotImplemented if kernel is None else kernel(*args, **kwargs)
    return _fall_back(overload_of(name), *args, **kwargs) if result is NotImplemented else result


def _device_of(arguments: Sequence[Any]) -> torch.device | None:
    """torch's kernels make a sparse tensor's first indices and values on the current device."""
    for argument in arguments:
        for each in argument if isinstance(argument, (list, tuple)) else (argument,):
            if isinstance(device := getattr(each, "device", each), torch.device) and device.type == "xla":
                return device
    return None


@hidden_from_dynamo
def _fall_back(overload: internals.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    from torch_pjrt._device import dispatch  # which imports JAX

    schema = overload._schema
    rest = [kwargs.get(each.name, each.default_value) for each in schema.arguments[len(args) :]]
    with internals.DisableAutocast():
        results = dispatch.fall_back(schema.name, schema.overload_name, [*args, *rest])
    return results[0] if len(results) == 1 else tuple(results) or None
