"""Gives tensors' storages a sharding."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from torch_pjrt._shim import native
from torch_pjrt._trace import constraints, placement, recorder
from torch_pjrt._trace.values import Kind, Value, contents
from torch_pjrt._trace.views import View

Axes = str | tuple[str, ...] | None  # the mesh axes that one dimension is split over


def view_of(tensor: torch.Tensor) -> View:
    return View.of(tensor, native.locate(tensor)[1])


def named(mesh: Mesh, spec: Sequence[Axes]) -> NamedSharding:
    """Spelled as JAX spells those of XLA's results, so that equal layouts give equal program keys."""
    entries = list(spec)
    while entries and entries[-1] is None:
        entries.pop()
    return NamedSharding(mesh, PartitionSpec(*entries))


def mark(tensor: torch.Tensor, mesh: Mesh, spec: Sequence[Axes]) -> None:
    """`tensor` covers its whole storage, whose array has the dimensions in memory order."""
    view = view_of(tensor)
    sharding = named(mesh, [spec[dim] if view.strides[dim] else None for dim in view.order])
    kind = Kind.of(jax.ShapeDtypeStruct(view.memory_shape, view.array_dtype), sharding)
    serial, device = native.locate(tensor)[0], tensor.device.index
    with recorder.lock:
        is_known = not recorder.stack[-1].private and not recorder.is_pending(serial, device)
        if not (is_known and _move(contents.get(serial), kind)):
            recorder.record(constraints.constraint(device, kind), (serial,), (serial,), ())


def _move(value: Value | None, kind: Kind) -> bool:
    """Give a finished value this kind now, if that takes no program. The tape then looks the same in every step."""
    if value is None or value.array is None:
        return False
    if value.kind is not kind:
        if type(value.array) is np.ndarray:
            value.array = value.array.reshape(-1).view(kind.dtype).reshape(kind.shape)
        elif (value.kind.shape, value.kind.dtype) != (kind.shape, kind.dtype):
            return False
        assert kind.sharding is not None
        placement.move(value, kind.sharding)
    return True


def lay_out_state_like_parameters(optimizer: torch.optim.Optimizer) -> None:
    """After a step, and before it is cut. State that is new, or was just loaded, is on one device until then."""
    if not Kind.any_on_mesh:
        return
    with recorder.lock:
        for device, tape in list(recorder.stack[-1].items()):
            settled = constraints.kinds_by_source(tape.nodes, tape.inputs)
            inputs = {} if recorder.stack[-1].private else dict(zip(tape.serials, tape.inputs))
            for parameter, state in optimizer.state.items():
                source = tape.get(native.locate(parameter)[0]) if getattr(parameter, "is_xla", False) else None
                if source is None or source not in settled or not isinstance(state, dict):
                    continue
                for tensor in [tensor for tensor in state.values() if _is_like(tensor, parameter)]:
                    serial, wanted = native.locate(tensor)[0], settled[source]
                    if serial in tape and getattr(settled.get(tape[serial]), "sharding", None) == wanted.sharding:
                        continue
                    kind = Kind.of(jax.ShapeDtypeStruct(wanted.shape, view_of(tensor).array_dtype), wanted.sharding)
                    if not _move(inputs.get(serial), kind):
                        recorder.record(constraints.constraint(device, kind), (serial,), (serial,), ())


def _is_like(tensor: Any, parameter: torch.Tensor) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and (tensor.device, tensor.shape, tensor.stride()) == (parameter.device, parameter.shape, parameter.stride())
        and native.locate(tensor)[1] == tensor.nbytes
        and native.locate(parameter)[1] == parameter.nbytes
    )
