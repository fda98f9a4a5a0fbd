"""Moves the parts of a tensor that this process holds between the devices and the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch.distributed.checkpoint import metadata, planner

from torch_pjrt._device import arrays, sharding
from torch_pjrt._distributed import shards
from torch_pjrt._distributed.shards import Box
from torch_pjrt._record import recorder
from torch_pjrt._runtime import client

REASON = "a checkpoint was saved or loaded"


def is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_xla and value.numel() > 0


class Parts(torch.Tensor):
    """Stands for an xla tensor, and shows torch's planners the parts of it that this process holds."""

    parts: dict[Box, Callable[[], torch.Tensor]]

    @classmethod
    def of(cls, tensor: torch.Tensor, parts: dict[Box, Callable[[], torch.Tensor]]) -> "Parts":
        stand_in = torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape).as_subclass(cls)
        stand_in.parts = parts
        return stand_in

    def __create_chunk_list__(self) -> list[metadata.ChunkStorageMetadata]:
        return [metadata.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in self.parts]

    def __create_write_items__(self, name: str, _: Any) -> list[planner.WriteItem]:
        properties = metadata.TensorProperties(dtype=self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return next(fetch() for box, fetch in self.parts.items() if box.offsets == index.offset)


def for_saving(tensor: torch.Tensor) -> Parts:
    array, dims = shards.peek(tensor, REASON)

    def fetch(part: jax.Array) -> torch.Tensor:
        client.count_download(part.nbytes)
        return shards.from_numpy(client.to_host(part).transpose(dims))

    return Parts.of(
        tensor,
        {
            Box.of(s.index, array.shape).permuted(dims): functools.partial(fetch, s.data)
            for s in array.addressable_shards
        },
    )


def blank_like(parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a new tensor with the parameter's strides and sharding."""
    blank = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    with recorder.lock_of(parameter.device.index):
        array, dims = shards.peek(parameter, REASON)
    if isinstance(array.sharding, jax.sharding.NamedSharding):
        entries = [*array.sharding.spec, *[None] * array.ndim]
        sharding.mark(blank, array.sharding.mesh, [entries[dim] for dim in dims])  # type: ignore[arg-type]
    return blank


class HostBuffers:
    """Room on the host for this process's parts of `tensor`, in `dtype`. torch reads into `destination`."""

    def __init__(self, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        self._is_on_device = is_on_device(tensor)
        if not self._is_on_device:
            self.destination = torch.empty_like(tensor, dtype=dtype, device="cpu", requires_grad=False)
            self.buffers: dict[Box | None, torch.Tensor] = {None: self.destination}
            return
        with recorder.lock_of(tensor.device.index):
            array, self._dims = shards.peek(tensor, REASON)
        self._shape, self._sharding, self._index = array.shape, array.sharding, tensor.device.index
        boxes = dict.fromkeys(shards.local_boxes(array.sharding, array.shape).values())
        buffers = {box: torch.empty(box.sizes, dtype=dtype, device="cpu") for box in boxes}
        views = {box.permuted(self._dims): functools.partial(b.permute, self._dims) for box, b in buffers.items()}
        self.destination, self.buffers = Parts.of(tensor, dict(views)), dict(buffers.items())

    def joined(self) -> torch.Tensor:
        """Return the buffers as one tensor, which is split as the given one is."""
        if not self._is_on_device:
            return self.buffers[None]

        def part(index: Any) -> np.ndarray:
            return shards.to_numpy(self.buffers[Box.of(index, self._shape)])

        client.count_upload(sum(buffer.nbytes for buffer in self.buffers.values()))
        with jax.enable_x64(True):
            array = jax.make_array_from_callback(self._shape, self._sharding, part)
        return arrays.from_array(array, self._index).permute(self._dims)
