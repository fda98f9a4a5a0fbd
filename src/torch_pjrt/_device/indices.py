"""The ops that take indices or labels, and what happens to one that the host cannot vouch for.

The shim compares what the host knows of an index (`integers.py`) with its bound, before the op is recorded.
If it is inside, the op is recorded with no check. If data from the host may be outside, `settle` looks at once.
Otherwise the program checks it as it runs.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from torch_pjrt._device.ops import transfer
from torch_pjrt._execute import host
from torch_pjrt._ir.operators import Operator
from torch_pjrt._ir.views import View
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.table import Lowering, shipped
from torch_pjrt._record import recorder
from torch_pjrt._shim import native


class Indexing(NamedTuple):
    """How an op indexes its first argument."""

    indices: str  # the argument that has them
    error_type: type[Exception] = IndexError
    wraps: bool = False  # whether -1 is the last
    dim: int | None = 0  # for an op with no argument "dim". None stands for all the elements.


_OPS = {
    name: indexing
    for names, indexing in {
        "embedding": Indexing("indices"),
        "embedding_renorm": Indexing("indices", wraps=True),
        "_embedding_bag _embedding_bag_forward_only": Indexing("indices", RuntimeError),
        "index index_put _index_put_impl": Indexing("indices", wraps=True),
        "index_select index_copy index_add index_reduce": Indexing("index"),
        "index_fill": Indexing("index", wraps=True),
        "take put": Indexing("index", wraps=True, dim=None),
        "gather scatter scatter_add scatter_reduce": Indexing("index", RuntimeError),
        "nll_loss_forward nll_loss2d_forward": Indexing("target", dim=1),
        "multi_margin_loss": Indexing("target", RuntimeError, dim=1),
    }.items()
    for name in names.split()
}


def indexing_of(operator: Operator) -> Indexing | None:
    return _OPS.get(operator.base.removesuffix("_")) if operator.namespace == "aten" else None


def rule_for(operator: Operator) -> native.IndexRule | None:
    if (indexing := indexing_of(operator)) is None:
        return None
    places = {name: position for position, name in enumerate(operator.argument_names)}
    dim, ignored, offsets = (places.get(name, -1) for name in ("dim", "ignore_index", "offsets"))
    return native.IndexRule(places[indexing.indices], dim, ignored, offsets, indexing.dim, indexing.wraps)


@functools.cache
def without_checks(lowering: Lowering) -> Lowering:
    """Return the lowering for indices that are known to be good."""

    def lower(op: Context, *arguments: Any) -> Any:
        return lowering.function(replace(op, has_good_indices=True), *arguments)

    unchecked = replace(lowering, function=lower)
    if lowering in shipped:
        shipped[unchecked] = f"{shipped[lowering]} unchecked"
    return unchecked


def settle(operator: Operator, index: torch.Tensor, size: int, ignored: int | None) -> bool:
    """Raise if an element of `index` is out of bounds. Return False if a region keeps the host from looking."""
    indexing, values = indexing_of(operator), _on_host(index)
    assert indexing is not None
    if values is None:
        return False
    is_bad = (values < (-size if indexing.wraps else 0)) | (values >= size)
    culprits = values[is_bad if ignored is None else is_bad & (values != ignored)]
    if len(culprits):
        raise indexing.error_type(f"{operator.name}: index {int(culprits[0])} is out of bounds for size {size}")
    return True


def _on_host(index: torch.Tensor) -> torch.Tensor | None:
    storage_id, nbytes, offset = native.locate(index)
    if (mirror := native.mirror(storage_id)) is not None:
        storage = torch.frombuffer(mirror, dtype=torch.uint8).untyped_storage()
        return host.tensor_over(storage, View.of(index, nbytes), offset)
    if not recorder.current().rules.automatic_cuts:
        return None
    reason, length = "an index from the host may be out of bounds", nbytes // index.itemsize
    if length > native.MOST_MIRRORED or nbytes % index.itemsize:
        return transfer.host_view(index, reason)
    # With a mirror, the storage's other columns need no read of their own.
    whole = transfer.host_view(index.new_empty(0).set_(index.untyped_storage()), reason).clone()
    native.note_contents(storage_id, whole, True)
    return whole.as_strided(index.shape, index.stride(), offset)
