"""cuDNN's attention as its manual describes it, for the CPU platform. So the code around it is checked with no GPU.

Where the manual promises nothing, this gives NaN.
"""

import contextlib
from unittest import mock

import jax.numpy as jnp
import numpy as np
from accelerators.compilers import CUDNN
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

_LARGEST_BIAS = 1e30


def _for_each_query_head(x, query):
    return jnp.repeat(x, query.shape[2] // x.shape[2], 2).astype(np.float32)


def _is_padding(key, key_lengths, mask_type):
    """As (batch, keys)."""
    lengths = key_lengths[:, None] if "PADDING" in mask_type.name else np.full((1, 1), key.shape[1])
    return jnp.arange(key.shape[1]) >= lengths


def _scores(query, key, bias, key_lengths, *, scale, mask_type, variadic_args, layout, dropout_rate, **_):
    assert layout == cudnn.AttentionLayout.BTNH.value and not dropout_rate
    scores = jnp.einsum("btnh,bsnh->bnts", query.astype(np.float32), _for_each_query_head(key, query)) * np.float32(
        scale
    )
    if variadic_args[0]:
        assert bias.dtype == query.dtype
        scores += jnp.where(abs(bias := bias.astype(np.float32)) < _LARGEST_BIAS, bias, np.nan)
    if "CAUSAL" in mask_type.name:
        scores = jnp.where(jnp.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    return jnp.where(_is_padding(key, key_lengths, mask_type)[:, None, None], -np.inf, scores)


def _forward(query, key, value, bias, _query_lengths, key_lengths, *_, is_training, **options):
    scores = _scores(query, key, bias, key_lengths, **options)
    largest = scores.max(3, keepdims=True)
    total = (weights := jnp.exp(scores - largest)).sum(3, keepdims=True)
    out = jnp.einsum("bnts,bsnh->btnh", weights / total, _for_each_query_head(value, query))
    return [out.astype(query.dtype), (largest + jnp.log(total))[..., 0]][: 1 + is_training]


def _backward(query, key, value, bias, _query_lengths, key_lengths, *rest, **options):
    logsumexp, out, grad = (x.astype(np.float32) for x in rest[4:7])
    weights = jnp.exp(_scores(query, key, bias, key_lengths, **options) - logsumexp[..., None])
    along = (out * grad).sum(3).swapaxes(1, 2)[..., None]
    scores_grad = weights * (jnp.einsum("btnh,bsnh->bnts", grad, _for_each_query_head(value, query)) - along)
    scores_grad *= np.float32(options["scale"])

    def for_keys(by_score, by_query):
        sums = jnp.einsum("bnts,btnh->bsnh", by_score, by_query.astype(np.float32))
        sums = sums.reshape(*key.shape[:3], -1, key.shape[3]).sum(3)
        return jnp.where(_is_padding(key, key_lengths, options["mask_type"])[..., None, None], np.nan, sums)

    query_grad = jnp.einsum("bnts,bsnh->btnh", scores_grad, _for_each_query_head(key, query))
    grads = [query_grad, for_keys(scores_grad, query), for_keys(weights, grad)]
    return [x.astype(query.dtype) for x in grads] + [jnp.full_like(bias, np.nan)] * options["variadic_args"][1]


@contextlib.contextmanager
def installed():
    """JAX then takes the machine for one with an H100."""
    mlir.register_lowering(cudnn._dot_product_attention_fwd_p, mlir.lower_fun(_forward), platform="cpu")
    mlir.register_lowering(cudnn._dot_product_attention_bwd_p, mlir.lower_fun(_backward), platform="cpu")
    version = CUDNN[0] * 10_000 + CUDNN[1] * 100 + CUDNN[2]
    with mock.patch.multiple(cudnn, check_cudnn_version=lambda: version, check_compute_capability=lambda _: True):
        yield
