"""The composite ops of torch that the device replaces with Python functions of its own.

For fake tensors, torch calls the Python function that was registered last for an op and a key, even one that has since
been removed. So whoever registers another must call ours directly, and restore it afterwards.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._private import internals

kernels: dict[internals.OpOverload, Callable[..., Any]] = {}
_libraries: dict[internals.OpOverload, torch.library.Library] = {}


def replace(overload: internals.OpOverload, kernel: Callable[..., Any], *leading: Any) -> None:
    """Have `kernel` serve the op, above autograd and below it. It gets `leading` before the op's arguments."""
    kernels[overload] = functools.partial(hidden_from_dynamo(kernel), *leading)
    restore(overload)


def restore(overload: internals.OpOverload) -> None:
    if overload in _libraries:
        _libraries.pop(overload)._destroy()
    if overload in kernels:
        _libraries[overload] = torch.library.Library("aten", "IMPL")
        for key in ("AutogradXLA", "XLA"):
            _libraries[overload].impl(overload, kernels[overload], key)
