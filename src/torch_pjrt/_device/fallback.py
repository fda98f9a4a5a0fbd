"""Runs an op that has no lowering on torch's CPU kernel. That cuts the tape, and is always counted."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_pjrt._device import guards
from torch_pjrt._device.ops import transfer
from torch_pjrt._device.sparse import entries
from torch_pjrt._ir import views
from torch_pjrt._ir.arguments import map_leaves, tensors_in
from torch_pjrt._ir.operators import Operator
from torch_pjrt._private import internals
from torch_pjrt._record.calls import device_of
from torch_pjrt._runtime.metrics import count_fallback
from torch_pjrt._shim import native


def run_on_cpu(operator: Operator, arguments: Sequence[Any], why: str = "it has no lowering") -> list[Any]:
    _refuse_unservable(operator, arguments)
    device = torch.device("xla", device_of(arguments))
    copies: dict[int, torch.Tensor] = {}

    def to_host(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_xla:
            if id(value) not in copies:
                copies[id(value)] = _host_copy(value, f"{operator.name} falls back to the CPU")
            return copies[id(value)]
        return torch.device("cpu") if isinstance(value, torch.device) and value.type == "xla" else value

    on_host = map_leaves(to_host, arguments)
    count_fallback(operator.name, why)
    with _device_stream(operator, on_host, device):
        returned = operator(on_host)
    guards.require_supported(operator.name, tensors_in(returned))

    for tensor in tensors_in([arguments[position] for position in _written(operator)]):
        if tensor.is_xla:
            entries.assign(tensor, copies[id(tensor)])

    def to_device(value: Any) -> Any:
        return value.to(device) if isinstance(value, torch.Tensor) else value

    return [
        map_leaves(to_device, [value])[0] if position is None else arguments[position]
        for position, value in zip(operator.returned_arguments, returned)
    ]


def _refuse_unservable(operator: Operator, arguments: Sequence[Any]) -> None:
    if "c10d" in operator.namespace:  # the copy would be reduced, later, and the tensor left as it was
        raise NotImplementedError(
            f"{operator.name}: this process group cannot take xla tensors. Use the backend 'xla', or CPU tensors."
        )
    makes_view = operator.returns_view or torch.Tag.inplace_view in operator.overload.tags
    if makes_view and all(map(entries.is_dense, tensors_in(arguments))):  # of a sparse tensor, it is a copy anyway
        raise NotImplementedError(f"{operator.name} makes a view, which the CPU cannot make for an xla tensor.")


def _written(operator: Operator) -> list[int]:
    """Includes what batch norm writes without saying so in its schema."""
    info = internals.SchemaInfo(operator.schema)
    return [position for position, name in enumerate(operator.argument_names) if info.is_mutable(name)]


def _host_copy(tensor: torch.Tensor, reason: str) -> torch.Tensor:
    """Copy a tensor with its strides, even overlapping ones, as the CPU's checks and result layouts depend on them."""
    if not entries.is_dense(tensor):
        return tensor.cpu()
    view = transfer.host_view(tensor, reason)
    span = view.as_strided((views.extent(tuple(view.shape), view.stride()),), (1,)).clone()
    return span.as_strided(view.shape, view.stride())


@contextlib.contextmanager
def _device_stream(operator: Operator, arguments: list[Any], device: torch.device) -> Iterator[None]:
    """Have a random op draw from the device's generator, and leave the CPU's alone."""
    if not operator.is_random:
        yield
        return
    position = operator.argument_names.index("generator") if "generator" in operator.argument_names else None
    stream = native.draw(None if position is None else arguments[position], device.index)
    seed = hash(stream) % 2**63
    if position is not None:
        arguments[position] = torch.Generator().manual_seed(seed)
        yield
        return
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(state)
