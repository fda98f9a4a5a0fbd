"""torch_xla's meshes and partition specs, over those of torch_pjrt.spmd."""

import warnings
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental import mesh_utils

from torch_pjrt._compat.xla import devices, world
from torch_pjrt._device.sharding import Axes
from torch_pjrt._distributed import marking, meshes, shards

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


class HybridMesh(Mesh):
    """Each axis spans devices within a slice, by `ici_mesh_shape`, times slices, by `dcn_mesh_shape`."""

    def __init__(
        self,
        *,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        world.start()
        inner, outer = tuple(ici_mesh_shape), tuple(dcn_mesh_shape or [1] * len(ici_mesh_shape))
        slices = len({getattr(device, "slice_index", 0) for device in jax.devices()})
        if len(inner) != len(outer) or np.prod(outer) != slices:
            raise ValueError(f"dcn_mesh_shape must have {len(inner)} axes for {slices} slices in all, but is {outer}.")
        grid = (
            mesh_utils.create_hybrid_device_mesh(inner, outer) if slices > 1 else mesh_utils.create_device_mesh(inner)
        )
        self.ici_mesh_shape, self.dcn_mesh_shape = inner, outer
        super().__init__([jax.devices().index(device) for device in grid.flat], grid.shape, axis_names)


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


class _MarkBothWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: torch.Tensor, mesh: Mesh, partition_spec: Sequence[Any]) -> torch.Tensor:
        ctx.sharding = mesh, partition_spec
        return mark_sharding(t.clone(), mesh, partition_spec)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _MarkBothWays.apply(grad, *ctx.sharding), None, None


def mark_sharding_with_gradients(t: torch.Tensor, mesh: Mesh, partition_spec: Sequence[Any]) -> torch.Tensor:
    """Return a copy with this sharding, which the gradient that flows back through it gets too."""
    return _MarkBothWays.apply(t, mesh, partition_spec)


def clear_sharding(t: torch.Tensor) -> torch.Tensor:
    """Give each device of the tensor's mesh all of it."""
    found = shards.layout(t)
    if len(places := list(found._boxes)) < 2:
        return t
    axes = found.mesh or {"all": len(places)}  # XLA can choose a layout that has no mesh
    grid = meshes.Mesh(list(axes.values()), list(axes), places)
    return marking.mark_sharding(t, grid, [None] * t.ndim)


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
