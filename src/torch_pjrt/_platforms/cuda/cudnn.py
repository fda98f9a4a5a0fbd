"""cuDNN's attention, through `jax.nn.dot_product_attention`.

It gets no dropout. XLA draws that from a count of each kernel's own runs, which follows no generator, and which puts
the two passes out of step as soon as a forward pass runs without its backward pass.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.attention.kernels import JaxKernel
from torch_pjrt._lowering.attention.tiles import LARGEST_EXACT_LOGARITHM
from torch_pjrt._private import internals
from torch_pjrt._runtime import client

SHORTEST = 64
_LARGEST_WIDENED_MASK = 1 << 28  # in elements. cuDNN needs a row of the mask for each query.
_HUGE = 2.0**41  # JAX's own masks go no further, as cuDNN's arithmetic is not safe at the ends of the range
_SMALLEST_SWAMPING = 2.0**27  # float32 adds nothing below 8 to it


class _Call(NamedTuple):
    """A call as cuDNN takes it."""

    operands: list[Array]  # as (batch, length, heads, width)
    options: dict[str, Any]
    shift: Array | None = None  # what was taken off each query's row of the mask, or -inf if the row hides every key


class Cudnn(JaxKernel):
    NAME, LOWERED_FOR, TAKES_MASKS, TAKES_MESHES = "cuDNN", "cuda", True, True

    def is_enabled(self) -> bool:
        return internals.get_cudnn_sdp_enabled()

    def fits(self, query: Any, key: Any, mask: Any) -> bool:
        lengths = query.shape[2], key.shape[2]
        if query.dtype.itemsize != 2 or min(lengths) < SHORTEST or _is_before_ampere():
            return False
        if mask is None:
            return True
        is_small = mask.shape[2:] == lengths or math.prod((*mask.shape[:2], *lengths)) <= _LARGEST_WIDENED_MASK
        return is_small and mask.dtype in (bool, query.dtype)

    def forward(self, query: Array, *rest: Array, **options: Any) -> list[Array]:
        call = self._call(query, *rest, **options)
        leaves, _, (out_at, logarithm_at) = _pullback(call)
        out, largest = leaves[out_at].swapaxes(1, 2), leaves[logarithm_at]
        total = jnp.ones_like(largest)
        if call.shift is not None:
            is_blind, logarithm, largest = call.shift == -np.inf, largest, largest + call.shift
            total = jnp.where(is_blind, 0, lax.exp(logarithm - (largest - call.shift)))
            out = jnp.where(is_blind[..., None], 0, out)
        return [x[:, :, : query.shape[2]] for x in (out, largest, total)]

    def backward(self, grad: Array, results: Sequence[Array], *operands: Array, **options: Any) -> list[Array]:
        call = self._call(*operands, **options)
        grad, out, largest, total = (_extended(x, call.operands[0].shape[1]) for x in (grad, *results))
        logarithm = (largest if call.shift is None else largest - call.shift) + lax.log(total)
        # With these two replaced, nothing needs the forward pass that JAX has traced, and it is dropped.
        leaves, structure, (out_at, logarithm_at) = _pullback(call)
        leaves[out_at], leaves[logarithm_at] = out.swapaxes(1, 2), jnp.where(total == 0, _HUGE, logarithm)
        grads = jax.tree.unflatten(structure, leaves)(grad.swapaxes(1, 2))
        return [each.swapaxes(1, 2)[:, :, : x.shape[2]] for each, x in zip(grads, operands)]

    def _call(self, query: Array, key: Array, value: Array, mask: Array | None = None, **options: Any) -> _Call:
        lengths, shift, true_lengths = (query.shape[2], key.shape[2]), None, options.pop("lengths", None)
        # JAX refuses odd lengths.
        query, key, value = (_extended(x, x.shape[2] + x.shape[2] % 2) for x in (query, key, value))
        if mask is not None:
            options["bias"], shift = _as_bias(mask, lengths, query.dtype, options["is_causal"])
            if mask.dtype != bool:  # in torch, a row of huge numbers swamps the scores, so its keys weigh the same
                query = query * (abs(shift) < _SMALLEST_SWAMPING)[..., None].astype(query.dtype)
        elif not options["is_causal"] and (true_lengths is not None or lengths[1] % 2):
            keys = lengths[1] if true_lengths is None else true_lengths.ravel()[1]
            options["key_value_seq_lengths"] = jnp.full(len(query), keys, np.int32)
        return _Call([x.swapaxes(1, 2) for x in (query, key, value)], options, shift)


def _is_before_ampere() -> bool:
    """Only a run would show that cuDNN has no kernel for such a GPU."""
    return getattr(client.devices()[0], "compute_capability", "").startswith(("5.", "6.", "7."))


def _extended(x: Array, length: int) -> Array:
    return jnp.pad(x, [(0, length - size if axis == 2 else 0) for axis, size in enumerate(x.shape)])


def _as_bias(mask: Array, lengths: tuple[int, int], dtype: np.dtype, is_causal: bool) -> tuple[Array, Array]:
    """Return finite numbers for even lengths, with the largest of each row near zero, and each row's shift."""
    bias = jnp.where(mask, np.float32(0), -np.inf) if mask.dtype == bool else mask.astype(np.float32)
    bias = jnp.broadcast_to(bias, (*mask.shape[:2], *lengths))
    bias = jnp.where(jnp.tri(*lengths, dtype=bool), bias, -np.inf) if is_causal else bias
    bias = jnp.pad(bias, [(0, 0), (0, 0), *((0, length % 2) for length in lengths)], constant_values=-np.inf)
    largest = bias.max(3, keepdims=True)
    shift = jnp.where(abs(largest) > LARGEST_EXACT_LOGARITHM, largest, 0)
    bias = jnp.where(shift == -np.inf, 0, bias - shift)
    return jnp.maximum(bias, -min(_HUGE, 2.0 ** (jnp.finfo(dtype).maxexp - 1))).astype(dtype), shift[..., 0]


def _pullback(call: _Call) -> tuple[list[Array], Any, tuple[int, int]]:
    """Return what JAX keeps for the backward pass, as a flat tree, and where the result and the logsumexp are in it.

    JAX gives the logsumexp in float32 nowhere else, and has no public function that takes it.
    """
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **call.options)
    out, pullback = jax.vjp(attend, *call.operands)
    leaves, structure = jax.tree.flatten(pullback)
    given = {id(each) for each in (*call.operands, *call.options.values())}
    batch, length, heads, _ = out.shape

    def place_of(shape: tuple[int, ...], dtype: Any) -> int:
        places = [at for at, x in enumerate(leaves) if id(x) not in given and (x.shape, x.dtype) == (shape, dtype)]
        if len(places) != 1:
            raise NotImplementedError(f"this release of JAX keeps {len(places)} arrays of the shape {shape}, not one")
        return places[0]

    return leaves, structure, (place_of(out.shape, out.dtype), place_of((batch, heads, length), np.float32))
