"""torch_xla's meshes and partition specs, over those of torch_pjrt.spmd."""

import warnings
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torch_pjrt._compat.xla import devices, world
from torch_pjrt._device.sharding import Axes
from torch_pjrt._distributed import marking, meshes

_global_mesh: "Mesh | None" = None


class Mesh:
    def __init__(self, device_ids: Any, mesh_shape: Sequence[int], axis_names: Sequence[str] | None = None) -> None:
        world.start()
        self.device_ids, self.mesh_shape = np.asarray(device_ids).reshape(-1), tuple(mesh_shape)
        names = [str(axis) for axis in range(len(mesh_shape))] if axis_names is None else axis_names
        self._grid = meshes.Mesh(mesh_shape, names, self.device_ids.tolist())
        self.axis_names = self._grid.axis_names

    def shape(self) -> OrderedDict[str, int]:
        return OrderedDict(zip(self.axis_names, self.mesh_shape))

    def size(self) -> int:
        return self.device_ids.size

    def get_logical_mesh(self) -> np.ndarray:
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        return self.axis_names.index(name) if name in self.axis_names else None


def set_global_mesh(mesh: Mesh) -> None:
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    return _global_mesh


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    count = devices.global_device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))


def _by_name(mesh: Mesh, spec: Any) -> Any:
    """torch_xla also takes an axis by its number."""
    if isinstance(spec, tuple | list | range):
        return tuple(_by_name(mesh, entry) for entry in spec)
    return mesh.axis_names[spec] if isinstance(spec, int) and 0 <= spec < len(mesh.axis_names) else spec


def mark_sharding(t: torch.Tensor, mesh: Mesh, partition_spec: Sequence[Any]) -> torch.Tensor:
    """A dimension that does not divide evenly, which torch_xla would pad, is left whole."""
    spec: list[Axes] = list(meshes.checked_spec(mesh._grid, _by_name(mesh, partition_spec), t.ndim, "mark_sharding"))
    for dim, size in enumerate(t.shape):
        if size % (parts := meshes.parts(mesh._grid, spec[dim])):
            warnings.warn(f"A dimension of size {size} does not divide by {parts}, so it is not split.", stacklevel=2)
            spec[dim] = None
    return marking.mark_sharding(t, mesh._grid, spec)


@dataclass
class ShardingSpec:
    mesh: Mesh
    partition_spec: Sequence[Any]
    minibatch: bool = False  # whether each process loads only its own part of a batch

    def can_apply(self, t: torch.Tensor) -> bool:
        return t.ndim == len(self.partition_spec)

    def apply(self, t: torch.Tensor) -> None:
        mark_sharding(t, self.mesh, self.partition_spec)

    def upload(self, t: torch.Tensor, device: torch.device | str) -> torch.Tensor:
        if self.minibatch and world.process_count() > 1:
            return marking.from_local(t, self.mesh._grid, _by_name(self.mesh, self.partition_spec))
        return mark_sharding(t.to(device), self.mesh, self.partition_spec)
