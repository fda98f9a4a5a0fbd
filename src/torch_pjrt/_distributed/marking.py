"""Lays tensors and modules out on a mesh."""

import fnmatch
import functools
from collections.abc import Mapping, Sequence
from typing import TypeVar

import jax
import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_pjrt._device import arrays, module, sharding
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._device.sharding import Axes
from torch_pjrt._distributed import meshes, shards
from torch_pjrt._distributed.meshes import Mesh
from torch_pjrt._runtime import client

T = TypeVar("T", bound=torch.Tensor)
M = TypeVar("M", bound=torch.nn.Module)
_gradient_hooks = WeakIdKeyDictionary()


@hidden_from_dynamo
def mark_sharding(tensor: T, mesh: Mesh, spec: Sequence[Axes]) -> T:
    """Split `tensor` over `mesh`, in place, and return it. Its shape and values stay as they are.

    `spec` has an entry for each dimension: the axis to split it over, a tuple of axes, or None.
    A parameter's gradient and optimizer state are split in the same way.
    """
    _apply(tensor, mesh, _checked(tensor, mesh, spec, "mark_sharding"))
    return tensor


def shard_module(model: M, mesh: Mesh, rules: Mapping[str, Sequence[Axes]] | None = None, *, fsdp: Axes = None) -> M:
    """Lay out each parameter of `model` on `mesh`, and return the model.

    `rules` maps patterns of names, such as "*.q_proj.weight", to specs; the first match counts.
    With `fsdp`, each parameter's first remaining dimension that divides evenly is split over
    that axis. What neither of them splits is replicated.
    """
    rules = rules or {}
    if not isinstance(model, torch.nn.Module) or not isinstance(rules, Mapping):
        raise TypeError(f"shard_module takes a module and a dict of rules, but got {type(model)} and {type(rules)}")
    meshes.checked_spec(mesh, [fsdp], 1, "shard_module")
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern in rules:
        if not any(fnmatch.fnmatchcase(name, pattern) for name, _ in named):
            raise ValueError(f"shard_module: the pattern {pattern!r} matches no parameter's name")
    specs = {}
    for parameter in model.parameters():
        names = [name for name, other in named if other is parameter]
        matches = (spec for pattern, spec in rules.items() if any(fnmatch.fnmatchcase(n, pattern) for n in names))
        spec = list(_checked(parameter, mesh, next(matches, [None] * parameter.ndim), f"shard_module: {names[0]}"))
        free = [d for d, size in enumerate(parameter.shape) if spec[d] is None and size % meshes.parts(mesh, fsdp) == 0]
        if free and not any(set(meshes.names_in(axes)) & set(meshes.names_in(fsdp)) for axes in spec):
            spec[free[0]] = fsdp  # to gather along a later one, a GPU would transpose the weight and its state
        specs[parameter] = _checked(parameter, mesh, spec, f"shard_module: {names[0]}")
    for parameter, checked in specs.items():
        _apply(parameter, mesh, checked)
    return model


@hidden_from_dynamo
def from_local(local: torch.Tensor, mesh: Mesh, spec: Sequence[Axes]) -> torch.Tensor:
    """Return a tensor on `mesh` of which each process gives the part that its own devices hold.

    Processes whose devices hold the same part have to give the same values.
    """
    if not isinstance(local, torch.Tensor):
        raise TypeError(f"from_local: expected a tensor, got {type(local).__name__}")
    spec = meshes.checked_spec(mesh, spec, local.ndim, "from_local")
    if local.requires_grad:
        raise ValueError("from_local: the tensor requires a gradient, which would be lost. Detach it.")
    target = sharding.named(mesh._mesh, spec)
    boxes = shards.local_boxes(target, tuple(meshes.parts(mesh, axes) for axes in spec))
    for dim, (size, axes) in enumerate(zip(local.shape, spec)):
        held = len({box.offsets[dim] for box in boxes.values()})
        if size % held:
            raise ValueError(
                f"from_local: dimension {dim} of the shape {tuple(local.shape)} has size {size}, "
                f"which does not divide into this process's {held} parts of {axes!r} in {mesh}"
            )
    with jax.enable_x64(True):
        array = jax.make_array_from_process_local_data(target, shards.to_numpy(local.to("cpu", copy=True)))
    client.count_upload(local.nbytes)
    return arrays.from_array(array, module.current_device())


def _checked(tensor: torch.Tensor, mesh: Mesh, spec: Sequence[Axes], subject: str) -> tuple[Axes, ...]:
    if not isinstance(tensor, torch.Tensor) or not tensor.is_xla:
        found = f"one on {tensor.device}" if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise ValueError(f"{subject}: expected a tensor on the xla device, got {found}")
    checked = meshes.checked_spec(mesh, spec, tensor.ndim, subject)
    meshes.require_even(mesh, checked, tensor.shape, subject)
    if tensor.numel() and _as_whole(tensor, checked) is None:
        raise ValueError(
            f"{subject}: this tensor of shape {tuple(tensor.shape)} is a slice of a larger one, along a dimension "
            "that it is to be split on. Shard a clone() of it, or slice before moving it to the device."
        )
    return checked


def _as_whole(tensor: torch.Tensor, spec: Sequence[Axes]) -> tuple[torch.Tensor, Sequence[Axes]] | None:
    """Return a slice's base, and the spec that splits the slice as was asked. A sharding belongs to a storage."""
    if sharding.view_of(tensor).is_whole:
        return tensor, spec
    base = tensor._base
    if base is None or base.dtype != tensor.dtype or not sharding.view_of(base).is_whole:
        return None
    wanted = {step: axes for step, axes in zip(zip(tensor.shape, tensor.stride()), spec) if axes and step[1]}
    base_spec = [wanted.pop(step, None) for step in zip(base.shape, base.stride())]
    return None if wanted else (base, base_spec)


def _apply(tensor: torch.Tensor, mesh: Mesh, spec: tuple[Axes, ...]) -> None:
    _mark(tensor, mesh, spec)
    if tensor.is_leaf and tensor.requires_grad:
        if tensor in _gradient_hooks:
            _gradient_hooks.pop(tensor).remove()
        hook = functools.partial(_mark_gradient, mesh, spec, tensor.shape)
        _gradient_hooks[tensor] = tensor.register_post_accumulate_grad_hook(hook)
        hook(tensor)


def _mark(tensor: torch.Tensor, mesh: Mesh, spec: tuple[Axes, ...]) -> None:
    if tensor.numel() and (whole := _as_whole(tensor, spec)):
        sharding.mark(whole[0], mesh._mesh, whole[1])


@hidden_from_dynamo
def _mark_gradient(mesh: Mesh, spec: tuple[Axes, ...], shape: torch.Size, parameter: torch.Tensor) -> None:
    if parameter.grad is not None and parameter.grad.is_xla and parameter.grad.shape == shape:
        _mark(parameter.grad, mesh, spec)
