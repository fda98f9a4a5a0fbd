"""SyncBatchNorm's steps, over the parts of a batch, give what batch normalization gives for the whole."""

import pytest
import torch
import torch.nn.functional as F

import torch_pjrt


@pytest.mark.parametrize("sizes", [[2, 5], [3, 3]])
def test_parts_of_a_batch_are_normalized_as_the_whole(sizes):
    x, grad = torch.randn(2, sum(sizes), 3, 4) * 2 + 1
    weight, bias, *running = (each.clone() for each in torch.rand(4, 3))
    parts, grads = x.to("xla").split(sizes), grad.to("xla").split(sizes)
    w, b, *updated = (each.to("xla") for each in (weight, bias, *running))
    counts = 4 * torch.tensor(sizes, dtype=torch.int32, device="xla")

    own = [torch.stack(each) for each in zip(*(torch.batch_norm_stats(part, 1e-3) for part in parts))]
    if sizes[0] == sizes[1]:
        shared = torch.batch_norm_gather_stats(parts[0], *own, *updated, 0.3, 1e-3, 4 * sizes[0])
    else:
        shared = torch.batch_norm_gather_stats_with_counts(parts[0], *own, *updated, 0.3, 1e-3, counts)
    y = torch.cat([torch.batch_norm_elemt(part, w, b, *shared, 1e-3) for part in parts])
    reduced = [torch.batch_norm_backward_reduce(*pair, *shared, w, True, True, True) for pair in zip(grads, parts)]
    sums = [sum(each) for each in zip(*reduced)]
    for_x = torch.cat(
        [torch.batch_norm_backward_elemt(*pair, *shared, w, *sums[:2], counts) for pair in zip(grads, parts)]
    )
    assert torch.batch_norm_backward_reduce(grads[0], parts[0], *shared, None, True, False, False)[2:] == (None, None)

    sources = [each.clone().requires_grad_() for each in (x, weight, bias)]
    whole = F.batch_norm(sources[0], *running, *sources[1:], training=True, momentum=0.3, eps=1e-3)
    wanted = [whole, *running, *torch.autograd.grad(whole, sources, grad)]
    torch.testing.assert_close([y, *updated, for_x, *sums[2:]], wanted, check_device=False)
    assert torch_pjrt.metrics().fallbacks == {}
