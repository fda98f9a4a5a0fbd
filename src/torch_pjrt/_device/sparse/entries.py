"""A sparse tensor of any layout as a list of entries, each with an index for every sparse axis and a value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


def is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided


def has_entries(x: Any) -> bool:
    """Return whether `x` is sparse, and not made of blocks."""
    return isinstance(x, Tensor) and x.layout != torch.strided and x.layout not in _BLOCKED


def values_of(x: Tensor) -> Tensor:
    return x._values() if x.is_sparse else x.values()


def stored_indices(x: Tensor) -> list[Tensor]:
    if x.is_sparse:
        return [x._indices()]
    return [x.crow_indices(), x.col_indices()] if x.layout in _BY_ROWS else [x.ccol_indices(), x.row_indices()]


def indices_of(x: Tensor) -> tuple[Tensor, ...]:
    """Return a subscript that picks the values of `x` from its dense form."""
    if x.is_sparse:
        return x._indices().unbind()
    offsets, plain = stored_indices(x)
    own = owners_of(offsets, plain.shape[-1]), plain.long()
    return *batch_indices(plain), *(own if x.layout in _BY_ROWS else own[::-1])


def batch_indices(plain: Tensor) -> list[Tensor]:
    """Return the index along each axis but the last, shaped to broadcast against `plain`."""
    sizes = plain.shape[:-1]
    return [torch.arange(n, device=plain.device).view(n, *[1] * (len(sizes) - axis)) for axis, n in enumerate(sizes)]


def owners_of(offsets: Tensor, count: int) -> Tensor:
    """Return the row of each of `count` entries, from where each row starts."""
    places = torch.arange(count, dtype=offsets.dtype, device=offsets.device).expand(*offsets.shape[:-1], -1)
    ends = torch.searchsorted(offsets.contiguous(), places.contiguous(), right=True)
    return (ends - 1).clamp(0, max(offsets.shape[-1] - 2, 0))  # by which the host knows that they are good indices


def coo(indices: Tensor, values: Tensor, shape: Sequence[int], is_coalesced: bool = False) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, check_invariants=False, is_coalesced=is_coalesced
    )


def compressed(offsets: Tensor, plain: Tensor, values: Tensor, shape: Sequence[int], layout: torch.layout) -> Tensor:
    return torch.sparse_compressed_tensor(
        offsets, plain, values, shape, layout=layout, device=values.device, check_invariants=False
    )


def with_values(x: Tensor, values: Tensor, batch: Sequence[int] = ()) -> Tensor:
    """Return a tensor with a copy of the indices of `x`, on the values' device. `batch` adds axes in front."""
    indices = [each.to(values.device, copy=True) for each in stored_indices(x)]
    if x.is_sparse:
        return coo(indices[0], values, x.shape, x.is_coalesced())
    offsets, plain = (each.expand(*batch, *each.shape).contiguous() for each in indices)
    return compressed(offsets, plain, values, (*batch, *x.shape), x.layout)


def assign(target: Tensor, source: Tensor) -> Tensor:
    """Give `target` the shape and the contents of a tensor of its layout, from any device."""
    if not (is_dense(target) or target.is_sparse):
        target.resize_as_sparse_(source.to(target.device))
    elif is_dense(target) and target.shape != source.shape:
        target.resize_(source.shape)
    return target.copy_(source)


def keys_of(x: Tensor) -> Tensor:
    """Return each entry's place in the flattened sparse axes."""
    keys = torch.zeros(x._nnz(), dtype=torch.int64, device=x.device)
    for size, index in zip(x.shape, indices_of(x)):
        keys = keys * size + index
    return keys


class Runs(NamedTuple):
    """The entries of a COO tensor, sorted, so that those with equal indices form runs."""

    keys: Tensor
    order: Tensor  # each one's place before the sort
    runs: Tensor  # the number of each one's run
    sums: Tensor  # of each run's values, and then zeros


def runs_of(x: Tensor) -> Runs:
    keys, order = keys_of(x).sort(stable=True)
    runs, values = (keys.diff(prepend=keys[:1]) != 0).cumsum(0), x._values()
    return Runs(keys, order, runs, torch.zeros_like(values).index_add_(0, runs, values[order]))
