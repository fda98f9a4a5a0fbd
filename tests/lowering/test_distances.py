import pytest
import torch
from support import assert_matches_cpu

from torch_pjrt._lowering.statistics import distances


@pytest.mark.parametrize("p", [1.5, torch.inf])
def test_distances_in_blocks_of_rows(p, monkeypatch):
    def both(a, b):
        return torch.cdist(a, b, p), torch.pdist(b, p)

    monkeypatch.setattr(distances, "_MOST_DIFFERENCES", 100)
    assert_matches_cpu(both, torch.randn(2, 5, 3), torch.randn(7, 3), grad=True)


def test_the_differences_are_never_all_in_memory():
    x = torch.randn(512, 128).to("xla")
    torch.xla.reset_peak_memory_stats()
    before = torch.xla.memory_allocated()
    torch.cdist(x, x, 1).cpu()
    assert torch.xla.max_memory_allocated() - before < 512 * 512 * 128 * 4 // 3
