"""Decides where a job's inputs and outputs live.

A job runs on a mesh if one of its inputs or constraints is on it, and its other inputs are then
replicated there. XLA's partitioner lays out the new tensors. An update keeps its tensor's sharding.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from torch_pjrt._runtime import client, peers
from torch_pjrt._trace import constraints
from torch_pjrt._trace.evaluation import Cell
from torch_pjrt._trace.jobs import Job, Key
from torch_pjrt._trace.plans import ForeachPlan, OpPlan
from torch_pjrt._trace.values import Kind, Value


def place_inputs(job: Job) -> None:
    """Move uploads that will be used again onto the device. The others go with the call."""
    waiting = [index for index, value in enumerate(job.inputs) if type(value.array) is np.ndarray]
    if any(job.inputs[index].array.dtype == np.uint8 for index in waiting):
        _retype_bytes(job, {~index for index in waiting if job.inputs[index].array.dtype == np.uint8})
    if shardings := _mesh_shardings(job):
        _replicate_strays(job, shardings)
    for index in waiting:
        value = job.inputs[index]
        if index not in job.spent and value.kind.sharding is not None and type(value.array) is np.ndarray:
            value.array = client.put(value.array, value.kind.sharding)


def spans_processes(job: Job) -> bool:
    return any(not sharding.is_fully_addressable for sharding in _mesh_shardings(job))


def meet_peers(job: Job) -> None:
    """Before a job that exchanges data between processes: wait until each has compiled it, and has this job."""
    for sharding in _mesh_shardings(job):
        if not (sharding.is_fully_addressable or sharding.is_fully_replicated):
            return peers.require_agreement(client.devices_of(sharding), "run a program on a mesh", _digest(job.key()))


def number_sharding(job: Job) -> Sharding:
    """Where the vectors of run-time numbers go."""
    shardings = _mesh_shardings(job)
    return _replicated(shardings) if shardings else client.sharding_of(job.device)


def output_shardings(job: Job, outputs: Sequence[Cell]) -> list[Sharding | None]:
    """The sharding of each output; None leaves it to XLA."""
    shardings = _mesh_shardings(job)
    if not shardings:
        return [client.sharding_of(job.device)] * len(outputs)
    settled, replicated = constraints.kinds_by_source(job.nodes, job.inputs), _replicated(shardings)
    is_split = any(not sharding.is_fully_replicated for sharding in shardings)

    def choose(source: int, array: Any) -> Sharding | None:
        if array is not None and source in settled and settled[source].shape == array.shape:
            return settled[source].sharding
        return None if is_split and array is not None and array.ndim else replicated

    return [choose(source, cell.array) for source, cell in zip(job.outputs, outputs)]


def move(value: Value, sharding: Sharding) -> None:
    """Lay the value out anew. It is the same value still, so a failure that is yet to be found will reach it."""
    array = client.put(value.array, sharding)
    value.array, value.kind = array, Kind.of(array, sharding)


def _mesh_shardings(job: Job) -> list[Any]:
    """Those of the job's constraints and inputs, in an order that is the same in every process."""
    if not Kind.any_on_mesh:
        return []
    kinds = [plan.kind for plan, _ in job.nodes if type(plan) is constraints.Constraint]
    kinds += [value.kind for value in job.inputs]
    return [kind.sharding for kind in dict.fromkeys(kinds) if kind.on_mesh]


def _replicated(shardings: Sequence[Any]) -> NamedSharding:
    """Over the devices that the job has to run on. Replicated tensors can move; split ones decide."""
    split = [sharding for sharding in shardings if not sharding.is_fully_replicated] or shardings[:1]
    devices = client.devices_of(split[0])
    for other in map(client.devices_of, split):
        if other != devices:
            raise RuntimeError(
                "Expected all tensors to be sharded over the same devices, in the same order, but found meshes of "
                f"the devices {[d.id for d in devices]} and {[d.id for d in other]}."
            )
    mesh = next((s.mesh for s in split if isinstance(s, NamedSharding)), None) or Mesh(np.array(devices), "devices")
    return NamedSharding(mesh, PartitionSpec())


def _replicate_strays(job: Job, shardings: Sequence[Any]) -> None:
    replicated = _replicated(shardings)
    devices = client.devices_of(replicated)
    for value in job.inputs:
        if type(value.array) is np.ndarray:
            value.kind = Kind.of(value.array, replicated)
        elif value.array is not None and not (value.kind.on_mesh and client.devices_of(value.kind.sharding) == devices):
            move(value, replicated)


@functools.lru_cache(maxsize=64)
def _digest(key: Key) -> str:
    """The same in each process that has this job."""
    nodes = [(str(plan), sources) for plan, sources in key.nodes]
    return peers.digest((nodes, list(map(str, key.kinds)), key.outputs, key.options))


def _retype_bytes(job: Job, sources: set[int]) -> None:
    """torch.load uploads bytes. On the host it is free to give them the type of their first use."""
    for plan, operands in job.nodes:
        if not sources:
            return
        if isinstance(plan, ForeachPlan):
            uses = [(e.operands[o.index], o.view) for e in plan.elements for o in e.plan.operands]
        else:
            uses = [(o.index, o.view) for o in plan.operands] if isinstance(plan, OpPlan) else []
        for position, view in uses:
            if operands[position] in sources:
                sources.remove(operands[position])
                value = job.inputs[~operands[position]]
                if view.storage_nbytes % view.dtype.itemsize == 0 and view.array_dtype != np.bool_:
                    typed = value.array.reshape(-1).view(view.array_dtype)
                    value.array = typed.reshape(view.memory_shape) if view.is_whole else typed
                    value.kind = Kind.of(value.array, value.kind.sharding)
