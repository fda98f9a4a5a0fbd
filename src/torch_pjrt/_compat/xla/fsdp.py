"""torch_xla's FSDP wrapper for SPMD, and the policies that choose which inner modules get a wrapper too."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import wrap

from torch_pjrt._compat.xla import meshes
from torch_pjrt._distributed import shards

Policy = Callable[..., bool]


def _as_in_torch_xla(policy: Policy) -> Policy:
    """torch has another name for `unwrapped_params`."""
    return lambda module, recurse, unwrapped_params, **options: policy(module, recurse, unwrapped_params, **options)


always_wrap_policy = wrap.always_wrap_policy
lambda_auto_wrap_policy = _as_in_torch_xla(wrap.lambda_auto_wrap_policy)
size_based_auto_wrap_policy = _as_in_torch_xla(wrap.size_based_auto_wrap_policy)
transformer_auto_wrap_policy = _as_in_torch_xla(wrap.transformer_auto_wrap_policy)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _wrap_children(module: nn.Module, policy: Policy, wrapper: Callable[[nn.Module], nn.Module]) -> int:
    """Innermost first. Return how many of the module's weights are now inside a wrapper."""
    wrapped = 0
    for name, child in module.named_children():
        if policy(module=child, recurse=True, unwrapped_params=_size(child)):
            inner = _wrap_children(child, policy, wrapper)
            if policy(module=child, recurse=False, unwrapped_params=_size(child) - inner):
                inner = _size(child)
                setattr(module, name, wrapper(child))
            wrapped += inner
    return wrapped


class Wrapper(nn.Module):
    def __init__(self, module: nn.Module, policy: Policy | None, wrapper: Any, **inherited: Any) -> None:
        if isinstance(module, Wrapper):
            raise RuntimeError("This module is already wrapped with FSDP. Wrap inner modules first, and each once.")
        if type(module).forward is nn.Module.forward and "forward" not in vars(module):
            raise RuntimeError(f"FSDP wraps a module that is called, but {type(module).__name__} has no forward.")
        super().__init__()
        if policy is not None and policy(module=module, recurse=True, unwrapped_params=_size(module)):
            _wrap_children(module, policy, functools.partial(wrapper or type(self), **inherited))
        self._orig_module = module

    @property
    def module(self) -> nn.Module:
        return self._orig_module

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("_orig_module"), name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]


class SpmdFullyShardedDataParallel(Wrapper):
    """Splits each parameter that has no sharding yet, and the output's first dimension, over the axis "fsdp"."""

    def __init__(
        self,
        module: nn.Module,
        *,
        mesh: meshes.Mesh | None = None,
        shard_output: Callable[[Any, meshes.Mesh], Any] | None = None,
        auto_wrap_policy: Policy | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        if (mesh := mesh or meshes.get_global_mesh()) is None:
            raise ValueError("FSDP needs a mesh. Pass one, or call set_global_mesh.")
        axes = (extra_data_axis, "fsdp") if extra_data_axis else ("fsdp",)
        if missing := [axis for axis in axes if axis not in mesh.axis_names]:
            raise ValueError(f"FSDP needs the mesh to have an axis named {missing[0]!r}, but it has {mesh.axis_names}.")
        super().__init__(module, auto_wrap_policy, auto_wrapper_callable, mesh=mesh, shard_output=shard_output)
        self._mesh, self._shard_output = mesh, shard_output or functools.partial(_split_batch, axes)
        for parameter in module.to("xla").parameters():
            if shards.layout(parameter).mesh is None:
                even = [dim for dim, size in enumerate(parameter.shape) if size % mesh.shape()["fsdp"] == 0]
                split = max(even, key=parameter.size, default=None)
                meshes.mark_sharding(parameter, mesh, ["fsdp" if d == split else None for d in range(parameter.ndim)])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        self._shard_output(output, self._mesh)
        return output


def _split_batch(axes: tuple[str, ...], output: Any, mesh: meshes.Mesh) -> None:
    first = output[0] if isinstance(output, tuple) and output else output
    if not isinstance(first, Tensor):
        raise RuntimeError(f"FSDP cannot shard an output of type {type(output).__name__}. Pass shard_output.")
    meshes.mark_sharding(first, mesh, [axes, *[None] * first.ndim][: first.ndim])
