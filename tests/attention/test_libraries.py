"""Each platform's fused kernel. Those of accelerators are only lowered."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from accelerators import cudnn_model
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import NamedSharding, PartitionSpec
from support import assert_matches_cpu

from torch_pjrt._lowering.attention import forms, kernels
from torch_pjrt._lowering.context import Context
from torch_pjrt._platforms.cpu import flash as cpu_flash
from torch_pjrt._platforms.cpu import library
from torch_pjrt._platforms.cpu import threads as cpu_threads
from torch_pjrt._runtime import client
from torch_pjrt._runtime.platform import named

pytestmark = pytest.mark.cpu_platform
_TARGETS = {"gpu": "cuda", "tpu": "tpu"}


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
    monkeypatch.setattr(cpu_threads, "count", lambda: 3)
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


@pytest.fixture
def lowered_attention(monkeypatch):
    def lower(platform, dtype, sharding=None, width=64):
        monkeypatch.setattr(client, "platform", functools.partial(named, platform))
        op = Context((), None, jax.lax.Precision.HIGHEST, None)

        def both_passes(*operands):
            arguments = *operands, None, None, None, 0.0, True, None, True
            results = forms.forward(op, *arguments)
            return results, forms.backward(op, *arguments, results[0], results, False)

        operands = [jax.ShapeDtypeStruct((4, heads, 256, width), dtype, sharding=sharding) for heads in (4, 2, 2)]
        with client.numerics():
            return jax.jit(both_passes).trace(*operands).lower(lowering_platforms=(_TARGETS[platform],)).as_text()

    kernels._lowers.cache_clear()
    kernels._note_loss.cache_clear()
    with cudnn_model.installed():
        yield lower
    kernels._lowers.cache_clear()


@pytest.mark.filterwarnings("error:Attention cannot use")
@pytest.mark.parametrize(("platform", "kernel"), [("gpu", "custom_call @__cudnn$fmha"), ("tpu", "@tpu_custom_call")])
def test_an_accelerators_kernels_lower(platform, kernel, lowered_attention):
    assert lowered_attention(platform, jnp.bfloat16).count(kernel) == 3  # XLA drops cuDNN's second forward pass
    assert kernel not in lowered_attention(platform, jnp.float32)
    by_batch = NamedSharding(jax.sharding.Mesh(jax.devices(), "batch"), PartitionSpec("batch"))
    on_mesh = lowered_attention(platform, jnp.bfloat16, by_batch)
    assert kernel not in on_mesh and on_mesh.count("@CustomSPMDPartitioning") == (2 if platform == "gpu" else 0)


@pytest.mark.parametrize("cause", ["head dim", "another keyword"])
def test_a_kernel_that_is_lost_says_so_once(cause, lowered_attention, monkeypatch):
    def refuse(*_, **__):
        raise TypeError("it wants another keyword")

    if cause == "another keyword":  # only its lowering fails, and not its trace
        monkeypatch.setattr(cudnn, "create_dot_product_attention_backend_config", refuse)
    with pytest.warns(UserWarning, match=f"cannot use cuDNN.*{cause}") as caught:
        for dtype in (jnp.bfloat16, jnp.float16):
            assert "__cudnn" not in lowered_attention("gpu", dtype, width=12 if cause == "head dim" else 32)
    assert len(caught) == 1
