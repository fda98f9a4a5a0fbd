"""Gives tensors' storages a sharding."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from torch_pjrt._execute import arrivals, placement
from torch_pjrt._execute.values import Value
from torch_pjrt._ir.array_types import ArrayType
from torch_pjrt._ir.graph import Graph
from torch_pjrt._ir.plans import constraint
from torch_pjrt._ir.views import View
from torch_pjrt._passes.shardings import settled_types
from torch_pjrt._record import recorder
from torch_pjrt._shim import native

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
    array_type = ArrayType.of(jax.ShapeDtypeStruct(view.memory_shape, view.array_dtype), sharding)
    storage_id, device = native.locate(tensor)[0], tensor.device.index
    if (me := recorder.current()).queue(device).awaits_collectives and not (
        me.captures or sharding.is_fully_addressable
    ):
        me.cut("a tensor may move between processes", device)
    with (lock := recorder.lock_of(device)):
        while arrivals.pause_for_transfers(lock, [sharding]):
            pass
        is_known = not recorder.is_capturing() and not recorder.is_pending(storage_id, device)
        if not (is_known and _move(native.stored(storage_id), array_type)):
            native.record(constraint(device, array_type), [storage_id])


def _move(value: Value | None, array_type: ArrayType) -> bool:
    """Give a finished value this type now, if that takes no program. The tape then looks the same in every step."""
    if value is None or value.array is None or value.type.sizes is not None:
        return False
    if value.type is not array_type:
        if type(value.array) is np.ndarray:
            value.array = value.array.reshape(-1).view(array_type.dtype).reshape(array_type.shape)
        elif (value.type.shape, value.type.dtype) != (array_type.shape, array_type.dtype):
            return False
        assert array_type.sharding is not None
        placement.move(value, array_type.sharding)
    return True


def lay_out_state_like_parameters(optimizer: torch.optim.Optimizer) -> None:
    """After a step, and before it is cut. State that is new, or was just loaded, is on one device until then."""
    me = recorder.current()
    for device, tape in list((me.captures[-1] if me.captures else me.tapes).items()):
        if not recorder.uses_mesh(tape):
            continue
        with recorder.lock_of(device):
            inputs = tape.recording.inputs
            settled = settled_types(Graph.of(tape.recording.nodes(), len(inputs)), tuple(v.type for v in inputs))
            for parameter, state in optimizer.state.items():
                source = tape.find(native.locate(parameter)[0]) if getattr(parameter, "is_xla", False) else None
                if source is None or source not in settled or not isinstance(state, dict):
                    continue
                for tensor in [tensor for tensor in state.values() if _is_like(tensor, parameter)]:
                    storage_id, wanted = native.locate(tensor)[0], settled[source]
                    own = tape.find(storage_id)
                    if own is not None and own in settled and settled[own].sharding == wanted.sharding:
                        continue
                    array_type = ArrayType.of(
                        jax.ShapeDtypeStruct(wanted.shape, view_of(tensor).array_dtype), wanted.sharding
                    )
                    is_input = own is not None and not me.captures
                    if not (is_input and _move(native.stored(storage_id), array_type)):
                        native.record(constraint(device, array_type), [storage_id])


def _is_like(tensor: Any, parameter: torch.Tensor) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and (tensor.device, tensor.shape, tensor.stride()) == (parameter.device, parameter.shape, parameter.stride())
        and native.locate(tensor)[1] == tensor.nbytes
        and native.locate(parameter)[1] == parameter.nbytes
    )
