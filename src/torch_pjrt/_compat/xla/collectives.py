"""The collectives of xla_model. `pin_layout` is ignored: every process runs the same program."""

import functools
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._compat.xla import nests, world
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._distributed import collectives
from torch_pjrt._distributed.ranks import Ranks

Groups = Sequence[Sequence[int]] | None
REDUCE_SUM, REDUCE_MUL, REDUCE_AND, REDUCE_OR, REDUCE_MIN, REDUCE_MAX = "sum", "mul", "and", "or", "min", "max"
_REDUCTIONS = {"sum": "SUM", "mul": "PRODUCT", "and": "BAND", "or": "BOR", "min": "MIN", "max": "MAX"}
_BUCKET_BYTES = 64 << 20


def _members(groups: Groups) -> tuple[int, ...]:
    """Return the processes of this replica's group."""
    if groups and sorted(member for group in groups for member in group) != list(range(world.world_size())):
        raise ValueError(f"The groups {groups} must name each of the {world.world_size()} replicas once.")
    if world.world_size() == 1:
        return (world.process_index(),)
    return next(tuple(group) for group in groups or [range(world.world_size())] if world.global_ordinal() in group)


@functools.cache
def _ranks(members: tuple[int, ...]) -> Ranks:
    ranks = Ranks([world.start()[member] for member in members])
    ranks.barrier().wait()  # gloo waits only 30 seconds to connect them
    return ranks


@hidden_from_dynamo
def _run(members: tuple[int, ...], collective: Callable[..., Any], tensor: Tensor, option: Any = None) -> Tensor:
    if len(members) == 1:
        return tensor.detach().flatten().clone()
    return _ranks(members).run(collective, tensor, option)


def _reduce(
    members: tuple[int, ...], collective: Callable[..., Any], reduce_type: str, scale: float, tensor: Tensor
) -> Tensor:
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"The reduce type must be one of {', '.join(_REDUCTIONS)}, but is {reduce_type!r}.")
    collectives.check_reduction(_REDUCTIONS[reduce_type], tensor.dtype)
    result = _run(members, collective, tensor, _REDUCTIONS[reduce_type])
    return result if scale == 1 else (result * scale).to(tensor.dtype)


def _buckets(tensors: Iterable[Tensor], nbytes: float) -> Iterable[list[Tensor]]:
    buckets: dict[Any, list[Tensor]] = defaultdict(list)
    total = 0
    for tensor in tensors:
        buckets[tensor.dtype, tensor.device, total // max(nbytes, 1)].append(tensor)
        total += tensor.nbytes
    return buckets.values()


@torch.no_grad()
def _update(tensors: Iterable[Tensor], exchange: Callable[[Tensor], Tensor]) -> None:
    """Update the tensors in place, with one collective for many of them."""
    for bucket in _buckets(tensors, _BUCKET_BYTES):
        flat = exchange(torch.cat([tensor.reshape(-1) for tensor in bucket]))
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket])):
            tensor.copy_(part.view(tensor.shape))


def _each(function: Callable[[Tensor], Tensor], inputs: Any, outputs: Any) -> Any:
    if not isinstance(inputs, Tensor):
        return [_each(function, *pair) for pair in zip(inputs, outputs or [None] * len(inputs), strict=True)]
    result = function(inputs)
    if outputs is None:
        return result
    if outputs.shape != result.shape:
        raise ValueError(f"The output has the shape {tuple(outputs.shape)}, but the result {tuple(result.shape)}.")
    with torch.no_grad():
        return outputs.copy_(result)


def _parts(tensor: Tensor, dim: int, count: int, members: tuple[int, ...]) -> Tensor:
    if count != len(members) or tensor.shape[dim] % count:
        raise ValueError(
            f"Cannot split dimension {dim} of the shape {tuple(tensor.shape)} into {count} parts "
            f"for a group of {len(members)} replicas."
        )
    return torch.stack(tensor.detach().tensor_split(count, dim))


def all_reduce(
    reduce_type: str, inputs: Any, scale: float = 1.0, groups: Groups = None, pin_layout: bool = True
) -> Any:
    """One tensor gives a new one. A list of them is reduced in place. A lone replica does not even scale."""
    reduce = functools.partial(_reduce, _members(groups), collectives.all_reduce, reduce_type, scale)
    if world.world_size() == 1 and reduce_type in _REDUCTIONS:
        return inputs.clone() if isinstance(inputs, Tensor) else inputs
    if isinstance(inputs, Tensor):
        return reduce(inputs).view(inputs.shape)
    _update(inputs, reduce)
    return inputs


def reduce_gradients(optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True) -> None:
    """As in torch_xla, the sum over a group is divided by the number of all replicas."""
    if world.world_size() > 1:
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        all_reduce(REDUCE_SUM, gradients, 1 / world.world_size(), groups)


def all_gather(value: Any, dim: int = 0, groups: Groups = None, output: Any = None, pin_layout: bool = True) -> Any:
    members = _members(groups)

    def gather(tensor: Tensor) -> Tensor:
        stacked = _run(members, collectives.all_gather, tensor).view(len(members), *tensor.shape)
        return torch.cat(stacked.unbind(), dim) if tensor.ndim else stacked

    return _each(gather, value, output)


def reduce_scatter(
    reduce_type: str,
    input: Any,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
) -> Any:
    members = _members(groups)

    def scatter(tensor: Tensor) -> Tensor:
        parts = _parts(tensor, scatter_dim, shard_count, members)
        return _reduce(members, collectives.reduce_scatter, reduce_type, scale, parts).view(parts.shape[1:])

    return _each(scatter, input, output)


def reduce_scatter_bucketized(
    reduce_type: str,
    input_list: list[Tensor],
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: list[Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> list[Tensor]:
    """Do what `reduce_scatter` does for a list, with one collective for each bucket of tensors."""
    for name, given in {"input_list": input_list, "output": [] if output is None else output}.items():
        if not isinstance(given, list) or not all(isinstance(each, Tensor) for each in given):
            raise TypeError(f"{name} must be a list of tensors, but got {type(given).__name__}.")
    if output is not None and len(output) != len(input_list):
        raise ValueError(f"There are {len(input_list)} inputs, but {len(output)} outputs.")
    members, results = _members(groups), {}
    for bucket in _buckets(input_list, bucket_cap_mb * 2**20):
        parts = [_parts(tensor, scatter_dim, shard_count, members) for tensor in bucket]
        joined = torch.cat([each.reshape(shard_count, each[0].numel()) for each in parts], 1)
        mine = _reduce(members, collectives.reduce_scatter, reduce_type, scale, joined)
        for tensor, each, flat in zip(bucket, parts, mine.split([each[0].numel() for each in parts])):
            results[tensor] = flat.view(each.shape[1:]).clone()
    return _each(results.__getitem__, input_list, output)


def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    members = _members(groups)
    parts = _parts(value, split_dimension, split_count, members)
    return torch.cat(_run(members, collectives.all_to_all, parts).view(parts.shape).unbind(), concat_dimension)


def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """A replica that is no pair's target gets zeros."""
    members = _members(None)
    for side in zip(*pairs):
        if len(set(side) & set(range(len(members)))) != len(side):
            raise ValueError(f"The pairs {pairs} must have distinct sources and targets among {len(members)} replicas.")
    received = _run(members, collectives.permute, value, tuple(map(tuple, pairs))).view(value.shape)
    return received if any(target == world.global_ordinal() for _, target in pairs) else torch.zeros_like(received)


def collective_broadcast(
    tensors: Iterable[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    members = _members(groups)
    ordinals = members if world.world_size() > 1 else (0,)
    if root_ordinal not in ordinals:
        raise ValueError(f"The root is {root_ordinal}, but this replica's group is {list(ordinals)}.")
    if len(members) > 1:
        _update(tensors, lambda flat: _run(members, collectives.broadcast, flat, members.index(root_ordinal)))


def broadcast_master_param(model: torch.nn.Module) -> None:
    collective_broadcast([*model.parameters(), *model.buffers()])


def _gather_objects(tag: str, mine: Any, processes: Sequence[int] = ()) -> list[Any]:
    members = tuple(processes or range(world.process_count()))
    if world.process_index() not in members or not set(members) <= set(range(world.process_count())):
        raise ValueError(f"The replicas {list(members)} must exist, and include this one, {world.process_index()}.")
    data = torch.frombuffer(bytearray(pickle.dumps((tag, mine))), dtype=torch.uint8)
    longest = int(_run(members, collectives.all_reduce, torch.tensor(len(data), device="cpu"), "MAX"))
    # Powers of two keep the number of programs small. Unpickling stops before the padding.
    padded = torch.nn.functional.pad(data, (0, (1 << longest.bit_length()) - len(data)))
    rows = _run(members, collectives.all_gather, padded).view(len(members), -1)
    tags, values = zip(*(pickle.loads(row.numpy().tobytes()) for row in rows))
    if set(tags) != {tag}:
        raise RuntimeError(f"The processes are at different rendezvous: {list(tags)}.")
    return list(values)


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    return _gather_objects(tag, payload, replicas)


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    return reduce_fn(_gather_objects(tag, nests.map_tensors(lambda tensor: tensor.detach().cpu(), data)))
