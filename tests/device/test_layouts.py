"""Results have the CPU's strides, also where torch's own code branches on the device."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu

LAYERS = {
    "group_norm": lambda x: F.group_norm(x, 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "native_channel_shuffle": lambda x: torch.native_channel_shuffle(x, 2),
    "conv2d": lambda x: F.conv2d(x, x.new_ones(2, 4, 1, 1)),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "pad": lambda x: F.pad(x, (1, 1, 1, 1), mode="replicate"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("side", [6, 800], ids=["small", "large"])
@pytest.mark.parametrize("name", LAYERS)
def test_memory_formats(name, side, memory_format):
    x = torch.empty(2, 4, side, side, memory_format=memory_format).fill_(1)
    assert LAYERS[name](torch.empty_like(x, device="xla")).stride() == LAYERS[name](x).stride()


def test_group_norm_in_channels_last():
    x = torch.randn(2, 4, 3, 3, 3).contiguous(memory_format=torch.channels_last_3d)
    assert F.group_norm(x.to("xla"), 2).stride() == x.stride()
    assert_matches_cpu(lambda x, weight: F.group_norm(x, 2, weight).relu_(), x, torch.randn(4), grad=True)
    assert_matches_cpu(torch.vmap(lambda each: F.group_norm(each, 2)), torch.randn(3, 2, 4, 3, 3))


def attend(x):
    query, key, value = (part.view(2, 5, 3, 4).transpose(1, 2) for part in x.chunk(3, -1))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).view(2, 5, 12)


def test_the_heads_of_attention_can_be_joined_by_a_view():
    x = torch.randn(2, 5, 36)
    assert_matches_cpu(attend, x, grad=True)
    with torch.inference_mode():
        assert_matches_cpu(attend, x)
    compiled = torch.compile(attend, backend="pjrt", fullgraph=True)
    torch.testing.assert_close(compiled(x.to("xla")).cpu(), attend(x))
