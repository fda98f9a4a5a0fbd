"""What DTensor, fully_shard, DDP and SyncBatchNorm need in order to use the device. Nothing changes for another."""

import functools
import types
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from torch_pjrt._private import internals, patches

Original = Callable[..., Any]
_STATE_BYTES, _STATE_HEADER_BYTES = 24, 8  # after its header, a generator's state is laid out as CUDA's
_fsdp_kernels = torch.library.Library("fsdp", "IMPL")


def install() -> None:
    mesh, api = "torch.distributed.device_mesh:DeviceMesh", "torch.distributed.tensor._api"
    for target in (f"{mesh}.__init__", f"{api}:distribute_tensor", f"{api}:distribute_module"):
        patches.rename_literal(target, "xla", "torch_xla")
    patches.apply(f"{mesh}._setup_world_group_and_device", _set_up_world)
    random = "torch.distributed.tensor._random"
    patches.apply(f"{random}:_PhiloxState.__init__", _parse_random_state)
    patches.change(
        f"{random}:_PhiloxState.state", lambda owner, name: setattr(owner, name, property(lambda s: s._whole))
    )
    patches.apply(f"{random}:OffsetBasedRNGTracker._get_device_state", _get_random_state)
    patches.after_import("torch.distributed.fsdp._fully_shard._fsdp_collectives", _register_fsdp_kernels)
    patches.apply("torch.distributed.fsdp._fully_shard._fsdp_init:init_device_mesh", _make_default_mesh)
    patches.apply("torch.nn:SyncBatchNorm.forward", _normalize_across_ranks)
    patches.apply("torch.nn.parallel:DistributedDataParallel.__init__", _replicate_on_own_device)


def _set_up_world(original: Original, mesh: Any) -> Any:
    if mesh.device_type == "xla" and not dist.is_initialized():
        dist.init_process_group("xla")  # torch would start gloo
    return original(mesh)


def _make_default_mesh(original: Original, device_type: str, *args: Any, **kwargs: Any) -> Any:
    """Given no mesh, `fully_shard` makes one on torch's accelerator, and would move the model to the CPU."""
    return original("xla" if "xla" in dist.get_backend() else device_type, *args, **kwargs)


def _parse_random_state(original: Original, parsed: Any, state: torch.Tensor) -> None:
    original(parsed, state)
    parsed._whole = parsed._state
    if parsed._whole.numel() == _STATE_BYTES:
        parsed._state = parsed._whole[_STATE_HEADER_BYTES:]


def _get_random_state(original: Original, tracker: Any) -> torch.Tensor:
    """torch would move it to the device and read it back, for each random op."""
    return tracker._device_handle.get_rng_state() if tracker._device.type == "xla" else original(tracker)


def _register_fsdp_kernels(_: ModuleType) -> None:
    """They are torch code, which is registered for a fixed list of devices."""
    _fsdp_kernels.impl("all_gather_copy_in", _join_shards, "XLA")
    for name in ("split_with_sizes_copy", "chunk_cat"):
        operator = getattr(torch.ops.fsdp, name).default
        _fsdp_kernels.impl(name, functools.partial(internals.call_kernel, operator, internals.DispatchKey.CPU), "XLA")


def _join_shards(shards: list[torch.Tensor], output: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """torch would write them into the output, at a place that differs between the ranks."""
    return torch.cat([shard.detach().to(output.device, output.dtype) for shard in shards]), output


def _replicate_on_own_device(
    original: Original, self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kw: Any
) -> None:
    """Scripts and Accelerate give `device_ids=[local_rank]`, but each process numbers its own devices from 0."""
    first = next(module.parameters(), None) if device_ids and len(device_ids) == 1 else None
    if first is not None and first.is_xla:
        device_ids, output_device = [first.device], first.device
    original(self, module, device_ids, output_device, *args, **kw)


def _normalize_across_ranks(original: Original, module: torch.nn.Module, input: torch.Tensor) -> torch.Tensor:
    return (_forward_on_xla(original) if input.is_xla else original)(module, input)


@functools.cache
def _forward_on_xla(forward: Any) -> Original:
    from torch_pjrt._distributed.batch_norm import SyncBatchNorm

    names = {**forward.__globals__, "sync_batch_norm": SyncBatchNorm}
    return types.FunctionType(patches.with_literal(forward, "hpu", "xla"), names)
