"""torch_xla's FSDP wrapper for one process on each device, over torch's `fully_shard`."""

import functools
import glob
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from torch_pjrt._compat.xla import fsdp, world

# They tune how torch_xla lays out and schedules the same computation.
_WITHOUT_EFFECT = {
    "coalesce_all_gather_ops",
    "disable_reshard_on_root",
    "execute_sharding_on_init",
    "flatten_parameters",
    "mark_step_on_finalization",
    "optimization_barrier_in_backward",
    "optimization_barrier_in_forward",
    "pin_layout_in_collective_ops",
    "shard_param_on_dim_0",
}


def _all_replicas() -> DeviceMesh:
    if world.is_spmd():
        raise RuntimeError("After use_spmd(), the wrapper to use is SpmdFullyShardedDataParallel.")
    world.start()
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, "xla")


def _not_yet_wrapped(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, fsdp.Wrapper):
        yield module
        for child in module.children():
            yield from _not_yet_wrapped(child)


class XlaFullyShardedDataParallel(fsdp.Wrapper):
    """Each replica keeps some rows of each parameter. The backward pass averages the gradients."""

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        *,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        fp32_reduce_scatter: bool = False,
        auto_wrap_policy: fsdp.Policy | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], None] | None = None,
        **others: Any,
    ) -> None:
        if unknown := [name for name, value in others.items() if name not in _WITHOUT_EFFECT and value is not None]:
            raise NotImplementedError(f"XlaFullyShardedDataParallel has no {unknown[0]}. Use torch's fully_shard.")
        mesh = _all_replicas()
        super().__init__(
            module,
            auto_wrap_policy,
            auto_wrapper_callable,
            reshard_after_forward=reshard_after_forward,
            compute_dtype=compute_dtype,
            buffer_dtype=buffer_dtype,
            fp32_reduce_scatter=fp32_reduce_scatter,
            param_init_fn=param_init_fn,
        )
        if any(parameter.is_meta for parameter in module.parameters()):
            if param_init_fn is None:
                raise ValueError("The module has parameters on the meta device. Pass param_init_fn to create them.")
            param_init_fn(module)
        for part in _not_yet_wrapped(module):
            for name, buffer in part.named_buffers(recurse=False):
                if buffer.is_floating_point():
                    setattr(part, name, buffer.to(buffer_dtype or compute_dtype or buffer.dtype))
        precision = MixedPrecisionPolicy(compute_dtype, torch.float32 if fp32_reduce_scatter else None)
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard_after_forward, mp_policy=precision)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        norm = nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def get_shard_metadata(self) -> dict[str, int]:
        return {"rank": world.global_ordinal(), "world_size": world.world_size()}


def consolidate_sharded_model_checkpoints(
    ckpt_prefix: str, ckpt_suffix: str = "*.pth", save_path: str = "", save_model: bool = True
) -> tuple[dict[str, Tensor], str]:
    """Return the bare module's state, from each replica's file with the keys "model" and "shard_metadata"."""
    load = functools.partial(torch.load, map_location="cpu", weights_only=False)
    saved = [each for each in map(load, glob.glob(ckpt_prefix + ckpt_suffix)) if "shard_metadata" in each]
    if not saved:
        raise FileNotFoundError(f"No file that matches {ckpt_prefix + ckpt_suffix} has a shard_metadata.")
    saved.sort(key=lambda each: each["shard_metadata"]["rank"])
    ranks, size = [each["shard_metadata"]["rank"] for each in saved], saved[0]["shard_metadata"]["world_size"]
    if ranks != list(range(size)):
        raise ValueError(f"Expected one file from each of {size} replicas, but found those of {ranks}.")
    whole = {}
    for name, first in saved[0]["model"].items():
        is_split = isinstance(first, DTensor)
        joined = torch.cat([each["model"][name]._local_tensor for each in saved]) if is_split else first
        whole[name.replace("_orig_module.", "")] = joined
    if save_model:
        torch.save({"model": whole}, save_path := save_path or f"{ckpt_prefix}_consolidated.pth")
    return whole, save_path
