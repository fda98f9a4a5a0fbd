"""Steps on sparse gradients. They keep their shapes and read nothing on the host, as duplicate indices are left in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device.sparse import entries, table


def sparse_adam(original: Callable[..., None], *lists: list[Any], **options: Any) -> None:
    """torch's step coalesces, and builds tensors with `grad.new`, which does not know the device."""
    if not lists or not any(parameter.is_xla for parameter in lists[0]):
        return original(*lists, **options)
    for entry in zip(*lists):
        if entry[0].is_xla:
            _adam_on_rows(*entry, **options)
        else:
            original(*([each] for each in entry), **options)
    return None


def _adam_on_rows(
    parameter: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    step: int,
    *,
    eps: float,
    beta1: float,
    beta2: float,
    lr: Any,
    maximize: bool,
) -> None:
    """Each duplicate of a row gets the row's whole gradient. So it does not matter which of them is written back."""
    if not grad._nnz():
        return
    found = entries.runs_of(grad)
    rows, summed = tuple(grad._indices()[:, found.order]), found.sums[found.runs]
    summed = -summed if maximize else summed
    new_mean, new_square = mean[rows].lerp(summed, 1 - beta1), square[rows].lerp(summed * summed, 1 - beta2)
    rate = lr * (1 - beta2**step) ** 0.5 / (1 - beta1**step)
    mean[rows], square[rows] = new_mean, new_square
    parameter[rows] = parameter[rows] - rate * (new_mean / (new_square.sqrt() + eps))


def make_momentum_dense(optimizer: torch.optim.Optimizer) -> None:
    """SGD's sparse buffer gains entries in each step, and each step would then be compiled anew."""
    if table.is_used and isinstance(optimizer, torch.optim.SGD):
        for state in optimizer.state.values():
            buffer = state.get("momentum_buffer")
            if buffer is not None and buffer.is_sparse and buffer.is_xla:
                state["momentum_buffer"] = buffer.to_dense()
