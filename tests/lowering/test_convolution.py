"""Each form that a convolution takes on the CPU platform, and XLA's own, against torch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_matches_cpu

import torch_pjrt
from torch_pjrt._platforms.cpu import choices


@st.composite
def convolutions(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    inputs, outputs = draw(st.sampled_from([(1, 1), (1, 2), (3, 2)]))
    kernel, stride, dilation, padding, extra = (
        [draw(st.integers(*bounds)) for _ in range(rank)] for bounds in [(1, 3), (1, 3), (1, 2), (0, 2), (2, 5)]
    )
    sizes = [(k - 1) * d + 1 + 2 * p + more for k, d, p, more in zip(kernel, dilation, padding, extra)]
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    if draw(st.booleans()):
        options["output_padding"] = [draw(st.integers(0, max(s, d) - 1)) for s, d in zip(stride, dilation)]
        function, channels = getattr(F, f"conv_transpose{rank}d"), (groups * inputs, outputs)
    else:
        function, channels = getattr(F, f"conv{rank}d"), (groups * outputs, inputs)
    return function, (2, groups * inputs, *sizes), (*channels, *kernel), options


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(convolutions())
def test_any_geometry(case):
    function, image_shape, weight_shape, options = case
    x, weight = torch.randn(image_shape, dtype=torch.float64), torch.randn(weight_shape, dtype=torch.float64)
    assert_matches_cpu(lambda x, weight: function(x, weight, **options), x, weight, grad=True)


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.cpu_platform
def test_large_patches_go_to_xlas_convolution(groups, monkeypatch):
    def uses_xlas(side):
        x, weight = torch.randn(2, 6, side, side), torch.randn(6, 6 // groups, 3, 3)
        assert_matches_cpu(lambda x, w: F.conv2d(x, w, None, 2, 1, 1, groups), x, weight, grad=True, atol=1e-4, rtol=0)
        weight = weight.to("xla").requires_grad_()
        y = F.conv2d(x.to("xla"), weight, None, 2, 1, 1, groups)
        return "stablehlo.convolution" in torch_pjrt.stablehlo(torch.autograd.grad(y.sum(), weight)[0])

    assert not uses_xlas(13)
    monkeypatch.setattr(choices, "MOST_PATCH_BYTES", 0)
    assert uses_xlas(14)
