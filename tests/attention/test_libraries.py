"""Each platform's fused kernel. Those of accelerators are only lowered."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import NamedSharding, PartitionSpec
from support import assert_matches_cpu

from torch_pjrt._lowering.attention import cpu_flash, forms
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.cpu import library
from torch_pjrt._runtime import client, tuning

pytestmark = pytest.mark.cpu_platform


@pytest.mark.parametrize(
    ("shapes", "dtype", "is_causal"),
    [
        ([(3, 4, 9, 8), (3, 2, 9, 8)], torch.float32, True),
        ([(2, 6, 5, 8), (2, 3, 11, 8), (2, 1, 5, 11)], torch.bfloat16, False),
        ([(1, 4, 5, 8), (1, 1, 11, 8), (4, 1, 11)], torch.float64, False),
    ],
)
def test_the_cpus_kernel(shapes, dtype, is_causal, monkeypatch):
    pieces, run = [], library.run
    monkeypatch.setattr(cpu_flash, "LEAST_FLOPS", 0)
    monkeypatch.setattr(cpu_flash, "LEAST_ROWS", 2)
    monkeypatch.setattr(library, "LEAST_FLOPS_OF_A_PIECE", 1)
    monkeypatch.setattr(tuning, "threads", lambda: 3)
    monkeypatch.setattr(library, "run", lambda *arguments: pieces.append(arguments) or run(*arguments))
    masks = [(torch.rand(shape) < 0.7).index_fill(0, torch.tensor(1), False) for shape in shapes[2:]]
    tensors = [torch.randn(shape, dtype=dtype) for shape in (*shapes[:2], shapes[1])]
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=is_causal, enable_gqa=True)
    assert_matches_cpu(
        attend, *tensors, *(mask.expand(1, *mask.shape[-3:]) if mask.ndim < 4 else mask for mask in masks), grad=True
    )
    assert len(pieces) == 2


def test_a_learned_mask_that_hides_a_whole_row(monkeypatch):
    monkeypatch.setattr(cpu_flash, "LEAST_FLOPS", 0)
    mask = torch.randn(1, 1, 5, 5).index_fill(2, torch.tensor(1), torch.finfo().min)
    assert_matches_cpu(F.scaled_dot_product_attention, *torch.randn(3, 1, 2, 5, 8), mask, grad=True)


@pytest.mark.parametrize(
    ("platform", "target", "kernel"), [("gpu", "cuda", "custom_call @__cudnn$fmha"), ("tpu", "tpu", "@tpu_custom_call")]
)
def test_an_accelerators_kernels_lower(platform, target, kernel, monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: True)
    op = Context((), None, jax.lax.Precision.HIGHEST, platform, None)

    def both_passes(*operands):
        arguments = *operands, None, None, None, 0.0, True, None, True
        results = forms.forward(op, *arguments)
        return results, forms.backward(op, *arguments, results[0], results, False)

    def kernels(dtype, sharding=None):
        operands = [jax.ShapeDtypeStruct((4, heads, 256, 64), dtype, sharding=sharding) for heads in (4, 2, 2)]
        with client.numerics():
            return jax.jit(both_passes).trace(*operands).lower(lowering_platforms=(target,)).as_text().count(kernel)

    assert kernels(jnp.bfloat16) == (2 if platform == "gpu" else 3)
    assert kernels(jnp.float32) == 0
    mesh = jax.sharding.Mesh(jax.devices(), "batch")
    assert kernels(jnp.bfloat16, NamedSharding(mesh, PartitionSpec("batch"))) == 0
