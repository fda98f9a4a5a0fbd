"""What OpInfo's samples leave out of nn.functional: odd geometry, NaN, bytes and invalid values."""

from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ON_CPU_PLATFORM, assert_matches_cpu
from torch.nn import functional as F

import torch_pjrt

MODES = ["nearest", "nearest-exact", "bilinear", "bicubic"]


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(MODES), st.integers(4, 12), st.floats(1.3, 3), st.floats(0.5, 0.9))
def test_resizing_by_any_factor(mode, size, taller, narrower):
    def resize(x):
        return F.interpolate(x, scale_factor=(taller, narrower), mode=mode)

    assert_matches_cpu(resize, torch.randn(1, 2, size, size + 1), grad=True)


def test_bytes_are_resized_exactly():
    def resize(x):
        return [F.interpolate(x, (9, 4), mode=mode, antialias=smooth) for mode in MODES[2:] for smooth in (False, True)]

    assert_matches_cpu(resize, torch.randint(256, (1, 3, 5, 7), dtype=torch.uint8))


def test_a_nan_stays_local_when_resizing():
    x = torch.randn(1, 1, 8)
    x[..., 0] = nan
    assert_matches_cpu(lambda x: F.interpolate(x, 13, mode="linear"), x)


def test_transposed_convolution_of_integers():
    x, weight = torch.randint(-9, 9, (2, 4, 5)), torch.randint(-(2**40), 2**40, (4, 3, 2))
    assert_matches_cpu(lambda *both: F.conv_transpose1d(*both, None, 2, 1, 1, 2), x, weight, native=ON_CPU_PLATFORM)


def test_output_padding_beyond_the_stride():
    def convolve(x, weight):
        return F.conv_transpose1d(x, weight, padding=1, output_padding=2, dilation=3)

    assert_matches_cpu(convolve, torch.randn(2, 2, 5), torch.randn(2, 3, 2), grad=True)


def test_grid_points_that_are_not_finite():
    values = torch.tensor([nan, inf, -inf, 1e20, -1, 0.3])
    grid = torch.cartesian_prod(values, values).view(1, 6, 6, 2)

    def sample(x, grid):
        return [F.grid_sample(x, grid, "bilinear", padding, False) for padding in ("zeros", "border", "reflection")]

    assert_matches_cpu(sample, torch.randn(1, 1, 3, 4), grid)


def test_fractional_pooling_with_given_samples():
    def pool(x, samples):
        return F.fractional_max_pool2d(x, (2, 3), (3, 4), return_indices=True, _random_samples=samples.detach())

    assert_matches_cpu(pool, torch.randn(2, 2, 9, 11), torch.rand(2, 2, 2), grad=True)


def test_a_bags_maximum_is_nan_only_if_its_first_row_is():
    weight = torch.tensor([[nan], [1.0], [2.0]])
    assert_matches_cpu(lambda i, w: F.embedding_bag(i, w, mode="max"), torch.tensor([[0, 1], [2, 0]]), weight)


def test_a_bags_gradient_is_scaled_by_each_rows_own_frequency():
    """The CPU's kernel divides by other rows' counts, so nn.Embedding is the reference."""
    indices, weight = torch.tensor([[1, 1, 4], [2, 4, 4]]), torch.randn(5, 2, requires_grad=True)
    moved = weight.detach().to("xla").requires_grad_()
    F.embedding(indices, weight, scale_grad_by_freq=True).sum().backward()
    F.embedding_bag(indices.to("xla"), moved, mode="sum", scale_grad_by_freq=True).sum().backward()
    torch.testing.assert_close(moved.grad.cpu(), weight.grad)


def test_rrelu_draws_slopes_within_its_bounds():
    x = torch.tensor([2.0] + [-1.0] * 500, device="xla", requires_grad=True)
    y = F.rrelu(x, 0.1, 0.3, training=True)
    slopes = torch.autograd.grad(y.sum(), x)[0].cpu()
    torch.testing.assert_close(y.cpu(), x.cpu() * slopes)
    assert slopes[0] == 1 and 0.1 <= slopes[1:].min() < 0.11 and 0.29 < slopes[1:].max() <= 0.3
    assert not torch_pjrt.metrics().fallbacks


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: F.binary_cross_entropy(x + 2, x), "between 0 and 1"),
        (lambda x, i: F.embedding_bag(i[None], x), "index 7"),
        (lambda x, i: F.multi_margin_loss(x, i), "index 7"),
        (lambda x, i: F.max_unpool1d(x[:1], i[None], 2), "index 7"),
    ],
)
def test_invalid_values_raise(function, message):
    with pytest.raises(RuntimeError, match=message):
        function(torch.zeros(2, 2, device="xla"), torch.tensor([0, 7], device="xla")).cpu()
