"""The forward pass of SyncBatchNorm. torch's own reads the counts on the host, to drop the ranks without samples."""

from typing import Any

import torch
from torch import Tensor

from torch_pjrt._private import internals


class SyncBatchNorm(internals.SyncBatchNorm):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any) -> Tensor:
        running_mean, running_var, eps, momentum, group, ranks = others
        channels, count = x.size(1), x.numel() // x.size(1)
        if count:
            mean, inverse_std = torch.batch_norm_stats(x, eps)
        else:
            mean = inverse_std = x.new_zeros(channels, dtype=torch.promote_types(x.dtype, torch.float32))
        rows = mean.new_empty(ranks, 2 * channels + 1)
        group.all_gather_single(rows, torch.cat([mean, inverse_std, mean.new_full([1], count)])).wait()
        means, inverse_stds, counts = rows.split(channels, dim=1)
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            x, means, inverse_stds, running_mean, running_var, momentum, eps, counts.flatten()
        )
        context.save_for_backward(x, weight, mean, inverse_std, counts.to(torch.int32))
        context.process_group = group
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, eps) if count else torch.empty_like(x)
