"""Lets a handler record the device's share of its op, for which torch has no op of its own."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import torch
from jax import Array, lax

from torch_pjrt._device.functions import ArrayFunction
from torch_pjrt._ir.views import View
from torch_pjrt._lowering import dtypes
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._runtime import client

Stage = Callable[..., list[Array]]


def record(label: str, stage: Stage, *tensors: torch.Tensor, **settings: Hashable) -> list[torch.Tensor]:
    """Record `stage(op, *arrays, **settings)` as one node, whose results' shapes are whatever it returns."""
    return _function_for(label, stage, False, **settings)(tensors)


def record_alike(label: str, stage: Stage, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    """Record a stage whose one result has the shape and dtype of `x`. A new size then needs no trace."""
    return _function_for(label, stage, True)([x, *others])[0]


@functools.lru_cache(maxsize=1024)
def _function_for(label: str, stage: Stage, is_alike: bool, **settings: Hashable) -> ArrayFunction:
    lowering = Lowering(
        lambda op, _token, arrays, _numbers: stage(op, *arrays, **settings),
        label=label if "::" in label else f"aten::{label}",
        identity=f"{stage.__module__}.{stage.__qualname__} {settings}",
    )

    def prepare(tensors: list[torch.Tensor], _numbers: list[Any]) -> tuple[Lowering, list[View]]:
        if is_alike:
            return lowering, [View.contiguous(tuple(tensors[0].shape), tensors[0].dtype)]
        op = Context((), None, lax.Precision.HIGHEST, None)
        arrays = [jax.ShapeDtypeStruct(tuple(tensor.shape), dtypes.to_numpy(tensor.dtype)) for tensor in tensors]
        with client.numerics():
            results = jax.eval_shape(functools.partial(stage, op, **settings), *arrays)
        blanks = [torch.empty(result.shape, dtype=dtypes.to_torch(result.dtype), device="meta") for result in results]
        return lowering, [View.fresh(tuple(blank.shape), blank.stride(), blank.dtype) for blank in blanks]

    return ArrayFunction(prepare)


def require_one_device(name: str, a: torch.Tensor, b: torch.Tensor) -> None:
    if a.device != b.device:
        raise RuntimeError(f"{name}: Expected all tensors to be on the same device, found {a.device} and {b.device}")


def returned(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """Return a handler's result, or the out= argument of its op once that holds it."""
    if out is None:
        return result
    require_one_device("out=", out, result)
    if out.dtype != result.dtype:
        raise RuntimeError(f"Expected out tensor to have dtype {result.dtype}, but got {out.dtype} instead")
    return out.resize_(result.shape).copy_(result)
