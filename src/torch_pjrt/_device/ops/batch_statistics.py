"""The steps of SyncBatchNorm. Only CUDA has kernels for them, and nothing can plan them, so they are torch code."""

from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device.handlers import handles


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _across_batch(x: Tensor) -> list[int]:
    if x.ndim < 2:
        raise RuntimeError(f"batch normalization expects at least 2 dimensions, got {x.ndim}")
    return [0, *range(2, x.ndim)]


def _channels(values: Tensor, x: Tensor) -> Tensor:
    return _wide(values).view(x.size(1), *[1] * (x.ndim - 2))


@handles("batch_norm_stats")
def statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _across_batch(x), correction=0)
    return mean, (variance + eps).rsqrt()


@handles("batch_norm_gather_stats_with_counts")
def combined(
    _x: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the whole batch's statistics, from a row for each replica. One without samples is left out."""
    counts = counts.to(means.dtype).view(len(means), 1)
    total, has_samples = counts.sum(), counts > 0
    mean = (means * counts).where(has_samples, 0).sum(0) / total
    squares = ((inverse_stds**-2 - eps + (means - mean) ** 2) * counts).where(has_samples, 0).sum(0)
    for running, observed in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * _wide(running) + momentum * observed)
    return mean, (squares / total + eps).rsqrt()


@handles("batch_norm_gather_stats")
def combined_evenly(x: Tensor, means: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    inverse_stds, running_mean, running_var, momentum, eps, count = others
    counts = means.new_full([len(means)], count)
    return combined(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts)


@handles("batch_norm_elemt")
def normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor, _eps: float
) -> Tensor:
    y = (_wide(x) - _channels(mean, x)) * _channels(inverse_std if weight is None else inverse_std * weight, x)
    return (y if bias is None else y + _channels(bias, x)).to(x.dtype)


@handles("batch_norm_backward_reduce")
def gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor | None, *wanted: bool
) -> list[Tensor | None]:
    total = _wide(grad).sum(_across_batch(x))
    along_input = (_wide(grad) * (_wide(x) - _channels(mean, x))).sum(_across_batch(x))
    dtype = total.dtype if weight is None else weight.dtype
    sums = total, along_input, (along_input * inverse_std).to(dtype), total.to(dtype, copy=True)
    return [each if is_wanted else None for each, is_wanted in zip(sums, (wanted[0], *wanted))]


@handles("batch_norm_backward_elemt")
def input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    total: Tensor,
    along_input: Tensor,
    counts: Tensor,
) -> Tensor:
    count, scale = counts.sum(), inverse_std if weight is None else inverse_std * weight
    explained = (_wide(x) - _channels(mean, x)) * _channels(inverse_std**2 * along_input / count, x)
    return ((_wide(grad) - _channels(total / count, x) - explained) * _channels(scale, x)).to(x.dtype)
