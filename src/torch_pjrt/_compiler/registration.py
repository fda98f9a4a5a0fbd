"""Sends a bare torch.compile of xla tensors to our backend, as Inductor has no code generator for them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_pjrt._private import internals, patches
from torch_pjrt._private.internals import pytree


def install() -> None:
    patches.apply("torch:_TorchCompileInductorWrapper.__call__", _route_by_device)
    patches.apply("torch:_TorchCompileWrapper.__init__", _check_options)
    if hasattr(internals.fake_tensor, "_is_indexed_device_type"):
        patches.apply("torch._subclasses.fake_tensor:_is_indexed_device_type", lambda is_it, n: n == "xla" or is_it(n))
    else:  # torch 2.11
        patches.apply("torch._subclasses.fake_tensor:FakeTensor.__new__", _index_fake_device, staticmethod)


def _index_fake_device(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    fake = original(*args, **kwargs)
    if fake.fake_device.type == "xla" and fake.fake_device.index is None:
        fake.fake_device = torch.device("xla", torch.xla.current_device())
    return fake


def _route_by_device(
    original: Callable[..., Any], inductor: Any, graph: Any, inputs: Sequence[Any], **kwargs: Any
) -> Any:
    values = pytree.tree_leaves([inputs, [node.meta.get("example_value") for node in graph.graph.nodes]])
    if not any(isinstance(value, torch.Tensor) and value.device.type == "xla" for value in values):
        return original(inductor, graph, inputs, **kwargs)
    from torch_pjrt._compiler.backend import pjrt

    return pjrt(graph, inputs)


def _check_options(original: Callable[..., None], wrapper: Any, backend: Any, *args: Any, **kwargs: Any) -> None:
    """Have a bad option raise ValueError where it is given, and not from inside Dynamo at the first call."""
    original(wrapper, backend, *args, **kwargs)
    if backend == "pjrt" and "options" in wrapper.kwargs:
        from torch_pjrt._compiler import regions

        regions.compile(custom_compile_options=wrapper.kwargs["options"])
