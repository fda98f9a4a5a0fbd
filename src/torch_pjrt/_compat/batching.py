"""transformers' continuous batching, which is written for a device that changes any bytes in place at no cost.

It keeps every layer's cache in one tensor of bytes, and builds each step's mask and indices by dozens of small writes
whose sizes never repeat. Here the host builds those, and the cache is one array that is updated by rows.
"""

import copy
import math
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

from torch_pjrt._device import module as xla
from torch_pjrt._private.internals import pytree
from torch_pjrt._private.patches import wrap

Original = Callable[..., Any]
TOKENS_OF_A_STEP = 512  # attention is dense over all the step's requests, and the host keeps a mask with this many rows
_HOST = torch.device("cpu")
_sized_for: ContextVar[torch.device | None] = ContextVar("sized_for", default=None)


def _memory(original: Original) -> tuple[Any, ...]:
    if (device := _sized_for.get()) is None:
        return original()
    used = xla.memory_allocated(device)  # free memory varies from run to run, and the cache's shape would with it
    return device, xla.get_device_properties(device).total_memory, used, used


def _resolve(original: Original, config: Any, cb_config: Any, workload_hints: Any, device: Any = None) -> Any:
    if device is not None and device.type == "xla":
        cb_config, device = copy.copy(cb_config), _HOST
        cb_config.max_batch_tokens = cb_config.max_batch_tokens or TOKENS_OF_A_STEP
    return original(config, cb_config, workload_hints, device)


def patch_waits(module: ModuleType) -> None:
    """Like each function here, it is patched where it is used, as that module may have imported it already."""
    wrap(module, "synchronize_device", lambda original, d: xla.synchronize(d) if d.type == "xla" else original(d))


def patch_manager(api: ModuleType) -> None:
    def size_cache(original: Original, manager: Any, *args: Any, **kwargs: Any) -> Any:
        token = _sized_for.set(manager.model.device if manager.model.device.type == "xla" else None)
        try:
            return original(manager, *args, **kwargs)
        finally:
            _sized_for.reset(token)

    wrap(api.ContinuousBatchingManager, "_run_probe_and_infer_num_sectors", size_cache)
    wrap(api, "get_device_and_memory_breakdown", _memory)
    wrap(api, "resolve_continuous_batching_config", _resolve)
    # Its probe would compile the largest batches on every start. The cache takes a smaller share of the memory instead.
    wrap(api, "pop_peak_memory", lambda original, device: None if device.type == "xla" else original(device))


def patch_inputs(inputs: ModuleType) -> None:
    def on_host(original: Original, *args: Any, **kwargs: Any) -> None:
        args, kwargs = pytree.tree_map_only(torch.device, lambda d: _HOST if d.type == "xla" else d, (args, kwargs))
        original(*args, **kwargs)

    wrap(inputs.ContinuousBatchingIOs, "__init__", on_host)


def patch_runner(runner: ModuleType) -> None:
    def step(original: Original, self: Any, model: Any, batch: dict[str, Any], *rest: Any) -> None:
        if self.cache.device.type == "xla":
            batch = pytree.tree_map_only(torch.Tensor, lambda each: each.to(self.cache.device), dict(batch))
        original(self, model, batch, *rest)

    wrap(runner.ModelRunner, "_forward_process_and_sample", step)
    patch_waits(runner)


def patch_allocator(allocator: ModuleType) -> None:
    def register(original: Original, self: Any, sector: int, used: int, cache: torch.Tensor, *rest: Any) -> None:
        original(self, sector, used, cache, *rest)
        if cache.is_xla and cache.nbytes % math.prod(self.cache_tensor.shape[2:], start=self.cache_dtype.itemsize) == 0:
            rows = cache.view(self.cache_dtype).view(-1, *self.cache_tensor.shape[2:])
            _leave_unwritten(rows, zeroed=2 * sector // rows[0].nbytes)
            self._kv_token_views = {
                layer: tuple(_LaterRows(rows, view) for view in views) for layer, views in self._kv_token_views.items()
            }

    wrap(allocator.FullAttentionCacheAllocator, "register_cache_tensor", register)


def _leave_unwritten(rows: torch.Tensor, zeroed: int) -> None:
    """Give the cache an array of its real dtype. Only its first, spare sectors are read before they are written."""
    from torch_pjrt._device.ops import transfer

    transfer.allocate(rows)
    rows[:zeroed].zero_()


class _LaterRows:
    """A layer's view of the cache. XLA would copy it out to index it, so its indices are moved instead."""

    def __init__(self, rows: torch.Tensor, view: torch.Tensor) -> None:
        self._rows, self._first = rows, len(rows) - len(view)

    def index_copy_(self, dim: int, index: torch.Tensor, source: torch.Tensor) -> None:
        self._rows.index_copy_(dim, index + self._first, source)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is not torch.index_select:
            return NotImplemented
        self, dim, index = args
        return self._rows.index_select(dim, index + self._first)
