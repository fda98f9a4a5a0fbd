"""Attention under the stand-in: its values, the kernel that serves it, and that no loop makes a GPU's host wait."""

import contextlib
import functools
import re
from unittest import mock

import torch
import torch.nn.functional as F
from accelerators import hlo, stand_in
from accelerators.comparing import assert_near, with_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_pjrt
from torch_pjrt import spmd
from torch_pjrt._runtime import client, settings

_HALVES = (torch.bfloat16, torch.float16)
_unpadded = mock.patch.object(settings, "pads", False)


def _assert_served(by_kernel):
    """Of the programs since the last call."""
    text = "".join(program.stablehlo for program in stand_in.built)
    compiled = [
        hlo.Module(each.on_target) for each in stand_in.built if each.on_target and client.platform().name == "CUDA"
    ]
    assert bool(re.search("tpu_custom_call|__cudnn|CustomSPMDPartitioning", text)) == by_kernel
    if compiled:
        assert not (waits := [str(each) for module in compiled for each in module.waits()]), waits
        calls = [each.target for module in compiled for each in module.attention_calls()]
        assert ["Backward" in name for name in calls] == [False, True] * (len(calls) // 2), calls
        assert bool(calls) == by_kernel
    stand_in.built.clear()
    return compiled


def _has_kernel(dtype, is_irregular):
    """A TPU's kernel takes no mask, and only round lengths."""
    return dtype in _HALVES if client.platform().name == "CUDA" else dtype == torch.bfloat16 and not is_irregular


def _attend(mask=None, **options):
    def attend(query, key, value):
        given = None if mask is None else mask.to(query.device)
        # The CPU's fused kernel loses the total of a row that a huge number hides.
        is_additive = query.is_cpu and mask is not None and mask.is_floating_point()
        with sdpa_kernel(SDPBackend.MATH) if is_additive else contextlib.nullcontext():
            return F.scaled_dot_product_attention(query, key, value, given, enable_gqa=True, **options)

    return attend


def _shapes(queries, keys=None, heads=(4, 2), batch=2):
    return [(batch, heads[0], queries, 64), *[(batch, heads[1], keys or queries, 64)] * 2]


@_unpadded
def lengths(dtype):
    """Short and long, causal and with a mask, and with shared keys."""
    for length, key_heads, is_masked in [
        (40, 4, True),
        (255, 2, False),
        (256, 2, False),
        (2048, 1, False),
        (1101, 4, True),
    ]:
        mask = (torch.arange(length) < length - 7)[None] if is_masked else None
        with_gradients(_attend(mask, is_causal=not is_masked), _shapes(length, None, (4, key_heads), 1), dtype)
        _assert_served(length > 40 and _has_kernel(dtype, is_masked or length % 128))
    with_gradients(_attend(), _shapes(197), dtype)
    _assert_served(_has_kernel(dtype, True))


@_unpadded
def masks(dtype):
    torch.manual_seed(0)
    seen = (torch.rand(2, 1, 96, 131) < 0.7).index_fill(2, torch.tensor([0, 5]), False)
    slopes = torch.randn(1, 4, 96, 131)
    far_rows = (slopes * 30).index_add(2, torch.tensor([3]), torch.full((1, 4, 1, 131), -2e4))
    for alike in ([seen], [x.to(dtype) for x in (slopes, slopes.masked_fill(~seen, -torch.inf), far_rows)]):
        for mask in alike:
            with_gradients(_attend(mask), _shapes(96, 131), dtype)
        _assert_served(_has_kernel(dtype, True))
    left_padding = (torch.arange(128) >= torch.tensor([[0], [70]]))[:, None, None]
    with_gradients(_attend(left_padding, is_causal=torch.__version__ < "2.14"), _shapes(128), dtype)  # then refused
    _assert_served(_has_kernel(dtype, True))
    # Nothing depends on the keys in a row that the lowest float fills. cuDNN knows that, and the CPU does not.
    lowest = torch.zeros(seen.shape, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
    with_gradients(lambda query, value: _attend(lowest)(query, value.detach() * 2, value), _shapes(96, 131)[:2], dtype)
    _assert_served(_has_kernel(dtype, True))


def dropout():
    torch.manual_seed(0)
    query = torch.zeros(1, 2, 2100, 64, dtype=torch.bfloat16).to("xla")
    value = torch.ones_like(query, requires_grad=True)
    out = F.scaled_dot_product_attention(query, query, value, dropout_p=0.25, is_causal=True)
    total = torch.autograd.grad(out.sum(), value)[0].float().sum()
    assert_near([total], [out.float().sum().cpu()], torch.float16)  # both passes dropped the same weights
    assert 0.002 < out[:, :, -200:].float().std() < 0.05
    _assert_served(False)


def flex():
    def attend(query, key, value):
        window = create_block_mask(lambda b, h, i, j: abs(i - j) < 99, None, None, 1200, 1200, device=query.device)
        return flex_attention(query, key, value, block_mask=window, enable_gqa=True)

    def by_mask(query, key, value):
        return _attend(abs(torch.arange(1200) - torch.arange(1200)[:, None]) < 99)(query, key, value)

    with_gradients(lambda *x: (attend if x[0].is_xla else by_mask)(*x), _shapes(1200, batch=1), torch.float32)
    _assert_served(False)


def changing_lengths():
    for length in (70, 75, 73, 90, 81, 85):
        with_gradients(_attend(), _shapes(length, length + 9), torch.bfloat16)
    assert torch_pjrt.metrics().padded_runs
    del stand_in.built[:-1]
    text = stand_in.built[0].stablehlo
    assert client.platform().name != "CUDA" or ("PADDING" in text and "Bias" not in text)
    _assert_served(_has_kernel(torch.bfloat16, True))


@_unpadded
def on_a_mesh():
    mesh = spmd.Mesh((2, torch.xla.device_count() // 2), ("data", "model"))
    wide = torch.xla.device_count() // 2
    seen = torch.rand(2, 1, 128, 128) < 0.7
    for spec, key_heads, mask in [
        (("data", "model", None, None), wide, None),
        (("data", "model", None, None), 1, seen),
        (("data", None, "model", None), wide, None),
    ]:

        def attend(*operands, spec=spec, mask=mask):
            for each in operands if operands[0].is_xla else ():
                spmd.mark_sharding(each, mesh, spec if each.shape[1] > 1 else ("data", None, None, None))
            return _attend(mask, is_causal=mask is None)(*operands)

        with_gradients(attend, _shapes(128, heads=(2 * wide, key_heads)), torch.bfloat16)
        for module in _assert_served(client.platform().name == "CUDA"):
            heads = 2 if spec[1] else 2 * wide
            calls = [call.type for call in module.attention_calls()]
            assert all(each.startswith(f"(bf16[1,{heads},128,64]") for each in calls), (spec, calls)
            assert bool(module.find("all-gather", "all-gather-start", "all-to-all")) == (spec[2] is not None)


_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in (torch.float32, *_HALVES)}
PROGRAMS = {
    **{
        f"{case.__name__}-{name}": functools.partial(case, dtype)
        for case in (lengths, masks)
        for name, dtype in _DTYPES.items()
    },
    **{case.__name__: case for case in (dropout, flex, changing_lengths, on_a_mesh)},
}
