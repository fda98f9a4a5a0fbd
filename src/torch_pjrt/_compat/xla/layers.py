"""Checkpointing, scans and attention, in plain torch."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from torch_pjrt._compat.xla import meshes
from torch_pjrt._private.internals import pytree


def checkpoint(function: Callable[..., Any], *args: Any, use_reentrant: bool = True, **options: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=use_reentrant, **options)


def checkpoint_module(module: nn.Module) -> nn.Module:
    module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    return module


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, partition_fn: Any = None, is_fn_pure: bool = False
) -> tuple[Any, Any]:
    """Call `fn(carry, x)` on each slice of `xs`. Return the last carry, and the other results stacked."""
    if not callable(fn):
        raise ValueError(f"scan: fn must be callable, but is {fn!r}.")
    leaves, structure = pytree.tree_flatten(xs)
    lengths = sorted({len(leaf) for leaf in leaves})
    if len(lengths) != 1 or not lengths[0]:
        raise ValueError(f"scan: xs must have tensors of one length that is not 0, but has the lengths {lengths}.")
    carry, results = init, []
    for slices in zip(*(leaf.unbind() for leaf in leaves)):
        carry, result = fn(carry, pytree.tree_unflatten(slices, structure))
        results.append(result)
    return carry, pytree.tree_map(lambda *each: None if each[0] is None else torch.stack(each), *results)


def scan_layers(
    layers: Iterable[nn.Module], input_data: Any, partition_fn: Any = None, is_layer_pure: bool = False
) -> Any:
    return functools.reduce(lambda data, layer: layer(data), layers, input_data)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: Tensor | None = None,
    partition_spec: Sequence[Any] | None = None,
    mesh: meshes.Mesh | None = None,
) -> Tensor:
    """Unlike in torch, the default scale is 1, and the bias `ab` is scaled with the scores."""
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise ValueError("flash_attention: give both q_segment_ids and kv_segment_ids, or neither.")
    if partition_spec is not None:
        if (mesh := mesh or meshes.get_global_mesh()) is None:
            raise ValueError("flash_attention: a partition_spec needs a mesh, or a global one.")
        q, k, v = (meshes.mark_sharding_with_gradients(each, mesh, partition_spec) for each in (q, k, v))
    mask = None if ab is None else (ab * sm_scale).to(q.dtype)
    if q_segment_ids is not None and kv_segment_ids is not None:
        mask = _restricted(mask, q_segment_ids[:, None, :, None] == kv_segment_ids[:, None, None, :])
    if causal and mask is not None:  # torch takes only one of the two
        mask, causal = _restricted(mask, q.new_ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()), False
    return nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=sm_scale)


def _restricted(mask: Tensor | None, allowed: Tensor) -> Tensor:
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == torch.bool else mask.where(allowed, -torch.inf)
