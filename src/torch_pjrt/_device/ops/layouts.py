"""Composite ops whose torch code asks which device it runs on, and gives others a different layout than the CPU.

Programs rely on these layouts, to stay in channels_last or to call `view`. XLA folds the extra copy away.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device.dynamo import hidden_from_dynamo

_library = torch.library.Library("aten", "IMPL")


def _channels_like(x: Tensor, result: Tensor) -> Tensor:
    if x.ndim in (4, 5) and 0 < x.stride(1) < x.stride(-1) <= x.stride(-2) <= x.stride(0):
        return result.movedim(1, -1).contiguous().movedim(-1, 1)
    return result


def _heads_like(query: Tensor, result: Tensor) -> Tensor:
    """The fused kernels of the CPU and CUDA keep the heads of one position together, if the query does."""
    if query.ndim == result.ndim == 4 and query.stride(3) == 1 and 0 < query.stride(1) < query.stride(2):
        return result.transpose(1, 2).contiguous().transpose(1, 2)
    return result


def _kernel(overload: Any, lay_out: Callable[[Tensor, Tensor], Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = overload._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, x, *args, **kwargs)
    return result if result.is_nested else lay_out(x, result)


_LAYOUTS = {
    "group_norm": _channels_like,
    "native_channel_shuffle": _channels_like,
    "scaled_dot_product_attention": _heads_like,
}
for (_name, _lay_out), _key in itertools.product(_LAYOUTS.items(), ["AutogradXLA", "XLA"]):
    _overload = getattr(torch.ops.aten, _name).default
    _library.impl(_overload, functools.partial(hidden_from_dynamo(_kernel), _overload, _lay_out), _key)
