"""Composite ops whose torch code asks which device it runs on, and gives others a different layout than the CPU.

Programs rely on these layouts to stay in channels_last. XLA folds the extra copy away.
"""

from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device import composites
from torch_pjrt._private import internals


def _channels_like(x: Tensor, result: Tensor) -> Tensor:
    if x.ndim in (4, 5) and 0 < x.stride(1) < x.stride(-1) <= x.stride(-2) <= x.stride(0):
        return result.movedim(1, -1).contiguous().movedim(-1, 1)
    return result


def _kernel(overload: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = internals.call_kernel(overload, internals.DispatchKey.CompositeImplicitAutograd, x, *args, **kwargs)
    return result if result.is_nested else _channels_like(x, result)


for _overload in (torch.ops.aten.group_norm.default, torch.ops.aten.native_channel_shuffle.default):
    composites.replace(_overload, _kernel, _overload)
