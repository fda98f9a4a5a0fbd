import pytest
import torch
from support import assert_matches_cpu, late

import torch_pjrt

SIZED_BY_VALUES = {
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 1],
    "masked_select": lambda x: x.masked_select(x[0] > 1),
    "unique": lambda x: x.unique(return_inverse=True, return_counts=True),
    "unique rows": lambda x: x.unique(dim=0, return_inverse=True, return_counts=True),
    "unique_consecutive": lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
    "bincount": lambda x: x.view(-1).bincount(x.view(-1) / 2),
    "repeat_interleave": lambda x: x.repeat_interleave(x[0], 1),
}


@pytest.mark.parametrize("name", SIZED_BY_VALUES)
def test_only_a_size_is_read_back(name):
    x = torch.randint(4, (30, 3))
    results = SIZED_BY_VALUES[name](late(x.tolist()))
    assert torch_pjrt.metrics().downloads == 1
    assert torch_pjrt.metrics().downloaded_bytes <= 16
    torch.testing.assert_close(results, SIZED_BY_VALUES[name](x), check_device=False)
    assert not torch_pjrt.metrics().fallbacks


def test_unique_keeps_each_nan_and_merges_zeros():
    x = torch.tensor([1.0, torch.nan, -0.0, 0.0, torch.nan, -torch.inf, 1.0])
    assert_matches_cpu(lambda x: x.unique(return_counts=True), x)


def test_a_given_output_size_is_checked_without_a_cut():
    repeated = torch.repeat_interleave(torch.tensor([1, 2], device="xla"), output_size=4)
    assert torch_pjrt.metrics().executions == 0
    with pytest.raises(RuntimeError, match="output_size is 4, but the repeats sum to 3"):
        repeated.cpu()


def test_ranges_that_differ_only_in_their_numbers():
    for bounds in [(2, 4), (2, 5), (2, 4), (3, 5), (3, 5, 0.5)]:
        assert torch.arange(*bounds, device="xla").tolist() == torch.arange(*bounds).tolist()
    with pytest.raises(RuntimeError, match="inconsistent with step sign"):
        torch.arange(5, 3, device="xla")


def test_an_assertion_raises_at_the_next_read():
    x = torch.ones(2, device="xla")
    torch._assert_async(x.sum() == 2)
    torch._assert_async(x.sum() == 3, "the sum is off")
    assert torch_pjrt.metrics().executions == 0
    with pytest.raises(RuntimeError, match="the sum is off"):
        x.cpu()
    assert x.tolist() == [1, 1]


@pytest.mark.cpu_platform
def test_a_count_that_keeps_changing_stops_compiling(auto_mode):
    x, compiles = torch.arange(60.0).to("xla").requires_grad_(), []
    for count in range(2, 24):
        (gradient,) = torch.autograd.grad(x[x < count].square().sum(), x)
        assert gradient.sum().item() == count * (count - 1)
        compiles.append(torch_pjrt.metrics().compiles)
    assert compiles[-1] == compiles[10]
