"""Decides where a job's inputs and outputs live.

A job runs on a mesh if one of its inputs or constraints is on it, and its other inputs are then
replicated there. XLA's partitioner lays out the new tensors. An update keeps its tensor's sharding.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from torch_pjrt._execute.jobs import Job
from torch_pjrt._execute.values import Value
from torch_pjrt._graph.array_types import ArrayType, InputTypes
from torch_pjrt._graph.graph import Graph
from torch_pjrt._graph.plans import OpPlan
from torch_pjrt._passes.shardings import mesh_types, settled_types
from torch_pjrt._runtime import client, peers

_array_of = operator.attrgetter("array")


def place_inputs(job: Job) -> list[int]:
    """Return those that are uploads, and still wait on the host."""
    holders = list(map(type, map(_array_of, job.inputs)))
    waiting = [index for index, holder in enumerate(holders) if holder is np.ndarray] if np.ndarray in holders else []
    if job.padding is None and (untyped := {~i for i in waiting if job.inputs[i].array.dtype == np.uint8}):
        _retype_bytes(job, untyped)
    if ArrayType.any_on_mesh and (shardings := mesh_shardings(job.graph, job.types)):
        _replicate_strays(job, shardings)
    return waiting


def keep_uploads(job: Job, waiting: Sequence[int]) -> None:
    """Move those that will be used again onto the device. The others go with the call."""
    for index in waiting:
        value = job.inputs[index]
        if index not in job.spent and type(value.array) is np.ndarray:
            value.array = client.put(value.array, value.type.sharding)


def mesh_shardings(graph: Graph, types: InputTypes) -> list[Any]:
    return [each.sharding for each in mesh_types(graph, types)]


def meet_peers(job: Job, types: InputTypes) -> None:
    """Before a job that exchanges data between processes: wait until each has compiled it, and has this job."""
    for sharding in mesh_shardings(job.graph, types):
        if not (sharding.is_fully_addressable or sharding.is_fully_replicated):
            details = (job.graph.digest, list(map(str, types)), job.options)
            return peers.require_agreement(client.devices_of(sharding), "run a program on a mesh", details)


def common_sharding(graph: Graph, types: InputTypes, device: int) -> Sharding:
    """Where a value goes that every device of the program needs, such as a vector of run-time numbers."""
    shardings = mesh_shardings(graph, types)
    return _replicated(shardings) if shardings else client.sharding_of(device)


def output_shardings(graph: Graph, types: InputTypes, device: int, outputs: Sequence[Any]) -> list[Sharding | None]:
    """The sharding of each output; None leaves it to XLA."""
    shardings = mesh_shardings(graph, types)
    if not shardings:
        return [client.sharding_of(device)] * len(outputs)
    settled, replicated = settled_types(graph, types), _replicated(shardings)
    is_split = any(not sharding.is_fully_replicated for sharding in shardings)

    def choose(source: int, array: Any) -> Sharding | None:
        if array is not None and source in settled and settled[source].shape == array.shape:
            return settled[source].sharding
        return None if is_split and array is not None and array.ndim else replicated

    return list(map(choose, graph.outputs, outputs))


def move(value: Value, sharding: Sharding) -> None:
    """Lay the value out anew. It is the same value still, so a failure that is yet to be found will reach it."""
    array = client.put(value.array, sharding)
    value.array, value.type = array, ArrayType.of(array, sharding).holding(value.type.sizes)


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
            value.type = ArrayType.of(value.array, replicated).holding(value.type.sizes)
        elif value.array is not None and not (value.type.on_mesh and client.devices_of(value.type.sharding) == devices):
            move(value, replicated)


def _retype_bytes(job: Job, sources: set[int]) -> None:
    """torch.load uploads bytes. On the host it is free to give them the type of their first use."""
    for step in job.graph.single_steps():
        if not sources:
            return
        for operand, source in zip(step.plan.operands if isinstance(step.plan, OpPlan) else (), step.sources):
            if source in sources:
                sources.remove(source)
                value, view = job.inputs[~source], operand.view
                is_typable = view.storage_nbytes % view.dtype.itemsize == 0 and view.array_dtype != np.bool_
                if is_typable and value.type.sizes is None:
                    typed = value.array.reshape(-1).view(view.array_dtype)
                    value.array = typed.reshape(view.memory_shape) if view.is_whole else typed
                    value.type = ArrayType.of(value.array, value.type.sharding)
