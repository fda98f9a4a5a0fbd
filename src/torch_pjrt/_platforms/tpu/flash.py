"""JAX's Pallas kernel for attention on a TPU. Only its private functions give and take a softmax's statistics."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_pjrt._lowering.attention.kernels import JaxKernel

_LANES = 128  # of a TPU's registers


class TpuFlash(JaxKernel):
    NAME, LOWERED_FOR = "JAX's kernel for a TPU", "tpu"

    def fits(self, query: Any, key: Any, mask: None) -> bool:
        """Its products have the precision of bfloat16."""
        is_whole = query.shape[2] % _LANES == key.shape[2] % _LANES == 0
        return is_whole and query.dtype == jnp.bfloat16 and query.shape[3] in (64, 128, 256)

    def forward(self, query: Array, key: Array, value: Array, is_causal: bool, scale: float) -> list[Array]:
        with jax.enable_x64(False):
            operands, options = self._arguments(query, key, value, is_causal, scale)
            out, total, largest = self._library()._flash_attention(*operands, True, *options)
        return [out, largest, total]

    def backward(
        self, grad: Array, results: Sequence[Array], query: Array, key: Array, value: Array, **given: Any
    ) -> list[Array]:
        out, largest, total = *results[:2], jnp.where(results[2] == 0, 1, results[2])  # as in the padding
        with jax.enable_x64(False):
            operands, options = self._arguments(query, key, value, **given)
            grads = self._library()._flash_attention_bwd(False, *options, (*operands, out, total, largest), grad)
        by_group = (x.reshape(*key.shape[:2], -1, *key.shape[2:]) for x in grads[1:3])
        return [grads[0], *(x.sum(2, np.float32).astype(x.dtype) for x in by_group)]

    def _arguments(self, query: Array, key: Array, value: Array, is_causal: bool, scale: float) -> tuple[Any, Any]:
        rows, columns = (int(np.gcd(x.shape[2], 4 * _LANES)) for x in (query, key))
        sides = dict.fromkeys(["q", "q_major_dkv", "q_dkv", "q_dq"], rows)
        sides |= dict.fromkeys(["k", "k_major", "k_major_dkv", "k_dkv", "k_major_dq", "k_dq"], columns)
        blocks = self._library().BlockSizes(block_b=1, **{f"block_{name}": side for name, side in sides.items()})
        repeated = functools.partial(jnp.repeat, repeats=query.shape[1] // key.shape[1], axis=1)
        return (query, repeated(key), repeated(value), None, None), (is_causal, scale, blocks, False)

    def _library(self) -> Any:
        return importlib.import_module("jax.experimental.pallas.ops.tpu.flash_attention")
