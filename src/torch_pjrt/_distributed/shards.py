"""Which part of a tensor each device holds."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax.sharding import NamedSharding, Sharding

from torch_pjrt._device import sharding
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._device.sharding import Axes
from torch_pjrt._execute import placement
from torch_pjrt._lowering import dtypes
from torch_pjrt._record import recorder
from torch_pjrt._shim import native


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, index: Any, shape: tuple[int, ...]) -> "Box":
        ranges = [range(size)[part] for part, size in zip(index, shape)]
        return cls(tuple(each.start for each in ranges), tuple(map(len, ranges)))

    def permuted(self, dims: tuple[int, ...]) -> "Box":
        return Box(*(tuple(numbers[dim] for dim in dims) for numbers in self))

    def __str__(self) -> str:
        return f"[{', '.join(f'{start}:{start + size}' for start, size in zip(*self))}]"


def local_boxes(where: Sharding, shape: tuple[int, ...]) -> dict[Any, Box]:
    """Return the box of each of this process's devices."""
    return {device: Box.of(index, shape) for device, index in where.addressable_devices_indices_map(shape).items()}


def peek(tensor: torch.Tensor, reason: str, in_order: bool = False) -> tuple[jax.Array, tuple[int, ...]]:
    """Return the array of a tensor that is not empty, and which of its axes each of the tensor's dimensions is.

    With `in_order`, they are in the same order. Hold the device's lock while you use the array:
    the next program may be given its buffer.
    """
    view, index = sharding.view_of(tensor), tensor.device.index
    is_plain = view.is_whole and view.extent == view.numel and not (view.conj or view.neg)
    if is_plain and (not in_order or view.order == tuple(range(tensor.ndim))):
        value = recorder.value_of(native.locate(tensor)[0], index, reason)
        if value.array is not None and (value.type.shape, value.type.dtype) == (view.memory_shape, view.array_dtype):
            if type(value.array) is np.ndarray:
                placement.move(value, value.type.sharding)
            return value.array, tuple(np.argsort(view.order).tolist())
    return peek(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach()), reason)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Convert a tensor of any dtype that XLA has. `Tensor.numpy` refuses some."""
    as_bytes = tensor.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
    return as_bytes.numpy().view(dtypes.to_numpy(tensor.dtype)).reshape(tensor.shape)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    as_bytes = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    return as_bytes.view(dtypes.to_torch(array.dtype)).view(array.shape)


@dataclass(frozen=True)
class Layout:
    """Where a tensor is. Print it for a table of the devices and their parts."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    mesh: dict[str, int] | None  # the size of each axis, or None on a single device
    spec: tuple[Axes, ...] | None  # None on a single device, and if XLA chose a layout that no spec describes
    shard_shape: tuple[int, ...]
    _boxes: dict[int, Box]

    @property
    def shard_bytes(self) -> int:
        """What each of its devices holds of the tensor."""
        return math.prod(self.shard_shape) * self.dtype.itemsize

    def __str__(self) -> str:
        lines = [f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"]
        if self.mesh is not None:
            lines[0] += f" as {self.spec} on the mesh {self.mesh}"
        for box in sorted(set(self._boxes.values())):
            holders = [str(place) for place, held in sorted(self._boxes.items()) if held == box]
            lines.append(f"  {box} on device{'s' * (len(holders) > 1)} {', '.join(holders)}")
        return "\n".join(lines)


@hidden_from_dynamo
def layout(tensor: torch.Tensor) -> Layout:
    """Return how `tensor` lies on the devices. It runs the pending work, as XLA lays out what was not marked."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"layout: expected a tensor, got {type(tensor).__name__}")
    if not tensor.is_xla:
        raise ValueError(f"layout: expected a tensor on the xla device, got one on {tensor.device}")
    shape = tuple(tensor.shape)
    if tensor.numel() == 0:
        return Layout(shape, tensor.dtype, None, None, shape, {})
    with recorder.lock_of(tensor.device.index):
        array, dims = peek(tensor, "a tensor's layout was asked for")
    places = {device: place for place, device in enumerate(jax.devices())}
    indices = array.sharding.devices_indices_map(array.shape)
    boxes = {places[device]: Box.of(index, array.shape).permuted(dims) for device, index in indices.items()}
    mesh = spec = None
    if isinstance(array.sharding, NamedSharding):
        entries = [*array.sharding.spec, *[None] * array.ndim]
        mesh, spec = dict(array.sharding.mesh.shape), tuple(entries[dim] for dim in dims)
    return Layout(shape, tensor.dtype, mesh, spec, next(iter(boxes.values())).sizes, boxes)
