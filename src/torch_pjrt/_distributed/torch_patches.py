"""What DTensor, fully_shard, DDP and SyncBatchNorm need in order to use the device. Nothing changes for another."""

import functools
import types
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import torch
import torch.distributed as dist

from torch_pjrt._device.patches import _warn_missing, after_import, wrap

Original = Callable[..., Any]
_STATE_BYTES, _STATE_HEADER_BYTES = 24, 8  # after its header, a generator's state is laid out as CUDA's
_fsdp_kernels = torch.library.Library("fsdp", "IMPL")


def install() -> None:
    after_import("torch.distributed.device_mesh", _patch_mesh)
    after_import("torch.distributed.tensor._api", _patch_distributing)
    after_import("torch.distributed.tensor._random", _patch_random_state)
    after_import("torch.distributed.fsdp._fully_shard._fsdp_collectives", _register_fsdp_kernels)
    after_import("torch.distributed.fsdp._fully_shard._fsdp_init", _patch_default_mesh)
    wrap(torch.nn.SyncBatchNorm, "forward", _normalize_across_ranks)
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _replicate_on_own_device)


def _with_literal(function: Any, old: str, new: str) -> CodeType:
    """For a device's name in the middle of a long function with no hook, which a wrapper would have to repeat."""
    code = function.__code__
    if old not in code.co_consts:
        _warn_missing(function.__qualname__)
    return code.replace(co_consts=tuple(new if each == old else each for each in code.co_consts))


def _skip_branch_for_torch_xla(function: Any) -> None:
    function.__code__ = _with_literal(function, "xla", "torch_xla")


def _patch_mesh(device_mesh: ModuleType) -> None:
    def set_up(original: Original, mesh: Any) -> Any:
        if mesh.device_type == "xla" and not dist.is_initialized():
            dist.init_process_group("xla")  # torch would start gloo
        return original(mesh)

    _skip_branch_for_torch_xla(device_mesh.DeviceMesh.__init__)
    wrap(device_mesh.DeviceMesh, "_setup_world_group_and_device", set_up)


def _patch_default_mesh(fsdp_init: ModuleType) -> None:
    """Given no mesh, `fully_shard` makes one on torch's accelerator, and would move the model to the CPU."""

    def make(original: Original, device_type: str, *args: Any, **kwargs: Any) -> Any:
        return original("xla" if "xla" in dist.get_backend() else device_type, *args, **kwargs)

    wrap(fsdp_init, "init_device_mesh", make)


def _patch_distributing(api: ModuleType) -> None:
    _skip_branch_for_torch_xla(api.distribute_tensor)
    _skip_branch_for_torch_xla(api.distribute_module)


def _patch_random_state(random: ModuleType) -> None:
    def parse(original: Original, parsed: Any, state: torch.Tensor) -> None:
        original(parsed, state)
        parsed._whole = parsed._state
        if parsed._whole.numel() == _STATE_BYTES:
            parsed._state = parsed._whole[_STATE_HEADER_BYTES:]

    def get_state(original: Original, tracker: Any) -> torch.Tensor:
        """torch would move it to the device and read it back, for each random op."""
        return tracker._device_handle.get_rng_state() if tracker._device.type == "xla" else original(tracker)

    wrap(random._PhiloxState, "__init__", parse)
    random._PhiloxState.state = property(lambda parsed: parsed._whole)
    wrap(random.OffsetBasedRNGTracker, "_get_device_state", get_state)


def _register_fsdp_kernels(_: ModuleType) -> None:
    """They are torch code, which is registered for a fixed list of devices."""
    for name in ("all_gather_copy_in", "split_with_sizes_copy", "chunk_cat"):
        operator = getattr(torch.ops.fsdp, name).default
        _fsdp_kernels.impl(name, functools.partial(operator._op_dk, torch._C.DispatchKey.CPU), "XLA")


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
    return types.FunctionType(_with_literal(forward, "hpu", "xla"), names)
