"""A grid of devices with named axes, and the specs that lay tensors out on it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental import mesh_utils

from torch_pjrt._device import module
from torch_pjrt._device.sharding import Axes


class Mesh:
    """The devices of all processes, as a grid of this shape with a name for each axis.

    `devices` picks some of them instead, by their place among all, in the grid's row-major order.
    """

    def __init__(self, shape: Sequence[int], axis_names: Sequence[str], devices: Sequence[int] | None = None) -> None:
        self.shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.axis_names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
        if not self.shape or not all(isinstance(size, int | np.integer) and size > 0 for size in self.shape):
            raise ValueError(f"Mesh: expected a shape of positive integers, got {self.shape}")
        if len({name for name in self.axis_names if isinstance(name, str)}) != len(self.axis_names):
            raise ValueError(f"Mesh: expected distinct strings as axis names, got {self.axis_names}")
        if len(self.axis_names) != len(self.shape):
            raise ValueError(
                f"Mesh: the shape {self.shape} has {len(self.shape)} axes, "
                f"but got {len(self.axis_names)} names: {self.axis_names}"
            )
        self._mesh = jax.sharding.Mesh(_grid(self.shape, devices), self.axis_names)

    def __repr__(self) -> str:
        return f"Mesh({self.shape}, {self.axis_names})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._mesh == other._mesh

    def __hash__(self) -> int:
        return hash(self._mesh)


def device_count() -> int:
    """Return the number of devices in all processes together."""
    module.device_count()  # starts the device
    return jax.device_count()


def _grid(shape: tuple[int, ...], chosen: Sequence[int] | None) -> np.ndarray:
    count, needed = device_count(), math.prod(shape)
    if chosen is None:
        if needed != count:
            raise ValueError(f"Mesh: the shape {shape} takes {needed} devices, but there are {count}")
        return mesh_utils.create_device_mesh(shape)  # follows the links between TPUs
    places = [int(place) for place in chosen]
    if places != list(chosen) or len(places) != needed or len(set(places) & set(range(count))) != needed:
        raise ValueError(f"Mesh: the shape {shape} takes {needed} distinct devices of the {count}, but got {chosen}")
    return np.array(jax.devices())[places].reshape(shape)


def names_in(axes: Axes) -> tuple[str, ...]:
    return () if axes is None else tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def parts(mesh: Mesh, axes: Axes) -> int:
    """Return the number of parts that these axes split a dimension into."""
    return math.prod(mesh._mesh.shape[name] for name in names_in(axes))


def checked_spec(mesh: Mesh, spec: Any, ndim: int, subject: str) -> tuple[Axes, ...]:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"{subject}: expected an spmd.Mesh, got {type(mesh).__name__}")
    if not isinstance(spec, tuple | list | jax.sharding.PartitionSpec):
        raise TypeError(f"{subject}: expected the spec to be a tuple with an entry for each dimension, got {spec!r}")
    if len(spec) != ndim:
        raise ValueError(f"{subject}: the tensor has {ndim} dimensions, but the spec {spec} has {len(spec)} entries")
    used = [name for axes in spec for name in names_in(axes)]
    for name in used:
        if name not in mesh.axis_names:
            raise ValueError(f"{subject}: the spec {spec} names the axis {name!r}, which {mesh} does not have")
        if used.count(name) > 1:
            raise ValueError(f"{subject}: the spec {spec} uses the axis {name!r} of {mesh} more than once")
    return tuple(names if len(names) > 1 else names[0] if names else None for names in map(names_in, spec))


def require_even(mesh: Mesh, spec: Sequence[Axes], shape: torch.Size, subject: str) -> None:
    for dim, (size, axes) in enumerate(zip(shape, spec)):
        if size % parts(mesh, axes):
            raise ValueError(
                f"{subject}: dimension {dim} of the shape {tuple(shape)} has size {size}, "
                f"which does not divide into the {parts(mesh, axes)} parts of {axes!r} in {mesh}"
            )
