"""transformers' `generate` lists by name the devices on which it takes its fast paths. These patches add this one."""

from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt

from torch_pjrt._private.patches import wrap
from torch_pjrt._shapes.formulas import rounded_up

Original = Callable[..., Any]
SHORTEST_STATIC_CACHE = 128


class _AsIfOnCuda(wrapt.ObjectProxy):
    device = torch.device("cuda")


def patch_generation(utils: ModuleType) -> None:
    """Older releases lack some of these paths."""
    mixin, stop_check = utils.GenerationMixin, getattr(utils, "DeferredStopCheck", None)
    if hasattr(mixin, "_valid_auto_compile_criteria"):
        wrap(mixin, "_valid_auto_compile_criteria", _may_compile)
    if hasattr(mixin, "_prepare_static_cache"):
        wrap(mixin, "_prepare_static_cache", _with_round_length)
    if stop_check is not None:
        wrap(stop_check, "is_supported", _may_stop_late, staticmethod)
        wrap(stop_check, "__init__", _with_pinned_slots)


def patch_models(modeling: ModuleType) -> None:
    if hasattr(modeling.PreTrainedModel, "_default_compile_config"):
        wrap(modeling.PreTrainedModel, "_default_compile_config", _with_static_shapes)


def patch_attention(attention: ModuleType) -> None:
    """With a mask, it would copy the cache once for each head that shares it."""
    if hasattr(attention, "use_gqa_in_sdpa"):
        wrap(attention, "use_gqa_in_sdpa", lambda original, mask, key, *rest: key.is_xla or original(mask, key, *rest))


def _may_compile(original: Original, model: Any, *args: Any, **kwargs: Any) -> bool:
    return original(_AsIfOnCuda(model) if model.device.type == "xla" else model, *args, **kwargs)


def _with_static_shapes(original: Original, model: Any) -> Any:
    """A graph with dynamic shapes would be recorded op by op."""
    config = original(model)
    if model.device.type == "xla":
        config.dynamic = False
    return config


def _with_round_length(
    original: Original,
    model: Any,
    cache_implementation: str,
    batch_size: int,
    max_cache_len: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Each length is a compile, so prompts of similar lengths share one."""
    if model.device.type == "xla":
        length = rounded_up(max(max_cache_len, SHORTEST_STATIC_CACHE), 4)
        longest = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or length
        max_cache_len = max(max_cache_len, min(length, longest))
    return original(model, cache_implementation, batch_size, max_cache_len, *args, **kwargs)


def _may_stop_late(original: Original, device: torch.device, *args: Any, **kwargs: Any) -> bool:
    """The host then records a token while the device runs the one before. On "mps" this needs no compiled step."""
    return original(torch.device("mps") if device.type == "xla" else device, *args, **kwargs)


def _with_pinned_slots(original: Original, check: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    original(check, input_ids, *args, **kwargs)
    if input_ids.is_xla:
        check.slots = deque((stop.pin_memory(), tokens.pin_memory(), event) for stop, tokens, event in check.slots)
