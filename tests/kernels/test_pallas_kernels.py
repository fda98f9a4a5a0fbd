import sys

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu

import torch_pjrt
from torch_pjrt import overrides
from torch_pjrt._platforms.cuda import platform as cuda
from torch_pjrt._runtime import client
from torch_pjrt._runtime.platform import Platform

BLOCK = Platform.pallas_block
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def runs_pallas(function, *inputs):
    return "pallas_" in torch_pjrt.stablehlo(
        function(*(x.to("xla").requires_grad_(x.is_floating_point()) for x in inputs))
    )


def check(function, *inputs, served=True, **tolerances):
    overrides.reenable_op_overrides(enable_dsl_names="pallas")
    assert runs_pallas(function, *inputs) == served
    assert_matches_cpu(function, *inputs, grad=True, **(tolerances or CLOSE))


def qkv(queries, keys, key_heads=2, dtype=torch.float32):
    shapes = (2, 2, queries, 8), (2, key_heads, keys, 8), (2, key_heads, keys, 5)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def test_they_are_listed_but_off_until_asked_for():
    def function(x):
        return F.rms_norm(x, [3])

    assert overrides.get_dsl_operations("pallas") == ["rms_norm", "scaled_dot_product_attention"]
    with overrides.disabled(dsl_names="pallas"):
        pass
    states = [runs_pallas(function, torch.ones(3))]
    overrides.reenable_op_overrides(enable_dsl_names="pallas")
    states.append(runs_pallas(function, torch.ones(3)))
    overrides.deregister_op_overrides(disable_dsl_names="pallas")
    assert [*states, runs_pallas(function, torch.ones(3))] == [False, True, False]


def test_they_leave_room_for_a_users_own():
    overrides.register_op_override("pallas", "aten", "rms_norm", "XLA", lambda x, *_: x * 5)
    assert F.rms_norm(torch.ones(1, device="xla"), [1]).item() == 5


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (1, 5, {"scale": 0.3}),
        (BLOCK + 3, 2 * BLOCK + 9, {"is_causal": True}),
        (BLOCK + 3, 20, {"is_causal": True}),
    ],
)
def test_attention(queries, keys, options):
    check(lambda *inputs: F.scaled_dot_product_attention(*inputs, **options), *qkv(queries, keys))


def test_attention_with_a_boolean_mask_that_hides_whole_rows():
    length = BLOCK + 3
    mask = torch.rand(2, 1, length, length) > 0.5
    mask[0, 0, 1] = mask[1, 0, :, :BLOCK] = False
    check(F.scaled_dot_product_attention, *qkv(length, length), mask)


def test_grouped_attention_with_an_additive_mask():
    mask = torch.randn(2, 1, 1, 7)
    mask[0, ..., 3:] = mask[1] = torch.finfo(torch.float32).min
    check(lambda *x: F.scaled_dot_product_attention(*x, mask.to(x[0].device), enable_gqa=True), *qkv(5, 7, key_heads=1))


@pytest.mark.slow
def test_attention_in_bfloat16():
    check(F.scaled_dot_product_attention, *qkv(5, 7, dtype=torch.bfloat16), rtol=2e-2, atol=2e-2)


def test_attention_declines_what_it_cannot_do():
    check(F.scaled_dot_product_attention, *(x[0] for x in qkv(3, 3)), served=False)
    mask = torch.zeros(3, 3, device="xla", requires_grad=True)
    assert not runs_pallas(lambda *x: F.scaled_dot_product_attention(*x, mask), *qkv(3, 3))
    assert not runs_pallas(lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.5), *qkv(3, 3))


@pytest.mark.parametrize(("shape", "normalized", "eps"), [((BLOCK + 3, 10), [10], 0.0), ((2, 3, 4), [3, 4], 0.1)])
def test_rms_norm(shape, normalized, eps):
    check(lambda x, weight: F.rms_norm(x, normalized, weight, eps), torch.randn(shape), torch.randn(normalized))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_without_weight_has_torchs_default_eps(dtype):
    check(lambda x: F.rms_norm(x * 1e-3, [5]), torch.randn(3, 5).to(dtype), rtol=2e-2, atol=2e-2)


def test_rms_norm_leaves_errors_to_torch():
    overrides.reenable_op_overrides(enable_dsl_names="pallas")
    with pytest.raises(RuntimeError, match="normalized_shape"):
        F.rms_norm(torch.ones(2, 3, device="xla"), [2])


@pytest.mark.slow
def test_both_under_torch_compile():
    def block(query, key, value):
        return F.rms_norm(F.scaled_dot_product_attention(query, key, value, is_causal=True), [5])

    compiled = torch.compile(block, backend="pjrt", fullgraph=True)
    check(lambda *inputs: (compiled if inputs[0].is_xla else block)(*inputs), *qkv(4, 4))
    assert torch_pjrt.metrics().fallbacks == {}


def test_they_decline_on_a_gpu_if_jax_has_no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.setattr(type(client.platform()), "runs_pallas", cuda.Cuda.runs_pallas)
    cuda._has_triton.cache_clear()
    with pytest.warns(UserWarning, match="no Triton back end") as caught:
        check(F.scaled_dot_product_attention, *qkv(9, 9), served=False)
        check(lambda x: F.rms_norm(x, [8]), torch.randn(3, 8), served=False)
    cuda._has_triton.cache_clear()
    assert len(caught) == 1
